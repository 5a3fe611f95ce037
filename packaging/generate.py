"""Writes the man pages and shell completions from the commands' own help, into the folder that is named."""

import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

from fencekernel import __version__
from fencekernel.cli.group import COMPLETION_VARIABLE, fencekernel


def contexts(
    command: click.Command, name: str, parent: click.Context | None = None
) -> Iterator[click.Context]:
    context = click.Context(command, parent, name, **command.context_settings)
    yield context
    if isinstance(command, click.Group):
        for child in command.list_commands(context):
            yield from contexts(command.get_command(context, child), child, context)


def roff(text: str) -> str:
    escaped = text.replace("\\", r"\e").replace("-", r"\-").replace("`", r"\(ga")
    return re.sub(r"(?m)^(?=[.'])", r"\\&", escaped)


def page_name(context: click.Context) -> str:
    return context.command_path.replace(" ", "-")


def summary(context: click.Context) -> str:
    return roff(context.command.get_short_help_str(200).removesuffix("."))


def man_page(context: click.Context, everything: list[click.Context]) -> Iterator[str]:
    command, name = context.command, page_name(context)
    yield f'.TH {roff(name.upper())} 1 "" "fencekernel {__version__}"\n.ad l\n.nh'
    yield f".SH NAME\n{roff(name)} \\- {summary(context)}"
    yield f".SH SYNOPSIS\n.B {roff(context.command_path)}"
    yield roff(" ".join(command.collect_usage_pieces(context)))
    paragraphs = inspect.cleandoc(command.help or "").split("\n\n")
    yield ".SH DESCRIPTION"
    yield from (f".PP\n{roff(text)}" for text in paragraphs if not text.startswith("\b"))
    yield ".SH OPTIONS"
    for option, text in filter(None, (item.get_help_record(context) for item in command.get_params(context))):
        yield f".TP\n\\fB{roff(option)}\\fR\n{roff(text)}".rstrip()
    if children := [page for page in everything if page.parent is context]:
        yield ".SH COMMANDS"
        yield from (f".TP\n.BR {roff(page_name(page))} (1)\n{summary(page)}." for page in children)
    for example in (text for text in paragraphs if text.startswith("\b")):
        yield ".SH EXAMPLES"
        yield from (f".PP\n.B {roff(line.strip())}" for line in example.splitlines()[2:])
        if "samples/" in example:
            yield ".PP\nRun it in /usr/share/doc/fencekernel/examples."
    yield ".SH SEE ALSO" + ("\n.BR fencekernel (1)," if context.parent else "")
    yield "/usr/share/doc/fencekernel/README.md"


def main(folder: Path) -> None:
    everything = list(contexts(fencekernel, "fencekernel"))
    files = {f"man/{page_name(page)}.1": "\n".join(man_page(page, everything)) + "\n" for page in everything}
    shells = {
        "bash/fencekernel": BashComplete,
        "zsh/_fencekernel": ZshComplete,
        "fish/fencekernel.fish": FishComplete,
    }
    for name, shell in shells.items():
        files[name] = shell(fencekernel, {}, "fencekernel", COMPLETION_VARIABLE).source()
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


main(Path(sys.argv[1]))
