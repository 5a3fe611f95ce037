"""The JSON form of a session and its tool calls."""

from typing import Any

from fencekernel.model.clock import rfc3339
from fencekernel.model.session import Session, ToolCall
from fencekernel.text.masking import mask

Json = dict[str, Any]


def present(members: Json) -> Json:
    """A key that does not apply is absent."""
    return {key: value for key, value in members.items() if value not in (None, [], "")}


def masked_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: masked_json(each) for key, each in value.items()}
    if isinstance(value, list):
        return [masked_json(each) for each in value]
    return mask(value) if isinstance(value, str) else value


def time_or_none(time: float | None) -> str | None:
    return None if time is None else rfc3339(time)


def call_object(call: ToolCall) -> Json:
    return present({
        "id": call.id,
        "tool": call.tool,
        "kind": call.kind,
        "status": call.status,
        "start": rfc3339(call.start),
        "end": time_or_none(call.end),
        "commands": call.commands,
        "paths": call.paths,
        "urls": call.urls,
        "cwd": call.cwd,
        "background": call.background or None,
        "subagent": call.subagent,
    })  # fmt: skip


def session_object(session: Session, *, masked: bool) -> Json:
    members = present({
        "id": session.id,
        "agent": session.agent,
        "version": session.version,
        "source": session.source,
        "start": time_or_none(session.start),
        "end": time_or_none(session.end),
        "cwd": session.cwd,
    }) | {"calls": [call_object(call) for call in session.calls.values()]}  # fmt: skip
    return dict(masked_json(members)) if masked else members
