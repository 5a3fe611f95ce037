"""Reads AppArmor's own records."""

import re
from typing import Literal, NamedTuple

from fencekernel.model.event import Actor, AppArmorRecord
from fencekernel.telemetry.audit import fields
from fencekernel.text.masking import from_bytes

_OUTCOMES: dict[bytes, Literal["denied", "would-deny"]] = {
    b"DENIED": "denied",
    b"KILLED": "denied",
    b"ALLOWED": "would-deny",
    b"APPARMOR_DENIED": "denied",
    b"APPARMOR_ALLOWED": "would-deny",
    b"REJECTING": "denied",
    b"PERMITTING": "would-deny",
}
_AUDITED = re.compile(rb'\ntype=AVC msg=audit\([\d.:]+\): (apparmor="AUDIT" .*)')
# Before Linux 2.6.24 the record was a sentence.
_SENTENCE = re.compile(
    rb"(REJECTING|PERMITTING) (?:(\w{1,8}) access to (\S{1,4096}) )?"
    rb"(?:.{0,4096}?\(([^()]{0,16})\((\d{1,10})\) profile \S{1,4096} active ([^)]{1,4096})\))?"
)


def is_apparmor(record_type: bytes, body: bytes) -> bool:
    """SELinux writes AVC records too."""
    return record_type.startswith(b"APPARMOR") or (record_type == b"AVC" and body.startswith(b"apparmor="))


def read_record(record_type: bytes, body: bytes) -> tuple[AppArmorRecord | None, Actor]:
    """Return the refusal in a record, if it is one, and the little that it says of the process."""
    if sentence := _SENTENCE.match(body):
        verb, mask, name, comm, pid, active = (
            from_bytes(part) if part else None for part in sentence.groups()
        )
        verdict = AppArmorRecord(_OUTCOMES[str(verb).encode()], None, active, name, mask, mask)
        return verdict, Actor(pid=int(pid) if pid else None, comm=comm, label=active)

    found = fields.parse(fields.split_tail(body)[0])
    profile = fields.string(found.get(b"profile") or found.get(b"label"))
    actor = Actor(
        pid=fields.identifier(found.get(b"pid")),
        ppid=fields.identifier(found.get(b"parent")),
        uid=fields.identifier(found.get(b"fsuid")),
        comm=fields.string(found.get(b"comm")),
        label=profile,
    )
    outcome = _OUTCOMES.get(found.get(b"apparmor", record_type).strip(b'"'))
    if outcome is None:
        return None, actor
    verdict = AppArmorRecord(
        outcome,
        operation=fields.word(found.get(b"operation")),
        profile=profile,
        name=fields.string(found.get(b"name")),
        requested=fields.word(found.get(b"requested_mask") or found.get(b"requested")),
        denied=fields.word(found.get(b"denied_mask") or found.get(b"denied")),
        target=fields.string(found.get(b"target") or found.get(b"name2")),
        peer=fields.string(found.get(b"peer")),
        family=fields.word(found.get(b"family")),
        sock_type=fields.word(found.get(b"sock_type")),
        capability=fields.word(found.get(b"capname")),
        signal=fields.word(found.get(b"signal")),
        info=fields.word(found.get(b"info")),
    )
    return verdict, actor


class AuditedAccess(NamedTuple):
    """Something that an `audit` rule of the profile allowed. The name has its links resolved."""

    operation: str
    name: str | None
    requested: str


def audited_uses(records: bytes) -> list[AuditedAccess]:
    parsed = (fields.parse(fields.split_tail(body)[0]) for body in _AUDITED.findall(records))
    return [
        AuditedAccess(
            fields.word(found.get(b"operation")) or "",
            fields.string(found.get(b"name")),
            fields.word(found.get(b"requested_mask") or found.get(b"requested")) or "",
        )
        for found in parsed
    ]
