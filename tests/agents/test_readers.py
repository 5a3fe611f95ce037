import json

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from fencekernel.agents.logs.find import find_sessions
from fencekernel.agents.logs.formats import SessionLog
from fencekernel.model.errors import InputError
from support import cli
from support.auditlog import START, iso
from support.transcripts import HEADER, calls, claude, codex, jsonl, only_session, result, save, use

REFUSAL = "The user doesn't want to proceed with this tool use."


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        (result("a", 2), "ok"),
        (result("a", 2, REFUSAL), "ok"),
        (result("a", 2, f"Exit code 1\n{REFUSAL}", True), "failed"),
        (result("a", 2, REFUSAL, True, permissionDecision={"decision": "accept"}), "failed"),
        (result("a", 2, [{"type": "text", "text": REFUSAL}], True), "denied"),
        (result("a", 2, "No.", True, toolDenialKind="user-rejected"), "denied"),
        (result("a", 2, "<tool_use_error>bad input</tool_use_error>", True), "invalid"),
        (result("other", 2), "unfinished"),
    ],
)
def test_claude_tells_refused_from_failed(answer, status, tmp_path):
    assert calls(save(tmp_path / "s", use("a", 1), answer)) == [("a", "shell", status, "make")]


def test_claude_background_and_typed_commands(tmp_path):
    typed = claude("user", None, 5, uuid="u") | {"message": {"content": "<bash-input>ls</bash-input>"}}
    path = save(
        tmp_path / "s",
        use("a", 1),
        result("a", 2, toolUseResult={"backgroundTaskId": "b1"}),
        use("b", 3),
        result("b", 4),
        typed,
    )
    assert {call.id: (call.subject, call.background) for call in only_session(path).calls.values()} == {
        "a": ("make", True), "b": ("make", False), "u": ("ls", True),
    }  # fmt: skip


@pytest.mark.parametrize(
    "place",
    ["agent-x.jsonl", "sess-0001/subagents/agent-x.jsonl", "sess-0001/subagents/workflows/w/agent-x.jsonl"],
)
def test_claude_subagents_join_their_parent(place, tmp_path):
    save(tmp_path / place, use("b", 2, agentId="x"))
    save(tmp_path / "agent-y.jsonl", use("c", 2, agentId="y", session="another"))
    session = only_session(save(tmp_path / "sess-0001.jsonl", use("a", 1, "Agent", {"prompt": "go"})))
    assert [(call.id, call.subagent) for call in session.calls.values()] == [("a", None), ("b", "x")]


def test_a_forks_copied_history_is_its_parents(tmp_path):
    save(tmp_path / "a.jsonl", use("one", 1, session="fork"), use("two", 50, session="fork"))
    save(tmp_path / "b.jsonl", use("one", 1, session="parent"))
    assert {session.id: list(session.calls) for session in find_sessions(str(tmp_path), []).sessions} == {
        "parent": ["one"],
        "fork": ["two"],
    }


def test_damage_is_survived_and_counted(tmp_path):
    first, second, third, fourth = (json.dumps(use(name, 1)) for name in "abcd")
    huge = json.dumps(result("a", 2, "x" * 23_000_000 + "\u2028\ud800"))
    (tmp_path / "s").write_text(
        f"\ufeff{first}\r\n{huge}\n{first}\n{second}{third}\n"
        f"{first[:70]}{fourth}\n\0\0\0\n{'[' * 100_000}\n{second[:30]}"
    )
    session = only_session(tmp_path / "s")
    assert list(session.calls) == list("abcd")
    assert sorted((gap.message[:8], gap.line, gap.count) for gap in session.gaps) == [
        ("broken l", 5, 4),
        ("records ", 4, 1),
        ("repeated", 3, 1),
    ]


def function(at, name, call="c", **given):
    return codex(
        at, "response_item", type="function_call", name=name, call_id=call, arguments=json.dumps(given)
    )


def output(at, text):
    return codex(at, "response_item", type="function_call_output", call_id="c", output=text)


def custom(name, source):
    return codex(1, "response_item", type="custom_tool_call", name=name, call_id="c", input=source)


def item(**fields):
    return codex(
        2, "event_msg", type="item_completed", item={"type": "CommandExecution", "id": "exec-1"} | fields
    )


