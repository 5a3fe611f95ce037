"""The system calls that Python 3.11 lacks."""

import ctypes
import os

CLONE_NEWNS, CLONE_NEWIPC, CLONE_NEWUSER, CLONE_NEWNET = 0x20000, 0x8000000, 0x10000000, 0x40000000
MS_RDONLY, MS_NOSUID, MS_NODEV, MS_REMOUNT, MS_BIND, MS_REC, MS_PRIVATE = 1, 2, 4, 32, 4096, 1 << 14, 1 << 18
_PR_SET_PDEATHSIG = 1

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, subject: str | None = None) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), subject)


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags))


def enter_network(namespace: int) -> None:
    _check(_libc.setns(namespace, CLONE_NEWNET))


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    texts = (os.fsencode(text) or None for text in (source, target, kind))
    _check(_libc.mount(*texts, ctypes.c_ulong(flags), options.encode() or None), target)


def unmount(target: str) -> None:
    detach = 2
    _check(_libc.umount2(os.fsencode(target), detach), target)


def die_with_parent() -> None:
    """Ask for SIGKILL when the parent exits. Call this after changing ids, which clears the request."""
    _check(_libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(9)))


def become(uid: int, gid: int, groups: list[int]) -> None:
    os.setgroups(groups)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)


def close_all_but(kept: set[int]) -> None:
    """Close every descriptor except `kept` and the three standard streams."""
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *kept}:
        os.closerange(descriptor, descriptor + 1)
