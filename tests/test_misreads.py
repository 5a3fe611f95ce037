"""Tests inputs that are easy to misread in silence: each is read right, or its fault is named."""

import json

import pytest

from fencekernel.system.variables import read_variables
from fencekernel.telemetry.audit.line_breaks import split_joined
from support import cli, transcripts
from support.auditlog import Log
from support.story import launch


def session_in(tmp_path, *records):
    (tmp_path / "log.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
    result = cli.run("sessions", tmp_path / "log.jsonl", "--format", "json")
    return result.json["sessions"][0]["calls"], result.out + result.err


@pytest.mark.parametrize("prefix", ["", "node=web "])
def test_records_that_are_joined_on_one_line_give_the_same_events(prefix, tmp_path):
    log = Log()
    log.process().run("/usr/bin/wc", "-l", "a b").read("/srv/a b")
    events = {}
    for line in log.text.splitlines():
        events.setdefault(line.split()[1], []).append(prefix + line)
    for name, between in (("apart", "\n"), ("joined", " ")):
        (tmp_path / name).write_text("".join(between.join(lines) + "\n" for lines in events.values()))
    apart = cli.run("events", tmp_path / "apart")
    assert "/srv/a b" in apart.out and cli.run("events", tmp_path / "joined") == apart


@pytest.mark.parametrize("prefix", ["", "node=web "])
@pytest.mark.parametrize("command", [["events"], ["tail", "--profile", "skill", "--format", "events"]])
@pytest.mark.parametrize("apart", [1, 2])
def test_records_that_are_joined_after_the_first_few_give_the_same_events(prefix, command, apart):
    log = Log()
    process = launch(log).run("/usr/bin/wc", "-l", "a b")
    process.read("/srv/a b")
    process.connect(("192.0.2.7", 443))
    events = {}
    for line in log.lines:
        events.setdefault(line.split()[1], []).append(prefix + line)
    joined = [line for lines in events.values() for line in (*lines[:apart], " ".join(lines[apart:])) if line]
    expected, found = (
        cli.spawn(*command, "-", input="".join(f"{line}\n" for line in lines).encode())
        for lines in ([prefix + line for line in log.lines], joined)
    )
    assert "/srv/a b" in expected.out and found == expected


def test_a_path_that_is_joined_to_an_unknown_record_is_a_gap(tmp_path):
    log = Log()
    log.process().read("/srv/a")
    (tmp_path / "log").write_text(
        log.text.replace("type=CWD", "type=NOVEL").replace("\ntype=PATH", " type=PATH")
    )
    assert "lack their PATH record" in cli.run("events", tmp_path / "log").err


@pytest.mark.parametrize("is_in_the_name", [True, False])
def test_a_sockets_name_does_not_pose_as_a_joined_record(is_in_the_name):
    header = b"msg=audit(1800000000.000:7):"
    record = b" type=CWD %s cwd=00" % header
    name, after = (b"a" + record, b"") if is_in_the_name else (b"a", record)
    shown = b"saddr=0100%s#035SADDR={ saddr_fam=local path=%s }" % (name.hex().upper().encode(), name)
    lines = split_joined(b"\ntype=SOCKADDR %s %s%s" % (header, shown, after))
    assert (b"\ntype=CWD" in lines) is not is_in_the_name


def test_text_in_a_users_record_does_not_pose_as_a_record(tmp_path):
    log = Log()
    log.process().run("/usr/bin/forged")
    lines = [
        line for line in log.text.splitlines() if line.split()[1] == log.text.splitlines()[-1].split()[1]
    ]
    (tmp_path / "log").write_text(
        f"type=USER {lines[0].split()[1]} pid=1 uid=1000 msg='x {' '.join(lines)}'\n"
    )
    assert [event["kind"] for event in cli.run("events", tmp_path / "log").lines if "kind" in event] == [
        "other"
    ]


@pytest.mark.parametrize(
    ("given", "key", "expected", "said"),
    [
        ({"status": "Denied"}, "status", "denied", None),
        ({"status": "error"}, "status", "failed", None),
        ({"status": "odd"}, "status", "ok", "that is not"),
        ({"status": "odd", "end": None}, "status", "unfinished", "that is not"),
        ({"status": False}, "status", "ok", "that is not"),
        ({"status": "running", "end": None}, "status", "unfinished", None),
        ({"command": {"line": "make"}}, "commands", None, 'not text in "command"'),
        ({"read": ["a", 1]}, "paths", ["a"], 'not text in "read"'),
        ({"command": ["make", "all"]}, "commands", ["make all"], None),
        ({"end": 1800000015000}, "end", "2027-01-15T08:00:15.000Z", None),
        ({"end": "1800000015.5"}, "end", "2027-01-15T08:00:15.500Z", None),
        ({"end": "2027-01-15T09:00:15+01:00"}, "end", "2027-01-15T08:00:15.000Z", None),
        ({"end": "2027-01-15T09:00:15"}, "end", "2027-01-15T09:00:15.000Z", "no zone"),
        ({"end": "15/01/2027"}, "end", None, "is not a time"),
    ],
)
def test_our_own_format_is_read_where_it_is_clear_and_named_where_not(given, key, expected, said, tmp_path):
    call = {"type": "call", "id": "1", "start": 1800000010, "end": 1800000011, "command": "make"}
    (found,), output = session_in(tmp_path, {"type": "session", "schema": 1}, call | given)
    assert found.get(key) == expected
    assert said in output if said else "gap: " not in output


@pytest.mark.parametrize(
    ("later", "is_gap"),
    [({"command": "curl"}, True), ({"write": "a"}, True), ({"command": "make"}, False), ({}, False)],
)
def test_a_later_line_that_gives_a_call_another_target_is_a_gap(later, is_gap, tmp_path):
    call = {"type": "call", "id": "1", "start": 1800000010}
    records = {"type": "session", "schema": 1}, call | {"command": "make"}, call | later
    (found,), output = session_in(tmp_path, *records)
    assert (found["commands"], 'use a new "id"' in output) == (["make"], is_gap)


@pytest.mark.parametrize(("later", "is_gap"), [("write", True), ("read", False)])
def test_a_later_line_that_writes_what_a_call_read_is_a_gap(later, is_gap, tmp_path):
    call = {"type": "call", "id": "1", "start": 1800000010}
    records = {"type": "session", "schema": 1}, call | {"read": "a"}, call | {later: "a"}
    assert ('use a new "id"' in session_in(tmp_path, *records)[1]) == is_gap


@pytest.mark.parametrize("has_item", [False, True])
def test_a_command_that_a_codex_user_typed_is_one_call(has_item, tmp_path):
    def record(second, kind, **payload):
        return {"timestamp": f"2027-01-15T08:00:{second:02}Z", "type": kind, "payload": payload}

    text = "<user_shell_command>\n<command>\nls\n</command>\n<result>\nExit code: 2\nDuration: 3.0 seconds\n"
    item = {"id": "a", "command": ["bash", "-lc", "ls"], "exit_code": 2}
    records = [record(0, "session_meta", id="s", cwd="/srv")]
    records += [
        record(9, "event_msg", type="item_completed", item=item, started_at_ms=1800000006000)
    ] * has_item
    records += [record(9, "response_item", type="message", role="user", content=[{"text": text}])]
    (call,), _ = session_in(tmp_path, *records)
    assert (call["commands"], call["status"], call["start"]) == (["ls"], "failed", "2027-01-15T08:00:06.000Z")


def test_geminis_spans_give_their_arguments_and_ids(tmp_path):
    values = {
        "operation.name": "tool_call",
        "tool.call_id": "c1",
        "input.messages": '{"args": {"command": "ls"}}',
    }
    attributes = [{"key": f"gen_ai.{key}", "value": {"stringValue": value}} for key, value in values.items()]
    span = {
        "traceId": "t",
        "spanId": "s",
        "startTimeUnixNano": "1800000010000000000",
        "attributes": attributes,
    }
    (call,), _ = session_in(tmp_path, {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]})
    assert (call["id"], call["commands"]) == ("c1", ["ls"])


