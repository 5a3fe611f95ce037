"""Gathers the records of each event, however they were interleaved.

An event closes when enough others have arrived after it. Its timestamp cannot be used for that: a slow call
is stamped at entry and logged at exit.
"""

import re
from collections.abc import Iterator

from fencekernel.model.errors import InputError
from fencekernel.model.gap import Gap
from fencekernel.telemetry.audit.files import Block
from fencekernel.telemetry.audit.log_formats import STAMP, disarm_socket_names, rewrite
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
    return [run for run in _FOREIGN_RUN.findall(b"\n".join((b"", *lines))) if run[0]]


class SerialCheckers(dict[bytes, SerialChecker]):
    """A watch on the serial numbers of each host in a log."""

    def __missing__(self, node: bytes) -> SerialChecker:
        watch = self[node] = SerialChecker(from_bytes(node[len(b"node=") : -1]) or None)
        return watch

    def observe(self, text: bytes, node: bytes, stamp: bytes) -> list[Gap]:
        watch, gaps = self[node], []
        serial = int(stamp[stamp.index(b":") + 1 :])
        if serial == watch.highest + 1:
            watch.highest, watch.stamp = serial, stamp
        # auditd numbers its own records apart, and a saved stream tells of its own losses.
        elif not text.startswith((b"type=DAEMON_", b"type=EBPF "), len(node) + 1):
            gaps.append(watch.observe(serial, stamp))
        if text.startswith(b"type=SYSTEM_BOOT ", len(node) + 1):
            gaps.append(watch.boot_record(serial, stamp))
        return [gap for gap in gaps if gap] if gaps else []

    @property
    def have_holes(self) -> bool:
        return any(watch.has_holes for watch in self.values())

    def lost(self, *, final: bool = False) -> Iterator[Gap]:
        return (gap for watch in self.values() for gap in watch.lost(final=final))


class Assembler:
    def __init__(self) -> None:
        # Two generations in order of arrival. The older closes when the newer is full.
        self._older: dict[object, RawEvent] = {}
        self._newer: dict[object, RawEvent] = {}
        self._newer_bytes = 0
        self._late_runs: dict[object, dict[bytes, None]] = {}
        self._watches = SerialCheckers()
        self.runs = 0
        self.refusal: InputError | None = None

    def feed(self, block: Block) -> list[RawEvent]:
        """Take in a block, and return the events that it closes."""
        block = block._replace(data=disarm_socket_names(block.data))
        if b"\r" in block.data:
            block = block._replace(data=block.data.replace(b"\r\n", b"\n").removesuffix(b"\r"))
        runs = RUN.findall(block.data) if block.data.startswith((b"\ntype=", b"\nnode=")) else None
        if runs is None or (b"", b"", b"") in runs:
            rewritten = rewrite(block)
            self.refusal = self.refusal or rewritten.refusal
            for gap in rewritten.gaps:
                self.add_gap(gap)
            runs = runs_in(rewritten.lines)
        self._gather(runs)
        self.runs += len(runs)
        self._newer_bytes += len(block.data)
        if len(self._newer) >= WINDOW_EVENTS or self._newer_bytes >= WINDOW_BYTES:
            return self.age()
        return []

    def add_gap(self, gap: Gap) -> None:
        self._newer[object()] = gap

    def age(self) -> list[RawEvent]:
        """Close the older generation."""
        closed, self._older, self._newer, self._newer_bytes = self._older, self._newer, {}, 0
        for key in self._late_runs.keys() & closed.keys():
            first, late = closed[key], self._late_runs.pop(key)
            assert isinstance(first, bytes)
            # A record can arrive twice, as when syslog and auditd both kept it.
            closed[key] = b"\n".join(dict.fromkeys(b"".join((first, *late)).split(b"\n")))
        return [*closed.values(), *self._watches.lost()]

    def flush(self) -> list[RawEvent]:
        """Close everything. What is fed next need not follow on."""
        closed = self.age() + self.age()
        closed += self._watches.lost(final=True)
        self._watches.clear()
        return closed

    def _gather(self, runs: list[tuple[bytes, bytes, bytes]]) -> None:
        newer, older, watches = self._newer, self._older, self._watches
        for text, node, stamp in runs:
            key = node + stamp
            if key in newer or key in older:
                self._late_runs.setdefault(key, {})[text] = None
                continue
            for gap in watches.observe(text, node, stamp):
                self.add_gap(gap)
            newer[key] = text
