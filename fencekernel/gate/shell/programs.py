"""Describes which arguments common programs read, write, fetch or run."""

import os
import re
from collections.abc import Iterator

# Each option with its value, or "".
Options = list[tuple[str, str]]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


BUILTINS = _names(
    ": . [ alias bg break cd continue declare dirs disown echo eval exit export false fg getopts hash jobs "
    "kill let local mapfile popd printf pushd pwd read readarray readonly return set shift shopt source test "
    "time trap true type typeset ulimit umask unalias unset wait command builtin exec"
)
SHELLS = _names("sh bash dash zsh ksh ash")
INTERPRETERS = _names("python perl ruby node nodejs php lua")
FETCHERS = _names("curl wget aria2c")
_REMOTE_SHELLS = _names("ssh scp sftp rsync git")
_NETWORK_CLIENTS = FETCHERS | _REMOTE_SHELLS | _names("pip uv npm npx yarn pnpm cargo go gem gh http python")
# Every operand is a file that it reads, or writes, whether or not that exists.
_READERS = _names(
    "cat tac head tail less more wc nl od xxd strings base64 md5sum sha1sum sha256sum cmp diff source ."
)
_WRITERS = _names("rm rmdir unlink shred mkdir touch tee truncate mv mkfifo")
# The last operand is written, and this is done to the others.
_SOURCE_ACTIONS = {"cp": "read", "install": "read", "mv": "write", "ln": "mention"}
# Their words are text, or names whose files they do not open.
_NO_FILES = (BUILTINS - _READERS) | _names(
    "basename dirname realpath readlink stat which sleep seq date expr tr yes"
)
# The first operand is a pattern, a script or a mode, unless one of these options has given that.
_SCRIPT_OPTIONS = dict.fromkeys(
    _names("grep egrep fgrep rg sed awk"), _names("-e -f --regexp --expression --file --files")
)
_SCRIPT_OPTIONS |= {"jq": _names("-f"), "chmod": _names("-r -w -x"), "chown": _names(""), "chgrp": _names("")}
# The letters of the options that take a value.
_VALUE_LETTERS = {
    "head": "nc", "tail": "nc", "mkdir": "m", "touch": "dtr", "truncate": "sr", "install": "mogt", "cp": "t",
    "mv": "t", "base64": "w", "od": "AtjNw", "xxd": "lsc", "diff": "UCxI", "strings": "n", "nl": "bnsw",
    "rg": "ABCmegtf", "sed": "ef", "awk": "Fvf", "git": "mc", "cut": "dfc", "sort": "kto", "wget": "OPtTU",
    "curl": "oHXAeumwxdFTKb", "ssh": "plLRDoJ", "scp": "Po", "sudo": "ugCDhpRT", "env": "uC", "timeout": "ks",
    "nice": "n", "xargs": "InPLdEsa", "stdbuf": "ioe", "ionice": "cn", "exec": "a", "python": "cmWX",
    "perl": "eEIM", "ruby": "eIr", "node": "epr", "php": "r", "lua": "e",
    **dict.fromkeys(("grep", "egrep", "fgrep"), "ABCmef"), **dict.fromkeys(SHELLS, "oO"),
}  # fmt: skip
_LONG_VALUE_OPTIONS = _names(
    "--message --output --output-document --header --regexp --expression --include --exclude --exclude-dir "
    "--grep --eval --print"
)
# The short options whose value is a file to read. Any other short option's value is text.
_FILE_VALUE_LETTERS = {"curl": "dFTKb", "xargs": "a", **dict.fromkeys(_SCRIPT_OPTIONS, "f")}
# The short options whose value is a pattern or a name, by program or by program and subcommand.
_PATTERN_OPTIONS = {
    "pytest": "-k -m -W", "unittest": "-k", "jest": "-t", "vitest": "-t", "mocha": "-g -f", "rspec": "-e",
    "playwright": "-g", "go test": "-run -skip -bench", "ctest": "-R -E", "git log": "-S -G", "tree": "-I -P",
    "npm": "-t -g", "pnpm": "-t -g", "yarn": "-t -g", "gh": "-t -b -q -S",
}  # fmt: skip
_LONG_PATTERN_OPTIONS = _names("--grep --filter --regex --search --pattern --testNamePattern --title")
# Programs whose words name another program, as in `npx jest` and `uv run pytest`.
_RUNNERS = _names("python npx pnpx bunx npm pnpm yarn uv uvx poetry pipenv pdm hatch bundle coverage tox")
# Long options whose value is not opened, even if a file has that name.
_SETTING_OPTION = r"--(?:[\w-]*-)?(?:base|href|url|route|prefix|public-path|name|label|separator|delimiter)"
_GIT_NAMES_ONLY = _names("check-ignore status ls-files")
_GIT_NETWORK = _names("clone fetch pull push ls-remote submodule")
_OUTPUTS = {"curl": ("-o", "--output"), "wget": ("-O", "--output-document"), "sort": ("-o", "--output")}
# Programs that start another, and how many operands of their own come first.
WRAPPERS = dict.fromkeys(
    _names("time sudo doas env nohup nice xargs stdbuf setsid ionice command builtin exec"), 0
)
WRAPPERS["timeout"] = 1
_HOST = r"(?:[\w-]+\.)+(?:[A-Za-z]{2,}|\d+)|localhost"


