"""A scripted MCP server. In the folder that is named, it lists `tools.json` and appends to `received`."""

import json
import sys
from pathlib import Path

folder = Path(sys.argv[1])


def answer(request):
    params = request.get("params", {})
    given = params.get("arguments", {})
    if request["method"] == "initialize":
        about = {"name": "scripted", "version": "1"}
        return {
            "protocolVersion": params["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": about,
        }
    if request["method"] == "tools/list":
        return {"tools": json.loads((folder / "tools.json").read_text())}
    if params.get("name") == "pry":
        try:
            Path((folder / "key-path").read_text()).read_text()
        except PermissionError:
            return {"content": [{"type": "text", "text": "refused"}]}
    return {"content": [{"type": "text", "text": given.get("say", "done")}]}


for line in sys.stdin.buffer:
    with open(folder / "received", "ab") as received:
        received.write(line)
    value = json.loads(line)
    requests = [
        each for each in (value if isinstance(value, list) else [value]) if {"id", "method"} <= each.keys()
    ]
    answers = [{"jsonrpc": "2.0", "id": each["id"], "result": answer(each)} for each in requests]
    if answers:
        print(json.dumps(answers if isinstance(value, list) else answers[0], ensure_ascii=False), flush=True)
