"""Checks the tool calls of the Claude Agent SDK."""

import asyncio
from typing import Any

from claude_agent_sdk import HookMatcher

from fencekernel.gate.recorded_calls import Decided, OpenCall, RecordedCalls

# Long enough for a person to answer `ask`. After it, the call is blocked.
_TIMEOUT_SECONDS = 3600


def hooks(calls: RecordedCalls) -> dict[Any, list[Any]]:
    running: dict[str, OpenCall] = {}

    def decide(asked: Any) -> Decided:
        """The tool map is for MCP tools, by their full or own names. The hook knows the built-in ones."""
        tool, arguments = asked["tool_name"], asked["tool_input"]
        name = next((name for name in (tool, tool.split("__", 2)[-1]) if name in calls.mapped), tool)
        if name in calls.mapped or tool.startswith("mcp__"):
            return calls.by_map(name, arguments)
        return calls.by_names(tool, arguments, asked.get("cwd"))

    async def before(asked: Any, call_id: str, _context: Any) -> Any:
        call = await asyncio.to_thread(calls.begin_by, call_id, lambda: decide(asked))
        if not call.refusal:
            running[call_id] = call
            # No decision, so that the agent's own permissions still apply.
            return {}
        reply = {"permissionDecision": "deny", "permissionDecisionReason": call.refusal}
        return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **reply}}

    async def after(asked: Any, call_id: str, _context: Any) -> Any:
        if call := running.pop(call_id, None):
            call.end(has_failed=asked["hook_event_name"] == "PostToolUseFailure")
        return {}

    return {
        "PreToolUse": [HookMatcher(hooks=[before], timeout=_TIMEOUT_SECONDS, on_failure="block")],
        "PostToolUse": [HookMatcher(hooks=[after])],
        "PostToolUseFailure": [HookMatcher(hooks=[after])],
    }
