"""Decodes the records that program.c and hooks.c send into events."""

import errno
import socket
import struct
import sys
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import NamedTuple

from fencekernel.model.event import Actor, AppArmorRecord, Event, EventKind
from fencekernel.model.paths import normalise
from fencekernel.telemetry.audit import operands
from fencekernel.telemetry.audit.sockaddr import format_address
from fencekernel.telemetry.audit.syscalls import ARCHITECTURES
from fencekernel.text.display import from_bytes


class RingRecord(IntEnum):
    """The kind of a record in the ring buffer."""

    OPEN, TRUNCATE, EXEC, ARGUMENTS, FAILED_EXEC, CONNECT, SOCKETCALL, SOCKET, RENAME, LINK = range(1, 11)
    SYMLINK, DELETE, MKDIR, CHDIR, FORK, EXIT, WRITE, OTHER, RESULT = range(11, 20)


class Counter(IntEnum):
    """What the program counts, and does not send."""

    LOST, ROUTINE, REPEATED = range(3)


# The flags in a record's `marks`. The first two are shifted by the number of the part that they describe.
WALKED, CUT, FROM_HOOK, UNFINISHED, CREATED = 1, 1 << 4, 1 << 8, 1 << 9, 1 << 10
COMPAT_OFFSET = 512
CONSTANTS = {
    **{kind.name: kind.value for kind in (*RingRecord, *Counter)},
    "COUNTERS": len(Counter),
    "KINDS": len(RingRecord) + 1,
    "WALKED": WALKED,
    "CUT": CUT,
    "FROM_HOOK": FROM_HOOK,
    "UNFINISHED": UNFINISHED,
    "CREATED": CREATED,
    "AWAITS_RESULT": 1 << 7,
    "COMPAT_OFFSET": COMPAT_OFFSET,
    "NAMED_EXEC": int.from_bytes(b"exec", sys.byteorder),
    "NAMED_CURRENT": int.from_bytes(b"current", sys.byteorder),
    "NAMED_HIDDEN": int.from_bytes(b"/."),
    "NAMED_KEY": int.from_bytes(b"/id_"),
}
HEAD = struct.Struct("=QqQ5I4H4HI16s")

_NATIVE, _COMPAT = ARCHITECTURES[b"c000003e"], ARCHITECTURES[b"40000003"]
SYSCALLS = {
    **{number: name for number, name in _NATIVE.syscalls.items() if number < COMPAT_OFFSET},
    **{number + COMPAT_OFFSET: name for number, name in _COMPAT.syscalls.items()},
    1: "write",
    80: "chdir",
    81: "fchdir",
    COMPAT_OFFSET + 4: "write",
    COMPAT_OFFSET + 12: "chdir",
    COMPAT_OFFSET + 133: "fchdir",
}


class Shape(NamedTuple):
    """The positions of a syscall's arguments, counted from 1. 0 means that it has no such argument."""

    kind: RingRecord
    folder: int = 0
    name: int = 0
    folder2: int = 0
    name2: int = 0
    detail: int = 0


