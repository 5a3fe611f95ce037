"""`fencekernel events`"""

import re
import sys
import time
from contextlib import closing
from dataclasses import dataclass
from typing import get_args

import click

from fencekernel.cli.output import progress, show_gaps
from fencekernel.model.clock import parse_time
from fencekernel.model.event import Event, EventKind, Outcome
from fencekernel.model.gap import Gap, GapTally
from fencekernel.report.event_json import event_members
from fencekernel.system.workers import map_in_order
from fencekernel.telemetry.audit.assemble import RawEvent
from fencekernel.telemetry.audit.fields import profiles_in
from fencekernel.telemetry.audit.files import find_logs
from fencekernel.telemetry.audit.reader import decode_batch, read_batches

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _moment(_context: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if age := re.fullmatch(r"(\d{1,9})([smhd])", text):
        return time.time() - int(age[1]) * _UNITS[age[2]]
    moment = float(text) if re.fullmatch(r"\d{9,12}(\.\d+)?", text) else parse_time(text)
    if moment is None:
        raise click.BadParameter(
            "use a time like 2026-03-01T09:30:00Z, seconds since 1970, or an age like 15m"
        )
    return moment


@dataclass(frozen=True)
class _Selection:
    since: float | None
    until: float | None
    pids: tuple[int, ...]
    kinds: tuple[str, ...]
    outcomes: tuple[str, ...]
    labels: tuple[str, ...]

    def covers(self, moment: float) -> bool:
        return (self.since is None or moment >= self.since) and (self.until is None or moment <= self.until)

    def admits(self, event: Event) -> bool:
        return (
            (not self.pids or event.actor.pid in self.pids)
            and (not self.kinds or event.kind in self.kinds)
            and (not self.outcomes or event.outcome in self.outcomes)
            and (not self.labels or not profiles_in(event.actor.label).isdisjoint(self.labels))
            and self.covers(event.time)
        )


@click.command()
@click.argument("logs", metavar="LOG...", nargs=-1, required=True)
@click.option(
    "--since", metavar="TIME", callback=_moment, help="From this time (UTC unless it has a zone) or age."
)
@click.option("--until", metavar="TIME", callback=_moment, help="Up to this time or age.")
@click.option("--pid", "pids", type=int, multiple=True, help="Only this process.")
@click.option(
    "--kind", "kinds", type=click.Choice(get_args(EventKind)), multiple=True, help="Only this kind."
)
@click.option(
    "--outcome", "outcomes", type=click.Choice(get_args(Outcome)), multiple=True, help="Only this outcome."
)
@click.option("--label", "labels", metavar="PROFILE", multiple=True, help="Only under this AppArmor profile.")
@click.option("--no-mask", is_flag=True, help="Show tokens and passwords.")
def events(
    logs: tuple[str, ...],
    since: float | None,
    until: float | None,
    pids: tuple[int, ...],
    kinds: tuple[str, ...],
    outcomes: tuple[str, ...],
    labels: tuple[str, ...],
    no_mask: bool,
) -> None:
    """Print the events of audit logs, one JSON object a line.

    LOG is a file (compressed or not), a folder of rotated files, or - for standard input. Filters can be
    repeated. What the log does not show is listed on standard error, as gaps.

    \b
    Example:
      fencekernel events samples/theft/audit.log.gz --kind connect
    """
    selection = _Selection(since, until, pids, kinds, outcomes, labels)
    everything = selection == _Selection(None, None, (), (), (), ())

    def render(batch: list[RawEvent]) -> tuple[bytes, list[Gap]]:
        lines, gaps = [], []
        for item in decode_batch(batch):
            if isinstance(item, Gap):
                gaps.append(item)
            elif everything or selection.admits(item):
                lines.append(f"{{{event_members(item, masked=not no_mask)}}}\n")
        return "".join(lines).encode(), gaps

    files = find_logs(logs)
    tally = GapTally()
    with progress(files) as advance, closing(map_in_order(render, read_batches(files, advance))) as results:
        for text, gaps in results:
            sys.stdout.buffer.write(text)
            for gap in gaps:
                if gap.time is None or selection.covers(gap.time):
                    tally.add(gap)
    sys.stdout.flush()
    show_gaps(tally)
