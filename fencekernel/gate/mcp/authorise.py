"""Decides one `tools/call`, by the tool map and the manifest."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

from fencekernel.agents.tools import ToolRequest, command_line
from fencekernel.gate.checker import Checker, Verdict
from fencekernel.gate.mcp.toolmap import ACTIONS, ToolAction, ToolMap

_MOVES_WHOLE = r"(?i)move|rename|delete|rmdir"


class Authoriser:
    def __init__(self, checker: Checker, tool_map: ToolMap, server: Sequence[str]) -> None:
        self._checker, self._map = checker, tool_map
        # A server may take a relative path from a folder that it was given, and not from where it stands.
        self._roots = [os.path.abspath(each) for each in server[1:] if os.path.isdir(each)]

    def note_roots(self, uris: Sequence[str]) -> None:
        self._roots += [
            path for each in uris if (path := _local(each))[:1] == "/" and path not in self._roots
        ]

    def __call__(self, tool: str, arguments: dict[str, Any]) -> tuple[ToolRequest, Verdict]:
        call = ToolRequest(tool, os.getcwd())
        if tool not in self._map.tools:
            reason = f"the tool is not in the tool map. To allow it, add it to {self._map.source}"
            return call, Verdict("allow") if self._map.allows_unmapped else Verdict("ask", reason)
        for use in self._map.tools[tool]:
            if problem := self._add(call, use, arguments):
                return call, Verdict("deny", problem)
        return call, self._checker.check(self._as_checked(call))

    def _add(self, call: ToolRequest, use: ToolAction, arguments: dict[str, Any]) -> str | None:
        if use.kind == "secret" and not self._checker.indexed.opens_secrets:
            return "the tool reads secrets. To allow it, set capabilities.secrets.access, and pass --trust"
        if use.kind not in ACTIONS:
            return None
        action, wanted = ACTIONS[use.kind], {name.casefold().removesuffix("?") for name in use.arguments}
        # Some servers ignore the case of a key.
        values = [
            value for name, value in arguments.items() if name.casefold() in wanted and value is not None
        ]
        if not any(values) and all(name.endswith("?") for name in use.arguments):
            values = ["."] if action in ("read", "write") else []
        elif not values:
            return f"the call has no {' or '.join(use.arguments)}, so it cannot be checked"
        for value in values:
            texts = (
                [command_line(value)] if action == "exec" else value if isinstance(value, list) else [value]
            )
            if not all(isinstance(each, str) and each for each in texts):
                return f"its {' or '.join(use.arguments)} is not text, so it cannot be checked"
            call.add(
                action, [_local(str(each)) if action in ("read", "write") else str(each) for each in texts]
            )
        return None

    def _as_checked(self, call: ToolRequest) -> ToolRequest:
        checked = ToolRequest(call.tool, call.folder).add("exec", call.commands).add("connect", call.urls)
        for action, given in call.paths:
            for path in self._readings(given):
                # A tool that is given a folder to work in, as git's are, writes inside it.
                is_inside = (
                    action == "write" and os.path.isdir(path) and not re.search(_MOVES_WHOLE, call.tool)
                )
                checked.add(action, [f"{path}/*" if is_inside else path])
        return checked

    def _readings(self, path: str) -> Iterator[str]:
        # Servers differ in whether they trim a path, and expand ~ and variables in it.
        tidied = os.path.expandvars(path.strip().strip("\"'"))
        for each in dict.fromkeys((path, tidied or path)):
            if each[0] in "/~":
                yield each
                continue
            candidates = [os.path.join(root, each) for root in dict.fromkeys((*self._roots, os.getcwd()))]
            yield from (
                whole
                for whole in candidates
                if os.path.lexists(whole) or whole in candidates[: len(self._roots) or 1]
            )


def _local(text: str) -> str:
    return (unquote(urlsplit(text).path) or "/") if re.match(r"(?i)file:/(?:/[\w.-]*/|[^/])", text) else text
