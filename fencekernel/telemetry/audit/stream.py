"""Makes events of audit records that are still arriving, each as soon as it is whole.

A position counts bytes from where following first began. It is the same however the bytes were cut up, so a
reader that starts again can tell what it has already reported.
"""

import re
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fencekernel.model.event import Event
from fencekernel.model.gap import Gap
from fencekernel.telemetry.audit.assemble import RUN, WINDOW_EVENTS, RawEvent, SerialCheckers, runs_in
from fencekernel.telemetry.audit.files import MAX_LINE_BYTES, Block, last_safe_cut, too_long
from fencekernel.telemetry.audit.log_formats import disarm_socket_names, rewrite
from fencekernel.telemetry.audit.reader import decode_batch
from fencekernel.telemetry.ebpf import saved

PositionedItem = tuple[int, Event | Gap]

# How long an event with no closing record, or a missing serial number, is waited for.
MAX_WAIT_SECONDS = 1.5
_QUIET = 0.3
_CLOSING = re.compile(rb"\n(?:node=.{1,255}? )?type=(?:PROCTITLE|EOE|(?:USER|CRED|SERVICE|DAEMON|SYSTEM)_)")
_ONLY_AN_END = re.compile(rb"\n(?:node=.{1,255}? )?type=EOE .*")


@dataclass(slots=True)
class _Open:
    position: int
    arrived: float
    item: RawEvent
    is_whole: bool


class AuditStream:
    def __init__(self, source: str, position: int = 0) -> None:
        self._source = source
        # `_rest` begins with the newline before `position`.
        self._rest, self._position, self._last_fed = b"\n", position, 0.0
        self._open: OrderedDict[object, _Open] = OrderedDict()
        self._closed: OrderedDict[object, None] = OrderedDict()
        self._watches = SerialCheckers()
        self._holes_since: float | None = None
        self._is_skipping = False

    @property
    def unfinished(self) -> int:
        """The position from which nothing has been handed on."""
        return next((each.position for each in self._open.values()), self._position)

    def feed(self, data: bytes, now: float) -> None:
        self._last_fed = now
        if self._is_skipping:
            skipped = data.find(b"\n") + 1 or len(data)
            self._is_skipping = data[skipped - 1 : skipped] != b"\n"
            data, self._position = data[skipped:], self._position + skipped
        self._rest += data
        self._cut(last_safe_cut(self._rest), now)
        if len(self._rest) > MAX_LINE_BYTES:
            self._add(self._position, too_long(self._source, None), now)
            self._rest, self._position, self._is_skipping = b"\n", self._position + len(self._rest) - 1, True

    def end_line(self, now: float) -> None:
        """No more of the line in hand will come."""
        self._cut(len(self._rest), now)
        # The newline that now leads `_rest` is not one of the log's.
        self._rest, self._position, self._is_skipping = b"\n", self._position - 1, False

    def _cut(self, end: int, now: float) -> None:
        if end <= 0:
            return
        data, self._rest = disarm_socket_names(self._rest[:end]), self._rest[end:]
        start, self._position = self._position, self._position + end
        for match in RUN.finditer(data):
            position = start + match.start()
            if match[1]:
                self._gather(match[1].replace(b"\r", b""), match[2], match[3], position, now)
                continue
            line_end = data.find(b"\n", match.end())
            line = data[match.start() : line_end if line_end >= 0 else None].removesuffix(b"\r")
            if saved.is_stream(line) or line.startswith(b'\n{"type": "gap"'):
                for item in saved.as_records([(0, line)], self._source):
                    self._add(position, item, now)
                continue
            rewritten = rewrite(Block(line, self._source, 1))
            for gap in rewritten.gaps:
                # Following may begin anywhere, so lines have no numbers.
                self._add(position, replace(gap, line=None), now)
            for run in runs_in(rewritten.lines):
                self._gather(*run, position, now)

    def _gather(self, text: bytes, node: bytes, stamp: bytes, position: int, now: float) -> None:
        key = node + stamp
        is_whole = _CLOSING.search(text) is not None
        if known := self._open.get(key):
            assert isinstance(known.item, bytes)
            # The kernel can multicast a record twice.
            known.item = b"\n".join(dict.fromkeys((known.item + text).split(b"\n")))
            known.is_whole |= is_whole
        elif key not in self._closed and not _ONLY_AN_END.fullmatch(text):
            for gap in self._watches.observe(text, node, stamp):
                self._add(position, gap, now)
            self._open[key] = _Open(position, now, text, is_whole)

    def _add(self, position: int, whole: RawEvent, now: float) -> None:
        self._open[object()] = _Open(position, now, whole, True)

    def take(self, now: float, *, final: bool = False) -> Iterator[PositionedItem]:
        """Yield what is whole, in the order in which it began to arrive."""
        if final:
            self.end_line(now)
        elif now - self._last_fed > _QUIET:
            self._cut(self._rest.rfind(b"\n"), now)
        waiting = self._open
        while waiting:
            first = next(iter(waiting.values()))
            if not (
                first.is_whole
                or final
                or now - first.arrived > MAX_WAIT_SECONDS
                or len(waiting) > WINDOW_EVENTS
            ):
                break
            self._closed[waiting.popitem(last=False)[0]] = None
            if len(self._closed) > WINDOW_EVENTS:
                self._closed.popitem(last=False)
            yield from ((first.position, item) for item in decode_batch([first.item]))
        self._holes_since = (self._holes_since or now) if self._watches.have_holes else None
        if self._holes_since and (final or now - self._holes_since > MAX_WAIT_SECONDS):
            self._holes_since = None
            yield from ((self.unfinished - 1, gap) for gap in self._watches.lost(final=True))
