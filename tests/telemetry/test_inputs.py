"""The same events, however the log was kept."""

import bz2
import gzip
import json
import lzma
import os
import pty
import random
import re
import resource
import subprocess

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from fencekernel.model.codec import event_members
from fencekernel.model.event import Event
from fencekernel.telemetry.audit.assemble import Assembler
from fencekernel.telemetry.audit.files import Block, cut_into_blocks
from fencekernel.telemetry.audit.log_formats import TYPE_NAMES
from fencekernel.telemetry.audit.reader import decode_batch
from support import cli
from support.auditlog import Log, curl_log, sockaddr

NUMBERS = {name: number for number, name in TYPE_NAMES.items()}
RECORD = re.compile(r"type=(\w+) msg=audit\((\d+)\.(\d+):(\d+)\): (.*)")


def each_line(form):
    def convert(text):
        records = (RECORD.fullmatch(line).groups() for line in text.splitlines())
        return "".join(form(*record) + "\n" for record in records).encode()

    return convert


def kernel(prefix):
    return each_line(
        lambda kind, s, ms, serial, body: f"{prefix}type={NUMBERS[kind]} audit({s}.{ms}:{serial}): {body}"
    )


def journal(kind, seconds, millis, serial, body):
    fields = {
        "_TRANSPORT": "audit",
        "_AUDIT_TYPE": str(NUMBERS[kind]),
        "_AUDIT_ID": serial,
        "MESSAGE": f"{kind} {body}",
    }
    return json.dumps(fields | {"_SOURCE_REALTIME_TIMESTAMP": f"{seconds}{millis}000"})


def ausearch(text):
    events = {}
    for line in text.splitlines():
        events.setdefault(line.split()[1], []).insert(0, line)
    return "".join(
        "----\ntime->Fri Jan 15 08:00:00 2027\n" + "\n".join(lines) + "\n" for lines in events.values()
    ).encode()


FORMS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "two gzip members": lambda text: gzip.compress(text[:500].encode()) + gzip.compress(text[500:].encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "two zstd frames": lambda text: (
        zstandard.compress(text[:500].encode()) + zstandard.compress(text[500:].encode())
    ),
    "CRLF and a byte-order mark": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: text.replace("\n", "\n\n").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "a pasted prompt": lambda text: (
        f"root@host:~# cat /var/log/audit/audit.log\n{text}[sam@host audit]$ ".encode()
    ),
    "grep's file names": lambda text: re.sub(r"(?m)^type", "audit.log.1:type", text).encode(),
    "ausearch": ausearch,
    "dmesg": kernel("[  12.345678] audit: "),
    "dmesg -T": kernel("[Fri Jan 15 08:00:00 2027] audit: "),
    "kern.log": kernel("Jan 15 08:00:00 host kernel: [  12.345678] audit: "),
    "kern.log with RFC 3339 times": kernel("2027-01-15T08:00:00.004000+00:00 host kernel: audit: "),
    "forwarded": lambda text: re.sub(
        r"(?m)^type", "Jan  5 08:00:00 host audisp-syslog[7]: type", text
    ).encode(),
    "journal": each_line(journal),
}


def events(*paths):
    result = cli.run("events", *paths)
    assert result.status == 0, result.err
    return [
        {key: value for key, value in event.items() if key != "node"} for event in result.lines
    ], result.err


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_events_and_no_gap(form, tmp_path):
    (tmp_path / "other").write_bytes(FORMS[form](curl_log().text))
    expected = events(curl_log().save(tmp_path / "raw"))
    assert len(expected[0]) == 4
    assert events(tmp_path / "other") == expected


def test_standard_input(tmp_path):
    assert len(cli.spawn("events", "-", input=gzip.compress(curl_log().text.encode())).lines) == 4


def test_rotated_files_are_put_in_order_and_an_event_may_straddle_two(tmp_path):
    lines = curl_log(12).text.splitlines(keepends=True)
    folder = tmp_path / "audit"
    folder.mkdir()
    (folder / "README").write_text("# not a log\n")
    (folder / "audit.log").touch()
    for age, start in enumerate(reversed(range(0, len(lines), 15)), 1):
        (folder / f"audit.log.{age}.gz").write_bytes(
            gzip.compress("".join(lines[start : start + 15]).encode())
        )
    expected = events(curl_log(12).save(tmp_path / "whole"))
    assert events(folder) == events(*sorted(folder.glob("audit.log*")), folder / "audit.log.1.gz") == expected


def test_hosts_with_equal_ids_stay_apart(tmp_path):
    pairs = zip(curl_log(node="a").lines, curl_log(node="b c").lines, strict=True)
    (tmp_path / "log").write_text("".join(f"{one}\n{other}\n" for one, other in pairs))
    result = cli.run("events", tmp_path / "log", "--kind", "exec")
    assert ([(event["node"], event["argv"]) for event in result.lines], result.err) == (
        [(node, ["curl", "two words"]) for node in ("a", "b c")],
        "",
    )


