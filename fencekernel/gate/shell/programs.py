"""What everyday programs do with their arguments: which they read, write, fetch or run."""

import os
import re
from collections.abc import Iterator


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
_COPIERS = _names("cp install ln")
# Their words are text, or names whose files they do not open.
_NO_FILES = (BUILTINS - _READERS) | _names(
    "basename dirname realpath readlink stat which sleep seq date expr tr yes"
)
# The first operand is a pattern, a script or a mode, unless one of these options has given that.
_SCRIPTED = dict.fromkeys(
    _names("grep egrep fgrep rg sed awk"), _names("-e -f --regexp --expression --file --files")
)
_SCRIPTED |= {"jq": _names("-f"), "chmod": _names("-r -w -x"), "chown": _names(""), "chgrp": _names("")}
# The letters of the options that take a value.
_VALUED = {
    "head": "nc", "tail": "nc", "mkdir": "m", "touch": "dtr", "truncate": "sr", "install": "mogt", "cp": "t",
    "mv": "t", "base64": "w", "od": "AtjNw", "xxd": "lsc", "diff": "UCxI", "strings": "n", "nl": "bnsw",
    "rg": "ABCmegtf", "sed": "ef", "awk": "Fvf", "git": "mc", "cut": "dfc", "sort": "kto", "wget": "OPtTU",
    "curl": "oHXAeumwxdFTKb", "ssh": "plLRDoJ", "scp": "Po", "sudo": "ugCDhpRT", "env": "uC", "timeout": "ks",
    "nice": "n", "xargs": "InPLdEsa", "stdbuf": "ioe", "ionice": "cn", "exec": "a", "python": "cmWX",
    "perl": "eEIM", "ruby": "eIr", "node": "epr", "php": "r", "lua": "e",
    **dict.fromkeys(("grep", "egrep", "fgrep"), "ABCmef"), **dict.fromkeys(SHELLS, "oO"),
}  # fmt: skip
_LONG_VALUED = _names(
    "--message --output --output-document --header --regexp --expression --include --exclude --exclude-dir "
    "--grep --eval --print"
)
# Values that are files to read. Any other short option's is text.
_FILE_VALUED = {"curl": "dFTKb", "xargs": "a", **dict.fromkeys(_SCRIPTED, "f")}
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


def _option(name: str, word: str, rest: Iterator[str]) -> list[tuple[str, str]]:
    if word[:2] == "--":
        option, has_value, value = word.partition("=")
        return [(option, value if has_value or option not in _LONG_VALUED else next(rest, ""))]
    found: list[tuple[str, str]] = []
    for at, letter in enumerate(word[1:64], 2):
        if letter in _VALUED.get(name, ""):
            return [*found, (f"-{letter}", word[at:] or next(rest, ""))]
        found.append((f"-{letter}", ""))
        # What follows sed's -i is a suffix.
        if (name, letter) == ("sed", "i"):
            break
    return found


def split(name: str, words: list[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """Return the options, one letter at a time and each with any value, and the operands."""
    options, operands, rest = list[tuple[str, str]](), list[str](), iter(words)
    # The options after a script or a wrapped command are that one's.
    is_launcher = name in SHELLS or name in INTERPRETERS or name in WRAPPERS
    for word in rest:
        if word == "--":
            operands += rest
        elif word[:1] != "-" or word == "-":
            operands += [word, *rest] if is_launcher else [word]
        else:
            options += _option(name, word, rest)
            operands += rest if name == "python" and options[-1][0] in ("-c", "-m") else ()
    return options, operands


def has_flag(options: list[tuple[str, str]], letters: str, long: str = "") -> bool:
    return any(each == long or (len(each) == 2 and each[1] in letters) for each, _ in options)


def option_files(name: str, options: list[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    for option, value in (each for each in options if each[1]):
        is_long = option[:2] == "--"
        if option in _OUTPUTS.get(name, ()):
            yield "write", value
        elif value[0] == "@" or (not is_long and option[1] in _FILE_VALUED.get(name, "")):
            yield from [("mention", value)] if "@" in value or option != "-d" else []
        elif is_long and option not in _LONG_VALUED and not option.startswith(("--exclude", "--ignore")):
            yield "mention", value


def files(name: str, words: list[str], folder: str) -> Iterator[tuple[str, str]]:
    """Yield "read", "write", or "mention" for a word that counts only if it turns out to be a file."""
    options, operands = split(name, words)
    is_untracking = operands[:1] == ["rm"] and has_flag(options, "", "--cached")
    is_naming = name == "git" and (is_untracking or not _GIT_NAMES_ONLY.isdisjoint(operands[:1]))
    if name in _NO_FILES or is_naming or (name == "ls" and has_flag(options, "d")):
        return
    yield from option_files(name, options)
    if name in _SCRIPTED and _SCRIPTED[name].isdisjoint(option for option, _ in options):
        operands = operands[1:]
    if name in ("cp", "mv", "install"):
        operands += [value for option, value in options if option == "-t"]
    if name == "ls":
        operands = [each for each in operands if os.path.isdir(os.path.join(folder, each))]
    if name == "dd":
        yield from (
            ("read" if each[0] == "i" else "write", each[3:])
            for each in operands
            if each[:3] in ("if=", "of=")
        )
    elif name in (*_COPIERS, "mv") and len(operands) > 1:
        *sources, target = operands
        yield from (
            ("write" if name == "mv" else "mention" if name == "ln" else "read", each) for each in sources
        )
        is_into = os.path.isdir(os.path.join(folder, target))
        yield from (
            ("write", f"{target}/{os.path.basename(each.rstrip('/.')) or 'x'}" if is_into else target)
            for each in sources
        )
    elif (
        name in _WRITERS
        or name.startswith(("chmod", "chown", "chgrp"))
        or (name == "sed" and has_flag(options, "i", "--in-place"))
    ):
        yield from (
            ("write", each)
            for each in operands
            if name != "mkdir" or not os.path.isdir(os.path.join(folder, each))
        )
    else:
        yield from (("read" if name in _READERS else "mention", each) for each in operands)


def destinations(name: str, words: list[str]) -> Iterator[str]:
    if name in ("nc", "ncat", "netcat", "telnet"):
        operands = split(name, words)[1]
        yield from [f"{operands[-2]}:{operands[-1]}"] if operands[1:] and operands[-1].isdigit() else []
    if name not in _NETWORK_CLIENTS:
        return
    options, operands = split(name, words)
    if name == "git" and _GIT_NETWORK.isdisjoint(operands[:2]):
        return
    values = [
        value
        for option, value in options
        if option == "-x" or (option[1] == "-" and option not in _LONG_VALUED)
    ]
    urls = [each.removeprefix("git+") for each in operands + values if re.match(r"(?i)[a-z+]{2,12}://", each)]
    yield from urls
    for index, word in enumerate(operands):
        if name in FETCHERS and not urls and re.fullmatch(rf"(?s)(?:{_HOST})(?::\d+)?(?:/.*)?", word):
            yield f"http://{word}"
        elif name in ("ssh", "sftp") and index == 0:
            yield f"{word.rpartition('@')[2]}:22"
        elif name in _REMOTE_SHELLS and (
            remote := re.match(rf"(?:[\w.-]+@){'' if name == 'git' else '?'}({_HOST}):(?!//)", word)
        ):
            yield f"{remote[1]}:22"
