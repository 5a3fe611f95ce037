"""Drives `mcp-proxy` and `mcp-server` with the official client, in a folder that has m.yaml."""

import asyncio
import json
import os
import sys
from pathlib import Path
from typing import Literal

import mcp_types as types
from mcp import Client, StdioServerParameters, stdio_client
from mcp.client.extension import ClientExtension, ResultClaim

SERVER = Path(__file__).with_name("mcp_paging_server.py")


def ours(*words):
    return stdio_client(StdioServerParameters(command="fencekernel", args=[*words], env=dict(os.environ)))


class Handle(types.Result):
    result_type: Literal["task"]
    task_id: str


class Polled(types.Result):
    status: str
    result: types.CallToolResult | None = None


class Tasks(ClientExtension):
    """The client leaves the tasks extension to its user, who says how to wait for one."""

    identifier = "io.modelcontextprotocol/tasks"

    def claims(self):
        async def wait(handle, context):
            poll = types.GetTaskRequest(params=types.GetTaskRequestParams(task_id=handle.task_id))
            while (task := await context.session.send_request(poll, Polled)).status == "working":
                await asyncio.sleep(0.1)
            return task.result

        return [ResultClaim(result_type="task", model=Handle, resolve=wait)]


async def page_and_finish_a_task():
    Path("map.yaml").write_text("tools: {rows: {kind: none}, job: {kind: none}}")
    proxy = ours(
        "mcp-proxy", "--manifest", "m.yaml", "--tool-map", "map.yaml", "--", sys.executable, str(SERVER)
    )
    async with Client(proxy, extensions=[Tasks()]) as client:
        rows, page = [], {"nextPageToken": None}
        while "nextPageToken" in page:
            page = json.loads(
                (await client.call_tool("rows", {"page": page["nextPageToken"]})).content[0].text
            )
            rows += page["rows"]
        assert rows == ["one", "two", "ghp_[masked]"], rows
        assert (await client.call_tool("job", {})).content[0].text == "ghp_[masked]"


async def consult(mode):
    async with Client(ours("mcp-server", "--manifest", "m.yaml"), mode=mode) as client:
        (tool,) = (await client.list_tools()).tools
        for target, decision in (("a.txt", "allow"), ("~/diary.txt", "ask"), ("~/.ssh/id_rsa", "block")):
            answer = await client.call_tool(tool.name, {"action": "read", "target": target})
            assert answer.structured_content["decision"] == decision, answer
        assert (client.protocol_version == "2026-07-28") == (mode == "auto")


for work in (page_and_finish_a_task(), consult("legacy"), consult("auto")):
    asyncio.run(work)
print("all held")
