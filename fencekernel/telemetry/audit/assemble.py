"""Gathers the records of each event, however they were interleaved.

An event closes when enough others have arrived after it. Its timestamp cannot be used for that: a slow call
is stamped at entry and logged at exit.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fencekernel.model.errors import InputError
from fencekernel.model.gap import Gap
from fencekernel.telemetry.audit.files import Block
from fencekernel.telemetry.audit.line_breaks import STAMP, flatten_socket_names, split_joined
from fencekernel.telemetry.audit.log_formats import rewrite
from fencekernel.telemetry.audit.serials import SerialChecker
from fencekernel.text.display import from_bytes

WINDOW_EVENTS = 1024
# Above the largest argument list that Linux accepts, written in hex.
WINDOW_BYTES = 16 << 20

_TYPE = rb"type=(?:[A-Z_][A-Z_0-9]{1,39}|UNKNOWN\[(?!13(?:3[67])|150)\d{1,5}\]) msg=audit\("
# A run of lines with one id, or else the start of a line in some other form.
RUN = re.compile(rb"(\n((?:node=.{1,255}? )?)%s(%s)\):.*(?:\n\2%s\3\):.*)*)|\n" % (_TYPE, STAMP, _TYPE))
_FOREIGN_RUN = re.compile(RUN.pattern.replace(_TYPE, rb"type=[^ \n]{1,40} msg=audit\("))

# The text of one event, or a gap at its place among the events.
RawEvent = bytes | Gap


def runs_in(lines: list[bytes]) -> list[tuple[bytes, bytes, bytes]]:
    """Return the text, node and stamp of each run of rewritten lines."""
    return [run for run in _FOREIGN_RUN.findall(split_joined(b"\n".join((b"", *lines)))) if run[0]]


class SerialCheckers(dict[bytes, SerialChecker]):
    """A `SerialChecker` for each host in a log."""

    def __missing__(self, node: bytes) -> SerialChecker:
        checker = self[node] = SerialChecker(from_bytes(node[len(b"node=") : -1]) or None)
        return checker

    def observe(self, text: bytes, node: bytes, stamp: bytes, now: float = 0.0) -> list[Gap]:
        checker, gaps = self[node], []
        serial = int(stamp.partition(b":")[2])
        if serial == checker.highest + 1:
            checker.highest, checker.stamp = serial, stamp
        # auditd numbers its own records separately, and a saved stream reports its own losses.
        elif not text.startswith((b"type=DAEMON_", b"type=EBPF "), len(node) + 1):
            gaps.append(checker.observe(serial, stamp, now))
        if text.startswith(b"type=SYSTEM_BOOT ", len(node) + 1):
            gaps.append(checker.boot_record(serial, stamp))
        return [gap for gap in gaps if gap] if gaps else []

    def lost(self, *, final: bool = False) -> Iterator[Gap]:
        return (gap for checker in self.values() for gap in checker.lost(final=final))

    def overdue(self, before: float) -> list[Gap]:
        return [gap for checker in self.values() for gap in checker.overdue(before)]


class ParsedBlock(NamedTuple):
    """A block's runs of records, as `runs_in` gives them, and what was wrong with its other lines."""

    runs: list[tuple[bytes, bytes, bytes]]
    size: int
    gaps: Sequence[Gap] = ()
    format_error: InputError | None = None


def parse_block(block: Block) -> ParsedBlock:
    block = block._replace(data=split_joined(flatten_socket_names(block.data)))
    if b"\r" in block.data:
        block = block._replace(data=block.data.replace(b"\r\n", b"\n").removesuffix(b"\r"))
    runs = RUN.findall(block.data) if block.data.startswith((b"\ntype=", b"\nnode=")) else None
    if runs is not None and (b"", b"", b"") not in runs:
        return ParsedBlock(runs, len(block.data))
    rewritten = rewrite(block)
    return ParsedBlock(runs_in(rewritten.lines), len(block.data), rewritten.gaps, rewritten.format_error)


class Assembler:
    """Groups the records of a finished log into events, within a window of bounded size."""

    def __init__(self) -> None:
        # Two generations in order of arrival. The older closes when the newer is full.
        self._older: dict[object, RawEvent] = {}
        self._newer: dict[object, RawEvent] = {}
        self._newer_bytes = 0
        self._late_runs: dict[object, dict[bytes, None]] = {}
        self._serials = SerialCheckers()
        self.runs = 0
        self.format_error: InputError | None = None

    def feed(self, block: Block) -> list[RawEvent]:
        """Add a block, and return the events that it closes."""
        return self.feed_parsed(parse_block(block))

    def feed_parsed(self, block: ParsedBlock) -> list[RawEvent]:
        self.format_error = self.format_error or block.format_error
        for gap in block.gaps:
            self.add_gap(gap)
        self._gather(block.runs)
        self.runs += len(block.runs)
        self._newer_bytes += block.size
        if len(self._newer) >= WINDOW_EVENTS or self._newer_bytes >= WINDOW_BYTES:
            return self._close_older()
        return []

    def add_gap(self, gap: Gap) -> None:
        self._newer[object()] = gap

    def _close_older(self) -> list[RawEvent]:
        """Return the older generation's events, and start a new generation."""
        closed, self._older, self._newer, self._newer_bytes = self._older, self._newer, {}, 0
        for key in self._late_runs.keys() & closed.keys():
            first, late = closed[key], self._late_runs.pop(key)
            assert isinstance(first, bytes)
            # A record can arrive twice, as when syslog and auditd both kept it.
            closed[key] = b"\n".join(dict.fromkeys(b"".join((first, *late)).split(b"\n")))
        return [*closed.values(), *self._serials.lost()]

    def flush(self) -> list[RawEvent]:
        """Close and return every event. The next block may come from anywhere in the log."""
        closed = self._close_older() + self._close_older()
        closed += self._serials.lost(final=True)
        self._serials.clear()
        return closed

    def _gather(self, runs: list[tuple[bytes, bytes, bytes]]) -> None:
        newer, older, serials = self._newer, self._older, self._serials
        for text, node, stamp in runs:
            key = node + stamp
            if key in newer or key in older:
                self._late_runs.setdefault(key, {})[text] = None
                continue
            for gap in serials.observe(text, node, stamp):
                self.add_gap(gap)
            newer[key] = text
