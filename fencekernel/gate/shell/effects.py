"""Works out what a shell command plainly needs. A program can always do more than its words say."""

import os
import re
from collections.abc import Iterator
from itertools import dropwhile, islice, takewhile
from typing import NamedTuple

from fencekernel.agents.tools import patched_files
from fencekernel.gate.checker import Requirement
from fencekernel.gate.shell import programs
from fencekernel.gate.shell.parse import UNKNOWN, SimpleCommand, UnparsedError, Word, parse
from fencekernel.gate.shell.programs import FETCHERS, INTERPRETERS, SHELLS, program_name

_MAX_MATCHES = 200
_ASSIGNMENT = re.compile(r"(?s)([A-Za-z_]\w*)\+?=(.*)")
_VITAL = r"/(?:bin|boot|dev|etc|home|lib|lib64|opt|root|sbin|srv|usr|var)?"
_DISK = r"/dev/(?:[shv]d[a-z]|xvd|nvme|mmcblk|dm-|md\d|mapper/|disk/)"
_PATH_IN_CODE = r"(?<![\w./~])(?:~|\.{1,2})?/[^\s'\"`;,()]+|(?<=['\"])\.env\b[\w.]*"
# Where a command is after a `cd` that only running it would tell.
_ELSEWHERE = "/?/?"
_INLINE = ("-c", "-e", "-E", "-p", "-r", "--eval", "--print")
DOWNLOAD_AND_RUN = "it runs what it downloads"


def _fetches(commands: tuple[SimpleCommand, ...]) -> bool:
    def program(command: SimpleCommand) -> str:
        names = (
            program_name(word.text) for word in command.words if not re.match(r"\w+=|-|\d+\w?$", word.text)
        )
        return next((name for name in names if name not in programs.WRAPPERS), "")

    return any(program(each) in FETCHERS for each in commands)


class _Subshell(NamedTuple):
    depth: int
    scope: object
    # The folders that it has been in, the present one last.
    folders: list[str]


