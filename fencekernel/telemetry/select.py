"""Selects events from audit logs, and renders them as lines of JSON on several cores."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

from fencekernel.model.clock import rfc3339
from fencekernel.model.codec import event_members
from fencekernel.model.event import Event
from fencekernel.model.gap import Gap
from fencekernel.system.workers import map_in_order
from fencekernel.telemetry.audit.assemble import RawEvent
from fencekernel.telemetry.audit.fields import profiles_in
from fencekernel.telemetry.audit.files import LogFile
from fencekernel.telemetry.audit.reader import decode_batch, read_batches


@dataclass(frozen=True)
class EventFilter:
    """Which events are wanted. A field that is empty selects all."""

    since: float | None = None
    until: float | None = None
    pids: tuple[int, ...] = ()
    kinds: tuple[str, ...] = ()
    outcomes: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()

    def covers(self, moment: float) -> bool:
        return (self.since is None or moment >= self.since) and (self.until is None or moment <= self.until)

    def why_outside(self, first: float, last: float) -> str | None:
        """Return a message if a log that runs from `first` to `last` has none of the wanted time."""
        if (self.since or 0) <= last and first <= (last if self.until is None else self.until):
            return None
        return f"the log covers {rfc3339(first)} to {rfc3339(last)}, and not the time that was asked about"

    def admits(self, event: Event) -> bool:
        return (
            (not self.pids or event.actor.pid in self.pids)
            and (not self.kinds or event.kind in self.kinds)
            and (not self.outcomes or event.outcome in self.outcomes)
            and (not self.labels or not profiles_in(event.actor.label).isdisjoint(self.labels))
            and self.covers(event.time)
        )


def render_events(
    files: Sequence[LogFile], wanted: EventFilter, on_read: Callable[[int], None], *, masked: bool
) -> Generator[tuple[bytes, list[Gap]], None, None]:
    """Yield the logs batch by batch: the wanted events as JSON, and the gaps in the wanted time."""
    wants_all = wanted == type(wanted)()

    def render(batch: list[RawEvent]) -> tuple[bytes, list[Gap], list[float]]:
        lines, gaps, times = [], [], []
        for item in decode_batch(batch):
            if isinstance(item, Gap):
                if item.time is None or wanted.covers(item.time):
                    gaps.append(item)
                continue
            times.append(item.time)
            if wants_all or wanted.admits(item):
                lines.append(f"{{{event_members(item, masked=masked)}}}\n")
        return "".join(lines).encode(), gaps, _ends(times)

    ends: list[float] = []
    with closing(map_in_order(render, read_batches(files, on_read))) as batches:
        for text, gaps, times in batches:
            ends = _ends(ends + times)
            yield text, gaps
    if ends and (message := wanted.why_outside(*ends)):
        yield b"", [Gap("coverage", message)]


def _ends(times: list[float]) -> list[float]:
    return [min(times), max(times)] if times else []
