"""Receives and answers seccomp's user notifications, and reads the process that each is about."""

import errno
import fcntl
import os
import struct
from contextlib import ExitStack, suppress
from functools import cached_property

from fencekernel.model.event import Actor
from fencekernel.system import linux
from fencekernel.telemetry.audit import fields

# From linux/seccomp.h. PowerPC numbers the direction of an ioctl differently.
_WRITES = 0x80000000 if os.uname().machine.startswith("ppc") else 0x40000000
_RECEIVE, _SEND, _IS_VALID, _ADD_FILE = 0xC0502100, 0xC0182101, _WRITES | 0x82102, _WRITES | 0x182103
_NOTIFICATION = struct.Struct("=QIIiIQ6Q")
_RESPONSE, _NEW_FILE = struct.Struct("=QqiI"), struct.Struct("=QIIII")
_CONTINUE, _AT_THIS_NUMBER = 1, 1
_MAX_PATH_BYTES = 4096


def as_int(argument: int) -> int:
    """Return a register as the C `int` that the kernel takes it for."""
    return int.from_bytes((argument & 0xFFFFFFFF).to_bytes(4, "little"), "little", signed=True)


class Notification:
    """One system call that waits for an answer.

    Another thread can change the caller's memory and descriptors at any time. So each is read once, and the
    call is then carried out on the copy.
    """

    def __init__(self, listener: int) -> None:
        data = bytearray(_NOTIFICATION.size)
        fcntl.ioctl(listener, _RECEIVE, data)
        self._listener, self._opened = listener, ExitStack()
        self._id, self.thread, _, self.number, _, _, *self.arguments = _NOTIFICATION.unpack(data)

    def keep(self, descriptor: int) -> int:
        """Close `descriptor` once the call is answered."""
        self._opened.callback(os.close, descriptor)
        return descriptor

    def confirm(self) -> None:
        """Raise OSError if the caller has gone, since its pid may now be another process's."""
        fcntl.ioctl(self._listener, _IS_VALID, struct.pack("=Q", self._id))

    def answer(self, result: int) -> None:
        """End the call with a result, which is a negative errno if it failed."""
        self._respond(max(result, 0), min(result, 0), 0)

    def let_continue(self) -> None:
        """Let the kernel carry out the call. This is safe only for a call that AppArmor judges."""
        self._respond(0, 0, _CONTINUE)

    def _respond(self, value: int, error: int, flags: int) -> None:
        with self._opened, suppress(FileNotFoundError):
            fcntl.ioctl(self._listener, _SEND, _RESPONSE.pack(self._id, value, error, flags))

    def give_null(self, number: int | None = None) -> int:
        """Give the caller a descriptor that cannot be written, at `number` if given. Return its number."""
        null = self.keep(os.open(os.devnull, os.O_RDONLY))
        request = _NEW_FILE.pack(self._id, _AT_THIS_NUMBER if number else 0, null, number or 0, os.O_CLOEXEC)
        return int(fcntl.ioctl(self._listener, _ADD_FILE, bytearray(request)))

    def read(self, address: int, size: int) -> bytes:
        data = linux.read_memory(self.thread, address, size)
        if len(data) < size:
            raise OSError(errno.EFAULT, "unreadable memory")
        return data

    def read_path(self, address: int) -> str:
        text, end, _ = linux.read_memory(self.thread, address, _MAX_PATH_BYTES).partition(b"\0")
        if not end:
            raise OSError(errno.EFAULT, "unreadable path")
        return os.fsdecode(text)

    def _proc(self, name: str) -> str:
        with open(f"/proc/{self.thread}/{name}", "rb") as file:
            return os.fsdecode(file.read())

    @cached_property
    def _status(self) -> dict[str, str]:
        lines = (line.partition(":\t") for line in self._proc("status").split("\n"))
        return {name: value for name, _, value in lines}

    @property
    def pid(self) -> int:
        return int(self._status["Tgid"])

    @property
    def umask(self) -> int:
        return int(self._status["Umask"], 8)

    @property
    def cwd(self) -> str:
        return os.readlink(f"/proc/{self.thread}/cwd")

    @property
    def exe(self) -> str:
        return os.readlink(f"/proc/{self.thread}/exe")

    def actor(self) -> Actor:
        parent, session = int(self._status["PPid"]), int(self._proc("sessionid"))
        # In complain mode a label goes on with a program's path, which the caller chose.
        label = fields.label(os.fsencode(self._proc("attr/apparmor/current").partition("//null-")[0].strip()))
        return Actor(self.pid, parent, os.getuid(), session, self.exe, self._proc("comm")[:-1], label)

    def copy_descriptor(self, number: int) -> int:
        process = self.keep(os.pidfd_open(self.pid))
        self.confirm()
        return self.keep(linux.copy_descriptor(process, number))

    def locate(self, path: str, folder: int = linux.AT_FDCWD, flags: int = 0) -> int:
        """Return an O_PATH descriptor for what `path` means to the caller, whose mounts we share."""
        if folder == linux.AT_FDCWD or path.startswith("/"):
            start = self.keep(os.open(f"/proc/{self.thread}/cwd", os.O_PATH))
            self.confirm()
        else:
            start = self.copy_descriptor(folder)
        # Through /proc/PID/root and the like, our right to inspect processes would lead out of the run.
        return self.keep(linux.open_at(start, path, os.O_PATH | flags, linux.RESOLVE_NO_MAGICLINKS))


def path_of(descriptor: int) -> str:
    return os.readlink(f"/proc/self/fd/{descriptor}")