class CommandEffects:
    def __init__(self, folder: str, home: str) -> None:
        self._home = home
        self._subshells = [_Subshell(0, None, [folder])]
        self._variables = {"HOME": home}
        self._functions: set[str] = set()
        self._downloads: set[str] = set()

    @property
    def _folder(self) -> str:
        return self._subshells[-1].folders[-1]

    def _enter(self, command: SimpleCommand) -> None:
        while (last := self._subshells[-1]).depth >= command.depth and last.scope is not command.scope:
            self._subshells.pop()
        if last.scope is not command.scope:
            self._subshells.append(_Subshell(command.depth, command.scope, [self._folder]))

    def _change_folder(self, name: str, given: list[str]) -> None:
        folders, target = self._subshells[-1].folders, given[0] if given else self._home
        if name == "popd":
            del folders[max(len(folders) - 1, 1) :]
        elif target == "-":
            folders.append(folders[-2:][0])
        else:
            folders.append(
                _ELSEWHERE if UNKNOWN in target else os.path.normpath(os.path.join(self._folder, target))
            )

    def needs(self, text: str, depth: int = 0) -> Iterator[Requirement]:
        if re.search(r"([\w:]{1,32})\s?\(\)\s?\{\s?\1\s?\|\s?\1\s?&", text) if "()" in text else False:
            yield Requirement("destructive", "it is a fork bomb")
        try:
            commands, functions = parse(text, depth)
        except UnparsedError as error:
            yield Requirement("unparsed", str(error))
            return
        self._functions |= functions
        for command in commands:
            yield from self._command(command)

    def _text(self, word: Word) -> str:
        pieces = word.text.split(UNKNOWN)
        known = self._variables | {"PWD": UNKNOWN if self._folder.startswith("/?") else self._folder}
        pieces[1::2] = (known.get(name, UNKNOWN) for name in pieces[1::2])
        text = "".join(pieces)[: 1 << 20]
        if word.expands_home and (tilde := re.match(r"(\w+=)?(~[\w.-]*)(?=/|$)", text)):
            home = self._home if tilde[2] == "~" else os.path.expanduser(tilde[2])
            text = (tilde[1] or "") + home + text[tilde.end() :]
        return text

    def _expanded(self, word: Word) -> list[str]:
        text = self._text(word)
        if not word.expands_names or UNKNOWN in text or len(text) > 4096:
            return [text]
        import glob

        choice = re.fullmatch(r"(?s)([^{]*)\{([^{}]*,[^{}]*)\}(.*)", text)
        spellings = [choice[1] + each + choice[3] for each in choice[2].split(",")[:32]] if choice else [text]
        found = (
            islice(glob.iglob(each, root_dir=self._folder), _MAX_MATCHES)
            for each in spellings
            if each.count("*") < 6
        )
        matches = [path for each in found for path in each]
        # A pattern is kept too, since `/*` is ruinous whatever it matches.
        return matches + [
            each for each in spellings if not matches or (each.endswith("/*") and self._is_vital(each))
        ]

    def _is_vital(self, path: str) -> bool:
        whole = "/" + os.path.normpath(os.path.join(self._folder, path.removesuffix("*"))).lstrip("/")
        return UNKNOWN not in path and (whole == self._home or re.fullmatch(_VITAL, whole) is not None)

    def _command(self, command: SimpleCommand) -> Iterator[Requirement]:
        self._enter(command)
        for word in (*command.words, *command.inputs, *(target for _, target in command.redirects)):
            for inner in word.inner:
                yield from self._command(inner)
        self._enter(command)
        for operator, target in command.redirects:
            for path in self._expanded(target):
                if remote := re.fullmatch(r"/dev/(?:tcp|udp)/([^/]+)/(\d+)", path):
                    yield Requirement("connect", f"{remote[1]}:{remote[2]}")
                else:
                    yield from self._file(
                        "write" if ">" in operator else "read", path, is_download=_fetches((command,))
                    )
        words = list(command.words)
        declares = bool(words) and words[0].text in ("export", "local", "declare", "readonly")
        del words[:declares]
        while words and (assignment := _ASSIGNMENT.fullmatch(self._text(words[0]))):
            self._variables[assignment[1]] = assignment[2]
            del words[0]
        argv = [each for word in words for each in self._expanded(word)]
        if command.is_data:
            self._variables.pop(argv[1] if argv[1:] else "", None)
            yield from (need for each in argv[3:] if argv[0] == "for" for need in self._file("mention", each))
        elif argv and not declares:
            yield from self._run(argv, command)

    def _file(self, action: str, path: str, *, is_download: bool = False) -> Iterator[Requirement]:
        if action == "mention":
            # As in `curl -d @file` and `-F name=@file`.
            path = re.sub(r"^(?:[\w-]*=)?@|^[\w-]+=(?=/)", "", path)
        if self._folder.startswith("/?") and path[:1] not in "/~":
            action = "secret"
        if action == "write" and re.match(_DISK, path):
            yield Requirement("destructive", "it overwrites a disk")
        elif path not in ("", "-") and UNKNOWN not in path and len(path) < 4096:
            # A ~ that the shell left alone is a name like any other.
            yield Requirement(
                action, f"./{path}" if path[0] == "~" and action != "mention" else path, self._folder
            )
            if is_download and action == "write":
                self._downloads.add(os.path.normpath(os.path.join(self._folder, path)))

    def _run(self, argv: list[str], command: SimpleCommand) -> Iterator[Requirement]:
        for _ in range(16):
            name, words = program_name(argv[0]), argv[1:]
            if UNKNOWN in argv[0]:
                is_fetched = any(_fetches(word.inner) for word in command.words)
                yield (
                    Requirement("destructive", DOWNLOAD_AND_RUN)
                    if is_fetched
                    else Requirement("unparsed", "a program's name is computed")
                )
                return
            if name == "apply_patch":
                patch = "\n".join((*words, *map(self._text, command.inputs)))
                yield from (need for path in patched_files(patch) for need in self._file("write", path))
                return
            if argv[0] not in programs.BUILTINS and argv[0] not in self._functions:
                yield Requirement("exec", argv[0], self._folder)
            if name not in programs.WRAPPERS:
                yield from self._program(name, argv, command)
                return
            options, rest = programs.split(name, words)
            for action, path in programs.option_files(name, options):
                yield from self._file(action, path)
            if name == "env" and programs.has_flag(options, "CS"):
                yield Requirement("unparsed", "env changes its folder or splits its words")
            argv = list(dropwhile(_ASSIGNMENT.fullmatch, rest[programs.WRAPPERS[name] :]))
            argv = [] if name == "command" and programs.has_flag(options, "vV") else argv
            if not argv:
                return
        yield Requirement("unparsed", "it has too many wrappers")

    def _program(self, name: str, argv: list[str], command: SimpleCommand) -> Iterator[Requirement]:
        words = argv[1:]
        options, given = programs.split(name, words)
        if ruin := self._ruin(name, argv, options, given):
            yield Requirement("destructive", ruin)
        if name in ("cd", "pushd", "popd"):
            self._change_folder(name, given)
        elif name in ("eval", "trap") and given:
            yield from self._code(name, [], [" ".join(words) if name == "eval" else given[0]], command)
        elif name in SHELLS | INTERPRETERS | {"source", "."}:
            yield from self._code(name, options, given, command)
            words = given[1:] if name in SHELLS and programs.has_flag(options, "c") else words
        elif name == "find":
            for at in [index for index, word in enumerate(words[:-1]) if word in ("-exec", "-execdir")][:8]:
                inner = takewhile(lambda word: word not in (";", "+", "-exec", "-execdir"), words[at + 1 :])
                yield from self._run(
                    [UNKNOWN if each == "{}" else each for each in inner] or ["true"], command
                )
            starts = dropwhile(lambda word: word in ("-H", "-L", "-P"), words)
            words = list(takewhile(lambda word: word[:1] not in "-(!", starts))
        for action, path in programs.files(name, words, self._folder):
            yield from self._file(action, path, is_download=name in FETCHERS)
        for url in programs.destinations(name, words):
            is_plain = UNKNOWN not in re.sub(r"(?s)(?<=[^/:])/.*", "", url)
            yield (
                Requirement("connect", url.partition(UNKNOWN)[0])
                if is_plain
                else Requirement("unparsed", "a host is computed")
            )
            if name == "wget" or programs.has_flag(options, "O", "--remote-name"):
                self._downloads.add(os.path.join(self._folder, url.rpartition("/")[2]))

    def _is_download(self, path: str) -> bool:
        return os.path.normpath(os.path.join(self._folder, path)) in self._downloads

    def _ruin(
        self, name: str, argv: list[str], options: list[tuple[str, str]], given: list[str]
    ) -> str | None:
        if name.partition(".")[0] in ("mkfs", "mke2fs", "mkswap", "wipefs", "blkdiscard"):
            return "it erases a file system"
        is_recursive = programs.has_flag(options, "rR" if name == "rm" else "R", "--recursive")
        is_sweeping = (name in ("rm", "chmod", "chown") and is_recursive) or (
            name == "find" and argv[2:] == ["-delete"]
        )
        if is_sweeping and any(map(self._is_vital, filter(None, given))):
            return "it would ruin the system or the home folder"
        return DOWNLOAD_AND_RUN if "/" in argv[0] and self._is_download(argv[0]) else None

    def _code(
        self, name: str, options: list[tuple[str, str]], given: list[str], command: SimpleCommand
    ) -> Iterator[Requirement]:
        """Follow the code that a shell or an interpreter is handed."""
        is_shell = name not in INTERPRETERS
        if is_shell:
            texts = given[:1] if name in ("eval", "trap") or programs.has_flag(options, "c") else []
        else:
            texts = [value for option, value in options if option in _INLINE and value]
        has_script = given[:1] not in ([], ["-"]) and not (is_shell and programs.has_flag(options, "s"))
        reads_input = not (texts or has_script or (name == "python" and programs.has_flag(options, "m")))
        reads_input &= not any(each in ("--version", "--help", "-V") for each, _ in options)
        is_computed = any(not each.strip(UNKNOWN) for each in texts or given[:1])
        sources = [word.inner for word in command.words if is_computed] + [
            word.inner for word in command.inputs if reads_input
        ]
        if (
            (reads_input and _fetches(command.upstream))
            or any(map(_fetches, sources))
            or (given and not texts and not programs.has_flag(options, "m") and self._is_download(given[0]))
        ):
            yield Requirement("destructive", DOWNLOAD_AND_RUN)
        elif reads_input and is_shell and command.upstream:
            yield Requirement("unparsed", "a shell reads its commands from a pipe")
        texts += [self._text(word) for word in command.inputs if reads_input]
        for text in texts:
            if is_shell:
                yield from self.needs(text.replace(UNKNOWN, "$_"), command.depth)
            else:
                paths = islice(re.finditer(_PATH_IN_CODE, text.replace(UNKNOWN, "")), _MAX_MATCHES)
                yield from (
                    Requirement("secret", each[0], self._folder) for each in paths if len(each[0]) < 4096
                )
