"""Derives a shell command's requirements from its text. A program can do more than its arguments show."""

import os
import re
from collections.abc import Iterator
from itertools import dropwhile, islice, takewhile
from typing import NamedTuple

from fencekernel.agents.tools import patched_files
from fencekernel.gate.checker import Requirement
from fencekernel.gate.shell import programs
from fencekernel.gate.shell.programs import FETCHERS, INTERPRETERS, SHELLS, Options, has_flag, program_name
from fencekernel.policy.path_patterns import is_program
from fencekernel.text.shell import UNKNOWN, SimpleCommand, UnparsedError, Word, parse

_MAX_MATCHES = 200
_ASSIGNMENT = re.compile(r"(?s)([A-Za-z_]\w*)\+?=(.*)")
_SYSTEM_FOLDER = r"/(?:bin|boot|dev|etc|home|lib|lib64|opt|root|sbin|srv|usr|var)?"
_DISK = r"/dev/(?:[shv]d[a-z]|xvd|nvme|mmcblk|dm-|md\d|mapper/|disk/)"
_PATH_IN_CODE = r"(?<![\w./~])(?:~|\.{1,2})?/[^\s'\"`;,()]+|(?<=['\"])\.env\b[\w.]*"
# The working directory after a `cd` whose target is known only at run time.
_UNKNOWN_FOLDER = "/?/?"
_INLINE_CODE_OPTIONS = ("-c", "-e", "-E", "-p", "-r", "--eval", "--print")
_DOWNLOAD_AND_RUN = Requirement("destructive", "it runs what it downloads")


def _fetches(commands: tuple[SimpleCommand, ...]) -> bool:
    """Return whether any of the commands runs a downloader, such as curl."""
    for command in commands:
        words = (word.text for word in command.words if not re.match(r"\w+=|-|\d+\w?$", word.text))
        if next((name for name in map(program_name, words) if name not in programs.WRAPPERS), "") in FETCHERS:
            return True
    return False


class _Subshell(NamedTuple):
    depth: int
    scope: object
    # The folders that it has been in, the current one last.
    folders: list[str]


