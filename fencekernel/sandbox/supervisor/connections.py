"""Connects a command's sockets for it: to Unix sockets that the run made or a request names, and no others.

seccomp cannot see a socket's family, and a second thread could swap the socket or its address after a check.
So every connect is made here, on copies of both, and none is ever left to continue.
"""

import errno
import os
import socket
import stat
import struct
import threading
from collections.abc import Callable, Iterator

from fencekernel.model.event import Event, Refusal
from fencekernel.policy.decide import decide
from fencekernel.policy.model import Policy
from fencekernel.sandbox.supervisor.notification import Notification, as_int, path_of
from fencekernel.system import linux
from fencekernel.telemetry.audit.sockaddr import format_address

NETLINK_SOCK_DIAG = 4
HOSTS_SOCKET = Refusal("unix-socket", "this Unix socket is the host's, and no trusted request names it")
_MAX_ADDRESS_BYTES, _MAX_UNIX_BYTES = 128, 110
_MAX_WAITING = 512
_UNIX_FAMILY = struct.pack("=H", socket.AF_UNIX)
# The C library tries this before every name lookup, and does without it.
_NSCD = "unix:/var/run/nscd/socket"
# From linux/sock_diag.h and unix_diag.h: a dump of the bound sockets in any state, with their files.
_HEADER, _ATTRIBUTE = struct.Struct("=IHHII"), struct.Struct("=HH")
_DUMP_REQUEST = _HEADER.pack(40, 20, 0x301, 0, 0) + struct.pack(
    "=BBHIII8x", socket.AF_UNIX, 0, 0, 0xFFFFFFFF, 0, 2
)
_ERROR, _DONE, _FILE_ATTRIBUTE, _REPLY_BYTES = 2, 3, 1, 16

Log = Callable[[Event], None]


def _bound_files(table: socket.socket) -> Iterator[tuple[int, int]]:
    """Yield the inode and the device of each socket file that is bound in the table's network namespace."""
    table.send(_DUMP_REQUEST)
    while True:
        data, start = table.recv(1 << 16), 0
        while start < len(data):
            length, kind = _HEADER.unpack_from(data, start)[:2]
            if kind in (_ERROR, _DONE):
                return
            position, start = start + _HEADER.size + _REPLY_BYTES, start + (length + 3 & ~3)
            while position < start:
                size, attribute = _ATTRIBUTE.unpack_from(data, position)
                if attribute == _FILE_ATTRIBUTE:
                    yield struct.unpack_from("=II", data, position + _ATTRIBUTE.size)
                position += size + 3 & ~3


def _device_of(descriptor: int) -> int | None:
    """Return the kernel's own number for a file's file system. On btrfs and overlays, stat gives another."""
    with open(f"/proc/self/fdinfo/{descriptor}", "rb") as info, open("/proc/self/mountinfo", "rb") as mounts:
        mount = next(line.split()[1] for line in info if line.startswith(b"mnt_id:"))
        numbers = next((words[2] for words in map(bytes.split, mounts) if words[0] == mount), None)
    if numbers is None:
        return None
    major, minor = map(int, numbers.split(b":"))
    return major << 20 | minor


class Connections:
    """Answers `connect`. `table` is a sock_diag socket in the run's network namespace."""

    def __init__(self, policy: Policy, table: socket.socket, log: Log, ask_socket: str) -> None:
        self._policy, self._table, self._log, self._ask_socket = policy, table, log, ask_socket
        self._slots = threading.Semaphore(_MAX_WAITING)

    def use(self, policy: Policy) -> None:
        self._policy = policy

    def connect(self, call: Notification) -> None:
        size = as_int(call.arguments[2])
        if not 0 <= size <= _MAX_ADDRESS_BYTES:
            raise OSError(errno.EINVAL, "bad length")
        address = call.read(call.arguments[1], size)
        link = call.copy_descriptor(as_int(call.arguments[0]))
        event = Event("", 0, "connect", call.actor(), syscall="connect", cwd=call.cwd)
        event.address = format_address(address, None)
        try:
            # Only a Unix socket takes such an address, and an abstract name stays in the run's namespace.
            if address[:2] == _UNIX_FAMILY and address[2:3].strip(b"\0"):
                address = self._checked_address(call, address, event)
        except OSError as error:
            self._finish(call, event, -(error.errno or errno.EACCES))
            return

        def attempt() -> None:
            self._finish(call, event, linux.connect(link, address))
            self._slots.release()

        if not self._slots.acquire(blocking=False):
            self._finish(call, event, -errno.EAGAIN)
            return
        # Even a non-blocking socket needs a thread, since the caller can make it blocking meanwhile.
        threading.Thread(target=attempt, daemon=True).start()

    def _finish(self, call: Notification, event: Event, result: int) -> None:
        event.result = result
        if event.address not in (_NSCD, f"unix:{self._ask_socket}"):
            self._log(event)
        call.answer(result)

    def _checked_address(self, call: Notification, address: bytes, event: Event) -> bytes:
        """Return an address that can lead only to the socket file that was checked."""
        if len(address) > _MAX_UNIX_BYTES:
            raise OSError(errno.EINVAL, "bad length")
        file = call.locate(os.fsdecode(address[2:].partition(b"\0")[0]))
        path, status = path_of(file), os.fstat(file)
        if not stat.S_ISSOCK(status.st_mode):
            raise OSError(errno.ECONNREFUSED, "no socket")
        is_own = path == self._ask_socket or self._is_runs_own(file, path)
        if not is_own and not decide(self._policy, "connect", path).allowed:
            # A server of the run's that has stopped leaves its file behind.
            if self._policy.private_tmp.holds(path):
                raise OSError(errno.ECONNREFUSED, "nothing listens")
            if event.address != _NSCD:
                event.address = format_address(_UNIX_FAMILY + os.fsencode(path), None)
            event.refusal = HOSTS_SOCKET
            # In a folder that the run may write, this may be such a file too. Programs then replace it.
            is_writable = decide(self._policy, "write", path).allowed
            raise OSError(errno.ECONNREFUSED if is_writable else errno.EACCES, "not the run's")
        return _UNIX_FAMILY + f"/proc/self/fd/{file}".encode()

    def _is_runs_own(self, file: int, path: str) -> bool:
        # The table has only the low 32 bits of an inode's number, so the place is checked too.
        identity = os.fstat(file).st_ino & 0xFFFFFFFF, _device_of(file)
        return decide(self._policy, "write", path).allowed and identity in set(_bound_files(self._table))
