"""Stores each tool's definition as it was first listed, so that a later change needs the user's approval."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from typing import Any

from fencekernel.gate.policy_cache import save_state
from fencekernel.model.errors import unreadable
from fencekernel.model.json_values import mappings
from fencekernel.system.files import stored_json
from fencekernel.text.hidden import Hidden, find_hidden

FORMAT_VERSION = 1
Tool = dict[str, Any]
_PACKAGE_VERSION = r"(?<=.)(?:@|==)[\w.^~-]+$"
_CHANGED = "it has changed since it was pinned. Run the same mcp-proxy command with --review"
_PINNED = ("name", "title", "description", "inputSchema", "outputSchema", "annotations")


def named_tools(listed: object) -> list[Tool]:
    return [tool for tool in mappings(listed) if isinstance(tool.get("name"), str)]


def hidden_in(value: Any) -> Hidden | None:
    """Return the first hidden text in any key or string of a JSON value."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str) and (found := find_hidden(item)):
            return found[0]
        if isinstance(item, list | dict):
            pending += [*item, *item.values()] if isinstance(item, dict) else item
    return None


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

    def review(self, tools: Sequence[Tool], *, accepted: Sequence[str] = ()) -> None:
        """Pin what is new or `accepted`, and note what must be withheld."""
        self._load()
        before, problems = json.dumps([self.tools, self.withheld]), {}
        for tool in tools:
            name, part = tool["name"], pinned_part(tool)
            if hidden := hidden_in(tool):
                problems[name] = f"its description hides {hidden.summary}"
            elif name in accepted or name not in self.tools:
                self.tools[name] = part
            elif self.tools[name] != part:
                problems[name] = _CHANGED
            self.withheld.pop(name, None)
        self.withheld |= problems
        if json.dumps([self.tools, self.withheld]) != before:
            save_state(self.path, {"schema": FORMAT_VERSION, "tools": self.tools, "withheld": self.withheld})