@given(st.randoms(use_true_random=False))
def test_interleaving_and_block_edges_change_nothing(rng):
    def decoded(lines, size):
        data, assembler = "".join(f"{line}\n" for line in lines).encode(), Assembler()
        blocks = cut_into_blocks((data[at : at + size] for at in range(0, len(data), size)), "log")
        items = [item for block in blocks for item in assembler.feed(block)] + assembler.flush()
        return sorted(
            event_members(item) if isinstance(item, Event) else str(item) for item in decode_batch(items)
        )

    lines = curl_log(2).lines
    assert decoded(rng.sample(lines, len(lines)), rng.randint(1, 900)) == decoded(lines, 1 << 20)


def test_a_slow_call_is_one_event(tmp_path):
    log = curl_log()
    late = log.lines.pop(-2)
    log.wait(300)
    log.process().read("/later")
    log.lines.append(late)
    assert (
        cli.run("events", log.save(tmp_path / "log"), "--kind", "connect").lines[0]["address"]
        == "192.0.2.1:443"
    )


@given(st.data())
def test_no_damage_crashes_the_parser(data):
    text = bytearray(
        FORMS[data.draw(st.sampled_from(["blank lines", "kern.log", "journal", "ausearch"]))](curl_log().text)
    )
    pieces = st.sampled_from(
        [b"", b"\n", b'"', b" ", b"=", b"\x1d", b"\xff", b"9" * 5000, b"-", b"(", b"."]
    ) | st.binary(max_size=6)
    for at, length, piece in data.draw(
        st.lists(st.tuples(st.integers(0, len(text)), st.integers(0, 30), pieces), max_size=12)
    ):
        text[at : at + length] = piece
    assembler = Assembler()
    for item in decode_batch(assembler.feed(Block(b"\n" + bytes(text), "log", 1)) + assembler.flush()):
        if isinstance(item, Event):
            assert json.loads(f"{{{event_members(item)}}}")["id"] == item.id


def test_cut_first_and_last_lines_are_gaps_and_give_no_wrong_value(tmp_path):
    whole, _ = events(curl_log(2).save(tmp_path / "whole"))
    text = curl_log(2).text
    (tmp_path / "cut").write_text(text[40 : text.rindex(" pid=") + 7])
    found, gaps = events(tmp_path / "cut")
    assert found[1:-1] == whole[1:-1]
    assert "pid" not in found[-1]
    assert "cut:1: lines that are not audit records" in gaps and "may be cut" in gaps


@pytest.mark.parametrize("form", ["gzip", "xz", "two zstd frames"])
def test_a_cut_archive_gives_what_it_has(form, tmp_path):
    log = curl_log(3000)
    (tmp_path / "log").write_bytes(FORMS[form](log.text)[:-400])
    found, gaps = events(tmp_path / "log")
    assert len(found) > 6000 and "cut or damaged" in gaps


def lose_events(log):
    log.serial += 5


def wrap_serials(log):
    log.lines.clear()
    log.serial = 2**32 - 2
    log.process().read("/a")
    log.serial = -1


@pytest.mark.parametrize(
    ("happening", "gap"),
    [
        (lose_events, "were lost, or the log was filtered (5, "),
        (Log.reboot, "the host restarted"),
        (
            lambda log: log.lines.append(f"type=DAEMON_END msg=audit({log.time:.3f}:7): op=terminate"),
            "auditd stopped",
        ),
        (
            lambda log: log.event(("CONFIG_CHANGE", 'auid=0 ses=1 op=remove_rule key="k" list=4 res=1')),
            "rules were removed",
        ),
        (lambda log: log.event(("CONFIG_CHANGE", "op=set audit_enabled=0 old=1 res=1")), "turned off"),
        (lambda log: log.process().syscall(425, result=3), "io_uring"),
        (
            lambda log: log.lines.append("[ 9.1] kauditd_printk_skb: 41 callbacks suppressed"),
            "dropped audit records",
        ),
        (lambda log: log.lines.append("\0" * 3_000_000), "longer than 1 MB"),
        (lambda log: log.event(("CWD", 'cwd="/"')), "lack their SYSCALL"),
        (wrap_serials, None),
        (lambda log: log.event(("CONFIG_CHANGE", "op=set audit_backlog_limit=8192 old=64 res=1")), None),
    ],
)
def test_gaps(happening, gap, tmp_path):
    log = curl_log()
    happening(log)
    log.process().read("/after")
    found, gaps = events(log.save(tmp_path / "log"))
    assert found[-1]["path"] == "/after"
    assert gap in gaps and gaps.count("gap:") == 1 if gap else gaps == ""


FORGED = "type=SYSTEM_BOOT msg=audit(1.000:1): pid=1"


