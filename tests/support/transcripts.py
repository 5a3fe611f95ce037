"""Writes and reads back agents' logs."""

import json

from fencekernel.agents.logs.find import find_sessions
from support.auditlog import START, iso


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def save(path, *records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(jsonl(*records))
    return path


def only_session(path):
    (session,) = find_sessions(str(path), []).sessions
    return session


def calls(path):
    return [(call.id, call.kind, call.status, call.subject) for call in only_session(path).calls.values()]


def claude(role, block, at, session="sess-0001", **extra):
    return {
        "type": role,
        "sessionId": session,
        "cwd": "/w",
        "timestamp": iso(START + at),
        "message": {"content": [block]},
    } | extra


def use(call, at, tool="Bash", given=None, **extra):
    return claude(
        "assistant",
        {"type": "tool_use", "id": call, "name": tool, "input": given or {"command": "make"}},
        at,
        **extra,
    )


def result(call, at, text="ok", is_error=False, **extra):
    return claude(
        "user",
        {"type": "tool_result", "tool_use_id": call, "content": text, "is_error": is_error},
        at,
        **extra,
    )


def codex(at, kind, **payload):
    return {"timestamp": iso(START + at), "type": kind, "payload": payload}


HEADER = codex(0, "session_meta", id="thread-1", cwd="/w")
