"""Finds out who is at the other end of a socket, and whether they may launch, grant or approve."""

import grp
import os
import pwd
import resource
import select
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fencekernel.model.errors import FencekernelError, reason_for
from fencekernel.model.labels import base_label
from fencekernel.sandbox import cgroup
from fencekernel.sandbox.launch import User
from fencekernel.system.channel import CREDENTIALS, Channel
from fencekernel.telemetry import procfs

GROUP = "fencekernel-users"
# Linux has this many resource limits, and Python does not name them all.
_LIMITS = 16
_OUTSIDE = "use a terminal outside it. A confined process can ask, but cannot launch, grant or approve"


class Caller(NamedTuple):
    """A process that asked for something, as the kernel describes it."""

    user: User
    umask: int
    niceness: int
    limits: list[tuple[int, int]]
    cgroup: Path

    def pass_on(self) -> None:
        """Give the calling process what a child of the caller would inherit."""
        os.umask(self.umask)
        os.setpriority(os.PRIO_PROCESS, 0, self.niceness)
        for number, limits in enumerate(self.limits):
            resource.setrlimit(number, limits)


def is_member(entry: pwd.struct_passwd) -> bool:
    """Ask the user database, and not the process, so that a change of membership needs no new login."""
    with suppress(KeyError):
        return grp.getgrnam(GROUP).gr_gid in os.getgrouplist(entry.pw_name, entry.pw_gid)
    return False


def refuse_confined(pid: int) -> None:
    """Refuse a process under any profile: one of ours that is loaded by hand can have any name."""
    try:
        label = Path(f"/proc/{pid}/attr/apparmor/current").read_text(errors="replace").strip()
    except OSError as error:
        message = f"cannot tell whether the caller is confined: {reason_for(error)}"
        raise FencekernelError(message, hint="check that AppArmor is on, with aa-enabled") from None
    if label != "unconfined" and not label.endswith(" (unconfined)"):
        raise FencekernelError(
            f"the caller is under the profile {base_label(label.rpartition(' (')[0])}", hint=_OUTSIDE
        )


def _refuse_sandboxed(pid: int, uid: int, status: dict[str, list[str]]) -> None:
    """Refuse a process that would get out of its confinement through us."""
    refuse_confined(pid)
    shares = (
        procfs.link(pid, f"ns/{kind}") == procfs.link("self", f"ns/{kind}") for kind in ("user", "pid", "net")
    )
    if uid and (status["NoNewPrivs"] != ["0"] or not all(shares)):
        raise FencekernelError("the caller is in a sandbox or a container", hint=_OUTSIDE)


def _confirm(channel: Channel, pid: int, uid: int, process: int) -> None:
    """Prove that the process that was inspected holds the socket. Its pid could have been reused."""
    challenge = os.urandom(16).hex()
    channel.link.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    channel.send({"type": "challenge", "text": challenge})
    answer, ancillary, _, _ = channel.link.recvmsg(64, socket.CMSG_SPACE(CREDENTIALS.size))
    channel.link.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 0)
    senders = [CREDENTIALS.unpack(data)[:2] for _, kind, data in ancillary if kind == socket.SCM_CREDENTIALS]
    has_exited = select.select([process], [], [], 0)[0]
    if answer != challenge.encode() or senders != [(pid, uid)] or has_exited:
        raise FencekernelError("the process that connected is not the one that is asking")


def identify(channel: Channel) -> Caller:
    """Return the caller if it is root or a member of the group, and unconfined. Otherwise raise."""
    pid, uid, gid = channel.peer()
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        raise FencekernelError(f"there is no user with uid {uid}") from None
    if uid and not is_member(entry):
        hint = f"an administrator can add you with: sudo usermod -aG {GROUP} {entry.pw_name}"
        raise FencekernelError(f"{entry.pw_name} is not in the group {GROUP}", hint=hint)
    process = os.pidfd_open(pid)
    try:
        lines = Path(f"/proc/{pid}/status").read_text(errors="replace").split("\n")
        status = {name: value.split() for name, _, value in (line.partition(":") for line in lines)}
        _refuse_sandboxed(pid, uid, status)
        user = User(entry.pw_name, uid, gid, list(map(int, status["Groups"])), entry.pw_dir, entry.pw_shell)
        limits = [resource.prlimit(pid, number) for number in range(_LIMITS)]
        niceness = os.getpriority(os.PRIO_PROCESS, pid)
        caller = Caller(user, int(status.get("Umask", ["77"])[0], 8), niceness, limits, cgroup.of(pid))
        _confirm(channel, pid, uid, process)
    finally:
        os.close(process)
    return caller