SHAPES = {
    "open": Shape(RingRecord.OPEN, name=1, detail=2),
    "creat": Shape(RingRecord.OPEN, name=1),
    "truncate": Shape(RingRecord.TRUNCATE, name=1),
    "openat": Shape(RingRecord.OPEN, 1, 2, detail=3),
    "openat2": Shape(RingRecord.OPEN, 1, 2),
    "execve": Shape(RingRecord.FAILED_EXEC, name=1),
    "execveat": Shape(RingRecord.FAILED_EXEC, 1, 2),
    "connect": Shape(RingRecord.CONNECT),
    "socketcall": Shape(RingRecord.SOCKETCALL),
    "rename": Shape(RingRecord.RENAME, name=1, name2=2),
    "renameat": Shape(RingRecord.RENAME, 1, 2, 3, 4),
    "renameat2": Shape(RingRecord.RENAME, 1, 2, 3, 4),
    "link": Shape(RingRecord.LINK, name=1, name2=2),
    "linkat": Shape(RingRecord.LINK, 1, 2, 3, 4),
    "symlink": Shape(RingRecord.SYMLINK, name=1, name2=2),
    "symlinkat": Shape(RingRecord.SYMLINK, name=1, folder2=2, name2=3),
    "unlink": Shape(RingRecord.DELETE, name=1),
    "rmdir": Shape(RingRecord.DELETE, name=1),
    "unlinkat": Shape(RingRecord.DELETE, 1, 2),
    "chdir": Shape(RingRecord.CHDIR),
    "fchdir": Shape(RingRecord.CHDIR),
    "write": Shape(RingRecord.WRITE),
    "ptrace": Shape(RingRecord.OTHER, detail=2),
    "process_vm_readv": Shape(RingRecord.OTHER, detail=1),
    "io_uring_setup": Shape(RingRecord.OTHER),
}
# Each record's kind of event, and AppArmor's word for the operation.
_KIND_AND_OPERATION: dict[int, tuple[EventKind, str]] = {
    RingRecord.OPEN: ("open", "open"),
    RingRecord.TRUNCATE: ("open", "truncate"),
    RingRecord.EXEC: ("exec", "exec"),
    RingRecord.FAILED_EXEC: ("exec", "exec"),
    RingRecord.CONNECT: ("connect", "connect"),
    RingRecord.SOCKETCALL: ("connect", "connect"),
    RingRecord.SOCKET: ("denial", "create"),
    RingRecord.MKDIR: ("denial", "mkdir"),
    RingRecord.RENAME: ("rename", "rename"),
    RingRecord.LINK: ("link", "link"),
    RingRecord.SYMLINK: ("link", "symlink"),
    RingRecord.DELETE: ("delete", "unlink"),
    RingRecord.FORK: ("fork", ""),
    RingRecord.EXIT: ("exit", ""),
    RingRecord.OTHER: ("other", ""),
}
# The kernel's own ERESTARTSYS is among those that leave a connect in progress.
_IN_PROGRESS = (-errno.EINPROGRESS, -errno.EALREADY, -errno.EINTR, -512)
_FAMILIES = {family.value: family.name.removeprefix("AF_").lower() for family in socket.AddressFamily}
_SOCKET_TYPES = {kind.value: kind.name.removeprefix("SOCK_").lower() for kind in socket.SocketKind}
_UNSET = 0xFFFFFFFF
_MAX_PROCESSES = 65_536
# A connect can block for minutes, and io_uring has no syscall to end with.
_MAX_RESULT_WAIT_SECONDS = 1.0


class ProcessPaths(NamedTuple):
    """A process's program and working directory."""

    exe: str | None = None
    cwd: str | None = None


def _parts(data: bytes, ends: tuple[int, ...]) -> list[bytes]:
    parts, start = [], 0
    for end in ends:
        parts.append(data[start:end])
        start = max(start, end)
    return parts


def _path(parts: list[bytes], marks: int, first: int) -> tuple[str | None, bool]:
    """Join part `first` (a folder, leaf first) and the name after it. Also return whether it is resolved."""
    name = from_bytes(parts[first + 1].removesuffix(b"\0"))
    if name[:1] == "/":
        return normalise(name), True
    if not marks & WALKED << first:
        return name or None, not name
    folder = from_bytes(b"/".join(reversed(parts[first].split(b"\0"))))
    if marks & CUT << first:
        return normalise(f"{folder}/{name}").lstrip("/"), False
    return normalise(f"{folder}/{name}"), True


