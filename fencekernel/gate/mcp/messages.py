"""Filters the JSON-RPC messages between an MCP client and a server."""

import json
import os
import threading
from typing import Any

from fencekernel.agents.hook_dialects import DIALECTS
from fencekernel.agents.tools import ToolRequest
from fencekernel.evidence.writer import SharedRecording
from fencekernel.gate.authorise import Authoriser
from fencekernel.gate.call_records import call_record
from fencekernel.gate.checker import Verdict
from fencekernel.gate.mcp.framing import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    INVALID_REQUEST,
    PARSE_ERROR,
    VERSION_KEY,
    Oversized,
    encode,
    error_reply,
)
from fencekernel.gate.mcp.open_requests import OpenRequests
from fencekernel.gate.mcp.pins import Pins, hidden_in, named_tools
from fencekernel.gate.mcp.secrets import SecretMasker
from fencekernel.model.errors import FencekernelError, Warn
from fencekernel.model.json_values import JsonObject, mapping, mappings

_PROTOCOL_KEYS = ("jsonrpc", "id", "method", "params", "result", "error", "name", "arguments", "uri")
_CALL, _READ = "tools/call", "resources/read"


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
    if message.get("method") in (_CALL, _READ):
        keys += mapping(message.get("params"))
    return any(key not in _PROTOCOL_KEYS and key.casefold() in _PROTOCOL_KEYS for key in keys)


