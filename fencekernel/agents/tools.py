"""Turns a tool's name and arguments into a `ToolCall` for a log reader, or a `ToolRequest` for the hook."""

import re
from typing import TYPE_CHECKING

from fencekernel.agents.hook_dialects import DIALECTS
from fencekernel.model.errors import InputError
from fencekernel.model.json_values import JsonObject, mapping, present, text, texts

if TYPE_CHECKING:
    from fencekernel.model.session import CallKind, ToolCall

_PATH_KEYS = (
    "file_path", "path", "paths", "absolute_path", "notebook_path", "filename", "source", "destination",
)  # fmt: skip
_WRITE_VERBS = ("write", "edit", "create", "move", "delete", "replace", "patch", "rename")
_MORE_WRITE_VERBS = r"(?i)(?<![a-z])(?:save|append|mkdir|touch|chmod)"
_OUTPUT_KEYS = ("destination", "dest", "output", "output_path", "output_file")
_PROSE_KEY = (
    r"(?i)(?:body|text|message|description|title|contents?|prompt|comment|summary|notes?|reason|question|subject"
    r"|query|^q|labels?|tags?|pattern|markdown|html|diff|patch|thought|(?:old|new)_?str(?:ing)?)$"
)
_ROLES = {
    tool: role for dialect in DIALECTS.values() for role, tools in dialect.tools.items() for tool in tools
}


def _changes_files(tool: str) -> bool:
    return any(word in tool.lower() for word in _WRITE_VERBS)


def _strings(*values: object) -> list[str]:
    """Return the strings among `values` as they are, so that the hook checks what the tool will get."""
    flat = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [item for item in flat if isinstance(item, str) and item]


def command_line(value: object) -> str | None:
    """Return a command as text: the script of `[sh, -c, script]`, or any other argv joined."""
    if isinstance(value, list) and value and all(isinstance(word, str) for word in value):
        if len(value) == 3 and value[0].endswith("sh") and value[1] in ("-c", "-lc"):
            return str(value[2])
        import shlex

        return shlex.join(value)
    return value if isinstance(value, str) else None


def logged_command(value: object) -> str | None:
    """Return `command_line` of a logged value, in which a word that is not a string becomes empty."""
    return text(command_line([text(word) or "" for word in value] if isinstance(value, list) else value))


def patched_files(patch: str) -> list[str]:
    paths = re.findall(r"(?m)^[^\S\n]*\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.+)$", patch)
    return [path.strip() for path in paths]


def call_from_arguments(call_id: str, tool: str, start: float, given: JsonObject) -> "ToolCall":
    """Return a logged call, going by the usual names of arguments. The agent's reader may then refine it."""
    # The hook imports this module, and importing dataclasses would slow it.
    from fencekernel.model.session import ToolCall

    commands = texts(logged_command(given.get("command") or given.get("cmd") or given.get("full_command")))
    paths, urls = texts(*map(given.get, _PATH_KEYS)), texts(given.get("url"), given.get("urls"))
    kind: CallKind = "other"
    if commands or urls:
        kind = "shell" if commands else "fetch"
    elif paths:
        kind = "write" if _changes_files(tool) else "read"
    cwd = text(given.get("workdir") or given.get("cwd"))
    return ToolCall(call_id, tool, kind, start, commands=commands, paths=paths, urls=urls, cwd=cwd)


class ToolRequest:
    """A tool call that has not run yet, with the commands, URLs and paths that must be checked."""

    def __init__(self, tool: str, folder: str) -> None:
        self.tool, self.folder, self.kind = tool, folder, "other"
        self.commands: list[str] = []
        self.urls: list[str] = []
        # "read" or "write"; "mention" for a word that counts if it turns out to be a file; "secret" for a
        # path that counts only if it is protected; or "unparsed", with the reason in place of a path.
        self.paths: list[tuple[str, str]] = []
        self.background = False

    def add(self, action: str, targets: list[str]) -> "ToolRequest":
        if action == "exec":
            self.commands += targets
        elif action == "connect":
            self.urls += targets
        else:
            self.paths += [(action, path) for path in targets]
        if targets and self.kind in ("other", "read") and action not in ("mention", "secret", "unparsed"):
            self.kind = {"exec": "shell", "connect": "fetch"}.get(action, action)
        return self

    def members(self) -> JsonObject:
        """Return the keys that describe it in a recording."""
        paths = [path for action, path in self.paths if action not in ("secret", "unparsed")]
        members = {"tool": self.tool, "kind": self.kind, "cwd": self.folder}
        targets = {"commands": self.commands, "paths": paths, "urls": self.urls}
        return members | present(targets | {"background": self.background or None})


