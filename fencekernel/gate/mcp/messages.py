"""Looks at the messages of both directions. One that needs no change goes on byte for byte."""

import json
import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fencekernel.agents.hook_dialects import DIALECTS
from fencekernel.agents.tools import ToolRequest
from fencekernel.evidence.writer import SharedRecording
from fencekernel.gate.call_records import call_record, ended
from fencekernel.gate.checker import Verdict
from fencekernel.gate.mcp.authorise import Authoriser
from fencekernel.gate.mcp.pins import Pins, hidden_in
from fencekernel.model.errors import FencekernelError
from fencekernel.model.json_values import JsonObject
from fencekernel.text.masking import MASK, mask_tokens

Message = dict[str, Any]
MAX_DEPTH = 200
_PARSE_ERROR, _INVALID, _INTERNAL = -32700, -32600, -32603
_KEYS = ("jsonrpc", "id", "method", "params", "result", "error", "name", "arguments")
_SECRET_VARIABLE = re.compile(r"(?i)(?:^|_)(?:token|secret|password|passwd|key|apikey|credentials?)$")
_MIN_SECRET_LENGTH = 8


def _encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def _error(identifier: Any, code: int, message: str) -> Message:
    return {"jsonrpc": "2.0", "id": identifier, "error": {"code": code, "message": f"fencekernel: {message}"}}


def _part(message: Any, key: str) -> Message:
    return value if isinstance(message, dict) and isinstance(value := message.get(key), dict) else {}


def _parse(line: bytes) -> tuple[Any, bool]:
    """Return the value, and whether every parser would read the same."""
    repeats = []

    def members(pairs: list[tuple[str, Any]]) -> Message:
        repeats.append(len(found := dict(pairs)) < len(pairs))
        return found

    text = line.decode(errors="replace")
    value = json.loads(text, object_pairs_hook=members)
    # Some readers end a line at a carriage return, and would find a second message inside this one.
    return value, not any(repeats) and "\r" not in text.rstrip() and text.encode() == line


def _has_disguised_key(message: Message) -> bool:
    """Go's parser, for one, takes "Method" for "method"."""
    keys = [*message, *(_part(message, "params") if message.get("method") == "tools/call" else ())]
    return any(key not in _KEYS and key.casefold() in _KEYS for key in keys)


