"""Audit logs as numbered blocks that can be read in any order, for going straight to one session."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import IO, NamedTuple

from fencekernel.compression import chunks, is_plain
from fencekernel.model.errors import InputError
from fencekernel.model.event import Event
from fencekernel.model.gap import Gap
from fencekernel.telemetry.assemble import Assembler
from fencekernel.telemetry.auditlog import decode_batch, no_records
from fencekernel.telemetry.decode import OpenFilter
from fencekernel.telemetry.files import Block, LogFile, cut_into_blocks

BlockFilter = Callable[[int, bytes], bool]
_MOST_PREFIXES = 64
_STAMP = re.compile(rb'audit\((\d{1,12}\.\d{1,9}):|REALTIME_TIMESTAMP" ?: ?"(\d{1,12})\d{6}"')


class _Extent(NamedTuple):
    descriptor: int
    # -1 where the block's leading newline is not in the file.
    position: int
    length: int
    source: str
    line: int


class BlockStore:
    """A plain file is read in place. Anything else is unpacked once, into a temporary file with no name."""

    def __init__(self, logs: Sequence[LogFile], on_read: Callable[[int], None] = lambda _: None) -> None:
        self._files = ExitStack()
        self._extents: list[_Extent] = []
        self._spool: IO[bytes] | None = None
        self._on_read = on_read
        self.gaps: list[Gap] = []
        problem = None
        for log in logs:
            problem = self._index(log) or problem
        if problem and not self._extents:
            raise problem

    def close(self) -> None:
        self._files.close()

    def __len__(self) -> int:
        return len(self._extents)

    def __getitem__(self, index: int) -> Block:
        descriptor, position, length, source, line = self._extents[index]
        data = (
            os.pread(descriptor, length, position)
            if position >= 0
            else b"\n" + os.pread(descriptor, length - 1, 0)
        )
        return Block(data, source, line)

    def _index(self, log: LogFile) -> InputError | None:
        stream = self._files.enter_context(log.open())
        head = os.pread(stream.fileno(), 6, 0) if log.size is not None else None
        in_place = head is not None and is_plain(head) and not head.startswith(b"\xef\xbb\xbf")
        probe, extents, gaps = Assembler(), [], []
        for block in cut_into_blocks(chunks(stream, log.source, self._on_read), log.source):
            if isinstance(block, Gap):
                gaps.append(block)
                continue
            if not probe.runs:
                probe.feed(block)
            place = (stream.fileno(), block.offset - 1) if in_place else self._keep(block.data)
            extents.append(_Extent(*place, len(block.data), block.source, block.line))
        if probe.runs:
            self._extents += extents
            self.gaps += gaps
            return None
        problem = probe.refusal or no_records(log.source, empty=not (extents or gaps))
        if log.named and (extents or gaps):
            raise problem
        return problem

    def _keep(self, data: bytes) -> tuple[int, int]:
        import tempfile

        try:
            self._spool = self._spool or self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            position = self._spool.tell()
            self._spool.write(data)
            self._spool.flush()
        except OSError as error:
            with suppress(OSError):
                self.close()
            message = f"cannot unpack the log: {(error.strerror or '').lower()}"
            raise InputError(message, hint="set TMPDIR to a folder with more room") from None
        return self._spool.fileno(), position

    def time_range(self) -> tuple[float, float]:
        """Return the times at which the log begins and ends."""

        def times(indices: Iterable[int]) -> list[float]:
            stamps = next(filter(None, (_STAMP.findall(self[index].data) for index in indices)), [])
            return [float(raw or journal) for raw, journal in stamps] or [0.0]

        ends = times(range(len(self))) + times(reversed(range(len(self))))
        return min(ends), max(ends)

    def read(
        self, start: int, wanted: BlockFilter, wants_open: OpenFilter | None = None
    ) -> Iterator[tuple[int, Iterable[Event | Gap] | None]]:
        """Yield the events of the wanted blocks and their neighbours, with the number of the block in hand.

        Before a stretch is skipped, it yields None and then asks again, since what the reader was still
        holding may change what it wants.
        """
        assembler, fed, was_wanted = Assembler(), None, False
        for index in range(start, len(self)):
            block = self[index]
            is_wanted = wanted(index, block.data)
            if not is_wanted and not was_wanted:
                if fed != index - 1:
                    continue
                yield index, decode_batch(assembler.flush(), wants_open)
                yield index, None
                if not (is_wanted := wanted(index, block.data)):
                    continue
            # An event's records can lie on both sides of a block's edge.
            blocks = [block] if fed == index - 1 or index == start else [self[index - 1], block]
            for each in blocks:
                yield index, decode_batch(assembler.feed(each), wants_open)
            fed, was_wanted = index, is_wanted
        yield len(self) - 1, decode_batch(assembler.flush(), wants_open)


def time_filter(windows: Sequence[tuple[float, float]]) -> Callable[[bytes], bool]:
    """Return a test for blocks with a record in one of `windows`, or near one. The log's order does not matter."""
    digits_dropped = 1
    while True:
        unit = 10**digits_dropped
        spans = [range(int(max(first, 0)) // unit, int(last) // unit + 1) for first, last in windows]
        if (
            sum(map(len, spans)) <= _MOST_PREFIXES * 8
            and len(prefixes := {p for span in spans for p in span}) <= _MOST_PREFIXES
        ):
            break
        digits_dropped += 1
        windows = windows if digits_dropped < 6 else [(min(windows)[0], max(last for _, last in windows))]
    seconds = b"(?:%s)" % b"|".join(b"%d" % prefix if prefix else b"" for prefix in sorted(prefixes))
    raw, journal = re.compile(rb"\(" + seconds), re.compile(rb'TIMESTAMP" ?: ?"' + seconds)
    return lambda data: bool(raw.search(data) or (data.startswith(b"\n{") and journal.search(data)))
