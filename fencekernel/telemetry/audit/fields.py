"""Reads the `key=value` fields of one audit record."""

import re
from binascii import Error as HexError
from binascii import unhexlify
from collections.abc import Set
from functools import lru_cache

from fencekernel.model.event import Actor
from fencekernel.text.display import from_bytes

_FIELD = re.compile(rb"""(?<![^ ])([a-z][\w-]{0,31})=("[^"]*"|[^ ]*)""")
# The enriched tail starts at 0x1D, or at whatever syslog or a paste has left of it.
_TAIL = re.compile(rb"\x1d|#035[A-Z]|(?:ARCH|OLD-AUID|[AO]?UID)=")
_QUOTED_OR_TAIL = re.compile(rb'"[^"]*"|(' + _TAIL.pattern + rb")")
_USER_NAME = re.compile(rb'(?<![A-Z])UID="([^"]*)"')
# A label is written bare and may hold spaces, so only the next known key ends it.
_SUBJECT = re.compile(rb"(?<![^ ])subj=(.*?)(?: (?:key|res|msg|op|comm|old-auid|old|auid|sig|tty|pid)=|$)")
_MODE = re.compile(r" \((?:enforce|complain|kill|mixed|unconfined|user|prompt)\)$")
_PIDS = re.compile(rb"ppid=(\d{1,9}) pid=(\d{1,9}) ")
_ABSENT = (b"(null)", b"(none)", b"?", b"")
_UNSET = 4294967295


def split_tail(body: bytes) -> tuple[bytes, bytes]:
    """Split a record into what the kernel wrote and what auditd added."""
    kernel, separator, tail = body.partition(b"\x1d")
    if not separator and (b"ID=" in body or b"ARCH=" in body or b"#035" in body):
        for match in _QUOTED_OR_TAIL.finditer(body):
            if match[1]:
                return body[: match.start()], body[match.start() :]
    return kernel, tail


def parse(body: bytes) -> dict[bytes, bytes]:
    """Return the fields as written. The first of a repeated key wins, so later text cannot replace it."""
    return dict(reversed(_FIELD.findall(body)))


def string_bytes(value: bytes) -> bytes:
    if value[:1] == b'"':
        return value.strip(b'"')
    try:
        return unhexlify(value)
    except HexError:
        return value


def string(value: bytes | None) -> str | None:
    """Decode a field that the kernel quotes, or else writes in hex."""
    if value is None or value in _ABSENT:
        return None
    return from_bytes(string_bytes(value))


def word(value: bytes | None) -> str | None:
    """Decode a field that is never hex."""
    return from_bytes(value.strip(b'"')) if value else None


def number(value: bytes | None, base: int = 10) -> int | None:
    if not value or len(value) > 24:
        return None
    try:
        return int(value, base)
    except ValueError:
        return None


def identifier(value: bytes | None) -> int | None:
    found = number(value)
    return None if found is None or found < 0 or found == _UNSET else found


def label(value: bytes) -> str | None:
    """Return the profile in any of the forms of `subj=`, without its mode."""
    text = _MODE.sub("", from_bytes(value).strip(' "').removeprefix("="))
    if text == "_unconfined":
        return "unconfined"
    return None if text in ("", "?") else text


def profiles_in(text: str | None) -> set[str]:
    """Return the names that match a label: itself, each profile stacked in it, and their parents."""
    stacked = text.split("//&") if text else []
    return {text or "", *stacked, *(profile.partition("//")[0] for profile in stacked)} - {""}


def _actor(body: bytes) -> Actor:
    kernel, tail = split_tail(body)
    fields = parse(kernel)
    subject = _SUBJECT.search(kernel)
    user = _USER_NAME.search(tail)
    return Actor(
        pid=identifier(fields.get(b"pid")),
        ppid=identifier(fields.get(b"ppid")),
        uid=identifier(fields.get(b"uid")),
        ses=identifier(fields.get(b"ses")),
        exe=string(fields.get(b"exe")),
        comm=string(fields.get(b"comm")),
        label=label(subject[1]) if subject else None,
        user=from_bytes(user[1]) if user else None,
    )


_cached_rest = lru_cache(maxsize=2048)(_actor)


@lru_cache(maxsize=2048)
def _cached_actor(body: bytes) -> Actor:
    # Processes that run the same program differ only in their pids.
    if pids := _PIDS.match(body):
        return Actor(int(pids[2]), int(pids[1]), *_cached_rest(body[pids.end() :])[2:])
    return _actor(body)


def actor(body: bytes) -> Actor:
    """Return the process that a record describes. A process repeats this text on each of its records."""
    return _cached_actor(body) if len(body) < 2048 else _actor(body)


def profile_among(label: str | None, profiles: Set[str]) -> str | None:
    """Return the one of `profiles` that a label is under, if any."""
    return label if label in profiles else min(profiles_in(label) & profiles, default=None)
