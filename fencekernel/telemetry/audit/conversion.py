"""Converts the logs that cannot be searched as they are into blocks of raw records, oldest first.

These are saved eBPF streams, laurel's JSON, the exports of shippers and SIEMs, and syslog under a site's tag.
"""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice, pairwise

from fencekernel.model.errors import InputError
from fencekernel.model.gap import Gap
from fencekernel.system.compression import CHUNK, chunks
from fencekernel.telemetry.audit import shippers
from fencekernel.telemetry.audit.files import MAX_LINE_BYTES, Block, LogFile, cut_into_blocks, times_in
from fencekernel.telemetry.audit.line_breaks import flatten_socket_names
from fencekernel.telemetry.audit.log_formats import LAUREL_ID, Rewriter, rewrite, sole_tag
from fencekernel.telemetry.ebpf import saved
from fencekernel.text.display import from_bytes

# An export that is out of order is sorted in memory.
MAX_SORTED_BYTES = 1 << 30
_STAMP = re.compile(rb"audit\((\d+\.\d+):(\d+)\)")
_SEPARATORS = ",;\t"
_MAX_TITLE_ROWS = 16
_FIELD_NAMES = {name.lower(): name for name in shippers.FIELDS}

Blocks = Iterator[Block | Gap]
Converter = Callable[[Blocks], Blocks]


def read_blocks(log: LogFile, on_read: Callable[[int], None] = lambda _: None) -> Blocks:
    with log.open() as stream:
        yield from converted(cut_into_blocks(chunks(stream, log.source, on_read), log.source), log)


def converted(blocks: Blocks, log: LogFile) -> Blocks:
    """Yield `blocks`, converted if the first shows that they need it."""
    for first in blocks:
        if isinstance(first, Gap):
            yield first
            continue
        converter, rest = converter_for(first.data, log), chain([first], blocks)
        yield from converter(rest) if converter else rest


def converter_for(head: bytes, log: LogFile) -> Converter | None:
    """Return the converter for a log that begins with `head`, or None if it can be read as it is."""
    head, tags = head.lstrip(), log.syslog_tags
    if saved.is_stream(head):
        return _from_saved_stream
    if head.startswith((b"type=", b"node=")) and not tags:
        return None
    if separator := _csv_separator(head):
        return lambda blocks: _in_order(_from_csv(blocks, separator, log), log.source)
    if head.startswith(b"{") and b'"_TRANSPORT"' not in head and not LAUREL_ID.match(head, 1):
        return lambda blocks: _in_order(_rewritten(blocks, tags), log.source)
    if not tags and (tag := sole_tag(head)):
        message = (
            f"every line has the syslog tag {from_bytes(tag)}, so they were read as audit records. Any "
            f"program can log under that tag; if it is your site's, pass --syslog-tag {from_bytes(tag)}"
        )
        warning = Gap("unverified", message, source=log.source)
        return lambda blocks: chain([warning], _rewritten(blocks, frozenset([tag])))
    return partial(_rewritten, tags=tags) if tags or LAUREL_ID.search(head) else None


def _block_of(lines: Iterable[bytes], source: str) -> Block:
    return Block(b"\n".join((b"", *lines)), source, 1)


def _from_saved_stream(blocks: Blocks) -> Blocks:
    for block in blocks:
        if isinstance(block, Gap):
            yield block
            continue
        items = list(saved.as_records(enumerate(block.data.split(b"\n")[1:], block.line), block.source))
        yield from (item for item in items if isinstance(item, Gap))
        if data := b"".join(item for item in items if isinstance(item, bytes)):
            yield block._replace(data=data)


def _rewritten(blocks: Blocks, tags: frozenset[bytes]) -> Blocks:
    has_records, unusable = False, None
    for block in blocks:
        if isinstance(block, Gap):
            yield block
            continue
        result = rewrite(block._replace(data=flatten_socket_names(block.data)), tags)
        yield from result.gaps
        if result.lines:
            has_records = True
            yield _block_of(result.lines, block.source)
        elif result.format_error or unusable is None:
            unusable = block
    if unusable and not has_records:
        # Its reader then says what is wrong with it.
        yield unusable


