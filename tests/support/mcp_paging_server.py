"""An MCP server whose cursors and handles look like secrets, and must come back unchanged."""

import json
import sys

SECRET = "ghp_" + "a1" * 18
JWT = "eyJhbGciOiJIUzI1NiJ9.eyJwYWdlIjoyfQ1.c2lnbmF0dXJl"
PAGES = {
    None: ("one", "CiAKGjBpNDd2Nmp2Zml2cXRwYjBp"),
    "CiAKGjBpNDd2Nmp2Zml2cXRwYjBp": ("two", JWT),
    JWT: (SECRET, None),
}
FRESH = {"ttlMs": 0, "cacheScope": "private"}
statuses = ["working", "completed"]


def text(said):
    return {"content": [{"type": "text", "text": said}]}


def answer(method, params):
    if method in ("initialize", "server/discover"):
        return {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}, **FRESH}
    if method == "tools/list":
        name, more = ("job", {}) if params.get("cursor") == "" else ("rows", {"nextCursor": ""})
        return {"tools": [{"name": name, "inputSchema": {"type": "object"}}], **more, **FRESH}
    if params.get("name") == "rows":
        row, following = PAGES[params["arguments"]["page"]]
        return text(json.dumps({"rows": [row]} | ({"nextPageToken": following} if following else {})))
    if params.get("name") == "job":
        if params.get("requestState") != JWT:
            return {"resultType": "input_required", "requestState": JWT}
        return {"resultType": "task", "taskId": JWT, "status": "working"}
    assert params["taskId"] == JWT
    status = statuses.pop(0)
    return {"taskId": JWT, "status": status} | ({"result": text(SECRET)} if status == "completed" else {})


for request in map(json.loads, sys.stdin):
    if "id" in request:
        result = {"resultType": "complete"} | answer(request["method"], request.get("params", {}))
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
