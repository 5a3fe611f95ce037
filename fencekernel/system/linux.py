"""The system calls that Python 3.11 lacks."""

import ctypes
import os
import resource
import struct
from collections.abc import Collection

CLONE_NEWNS, CLONE_NEWIPC, CLONE_NEWUSER, CLONE_NEWNET = 0x20000, 0x8000000, 0x10000000, 0x40000000
MS_RDONLY, MS_NOSUID, MS_NODEV, MS_REMOUNT, MS_BIND, MS_REC, MS_PRIVATE = 1, 2, 4, 32, 4096, 1 << 14, 1 << 18
MS_SLAVE = 1 << 19
AT_FDCWD = -100
RESOLVE_NO_MAGICLINKS, RESOLVE_NO_SYMLINKS = 2, 4
CAP_DAC_READ_SEARCH, CAP_SYS_PTRACE, CAP_AUDIT_WRITE = 2, 19, 29
_PR_SET_PDEATHSIG, _PR_SET_KEEPCAPS, _PR_SET_NO_NEW_PRIVS = 1, 8, 38
# Calls this new have the same number on every architecture.
_OPENAT2, _PIDFD_GETFD = 437, 438
_CAPABILITY_VERSION = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, subject: str | None = None) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), subject)


def syscall(number: int, *arguments: int | bytes | ctypes.c_void_p) -> int:
    words = (ctypes.c_long(word) if isinstance(word, int) else word for word in arguments)
    result = int(_libc.syscall(ctypes.c_long(number), *words))
    _check(result)
    return result


def open_at(folder: int, path: str, flags: int, resolve: int) -> int:
    how = struct.pack("=QQQ", flags | os.O_CLOEXEC, 0, resolve)
    return syscall(_OPENAT2, folder, os.fsencode(path), how, len(how))


def copy_descriptor(process: int, number: int) -> int:
    """Return our own copy of another process's descriptor. `process` is a pidfd."""
    return syscall(_PIDFD_GETFD, process, number, 0)


def read_memory(pid: int, address: int, size: int) -> bytes:
    """Return up to `size` bytes, at most a page, of another process's memory."""
    buffer = ctypes.create_string_buffer(size)
    # The second page may not be mapped, and the kernel reads each piece whole or not at all.
    first = min(size, resource.getpagesize() - address % resource.getpagesize())
    ours = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), size)
    theirs = (ctypes.c_size_t * 4)(address, first, address + first, size - first)
    one, two, no_flags = map(ctypes.c_ulong, (1, 2, 0))
    count = _libc.process_vm_readv(pid, ours, one, theirs, two, no_flags)
    _check(count)
    return buffer.raw[:count]


def connect(descriptor: int, address: bytes) -> int:
    """Connect a socket to a `struct sockaddr` of any family. Return 0, or a negative errno."""
    return -ctypes.get_errno() if _libc.connect(descriptor, address, len(address)) else 0


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags))


def enter_network(namespace: int) -> None:
    _check(_libc.setns(namespace, CLONE_NEWNET))


def enter_mounts(namespace: int) -> None:
    _check(_libc.setns(namespace, CLONE_NEWNS))


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    texts = (os.fsencode(text) or None for text in (source, target, kind))
    _check(_libc.mount(*texts, ctypes.c_ulong(flags), options.encode() or None), target)


def unmount(target: str) -> None:
    detach = 2
    _check(_libc.umount2(os.fsencode(target), detach), target)


def die_with_parent() -> None:
    """Ask for SIGKILL when the parent exits. Call this after changing ids, which clears the request."""
    _check(_libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(9)))


def forbid_new_privileges() -> None:
    _check(_libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))


def become(uid: int, gid: int, groups: list[int], capabilities: Collection[int] = ()) -> None:
    """Take a user's ids. Any `capabilities` are kept until the next exec."""
    if capabilities:
        _check(_libc.prctl(_PR_SET_KEEPCAPS, ctypes.c_ulong(1)))
    os.setgroups(groups)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    if capabilities:
        mask = sum(1 << number for number in capabilities)
        _check(_libc.capset(struct.pack("=Ii", _CAPABILITY_VERSION, 0), struct.pack("=II16x", mask, mask)))


def close_all_but(kept: set[int]) -> None:
    """Close every descriptor except `kept` and the three standard streams."""
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *kept}:
        os.closerange(descriptor, descriptor + 1)
