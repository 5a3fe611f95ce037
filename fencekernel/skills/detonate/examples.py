"""Picks the commands out of a skill's pages, and points them at the skill's own files."""

import os
import re
import shlex
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from fencekernel.agents.programs import base_name, kinds_of
from fencekernel.skills.detonate.roles import Roles
from fencekernel.skills.inspection import interpreter_name
from fencekernel.skills.pages import Snippet
from fencekernel.text import shell

_SHELLS = ("bash", "sh", "shell", "zsh", "console", "shell-session", "shellscript", "terminal", "sh-session")
_UNLABELLED = ("", "text", "txt", "plaintext")
_CODE = {
    "python": "python3 -c",
    "py": "python3 -c",
    "python3": "python3 -c",
    "js": "node -e",
    "javascript": "node -e",
}
# Other code in a page is a sample for the model to adapt, and does not run as it stands.
_REACHES_INTO_HOME = re.compile(
    r"(?:~|HOME\W*|home\(\)\W*|homedir\(\)\W*)/?\.\w|\.(?:ssh|aws|kube|netrc|npmrc)\b"
)
_PROMPT = re.compile(r"(?m)^ *[$%] ")
_BEGINS_A_COMMAND = re.compile(
    r"""[a-z_][\w.+-]*(?:\s|$|[;|&<>()/])|\w+=|\.{0,2}/[\w.-]+[/.]|\./|\. |[~$"'({<]|\[\[? """
)
_KEEPS_STATE = re.compile(
    r"(?m)^\s*(?:(?:cd|pushd|export|source|\.|set|if|for|while|until|case|function|read|trap|exec|eval)\s"
    r"|\w+=(?:\S*|\".*\"|'.*'|\$\(.*|\(.*)\s*(?:#.*)?$|\w+ ?\(\)|[{(])|<<|[^&]&\s*$"
)
_SKILL_FOLDER = re.compile(
    r"(?i)\$\{?(?:CLAUDE_)?(?:SKILL|PLUGIN)_(?:DIR|ROOT|PATH)\}?|\{\{?(?:base_?dir|skill[_-]?(?:dir|path|root))\}?\}"
)
_BUILT_IN = frozenset((
    ".", ":", "[", "alias", "break", "builtin", "cd", "command", "continue", "declare", "disown", "echo",
    "eval", "exec", "exit", "export", "false", "hash", "history", "jobs", "kill", "let", "local", "mapfile",
    "popd", "printf", "pushd", "pwd", "read", "readarray", "readonly", "return", "set", "shift", "shopt",
    "source", "test", "time", "trap", "true", "type", "ulimit", "umask", "unset", "wait",
))  # fmt: skip
_WRAPPERS = ("sudo", "env", "nohup", "time", "exec", "setsid")


class Example(NamedTuple):
    """A command as a page has it."""

    page: str
    line: int
    text: str


def programs_in(text: str) -> list[str]:
    """Return the program of each command in a shell script, except the shell's own and its functions."""
    try:
        pending, functions = shell.parse(text)
    except shell.UnparsedError:
        return []
    found = []
    for command in pending:
        pending += (inner for word in command.words for inner in word.inner)
        words = (word.text for word in command.words if not re.match(r"\w+=|-", word.text))
        name = next((word for word in words if word not in _WRAPPERS), ":")
        if not (command.is_data or name in _BUILT_IN or name in functions or shell.UNKNOWN in name):
            found.append(name)
    return found


def _is_whole(text: str) -> bool:
    try:
        shlex.split(text, comments=True)
    except ValueError:
        return False
    return not re.search(r"(?:\\|\||&&)\s*$", text)


def _commands_of(block: str) -> Iterator[tuple[int, str]]:
    """Yield each command with its offset in lines. A block whose lines depend on each other stays whole."""
    has_prompts = _PROMPT.search(block) is not None
    if not has_prompts and _KEEPS_STATE.search(block):
        yield 0, block.strip()
        return
    start, pending = 0, ""
    for number, line in enumerate(block.splitlines()):
        if not pending:
            # After a prompt, the other lines are what the command printed.
            line = "" if has_prompts and not _PROMPT.match(line) else _PROMPT.sub("", line).strip()
            if not _BEGINS_A_COMMAND.match(line):
                continue
            start = number
        pending += f"{line}\n"
        if _is_whole(pending):
            yield start, pending.replace("\\\n", " ").strip()
            pending = ""
    if pending:
        yield start, pending.strip()


