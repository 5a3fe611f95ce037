"""Loads each agent's hook protocol from the `NAME.hook.json` files in this folder.

They are JSON because the hook runs on every tool call, and importing a YAML parser is slow.
"""

import json
import os
from collections.abc import Mapping, Sequence

from fencekernel.model.json_values import JsonObject


class HookDialect:
    """One agent's hook protocol. Each attribute is a key of its file; those with a value are optional."""

    name: str
    # The file in the agent's folder that lists its hooks, and the unit of the timeouts there.
    settings_file: str
    timeout_units_per_second = 1
    # What to tell the user after `hook install`.
    install_note = ""
    # The names of its hook events.
    before: str
    after: Sequence[str]
    after_failure: Sequence[str] = ()
    session_end: Sequence[str] = ()
    # The most seconds that it allows a hook at a session's end, if that is less than for others.
    session_end_timeout = 0
    # The JSON that stops a call, with "$answer" and "$reason" to fill in. Without `can_ask`, ask is deny.
    refusal: JsonObject
    can_ask = False
    # The JSON that asks, if it differs; and whether asking would lift a denial of the agent's own.
    question: JsonObject | None = None
    ask_overrides_denials = False
    # Its tools by role: shell, other-shell, monitor, read, write, upload, patch, search, glob, fetch,
    # fetch-from-text, or prose for one whose arguments are only text for a person or a model.
    tools: dict[str, list[str]]
    # The variable that holds its project's folder, and the `_meta` key in which it gives MCP a call's id.
    project_variable = mcp_call_id = ""
    # Without --agent, it is recognised by a key of the payload whose value holds this text.
    payload_marks: Mapping[str, str] = {}
    is_default = False

    def __init__(self, path: str) -> None:
        self.name = os.path.basename(path).partition(".")[0].replace("_", "-")
        with open(path, "rb") as file:
            vars(self).update(json.load(file))

    @property
    def events(self) -> list[str]:
        return [self.before, *self.after, *self.after_failure, *self.session_end]

    def refusal_text(self, answer: str, reason: str) -> str:
        reply = self.question if answer == "ask" and self.question else self.refusal
        template = json.dumps(reply).replace('"$answer"', json.dumps(answer))
        return template.replace('"$reason"', json.dumps(reason))


_FOLDER = os.path.dirname(__file__)
_FILES = sorted(name for name in os.listdir(_FOLDER) if name.endswith(".hook.json"))
DIALECTS = {dialect.name: dialect for dialect in (HookDialect(f"{_FOLDER}/{name}") for name in _FILES)}


def dialect_of(payload: JsonObject) -> HookDialect:
    """Recognise the agent that sent a payload: by an event unique to it, or else by `payload_marks`."""
    senders = [dialect for dialect in DIALECTS.values() if payload["hook_event_name"] in dialect.events]
    default = next(dialect for dialect in DIALECTS.values() if dialect.is_default)
    if len(senders) == 1 and senders[0] is not default:
        return senders[0]
    for dialect in reversed(DIALECTS.values()):
        if any(key in payload and mark in str(payload[key]) for key, mark in dialect.payload_marks.items()):
            return dialect
    return default