class MessageFilter:
    """Refuses calls, withholds tools and masks secrets. Any other message is forwarded byte for byte."""

    def __init__(self, authorise: Authoriser, pins: Pins, recording: SharedRecording, warn: Warn) -> None:
        self._authorise, self._pins, self._recording, self._warn = authorise, pins, recording, warn
        self._lock = threading.Lock()
        self._count = 0
        self._open, self._masker = OpenRequests(recording, warn), SecretMasker(os.environ)

    @property
    def awaits_answers(self) -> bool:
        return bool(self._open.unanswered)

    def from_client(self, line: bytes | Oversized) -> tuple[bytes, bytes]:
        """Return the bytes to forward to the server, and the proxy's own reply to the client."""
        if isinstance(line, Oversized):
            return self._oversized(line)
        if not line.strip():
            return line, b""
        try:
            value, is_unambiguous = _parse(line)
        except (ValueError, RecursionError):
            return b"", encode(error_reply(None, PARSE_ERROR, "this is not JSON, so it was not passed on"))
        messages = value if isinstance(value, list) else [value]
        refusals = list(map(self._refusal, messages))
        passed = [message for message, refusal in zip(messages, refusals, strict=True) if refusal is None]
        with self._lock:
            for message in passed:
                self._open.sent(message)
        if len(passed) == len(messages):
            return line if is_unambiguous else encode(value), b""
        reply = b""
        if answers := list(filter(None, refusals)):
            reply = encode(answers if isinstance(value, list) else answers[0])
        return encode(passed) if passed else b"", reply

    def _refusal(self, message: Any) -> JsonObject | None:
        """Return the reply that refuses a message, which is {} for a notification, or None to forward it."""
        if not isinstance(message, dict) or _has_miscased_key(message):
            problem = "the message is not an object, or has a protocol key in the wrong case"
            return error_reply(mapping(message).get("id"), INVALID_REQUEST, problem)
        method, params = message.get("method"), mapping(message.get("params"))
        # Since 2026-07-28, roots come with the request that needs them.
        for answer in (message.get("result"), *mapping(params.get("inputResponses")).values()):
            self._authorise.note_roots(
                [str(root.get("uri")) for root in mappings(mapping(answer).get("roots"))]
            )
        if method not in (_CALL, _READ):
            return None
        try:
            verdict = self._begin(message, params)
        except (FencekernelError, OSError, ValueError) as error:
            verdict = Verdict("deny", f"it could not be checked and recorded: {error}")
        if verdict.allowed:
            return None
        self._warn(text := f"refused {params.get('name') if method == _CALL else method}: {verdict.reason}")
        if "id" not in message:
            return {}
        if method == _READ:
            return error_reply(message["id"], INVALID_PARAMS, text)
        result: JsonObject = {"content": [{"type": "text", "text": f"fencekernel {text}"}], "isError": True}
        if VERSION_KEY in mapping(params.get("_meta")):
            result["resultType"] = "complete"
        return {"jsonrpc": "2.0", "id": message["id"], "result": result}

    def _decide_call(self, params: JsonObject) -> tuple[ToolRequest, Verdict]:
        tool = params.get("name")
        if not isinstance(tool, str) or not isinstance(params.get("arguments") or {}, dict):
            raise ValueError("it needs a name, and arguments that are an object")
        with self._lock:
            why = self._pins.withheld.get(tool)
        if why:
            return ToolRequest(tool, os.getcwd()), Verdict("deny", f"the tool is withheld, because {why}")
        # This may wait for the user, so the lock is not held: the server's messages go on meanwhile.
        return self._authorise(tool, mapping(params.get("arguments")))

    def _begin(self, message: JsonObject, params: JsonObject) -> Verdict:
        is_call, meta = message["method"] == _CALL, mapping(params.get("_meta"))
        decided = (
            self._decide_call(params) if is_call else self._authorise.resource(_READ, str(params.get("uri")))
        )
        if decided is None:
            return Verdict("allow")
        call, verdict = decided
        self._count += 1
        # With the agent's own id, this call can be found in its log too.
        given = (meta.get(dialect.mcp_call_id) for dialect in DIALECTS.values() if dialect.mcp_call_id)
        identifier = str(next(filter(None, given), f"call-{self._count}"))
        record = call_record(identifier, call.members(), verdict, is_refused=not verdict)
        with self._lock:
            self._recording.append(record)
            if verdict.allowed and "id" in message:
                self._open.begin_call(message["id"], record)
        return verdict

    def _oversized(self, message: Oversized) -> tuple[bytes, bytes]:
        """Return an error for the receiver of an answer, or else for the sender of a request."""
        self._warn(message.problem)
        if "method" not in message.members and "id" in message.members:
            return encode(message.error), b""
        is_notification = "id" not in message.members and "notifications/" in str(
            message.members.get("method")
        )
        return b"", b"" if is_notification else encode(message.error)

    def from_server(self, line: bytes | Oversized) -> tuple[bytes, bytes]:
        """Return the bytes to forward to the client, and the proxy's own reply to the server."""
        if isinstance(line, Oversized):
            with self._lock:
                waiting = list(self._open.unanswered)
            # An answer whose id cannot be seen is taken to be for the only request that waits.
            if not line.members.keys() & {"id", "method"} and len(waiting) == 1:
                line.members["id"] = json.loads(waiting[0])
            passed, reply = self._oversized(line)
            return self.from_server(passed)[0], reply if "id" in line.members else b""
        try:
            value, is_unambiguous = _parse(line)
        except (ValueError, RecursionError):
            if b"{" not in line:
                return line, b""
            self._warn("the server sent a line that is not JSON, which was not passed on")
            return b"", b""
        with self._lock:
            filtered = list(map(self._filter, value)) if isinstance(value, list) else self._filter(value)
        # A request that could not be checked has become an error, which is for the server.
        if "method" in mapping(value) and "method" not in filtered:
            return b"", encode(filtered) if "id" in value else b""
        return line if is_unambiguous and filtered == value else encode(filtered), b""

    def _filter(self, message: Any) -> Any:
        """Filter a server's message by its shape, not its id: clients match answers to requests loosely."""
        if not isinstance(message, dict):
            return message
        result, is_answer = mapping(message.get("result")), bool(message.keys() & {"result", "error"})
        if is_answer:
            self._open.answered(message)
        elif str(message.get("method")).startswith("notifications/tasks"):
            self._open.task_changed(mapping(message.get("params")))
        try:
            if isinstance(result.get("tools"), list):
                result = result | {"tools": self._offered(named_tools(result["tools"]))}
                message = message | {"result": result}
            if hidden := hidden_in(result.get("instructions")):
                self._warn(f"withheld the server's instructions, which hide {hidden.description}")
                message = message | {"result": result | {"instructions": ""}}
            return self._masker.in_message(message)
        except (FencekernelError, RecursionError) as error:
            problem = f"the server's message could not be checked: {error}"
            return error_reply(message.get("id"), INTERNAL_ERROR, problem)

    def _offered(self, tools: list[Any]) -> list[Any]:
        self._pins.review(tools)
        for tool in tools:
            if why := self._pins.withheld.get(tool["name"]):
                self._warn(f"withheld the tool {tool['name']}, because {why}")
        return [tool for tool in tools if tool["name"] not in self._pins.withheld]
