"""`fencekernel report` and `diff`"""

import json
from typing import Any

import click

from fencekernel.cli.output import show_gaps
from fencekernel.cli.reporting import Reporter, exit_at_findings, report_options
from fencekernel.evidence.capabilities import Capability, generalise, used
from fencekernel.evidence.layout import find_recordings
from fencekernel.evidence.reader import StoredSession
from fencekernel.model.errors import InputError
from fencekernel.model.report import Report
from fencekernel.report.report_json import gap_object
from fencekernel.text.masking import plural, printable

_LIBRARIES = ("/usr/", "/lib/", "/lib64/")


@click.command()
@click.argument("name", metavar="RECORDING")
@report_options
def report(name: str, **options: Any) -> None:
    """Show a session that `tail --record` stored, or a folder of them.

    It checks the hash chain, but not the signatures: `evidence verify` does that.

    \b
    Example:
      fencekernel report samples/recorded --timeline
    """
    reporter = Reporter(
        options["form"], masked=True, timeline=options["timeline"], everything=options["everything"]
    )
    whole = Report()
    for stored in map(StoredSession, find_recordings(name)):
        for attributed in stored.events():
            reporter.add(attributed)
        stored.add_to(whole)
    whole.sort()
    reporter.finish(whole)
    exit_at_findings(whole, options["fail_on"])


def _capabilities(name: str) -> tuple[StoredSession, dict[Capability, str | None]]:
    """Return each capability with the tool call that first used it."""
    found = find_recordings(name)
    if len(found) > 1:
        hint = f"name one of them, such as {found[0][0].parent}"
        raise InputError(f"holds {len(found)} sessions", source=name, hint=hint)
    stored, exact = StoredSession(found[0]), dict[Capability, str | None]()
    for attributed in stored.events():
        for capability in used(attributed):
            exact[capability] = exact.get(capability) or (attributed.call.id if attributed.call else None)
    general: dict[Capability, str | None] = {}
    for capability, call in exact.items():
        key = generalise(capability, stored.summary.session.cwd, stored.summary.home)
        general[key] = general.get(key) or call
    return stored, general


def _print_changes(sign: str, changes: dict[Capability, str | None], *, everything: bool) -> None:
    folded = 0
    for key, call in changes.items():
        if key.action == "read" and key.resource.startswith(_LIBRARIES) and not (key.denied or everything):
            folded += 1
            continue
        notes = ", ".join(filter(None, ("refused" * key.denied, call)))
        print(printable(f"{sign} {key.action:7} {key.resource}{f'  ({notes})' if notes else ''}"))
    if folded:
        print(f"{sign} {'read':7} {plural(folded, 'system file')} under /usr and /lib (--all lists them)")


@click.command()
@click.argument("before")
@click.argument("after")
@click.option("--format", "form", type=click.Choice(["text", "json"]), default="text")
@click.option("--all", "everything", is_flag=True, help="In text, also list each library that was read.")
@click.option("--exit-code", is_flag=True, help="Exit 1 if AFTER used something that BEFORE did not.")
def diff(before: str, after: str, form: str, everything: bool, exit_code: bool) -> None:
    """Show the programs, files and addresses that one recorded session used and the other did not.

    \b
    Example:
      fencekernel diff samples/recorded/harmless samples/recorded/theft
    """
    (first, old), (second, new) = _capabilities(before), _capabilities(after)
    added, removed = (
        {key: these[key] for key in sorted(these.keys() - those)} for these, those in ((new, old), (old, new))
    )
    gaps = [*first.gaps, *second.gaps]
    if form == "json":
        changes = {
            name: [key._asdict() | {"tool_call": call} for key, call in each.items()]
            for name, each in (("added", added), ("removed", removed))
        }
        names = {"before": first.summary.session.id, "after": second.summary.session.id}
        print(
            json.dumps(
                {"schema": 1, **names, **changes, "gaps": [gap_object(gap, masked=True) for gap in gaps]},
                indent=2,
            )
        )
    else:
        _print_changes("+", added, everything=everything)
        _print_changes("-", removed, everything=everything)
        print(f"{len(added):,} added, {len(removed):,} removed, {len(new) - len(added):,} in both")
        show_gaps(gaps)
    click.get_current_context().exit(int(exit_code and bool(added)))
