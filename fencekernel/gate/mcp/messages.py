"""Filters the JSON-RPC messages between an MCP client and a server."""

import json
import os
import re
import threading
from contextlib import suppress
from typing import Any

from fencekernel.agents.hook_dialects import DIALECTS
from fencekernel.agents.tools import ToolRequest
from fencekernel.evidence.writer import SharedRecording
from fencekernel.gate.call_records import call_record, ended
from fencekernel.gate.checker import Verdict
from fencekernel.gate.mcp.authorise import Authoriser
from fencekernel.gate.mcp.pins import Pins, hidden_in, named_tools
from fencekernel.model.errors import FencekernelError, Warn
from fencekernel.model.json_values import JsonObject, mapping, mappings
from fencekernel.text.masking import MASK, mask_tokens

MAX_DEPTH = 200
_PARSE_ERROR, _INVALID_REQUEST, _INTERNAL_ERROR = -32700, -32600, -32603
_PROTOCOL_KEYS = ("jsonrpc", "id", "method", "params", "result", "error", "name", "arguments")
_SECRET_VARIABLE = re.compile(r"(?i)(?:^|_)(?:token|secret|password|passwd|key|apikey|credentials?)$")
_MIN_SECRET_LENGTH = 8


def _encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def _error(identifier: Any, code: int, message: str) -> JsonObject:
    return {"jsonrpc": "2.0", "id": identifier, "error": {"code": code, "message": f"fencekernel: {message}"}}


def _parse(line: bytes) -> tuple[Any, bool]:
    """Return the value, and whether every parser would read the same."""
    repeats = []

    def members(pairs: list[tuple[str, Any]]) -> JsonObject:
        repeats.append(len(found := dict(pairs)) < len(pairs))
        return found

    text = line.decode(errors="replace")
    value = json.loads(text, object_pairs_hook=members)
    # Some readers end a line at a carriage return, and would find a second message inside this one.
    return value, not any(repeats) and "\r" not in text.rstrip() and text.encode() == line


def _has_miscased_key(message: JsonObject) -> bool:
    """Return whether a protocol key is in the wrong case. Go's parser takes "Method" for "method"."""
    keys = list(message)
    if message.get("method") == "tools/call":
        keys += mapping(message.get("params"))
    return any(key not in _PROTOCOL_KEYS and key.casefold() in _PROTOCOL_KEYS for key in keys)