PATCH = "*** Begin Patch\n*** Update File: a.py\n*** Move to: b.py\n*** End Patch"


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        (
            [
                function(1, "shell", command=["bash", "-lc", "make"]),
                output(2, '{"metadata":{"exit_code":2}}'),
            ],
            ("shell", "failed", "make"),
        ),
        (
            [function(1, "shell", command=["ls", "a b"]), output(2, "exec command rejected by user")],
            ("shell", "denied", "ls 'a b'"),
        ),
        (
            [
                function(1, "exec_command", cmd="make"),
                output(2, "Process exited with code 0\nOutput:\nrejected by user"),
            ],
            ("shell", "ok", "make"),
        ),
        (
            [
                function(1, "exec_command", cmd="make"),
                item(id="c", command=["sh", "-c", "make"], status="declined"),
            ],
            ("shell", "denied", "make"),
        ),
        (
            [codex(1, "response_item", type="local_shell_call", call_id="c", action={"command": ["id"]})],
            ("shell", "unfinished", "id"),
        ),
        ([custom("apply_patch", PATCH)], ("write", "unfinished", "a.py, b.py")),
        (
            [custom("exec", 'await tools.exec_command({cmd:"echo \\"hi\\""})')],
            ("shell", "unfinished", 'echo "hi"'),
        ),
        (
            [custom("exec", "tools.exec_command({cmd: computed})"), item(command=["bash", "-lc", "date"])],
            ("shell", "ok", "date"),
        ),
    ],
)
def test_codex_generations(records, expected, tmp_path):
    assert calls(save(tmp_path / "s", HEADER, *records)) == [("c", *expected)]


def test_codex_calls_logged_after_their_run_start_at_the_record_before(tmp_path):
    path = save(
        tmp_path / "s",
        HEADER,
        codex(5, "turn_context"),
        function(60, "shell", command=["make"]),
        output(60, "ok"),
    )
    assert only_session(path).calls["c"].start == START + 5


def test_the_oldest_codex_rollout_compressed(tmp_path):
    records = [
        {"id": "t", "timestamp": iso(START), "instructions": None},
        {"record_type": "state"},
        function(0, "shell", command=["id"])["payload"],
    ]
    (tmp_path / "r.jsonl.zst").write_bytes(zstandard.compress(jsonl(*records).encode()))
    assert calls(tmp_path / "r.jsonl.zst") == [("c", "shell", "unfinished", "id")]


def test_a_codex_subagent_joins_its_parent_without_the_restamped_history(tmp_path):
    copied = [
        codex(9, "session_meta", id="child", parent_thread_id="thread-1"),
        HEADER | {"timestamp": iso(START + 9)},
        function(9, "shell", "old", command=["id"]),
    ]
    save(tmp_path / "rollout-2.jsonl", *copied, function(15, "shell", "new", command=["ls"]))
    session = only_session(save(tmp_path / "rollout-1.jsonl", HEADER, function(1, "shell", command=["id"])))
    assert [(call.id, call.subagent) for call in session.calls.values()] == [("c", None), ("new", "child")]


@pytest.mark.parametrize("as_document", [False, True])
def test_gemini_keeps_calls_that_were_rewound(as_document, tmp_path):
    def call(name, tool, status, text, **given):
        answer = [{"functionResponse": {"response": {"error": text}}}]
        return {
            "id": name,
            "name": tool,
            "args": given,
            "status": status,
            "timestamp": iso(START + 3),
            "result": answer,
        }

    header = {"sessionId": "g", "projectHash": "0", "startTime": iso(START)}
    message = {"id": "m", "type": "gemini", "timestamp": iso(START + 1)}
    done = message | {
        "toolCalls": [
            call("a", "run_shell_command", "success", "", command="make"),
            call("b", "write_file", "cancelled", "User denied execution.", file_path="/x"),
        ]
    }
    path = save(tmp_path / "p/chats/s.jsonl", header, message, done, {"$set": {"messages": []}})
    (tmp_path / "p/.project_root").write_text("/w\n")
    if as_document:
        path.write_text(json.dumps(header | {"messages": [done]}, indent=2))
    assert calls(path) == [("a", "shell", "ok", "make"), ("b", "write", "denied", "/x")]
    assert only_session(path).cwd == "/w"


