"""Works out from a shell's script where a command's output goes. The kernel logs no pipe."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from fencekernel.agents.programs import base_name
from fencekernel.detect.flows.sources import only_summarises
from fencekernel.model.attribution import Member
from fencekernel.text.shell import UNKNOWN, SimpleCommand, UnparsedError, Word, parse

_MAX_LENGTH, _MAX_COMMANDS = 64 << 10, 256
_PREFIX = re.compile(r"(?s)\w+=.*|exec|command|builtin|time")
# Builtins that put their input into variables.
_CAPTURING = ("read", "mapfile", "readarray")


@dataclass
class OutputRoute:
    """Where an output can go."""

    commands: list[SimpleCommand] = field(default_factory=list)
    # The last part of each file's name.
    files: list[str] = field(default_factory=list)
    # Into a variable or an argument.
    is_captured: bool = False
    # To the shell's own output.
    is_printed: bool = False


def _words(command: SimpleCommand) -> list[Word]:
    first = next((at for at, word in enumerate(command.words) if not _PREFIX.fullmatch(word.text)), None)
    return [] if first is None else command.words[first:]


def _name(command: SimpleCommand) -> str:
    return next((base_name(word.text) for word in _words(command)), "")


def _all_words(command: SimpleCommand) -> Iterator[Word]:
    yield from (*command.words, *command.inputs)
    yield from (word for _, word in command.redirects)


def _files(command: SimpleCommand, direction: str) -> list[str]:
    words = (word for operator, word in command.redirects if direction in operator and operator[0] != "2")
    return [word.text.rpartition("/")[2] for word in words]


def is_file(names: Iterable[str], path: str) -> bool:
    """Return whether one of a script's file names can be this path."""
    return any(UNKNOWN in name or name == path.rpartition("/")[2] for name in names)


def writes_to(commands: Iterable[SimpleCommand], path: str) -> bool:
    return any(is_file(_files(command, ">"), path) for command in commands)


def runs(command: SimpleCommand, member: Member, *, by_name: bool = True) -> bool:
    """Return whether the process can be this command."""
    words = _words(command)
    literal = [
        word.text for word in words[1:] if not (UNKNOWN in word.text or word.is_pattern or word.expands_home)
    ]
    if not words or command.is_data or not set(literal) <= set(member.argv):
        return False
    names = map(base_name, (member.exe, member.run_as, *member.argv[:1]))
    return (UNKNOWN in words[0].text or _name(command) in names) if by_name else bool(literal)


class ShellScript:
    """A shell's commands in order, with those in substitutions."""

    def __init__(self, commands: Sequence[SimpleCommand]) -> None:
        self._commands: list[SimpleCommand] = []
        self._substituted: set[int] = set()
        self._add(commands, is_inner=False)

    def __len__(self) -> int:
        return len(self._commands)

    def _add(self, commands: Sequence[SimpleCommand], *, is_inner: bool) -> None:
        for command in commands:
            for word in _all_words(command):
                self._add(word.inner, is_inner=True)
            self._commands.append(command)
            if is_inner:
                self._substituted.add(id(command))

    def commands_of(self, member: Member) -> list[SimpleCommand]:
        """Return the commands that the process can be. An alias or a function may have changed its name."""
        by_name = [command for command in self._commands if runs(command, member)]
        return by_name or [command for command in self._commands if runs(command, member, by_name=False)]

    def readers_of(self, path: str) -> list[SimpleCommand]:
        """Return the programs whose input is redirected from this file."""
        found = [command for command in self._commands if is_file(_files(command, "<"), path)]
        return [] if any(_name(command) in ("", *_CAPTURING) for command in found) else found

    def writers_of(self, path: str) -> list[SimpleCommand]:
        return [command for command in self._commands if writes_to([command], path)]

    def takes_variables(self, commands: Sequence[SimpleCommand]) -> bool:
        """Return whether a command, or one that is piped into it, has a variable or a substitution."""
        feeding = (one for command in commands for one in (*command.upstream, command))
        return any(
            not _words(one) or one.inputs or _name(one) in ("env", "printenv", "set", "export", "declare")
            or any(UNKNOWN in word.text for word in _all_words(one))
            for one in feeding
        )  # fmt: skip

    def input_route(self, sources: Sequence[SimpleCommand]) -> OutputRoute:
        """Return where the commands' input goes: to them, and on with their output."""
        found = OutputRoute()
        for source in sources:
            later = self._commands[[id(command) for command in self._commands].index(id(source)) + 1 :]
            piped = [
                command for command in later if any(one.words is source.words for one in command.upstream)
            ]
            if self._follow([source, *piped], found):
                # Groups and loops are not parsed, so it may be in any that is later piped or redirected.
                ends = [one for one in later if not (one.upstream[0] if one.upstream else one).words]
                self._follow(ends, found)
                found.is_captured |= id(source) in self._substituted
                found.is_printed |= id(source) not in self._substituted
        return found

    def output_route(self, sources: Sequence[SimpleCommand]) -> OutputRoute:
        """Return where the commands' output goes."""
        found = self.input_route(sources)
        found.commands = [one for one in found.commands if not any(one is source for source in sources)]
        return found

    def _follow(self, pipeline: list[SimpleCommand], route: OutputRoute) -> bool:
        """Add a pipeline to `route`. Return whether the data comes out at its end."""
        for command in pipeline:
            if only_summarises(_name(command), [word.text for word in command.words]):
                return False
            route.commands += [command, *(inner for word in _all_words(command) for inner in word.inner)]
            route.is_captured |= _name(command) in _CAPTURING
            if files := _files(command, ">"):
                route.files += files
                if _name(command) != "tee" or command is pipeline[-1]:
                    return False
        return True


@lru_cache(maxsize=32)
def parse_script(text: str) -> ShellScript | None:
    """Return None for a script that is too long, or that the parser does not know."""
    try:
        script = ShellScript(parse(text)[0]) if len(text) <= _MAX_LENGTH else None
    except UnparsedError:
        return None
    return script if script and len(script) <= _MAX_COMMANDS else None
