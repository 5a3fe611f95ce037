"""Checks the tool calls of Google's Agent Development Kit."""

import asyncio
from typing import Any

from google.adk.plugins.base_plugin import BasePlugin

from fencekernel.gate.recorded_calls import OpenCall, RecordedCalls


class GuardPlugin(BasePlugin):
    """A plugin for an `App`. It sees the calls of every agent in it."""

    def __init__(self, calls: RecordedCalls) -> None:
        super().__init__("fencekernel")
        self._calls = calls
        self._running: dict[tuple[str, str], OpenCall] = {}

    async def before_tool_callback(self, *, tool: Any, tool_args: Any, tool_context: Any) -> Any:
        call_id = tool_context.function_call_id
        # The check may wait for a person.
        call = await asyncio.to_thread(self._calls.begin, call_id, tool.name, tool_args)
        if call.refusal:
            return {"error": call.refusal}
        self._running[tool_context.invocation_id, call_id] = call
        return None

    async def after_tool_callback(self, *, tool_context: Any, result: Any, **_: Any) -> None:
        self._end(tool_context, has_failed=isinstance(result, dict) and "error" in result)

    async def on_tool_error_callback(self, *, tool_context: Any, **_: Any) -> None:
        self._end(tool_context, has_failed=True)

    def _end(self, context: Any, *, has_failed: bool) -> None:
        if call := self._running.pop((context.invocation_id, context.function_call_id), None):
            call.end(has_failed=has_failed)
