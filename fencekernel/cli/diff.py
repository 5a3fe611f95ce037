"""`fencekernel diff`: compares two recorded sessions."""

from dataclasses import replace

import click

from fencekernel.cli.options import format_option
from fencekernel.cli.output import exit_with, print_json, show_gaps
from fencekernel.cli.recordings import key_option, tell_alterations
from fencekernel.evidence.diff import Capabilities, compare_recordings
from fencekernel.evidence.layout import find_recordings
from fencekernel.text.display import plural, printable

_SYSTEM = ("/usr/", "/lib/", "/lib64/", "/etc/", "/proc/", "/sys/", "/dev/")


@click.command()
@click.argument("before")
@click.argument("after")
@format_option()
@click.option(
    "--all", "everything", is_flag=True, help="Also list the agent's own files, and each system file."
)
@click.option("--exit-code", is_flag=True, help="Exit 1 if AFTER used something that BEFORE did not.")
@key_option
def diff(before: str, after: str, form: str, everything: bool, exit_code: bool, key: str | None) -> None:
    """Show the programs, files and addresses that one recorded session used and the other did not.

    The gravest changes come first. What the agent does for itself is left out.

    \b
    Example:
      fencekernel diff samples/recorded/harmless samples/recorded/theft
    """
    altered = tell_alterations([*find_recordings(before), *find_recordings(after)], key)
    found = compare_recordings(before, after)
    changes = len(found.added) + len(found.removed)
    found = found if everything else found.without_routine()
    if form == "json":
        print_json(found.to_dict())
    else:
        _print_changes("+", found.added, everything=everything)
        _print_changes("-", found.removed, everything=everything)
        own = changes - len(found.added) - len(found.removed)
        left_out = f"; {own:,} of the agent's own left out (--all lists them)" if own else ""
        print(
            f"{len(found.added):,} added, {len(found.removed):,} removed, {found.shared:,} in both{left_out}"
        )
        for name, summary in ((before, found.before), (after, found.after)):
            show_gaps(replace(gap, source=gap.source or name) for gap in summary.gaps)
    exit_with(bool(altered or (exit_code and found.added)))


def _print_changes(sign: str, changes: Capabilities, *, everything: bool) -> None:
    folded = 0
    for key, use in changes.items():
        is_notable = key.denied or use.protection or use.severity
        if key.action == "read" and key.resource.startswith(_SYSTEM) and not (is_notable or everything):
            folded += 1
            continue
        notes = ", ".join(filter(None, (use.severity, "refused" if key.denied else None, use.tool_call)))
        print(printable(f"{sign} {key.action:7} {key.resource}{f'  ({notes})' if notes else ''}"))
    if folded:
        print(f"{sign} {'read':7} {plural(folded, 'system file')} (--all lists them)")
