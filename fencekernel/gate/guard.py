"""Checks and records the tool calls of an agent that is written in Python, as the hook does for others."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast, get_args

from fencekernel.agents.tools import ToolRequest, command_line
from fencekernel.evidence.writer import SharedRecording
from fencekernel.gate.call_records import call_record, ended
from fencekernel.gate.checker import Verdict
from fencekernel.gate.in_force import PolicySource
from fencekernel.gate.live_checker import LiveChecker
from fencekernel.model.json_values import JsonObject
from fencekernel.model.paths import default_state
from fencekernel.policy.decide import Action
from fencekernel.policy.options import ResolveOptions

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
    ) -> None:
        home = os.path.abspath(home or os.path.expanduser("~"))
        options = ResolveOptions(os.path.abspath(workspace), home, trust=trust)
        state = os.path.abspath(state_dir or default_state(home))
        source = PolicySource(os.path.abspath(manifest), options)
        # A mistake in the manifest is raised now, and not at the first call.
        source.current()
        self._checker, self._ask, self._observe = (
            LiveChecker(source, home, state, asks=not observe),
            ask,
            observe,
        )
        description = {"agent": "python", "pid": os.getpid(), "cwd": options.workspace, "home": home}
        session = session or f"guard-{os.urandom(6).hex()}"
        self._recording = SharedRecording(state, session, "guard", description)

    @property
    def recording(self) -> str:
        """The folder of this session's recording."""
        return self._recording.path

    def check(self, action: Action, target: Target) -> Verdict:
        """Check and record one action. For "exec", `target` is a shell command or an argument list."""
        return self._begin(action, [(action, target)])[0]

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

            @contextmanager
            def guarded(*args: Any, **kwargs: Any) -> Iterator[None]:
                bound = signature.bind(*args, **kwargs)
                bound.apply_defaults()
                targets = [(action, bound.arguments[name]) for action, name in pairs]
                verdict, record = self._begin(function.__name__, targets)
                if not verdict:
                    raise RefusedError(verdict)
                has_failed = True
                try:
                    yield
                    has_failed = False
                finally:
                    self._recording.append(ended(record, has_failed=has_failed))

            def sync_wrapper(*args: Any, **kwargs: Any) -> Any:
                with guarded(*args, **kwargs):
                    return function(*args, **kwargs)

            async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
                with guarded(*args, **kwargs):
                    return await function(*args, **kwargs)

            wrapper = async_wrapper if inspect.iscoroutinefunction(function) else sync_wrapper
            return cast(Function, functools.wraps(function)(wrapper))

        return decorate

    def close(self) -> None:
        """Seal the recording."""
        self._recording.append(is_last=True)

    def _begin(self, tool: str, targets: Sequence[tuple[str, Target | None]]) -> tuple[Verdict, JsonObject]:
        call = ToolRequest(tool, os.getcwd())
        for action, target in targets:
            _validate_action(action)
            if isinstance(target, str | bytes | os.PathLike):
                call.add(action, [os.fsdecode(target)])
            elif target is not None:
                texts = list(map(os.fsdecode, target))
                call.add(action, [command_line(texts) or ""] if action == "exec" else texts)
        verdict = self._checker.check(call)
        if verdict.answer == "ask" and not self._observe and self._ask and self._ask(verdict.reason) is True:
            verdict = Verdict("allow", verdict.reason)
        is_refused = not (verdict or self._observe)
        record = call_record(
            os.urandom(6).hex(), call.members(), verdict, is_refused=is_refused, is_observed=self._observe
        )
        self._recording.append(record)
        return Verdict("allow", verdict.reason) if self._observe else verdict, record
