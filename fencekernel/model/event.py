"""What the kernel saw, whichever source reported it."""

import json
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

EventKind = Literal["exec", "open", "connect", "denial", "fork", "exit", "rename", "delete", "link", "other"]
Outcome = Literal["ok", "failed", "pending", "denied", "would-deny"]
Access = Literal["read", "write", "read-write"]


# "proc" is a process that was found running; "proxy" and "dns" are requests that `run` or `detonate` served.
# "log" is a tool call, which only the rules see as an event.
EventSource = Literal["audit", "ebpf", "proc", "proxy", "dns", "log"]
RefusalKind = Literal[
    # By the proxy.
    "manifest", "private-address", "protocol",
    # By the network namespace.
    "no-dns", "no-route", "closed-port",
    # By the seccomp filter.
    "unix-socket", "user-namespace", "syscall",
    # By the supervisor, which also refuses with "unix-socket".
    "git",
    # A recording keeps only the message.
    "recorded",
]  # fmt: skip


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

    @property
    def subject(self) -> str:
        words = (self.name, self.family, self.sock_type, self.capability, self.signal, self.peer)
        return " ".join(filter(None, words))


class AuditedAccess(NamedTuple):
    """An access that an `audit` rule of the profile allowed and logged. Its name has links resolved."""

    operation: str
    name: str | None
    requested: str


class ConfigChange(NamedTuple):
    """A change to the kernel's audit settings. `key` is that of the rule that was added or removed."""

    kind: Literal["add-rule", "remove-rule", "disable", "reset-lost", "auditd-gone"]
    key: str | None = None


class Refusal(NamedTuple):
    """Why the launcher's proxy, network namespace, seccomp filter or supervisor refused something."""

    kind: RefusalKind
    message: str


USER_NAMESPACES = Refusal("user-namespace", "user namespaces are blocked")


@dataclass(slots=True)
class Event:
    """One thing that a process did, such as an exec, an open or a connect. Nothing in it is masked."""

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
    # That open's descriptor was copied, which is not logged, so the directory is the likeliest one.
    path_unsure: bool = False
    dirfd: int | None = None
    # The name that a rename or a link creates.
    target: str | None = None
    target_resolved: bool = True
    target_dirfd: int | None = None
    access: Access | None = None
    created: bool = False
    # Of an open, where the source has them.
    flags: int = 0
    directory: bool = False
    address: str | None = None
    # The name that was asked for, where the proxy or the sinkhole saw one. `address` is what it led to.
    host: str | None = None
    port: int | None = None
    refusal: Refusal | None = None
    # The other process of a ptrace or a signal.
    peer_pid: int | None = None
    apparmor: tuple[AppArmorRecord, ...] = ()
    audited: tuple[AuditedAccess, ...] = ()
    config_change: ConfigChange | None = None
    # Of a record in which a run's supervisor says what happened: see `telemetry.audit.notices`.
    notice: dict[str, Any] | None = None
    # Of a SECCOMP record: the syscall's number, and whether it is of the host's own architecture.
    seccomp: tuple[int, bool] | None = None
    # Of an exit: routine reads of this process were left out.
    is_narrow: bool = False
    # The start of the process's command line, still encoded. It is only compared.
    proctitle: bytes = b""
    source: EventSource = "audit"
    # The source's own records. They are shown as evidence, and never parsed again.
    raw: bytes = b""

    def to_dict(self, *, masked: bool = True) -> dict[str, Any]:
        """Return the object that `fencekernel events` prints for it."""
        # The codec imports this module.
        from fencekernel.model.codec import event_members

        return dict(json.loads(f"{{{event_members(self, masked=masked)}}}"))

    @property
    def has_ip_address(self) -> bool:
        return bool(self.address and self.address[0] in "[0123456789")

    @property
    def writes(self) -> bool:
        return self.access in ("write", "read-write")

    @property
    def destination(self) -> str | None:
        """Where a connection was meant to go: by name, if that is known."""
        if self.host is None:
            return self.address
        return f"{self.host}:{self.port}" if self.port else self.host
