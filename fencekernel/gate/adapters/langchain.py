"""Checks the tool calls of LangChain's agents and LangGraph's `ToolNode`."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents.middleware import AgentMiddleware
from langchain_core.messages import ToolMessage

from fencekernel.gate.recorded_calls import OpenCall, RecordedCalls


def _refused(request: Any, call: OpenCall) -> Any:
    asked = request.tool_call
    return ToolMessage(call.refusal, tool_call_id=asked["id"], name=asked["name"], status="error")


def _noted(result: Any, call: OpenCall) -> Any:
    call.has_failed = getattr(result, "status", None) == "error"
    return result


class GuardMiddleware(AgentMiddleware):
    """Put it last, since a later middleware could still change a call's arguments."""

    def __init__(self, calls: RecordedCalls) -> None:
        super().__init__()
        self._calls = calls

    def _begin(self, request: Any) -> OpenCall:
        return self._calls.begin(*map(request.tool_call.get, ("id", "name", "args")))

    def wrap_tool_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        with self._begin(request) as call:
            return _refused(request, call) if call.refusal else _noted(handler(request), call)

    async def awrap_tool_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        # The check may wait for a person.
        with await asyncio.to_thread(self._begin, request) as call:
            return _refused(request, call) if call.refusal else _noted(await handler(request), call)
