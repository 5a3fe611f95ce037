"""`fencekernel sessions`"""

import glob
import json
import os
import pwd

import click

from fencekernel.agents.logs.find import FoundSessions, find_sessions, log_files, log_folders, read_files
from fencekernel.cli.options import local_home
from fencekernel.cli.output import say, show_gaps, warn
from fencekernel.model.clock import rfc3339
from fencekernel.report.session_json import session_object
from fencekernel.telemetry import procfs
from fencekernel.text.masking import mask, printable

_CAP_DAC_READ_SEARCH = 2


def homes_to_search(home: str | None, user: str | None) -> list[str]:
    """Whoever may read them all looks in everyone's home, unless one is named."""
    own = local_home(home, user)
    if home or user or not (os.geteuid() == 0 or procfs.has_capability(_CAP_DAC_READ_SEARCH)):
        return [own]
    # A directory service may not list its users.
    return list(
        dict.fromkeys([own, *(entry.pw_dir for entry in pwd.getpwall()), *sorted(glob.glob("/home/*"))])
    )


@click.command()
@click.argument("names", metavar="[SESSION]...", nargs=-1)
@click.option("--home", metavar="DIR", help="Look in this home.")
@click.option("--user", metavar="NAME", help="Look in this user's home.")
@click.option("--format", "form", type=click.Choice(["text", "json"]), default="text")
@click.option("--no-mask", is_flag=True, help="Show tokens and passwords.")
def sessions(names: tuple[str, ...], home: str | None, user: str | None, form: str, no_mask: bool) -> None:
    """List the agent sessions on this host, or those in the given files and folders.

    As root it looks in every user's home. The JSON form also has each session's tool calls.

    \b
    Example:
      fencekernel sessions samples/theft/claude.jsonl samples/theft/codex.jsonl
    """
    homes = homes_to_search(home, user)
    results: list[FoundSessions] = [find_sessions(name, homes) for name in names]
    if not names:
        results = [read_files([path for folder in log_folders(homes) for path in log_files(folder)])]
    found = [session for result in results for session in result.sessions]
    for refusal in (refusal for result in results for refusal in result.refusals):
        warn(str(refusal))
    show_gaps(gap for session in found for gap in session.gaps)
    if form == "json":
        print(
            json.dumps(
                {"schema": 1, "sessions": [session_object(each, masked=not no_mask) for each in found]},
                indent=2,
            )
        )
        return
    if not found:
        say(
            "no session was found in ~/.claude, ~/.codex or ~/.gemini. Name a file or a folder, or "
            "pass --user"
        )
        return
    rows = [("SESSION", "AGENT", "STARTED", "CALLS", "FOLDER", "LOG")]
    for each in found:
        cells = (
            each.id,
            each.agent,
            rfc3339(each.start or 0)[:19] + "Z",
            str(len(each.calls)),
            each.cwd or "-",
            each.source,
        )
        rows.append(tuple(printable(cell if no_mask else mask(cell)) for cell in cells))  # type: ignore[arg-type]
    widths = [min(max(map(len, column)), 48) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
