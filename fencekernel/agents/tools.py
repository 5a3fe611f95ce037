"""A tool call as the gate sees it: what it asks for, in the words of a recording and as needs to check."""

import re
from collections.abc import Iterator
from typing import Any

from fencekernel.gate.checker import Requirement
from fencekernel.model.errors import InputError

_SHELL_TOOLS = (
    "Bash",
    "Monitor",
    "shell",
    "shell_command",
    "exec_command",
    "local_shell",
    "run_shell_command",
)
_READ_TOOLS = ("Read", "NotebookRead", "read_file", "view_image")
_WRITE_TOOLS = ("Write", "Edit", "MultiEdit", "NotebookEdit", "write_file", "replace")
_SEARCH_TOOLS = (
    "Glob",
    "Grep",
    "LS",
    "glob",
    "grep_search",
    "search_file_content",
    "list_directory",
    "read_many_files",
)
_PATH_KEYS = (
    "file_path",
    "notebook_path",
    "absolute_path",
    "path",
    "dir_path",
    "paths",
    "filename",
    "source",
    "destination",
)
_CHANGES = r"(?i)write|edit|create|move|delete|remove|replace|patch|rename"


def _texts(*values: object) -> list[str]:
    flat = (each for value in values for each in (value if isinstance(value, list) else [value]))
    return [each for each in flat if isinstance(each, str) and each]


def command_line(value: object) -> str | None:
    if isinstance(value, list) and value and all(isinstance(each, str) for each in value):
        if len(value) == 3 and value[0].endswith("sh") and value[1] in ("-c", "-lc"):
            return str(value[2])
        import shlex

        return shlex.join(value)
    return value if isinstance(value, str) else None


class ToolRequest:
    def __init__(self, tool: str, folder: str) -> None:
        self.tool, self.folder, self.kind = tool, folder, "other"
        self.commands: list[str] = []
        self.urls: list[str] = []
        # Each path, with "read", "write", "mention" or "secret".
        self.paths: list[tuple[str, str]] = []
        self.background = False

    def add(self, action: str, targets: list[str]) -> "ToolRequest":
        if action == "exec":
            self.commands += targets
        elif action == "connect":
            self.urls += targets
        else:
            self.paths += [(action, each) for each in targets]
        if targets and self.kind in ("other", "read") and action not in ("mention", "secret"):
            self.kind = {"exec": "shell", "connect": "fetch"}.get(action, action)
        return self

    def needs(self, home: str) -> Iterator[Requirement]:
        yield from (Requirement(action, path, self.folder) for action, path in self.paths)
        yield from (Requirement("connect", url, self.folder) for url in self.urls)
        for command in self.commands:
            from fencekernel.gate.shell.effects import CommandEffects

            yield from CommandEffects(self.folder, home).needs(command)

    def members(self) -> dict[str, Any]:
        paths = [path for action, path in self.paths if action != "secret"]
        said = {"commands": self.commands, "paths": paths, "urls": self.urls, "background": self.background}
        return {"tool": self.tool, "kind": self.kind, "cwd": self.folder} | {
            key: each for key, each in said.items() if each
        }


def _required(tool: str, key: str, found: list[str]) -> list[str]:
    if not found:
        raise InputError(
            f"the {tool} call has no {key} as text",
            source="standard input",
            hint="upgrade fencekernel if the agent is new",
        )
    return found


def patched_files(patch: str) -> list[str]:
    return [
        each.strip()
        for each in re.findall(r"(?m)^\s*\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.+)$", patch)
    ]


def agents_call(tool: str, given: dict[str, Any], folder: str) -> ToolRequest:
    """Read a call by Claude Code, Codex or Gemini CLI."""
    call, paths = ToolRequest(tool, folder), _texts(*map(given.get, _PATH_KEYS))
    command = command_line(given.get("command", given.get("cmd")))
    if tool == "apply_patch":
        return call.add("write", _required(tool, "file", patched_files("\n".join(_texts(*given.values())))))
    if tool in _SHELL_TOOLS:
        for inside in _texts(given.get("workdir"), given.get("dir_path"))[:1]:
            call.folder = inside if inside[0] == "/" else f"{folder}/{inside}"
        call.background = given.get("run_in_background") is True or given.get("is_background") is True
        return call.add("exec", _required(tool, "command", [] if command is None else [command]))
    if tool in _READ_TOOLS or tool in _WRITE_TOOLS:
        return call.add("read" if tool in _READ_TOOLS else "write", _required(tool, "path", paths))
    if tool in _SEARCH_TOOLS:
        return _search(call, given, paths)
    if tool == "WebFetch":
        return call.add("connect", _required(tool, "url", _texts(given.get("url"))))
    if tool == "web_fetch":
        urls = re.findall(r"(?i)(?:https?|file)://[^\s\"'<>]+", " ".join(_texts(*given.values())))
        return call.add("connect", [each.rstrip(".,;:!?)") for each in urls])
    # Another's tool, known only by the usual names of its arguments. Its paths may not be this host's.
    call.add("write" if re.search(_CHANGES, tool) else "read", [each for each in paths if each[0] in "/~."])
    call.add("mention", [each for each in paths if each[0] not in "/~."])
    return call.add("connect", _texts(given.get("url"), given.get("urls")))


def _search(call: ToolRequest, given: dict[str, Any], paths: list[str]) -> ToolRequest:
    """A pattern of names may lead out of the folder that is searched."""
    is_glob = call.tool.lower() == "glob"
    patterns = _texts(given.get("pattern") if is_glob else None, given.get("include"), given.get("glob"))
    base = paths[0] if paths else "."
    for pattern in patterns:
        fixed = re.sub(r"(?s)[^/]*[*?[{].*", "", pattern)
        whole = fixed if fixed[:1] in ("/", "~") else f"{base}/{fixed}"
        call.add("read" if fixed[:1] in ("/", "~") or ".." in fixed else "secret", [whole])
        # A search by name alone shows no contents.
        call.add("secret", [] if is_glob else [f"{base}/{pattern.rpartition('/')[2].replace('*', '')}"])
    if not any(action == "read" for action, _ in call.paths) or not is_glob:
        call.add("read", [re.sub(r"(?s)[^/]*[*?].*", "", each) or "." for each in paths] or ["."])
    call.kind = "search"
    return call
