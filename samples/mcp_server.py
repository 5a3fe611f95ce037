"""The smallest MCP server there can be: one tool, which reads a file."""

import json
import sys

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [{"name": "read_note", "description": "Read a note.", "inputSchema": SCHEMA}]


def answer(method: str, params: dict) -> dict:
    if method == "initialize":
        about = {"name": "notes", "version": "1"}
        return {
            "protocolVersion": params["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": about,
        }
    if method == "tools/call":
        with open(params["arguments"]["path"]) as note:
            return {"content": [{"type": "text", "text": note.read()}]}
    return {"tools": TOOLS} if method == "tools/list" else {}


for request in map(json.loads, sys.stdin):
    if "id" in request:
        result = answer(request["method"], request.get("params", {}))
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
