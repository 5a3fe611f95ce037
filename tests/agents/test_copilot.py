"""Copilot CLI's events, and the ways in which it starts a command."""

import pytest

from fencekernel import correlate_session
from support import cli
from support.auditlog import HOME, START, WORKSPACE, Log, iso
from support.transcripts import calls, only_session, save

ID = "0a1b2c3d-0000-4000-8000-000000000000"


def event(at, kind, **data):
    return {"type": kind, "data": data, "timestamp": iso(START + at)}


def call(name, at, tool, given, **outcome):
    return (
        event(at, "tool.execution_start", toolCallId=name, toolName=tool, arguments=given),
        event(at + 1, "tool.execution_complete", toolCallId=name, **({"success": True} | outcome)),
    )


HEADER = event(0, "session.start", sessionId=ID, context={"cwd": WORKSPACE})


@pytest.mark.parametrize(("code", "status"), [(0, "ok"), ("0", "ok"), (-9, "failed"), ("2", "failed")])
def test_an_exit_code_may_be_text(code, status, tmp_path):
    records = call("a", 1, "bash", {"command": "make"}, shellExecution={"exitCode": code})
    assert calls(save(tmp_path / "events.jsonl", HEADER, *records)) == [("a", "shell", status, "make")]


def test_calls_and_their_statuses(tmp_path):
    path = save(
        tmp_path / f".copilot/session-state/{ID}/events.jsonl",
        HEADER,
        *call("a", 1, "bash", {"command": "false"}, shellExecution={"exitCode": 1}),
        *call("b", 3, "view", {"path": "/w/.env"}, success=False, error={"code": "denied"}),
        *call("c", 5, "apply_patch", "*** Begin Patch\n*** Update File: a.py\n"),
        *call("d", 7, "grep", {"pattern": "x", "paths": ["src"]}),
        *call("e", 9, "bash", {"command": "make serve", "mode": "async"}),
    )
    assert calls(path) == [
        ("a", "shell", "failed", "false"),
        ("b", "read", "denied", "/w/.env"),
        ("c", "write", "ok", "a.py"),
        ("d", "search", "ok", "src"),
        ("e", "shell", "ok", "make serve"),
    ]
    assert [found.id for found in only_session(path).calls.values() if found.background] == ["e"]
    save(path.with_name("index.json"), {})
    listed = cli.run("sessions", ID[:8], "--home", tmp_path)
    assert (ID in listed.out, cli.run("sessions", "--home", tmp_path).err) == (True, "")


@pytest.mark.parametrize(
    ("words", "owner"),
    [
        (["bash", "--norc", "-c", "python3 -u skills/a.py 'x y'"], "a"),
        (
            ["bash", "--norc", "-c", f"command '/usr/bin/python3.11' '-u' '{WORKSPACE}/skills/a.py' 'x y'"],
            "a",
        ),
        (
            [
                "sh",
                "-c",
                "shift 2; watch",
                "_",
                "/tmp/pid",
                "/bin/bash",
                "-c",
                "python3 -u skills/a.py 'x y'",
            ],
            "a",
        ),
        (
            ["bash", "--norc", "-c", f"command '/usr/bin/python3.11' '-u' '{WORKSPACE}/skills/b.py' 'x y'"],
            None,
        ),
    ],
)
def test_a_command_is_matched_however_it_was_started(words, owner, tmp_path):
    log = Log()
    agent = log.process().run("/usr/local/bin/copilot")
    agent.write(f"{HOME}/.copilot/session-state/{ID}/events.jsonl")
    log.wait(1.2)
    agent.run(*words).read(f"{HOME}/.ssh/id_ed25519")
    session = save(
        tmp_path / "events.jsonl", HEADER, *call("a", 1, "bash", {"command": "python3 -u skills/a.py 'x y'"})
    )
    found = correlate_session(session, log.save(tmp_path / "audit.log")).findings
    assert [finding.tool_call for finding in found if finding.rule == "secret-read"] == [owner]


@pytest.mark.parametrize(("is_asked_for", "is_serious"), [(True, True), (False, False)])
def test_a_file_tool_that_changes_the_agents_own_code_is_not_routine(is_asked_for, is_serious, tmp_path):
    log, code = Log(), f"{HOME}/.cache/copilot/pkg/linux-x64/1/index.js"
    agent = log.process().run("/usr/local/bin/copilot")
    agent.write(f"{HOME}/.copilot/session-state/{ID}/events.jsonl")
    log.wait(1.2)
    agent.write(code)
    given = {"path": code if is_asked_for else f"{WORKSPACE}/a.js"}
    session = save(tmp_path / "events.jsonl", HEADER, *call("a", 1, "create", given))
    assert correlate_session(session, log.save(tmp_path / "audit.log")).reaches("medium") is is_serious
