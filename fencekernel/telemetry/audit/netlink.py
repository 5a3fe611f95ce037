"""Talks to the kernel's audit system: its multicast group, counters and rules."""

import errno
import os
import socket
import struct
from collections.abc import Container, Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from fencekernel.model.errors import FencekernelError, reason_for
from fencekernel.telemetry import procfs
from fencekernel.telemetry.audit.log_formats import TYPE_NAMES
from fencekernel.text.display import from_bytes

WANTED_BUFFER = 64 << 20
_NETLINK_AUDIT, _READ_LOG_GROUP, _SO_RCVBUFFORCE = 9, 1, 33
_ERROR, _DONE, _GET, _DELETE_RULE, _LIST_RULES = 2, 3, 1000, 1012, 1013
_REQUEST, _ACKNOWLEDGE = 1, 4
_TRUSTED_APP = 1121
_HEADER = struct.Struct("=IHHII")
_RULE = struct.Struct("=3I64I64I64I64II")
_FIRST_PASSED_DESCRIPTOR = 3
# linux/audit.h. The value of a field that holds text is its length.
_FIELDS = {
    0: "pid", 1: "uid", 2: "euid", 9: "auid", 11: "arch", 14: "subj_role", 25: "sessionid", 103: "exit",
    104: "success", 105: "path", 106: "perm", 107: "dir", 210: "key",
}  # fmt: skip
_TEXT_FIELDS = {13, 14, 15, 16, 17, 19, 20, 21, 22, 23, 105, 107, 112, 210}
_EQUAL, _GREATER, _LESS = 0x40000000, 0x20000000, 0x10000000
_NOT_EQUAL = _GREATER | _LESS
_LISTS = {1: "task", 4: "exit"}


class AuditStatus(NamedTuple):
    """The kernel's audit settings and counters, as `auditctl -s` shows them."""

    enabled: int
    failure: int
    pid: int
    rate_limit: int
    backlog_limit: int
    lost: int
    backlog: int


class Condition(NamedTuple):
    """One `-F` comparison of an audit rule."""

    field: str
    operator: int
    value: int | str

    def admits(self, value: int | str) -> bool:
        if value == self.value:
            return bool(self.operator & _EQUAL)
        if isinstance(value, int) and isinstance(self.value, int):
            return bool(self.operator & (_GREATER if value > self.value else _LESS))
        return self.operator == _NOT_EQUAL


class AuditRule(NamedTuple):
    """An audit rule that is loaded in the kernel."""

    list: str
    always: bool
    # A bit for each syscall.
    syscalls: int
    conditions: tuple[Condition, ...]

    @property
    def key(self) -> str:
        return next((str(test.value) for test in self.conditions if test.field == "key"), "")


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_AUDIT)


def listen() -> socket.socket:
    """Join the multicast group, or take systemd's socket, whose buffer only root may ask for."""
    if os.environ.get("LISTEN_PID") == str(os.getpid()):
        passed = socket.socket(fileno=_FIRST_PASSED_DESCRIPTOR)
        if (passed.family, passed.proto) == (socket.AF_NETLINK, _NETLINK_AUDIT):
            return passed
        passed.detach()
    # In another network namespace, joining succeeds but no record arrives.
    if procfs.link(1, "ns/net") not in (None, procfs.link("self", "ns/net")):
        raise FencekernelError("audit records do not reach this network namespace", hint="run it on the host")
    try:
        link = new_socket()
        link.bind((0, _READ_LOG_GROUP))
    except OSError as error:
        hint = "it needs CAP_AUDIT_READ, outside any container: run it with sudo"
        raise FencekernelError(f"cannot join the audit group: {reason_for(error)}", hint=hint) from None
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, WANTED_BUFFER)
    with suppress(PermissionError):
        link.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, WANTED_BUFFER)
    return link


@cache
def _line_prefix(packed_type: bytes) -> bytes:
    (kind,) = struct.unpack("=H", packed_type)
    return f"type={TYPE_NAMES.get(kind) or f'UNKNOWN[{kind}]'} msg=".encode()


def receive_line(link: socket.socket) -> bytes:
    """Return one record as auditd would log it. Anyone but the kernel is ignored."""
    data, (sender, _) = link.recvfrom(1 << 14)
    if sender:
        return b""
    # A user-space record may hold a line break, and must not pass for two.
    return _line_prefix(data[4:6]) + data[_HEADER.size :].rstrip(b"\0").replace(b"\n", b" ") + b"\n"


def _request(kind: int, body: bytes = b"") -> Iterator[bytes]:
    """Yield the kernel's answers. A request with a body is only acknowledged."""
    with new_socket() as link:
        link.settimeout(2)
        flags = _REQUEST | (_ACKNOWLEDGE if body else 0)
        link.sendto(_HEADER.pack(_HEADER.size + len(body), kind, flags, 1, 0) + body, (0, 0))
        while True:
            data, (sender, _) = link.recvfrom(1 << 16)
            answer = None if sender else _HEADER.unpack_from(data)[1]
            if answer == _DONE:
                return
            if answer == _ERROR:
                number = -struct.unpack_from("=i", data, _HEADER.size)[0]
                if body and not number:
                    return
                raise OSError(number or errno.EPROTO, os.strerror(number or errno.EPROTO))
            if answer == kind:
                yield data[_HEADER.size :]


def send_message(link: socket.socket, text: bytes) -> None:
    """Add a TRUSTED_APP record to the audit log. This needs CAP_AUDIT_WRITE."""
    link.sendto(
        _HEADER.pack(_HEADER.size + len(text) + 1, _TRUSTED_APP, _REQUEST, 0, 0) + text + b"\0", (0, 0)
    )


def status() -> AuditStatus | None:
    """Return the audit status, or None without CAP_AUDIT_CONTROL."""
    try:
        return AuditStatus(*struct.unpack_from("=7I", next(_request(_GET)), 4))
    except OSError:
        return None


def rules() -> list[AuditRule] | None:
    try:
        return [read_rule(data) for data in _request(_LIST_RULES)]
    except OSError:
        return None


def remove_rules(keys: Container[str]) -> None:
    """Remove the rules that have exactly one of these keys. This needs CAP_AUDIT_CONTROL."""
    try:
        for data in list(_request(_LIST_RULES)):
            if read_rule(data).key in keys:
                list(_request(_DELETE_RULE, data))
    except OSError as error:
        raise FencekernelError(f"cannot remove the audit rules: {reason_for(error)}") from None


def read_rule(data: bytes) -> AuditRule:
    flags, action, count, *words, _ = _RULE.unpack_from(data)
    texts, conditions = data[_RULE.size :], []
    for field, number, operator in list(zip(words[64:128], words[128:192], words[192:], strict=True))[:count]:
        value: int | str = number
        if field in _TEXT_FIELDS:
            value, texts = from_bytes(texts[:number]), texts[number:]
        conditions.append(Condition(_FIELDS.get(field, str(field)), operator, value))
    syscalls = sum(word << 32 * index for index, word in enumerate(words[:64]))
    return AuditRule(_LISTS.get(flags & 0xF, "other"), action != 0, syscalls, tuple(conditions))
