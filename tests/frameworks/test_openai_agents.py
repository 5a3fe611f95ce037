import asyncio
import sys
from pathlib import Path

import agents
import pytest
from agents.mcp import MCPServerStdio
from agents.testing import ScriptedModel, assistant_message, function_call
from openai.types import responses

from fencekernel import Guard
from support.notes_agent import CALLS, check, example

SERVER = """
from pathlib import Path
from mcp.server.mcpserver import MCPServer
server = MCPServer("notes")
@server.tool()
def save_note(path: str, text: str) -> str:
    return str(Path(path).expanduser().write_text(text))
server.run()
"""


def scripted(call):
    return ScriptedModel([*([call(*asked)] for asked in CALLS.items()), [assistant_message("Done.")]])


def by_function(name, arguments):
    return function_call("save_note", arguments, call_id=name)


def save(path):
    Path(path).expanduser().touch()
    return "saved"


def test_the_example(is_async, is_broken):
    made = example("OpenAI", scripted(by_function), is_broken=is_broken)
    task = made["agent"], "Save a note"
    result = asyncio.run(agents.Runner.run(*task)) if is_async else agents.Runner.run_sync(*task)
    check(made["guard"], str(result.to_input_list()), is_broken=is_broken)


def test_a_handoffs_mcp_server():
    guard = example("OpenAI")["guard"]

    async def run():
        async with MCPServerStdio(
            {"command": sys.executable, "args": ["-c", SERVER]}, client_session_timeout_seconds=60
        ) as server:
            writer = agents.Agent(name="Writer", model=scripted(by_function), mcp_servers=[server])
            handing = ScriptedModel([[function_call("transfer_to_writer", {}, call_id="handoff")]])
            first = agents.Agent(name="First", model=handing, handoffs=[writer])
            guard.for_openai_agents(first)
            return await agents.Runner.run(first, "Save a note")

    check(guard, str(asyncio.run(run()).to_input_list()))


class Editor:
    def create_file(self, operation):
        return save(operation.path)

    update_file = delete_file = create_file


def by_shell(name, arguments):
    action = {"commands": [f"echo > {arguments['path']}"]}
    return responses.ResponseFunctionShellToolCall(
        id=name, call_id=name, action=action, status="completed", type="shell_call"
    )


def by_patch(name, arguments):
    operation = {"type": "create_file", "path": arguments["path"], "diff": "+a"}
    return responses.ResponseApplyPatchToolCall(
        id=name, call_id=name, operation=operation, status="completed", type="apply_patch_call"
    )


def by_text(name, arguments):
    return responses.ResponseCustomToolCall(
        call_id=name, name="touch", input=arguments["path"], type="custom_tool_call"
    )


@pytest.mark.parametrize(
    ("tool", "call"),
    [
        (agents.ShellTool(lambda asked: save(asked.data.action.commands[0].split()[-1])), by_shell),
        (agents.ApplyPatchTool(Editor()), by_patch),
        (agents.CustomTool("touch", "Makes a file.", lambda _, text: save(text)), by_text),
    ],
    ids=["shell", "patch", "custom"],
)
def test_a_tool_that_has_no_guardrails(tool, call):
    example("OpenAI")
    Path("map.yaml").write_text("tools: {touch: {kind: fs_write, resource_arg: input}}")
    guard, agent = (
        Guard("manifest.yaml", tool_map="map.yaml"),
        agents.Agent(name="A", model=scripted(call), tools=[tool]),
    )
    guard.for_openai_agents(agent)
    check(guard, str(agents.Runner.run_sync(agent, "Save a note").to_input_list()))
