"""Reads audit logs from first line to last."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from fencekernel.model.errors import InputError
from fencekernel.model.event import Event
from fencekernel.model.gap import Gap
from fencekernel.telemetry.audit.assemble import Assembler, RawEvent
from fencekernel.telemetry.audit.conversion import read_blocks
from fencekernel.telemetry.audit.decode import OpenFilter, decode
from fencekernel.telemetry.audit.files import LogFile
from fencekernel.telemetry.audit.gaps import gap_in

_MAX_RECENT_EVENTS = 8192


def no_records(source: str, *, empty: bool) -> InputError:
    hint = "pass auditd's log (/var/log/audit/audit.log), `ausearch --raw` output, or a kernel log"
    return InputError("is empty" if empty else "has no audit records", source=source, hint=hint)


def read_batches(
    logs: Sequence[LogFile], on_read: Callable[[int], None] = lambda _: None
) -> Iterator[list[RawEvent]]:
    """Yield the undecoded events of `logs`, with gaps in their places. An event may straddle two files."""
    assembler = Assembler()
    problem = None
    for log in logs:
        runs_before, empty, assembler.format_error = assembler.runs, True, None
        for block in read_blocks(log, on_read):
            empty = False
            if isinstance(block, Gap):
                assembler.add_gap(block)
            elif batch := assembler.feed(block):
                yield batch
        if assembler.runs == runs_before:
            problem = assembler.format_error or no_records(log.source, empty=empty)
            # A fresh audit.log beside its rotated files is empty for a while.
            if log.named and not empty:
                raise problem
    if not assembler.runs and problem:
        raise problem
    yield assembler.flush()


class RecentEvents:
    """Decodes as `decode` does, and remembers the latest events for readers that pass the same place."""

    def __init__(self) -> None:
        self._decode = lru_cache(maxsize=_MAX_RECENT_EVENTS)(decode)

    def __call__(self, text: bytes, wants_open: OpenFilter | None = None) -> Event | None:
        event = self._decode(text)
        if event is None:
            return None
        is_optional = event.kind == "open" and not (event.apparmor or event.audited or event.record)
        if wants_open and is_optional and not wants_open(event.node, event.actor, text):
            return None
        # Attribution completes such paths in place, so each session needs its own event.
        is_completed = event.target or not event.path_resolved or "/fd/" in (event.path or "")
        return replace(event) if is_completed else event


def decode_batch(
    batch: Iterable[RawEvent],
    wants_open: OpenFilter | None = None,
    decode: Callable[[bytes, OpenFilter | None], Event | None] = decode,
) -> Iterator[Event | Gap]:
    for item in batch:
        if isinstance(item, Gap):
            yield item
        elif event := decode(item, wants_open):
            is_whole_open = event.kind == "open" and event.path and event.path_resolved and not event.record
            if not is_whole_open and (gap := gap_in(event)):
                yield gap
            yield event
