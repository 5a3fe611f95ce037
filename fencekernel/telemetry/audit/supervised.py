"""Writes and reads the audit message for a call that `run`'s supervisor carried out for a process.

The kernel logs nothing of such a call under that process. Only a holder of CAP_AUDIT_WRITE can send one.
"""

import errno
import os
import re
from typing import get_args

from fencekernel.model.event import Event, EventKind, Refusal, RefusalKind
from fencekernel.telemetry.audit import fields

RECORD_TYPE = "TRUSTED_APP"
_START = b"op=fencekernel-supervisor "
# The kernel cuts a message at 8,560 bytes, and hex doubles each of these.
_MAX_TEXT_BYTES = 800
_PENDING = (-errno.EINPROGRESS, -errno.EALREADY, -errno.EINTR)


def encode_text(value: str | None) -> bytes:
    data = os.fsencode(value or "")[:_MAX_TEXT_BYTES]
    return b'"%s"' % data if re.fullmatch(rb"[\w./:@+-]*", data) else data.hex().upper().encode()


def encode(event: Event) -> bytes:
    actor, refusal = event.actor, event.refusal
    numbers = {"exit": event.result, "ppid": actor.ppid, "pid": actor.pid, "uid": actor.uid, "ses": actor.ses}
    texts = {"kind": event.kind, "syscall": event.syscall, "comm": actor.comm, "exe": actor.exe}
    texts |= {"cwd": event.cwd, "name": event.path or event.address, "target": event.target}
    if refusal:
        texts |= {"refusal": refusal.kind, "why": refusal.message}
    words = [b"%s=%d" % (name.encode(), number or 0) for name, number in numbers.items()]
    words += [b"%s=%s" % (name.encode(), encode_text(text)) for name, text in texts.items() if text]
    outcome = b"failed" if (event.result or 0) < 0 else b"success"
    return _START + b" ".join(words) + b" subj=%s res=%s" % (os.fsencode(actor.label or "?"), outcome)


def read_into(event: Event, body: bytes) -> None:
    """Make `event` that of the supervised process, if its record is one of ours."""
    message = fields.split_tail(body)[0].partition(b" msg='")[2]
    if not message.startswith(_START):
        return
    found = fields.parse(message)

    def text(name: str) -> str | None:
        return fields.string(found.get(name.encode()))

    event.actor, event.syscall, event.cwd = fields.actor(message), text("syscall"), text("cwd")
    event.kind = next((kind for kind in get_args(EventKind) if kind == text("kind")), "other")
    event.result, event.target = fields.number(found.get(b"exit")), text("target")
    if event.kind == "connect":
        event.address = text("name")
    else:
        event.path, event.access = text("name"), "write" if event.kind == "open" else None
    if text("refusal"):
        kinds: tuple[RefusalKind, ...] = get_args(RefusalKind)
        refused: RefusalKind = next((known for known in kinds if known == text("refusal")), "recorded")
        event.outcome, event.refusal = "denied", Refusal(refused, text("why") or "")
    elif event.result in _PENDING:
        event.outcome = "pending"
    else:
        event.outcome = "failed" if (event.result or 0) < 0 else "ok"