class MessageFilter:
    def __init__(
        self, authorise: Authoriser, pins: Pins, recording: SharedRecording, warn: Callable[[str], None]
    ) -> None:
        self._authorise, self._pins, self._recording, self._warn = authorise, pins, recording, warn
        self._pending: dict[str, JsonObject] = {}
        self._lock = threading.Lock()
        self._count = 0
        self.unanswered: set[str] = set()
        own = (
            value
            for name, value in os.environ.items()
            if _SECRET_VARIABLE.search(name) and (name[-3:].upper() != "KEY" or re.search(r"\d", value))
        )
        self._secrets = [each for each in own if len(each) >= _MIN_SECRET_LENGTH and each[0] != "/"]

    def from_client(self, line: bytes) -> tuple[bytes, bytes]:
        """Return what goes on to the server, and what we answer ourselves."""
        if not line.strip():
            return line, b""
        try:
            value, is_plain = _parse(line)
        except (ValueError, RecursionError):
            return b"", _encode(_error(None, _PARSE_ERROR, "this is not JSON, so it was not passed on"))
        messages = value if isinstance(value, list) else [value]
        with self._lock:
            refusals = [self._refusal(each) for each in messages]
        passed = [each for each, refusal in zip(messages, refusals, strict=True) if refusal is None]
        self.unanswered |= {json.dumps(each["id"]) for each in passed if {"id", "method"} <= each.keys()}
        answers = list(filter(None, refusals))
        if len(passed) == len(messages):
            return line if is_plain else _encode(value), b""
        said = _encode(answers if isinstance(value, list) else answers[0]) if answers else b""
        return _encode(passed) if passed else b"", said

    def _refusal(self, message: Any) -> Message | None:
        """None lets it pass. A notification is refused with an empty answer."""
        if not isinstance(message, dict) or _has_disguised_key(message):
            return _error(
                message.get("id") if isinstance(message, dict) else None, _INVALID, "this is no plain request"
            )
        if isinstance(roots := _part(message, "result").get("roots"), list):
            self._authorise.note_roots([str(each.get("uri")) for each in roots if isinstance(each, dict)])
        if message.get("method") == "notifications/cancelled":
            self._end(_part(message, "params").get("requestId"), has_failed=True)
        if message.get("method") != "tools/call":
            return None
        try:
            verdict = self._begin(message)
        except (FencekernelError, OSError, ValueError) as error:
            verdict = Verdict("deny", f"it could not be checked and recorded: {error}")
        if verdict.allowed:
            return None
        self._warn(text := f"refused {_part(message, 'params').get('name')}: {verdict.reason}")
        result: Message = {"content": [{"type": "text", "text": f"fencekernel {text}"}], "isError": True}
        if "io.modelcontextprotocol/protocolVersion" in _part(_part(message, "params"), "_meta"):
            result["resultType"] = "complete"
        return {"jsonrpc": "2.0", "id": message["id"], "result": result} if "id" in message else {}

    def _begin(self, message: Message) -> Verdict:
        params = _part(message, "params")
        tool, meta = params.get("name"), _part(params, "_meta")
        if not isinstance(tool, str) or not isinstance(params.get("arguments") or {}, dict):
            return Verdict("deny", "it needs a name, and arguments that are an object")
        if why := self._pins.withheld.get(tool):
            call, verdict = (
                ToolRequest(tool, os.getcwd()),
                Verdict("deny", f"the tool is withheld, because {why}"),
            )
        else:
            call, verdict = self._authorise(tool, _part(params, "arguments"))
        self._count += 1
        # With the agent's own id, this call can be found in its log too.
        given = (meta.get(dialect.mcp_call_id) for dialect in DIALECTS.values() if dialect.mcp_call_id)
        identifier = str(next(filter(None, given), f"call-{self._count}"))
        record = call_record(identifier, call.members(), verdict, is_refused=not verdict, is_observed=False)
        self._recording.append(record)
        if verdict.allowed and "id" in message:
            self._pending[json.dumps(message["id"])] = record
        return verdict

    def _end(self, identifier: Any, *, has_failed: bool) -> None:
        if record := self._pending.pop(json.dumps(identifier), None):
            try:
                self._recording.append(ended(record, has_failed=has_failed))
            except FencekernelError as error:
                self._warn(str(error))

    def from_server(self, line: bytes) -> bytes:
        try:
            value, is_plain = _parse(line)
        except (ValueError, RecursionError):
            if b"{" not in line:
                return line
            self._warn("the server sent a line that is not JSON, which was not passed on")
            return b""
        with self._lock:
            screened = (
                [self._answer(each) for each in value] if isinstance(value, list) else self._answer(value)
            )
        return line if is_plain and screened == value else _encode(screened)

    def _answer(self, message: Any) -> Any:
        """It goes by shape, and not by id: clients are lax about which request an answer is for."""
        if isinstance(message, dict) and message.get("method") == "notifications/message":
            with suppress(RecursionError):
                return self._masked(message)
        if not isinstance(message, dict) or not message.keys() & {"result", "error"}:
            return message
        self.unanswered.discard(json.dumps(message.get("id")))
        result = _part(message, "result")
        is_call = json.dumps(message.get("id")) in self._pending
        self._end(message.get("id"), has_failed="error" in message or result.get("isError") is True)
        try:
            if isinstance(result.get("tools"), list):
                message = message | {"result": (result := result | {"tools": self._offered(result["tools"])})}
            if hidden := hidden_in(result.get("instructions")):
                self._warn(f"withheld the server's instructions, which hide {hidden.description}")
                message = message | {"result": result | {"instructions": ""}}
            if is_call or result.keys() & {"content", "structuredContent", "contents"}:
                message = message | {
                    key: self._masked(message[key]) for key in ("result", "error") if key in message
                }
        except (FencekernelError, RecursionError) as error:
            return _error(message.get("id"), _INTERNAL, f"the answer could not be checked: {error}")
        return message

    def _offered(self, tools: list[Any]) -> list[Any]:
        named = [each for each in tools if isinstance(each, dict) and isinstance(each.get("name"), str)]
        self._pins.review(named)
        for name in (each["name"] for each in named if each["name"] in self._pins.withheld):
            self._warn(f"withheld the tool {name}, because {self._pins.withheld[name]}")
        return [each for each in named if each["name"] not in self._pins.withheld]

    def _masked(self, value: Any, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise RecursionError(f"it is nested more than {MAX_DEPTH} deep")
        if isinstance(value, list):
            return [self._masked(each, depth + 1) for each in value]
        if isinstance(value, dict):
            binary = "data" if value.get("type") in ("image", "audio") else "blob"
            return {
                key: each if key == binary else self._masked(each, depth + 1) for key, each in value.items()
            }
        if not isinstance(value, str):
            return value
        for secret in self._secrets:
            value = value.replace(secret, MASK)
        return mask_tokens(value)
