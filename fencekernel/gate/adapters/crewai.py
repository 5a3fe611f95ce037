"""Checks the tool calls of CrewAI, whose hooks are global and have no call ids."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from crewai import hooks
from crewai.utilities.string_utils import sanitize_tool_name

from fencekernel.gate.recorded_calls import OpenCall, RecordedCalls


@contextmanager
def guarded(calls: RecordedCalls) -> Iterator[None]:
    # CrewAI rewrites a name such as "Read a file".
    names = {sanitize_tool_name(name): name for name in calls.mapped}
    # Both hooks of a call get the same dict of arguments. Holding it keeps its id unique.
    running: dict[int, tuple[object, OpenCall]] = {}

    def before(context: Any) -> bool | None:
        call = calls.begin(None, names.get(context.tool_name, context.tool_name), context.tool_input)
        running[id(context.tool_input)] = context.tool_input, call
        return False if call.refusal else None

    def after(context: Any) -> str | None:
        """CrewAI drops a refusal's reason, but lets this hook replace the result of a blocked call."""
        _, call = running.pop(id(context.tool_input), (None, None))
        if call:
            call.end(has_failed=False)
        return call.refusal if call else None

    hooks.register_before_tool_call_hook(before)
    hooks.register_after_tool_call_hook(after)
    try:
        yield
    finally:
        hooks.unregister_before_tool_call_hook(before)
        hooks.unregister_after_tool_call_hook(after)
        for _, call in running.values():
            call.end(has_failed=True)
