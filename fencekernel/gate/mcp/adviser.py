"""`mcp-server`: an MCP server whose one tool says whether the manifest allows a request. It runs nothing."""

import json
import os
from typing import IO, Any, get_args

from fencekernel import __version__
from fencekernel.agents.tools import ToolRequest, request_from_arguments
from fencekernel.gate.authorise import Authoriser
from fencekernel.gate.checker import Verdict
from fencekernel.gate.in_force import PolicySource
from fencekernel.gate.live_checker import LiveChecker
from fencekernel.gate.mcp import framing
from fencekernel.gate.mcp.framing import VERSION_KEY, Oversized, encode, error_reply, read_lines
from fencekernel.gate.toolmap import ACTIONS, read_tool_map
from fencekernel.model.errors import FencekernelError
from fencekernel.model.json_values import JsonObject, mapping
from fencekernel.model.paths import default_state
from fencekernel.policy.decide import Action
from fencekernel.policy.options import ManifestOptions
from fencekernel.system.users import local_home

_HANDSHAKE_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
_CURRENT_VERSION = "2026-07-28"
_ABOUT = {"name": "fencekernel", "version": __version__}
_DECISIONS = {"allow": "allow", "ask": "ask", "deny": "block"}
_ACTIONS = {action: action for action in get_args(Action)} | ACTIONS
_TOOL = {
    "name": "evaluate_tool_request",
    "description": "Says whether the manifest allows an action or a tool call: allow, ask (the user) or "
    "block, with the reason. Give action and target, or tool and arguments. Nothing is run.",
    "inputSchema": {
        "type": "object",
        "properties": {
            "action": {"type": "string", "enum": list(_ACTIONS)},
            "target": {"type": "string", "description": "A path, a shell command, a URL or host:port."},
            "tool": {"type": "string", "description": "A tool's name, such as Bash."},
            "arguments": {"type": "object", "description": "That tool's arguments."},
        },
    },
    "outputSchema": {
        "type": "object",
        "properties": {"decision": {"enum": list(_DECISIONS.values())}, "reason": {"type": "string"}},
        "required": ["decision", "reason"],
    },
    "annotations": {"readOnlyHint": True, "openWorldHint": False},
}


class Adviser:
    """Answers an MCP client on two streams. It keeps no record, since no call is made."""

    def __init__(self, manifest: str, options: ManifestOptions, tool_map: str | None) -> None:
        home, self._workspace = (
            local_home(options.home, options.user),
            os.path.abspath(options.workspace or "."),
        )
        source = PolicySource(os.path.abspath(manifest), options.at(self._workspace, home))
        # A mistake in the manifest is reported at the start.
        source.current()
        self._checker = LiveChecker(source, home, default_state(home), asks=False)
        self._authorise = Authoriser(self._checker, read_tool_map(tool_map), ()) if tool_map else None

    def _evaluate(self, given: JsonObject) -> Verdict:
        action, target, tool = (given.get(key) for key in ("action", "target", "tool"))
        if isinstance(tool, str) and isinstance(arguments := given.get("arguments", {}), dict) and not action:
            if self._authorise:
                return self._authorise(tool, arguments)[1]
            return self._checker.check(request_from_arguments(tool, arguments, self._workspace))
        if tool or str(action) not in _ACTIONS or not (isinstance(target, str) and target):
            raise FencekernelError(
                "give action (read, write, exec or connect) and target, or tool and arguments"
            )
        return self._checker.check(ToolRequest("", self._workspace).add(_ACTIONS[str(action)], [target]))

    def _call(self, arguments: JsonObject) -> JsonObject:
        try:
            verdict = self._evaluate(arguments)
        except (FencekernelError, OSError, ValueError) as error:
            return {
                "content": [{"type": "text", "text": f"it cannot be evaluated: {error}"}],
                "isError": True,
            }
        answer = {
            "decision": _DECISIONS[verdict.answer],
            "reason": verdict.reason or "nothing in it is refused",
        }
        return {"content": [{"type": "text", "text": json.dumps(answer)}], "structuredContent": answer}

    def _reply(self, message: Any) -> JsonObject | None:
        if not isinstance(message, dict):
            return error_reply(None, framing.INVALID_REQUEST, "a message must be an object")
        if not message.keys() >= {"id", "method"}:
            return None
        method, params = message["method"], mapping(message.get("params"))
        capabilities: JsonObject = {"capabilities": {"tools": {}}}
        is_current = VERSION_KEY in mapping(params.get("_meta"))
        fresh = {"ttlMs": 0, "cacheScope": "private"} if is_current else {}
        result: JsonObject = {}
        if method == "initialize":
            asked = params.get("protocolVersion")
            version = asked if asked in _HANDSHAKE_VERSIONS else _HANDSHAKE_VERSIONS[0]
            result = capabilities | {"protocolVersion": version, "serverInfo": _ABOUT}
        elif method == "server/discover":
            about = {"_meta": {"io.modelcontextprotocol/serverInfo": _ABOUT}}
            result = capabilities | about | fresh | {"supportedVersions": [_CURRENT_VERSION]}
        elif method == "tools/list":
            result = {"tools": [_TOOL]} | fresh
        elif method == "tools/call" and params.get("name") == _TOOL["name"]:
            result = self._call(mapping(params.get("arguments")))
        elif method == "tools/call":
            return error_reply(message["id"], framing.INVALID_PARAMS, f"the only tool is {_TOOL['name']}")
        elif method != "ping":
            return error_reply(message["id"], framing.NO_SUCH_METHOD, "there is no such method")
        result |= {"resultType": "complete"} if is_current else {}
        return {"jsonrpc": "2.0", "id": message["id"], "result": result}

    def serve(self, requests: IO[bytes], answers: IO[bytes]) -> None:
        for line in read_lines(requests):
            try:
                reply = (
                    line.error
                    if isinstance(line, Oversized)
                    else line.strip() and self._reply(json.loads(line))
                )
            except (ValueError, RecursionError):
                reply = error_reply(None, framing.PARSE_ERROR, "this is not JSON")
            if reply:
                answers.write(encode(reply))
                answers.flush()