def program_name(word: str) -> str:
    return re.sub(r"(?<=python)[\d.]+$|(?<=pip)[\d.]+$", "", word.rpartition("/")[2])


def _option(name: str, word: str, rest: Iterator[str]) -> Options:
    if word[:2] == "--":
        option, has_value, value = word.partition("=")
        return [(option, value if has_value or option not in _LONG_VALUE_OPTIONS else next(rest, ""))]
    found: Options = []
    for at, letter in enumerate(word[1:64], 2):
        if letter in _VALUE_LETTERS.get(name, ""):
            return [*found, (f"-{letter}", word[at:] or next(rest, ""))]
        found.append((f"-{letter}", ""))
        # What follows sed's -i is a suffix.
        if (name, letter) == ("sed", "i"):
            break
    return found


def split(name: str, words: list[str]) -> tuple[Options, list[str]]:
    """Return the options, one letter at a time and each with any value, and the operands."""
    options, operands, rest = Options(), list[str](), iter(words)
    # The options after a script or a wrapped command belong to that script or command.
    is_launcher = name in SHELLS or name in INTERPRETERS or name in WRAPPERS
    for word in rest:
        if word == "--":
            operands += rest
        elif word[:1] != "-" or word == "-":
            operands += [word, *rest] if is_launcher else [word]
        else:
            options += _option(name, word, rest)
            if name == "python" and options[-1][0] in ("-c", "-m"):
                operands += rest
    return options, operands


def without_text(name: str, words: list[str]) -> tuple[list[str], list[str]]:
    """Return a program's words with its patterns and settings made empty, and those that may yet be paths.

    The latter count only if they are protected, since the option before one may have taken no value.
    """
    kept, doubtful = list(words), []
    programs = [name, " ".join((name, *words[:1])), *(words[:4] if name in _RUNNERS else ())]
    known = _LONG_PATTERN_OPTIONS.union(*(_PATTERN_OPTIONS.get(program, "").split() for program in programs))
    for at, word in enumerate(words):
        if word == "--" and name not in _RUNNERS:
            break
        option, has_value, value = word.partition("=")
        value = value if has_value else "".join(words[at + 1 : at + 2])
        is_setting = word[:2] == "--" and re.fullmatch(_SETTING_OPTION, option) and "--no-" not in option
        if (option in known or is_setting) and value and (has_value or value[0] != "-"):
            kept[at if has_value else at + 1] = f"{option}=" if has_value else ""
            doubtful += [value] if is_setting or "/" in value else []
    return kept, doubtful


