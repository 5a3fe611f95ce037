"""Reads AppArmor's own records."""

import re
from typing import Literal

from fencekernel.model.event import Actor, AppArmorRecord, AuditedAccess
from fencekernel.telemetry.audit import fields
from fencekernel.text.display import from_bytes

_OUTCOMES: dict[bytes, Literal["denied", "would-deny"]] = {
    b"DENIED": "denied",
    b"KILLED": "denied",
    b"ALLOWED": "would-deny",
    b"APPARMOR_DENIED": "denied",
    b"APPARMOR_ALLOWED": "would-deny",
    b"REJECTING": "denied",
    b"PERMITTING": "would-deny",
}
# Before Linux 2.6.24 the record was a sentence.
_SENTENCE = re.compile(
    rb"(REJECTING|PERMITTING) (?:(\w{1,8}) access to (\S{1,4096}) )?"
    rb"(?:.{0,4096}?\(([^()]{0,16})\((\d{1,10})\) profile \S{1,4096} active ([^)]{1,4096})\))?"
)


def is_apparmor(record_type: bytes, body: bytes) -> bool:
    """Return whether AppArmor wrote the record. SELinux writes AVC records too."""
    return record_type.startswith(b"APPARMOR") or (record_type == b"AVC" and body.startswith(b"apparmor="))


def read_record(record_type: bytes, body: bytes) -> tuple[AppArmorRecord | AuditedAccess | None, Actor]:
    """Return the denial or audited access in a record, and what it says of the process."""
    if sentence := _SENTENCE.match(body):
        mask, name, comm, pid, active = (from_bytes(part) if part else None for part in sentence.groups()[1:])
        record = AppArmorRecord(_OUTCOMES[sentence[1]], None, active, name, mask, mask)
        return record, Actor(pid=int(pid) if pid else None, comm=comm, label=active)

    found = fields.parse(fields.split_tail(body)[0])
    profile = fields.string(found.get(b"profile") or found.get(b"label"))
    actor = Actor(
        pid=fields.identifier(found.get(b"pid")),
        ppid=fields.identifier(found.get(b"parent")),
        uid=fields.identifier(found.get(b"fsuid")),
        comm=fields.string(found.get(b"comm")),
        label=profile,
    )
    operation, name = fields.word(found.get(b"operation")), fields.string(found.get(b"name"))
    requested = fields.word(found.get(b"requested_mask") or found.get(b"requested"))
    mode = found.get(b"apparmor", record_type).strip(b'"')
    if mode == b"AUDIT":
        return AuditedAccess(operation or "", name, requested or ""), actor
    if mode not in _OUTCOMES:
        return None, actor
    record = AppArmorRecord(
        _OUTCOMES[mode],
        operation,
        profile,
        name,
        requested,
        denied=fields.word(found.get(b"denied_mask") or found.get(b"denied")),
        target=fields.string(found.get(b"target") or found.get(b"name2")),
        peer=fields.string(found.get(b"peer")),
        family=fields.word(found.get(b"family")),
        sock_type=fields.word(found.get(b"sock_type")),
        capability=fields.word(found.get(b"capname")),
        signal=fields.word(found.get(b"signal")),
        info=fields.word(found.get(b"info")),
    )
    return record, actor