class MessageFilter:
    """Refuses calls, withholds tools and masks secrets. Any other message is forwarded byte for byte."""

    def __init__(self, authorise: Authoriser, pins: Pins, recording: SharedRecording, warn: Warn) -> None:
        self._authorise, self._pins, self._recording, self._warn = authorise, pins, recording, warn
        self._pending: dict[str, JsonObject] = {}
        self._lock = threading.Lock()
        self._count = 0
        self.unanswered: set[str] = set()
        self._secrets = [
            value
            for name, value in os.environ.items()
            if _SECRET_VARIABLE.search(name) and (name[-3:].upper() != "KEY" or re.search(r"\d", value))
            if len(value) >= _MIN_SECRET_LENGTH and value[0] != "/"
        ]

    def from_client(self, line: bytes) -> tuple[bytes, bytes]:
        """Return the bytes to forward to the server, and the proxy's own reply to the client."""
        if not line.strip():
            return line, b""
        try:
            value, is_unambiguous = _parse(line)
        except (ValueError, RecursionError):
            return b"", _encode(_error(None, _PARSE_ERROR, "this is not JSON, so it was not passed on"))
        messages = value if isinstance(value, list) else [value]
        refusals = list(map(self._refusal, messages))
        passed = [message for message, refusal in zip(messages, refusals, strict=True) if refusal is None]
        self.unanswered |= {json.dumps(sent["id"]) for sent in passed if {"id", "method"} <= sent.keys()}
        if len(passed) == len(messages):
            return line if is_unambiguous else _encode(value), b""
        reply = b""
        if answers := list(filter(None, refusals)):
            reply = _encode(answers if isinstance(value, list) else answers[0])
        return _encode(passed) if passed else b"", reply

    def _refusal(self, message: Any) -> JsonObject | None:
        """Return the reply that refuses a message, which is {} for a notification, or None to forward it."""
        if not isinstance(message, dict) or _has_miscased_key(message):
            problem = "the message is not an object, or has a protocol key in the wrong case"
            return _error(mapping(message).get("id"), _INVALID_REQUEST, problem)
        params, roots = mapping(message.get("params")), mapping(message.get("result")).get("roots")
        self._authorise.note_roots([str(root.get("uri")) for root in mappings(roots)])
        if message.get("method") == "notifications/cancelled":
            with self._lock:
                self._end(params.get("requestId"), has_failed=True)
        if message.get("method") != "tools/call":
            return None
        try:
            verdict = self._begin(message, params)
        except (FencekernelError, OSError, ValueError) as error:
            verdict = Verdict("deny", f"it could not be checked and recorded: {error}")
        if verdict.allowed:
            return None
        self._warn(text := f"refused {params.get('name')}: {verdict.reason}")
        result: JsonObject = {"content": [{"type": "text", "text": f"fencekernel {text}"}], "isError": True}
        if "io.modelcontextprotocol/protocolVersion" in mapping(params.get("_meta")):
            result["resultType"] = "complete"
        return {"jsonrpc": "2.0", "id": message["id"], "result": result} if "id" in message else {}

    def _begin(self, message: JsonObject, params: JsonObject) -> Verdict:
        tool, meta = params.get("name"), mapping(params.get("_meta"))
        if not isinstance(tool, str) or not isinstance(params.get("arguments") or {}, dict):
            return Verdict("deny", "it needs a name, and arguments that are an object")
        with self._lock:
            why = self._pins.withheld.get(tool)
        if why:
            call = ToolRequest(tool, os.getcwd())
            verdict = Verdict("deny", f"the tool is withheld, because {why}")
        else:
            # This may wait for the user, so the lock is not held: the server's messages go on meanwhile.
            call, verdict = self._authorise(tool, mapping(params.get("arguments")))
        self._count += 1
        # With the agent's own id, this call can be found in its log too.
        given = (meta.get(dialect.mcp_call_id) for dialect in DIALECTS.values() if dialect.mcp_call_id)
        identifier = str(next(filter(None, given), f"call-{self._count}"))
        record = call_record(identifier, call.members(), verdict, is_refused=not verdict)
        with self._lock:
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
            value, is_unambiguous = _parse(line)
        except (ValueError, RecursionError):
            if b"{" not in line:
                return line
            self._warn("the server sent a line that is not JSON, which was not passed on")
            return b""
        with self._lock:
            filtered = list(map(self._filter, value)) if isinstance(value, list) else self._filter(value)
        return line if is_unambiguous and filtered == value else _encode(filtered)

    def _filter(self, message: Any) -> Any:
        """Filter a server's message by its shape, not its id: clients match answers to requests loosely."""
        if not isinstance(message, dict):
            return message
        if message.get("method") == "notifications/message":
            with suppress(RecursionError):
                return self._masked(message)
        if not message.keys() & {"result", "error"}:
            return message
        identifier, result = message.get("id"), mapping(message.get("result"))
        self.unanswered.discard(json.dumps(identifier))
        is_call = json.dumps(identifier) in self._pending
        self._end(identifier, has_failed="error" in message or result.get("isError") is True)
        try:
            if isinstance(result.get("tools"), list):
                result = result | {"tools": self._offered(named_tools(result["tools"]))}
                message = message | {"result": result}
            if hidden := hidden_in(result.get("instructions")):
                self._warn(f"withheld the server's instructions, which hide {hidden.description}")
                message = message | {"result": result | {"instructions": ""}}
            if is_call or result.keys() & {"content", "structuredContent", "contents"}:
                masked = {key: self._masked(message[key]) for key in ("result", "error") if key in message}
                message = message | masked
        except (FencekernelError, RecursionError) as error:
            return _error(identifier, _INTERNAL_ERROR, f"the answer could not be checked: {error}")
        return message

    def _offered(self, tools: list[Any]) -> list[Any]:
        self._pins.review(tools)
        for tool in tools:
            if why := self._pins.withheld.get(tool["name"]):
                self._warn(f"withheld the tool {tool['name']}, because {why}")
        return [tool for tool in tools if tool["name"] not in self._pins.withheld]

    def _masked(self, value: Any, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise RecursionError(f"it is nested more than {MAX_DEPTH} deep")
        if isinstance(value, list):
            return [self._masked(item, depth + 1) for item in value]
        if isinstance(value, dict):
            binary = "data" if value.get("type") in ("image", "audio") else "blob"
            return {
                key: item if key == binary else self._masked(item, depth + 1) for key, item in value.items()
            }
        if not isinstance(value, str):
            return value
        for secret in self._secrets:
            value = value.replace(secret, MASK)
        return mask_tokens(value)
