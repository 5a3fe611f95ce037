"""Assembles audit records that are still arriving into events, each as soon as it is complete.

A position counts bytes from where following first began. It is the same however the bytes were cut up, so a
reader that starts again can tell what it has already reported.
"""

import math
import re
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fencekernel.model.errors import InputError
from fencekernel.model.event import Event
from fencekernel.model.gap import Gap
from fencekernel.telemetry.audit.assemble import RUN, WINDOW_EVENTS, RawEvent, SerialCheckers, runs_in
from fencekernel.telemetry.audit.files import MAX_LINE_BYTES, Block, last_safe_cut, too_long
from fencekernel.telemetry.audit.line_breaks import flatten_socket_names, split_joined
from fencekernel.telemetry.audit.log_formats import rewrite
from fencekernel.telemetry.audit.reader import decode_batch
from fencekernel.telemetry.audit.serials import time_of
from fencekernel.telemetry.ebpf import saved

PositionedItem = tuple[int, Event | Gap]

# How long an event with no closing record, or a missing serial number, is waited for.
MAX_WAIT_SECONDS = 1.5
_QUIET_SECONDS = 0.3
_CLOSING = re.compile(rb"\n(?:node=.{1,255}? )?type=(?:PROCTITLE|EOE|(?:USER|CRED|SERVICE|DAEMON|SYSTEM)_)")
_LONE_EOE = re.compile(rb"\n(?:node=.{1,255}? )?type=EOE .*")


@dataclass(slots=True)
class _Pending:
    position: int
    arrived: float
    item: RawEvent
    is_complete: bool


class AuditStream:
    """Takes the bytes of a live audit log, and yields its events in order with their positions."""

    def __init__(self, source: str, position: int = 0, syslog_tags: frozenset[bytes] = frozenset()) -> None:
        self._source, self._syslog_tags = source, syslog_tags
        # `_rest` begins with the newline before `position`.
        self._rest, self._position, self._last_fed = b"\n", position, 0.0
        self._pending: OrderedDict[object, _Pending] = OrderedDict()
        self._closed: OrderedDict[object, None] = OrderedDict()
        self._serials = SerialCheckers()
        self._is_skipping = False
        self._last_stamp = b"0:0"
        # The error to raise if the input ends with no usable record.
        self.format_error: InputError | None = None

    @property
    def unfinished(self) -> int:
        """The position of the first input that `take` has not yet yielded."""
        return next((pending.position for pending in self._pending.values()), self._position)

    @property
    def last_time(self) -> float:
        """The time on the last record, or 0. auditd's own do not count: they skip the kernel's backlog."""
        return time_of(self._last_stamp)

    def feed(self, data: bytes, now: float) -> None:
        self._last_fed = now
        if self._is_skipping:
            skipped = data.find(b"\n") + 1 or len(data)
            self._is_skipping = data[skipped - 1 : skipped] != b"\n"
            data, self._position = data[skipped:], self._position + skipped
        self._rest += data
        self._parse_up_to(last_safe_cut(self._rest), now)
        if len(self._rest) > MAX_LINE_BYTES:
            self._add(self._position, too_long(self._source, None), now)
            self._rest, self._position, self._is_skipping = b"\n", self._position + len(self._rest) - 1, True

    def end_line(self, now: float) -> None:
        """Treat the buffered partial line as complete."""
        self._parse_up_to(len(self._rest), now)
        # The newline that now leads `_rest` is not one of the log's.
        self._rest, self._position, self._is_skipping = b"\n", self._position - 1, False

    def _parse_up_to(self, end: int, now: float) -> None:
        if end <= 0:
            return
        data, self._rest = flatten_socket_names(self._rest[:end]), self._rest[end:]
        start, self._position = self._position, self._position + end
        for match in RUN.finditer(data):
            position = start + match.start()
            if match[1]:
                self._gather(split_joined(match[1].replace(b"\r", b"")), match[2], match[3], position, now)
                continue
            line_end = data.find(b"\n", match.end())
            line = data[match.start() : line_end if line_end >= 0 else None].removesuffix(b"\r")
            if saved.is_stream(line) or line.startswith(b'\n{"type": "gap"'):
                for item in saved.as_records([(0, line)], self._source):
                    self._add(position, item, now)
                continue
            rewritten = rewrite(Block(line, self._source, 1), self._syslog_tags)
            if error := rewritten.format_error:
                self.format_error = InputError(error.message, source=self._source, hint=error.hint)
            for gap in rewritten.gaps:
                # Following may begin anywhere, so lines have no numbers.
                self._add(position, replace(gap, line=None), now)
            for run in runs_in(rewritten.lines):
                self._gather(*run, position, now)

    def _gather(self, text: bytes, node: bytes, stamp: bytes, position: int, now: float) -> None:
        key = node + stamp
        if not text.startswith(b"type=DAEMON_", len(node) + 1):
            self._last_stamp = stamp
        # Most events arrive whole, so the last line is looked at first.
        is_complete = bool(_CLOSING.match(text, text.rfind(b"\n")) or _CLOSING.search(text))
        if known := self._pending.get(key):
            assert isinstance(known.item, bytes)
            # The kernel can multicast a record twice.
            known.item = b"\n".join(dict.fromkeys((known.item + text).split(b"\n")))
            known.is_complete |= is_complete
        elif key not in self._closed and not _LONE_EOE.fullmatch(text):
            for gap in self._serials.observe(text, node, stamp, now):
                self._add(position, gap, now)
            self._pending[key] = _Pending(position, now, text, is_complete)

    def _add(self, position: int, item: RawEvent, now: float) -> None:
        self._pending[object()] = _Pending(position, now, item, True)

    def take_after_stop(self, now: float) -> Iterator[PositionedItem]:
        """Yield all that is left. Reading may have stopped inside an event, which is no fault of the log."""
        last = next(reversed(self._pending.values()), None)
        cut_at = last.position if last and not last.is_complete else self._position
        for position, item in self.take(now, final=True):
            if position < cut_at or not (isinstance(item, Gap) and item.kind in ("unreadable", "incomplete")):
                yield position, item

    def take(self, now: float, *, final: bool = False) -> Iterator[PositionedItem]:
        """Yield the complete and the overdue events, in the order in which they began to arrive."""
        if final:
            self.end_line(now)
        elif now - self._last_fed > _QUIET_SECONDS:
            self._parse_up_to(self._rest.rfind(b"\n"), now)
        waiting = self._pending
        while waiting:
            first = next(iter(waiting.values()))
            # A pipe's writer can hold back the rest of a line until its buffer is full.
            is_being_written = len(waiting) == 1 and not self._rest.endswith(b"\n")
            is_late = now - first.arrived > MAX_WAIT_SECONDS and not is_being_written
            is_overdue = is_late or len(waiting) > WINDOW_EVENTS
            if not (first.is_complete or final or is_overdue):
                break
            self._closed[waiting.popitem(last=False)[0]] = None
            if len(self._closed) > WINDOW_EVENTS:
                self._closed.popitem(last=False)
            for item in decode_batch((first.item,)):
                yield first.position, item
        for gap in self._serials.overdue(math.inf if final else now - MAX_WAIT_SECONDS):
            yield self.unfinished - 1, gap
