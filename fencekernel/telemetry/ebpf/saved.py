"""Reads back events that fencekernel wrote as JSON: a saved eBPF stream, or a recorded session's."""

import errno
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from fencekernel.model.clock import parse_time
from fencekernel.model.errors import InputError
from fencekernel.model.event import Access, Actor, AppArmorRecord, Event, EventKind, Outcome
from fencekernel.model.gap import Gap

STREAM_VERSION = 1
STREAM_HEADER = {"type": "ebpf-stream", "schema": STREAM_VERSION}
# Within a run, a saved event is dressed as an audit record, so that one index serves both kinds of log.
RECORD_START = b"\ntype=EBPF msg=audit("
_STREAM_START = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{ ?"(?:id": ?"bpf:|type": ?"ebpf-stream")')
_ID = re.compile(r"(?:bpf:|net:)?(\d{1,12}\.\d{1,9}:\d{1,10})")
_ERRORS = {name: number for number, name in errno.errorcode.items()}
_CHOICES = {
    "kind": get_args(EventKind),
    "outcome": (None, *get_args(Outcome)),
    "access": (None, *get_args(Access)),
}


def typed(members: dict[str, Any], key: str, kind: type, default: Any = None) -> Any:
    """Return a member of a JSON object. One of another type is a ValueError."""
    value = members.get(key)
    if value is None:
        return default
    items = value if isinstance(value, list) else ()
    if type(value) is not kind or not all(type(each) in (str, dict) for each in items):
        raise ValueError(key)
    return value


def strings(members: dict[str, Any], key: str) -> list[str]:
    return [str(each) for each in typed(members, key, list, [])]


def objects(members: dict[str, Any], key: str) -> list[dict[str, Any]]:
    return [each for each in typed(members, key, list, []) if isinstance(each, dict)]


def event_from_json(members: dict[str, Any]) -> Event:
    def text(key: str) -> Any:
        return typed(members, key, str)

    def number(key: str) -> Any:
        return typed(members, key, int)

    time = parse_time(members.get("time"))
    if (
        time is None
        or not _ID.fullmatch(text("id") or "")
        or any(members.get(key) not in each for key, each in _CHOICES.items())
    ):
        raise ValueError("event")
    if not re.fullmatch(r"\w*", text("syscall") or "", re.ASCII):
        raise ValueError("syscall")
    actor = Actor(*map(number, ("pid", "ppid", "uid", "ses")), *map(text, ("exe", "comm", "label", "user")))
    verdicts = (
        AppArmorRecord(*(typed(each, key, str) for key in AppArmorRecord._fields))
        for each in objects(members, "apparmor")
    )
    return Event(
        text("id"),
        time,
        members["kind"],
        actor,
        node=text("node"),
        syscall=text("syscall")
        or (None if number("syscall_number") is None else str(number("syscall_number"))),
        record=text("record"),
        outcome=members.get("outcome"),
        result=number("child") or -_ERRORS.get(text("error"), 0) or None,
        cwd=text("cwd"),
        argv=strings(members, "argv") if "argv" in members else None,
        argv_complete=members.get("argv_complete") is not False,
        path=text("path"),
        path_resolved=members.get("path_resolved") is not False,
        path_inferred=members.get("path_inferred") is True,
        target=text("target"),
        target_resolved=members.get("target_resolved") is not False,
        access=members.get("access"),
        created=members.get("created") is True,
        directory=members.get("directory") is True,
        address=text("address"),
        host=text("host"),
        port=number("port"),
        refusal=text("refusal"),
        peer_pid=number("peer_pid"),
        apparmor=tuple(verdicts),
    )


def gap_from_json(members: dict[str, Any]) -> Gap:
    return Gap(
        typed(members, "kind", str, "lost"),
        typed(members, "message", str, ""),
        typed(members, "count", int, 1),
        parse_time(members.get("time")),
        typed(members, "source", str),
        typed(members, "line", int),
        typed(members, "node", str),
        typed(members, "session", str),
    )


def is_stream(head: bytes) -> bool:
    return _STREAM_START.match(head) is not None


def as_records(lines: Iterable[tuple[int, bytes]], source: str) -> Iterator[bytes | Gap]:
    """Yield each saved event as a record, led by a newline."""
    for number, line in lines:
        try:
            members = json.loads(line) if line.strip() else STREAM_HEADER
            if members.get("type") == STREAM_HEADER["type"]:
                if members.get("schema") != STREAM_VERSION:
                    message = f"this fencekernel reads eBPF streams of schema {STREAM_VERSION}"
                    raise InputError(message, source=source, line=number, hint="upgrade fencekernel")
            elif members.get("type") == "gap":
                yield gap_from_json(members)
            else:
                event = event_from_json(members)
                actor, text = event.actor, json.dumps(members)
                # The words by which a search for a process passes over whole blocks.
                marks = f"ppid={actor.ppid} pid={actor.pid} ses={actor.ses} "
                yield RECORD_START + f"{event.id.removeprefix('bpf:')}): {marks}{text}".encode()
        except (ValueError, AttributeError, RecursionError):
            yield Gap(
                "unreadable", "lines that are not saved events were skipped", source=source, line=number
            )


def decode_record(text: bytes) -> Event | None:
    try:
        return event_from_json(json.loads(text[text.index(b"{") :].partition(b"\n")[0]))
    except (ValueError, RecursionError):
        return None
