"""Checks the tool calls of the OpenAI Agents SDK, which has no one hook for every kind of tool."""

import asyncio
import copy
import inspect
import os
from collections.abc import Callable, Iterable
from typing import Any

import agents as sdk

from fencekernel.agents.tools import ToolRequest, command_line
from fencekernel.gate.recorded_calls import Decided, OpenCall, RecordedCalls

_GUARDRAIL_NAME = "fencekernel"


class _Guardrails:
    """A pair of guardrails, for function tools and MCP servers."""

    def __init__(self, calls: RecordedCalls) -> None:
        self._calls = calls
        self._running: dict[int, tuple[object, OpenCall]] = {}

    def add_to(self, owner: Any) -> None:
        """Put ours in place of any earlier one of ours. No other can come between them and the tool."""
        before, after = (
            [one for one in existing or () if one.name != _GUARDRAIL_NAME]
            for existing in (owner.tool_input_guardrails, owner.tool_output_guardrails)
        )
        owner.tool_input_guardrails = [*before, sdk.ToolInputGuardrail(self._before, _GUARDRAIL_NAME)]
        owner.tool_output_guardrails = [sdk.ToolOutputGuardrail(self._after, _GUARDRAIL_NAME), *after]

    async def _before(self, data: Any) -> Any:
        asked = data.context
        call = await asyncio.to_thread(
            self._calls.begin, asked.tool_call_id, asked.tool_name, asked.tool_arguments
        )
        if call.refusal:
            return sdk.ToolGuardrailFunctionOutput.reject_content(call.refusal)
        self._running[id(asked)] = asked, call
        return sdk.ToolGuardrailFunctionOutput.allow()

    def _after(self, data: Any) -> Any:
        _, call = self._running.pop(id(data.context), (None, None))
        if call:
            call.end(has_failed=False)
        return sdk.ToolGuardrailFunctionOutput.allow()


class _Checked:
    """Wraps the function that runs a tool with no guardrails. `describe` gives a call's id and verdict."""

    def __init__(
        self,
        calls: RecordedCalls,
        run: Any,
        describe: Callable[..., tuple[str | None, Callable[[], Decided]]],
    ) -> None:
        self._calls, self._describe = calls, describe
        self.run: Any = run.run if isinstance(run, _Checked) else run

    async def __call__(self, *given: Any) -> Any:
        with await asyncio.to_thread(self._calls.begin_by, *self._describe(*given)) as call:
            result = call.refusal or self.run(*given)
            return await result if inspect.isawaitable(result) else result


class _Editor:
    """An `ApplyPatchEditor` whose operations are checked."""

    def __init__(self, calls: RecordedCalls, editor: Any) -> None:
        def describe(operation: Any) -> tuple[str | None, Callable[[], Decided]]:
            paths = list(filter(None, (operation.path, operation.move_to)))
            request = ToolRequest("apply_patch", os.getcwd()).add("write", paths)
            return operation.call_id, lambda: calls.by_request(request)

        self.create_file, self.update_file, self.delete_file = (
            _Checked(calls, run, describe)
            for run in (editor.create_file, editor.update_file, editor.delete_file)
        )


def _guarded_tool(calls: RecordedCalls, guardrails: _Guardrails, tool: Any) -> Any:
    """Return a guarded copy of a tool, since another agent may share it."""

    def shell(asked: Any) -> tuple[str | None, Callable[[], Decided]]:
        action = asked.data.action
        request = ToolRequest(tool.name, getattr(action, "working_directory", None) or os.getcwd())
        commands = (
            action.commands if isinstance(tool, sdk.ShellTool) else [command_line(action.command) or ""]
        )
        return asked.data.call_id, lambda: calls.by_request(request.add("exec", list(commands)))

    def custom(context: Any, text: str) -> tuple[str | None, Callable[[], Decided]]:
        return context.tool_call_id, lambda: calls.by_map(tool.name, {"input": text})

    guarded = copy.copy(tool)
    if isinstance(tool, sdk.FunctionTool):
        guardrails.add_to(guarded)
    elif isinstance(tool, sdk.ShellTool | sdk.LocalShellTool) and tool.executor:
        guarded.executor = _Checked(calls, tool.executor, shell)
    elif isinstance(tool, sdk.CustomTool):
        guarded.on_invoke_tool = _Checked(calls, tool.on_invoke_tool, custom)
    elif isinstance(tool, sdk.ApplyPatchTool):
        guarded.editor = _Editor(calls, tool.editor)
    else:
        return tool
    return guarded


def guard_agents(calls: RecordedCalls, agents: Iterable[Any]) -> None:
    guardrails, found = _Guardrails(calls), list(agents)
    for agent in found:
        agent.tools = [_guarded_tool(calls, guardrails, tool) for tool in agent.tools]
        for server in agent.mcp_servers:
            guardrails.add_to(server)
        handed = (other for other in agent.handoffs if isinstance(other, sdk.Agent))
        found += [other for other in handed if not any(other is known for known in found)]
