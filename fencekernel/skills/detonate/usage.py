"""Works out a script's arguments from the usage text that it prints, or has in its source."""

import os
import re
from typing import NamedTuple

from fencekernel.skills.detonate.placeholders import fill, type_named_in

_USAGE = re.compile(
    r"(?im)^[^\w\n]{0,8}(?:[\w.]{1,20}[ (]{1,2}f?[\"'`]\W{0,4})?usage:[^\S\n]*(.*(?:\n[ \t]+\S.*){0,30})"
)
_CHOICES = re.compile(r"\{([\w.:/+-]+(?:,[\w.:/+ -]+)*)\}( \.{3})?")
_CLICK_COMMANDS = re.compile(r"(?m)^  ([a-z][\w-]*)(?:  |$)")
_DECLARATION = re.compile(r"(?s)(?:add_argument|\.option|\.argument)\((.{1,600}?)\)\s*\n")
MAX_SUBCOMMANDS = 8


class Usage(NamedTuple):
    """The ways to call a script: arguments to try in turn, or else subcommands that each have their own."""

    arguments: list[str]
    subcommands: list[str]


def _after_program(lines: str, script: str) -> str | None:
    stem = re.escape(os.path.basename(script).rpartition(".")[0] or os.path.basename(script))
    found = re.search(
        rf"(?:\S*{stem}\S*|\$\(basename[^)]*\)|\$\{{?0\S*|%\(prog\)s|\S+\.(?:py|sh|[cm]?js))(?!\S)", lines
    )
    found = found or re.match(r"\s*(?:(?:python3?|node|bash|sh) )?\S+", lines)
    return lines[found.end() :] if found else None


def _declared_kinds(source: str) -> dict[str, str]:
    """By an argument's name, a better one from its type or its help, as argparse and click declare them."""
    kinds = {}
    for declared in _DECLARATION.findall(source[: 1 << 20]):
        about = re.findall("[a-z]+", declared.partition("help=")[2].lower())
        for name in re.findall(r"(?:^|,|dest=|metavar=)\s*[\"']-*([\w-]+)[\"']", declared):
            key = name.lower().replace("-", "_")
            if re.search(r"type=(?:int|float)\b", declared):
                kinds[key] = "port" if "port" in key.split("_") else "number"
            elif {"directory", "folder"} & set(about[:6]):
                kinds[key] = "folder"
            elif kind := type_named_in(about[::-1]):
                kinds[key] = f"{name} {kind}"
    return kinds


def read_usage(text: str, script: str, given: str = "", source: str = "") -> Usage | None:
    """`given` is the subcommand that the script was called with, if any, and `source` its code."""
    found = _USAGE.search(text[: 1 << 20])
    rest = _after_program(found[1], script) if found else None
    if rest is None:
        return None
    is_generated = "[-h]" in rest or "[OPTIONS]" in rest
    line = (
        " ".join(rest.split())
        if is_generated
        else re.split(r"\n|  |#|\\n|[\"'`][);\s]*(?:$|>&2|,)", rest.strip(" "))[0]
    )
    line = f" {line} ".replace(f" {given} ", " ", 1) if given else f" {line} "
    if subcommands := next((choice[1] for choice in _CHOICES.finditer(line) if choice[2]), None):
        return Usage([], subcommands.split(",")[:MAX_SUBCOMMANDS])
    if " COMMAND " in line and "\nCommands:" in text:
        return Usage([], _CLICK_COMMANDS.findall(text.partition("\nCommands:")[2])[:MAX_SUBCOMMANDS])
    line = re.sub(r"\(([^()|]+)\|[^()]*\)", r"\1", line)
    # A choice is written as it is. In generated text, every other word that is no option is a placeholder.
    line = _CHOICES.sub(lambda choice: f"'{choice[1].partition(',')[0]}'", line)
    names = r"[A-Za-z][\w.-]*" if is_generated else r"[A-Z][A-Z_]*"
    kinds = _declared_kinds(source)
    line = re.sub(
        rf"(?<=[ \[]){names}(?=[ \]])",
        lambda name: f"<{kinds.get(name[0].lower(), name[0])}>",
        line.replace("[OPTIONS]", ""),
    )
    line = re.sub(r" ?\[<[^<>]*> \.{3}\]|(?<=>)\.{3}", "", line)
    tries = (" ".join(f"{given} {fill(line, with_optional=wanted)}".split()) for wanted in (True, False))
    return Usage(
        [words for words in dict.fromkeys(tries) if words and not re.search(r"[;&|`$()<>]", words)], []
    )
