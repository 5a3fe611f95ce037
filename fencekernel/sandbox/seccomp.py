"""Blocks, or hands to the supervisor, the calls that AppArmor cannot judge. ctypes keeps its start quick."""

import ctypes
import errno
import os
import socket
import struct
import termios
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from fencekernel.model.errors import FencekernelError
from fencekernel.model.event import USER_NAMESPACES, Refusal
from fencekernel.system.linux import CLONE_NEWUSER, syscall

# From seccomp.h.
_ALLOW, _ERRNO, _MASKED_EQUAL, _BAD_ARCH_ACTION, _LOG = 0x7FFF0000, 0x50000, 7, 2, 6
_NOTIFY, _SET_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 0x7FC00000, 1, 8, 32
# The kernel reads these arguments as 32 bits, so high bits must not defeat the comparison.
_INT_MASK, _SOCKET_TYPE_MASK = 0xFFFFFFFF, 0xF
_CLONE_FLAGS_INDEX = 1 if os.uname().machine == "s390x" else 0

_UNIX_SOCKETS = Refusal("unix-socket", "this kind of Unix socket is blocked, as it could reach the host's")
_TERMINAL = Refusal("syscall", "injecting terminal input is blocked")


# Each has an argument's index, a mask, and the value that the masked argument must have.
_Conditions = tuple[tuple[int, int, int], ...]


class Ban(NamedTuple):
    """A system call that the filter fails with `error`."""

    syscall: str
    refusal: Refusal | None
    conditions: _Conditions = ()
    error: int = errno.EPERM


_UNIX_FAMILY = (0, _INT_MASK, socket.AF_UNIX)
_ALL_UNIX = (Ban("socket", _UNIX_SOCKETS, (_UNIX_FAMILY,), errno.EACCES),)
# Under a supervisor, only these: a datagram can be sent to any socket without a connect.
_UNIX_DATAGRAMS = tuple(
    Ban("socket", _UNIX_SOCKETS, (_UNIX_FAMILY, (1, _SOCKET_TYPE_MASK, kind)), errno.EACCES)
    for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW)
)
_LOGGED = (
    # A filter of the program's own would be asked first, and could let a connect continue.
    Ban(
        "seccomp",
        Refusal("syscall", "supervising system calls is blocked"),
        ((1, _NEW_LISTENER, _NEW_LISTENER),),
    ),
    # One end of a datagram pair can still send to any named socket.
    Ban("socketpair", _UNIX_SOCKETS, ((1, _SOCKET_TYPE_MASK, socket.SOCK_DGRAM),), errno.EACCES),
    Ban("socketpair", _UNIX_SOCKETS, ((1, _SOCKET_TYPE_MASK, socket.SOCK_RAW),), errno.EACCES),
    Ban("io_uring_setup", Refusal("syscall", "io_uring is blocked, since it bypasses the audit rules")),
    Ban("unshare", USER_NAMESPACES, ((0, CLONE_NEWUSER, CLONE_NEWUSER),)),
    Ban("clone", USER_NAMESPACES, ((_CLONE_FLAGS_INDEX, CLONE_NEWUSER, CLONE_NEWUSER),)),
    Ban("setns", Refusal("syscall", "joining another namespace is blocked")),
    Ban("ioctl", _TERMINAL, ((1, _INT_MASK, termios.TIOCSTI),)),
    Ban("ioctl", _TERMINAL, ((1, _INT_MASK, termios.TIOCLINUX),)),
)
# A filter cannot see clone3's flags, and on ENOSYS the C library falls back to clone.
# The kernel's keyring, which sudo leaves attached, holds secrets.
_QUIET = tuple(Ban(name, None, (), errno.ENOSYS) for name in ("clone3", "keyctl", "add_key", "request_key"))
# git writes a .git file through this descriptor, which the supervisor gives it in place of the file.
POINTER_DESCRIPTOR = 251
# Only the flags with which git opens a .git file, and those with which uv creates an empty one.
_OPEN_FLAGS = (os.O_WRONLY | os.O_CREAT | os.O_TRUNC, os.O_WRONLY | os.O_CREAT | os.O_CLOEXEC)
_OPEN_MASK = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC | os.O_EXCL | os.O_APPEND | os.O_CLOEXEC
_GIT_CALLS: tuple[tuple[str, _Conditions], ...] = (
    *((name, ()) for name in ("mkdir", "mkdirat", "rmdir", "unlink", "unlinkat", "chmod", "fchmodat")),
    *((name, ()) for name in ("rename", "renameat", "renameat2")),
    *(("open", ((1, _OPEN_MASK, flags),)) for flags in _OPEN_FLAGS),
    *(("openat", ((2, _OPEN_MASK, flags),)) for flags in _OPEN_FLAGS),
    ("write", ((0, _INT_MASK, POINTER_DESCRIPTOR),)),
)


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


def _build(rules: Iterable[tuple[str, int, _Conditions]]) -> ctypes.c_void_p:
    """Return a filter, given each rule's system call, action and conditions."""
    library = _library()
    context = ctypes.c_void_p(library.seccomp_init(_ALLOW))
    # Another architecture's calls would pass every rule, as through socketcall(2).
    _check(library.seccomp_attr_set(context, _BAD_ARCH_ACTION, _ERRNO | errno.ENOSYS))
    for name, action, conditions in rules:
        tests = [_Comparison(index, _MASKED_EQUAL, mask, value) for index, mask, value in conditions]
        array = (_Comparison * len(tests))(*tests)
        _check(library.seccomp_rule_add_array(context, action, number_of(name), len(tests), array))
    return context


def _load(bans: tuple[Ban, ...], *, logged: bool) -> None:
    context = _build((ban.syscall, _ERRNO | ban.error, ban.conditions) for ban in bans)
    _check(_library().seccomp_attr_set(context, _LOG, int(logged)))
    _check(_library().seccomp_load(context))


def load_supervision(*, with_git: bool) -> int:
    """Load the filter that hands calls to the supervisor, and return the descriptor that receives them."""
    calls = (("connect", ()), *(_GIT_CALLS if with_git else ()))
    context = _build((name, _NOTIFY, conditions) for name, conditions in calls)
    # Debian 12's libseccomp does not know the second flag, so it only compiles the filter.
    with open(os.memfd_create("filter"), "rb") as file:
        _check(_library().seccomp_export_bpf(context, file.fileno()))
        code = ctypes.create_string_buffer(os.pread(file.fileno(), 1 << 16, 0))
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
    try:
        # With this, a signal cannot make a program repeat a call that the supervisor has carried out.
        return syscall(number_of("seccomp"), _SET_FILTER, _NEW_LISTENER | _WAIT_KILLABLE, program)
    except OSError:
        # The flag came with Linux 5.19.
        return syscall(number_of("seccomp"), _SET_FILTER, _NEW_LISTENER, program)


def supervised_calls() -> dict[int, str]:
    return {number_of(name): name for name in ("connect", *dict(_GIT_CALLS))}


@cache
def number_of(name: str) -> int:
    return int(_library().seccomp_syscall_resolve_name(name.encode()))


def load_filters(*, is_supervised: bool) -> None:
    """Load both filters. This also sets no_new_privs, so setuid programs such as sudo gain nothing."""
    _load(_QUIET, logged=False)
    _load(_LOGGED + (_UNIX_DATAGRAMS if is_supervised else _ALL_UNIX), logged=True)


@cache
def logged_bans() -> dict[int, Ban]:
    """Return the logged bans by syscall number, which is all that the kernel's record gives."""
    return {number_of(ban.syscall): ban for ban in _LOGGED + _ALL_UNIX}
