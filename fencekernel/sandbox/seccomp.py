"""Blocks the system calls that AppArmor cannot on these kernels. It uses ctypes, to start quickly."""

import ctypes
import errno
import os
import socket
import termios
from functools import cache
from typing import NamedTuple

from fencekernel.model.errors import FencekernelError
from fencekernel.model.event import Refusal
from fencekernel.system.linux import CLONE_NEWUSER

# From seccomp.h.
_ALLOW, _ERRNO, _MASKED_EQUAL, _BAD_ARCH_ACTION, _LOG = 0x7FFF0000, 0x50000, 7, 2, 6
# The kernel reads these arguments as 32 bits, so high bits must not defeat the comparison.
_INT_MASK, _SOCKET_TYPE_MASK = 0xFFFFFFFF, 0xF
_CLONE_FLAGS_INDEX = 1 if os.uname().machine == "s390x" else 0

_UNIX_SOCKETS = Refusal("unix-socket", "Unix sockets are blocked, as D-Bus, Docker or ssh-agent allow escape")
USER_NAMESPACES = Refusal("user-namespace", "user namespaces are blocked")
_TERMINAL = Refusal("syscall", "injecting terminal input is blocked")


class Ban(NamedTuple):
    """A system call that the filter fails with `error`."""

    syscall: str
    refusal: Refusal | None
    # An argument's index, a mask, and the value that the masked argument must have.
    condition: tuple[int, int, int] | None = None
    error: int = errno.EPERM


_LOGGED = (
    Ban("socket", _UNIX_SOCKETS, (0, _INT_MASK, socket.AF_UNIX), errno.EACCES),
    # One end of a datagram pair can still send to any named socket.
    Ban("socketpair", _UNIX_SOCKETS, (1, _SOCKET_TYPE_MASK, socket.SOCK_DGRAM), errno.EACCES),
    Ban("socketpair", _UNIX_SOCKETS, (1, _SOCKET_TYPE_MASK, socket.SOCK_RAW), errno.EACCES),
    Ban("io_uring_setup", Refusal("syscall", "io_uring is blocked, since it bypasses the audit rules")),
    Ban("unshare", USER_NAMESPACES, (0, CLONE_NEWUSER, CLONE_NEWUSER)),
    Ban("clone", USER_NAMESPACES, (_CLONE_FLAGS_INDEX, CLONE_NEWUSER, CLONE_NEWUSER)),
    Ban("setns", Refusal("syscall", "joining another namespace is blocked")),
    Ban("ioctl", _TERMINAL, (1, _INT_MASK, termios.TIOCSTI)),
    Ban("ioctl", _TERMINAL, (1, _INT_MASK, termios.TIOCLINUX)),
)
# A filter cannot see clone3's flags, and on ENOSYS the C library falls back to clone.
# The kernel's keyring, which sudo leaves attached, holds secrets.
_QUIET = tuple(Ban(name, None, None, errno.ENOSYS) for name in ("clone3", "keyctl", "add_key", "request_key"))


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        hint = "install it with: apt install libseccomp2"
        raise FencekernelError("libseccomp is not installed", hint=hint) from None
    library.seccomp_init.restype = ctypes.c_void_p
    return library


def _check(result: int) -> None:
    if result < 0:
        raise FencekernelError(f"libseccomp failed with {errno.errorcode.get(-result, result)}")


def _load(bans: tuple[Ban, ...], *, logged: bool) -> None:
    library = _library()
    context = ctypes.c_void_p(library.seccomp_init(_ALLOW))
    # Another architecture's calls would pass every rule, as through socketcall(2).
    _check(library.seccomp_attr_set(context, _BAD_ARCH_ACTION, _ERRNO | errno.ENOSYS))
    _check(library.seccomp_attr_set(context, _LOG, int(logged)))
    for ban in bans:
        tests = [_Comparison(ban.condition[0], _MASKED_EQUAL, *ban.condition[1:])] if ban.condition else []
        array = (_Comparison * len(tests))(*tests)
        number = number_of(ban.syscall)
        _check(library.seccomp_rule_add_array(context, _ERRNO | ban.error, number, len(tests), array))
    _check(library.seccomp_load(context))


@cache
def number_of(syscall: str) -> int:
    return int(_library().seccomp_syscall_resolve_name(syscall.encode()))


def load_filters() -> None:
    """Load both filters. This also sets no_new_privs, so setuid programs such as sudo gain nothing."""
    _load(_QUIET, logged=False)
    _load(_LOGGED, logged=True)


@cache
def logged_bans() -> dict[int, Ban]:
    """Return the logged bans by syscall number, which is all that the kernel's record gives."""
    return {number_of(ban.syscall): ban for ban in _LOGGED}