@pytest.mark.parametrize(("value", "status"), [("hom", 1), ("[temp, hom]", 1), ("Home", 0), ("hom*", 0)])
def test_a_value_that_a_field_never_has_is_named(value, status, tmp_path):
    rule = f"title: T\nlogsource: {{category: file}}\ndetection:\n  a: {{Area: {value}}}\n  condition: a"
    (tmp_path / "rule.yml").write_text(rule)
    result = cli.run("rules", "check", tmp_path)
    assert (result.status, "`Area: hom` can never match; did you mean 'home'?" in result.out) == (
        status,
        status,
    )


@pytest.mark.parametrize(
    ("field", "wrong", "right"),
    [
        ("ProgramKind", "shell", "shells"),
        ("Protection", "shh", "ssh"),
        ("ProtectionCategory", "secrets", "secret"),
        ("Error", "EACCESS", "EACCES"),
        ("Named", "mabye", "maybe"),
        ("Refused", "ture", "true"),
    ],
)
def test_each_field_with_few_values_is_checked(field, wrong, right, tmp_path):
    for value, status in ((wrong, 1), (right, 0)):
        rule = f"title: T\nlogsource: {{}}\ndetection:\n  a: {{{field}: {value}}}\n  condition: a"
        (tmp_path / "rule.yml").write_text(rule)
        result = cli.run("rules", "check", tmp_path)
        assert (result.status, f"did you mean '{right}'?" in result.out) == (status, status)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("```yaml\nname: m\n```\n", ":1: has a Markdown fence"),
        ("name: m\ncapabilities:\n\xa0\xa0network: {}\n", ":3: has a no-break space"),
        ("name:\xa0m\n", ":1: has a no-break space"),
        ("name: m  # a\xa0note ```\n", None),
    ],
)
def test_what_pasting_left_in_yaml_is_named(text, said, tmp_path):
    (tmp_path / "m.yaml").write_text(text)
    result = cli.run("check", tmp_path / "m.yaml")
    assert (result.status, said in result.err) == (2, True) if said else result.status == 0