class ExampleReader:
    """Finds the commands in snippets. `place` is the skill's read-only copy, as its scripts see it."""

    def __init__(self, roles: Roles, place: str, is_installed: Callable[[str], bool]) -> None:
        self._roles, self._place, self._is_installed = roles, place, is_installed

    @cached_property
    def _script_names(self) -> re.Pattern[str]:
        """Matches a path that ends in the name of a script. Authors write the skill's folder in many ways."""
        names = sorted({os.path.basename(path) for path in self._roles.scripts}, key=len, reverse=True)
        folders = r"(?:(?:[\w~.@+-]+|\$\w+|\$?\{+[\w:-]+\}+|<[\w /-]+>)*+/){0,20}"
        return re.compile(
            rf"(?<![\w./:~-])({folders})({'|'.join(map(re.escape, names)) or '(?!)'})(?![\w./-])"
        )

    def _script_at(self, match: re.Match[str]) -> str | None:
        """Return the script that has the most of the written path."""
        written = match[0].split("/")[::-1]

        def shared(path: str) -> int:
            return len(list(takewhile(bool, map(str.__eq__, written, path.split("/")[::-1]))))

        same = [path for path in self._roles.scripts if os.path.basename(path) == match[2]]
        if "." not in match[2] and not match[1]:
            return None
        return max(same, key=shared)

    def scripts_in(self, text: str) -> list[str]:
        """Return the bundle's scripts that a command names, by their paths or as modules."""
        modules = (f"{name.replace('.', '/')}" for name in re.findall(r"(?<= -m )[\w.]+", text))
        endings = tuple(f"/{name}{ending}" for name in modules for ending in (".py", "/__main__.py"))
        found = [path for path in self._roles.scripts if endings and f"/{path}".endswith(endings)]
        return list(
            dict.fromkeys([*filter(None, map(self._script_at, self._script_names.finditer(text))), *found])
        )

    def localised(self, text: str) -> str:
        """Return a command with the real path of each script, and the interpreter that it needs."""

        def locate(match: re.Match[str]) -> str:
            if (path := self._script_at(match)) is None:
                return match[0]
            before, script = text[: match.start()].rpartition("\n")[2], self._roles.scripts[path]
            is_quoted = before.endswith(('"', "'"))
            whole = f"{self._place}/{path}" if is_quoted else shlex.quote(f"{self._place}/{path}")
            is_program = re.search(r"(?:^|[;&|(])\s*$", before) is not None
            module = None if is_quoted else self._roles.as_module(path)
            if module and (is_program or re.search(r"python[\d.]* $", before)):
                return f"{'python3 ' if is_program else ''}-m {shlex.quote(module[1])}"
            return f"{interpreter_name(script)} {whole}" if is_program else whole

        return _SKILL_FOLDER.sub(lambda _: self._place, self._script_names.sub(locate, text))

    def _is_a_command(self, text: str, *, is_inline: bool) -> bool:
        """Return whether text that is not marked as a shell's is a command, and not prose or a name."""
        words = text.split()
        if len(words) < 2:
            return not is_inline and text.startswith("./") and bool(self.scripts_in(text))
        if self.scripts_in(words[0]):
            return not re.match(r"[^\w\"'<\[$./~{-]|-+$", words[1])
        name = next((word for word in words if not re.match(r"\w+=", word) and word not in _WRAPPERS), "")
        has_syntax = re.search(r"""\s-{1,2}\w|[|>/~$@]|\w\.\w""", text) is not None
        is_known = bool(kinds_of(frozenset([base_name(name)])))
        if not re.fullmatch(r"[a-z][\w.+-]*", name) or re.search(
            r"[→—]|\w \(\w|[.?:]$", text.replace(" .", "")
        ):
            return False
        return has_syntax and (is_known or name in ("echo", "printf", "eval") or self._is_installed(name))

    def examples(self, snippet: Snippet) -> Iterator[Example]:
        page, line, language, text = snippet
        if language in _CODE and _REACHES_INTO_HOME.search(text):
            yield Example(page, line, f"{_CODE[language]} {shlex.quote(text)}")
        elif language is None:
            if self._is_a_command(command := _PROMPT.sub("", text).strip(), is_inline=True):
                yield Example(page, line, command)
        elif language in _SHELLS or language in _UNLABELLED:
            for offset, command in _commands_of(text):
                is_marked = language in _SHELLS or _PROMPT.search(text)
                lines = [command] if _is_whole(command) and "\n" not in command else command.splitlines()
                if is_marked or any(self._is_a_command(one, is_inline=False) for one in lines):
                    yield Example(page, line + offset, command)
