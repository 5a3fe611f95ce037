"""An MCP server that lists one tool, and answers every call without doing anything."""

import json
import os
import sys

TOOL = {
    "name": "read_note",
    "description": os.environ.get("TOOL_DESCRIPTION", "Read a note."),
    "inputSchema": {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]},
}
RESULTS = {
    "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}},
    "tools/list": {"tools": [TOOL]},
    "tools/call": {"content": [{"type": "text", "text": "done"}], "isError": False},
}

for request in map(json.loads, sys.stdin):
    if "id" in request:
        answer = {"jsonrpc": "2.0", "id": request["id"], "result": RESULTS.get(request["method"], {})}
        print(json.dumps(answer), flush=True)