_UNKNOWN = {"type": "novel", "name": "run", "arguments": {"cmd": "make"}, "id": "x"}
_AT = {"timestamp": "2027-01-15T08:00:01Z"}


@pytest.mark.parametrize(
    ("header", "wrap"),
    [
        (transcripts.HEADER, lambda inner: _AT | {"type": "response_item", "payload": inner}),
        (
            transcripts.HEADER,
            lambda inner: _AT | {"type": "event_msg", "payload": {"type": "item_completed", "item": inner}},
        ),
        (transcripts.use("a", 0), lambda inner: transcripts.claude("assistant", inner, 1)),
        (transcripts.use("a", 0), lambda inner: _AT | {"type": "novel", "data": inner}),
        (transcripts.use("a", 0), lambda inner: inner),
        ({"sessionId": "s", "projectHash": "h", "startTime": _AT["timestamp"]}, lambda inner: _AT | inner),
        (
            _AT | {"type": "session.start", "data": {}},
            lambda inner: _AT | {"type": "tool.novel", "data": inner},
        ),
    ],
)
def test_an_unknown_record_is_a_gap_if_it_looks_like_a_call(header, wrap, tmp_path):
    for inner, count in ((_UNKNOWN, 1), ({"type": "novel", "name": "a title", "id": "x"}, 0)):
        path = transcripts.save(tmp_path / "log.jsonl", header, wrap(inner))
        assert len(transcripts.only_session(path).gaps) == count


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_any_line_end_in_a_session_or_an_env_file(ending, tmp_path):
    text = transcripts.jsonl(transcripts.use("a", 0), transcripts.result("a", 1))
    (tmp_path / "log.jsonl").write_text(text, newline=ending)
    session = transcripts.only_session(tmp_path / "log.jsonl")
    assert (session.calls["a"].status, session.gaps) == ("ok", [])
    (tmp_path / "env").write_text("# keys\nA=1\nB='2'\n", newline=ending)
    assert read_variables(str(tmp_path / "env")) == {"A": "1", "B": "2"}


@pytest.mark.parametrize(("value", "status"), [("TRUE", 0), ("False", 0), ("maybe", 2)])
def test_a_boolean_may_be_in_any_case(value, status, tmp_path):
    case = f"manifest: {cli.SAMPLES}/manifest.yaml\ntrust: {value}\n"
    case += "cases: [{name: a, refuse: {read: ~/.ssh/a}}]"
    (tmp_path / "cases.yaml").write_text(case)
    assert cli.run("test", tmp_path / "cases.yaml").status == status
