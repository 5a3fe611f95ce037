"""Stores each tool's definition as it was first listed, so that a later change needs the user's approval."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from fencekernel.gate.policy_cache import save_state
from fencekernel.model.errors import unreadable
from fencekernel.model.json_values import mappings
from fencekernel.system.files import stored_json
from fencekernel.text.display import shorten
from fencekernel.text.hidden import Hidden, find_hidden
from fencekernel.text.instructions import find_instructions

FORMAT_VERSION = 1
Tool = dict[str, Any]
_PACKAGE_VERSION = r"(?<=.)(?:@|==)[\w.^~-]+$"
_REVIEW = "Run the same mcp-proxy command with --review"
_SETS = ("required", "enum", "type", "anyOf", "oneOf", "allOf")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_DATA = ("default", "const", "examples", "enum")
_PINNED = ("name", "title", "description", "inputSchema", "outputSchema", "annotations")


def named_tools(listed: object) -> list[Tool]:
    return [tool for tool in mappings(listed) if isinstance(tool.get("name"), str)]


def _texts_in(value: Any) -> Iterator[str]:
    """Yield each key and string of a JSON value."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, list | dict):
            pending += [*item, *item.values()] if isinstance(item, dict) else item


def hidden_in(value: Any) -> Hidden | None:
    return next((found for text in _texts_in(value) for found in find_hidden(text)), None)


def instruction_in(tool: Tool) -> str | None:
    """Describe the first passage of a tool's definition that tries to steer a model."""
    for text in _texts_in(tool):
        for found in find_instructions(text):
            # Tool descriptions often press for an action, but not in a tag that poses as the system's.
            if found.is_suspect or (text[found.start] == "<" and text[found.start + 1].isalpha()):
                return (
                    f"{found.summary}: {shorten(' '.join(text[found.start : found.end + 80].split()), 200)}"
                )
    return None


def _canonical(schema: Any) -> Any:
    """Return a JSON Schema in one spelling: lists whose order means nothing are sorted."""
    if isinstance(schema, list):
        return list(map(_canonical, schema))
    if not isinstance(schema, dict):
        return int(schema) if isinstance(schema, float) and schema.is_integer() else schema
    found = {}
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            value = {name: _canonical(inner) for name, inner in value.items()}
        elif key not in _DATA:
            value = _canonical(value)
        if key in _SETS and isinstance(value, list):
            value = sorted(value, key=lambda item: json.dumps(item, sort_keys=True))
        if (key, value) not in (("required", []), ("properties", {})):
            found[key] = value[0] if key == "type" and isinstance(value, list) and len(value) == 1 else value
    return found


def meaning_of(part: Tool) -> str:
    """Return a pin as text that is the same for two definitions that mean the same."""
    schemas = {key: _canonical(part[key]) for key in ("inputSchema", "outputSchema") if key in part}
    kept = {key: value for key, value in (part | schemas).items() if value is not None}
    return json.dumps(kept, indent=1, sort_keys=True)


def pinned_part(tool: Tool) -> Tool:
    return {key: tool[key] for key in _PINNED if key in tool}


class Pins:
    """The pinned tools of one server, which is identified by its tool map, program and first operand."""

    def __init__(self, state: str, tool_map: str, server: Sequence[str]) -> None:
        # Options, versions and the spelling of a path must not make it a different server.
        operands = [word for word in server[1:] if word[:1] != "-"]
        program, *scripts = (re.sub(_PACKAGE_VERSION, "", word) for word in (server[0], *operands[:1]))
        words = [re.sub(r"(?<=python)[\d.]+$", "", os.path.basename(program))]
        words += [os.path.realpath(script) if os.path.isfile(script) else script for script in scripts]
        name = hashlib.sha256(ascii([os.path.realpath(tool_map), *words]).encode()).hexdigest()[:32]
        self.path = f"{state}/.pins/{name}"
        self._load()

    def _load(self) -> None:
        self.tools: dict[str, Tool] = {}
        # Why each is withheld, for a client that calls it without listing again.
        self.withheld: dict[str, str] = {}
        # Those whose present definition the user has accepted by name.
        self._accepted: set[str] = set()
        try:
            with open(self.path, "rb") as file:
                data = file.read()
        except FileNotFoundError:
            return
        except OSError as error:
            raise unreadable(self.path, error) from None
        hint = "remove it, to pin the tools again"
        with stored_json(self.path, data, FORMAT_VERSION, "a file of pins", hint) as stored:
            self.tools, self.withheld = dict(stored["tools"]), dict(stored["withheld"])
            self._accepted = set(stored.get("accepted", ()))

    def review(self, tools: Sequence[Tool], *, accepted: Sequence[str] = ()) -> None:
        """Pin what is new or `accepted`, and note what must be withheld."""
        self._load()
        before, problems = json.dumps(self._stored()), {}
        for tool in tools:
            name, part = tool["name"], pinned_part(tool)
            if hidden := hidden_in(tool):
                problems[name] = f"its description hides {hidden.summary}"
            elif name in accepted:
                self.tools[name] = part
                self._accepted.add(name)
            elif meaning_of(self.tools.setdefault(name, part)) != meaning_of(part):
                problems[name] = f"it has changed since it was pinned. {_REVIEW}"
            elif name not in self._accepted and instruction_in(part):
                # This reason reaches the model, so it does not quote the text.
                problems[name] = f"its description has instructions for the model. {_REVIEW}"
            self.withheld.pop(name, None)
        self.withheld |= problems
        if json.dumps(self._stored()) != before:
            save_state(self.path, self._stored())

    def _stored(self) -> dict[str, Any]:
        members = {"tools": self.tools, "withheld": self.withheld, "accepted": sorted(self._accepted)}
        return {"schema": FORMAT_VERSION, **members}
