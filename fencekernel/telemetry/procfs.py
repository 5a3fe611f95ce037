"""Reads the running processes from /proc."""

import os
import re
import time
from contextlib import suppress

from fencekernel.model.event import Actor, Event
from fencekernel.telemetry.audit import fields
from fencekernel.text.display import from_bytes

_KERNEL_THREAD = 0x00200000
# The inode number that the kernel reserves for the initial pid namespace.
_HOST_PIDS = "pid:[4026531836]"


def _read(pid: int | str, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read(1 << 18)
    except OSError:
        return b""


def link(pid: int | str, name: str) -> str | None:
    try:
        return from_bytes(os.readlink(os.fsencode(f"/proc/{pid}/{name}")))
    except OSError:
        return None


def is_alive(pid: int) -> bool:
    """Return whether the process exists. This opens nothing, so it leaves no audit record."""
    return os.path.exists(f"/proc/{pid}")


def boot_time() -> float:
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


def sees_all_pids() -> bool:
    return link("self", "ns/pid") == _HOST_PIDS


def argv_of(pid: int) -> list[str]:
    return from_bytes(_read(pid, "cmdline").removesuffix(b"\0")).split("\0")


def _process(pid: int) -> Event | None:
    name, _, rest = _read(pid, "stat").partition(b"(")[2].rpartition(b") ")
    numbers = rest.split()
    if len(numbers) < 20 or numbers[0] == b"Z" or int(numbers[6]) & _KERNEL_THREAD:
        return None
    argv = argv_of(pid)
    uid = re.search(rb"\nUid:\s*(\S+)", _read(pid, "status"))
    actor = Actor(
        pid,
        int(numbers[1]),
        fields.identifier(uid[1] if uid else None),
        fields.identifier(_read(pid, "sessionid")),
        # Only root can read another user's link.
        link(pid, "exe") or (argv[0] if argv[0][:1] == "/" else None),
        from_bytes(name),
        fields.label(_read(pid, "attr/apparmor/current").strip()),
    )
    started = boot_time() + int(numbers[19]) / os.sysconf("SC_CLK_TCK")
    return Event(
        f"proc:{pid}", started, "exec", actor, outcome="ok", cwd=link(pid, "cwd"), argv=argv, source="proc"
    )


def actor_of(pid: int) -> Actor | None:
    event = _process(pid)
    return event.actor if event else None


def running() -> list[Event]:
    """Return a made-up exec event for each running process, parents first."""
    found: list[Event] = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(ValueError):
            if event := _process(int(name)):
                found.append(event)
    return sorted(found, key=lambda event: (round(event.time, 1), event.actor.pid))