def _column_names(cells: Iterable[str]) -> list[str] | None:
    """Return the names in a row, if it is a header with a column of log lines."""
    names = [_FIELD_NAMES.get(name.lower(), name) for name in (cell.strip(' "\r') for cell in cells)]
    return None if set(names).isdisjoint(shippers.LINE_FIELDS) else names


def _csv_separator(head: bytes) -> str | None:
    """Return the separator, if `head` has a CSV header. A spreadsheet may have a title above it."""
    for line in from_bytes(head[: 1 << 16].partition(b"audit(")[0]).split("\n")[:_MAX_TITLE_ROWS]:
        if not re.search("[:={]", line) and _column_names(re.split(f"[{_SEPARATORS}]", line)):
            return max(_SEPARATORS, key=line.count)
    return None


def _from_csv(blocks: Blocks, separator: str, log: LogFile) -> Blocks:
    gaps: list[Gap] = []
    has_records, format_error = False, None

    def lines() -> Iterator[str]:
        for block in blocks:
            if isinstance(block, Gap):
                gaps.append(block)
            else:
                yield from (f"{line}\n" for line in from_bytes(block.data).split("\n")[1:])

    csv.field_size_limit(MAX_LINE_BYTES)
    rows = csv.reader(lines(), delimiter=separator, strict=True)
    try:
        header = next(filter(None, map(_column_names, rows)), [])
        while batch := [(rows.line_num, row) for row in islice(rows, 1000)]:
            result = Rewriter(log.source, log.syslog_tags)
            for result.line_number, row in batch:
                if any(row) and (
                    any(row[len(header) :]) or not result.add_entry(dict(zip(header, row, strict=False)))
                ):
                    gaps.append(result.gap("unreadable", "rows that are not audit records were skipped"))
            yield from chain(gaps, result.gaps, [_block_of(result.lines, log.source)] if result.lines else ())
            gaps.clear()
            has_records, format_error = has_records or bool(result.lines), format_error or result.format_error
    except csv.Error as error:
        hint = "export it again, or close the quotes of this row"
        raise InputError(
            f"is not valid CSV: {error}", source=log.source, line=rows.line_num, hint=hint
        ) from None
    if format_error and log.named and not has_records:
        raise format_error


def _in_order(blocks: Blocks, source: str) -> Blocks:
    """Sort an export by time if its start is out of order. A search gives its newest result first."""
    lines: list[bytes] = []
    size = 0
    for block in blocks:
        if isinstance(block, Gap):
            yield block
        elif not lines and not _is_out_of_order(block):
            yield from chain([block], blocks)
        elif (size := size + len(block.data)) > MAX_SORTED_BYTES:
            message = f"is out of order, and has over {MAX_SORTED_BYTES >> 30} GB of records to sort"
            raise InputError(message, source=source, hint="export it with the oldest first, or in parts")
        else:
            lines += block.data.split(b"\n")[1:]
    lines.sort(key=_stamp_of)
    start = size = 0
    for end, line in enumerate(lines, 1):
        if (size := size + len(line)) >= CHUNK or end == len(lines):
            yield _block_of(lines[start:end], source)
            start, size = end, 0


def _is_out_of_order(block: Block) -> bool:
    # A slow call is stamped before it is logged, so a log in order has a few steps back too.
    steps = [later < earlier for earlier, later in pairwise(times_in(block.data)) if later != earlier]
    return not steps or sum(steps) * 4 > len(steps)


def _stamp_of(line: bytes) -> tuple[float, int]:
    stamp = _STAMP.search(line)
    return (float(stamp[1]), int(stamp[2])) if stamp else (0, 0)
