"""Decides one call of a tool, by the tool map and the manifest."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

from fencekernel.agents.tools import ToolRequest, command_line
from fencekernel.gate.checker import Answer, Verdict
from fencekernel.gate.live_checker import LiveChecker
from fencekernel.gate.toolmap import ACTIONS, ToolAction, ToolMap

_UNMAPPED: dict[str, Answer] = {"gate": "ask", "block": "deny"}
_ACTS_ON_FOLDER_ITSELF = r"(?i)move|rename|delete|rmdir"


class Authoriser:
    """Turns a tool's arguments into paths, commands and URLs, as the tool map says, and checks them."""

    def __init__(self, checker: LiveChecker, tool_map: ToolMap, server: Sequence[str]) -> None:
        self._checker, self._map = checker, tool_map
        # A server may resolve a relative path against a folder in its arguments, not its working directory.
        self._roots = [os.path.abspath(word) for word in server[1:] if os.path.isdir(word)]

    def note_roots(self, uris: Sequence[str]) -> None:
        self._roots += [
            path for path in map(_uri_to_path, uris) if path[:1] == "/" and path not in self._roots
        ]

    def __call__(self, tool: str, arguments: dict[str, Any]) -> tuple[ToolRequest, Verdict]:
        call = ToolRequest(tool, os.getcwd())
        if tool not in self._map.tools:
            reason = f"the tool is not in the tool map. To allow it, add it to {self._map.source}"
            answer = _UNMAPPED.get(self._map.unmapped)
            return call, Verdict(answer, reason) if answer else Verdict("allow")
        for use in self._map.tools[tool]:
            if problem := self._add(call, use, arguments):
                return call, Verdict("deny", problem)
        return call, self._checker.check(self._as_checked(call))

    def resource(self, method: str, uri: str) -> tuple[ToolRequest, Verdict] | None:
        """Decide the reading of a resource, if it is a file."""
        if not re.match(r"(?i)\s*file:", uri):
            return None
        call = ToolRequest(method, os.getcwd()).add("read", [unquote(urlsplit(uri.strip()).path) or "/"])
        # Some servers take all that follows file:// as a path, in which ~ or a folder's name is no host.
        forms = call.paths[0][1], unquote(re.sub(r"(?i)^\s*file:(?://(?:localhost(?=/))?)?", "", uri)) or "/"
        checked = ToolRequest(method, call.folder).add("read", list(forms[urlsplit(uri).netloc != "" :]))
        return call, self._checker.check(self._as_checked(checked.add("secret", [forms[0]])))

    def _add(self, call: ToolRequest, use: ToolAction, arguments: dict[str, Any]) -> str | None:
        """Add the targets of one mapped action to `call`. Return the reason if the call must be denied."""
        if use.kind == "secret" and not self._checker.source.current().opens_secrets:
            return "the tool reads secrets. To allow it, set capabilities.secrets.access, and pass --trust"
        if use.kind not in ACTIONS:
            return None
        action, wanted = ACTIONS[use.kind], {name.casefold().removesuffix("?") for name in use.arguments}
        is_file, names = action in ("read", "write"), " or ".join(use.arguments)
        # Some servers ignore the case of a key.
        values = [value for key, value in arguments.items() if key.casefold() in wanted and value is not None]
        if not any(values) and all(name.endswith("?") for name in use.arguments):
            values = ["."] if is_file else []
        elif not values:
            return f"the call has no {names}, so it cannot be checked. If that is optional, add ? in the map"
        if action == "exec":
            values = list(map(command_line, values))
        for value in values:
            texts: list[Any] = value if isinstance(value, list) else [value]
            if not all(isinstance(text, str) and text for text in texts):
                return f"its {names} is not text, so it cannot be checked"
            call.add(action, list(map(_uri_to_path, texts)) if is_file else texts)
        return None

    def _as_checked(self, call: ToolRequest) -> ToolRequest:
        checked = ToolRequest(call.tool, call.folder).add("exec", call.commands).add("connect", call.urls)
        acts_on_folder = re.search(_ACTS_ON_FOLDER_ITSELF, call.tool)
        for action, given in call.paths:
            for path in self._interpretations(given):
                # A tool that is given a folder to work in, as git's are, writes inside it.
                is_inside = action == "write" and os.path.isdir(path) and not acts_on_folder
                checked.add(action, [f"{path}/*" if is_inside else path])
        return checked

    def _interpretations(self, path: str) -> Iterator[str]:
        # Servers differ in whether they trim a path, and expand ~ and variables in it.
        expanded = os.path.expandvars(path.strip().strip("\"'"))
        for form in dict.fromkeys((path, expanded or path)):
            if form[0] in "/~":
                yield form
                continue
            candidates = [os.path.join(root, form) for root in dict.fromkeys((*self._roots, os.getcwd()))]
            likely = candidates[: len(self._roots) or 1]
            yield from (joined for joined in candidates if joined in likely or os.path.lexists(joined))


def _uri_to_path(text: str) -> str:
    return (unquote(urlsplit(text).path) or "/") if re.match(r"(?i)file:/(?:/[\w.-]*/|[^/])", text) else text