def otlp(**attributes):
    pairs = [
        {"key": key.replace("__", "."), "value": {"stringValue": value}} for key, value in attributes.items()
    ]
    span = {
        "traceId": "t",
        "spanId": "s",
        "startTimeUnixNano": str(int(START * 1e9)),
        "endTimeUnixNano": (START + 1) * 1e9,
        "attributes": pairs,
    }
    return {
        "resourceSpans": [
            {
                "resource": {"attributes": [{"key": "process.pid", "value": {"intValue": "41"}}]},
                "scopeSpans": [{"spans": [span]}],
            }
        ]
    }


SPAN = otlp(gen_ai__operation__name="execute_tool", gen_ai__tool__call__arguments='{"command": "make"}')


def test_opentelemetry(tmp_path):
    assert calls(save(tmp_path / "s", SPAN)) == [("s", "shell", "ok", "make")]
    assert only_session(tmp_path / "s").pid == 41


def skillfence(decision):
    return {
        "event_id": "e",
        "timestamp": iso(START),
        "session_id": "s",
        "event_type": "filesystem.read",
        "resource": "~/x",
        "decision": decision,
    }


def test_skillfences_last_decision_stands(tmp_path):
    assert calls(save(tmp_path / "s", skillfence("pending"), skillfence("rejected"))) == [
        ("e", "read", "denied", "~/x")
    ]


NATIVE = [
    {"type": "session", "schema": 1, "id": "n", "agent": "mine", "cwd": "/w"},
    {"type": "call", "id": "1", "start": START, "write": ["a"]},
    {"type": "call", "id": "1", "end": iso(START + 1), "status": "failed"},
]


def test_our_own_format(tmp_path):
    assert calls(save(tmp_path / "s", *NATIVE)) == [("1", "write", "failed", "a")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no such file"),
        ("", "is empty"),
        ("name: x\n", "not an agent's log"),
        ('{"a": 1}\n', "not an agent's log"),
        ("type=CWD msg=audit(1.000:1): cwd=1\n", "is an audit log"),
        ('{"jsonrpc": "2.0", "id": 1}', "MCP"),
        (jsonl(otlp(a="b")), "no execute_tool span"),
        (jsonl(NATIVE[0] | {"schema": 2}), "upgrade"),
    ],
)
def test_an_unusable_file_is_exit_2_with_its_reason(content, message, tmp_path):
    if content is not None:
        (tmp_path / "s").write_text(content)
    refusal = cli.run("correlate", tmp_path / "s", cli.SAMPLES / "theft/audit.log.gz")
    assert (refusal.status, refusal.out, refusal.err.count("error:")) == (2, "", 1)
    assert message in refusal.err


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "id", "command"]), inner)
    ),
    max_leaves=4,
)
LOGS = [
    [use("a", 1), result("a", 2, toolUseResult={"backgroundTaskId": "b"})],
    [
        HEADER,
        function(1, "shell", command=["id"]),
        item(id="c", command=["id"], changes={"a": {}}),
        output(2, "x"),
    ],
    [
        {
            "sessionId": "g",
            "projectHash": "0",
            "messages": [
                {
                    "id": "m",
                    "timestamp": iso(START),
                    "toolCalls": [{"name": "glob", "args": {"dir_path": "a"}}],
                }
            ],
        }
    ],
    [SPAN],
    [skillfence("allowed")],
    NATIVE,
]


@given(st.sampled_from(LOGS), st.randoms(use_true_random=False), ANY_JSON)
def test_a_value_of_the_wrong_type_crashes_no_reader(records, rng, stranger):
    def spoiled(value):
        if rng.random() < 0.06:
            return stranger
        if isinstance(value, dict):
            return {key: spoiled(each) for key, each in value.items()}
        return [spoiled(each) for each in value] if isinstance(value, list) else value

    log = SessionLog("s")
    try:
        log.feed((1, {key: spoiled(value) for key, value in record.items()}) for record in records)
    except InputError as error:
        assert "schema" in error.message
    for session in log.reader.sessions.values() if log.reader else ():
        assert all(isinstance(call.subject, str) and call.start >= 0 for call in session.calls.values())
