"""Reads and writes JSON-RPC messages as lines, and deals with those that are over the limit."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from fencekernel.model.json_values import JsonObject

MAX_MESSAGE_BYTES = 64 << 20
PARSE_ERROR, INVALID_REQUEST, NO_SUCH_METHOD, INVALID_PARAMS, INTERNAL_ERROR = (
    -32700,
    *range(-32600, -32604, -1),
)
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
_KEPT_BYTES = 4096
_MEMBER = rb'\s*"\w+"\s*:\s*(?:"(?:[^"\\]|\\.)*"|[\w.+-]+)\s*'
_FIRST_MEMBERS = re.compile(rb"\s*\{((?:%b,)*)" % _MEMBER)
_LAST_MEMBERS = re.compile(rb"((?:,%b)*)\}\s*\Z" % _MEMBER)


def encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def error_reply(identifier: Any, code: int, message: str) -> JsonObject:
    return {"jsonrpc": "2.0", "id": identifier, "error": {"code": code, "message": f"fencekernel: {message}"}}


class Oversized(NamedTuple):
    """What is known of a message that is too large to read: the plain members at its two ends."""

    members: JsonObject

    @property
    def problem(self) -> str:
        return f"a message of more than {MAX_MESSAGE_BYTES >> 20} MB was not passed on"

    @property
    def error(self) -> JsonObject:
        """The error for whoever waits on it: a request's sender, or an answer's receiver."""
        code = INVALID_REQUEST if "method" in self.members else INTERNAL_ERROR
        return error_reply(self.members.get("id"), code, self.problem)


def _members_at_ends(head: bytes, tail: bytes) -> JsonObject:
    first, last = _FIRST_MEMBERS.match(head), _LAST_MEMBERS.search(tail)
    texts = (found[1].strip(b",") for found in (first, last) if found)
    try:
        return dict(json.loads(b"{%b}" % b",".join(filter(None, texts))))
    except ValueError:
        return {}


def read_lines(stream: IO[bytes]) -> Iterator[bytes | Oversized]:
    while line := stream.readline(MAX_MESSAGE_BYTES):
        if len(line) < MAX_MESSAGE_BYTES or line.endswith(b"\n"):
            yield line
            continue
        head, tail = line[:_KEPT_BYTES], line[-_KEPT_BYTES:]
        while line and not line.endswith(b"\n"):
            line = stream.readline(MAX_MESSAGE_BYTES)
            tail = (tail + line[-_KEPT_BYTES:])[-_KEPT_BYTES:]
        yield Oversized(_members_at_ends(head, tail))
