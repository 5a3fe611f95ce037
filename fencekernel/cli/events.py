"""`fencekernel events`: prints the events of audit logs."""

import re
import sys
import time
from contextlib import closing
from typing import get_args

import click

from fencekernel.cli.options import collect, no_mask_option
from fencekernel.cli.output import ProgressLine, show_gaps
from fencekernel.model.clock import SECONDS_PER_UNIT, parse_time
from fencekernel.model.event import EventKind, Outcome
from fencekernel.model.gap import GapTally
from fencekernel.telemetry.audit.files import find_logs, tracked
from fencekernel.telemetry.select import EventFilter, render_events

_KINDS, _OUTCOMES = click.Choice(get_args(EventKind)), click.Choice(get_args(Outcome))


def _parse_when(_context: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if age := re.fullmatch(r"(\d{1,9})([smhd])", text):
        return time.time() - int(age[1]) * SECONDS_PER_UNIT[age[2]]
    moment = float(text) if re.fullmatch(r"\d{9,12}(\.\d+)?", text) else parse_time(text)
    if moment is None:
        raise click.BadParameter("use a time like 2026-03-01T09:30:00Z, Unix seconds, or an age like 15m")
    return moment


@click.command()
@click.argument("logs", metavar="LOG...", nargs=-1, required=True)
@click.option("--since", metavar="TIME", callback=_parse_when, help="From this time (default UTC) or age.")
@click.option("--until", metavar="TIME", callback=_parse_when, help="Up to this time or age.")
@click.option("--pid", "pids", type=int, multiple=True, help="Only this process.")
@click.option("--kind", "kinds", type=_KINDS, multiple=True, help="Only this kind.")
@click.option("--outcome", "outcomes", type=_OUTCOMES, multiple=True, help="Only this outcome.")
@click.option("--label", "labels", metavar="PROFILE", multiple=True, help="Only under this AppArmor profile.")
@no_mask_option
@collect("wanted", EventFilter)
def events(logs: tuple[str, ...], wanted: EventFilter, no_mask: bool) -> None:
    """Print the events of audit logs, one JSON object a line.

    LOG is a file (compressed or not), a folder of rotated files, or - for standard input. Filters can be
    repeated. What the log does not show is listed on standard error, as gaps.

    \b
    Example:
      fencekernel events samples/theft/audit.log.gz --kind connect
    """
    files, tally = find_logs(logs), GapTally()
    with (
        tracked(files, ProgressLine()) as on_read,
        closing(render_events(files, wanted, on_read, masked=not no_mask)) as batches,
    ):
        for text, gaps in batches:
            sys.stdout.buffer.write(text)
            for gap in gaps:
                tally.add(gap)
    sys.stdout.flush()
    show_gaps(tally)
