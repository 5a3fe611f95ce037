"""Handles one hook event: reads the agent's payload, checks and records the call, and builds the reply."""

import hashlib
import json
import os
from typing import IO, TYPE_CHECKING

from fencekernel.agents.hook_dialects import DIALECTS, dialect_of
from fencekernel.agents.tools import ToolRequest, request_from_arguments
from fencekernel.evidence.writer import SharedRecording
from fencekernel.gate.agent_process import agent_pid
from fencekernel.gate.call_records import call_record, ended
from fencekernel.gate.checker import Verdict
from fencekernel.gate.in_force import PolicySource
from fencekernel.gate.live_checker import LiveChecker
from fencekernel.model.errors import InputError
from fencekernel.model.json_values import JsonObject, mapping, present
from fencekernel.model.paths import default_state, is_within
from fencekernel.policy.options import ManifestOptions

if TYPE_CHECKING:
    from fencekernel.gate.hook import HookSettings

MAX_INPUT_BYTES = 64 << 20


def _bad_input(message: str, line: int | None = None) -> InputError:
    hint = "the agent sends a hook one JSON object; `fencekernel hook install` sets that up"
    return InputError(message, source="standard input", line=line, hint=hint)


def _read_payload(stream: IO[bytes]) -> JsonObject:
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


def _text(payload: JsonObject, key: str) -> str:
    return value if isinstance(value := payload.get(key), str) else ""


def _home(options: ManifestOptions) -> str:
    home = options.home or os.path.expanduser(f"~{options.user or ''}")
    if home[0] == "~":
        raise InputError(f"there is no user {options.user!r} on this host", hint="check --user")
    return os.path.abspath(home)


def _workspace(folder: str, manifest: str, recording: SharedRecording) -> str:
    """Return the folder that the session began in, so that a `cd` does not move the manifest's `./`."""
    first = recording.stored_description()
    if first.get("manifest") == manifest and _text(first, "cwd"):
        return _text(first, "cwd")
    projects = (os.environ.get(dialect.project_variable) for dialect in DIALECTS.values())
    return next((project for project in projects if project and is_within(folder, project)), folder)


def respond(stream: IO[bytes], settings: "HookSettings") -> str:
    """Record one hook event, and return the reply to the agent, which is empty for an allowed call."""
    payload, options = _read_payload(stream), settings.options
    event, dialect = payload["hook_event_name"], DIALECTS.get(settings.agent or "") or dialect_of(payload)
    home, manifest = _home(options), os.path.abspath(str(settings.manifest))
    state = os.path.abspath(settings.state_dir or default_state(home))
    folder = os.path.abspath(_text(payload, "cwd") or options.workspace or ".")
    pid = agent_pid()
    description = {"agent": dialect.name, "pid": pid, "home": home, "manifest": manifest}
    session = _text(payload, "session_id") or f"{dialect.name}-{pid}"
    recording = SharedRecording(state, session, "hook", description)
    if settings.keep_days and not os.path.exists(recording.path):
        from fencekernel.gate.pruning import prune

        prune(state, settings.keep_days)
    workspace = os.path.abspath(options.workspace or _workspace(folder, manifest, recording))
    description["cwd"] = workspace
    # Any agent's name for an event counts, so that a wrong --agent lets no call through unchecked.
    known = DIALECTS.values()
    source = PolicySource(manifest, options.at(workspace, home), cache=state)
    checker = LiveChecker(source, home, state, asks=not settings.observe)
    has_failed = any(event in other.after_failure for other in known)
    if has_failed or any(event in other.after for other in known):
        _record_end(payload, recording, folder, has_failed=has_failed)
        return _feedback(payload, folder, checker) if source.is_confined and not settings.observe else ""
    if (is_last := any(event in other.session_end for other in known)) or event == "SessionStart":
        recording.append(is_last=is_last)
    if not any(event == other.before for other in known):
        return ""

    request = _request(payload, folder)
    verdict = checker.check(request)
    answer = "deny" if verdict.answer == "ask" and not dialect.can_ask else verdict.answer
    if answer == "ask" and dialect.ask_overrides_denials:
        from fencekernel.gate.gemini_policy import may_ask

        answer = "ask" if may_ask(request, pid, home, workspace) else "deny"
    identifier = _text(payload, "tool_use_id") or f"{_call_digest(payload)}-{os.urandom(3).hex()}"
    members = request.members() | present({"subagent": _text(payload, "agent_id")})
    is_refused = answer == "deny" and not settings.observe
    record = call_record(identifier, members, verdict, is_refused=is_refused, is_observed=settings.observe)
    recording.append(record)
    if verdict.allowed or settings.observe:
        return ""
    return dialect.refusal_text(answer, f"fencekernel: {verdict.reason}") + "\n"


def _feedback(payload: JsonObject, folder: str, checker: LiveChecker) -> str:
    """Return the reply to a finished call: why it was refused, if it was. All three agents read this form."""
    from fencekernel.gate.failures import explain_failure, refused_lines

    lines = refused_lines(payload.get("error")) or refused_lines(payload.get("tool_response"))
    if not (lines and (text := explain_failure(lines, _request(payload, folder), checker))):
        return ""
    reply = {"hookEventName": payload["hook_event_name"], "additionalContext": text}
    return json.dumps({"hookSpecificOutput": reply}) + "\n"


def _request(payload: JsonObject, folder: str) -> ToolRequest:
    tool, given = _text(payload, "tool_name"), payload.get("tool_input")
    if not tool or not isinstance(given, dict | str):
        raise _bad_input("has no tool_name and tool_input")
    return request_from_arguments(tool, given, folder)


def _call_digest(payload: JsonObject) -> str:
    """Hash a call's tool and arguments, which identify the call for Gemini, since it gives no id."""
    asked = json.dumps([payload.get("tool_name"), payload.get("tool_input")], sort_keys=True)
    return hashlib.sha256(asked.encode()).hexdigest()[:12]


def _record_end(payload: JsonObject, recording: SharedRecording, folder: str, *, has_failed: bool) -> None:
    identifier = _text(payload, "tool_use_id")
    id_text = f'"id": {json.dumps(identifier)}' if identifier else f'"id": "{_call_digest(payload)}-'
    finished, started = set(), None
    for record in recording.recent_calls(id_text):
        if "end" not in record and record.get("id") not in finished:
            started = record
            break
        finished.add(record.get("id"))
    if started is None:
        verdict = Verdict("allow", "the hook saw this call only after it had run")
        members = _request(payload, folder).members()
        identifier = identifier or os.urandom(8).hex()
        started = call_record(identifier, members, verdict, is_refused=False, is_observed=True)
    response = mapping(payload.get("tool_response"))
    record = ended(started, has_failed=has_failed or bool(response.get("error")))
    if "backgroundTaskId" in response:
        record["background"] = True
    recording.append(record)
