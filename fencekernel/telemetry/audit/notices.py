"""Writes and reads the audit messages in which root says what a run did that the kernel cannot see.

They tell of a run's start and end, of each request to its proxy, and of each change to a policy.
"""

from fencekernel.model.json_values import JsonObject
from fencekernel.telemetry.audit import fields
from fencekernel.telemetry.audit.supervised import encode_text

_START = b"op=fencekernel-notice "
_NUMBERS = ("started", "given", "expires", "asked")
_INTEGERS = ("owner", "client", "exit_status")
_FLAGS = ("once", "trusted", "by_root")


def encode(notice: JsonObject) -> bytes:
    """`notice` has `kind` and `label`. Its other values are texts, but for the keys listed above."""
    given = {name: value for name, value in notice.items() if value is not None and value is not False}
    words = [b"%s=%s" % (name.encode(), encode_text(str(value))) for name, value in given.items()]
    return _START + b" ".join(words) + b" res=success"


def decode(body: bytes) -> JsonObject | None:
    """Return the notice in a TRUSTED_APP record, if it has one and root sent it."""
    head, _, message = fields.split_tail(body)[0].partition(b" msg='")
    if not message.startswith(_START) or fields.parse(head).get(b"uid") != b"0":
        return None
    found = fields.parse(message.removeprefix(_START))
    notice: JsonObject = {name.decode(): fields.string(value) for name, value in found.items()}
    try:
        for names, kind in ((_NUMBERS, float), (_INTEGERS, int), (_FLAGS, bool)):
            notice |= {name: kind(notice[name]) for name in names if name in notice}
    except (TypeError, ValueError):
        return None
    return notice if notice.get("kind") and notice.get("label") else None