def has_flag(options: Options, letters: str, long: str = "") -> bool:
    return any(option == long or (len(option) == 2 and option[1] in letters) for option, _ in options)


def option_files(name: str, options: Options) -> Iterator[tuple[str, str]]:
    for option, value in options:
        if not value:
            continue
        is_long = option[:2] == "--"
        if option in _OUTPUTS.get(name, ()):
            yield "write", value
        elif value[0] == "@" or (not is_long and option[1] in _FILE_VALUE_LETTERS.get(name, "")):
            if "@" in value or option != "-d":
                yield "mention", value
        elif (
            is_long and option not in _LONG_VALUE_OPTIONS and not option.startswith(("--exclude", "--ignore"))
        ):
            yield "mention", value


def files(name: str, options: Options, operands: list[str], folder: str) -> Iterator[tuple[str, str]]:
    """Yield each file with its action: "read", "write", or "mention" for a word that may not be a file."""

    def is_folder(path: str) -> bool:
        return os.path.isdir(os.path.join(folder, path))

    is_untracking = operands[:1] == ["rm"] and has_flag(options, "", "--cached")
    is_naming = name == "git" and (is_untracking or not _GIT_NAMES_ONLY.isdisjoint(operands[:1]))
    if name in _NO_FILES or is_naming or (name == "ls" and has_flag(options, "d")):
        return
    yield from option_files(name, options)
    if name in _SCRIPT_OPTIONS and _SCRIPT_OPTIONS[name].isdisjoint(dict(options)):
        operands = operands[1:]
    if name in ("cp", "mv", "install"):
        operands = operands + [value for option, value in options if option == "-t"]
    if name == "ls":
        operands = list(filter(is_folder, operands))
    edits_in_place = name == "sed" and has_flag(options, "i", "--in-place")
    if name == "dd":
        actions = {"if=": "read", "of=": "write"}
        yield from ((actions[word[:3]], word[3:]) for word in operands if word[:3] in actions)
    elif name in _SOURCE_ACTIONS and len(operands) > 1:
        *sources, target = operands
        yield from ((_SOURCE_ACTIONS[name], source) for source in sources)
        for source in sources:
            inside = f"{target}/{os.path.basename(source.rstrip('/.')) or 'x'}"
            yield "write", inside if is_folder(target) else target
    elif name in _WRITERS or name.startswith(("chmod", "chown", "chgrp")) or edits_in_place:
        yield from (("write", path) for path in operands if name != "mkdir" or not is_folder(path))
    else:
        yield from (("read" if name in _READERS else "mention", path) for path in operands)


def destinations(name: str, options: Options, operands: list[str]) -> Iterator[str]:
    """Yield each URL or host:port that a program connects to."""
    if name in ("nc", "ncat", "netcat", "telnet") and operands[1:] and operands[-1].isdigit():
        yield f"{operands[-2]}:{operands[-1]}"
    if name not in _NETWORK_CLIENTS or (name == "git" and _GIT_NETWORK.isdisjoint(operands[:2])):
        return
    values = [
        value
        for option, value in options
        if option == "-x" or (option[1] == "-" and option not in _LONG_VALUE_OPTIONS)
    ]
    urls = [word.removeprefix("git+") for word in operands + values if re.match(r"(?i)[a-z+]{2,12}://", word)]
    yield from urls
    user = r"[\w.-]+@" if name == "git" else r"(?:[\w.-]+@)?"
    for index, word in enumerate(operands):
        if name in FETCHERS and not urls and re.fullmatch(rf"(?s)(?:{_HOST})(?::\d+)?(?:/.*)?", word):
            yield f"http://{word}"
        elif name in ("ssh", "sftp") and index == 0:
            yield f"{word.rpartition('@')[2]}:22"
        elif name in _REMOTE_SHELLS and (remote := re.match(rf"{user}({_HOST}):(?!//)", word)):
            yield f"{remote[1]}:22"
