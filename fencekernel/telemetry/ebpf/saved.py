"""Reads back events that fencekernel wrote as JSON: a saved eBPF stream, or a recorded session's."""

import json
import re
from collections.abc import Iterable, Iterator

from fencekernel.model.codec import event_from_json, gap_from_json
from fencekernel.model.errors import check_schema
from fencekernel.model.event import Event
from fencekernel.model.gap import Gap

STREAM_VERSION = 1
STREAM_HEADER = {"type": "ebpf-stream", "schema": STREAM_VERSION}
# A saved event is wrapped in an audit record's header as it is read, so one index serves both kinds of log.
RECORD_START = b"\ntype=EBPF msg=audit("
_STREAM_START = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{ ?"(?:id": ?"bpf:|type": ?"ebpf-stream")')


def is_stream(head: bytes) -> bool:
    return _STREAM_START.match(head) is not None


def as_records(lines: Iterable[tuple[int, bytes]], source: str) -> Iterator[bytes | Gap]:
    """Yield each saved event as an audit record that starts with a newline."""
    for number, line in lines:
        try:
            members = json.loads(line) if line.strip() else STREAM_HEADER
            if members.get("type") == STREAM_HEADER["type"]:
                check_schema(members.get("schema"), STREAM_VERSION, "eBPF streams", source, number)
            elif members.get("type") == "gap":
                yield gap_from_json(members)
            else:
                event = event_from_json(members)
                actor, text = event.actor, json.dumps(members)
                # A search for a process looks for these fields, and skips the blocks that lack them.
                ids = f"ppid={actor.ppid} pid={actor.pid} ses={actor.ses} "
                yield RECORD_START + f"{event.id.removeprefix('bpf:')}): {ids}{text}".encode()
        except (ValueError, AttributeError, RecursionError):
            message = "lines that are not saved events were skipped"
            yield Gap("unreadable", message, source=source, line=number)


def decode_record(text: bytes) -> Event | None:
    try:
        return event_from_json(json.loads(text[text.index(b"{") :].partition(b"\n")[0]))
    except (ValueError, RecursionError):
        return None
