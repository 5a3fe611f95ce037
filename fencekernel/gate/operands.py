"""What everyday programs do with their arguments: which they read, write, fetch or run."""

import os
import re
from collections.abc import Iterator


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


BUILTINS = _names(
    ": . [ alias bg break cd continue declare dirs disown echo eval exit export false fg getopts hash jobs "
    "kill let local mapfile popd printf pushd pwd read readarray readonly return set shift shopt source test "
    "trap true type typeset ulimit umask unalias unset wait command builtin exec"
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
# The first operand is a pattern, a script or a mode.
_SCRIPTED = _names("grep egrep fgrep rg sed awk jq chmod chown chgrp")
_VALUED = {
    "head": "nc", "tail": "nc", "mkdir": "m", "touch": "dtr", "truncate": "sr", "install": "mog",
    "base64": "w", "od": "AtjNw", "xxd": "lsc", "diff": "UCxI", "strings": "n", "nl": "bnsw",
    "grep": "ABCme", "rg": "ABCmegt", "sed": "e", "awk": "Fv", "git": "mc", "cut": "dfc", "sort": "kto",
    "curl": "oHXAeumwx", "wget": "OPtTU",
    "ssh": "plLRDoJ", "scp": "Po", "sudo": "ugCDhpRT", "env": "uC", "timeout": "ks", "nice": "n",
    "xargs": "IinPLdEsa", "stdbuf": "ioe", "ionice": "cn", "exec": "a",
}  # fmt: skip
_OUTPUTS = {"curl": ("-o", "--output"), "wget": ("-O", "--output-document"), "sort": ("-o", "--output")}
# Programs that start another, and how many operands of their own come first.
WRAPPERS = dict.fromkeys(
    _names("sudo doas env nohup nice xargs stdbuf setsid ionice command builtin exec"), 0
)
WRAPPERS["timeout"] = 1
_HOST = r"(?:[\w-]+\.)+(?:[A-Za-z]{2,}|\d+)|localhost"


def program_name(word: str) -> str:
    return re.sub(r"(?<=python)[\d.]+$|(?<=pip)[\d.]+$", "", word.rpartition("/")[2])


def _takes_value(name: str, option: str) -> bool:
    if option[:2] == "--":
        return option in (
            "--message",
            "--output",
            "--output-document",
            "--header",
            "--regexp",
            "--include",
            "--exclude",
        )
    valued = _VALUED.get(name, "")
    return option[-1] in valued and not any(letter in valued for letter in option[1:-1])


def split(name: str, words: list[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """Return the options, each with any value, and the operands."""
    options, operands, rest = [], list[str](), iter(words)
    for word in rest:
        if word == "--":
            operands += rest
        elif word[:1] != "-" or word == "-":
            operands.append(word)
        elif word[:2] == "--" and "=" in word:
            options.append((word.partition("=")[0], word.partition("=")[2]))
        else:
            options.append((word, next(rest, "") if _takes_value(name, word) else ""))
    return options, operands


def wrapped(name: str, words: list[str]) -> int:
    """Return where the command begins that a wrapper starts."""
    at = 0
    while at < len(words) and (words[at][:1] == "-" or re.match(r"\w+=", words[at])):
        at += 1 + (words[at][:1] == "-" and _takes_value(name, words[at]))
    return at + WRAPPERS[name]


def has_flag(options: list[tuple[str, str]], letters: str, long: str) -> bool:
    return any(
        each == long or (each[:2] != "--" and not set(each).isdisjoint(letters)) for each, _ in options
    )


def files(name: str, words: list[str], folder: str) -> Iterator[tuple[str, str]]:
    """Yield "read", "write", or "mention" for a word that counts only if it turns out to be a file."""
    if name in _NO_FILES:
        return
    options, operands = split(name, words)
    outputs = _OUTPUTS.get(name, ())
    for option, value in options:
        if outputs and (option in outputs or (option[:2] != "--" and option[-1] == outputs[0][1])):
            yield "write", value
        elif value and not _takes_value(name, option):
            yield "mention", value
    if name in _SCRIPTED and not any(option in ("-e", "-f", "--regexp") for option, _ in options):
        operands = operands[1:]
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
    values = [value for option, value in options if not _takes_value(name, option) or option == "-x"]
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
