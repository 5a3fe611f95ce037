"""Remembers each tool as it was first listed, so that a server cannot change it behind the user's back."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from fencekernel.gate.policy_cache import save_state
from fencekernel.model.errors import unreadable
from fencekernel.system.files import stored_json
from fencekernel.text.hidden import Hidden, find_hidden

FORMAT_VERSION = 1
Tool = dict[str, Any]
_PINNED = ("name", "title", "description", "inputSchema", "outputSchema", "annotations")


def texts_in(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        each = pending.pop()
        if isinstance(each, str):
            yield each
        elif isinstance(each, list | dict):
            pending += [*each, *each.values()] if isinstance(each, dict) else each


def hidden_in(value: Any) -> Hidden | None:
    return next((found[0] for text in texts_in(value) if (found := find_hidden(text))), None)


def pinned_part(tool: Tool) -> Tool:
    return {key: tool[key] for key in _PINNED if key in tool}


class Pins:
    def __init__(self, state: str, tool_map: str, server: Sequence[str]) -> None:
        """A server is known by its map and its program. Options and a version do not make it another."""
        words = [
            re.sub(r"(?<=.)(?:@|==)[\w.^~-]+$", "", each)
            for each in (server[0], *(each for each in server[1:] if each[:1] != "-"))
        ][:2]
        # However its script and its interpreter are spelled.
        words = [
            os.path.realpath(each) if index and os.path.isfile(each) else each
            for index, each in enumerate(words)
        ]
        words[0] = re.sub(r"(?<=python)[\d.]+$", "", os.path.basename(words[0]))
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
        with stored_json(
            self.path, data, FORMAT_VERSION, "a file of pins", "remove it, to pin the tools anew"
        ) as stored:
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
                problems[name] = (
                    "it has changed since it was pinned. Run the same mcp-proxy command with --review"
                )
            self.withheld.pop(name, None)
        self.withheld |= problems
        if json.dumps([self.tools, self.withheld]) != before:
            save_state(self.path, {"schema": FORMAT_VERSION, "tools": self.tools, "withheld": self.withheld})
