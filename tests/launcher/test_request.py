import json
import threading
from contextlib import suppress
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fencekernel.cli.plain_run import parse_plain
from fencekernel.launcher.request import parse_request
from fencekernel.system.channel import PACKET_BYTES, Channel
from support import cli
from support.launch_request import REQUEST, is_accepted

VALID = json.loads(json.dumps(REQUEST.to_message()))
TEXT = st.text(st.sampled_from("a/=\0\ud800\udcff"), max_size=4)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 1 << 70) | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)


def test_a_request_arrives_as_it_was_sent():
    assert parse_request(VALID, 3) == REQUEST


@pytest.mark.parametrize(
    "change",
    [
        {"user": "root"},
        {"home": "/root"},
        {"profile": "profile x {}"},
        {"version": 2},
        {"version": True},
        {"argv": []},
        {"argv": ["a" * (1 << 18)]},
        {"folder": "relative"},
        {"trust": 1},
        {"report": "/etc/passwd"},
        {"environ": {"A=B": ""}},
        {"on_terminal": [3]},
    ],
    ids=lambda change: str(change)[:30],
)
def test_anything_else_is_refused(change):
    assert is_accepted(VALID) and not is_accepted(VALID | change)


@given(st.sampled_from(sorted(VALID)), VALUES, st.integers(0, 4))
def test_no_value_of_any_field_gets_past_the_checks_or_crashes_them(key, value, descriptors):
    if is_accepted(VALID | {key: value}, descriptors):
        assert (
            json.loads(json.dumps(parse_request(VALID | {key: value}, descriptors).to_message()))[key]
            == value
        )


def send_until_closed(channel, message):
    with channel.link, suppress(ConnectionError):
        channel.send(message)


@pytest.mark.parametrize(
    "length", [0, PACKET_BYTES - 10, PACKET_BYTES - 9, PACKET_BYTES - 8, 20 * PACKET_BYTES]
)
def test_a_message_of_any_length_arrives_whole_up_to_the_limit(length):
    message = {"a": "x" * length}
    size = len(json.dumps(message))
    for limit in (size, size - 1):
        sender, receiver = Channel.pair()
        sending = threading.Thread(target=send_until_closed, args=(sender, message))
        sending.start()
        if limit == size:
            assert receiver.receive(limit) == message
        else:
            with pytest.raises(ValueError, match="larger than"):
                receiver.receive(limit)
        receiver.link.close()
        sending.join()


@pytest.mark.parametrize(
    ("line", "manifest", "argv"),
    [
        ("-- claude -p x", None, "claude -p x"),
        ("claude", None, "claude"),
        ("--trust -- git log -- m.yaml", None, "git log -- m.yaml"),
        ("m -q -- make", "m", "make"),
        ("m make test", "m", "make test"),
        ("m make -- -j2", "m", "make -j2"),
        ("-- m.yaml make", "m.yaml", "make"),
    ],
)
def test_the_manifest_is_what_comes_before_the_command(line, manifest, argv):
    with (
        mock.patch("fencekernel.cli.run.run_as_root", return_value=0) as run,
        mock.patch("os.geteuid", lambda: 0),
    ):
        assert cli.run("run", *line.split()).status == 0
    settings = run.call_args.args[0]
    assert (settings.manifest, settings.command.argv) == (manifest, tuple(argv.split()))


@pytest.mark.parametrize("line", ["", "--", "m --", "m.yaml"])
def test_a_command_is_needed(line):
    result = cli.run("run", *line.split())
    assert (result.status, "Missing argument" in result.err) == (2, True)


@pytest.mark.parametrize(
    "line", ["-- make -q", "m -- make", "--trust m.yaml -q -- sh -c x -- y", "--quiet -- m", "-- --trust"]
)
def test_the_quick_parser_agrees_with_click(line):
    with (
        mock.patch("fencekernel.cli.run.run_as_root", return_value=0) as run,
        mock.patch("os.geteuid", lambda: 0),
    ):
        cli.run("run", *line.split())
    assert parse_plain(line.split()) == run.call_args.args


@pytest.mark.parametrize(
    "line", ["m make", "m --", "a b -- c", "-- m.yaml make", "--report r -- make", "-h -- make"]
)
def test_it_leaves_anything_else_to_click(line):
    assert parse_plain(line.split()) is None
