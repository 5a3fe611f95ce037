"""The agents' hook protocols: what they send before and after a call, and how each is told no."""

import hashlib
import json
import os
from contextlib import suppress
from typing import IO, Any

from fencekernel.agents.tools import ToolRequest, agents_call
from fencekernel.gate.call_records import Record, SharedRecording, call_record, default_state, ended
from fencekernel.gate.checker import Checker, Verdict
from fencekernel.gate.policy_cache import Where, cached_policy
from fencekernel.model.errors import InputError
from fencekernel.model.paths import is_within

MAX_INPUT_BYTES = 64 << 20
_BEFORE = ("PreToolUse", "BeforeTool")
_AFTER = ("PostToolUse", "PostToolUseFailure", "AfterTool")
_SHELLS = (b"sh", b"bash", b"dash", b"zsh")


def _bad_input(message: str, line: int | None = None) -> InputError:
    hint = "the agent sends a hook one JSON object; `fencekernel hook install` sets that up"
    return InputError(message, source="standard input", line=line, hint=hint)


def _read(stream: IO[bytes]) -> Record:
    data = stream.read(MAX_INPUT_BYTES + 1)
    if len(data) > MAX_INPUT_BYTES:
        raise _bad_input(f"is larger than {MAX_INPUT_BYTES >> 20} MB")
    try:
        payload = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise _bad_input("is not JSON", getattr(error, "lineno", None)) from None
    if not isinstance(payload, dict) or not isinstance(payload.get("hook_event_name"), str):
        raise _bad_input("has no hook_event_name")
    return payload


def _text(payload: Record, key: str) -> str:
    return value if isinstance(value := payload.get(key), str) else ""


def _agent(payload: Record) -> str:
    if payload["hook_event_name"] in ("BeforeTool", "AfterTool") or "timestamp" in payload:
        return "gemini"
    return (
        "codex" if "turn_id" in payload or "/rollout-" in _text(payload, "transcript_path") else "claude-code"
    )


def _agents_pid() -> int:
    """An agent may start us through `sh -c`."""
    pid = os.getppid()
    with suppress(OSError, ValueError, IndexError):
        with open(f"/proc/{pid}/stat", "rb") as status:
            name, _, rest = status.read().partition(b"(")[2].rpartition(b") ")
        if name in _SHELLS:
            with open(f"/proc/{pid}/cmdline", "rb") as words:
                return int(rest.split()[1]) if b" hook " in words.read() else pid
    return pid


def home_for(options: dict[str, Any]) -> str:
    home = options["home"] or os.path.expanduser(f"~{options['user'] or ''}")
    if home[0] == "~":
        raise InputError(f"there is no user {options['user']!r} on this host", hint="check --user")
    return os.path.abspath(home)


def _workspace(folder: str, manifest: str, journal: SharedRecording) -> str:
    """The agent's folder moves with each `cd`, and the manifest's `./` must not."""
    first = journal.first_description()
    if first.get("manifest") == manifest and _text(first, "cwd"):
        return _text(first, "cwd")
    projects = (os.environ.get(name) for name in ("CLAUDE_PROJECT_DIR", "GEMINI_PROJECT_DIR"))
    return next((each for each in projects if each and is_within(folder, each)), folder)


def respond(stream: IO[bytes], options: dict[str, Any]) -> str:
    payload = _read(stream)
    event, agent = payload["hook_event_name"], options["agent"] or _agent(payload)
    home, manifest = home_for(options), os.path.abspath(options["manifest"])
    state = os.path.abspath(options["state_dir"] or default_state(home))
    folder = os.path.abspath(_text(payload, "cwd") or options["workspace"] or ".")
    described = {"agent": agent, "pid": _agents_pid(), "home": home, "manifest": manifest}
    journal = SharedRecording(
        state, _text(payload, "session_id") or f"{agent}-{described['pid']}", "hook", described
    )
    workspace = described["cwd"] = os.path.abspath(
        options["workspace"] or _workspace(folder, manifest, journal)
    )
    if event in _AFTER:
        _record_end(payload, journal, folder)
    elif event in ("SessionStart", "SessionEnd"):
        journal.append(is_last=event == "SessionEnd")
    if event not in _BEFORE:
        return ""
    call, where = (
        _call(payload, folder),
        Where(manifest, workspace, home, options["binary"], bool(options["trust"])),
    )
    verdict = Checker(cached_policy(where, state), state).check(call.needs(home))
    answer = "deny" if verdict.answer == "ask" and agent != "claude-code" else verdict.answer
    is_observed = bool(options["observe"])
    identifier = _text(payload, "tool_use_id") or f"{_digest(payload)}-{os.urandom(3).hex()}"
    members = call.members() | ({"subagent": subagent} if (subagent := _text(payload, "agent_id")) else {})
    is_refused = answer == "deny" and not is_observed
    journal.append(call_record(identifier, members, verdict, is_refused=is_refused, is_observed=is_observed))
    if verdict.allowed or is_observed:
        return ""
    reason = f"fencekernel: {verdict.reason}"
    if agent == "gemini":
        return json.dumps({"decision": "deny", "reason": reason}) + "\n"
    said = {"hookEventName": "PreToolUse", "permissionDecision": answer, "permissionDecisionReason": reason}
    return json.dumps({"hookSpecificOutput": said}) + "\n"


def _call(payload: Record, folder: str) -> ToolRequest:
    tool, given = _text(payload, "tool_name"), payload.get("tool_input")
    if tool == "apply_patch" and isinstance(given, str):
        given = {"input": given}
    if not tool or not isinstance(given, dict):
        raise _bad_input("has no tool_name and tool_input")
    return agents_call(tool, given, folder)


def _digest(payload: Record) -> str:
    """Gemini gives a call no id, so its end is known by its arguments."""
    asked = json.dumps([payload.get("tool_name"), payload.get("tool_input")], sort_keys=True)
    return hashlib.sha256(asked.encode()).hexdigest()[:12]


def _record_end(payload: Record, journal: SharedRecording, folder: str) -> None:
    identifier, finished, begun = _text(payload, "tool_use_id"), set(), None
    for record in journal.recent_calls(
        f'"id": {json.dumps(identifier)}' if identifier else f'"id": "{_digest(payload)}-'
    ):
        if "end" not in record and record.get("id") not in finished:
            begun = record
            break
        finished.add(record.get("id"))
    if begun is None:
        verdict = Verdict("allow", "it was first seen when it had run")
        members = _call(payload, folder).members()
        begun = call_record(
            identifier or os.urandom(8).hex(), members, verdict, is_refused=False, is_observed=True
        )
    response = payload.get("tool_response")
    has_failed = payload["hook_event_name"] == "PostToolUseFailure" or (
        isinstance(response, dict) and bool(response.get("error"))
    )
    is_background = isinstance(response, dict) and "backgroundTaskId" in response
    journal.append(ended(begun, has_failed=has_failed) | ({"background": True} if is_background else {}))