@pytest.mark.parametrize("size", [7, 64, 1 << 20])
@pytest.mark.parametrize("lead", ["", "\0"])
def test_a_sockets_name_cannot_add_a_record(size, lead):
    log, name = curl_log(), f"x }}\n{FORGED}\n"
    log.process().syscall(
        42, ("SOCKADDR", f"saddr={sockaddr(lead + name)}\x1dSADDR={{ saddr_fam=local path={name} }}")
    )
    data, assembler = log.text.encode(), Assembler()
    blocks = cut_into_blocks((data[at : at + size] for at in range(0, len(data), size)), "log")
    items = list(
        decode_batch([item for block in blocks for item in assembler.feed(block)] + assembler.flush())
    )
    assert [item.kind for item in items] == ["exec", "open", "open", "connect", "connect"]


@pytest.mark.parametrize(
    ("tag", "count"), [("myapp[5]: ", 4), ("myapp[5]: kernel: audit: ", 4), ("kernel: audit: ", 5)]
)
def test_only_the_kernel_and_auditd_are_believed_in_syslog(tag, count, tmp_path):
    (tmp_path / "log").write_bytes(
        FORMS["kern.log"](curl_log().text) + f"Jan 15 08:00:01 host {tag}{FORGED}\n".encode()
    )
    assert len(events(tmp_path / "log")[0]) == count


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no such file"),
        (b"", "is empty"),
        (b"Jan 15 08:00:00 host cron[1]: hello\n", "has no audit records"),
        (random.Random(1).randbytes(5000), "has no audit records"),
        (b"----\ntype=CWD msg=audit(01/15/27 08:00:00.004:101) : cwd=/a\n", "ausearch --raw"),
        (b"Jan 15 08:00:00 host audit[5]: SYSCALL arch=c000003e syscall=59\n", "journalctl -o json"),
    ],
    ids=["missing", "empty", "syslog", "binary", "ausearch -i", "journal text"],
)
def test_an_unusable_file_is_exit_2_with_one_message(content, message, tmp_path):
    if content is not None:
        (tmp_path / "log").write_bytes(content)
    for command in (["events"], ["correlate", cli.SAMPLES / "theft/claude.jsonl"]):
        result = cli.run(*command, tmp_path / "log")
        assert (result.status, result.out, result.err.count("error:")) == (2, "", 1)
        assert message in result.err and f"{tmp_path}/log" in result.err


def capped():
    resource.setrlimit(resource.RLIMIT_AS, (300 << 20, 300 << 20))


@pytest.mark.parametrize("filler", [b"\0", b"\n"])
@pytest.mark.parametrize(
    "compress", [gzip.compress, lambda data: lzma.compress(data, preset=1), zstandard.compress]
)
def test_a_bomb_is_refused_under_a_memory_cap(compress, filler, tmp_path):
    (tmp_path / "bomb").write_bytes(compress(filler * (16 << 20)) * 200)
    result = cli.spawn("events", tmp_path / "bomb", preexec_fn=capped)
    assert (result.status, "expands more than" in result.err) == (2, True)


def test_an_endless_line_is_refused_under_a_memory_cap():
    result = cli.spawn("events", "/dev/zero", preexec_fn=capped)
    assert (result.status, "longer than 64 MB" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("options", "kinds"),
    [
        (["--kind", "exec", "--kind", "connect"], ["exec", "connect"]),
        (["--outcome", "denied"], ["open"]),
        (
            ["--pid", "1002", "--label", "agent", "--since", "2027-01-15T09:00:00.010+01:00"],
            ["open", "connect"],
        ),
        (["--until", "1800000000.005"], ["exec"]),
        (["--pid", "1"], []),
        (["--label", "other"], []),
    ],
)
def test_filters(options, kinds, tmp_path):
    assert [
        event["kind"] for event in cli.run("events", curl_log().save(tmp_path / "log"), *options).lines
    ] == kinds


@pytest.mark.parametrize(
    ("options", "is_outside"),
    [
        (["--since", "1800000500"], True),
        (["--until", "1799999000"], True),
        (["--since", "1799999000", "--until", "1800000500", "--pid", "1"], False),
    ],
)
def test_a_time_that_the_log_does_not_cover_is_a_gap(options, is_outside, tmp_path):
    result = cli.run("events", curl_log().save(tmp_path / "log"), *options)
    assert (result.status, result.out, "not the time that was asked" in result.err) == (0, "", is_outside)


def test_a_long_log_keeps_its_order_and_head_ends_it_quietly(tmp_path):
    log = curl_log(5000).save(tmp_path / "log")
    serials = [int(event["id"].split(":")[1]) for event in cli.spawn("events", log).lines]
    assert serials == list(range(101, 20101))
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", '"$@" | head -1', "-", *cli.COMMAND, "events", log],
        capture_output=True,
        cwd=cli.CHECKOUT,
    )
    assert (done.returncode, done.stderr, done.stdout.count(b"\n")) == (0, b"", 1)


def test_progress_shows_on_a_terminal():
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": theirs, "cwd": cli.CHECKOUT}
    shown, log = b"", curl_log(200).text.encode()
    with subprocess.Popen([*cli.COMMAND, "events", "-"], **options) as process:
        for _ in range(5000):
            process.stdin.write(log)
            try:
                shown = os.read(ours, 100)
                break
            except BlockingIOError:
                continue
    assert shown.startswith(b"reading: ")
