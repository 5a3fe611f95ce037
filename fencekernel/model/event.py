"""What the kernel saw, whichever source reported it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

EventKind = Literal["exec", "open", "connect", "denial", "fork", "exit", "rename", "delete", "link", "other"]
Outcome = Literal["ok", "failed", "pending", "denied", "would-deny"]
Access = Literal["read", "write", "read-write"]


class Actor(NamedTuple):
    """The process behind an event, as it was at that moment. Its events share one instance."""

    pid: int | None = None
    ppid: int | None = None
    uid: int | None = None
    ses: int | None = None
    exe: str | None = None
    comm: str | None = None
    label: str | None = None
    user: str | None = None
    cgroup: int | None = None


class AppArmorRecord(NamedTuple):
    """One AppArmor record: a refusal, or what would have been one in complain mode."""

    outcome: Literal["denied", "would-deny"]
    operation: str | None = None
    profile: str | None = None
    name: str | None = None
    requested: str | None = None
    denied: str | None = None
    target: str | None = None
    peer: str | None = None
    family: str | None = None
    sock_type: str | None = None
    capability: str | None = None
    signal: str | None = None
    info: str | None = None


@dataclass(slots=True)
class Event:
    id: str
    time: float
    kind: EventKind
    actor: Actor
    node: str | None = None
    # The syscall's name (its number if we have none), or the type of a record that is no syscall.
    syscall: str | None = None
    record: str | None = None
    outcome: Outcome | None = None
    # The syscall's return value: a descriptor, a child's pid, or a negative errno.
    result: int | None = None
    cwd: str | None = None
    argv: list[str] | None = None
    argv_complete: bool = True
    path: str | None = None
    path_resolved: bool = True
    # The path rests on an earlier open of its directory, not on this event alone.
    path_inferred: bool = False
    dirfd: int | None = None
    # The name that a rename or a link creates.
    target: str | None = None
    target_resolved: bool = True
    target_dirfd: int | None = None
    access: Access | None = None
    created: bool = False
    directory: bool = False
    address: str | None = None
    # The name that was asked for, where the proxy or the sinkhole saw one. `address` is what it led to.
    host: str | None = None
    port: int | None = None
    # Why the launcher's proxy, namespace or seccomp filter refused it.
    refusal: str | None = None
    # The other process of a ptrace or a signal.
    peer_pid: int | None = None
    apparmor: tuple[AppArmorRecord, ...] = ()
    # The source's own records, as evidence.
    raw: bytes = b""

    @property
    def destination(self) -> str | None:
        """Where a connection was meant to go: by name, if that is known."""
        if self.host is None:
            return self.address
        return f"{self.host}:{self.port}" if self.port else self.host
