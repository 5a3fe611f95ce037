"""Checks and records the tool calls of an agent that is written in Python, as the hook does for others."""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar, cast, get_args

from fencekernel.agents.tools import ToolRequest, command_line
from fencekernel.evidence.writer import SharedRecording
from fencekernel.gate.checker import Verdict
from fencekernel.gate.in_force import PolicySource
from fencekernel.gate.live_checker import LiveChecker
from fencekernel.gate.recorded_calls import OpenCall, RecordedCalls
from fencekernel.gate.toolmap import read_tool_map
from fencekernel.model.paths import default_state
from fencekernel.model.session import GUARDED
from fencekernel.policy.decide import Action
from fencekernel.policy.options import ResolveOptions

if TYPE_CHECKING:
    from fencekernel.gate.adapters.google_adk import GuardPlugin
    from fencekernel.gate.adapters.langchain import GuardMiddleware

Target = str | bytes | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Function = TypeVar("Function", bound=Callable[..., Any])
_ACTIONS = get_args(Action)


class RefusedError(PermissionError):
    """A guarded tool was not run. Its text says why, in words that can go back to the model."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.reason)
        self.verdict = verdict


def _validate_action(action: str) -> None:
    if action not in _ACTIONS:
        raise ValueError(f"{action!r} is not an action; use one of: {', '.join(_ACTIONS)}")


class Guard:
    """Checks tool calls against a manifest, and records them as a session for `correlate` and `tail`.

    It is advisory: the guarded code can still do anything that no profile refuses. `ask` is called with the
    reason for each undeclared action, and allows it by returning True. With `observe` nothing is refused.
    `tool_map` says what each tool of a framework does; without it, the names of the arguments decide.
    """

    def __init__(
        self,
        manifest: str | os.PathLike[str],
        *,
        workspace: str | os.PathLike[str] = ".",
        home: str | os.PathLike[str] | None = None,
        trust: bool = False,
        state_dir: str | os.PathLike[str] | None = None,
        session: str | None = None,
        ask: Callable[[str], bool] | None = None,
        observe: bool = False,
        tool_map: str | os.PathLike[str] | None = None,
    ) -> None:
        home = os.path.abspath(home or os.path.expanduser("~"))
        options = ResolveOptions(os.path.abspath(workspace), home, trust=trust)
        state = os.path.abspath(state_dir or default_state(home))
        source = PolicySource(os.path.abspath(manifest), options)
        # A mistake in the manifest is raised now, and not at the first call.
        source.current()
        checker = LiveChecker(source, home, state, asks=not observe)
        description = {"agent": GUARDED, "pid": os.getpid(), "cwd": options.workspace, "home": home}
        session = session or f"guard-{os.urandom(6).hex()}"
        self._recording = SharedRecording(state, session, "guard", description)
        mapped = read_tool_map(os.fspath(tool_map)) if tool_map else None
        self._calls = RecordedCalls(checker, self._recording, mapped, ask, observe)

    @property
    def recording(self) -> str:
        """The folder of this session's recording."""
        return self._recording.path

    def check(self, action: Action, target: Target) -> Verdict:
        """Check and record one action. For "exec", `target` is a shell command or an argument list."""
        return self._begin(action, [(action, target)]).verdict

    def tool(self, **actions: str | Sequence[str]) -> Callable[[Function], Function]:
        """Guard a function, as in `@guard.tool(read="source", write="target")`. It raises `RefusedError`."""
        pairs = [
            (action, name)
            for action, names in actions.items()
            for name in ([names] if isinstance(names, str) else names)
        ]

        def decorate(function: Function) -> Function:
            signature = inspect.signature(function)
            for action, name in pairs:
                _validate_action(action)
                if name not in signature.parameters:
                    raise TypeError(f"{function.__name__}() has no parameter {name!r}")

            def guarded(*args: Any, **kwargs: Any) -> OpenCall:
                bound = signature.bind(*args, **kwargs)
                bound.apply_defaults()
                call = self._begin(
                    function.__name__, [(action, bound.arguments[name]) for action, name in pairs]
                )
                if call.refusal:
                    raise RefusedError(call.verdict)
                return call

            def sync_wrapper(*args: Any, **kwargs: Any) -> Any:
                with guarded(*args, **kwargs):
                    return function(*args, **kwargs)

            async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
                with guarded(*args, **kwargs):
                    return await function(*args, **kwargs)

            wrapper = async_wrapper if inspect.iscoroutinefunction(function) else sync_wrapper
            return cast(Function, functools.wraps(function)(wrapper))

        return decorate

    def for_langchain(self) -> "GuardMiddleware":
        """Return middleware for `create_agent`. Its two methods also fit LangGraph's `ToolNode`."""
        from fencekernel.gate.adapters.langchain import GuardMiddleware

        return GuardMiddleware(self._calls)

    def for_crewai(self) -> AbstractContextManager[None]:
        """Return a context in which each tool call of every crew in this process is checked."""
        from fencekernel.gate.adapters.crewai import guarded

        return guarded(self._calls)

    def for_google_adk(self) -> "GuardPlugin":
        """Return a plugin for an `App`."""
        from fencekernel.gate.adapters.google_adk import GuardPlugin

        return GuardPlugin(self._calls)

    def for_openai_agents(self, *agents: Any) -> None:
        """Guard the tools and MCP servers that these agents have now, and those of their handoffs."""
        from fencekernel.gate.adapters.openai_agents import guard_agents

        guard_agents(self._calls, agents)

    def for_claude_agent_sdk(self) -> dict[Any, list[Any]]:
        """Return the `hooks` of `ClaudeAgentOptions`."""
        from fencekernel.gate.adapters.claude_agent_sdk import hooks

        return hooks(self._calls)

    def close(self) -> None:
        """Seal the recording."""
        self._recording.append(is_last=True)

    def _begin(self, tool: str, targets: Sequence[tuple[str, Target | None]]) -> OpenCall:
        call = ToolRequest(tool, os.getcwd())
        for action, target in targets:
            _validate_action(action)
            if isinstance(target, str | bytes | os.PathLike):
                call.add(action, [os.fsdecode(target)])
            elif target is not None:
                texts = list(map(os.fsdecode, target))
                call.add(action, [command_line(texts) or ""] if action == "exec" else texts)
        return self._calls.record(None, *self._calls.by_request(call))