class Decoder:
    """Turns records into events, keeping track of each process's program and working directory."""

    def __init__(self, boot_time: float, look_up: Callable[[int], ProcessPaths]) -> None:
        self.boot_time, self.is_narrow = boot_time, False
        self.labels: list[str | None] = [None]
        self._look_up = look_up
        self._known: dict[int, ProcessPaths] = {}
        self._arguments: dict[int, bytes] = {}
        self._unfinished: dict[int, Event] = {}
        self._serial = 0

    def forget_processes(self) -> None:
        """Drop what is known of processes. After a loss, one may have run another program unseen."""
        self._known.clear()
        self._arguments.clear()

    def overdue(self, now: float) -> list[Event]:
        late = [tid for tid, event in self._unfinished.items() if now - event.time > _MAX_RESULT_WAIT_SECONDS]
        return [self._unfinished.pop(tid) for tid in late]

    def feed(self, record: bytes) -> Iterator[Event]:
        nanoseconds, result, detail, pid, tid, ppid, uid, ses, kind, marks, label, number, *ends, _, comm = (
            HEAD.unpack_from(record)
        )
        data = record[HEAD.size :]
        if earlier := self._unfinished.pop(tid, None):
            if kind == RingRecord.RESULT:
                earlier.syscall = _syscall(number)
                _set_result(earlier, result)
            yield earlier
        if kind == RingRecord.ARGUMENTS:
            before = self._arguments.get(pid, b"") if result else b""
            self._arguments[pid] = before + data if len(before) == result else before
        if kind in (RingRecord.ARGUMENTS, RingRecord.RESULT):
            return
        parts = _parts(data, tuple(ends))
        exe, cwd = self._track_process(kind, pid, result, parts, marks)
        if kind == RingRecord.CHDIR:
            return
        name = from_bytes(comm.partition(b"\0")[0])
        actor = Actor(pid, ppid, uid, None if ses == _UNSET else ses, exe, name, self.labels[label])
        time = round(self.boot_time + nanoseconds / 1e9, 3)
        self._serial += 1
        event_id = f"bpf:{time:.3f}:{self._serial}"
        event = Event(event_id, time, _KIND_AND_OPERATION[kind][0], actor, cwd=cwd, source="ebpf")
        if kind not in (RingRecord.EXEC, RingRecord.FORK, RingRecord.EXIT) and not marks & FROM_HOOK:
            event.syscall = _syscall(number)
        if kind == RingRecord.EXIT:
            event.is_narrow = self.is_narrow
        else:
            _set_result(event, result)
        self._read_operands(event, kind, parts, marks, detail)
        if marks & FROM_HOOK and result == -errno.EACCES and actor.label not in (None, "unconfined"):
            _mark_denied(event, kind, detail)
        if marks & UNFINISHED:
            event.outcome, event.result = "pending" if event.kind == "connect" else "ok", None
            self._unfinished[tid] = event
        else:
            yield event

    def _track_process(
        self, kind: int, pid: int, result: int, parts: list[bytes], marks: int
    ) -> ProcessPaths:
        known = self._known
        if len(known) > _MAX_PROCESSES:
            self.forget_processes()
        folder = _path([parts[0], b""], marks, 0)[0] if kind in (RingRecord.EXEC, RingRecord.CHDIR) else None
        if kind == RingRecord.EXEC:
            paths = ProcessPaths(_path(parts, marks, 2)[0], folder)
        else:
            paths = known.get(pid) or self._look_up(pid)
        if kind == RingRecord.CHDIR:
            paths = paths._replace(cwd=folder)
        known[pid] = paths
        if kind == RingRecord.FORK:
            known[result] = paths
        elif kind == RingRecord.EXIT:
            del known[pid]
        return paths

    def _read_operands(self, event: Event, kind: int, parts: list[bytes], marks: int, detail: int) -> None:
        if event.kind == "connect":
            event.address = operands.absolute_address(format_address(parts[1], sys.byteorder), event.cwd)
            return
        event.path, event.path_resolved = _path(parts, marks, 0)
        if event.kind == "open":
            event.created = bool(marks & CREATED) and event.outcome == "ok"
            writes = kind == RingRecord.TRUNCATE or event.syscall == "creat"
            operands.read_flags(event, 1 if writes else detail, _NATIVE)
            if marks & FROM_HOOK:
                # A hook returns no descriptor, and its name for a pipe cannot be resolved further.
                event.result, event.path_resolved = event.result or None, not marks & CUT
        elif kind == RingRecord.EXEC:
            text = self._arguments.pop(event.actor.pid or 0, b"")
            event.argv = from_bytes(text.removesuffix(b"\0")).split("\0")
            event.syscall, event.argv_complete = "execve", len(text) == detail
        elif event.kind in ("rename", "link"):
            event.target, event.target_resolved = _path(parts, marks, 2)
            event.syscall = event.syscall or _KIND_AND_OPERATION[kind][1]
        elif kind == RingRecord.OTHER and 0 < detail < 1 << 22:
            event.peer_pid = detail


def _syscall(number: int) -> str:
    return "connect" if SYSCALLS[number] == "socketcall" else SYSCALLS[number]


def _set_result(event: Event, result: int) -> None:
    event.result, event.outcome = result, "ok" if result >= 0 else "failed"
    if event.kind == "connect" and result in _IN_PROGRESS:
        event.outcome = "pending"


def _mark_denied(event: Event, kind: int, detail: int) -> None:
    operation = _KIND_AND_OPERATION[kind][1]
    denial = AppArmorRecord("denied", operation, event.actor.label, event.target or event.path)
    if kind == RingRecord.SOCKET:
        family, sock_type = _FAMILIES.get(detail & _UNSET), _SOCKET_TYPES.get(detail >> 32)
        denial = denial._replace(family=family, sock_type=sock_type)
    elif kind == RingRecord.MKDIR:
        event.access, event.directory = "write", True
    event.outcome, event.apparmor = "denied", (denial,)