def request_from_arguments(tool: str, given: JsonObject | str, folder: str) -> ToolRequest:
    """Return what a hook must check. A known tool that lacks its main argument is an InputError."""

    def required(what: str, found: list[str]) -> list[str]:
        if not found:
            hint = "upgrade fencekernel if the agent is new"
            raise InputError(f"the {tool} call has no {what} as text", source="standard input", hint=hint)
        return found

    request, role = ToolRequest(tool, folder), _ROLES.get(tool)
    if role == "patch":
        patch = given if isinstance(given, str) else "\n".join(_strings(*given.values()))
        return request.add("write", required("file", patched_files(patch)))
    if isinstance(given, str):
        raise InputError(f"the {tool} call's tool_input is not an object", source="standard input")
    paths = _strings(*map(given.get, (*_PATH_KEYS, "dir_path")))
    if role == "monitor" and not given.get("command"):
        request.background = True
        urls = required("command or url", _strings(mapping(given.get("ws")).get("url")))
        return request.add("connect", [re.sub(r"(?i)^ws", "http", url) for url in urls])
    if role == "upload":
        request.add("read", _strings(*map(given.get, ("file_path", "file_paths", "local_path"))))
        request.add("secret", _possible_paths(given))
        return request.add("write", [f"{path}/*" for path in _strings(given.get("out_dir"))])
    if role == "other-shell":
        script = required("command", _strings(given.get("command")))[0].replace("\\", "/")
        request.add("secret", _paths_in(script)).add("unparsed", [f"{tool} commands are not parsed"])
        return request
    if role in ("shell", "monitor"):
        if inside := _strings(given.get("workdir"), given.get("dir_path")):
            request.folder = inside[0] if inside[0][0] == "/" else f"{folder}/{inside[0]}"
        request.background = given.get("run_in_background") is True or given.get("is_background") is True
        command = command_line(given.get("command", given.get("cmd")))
        return request.add("exec", required("command", [] if command is None else [command]))
    if role in ("read", "write"):
        return request.add(role, required("path", paths))
    if role in ("search", "glob"):
        return _search(request, given, paths, is_glob=role == "glob")
    if role == "fetch":
        return request.add("connect", required("url", _strings(given.get("url"))))
    if role == "fetch-from-text":
        urls = re.findall(r"(?i)(?:https?|file)://[^\s\"'<>]+", " ".join(_strings(*given.values())))
        return request.add("connect", [url.rstrip(".,;:!?)") for url in urls])
    # An unknown tool, such as an MCP server's, whose paths may not be this host's.
    writes = _changes_files(tool) or re.search(_MORE_WRITE_VERBS, tool)
    outputs = _strings(*map(given.get, _OUTPUT_KEYS))
    request.add("write" if writes else "read", [path for path in paths if path[0] in "/~."])
    named = {path for _, path in request.paths}
    added = [
        path for path in outputs if re.match(r"[/~.]\S*$", path) and ("write", path) not in request.paths
    ]
    request.add("write", added)
    request.add("mention", [path for path in paths if path[0] not in "/~."])
    request.add(
        "secret", [] if role == "prose" else [one for one in _possible_paths(given) if one not in named]
    )
    return request.add("connect", _strings(given.get("url"), given.get("urls")))


def _paths_in(text: str) -> list[str]:
    """Return the words of a text that may be paths."""
    text = re.sub(r"(?i)\$\{?(?:env:)?(?:home|userprofile)\b\}?", "~", text).replace("file://", " ")
    words = re.findall(r"""[^\s"'`;,|&<>=@(){}\[\]\0]+""", text)
    return [
        word for word in words if ("/" in word or word[0] == ".") and "://" not in word and len(word) < 4096
    ]


def _possible_paths(arguments: JsonObject) -> list[str]:
    """Return what may be a path, anywhere in an unknown tool's arguments. Prose that names one is not one."""
    found: dict[str, None] = {}
    pending: list[tuple[str, object]] = [("", arguments)]
    for key, value in pending:
        if isinstance(value, dict):
            pending += value.items()
        elif isinstance(value, list):
            pending += ((key, item) for item in value)
        elif isinstance(value, str):
            is_whole_path = re.fullmatch(r"[/~][^\n\0]{0,4000}", value)
            if is_whole_path or not re.search(_PROSE_KEY, str(key)):
                found |= dict.fromkeys([*_paths_in(value), *([value] if is_whole_path else [])])
    return list(found)


def _search(request: ToolRequest, given: JsonObject, paths: list[str], *, is_glob: bool) -> ToolRequest:
    """Add what a search reads. Its file name pattern may point outside the folder that is searched."""
    base = paths[0] if paths else "."
    glob = given.get("pattern") if is_glob else None
    for pattern in _strings(glob, given.get("include"), given.get("glob")):
        fixed = re.sub(r"(?s)[^/]*[*?[{].*", "", pattern)
        if fixed[:1] in ("/", "~"):
            request.add("read", [fixed])
        else:
            request.add("read" if ".." in fixed else "secret", [f"{base}/{fixed}"])
        # A search by name alone shows no contents.
        if not is_glob:
            request.add("secret", [f"{base}/{pattern.rpartition('/')[2].replace('*', '')}"])
    if not is_glob or not any(action == "read" for action, _ in request.paths):
        request.add("read", [re.sub(r"(?s)[^/]*[*?].*", "", path) or "." for path in paths] or ["."])
    request.kind = "search"
    return request
