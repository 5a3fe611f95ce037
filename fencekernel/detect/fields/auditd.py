"""The fields of audit's own records, for Sigma rules with `service: auditd`."""

import re
from collections.abc import Callable
from typing import Any

from fencekernel.detect.fields import intent
from fencekernel.detect.fields.view import EventView
from fencekernel.telemetry.audit import fields
from fencekernel.telemetry.audit.syscalls import ARCHITECTURES

_SYSCALL_RECORD = re.compile(rb"(?m)^(?:node=\S+ )?type=SYSCALL [^\n\x1d]*")
_MAX_ARGUMENTS = 32
POSSIBLE_VALUES = {
    "_auditd.type": frozenset(("execve", "syscall", "path")),
    "_auditd.SYSCALL": frozenset(name for one in ARCHITECTURES.values() for name in one.syscalls.values()),
}


def _types(view: EventView) -> frozenset[str]:
    if view.event.kind == "exec":
        return frozenset(("SYSCALL", "EXECVE"))
    # Such rules assume watches for writes. We log every open, so a read counts only if a call named it.
    is_watched = view.path and (view.changes or intent.named(view) is True)
    return frozenset(("SYSCALL", "PATH") if is_watched else ("SYSCALL",))


def _recorded(view: EventView, name: bytes) -> bytes | None:
    record = _SYSCALL_RECORD.search(view.event.raw)
    return fields.parse(record[0]).get(name) if record else None


def _argument(index: int) -> Callable[[EventView], str | None]:
    def argument(view: EventView) -> str | None:
        argv = view.inner_argv if view.event.kind == "exec" else ()
        return argv[index] if index < len(argv) else None

    return argument


def _name_type(view: EventView) -> str:
    if view.access in ("move", "delete"):
        return "DELETE"
    return "CREATE" if view.event.created or view.event.target else "NORMAL"


def _effective_user(view: EventView) -> int | None:
    found = fields.number(_recorded(view, b"euid"))
    return view.event.actor.uid if found is None else found


_FIELDS: dict[str, Callable[[EventView], Any]] = {
    "type": _types,
    "SYSCALL": lambda view: view.event.syscall,
    "exe": lambda view: view.images,
    "comm": lambda view: view.event.actor.comm,
    "key": lambda view: frozenset((fields.string(_recorded(view, b"key")) or "").split("\x01")),
    "uid": lambda view: view.event.actor.uid,
    "euid": _effective_user,
    "cwd": lambda view: view.event.cwd,
    "name": lambda view: view.path if view.event.kind != "exec" else None,
    "nametype": _name_type,
    **{f"a{index}": _argument(index) for index in range(_MAX_ARGUMENTS)},
}
AUDITD_FIELDS = {f"_auditd.{name}": function for name, function in _FIELDS.items()}