class CommandEffects:
    """Walks a script's commands, tracking its working directory, variables, functions and downloads."""

    def __init__(self, folder: str, home: str) -> None:
        self._home = home
        self._subshells = [_Subshell(0, None, [folder])]
        self._variables = {"HOME": home}
        self._functions: set[str] = set()
        self._downloads: set[str] = set()

    @property
    def _folder(self) -> str:
        return self._subshells[-1].folders[-1]

    def _absolute(self, path: str) -> str:
        return os.path.normpath(os.path.join(self._folder, path))

    def _enter_subshell(self, command: SimpleCommand) -> None:
        while (last := self._subshells[-1]).depth >= command.depth and last.scope is not command.scope:
            self._subshells.pop()
        if last.scope is not command.scope:
            self._subshells.append(_Subshell(command.depth, command.scope, [self._folder]))

    def _change_folder(self, name: str, operands: list[str]) -> None:
        folders, target = self._subshells[-1].folders, operands[0] if operands else self._home
        if name == "popd":
            del folders[max(len(folders) - 1, 1) :]
        elif target == "-":
            folders.append(folders[-2:][0])
        else:
            folders.append(_UNKNOWN_FOLDER if UNKNOWN in target else self._absolute(target))

    def needs(self, text: str, depth: int = 0) -> Iterator[Requirement]:
        if "()" in text and re.search(r"([\w:]{1,32})\s?\(\)\s?\{\s?\1\s?\|\s?\1\s?&", text):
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
        defaults = {name: os.environ.get(name) or default for name, default in word.defaults}
        known = (
            defaults | self._variables | {"PWD": UNKNOWN if self._folder.startswith("/?") else self._folder}
        )
        pieces[1::2] = (known.get(name, UNKNOWN) for name in pieces[1::2])
        text = "".join(pieces)[: 1 << 20]
        if word.expands_home and (tilde := re.match(r"(\w+=)?(~[\w.-]*)(?=/|$)", text)):
            home = self._home if tilde[2] == "~" else os.path.expanduser(tilde[2])
            text = (tilde[1] or "") + home + text[tilde.end() :]
        return text

    def _expanded(self, word: Word) -> list[str]:
        text = self._text(word)
        if not word.is_pattern or UNKNOWN in text or len(text) > 4096:
            return [text]
        import glob

        braces = re.fullmatch(r"(?s)([^{]*)\{([^{}]*,[^{}]*)\}(.*)", text)
        patterns = [braces[1] + part + braces[3] for part in braces[2].split(",")[:32]] if braces else [text]
        matches: list[str] = []
        for pattern in patterns:
            if pattern.count("*") < 6:
                matches += islice(glob.iglob(pattern, root_dir=self._folder), _MAX_MATCHES)
        # A pattern such as `/*` is kept too, since it is destructive whatever it matches.
        sweeping = [path for path in patterns if path.endswith("/*") and self._is_system_or_home(path)]
        return matches + sweeping if matches else patterns

    def _is_system_or_home(self, path: str) -> bool:
        absolute = "/" + self._absolute(path.removesuffix("*")).lstrip("/")
        return UNKNOWN not in path and (
            absolute == self._home or re.fullmatch(_SYSTEM_FOLDER, absolute) is not None
        )

    def _command(self, command: SimpleCommand) -> Iterator[Requirement]:
        self._enter_subshell(command)
        for word in (*command.words, *command.inputs, *(target for _, target in command.redirects)):
            for inner in word.inner:
                yield from self._command(inner)
        self._enter_subshell(command)
        for operator, target in command.redirects:
            for path in self._expanded(target):
                if remote := re.fullmatch(r"/dev/(?:tcp|udp)/([^/]+)/(\d+)", path):
                    yield Requirement("connect", f"{remote[1]}:{remote[2]}")
                else:
                    action = "write" if ">" in operator else "read"
                    yield from self._file(action, path, is_download=_fetches((command,)))
        words = list(command.words)
        declares = words and words[0].text in ("export", "local", "declare", "readonly")
        if declares:
            del words[0]
        while words and (assignment := _ASSIGNMENT.fullmatch(self._text(words[0]))):
            self._variables[assignment[1]] = assignment[2]
            del words[0]
        argv = [text for word in words for text in self._expanded(word)]
        if command.is_data:
            self._variables |= dict.fromkeys(argv[1:2], UNKNOWN)
            if argv[:1] == ["for"]:
                for value in argv[3:]:
                    yield from self._file("mention", value)
        elif argv and not declares:
            yield from self._run(argv, command)

    def _file(self, action: str, path: str, *, is_download: bool = False) -> Iterator[Requirement]:
        if action == "mention":
            # As in `curl -d @file` and `-F name=@file`.
            written, path = path, re.sub(r"^(?:[\w-]*=)?@|^[\w-]+=(?=/)", "", path)
            # As in `make PREFIX=/usr/local`, a setting.
            if written != path and re.match(r"[A-Z_]+=|prefix=", written) and os.path.isdir(path):
                action = "secret"
        if self._folder.startswith("/?") and path[:1] not in "/~":
            action = "secret"
        if action == "write" and re.match(_DISK, path):
            yield Requirement("destructive", "it overwrites a disk")
        elif path not in ("", "-") and UNKNOWN not in path and len(path) < 4096:
            if is_download and action == "write":
                self._downloads.add(self._absolute(path))
            # A ~ that the shell did not expand is an ordinary file name.
            is_literal_tilde = path[0] == "~" and action != "mention"
            yield Requirement(action, f"./{path}" if is_literal_tilde else path, self._folder)

    def _run(self, argv: list[str], command: SimpleCommand) -> Iterator[Requirement]:
        for _ in range(16):
            name, words = program_name(argv[0]), argv[1:]
            if UNKNOWN in argv[0]:
                if any(_fetches(word.inner) for word in command.words):
                    yield _DOWNLOAD_AND_RUN
                else:
                    yield Requirement("unparsed", "a program's name is computed")
                return
            if name == "apply_patch":
                patch = "\n".join((*words, *map(self._text, command.inputs)))
                yield from (need for path in patched_files(patch) for need in self._file("write", path))
                return
            if argv[0] not in programs.BUILTINS and argv[0] not in self._functions:
                yield Requirement("exec", self._on_own_path(argv[0]), self._folder)
            if name not in programs.WRAPPERS:
                yield from self._program(name, argv, command)
                return
            options, rest = programs.split(name, words)
            for action, path in programs.option_files(name, options):
                yield from self._file(action, path)
            if name == "env" and has_flag(options, "CS"):
                yield Requirement("unparsed", "env changes its folder or splits its words")
            argv = list(dropwhile(_ASSIGNMENT.fullmatch, rest[programs.WRAPPERS[name] :]))
            if not argv or (name == "command" and has_flag(options, "vV")):
                return
        yield Requirement("unparsed", "it has too many wrappers")

    def _on_own_path(self, name: str) -> str:
        """Return a program's path if it is in a folder that the script has put on its PATH."""
        folders = self._variables.get("PATH", "").split(":")[:64] if "/" not in name else []
        paths = (self._absolute(f"{folder}/{name}") for folder in folders if folder and UNKNOWN not in folder)
        return next(filter(is_program, paths), name)

    def _program(self, name: str, argv: list[str], command: SimpleCommand) -> Iterator[Requirement]:
        words = argv[1:]
        options, operands = programs.split(name, words)
        yield from self._destruction(name, argv, options, operands)
        if name in ("cd", "pushd", "popd"):
            self._change_folder(name, operands)
        elif name == "read":
            self._variables |= dict.fromkeys(operands, UNKNOWN)
        elif name in ("eval", "trap") and operands:
            yield from self._code(name, [], [" ".join(words) if name == "eval" else operands[0]], command)
        elif name in SHELLS | INTERPRETERS | {"source", "."}:
            yield from self._code(name, options, operands, command)
            if name in SHELLS and has_flag(options, "c"):
                options, operands = programs.split(name, operands[1:])
        elif name == "find":
            for at in [index for index, word in enumerate(words[:-1]) if word in ("-exec", "-execdir")][:8]:
                inner = takewhile(lambda word: word not in (";", "+", "-exec", "-execdir"), words[at + 1 :])
                inner_argv = [UNKNOWN if word == "{}" else word for word in inner]
                yield from self._run(inner_argv or ["true"], command)
            starts = dropwhile(lambda word: word in ("-H", "-L", "-P"), words)
            options, operands = [], list(takewhile(lambda word: word[:1] not in "-(!", starts))
        reader, given = name, (options, operands)
        if name == "git" and words[:1] == ["grep"]:
            reader, given = "grep", programs.split("grep", words[1:])
        elif given == programs.split(name, words):
            kept, doubtful = programs.without_text(name, words)
            given = programs.split(name, kept)
            yield from (need for path in doubtful for need in self._file("secret", path))
        if name == "tar" and "-C" in words[:-1]:
            # Its later words are relative to that folder.
            folder, *later = words[words.index("-C") + 1 :]
            yield from (need for word in later for need in self._file("secret", f"{folder}/{word}"))
        for action, path in programs.files(reader, *given, self._folder):
            yield from self._file(action, path, is_download=name in FETCHERS)
        for url in programs.destinations(name, options, operands):
            if UNKNOWN in re.sub(r"(?s)(?<=[^/:])/.*", "", url):
                yield Requirement("unparsed", "a host is computed")
            else:
                yield Requirement("connect", url.partition(UNKNOWN)[0])
            if name == "wget" or has_flag(options, "O", "--remote-name"):
                self._downloads.add(os.path.join(self._folder, url.rpartition("/")[2]))

    def _destruction(
        self, name: str, argv: list[str], options: Options, operands: list[str]
    ) -> Iterator[Requirement]:
        is_recursive = has_flag(options, "rR" if name == "rm" else "R", "--recursive")
        changes_tree = name in ("rm", "chmod", "chown") and is_recursive
        deletes_tree = name == "find" and argv[2:] == ["-delete"]
        if name.partition(".")[0] in ("mkfs", "mke2fs", "mkswap", "wipefs", "blkdiscard"):
            yield Requirement("destructive", "it erases a file system")
        elif (changes_tree or deletes_tree) and any(map(self._is_system_or_home, filter(None, operands))):
            yield Requirement("destructive", "it would ruin the system or the home folder")
        elif "/" in argv[0] and self._absolute(argv[0]) in self._downloads:
            yield _DOWNLOAD_AND_RUN

    def _code(
        self, name: str, options: Options, operands: list[str], command: SimpleCommand
    ) -> Iterator[Requirement]:
        """Yield the requirements of the code that is passed to a shell or an interpreter."""
        is_shell, runs_module = name not in INTERPRETERS, has_flag(options, "m")
        if is_shell:
            texts = operands[:1] if name in ("eval", "trap") or has_flag(options, "c") else []
        else:
            texts = [value for option, value in options if option in _INLINE_CODE_OPTIONS and value]
        has_script = operands[:1] not in ([], ["-"]) and not (is_shell and has_flag(options, "s"))
        prints_help = any(option in ("--version", "--help", "-V") for option, _ in options)
        reads_input = not (texts or has_script or prints_help or (name == "python" and runs_module))
        # The commands whose output becomes the code.
        sources = [command.upstream, *(word.inner for word in command.inputs)] if reads_input else []
        if any(not text.strip(UNKNOWN) for text in texts or operands[:1]):
            sources += [word.inner for word in command.words]
        runs_file = operands and not texts and not runs_module
        if any(map(_fetches, sources)) or (runs_file and self._absolute(operands[0]) in self._downloads):
            yield _DOWNLOAD_AND_RUN
        elif reads_input and is_shell and command.upstream:
            yield Requirement("unparsed", "a shell reads its commands from a pipe")
        if reads_input:
            texts += map(self._text, command.inputs)
        for text in texts:
            if is_shell:
                yield from self.needs(text.replace(UNKNOWN, "$_"), command.depth)
            else:
                for path in islice(re.finditer(_PATH_IN_CODE, text.replace(UNKNOWN, "")), _MAX_MATCHES):
                    if len(path[0]) < 4096:
                        yield Requirement("secret", path[0], self._folder)
