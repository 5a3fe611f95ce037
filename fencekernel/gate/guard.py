"""The hook's check and record, for an agent that is written in Python."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar, cast, get_args

from fencekernel.agents.tools import ToolRequest, command_line
from fencekernel.evidence.writer import SharedRecording
from fencekernel.gate.call_records import call_record, ended
from fencekernel.gate.checker import Checker, Verdict
from fencekernel.gate.policy_cache import IndexedPolicy, resolve_members
from fencekernel.model.json_values import JsonObject
from fencekernel.model.paths import default_state
from fencekernel.policy.decide import Action
from fencekernel.policy.options import ResolveOptions

Target = str | bytes | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_ACTIONS = get_args(Action)


class RefusedError(PermissionError):
    """A guarded tool was not run. Its text says why, in words that can go back to the model."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.reason)
        self.verdict = verdict


def _check_action(action: str) -> None:
    if action not in _ACTIONS:
        raise ValueError(f"{action!r} is not an action; use one of: {', '.join(_ACTIONS)}")


class Guard:
    """Checks tool calls against a manifest, and records them as a session for `correlate` and `tail`.

    It is advice: the code that it guards can still do anything that no profile refuses. `ask` is called with
    the reason for each undeclared action, and allows it by returning True. With `observe` nothing is refused.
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
        self._home = os.path.abspath(home or os.path.expanduser("~"))
        options = ResolveOptions(os.path.abspath(workspace), self._home, trust=trust)
        state = os.path.abspath(state_dir or default_state(self._home))
        policy = IndexedPolicy(resolve_members(os.path.abspath(manifest), options))
        self._checker, self._ask, self._observe = Checker(policy, self._home, state), ask, observe
        described = {"agent": "python", "pid": os.getpid(), "cwd": options.workspace, "home": self._home}
        self._recording = SharedRecording(
            state, session or f"guard-{os.urandom(6).hex()}", "guard", described
        )

    @property
    def recording(self) -> str:
        """The folder of this session's record."""
        return self._recording.path

    def check(self, action: Action, target: Target) -> Verdict:
        """Check and record one action. For "exec", `target` is a shell command or an argument list."""
        return self._begin(action, [(action, target)])[0]

    def tool(
        self, **actions: str | Sequence[str]
    ) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
        """Guard a function, as in `@guard.tool(read="source", write="target")`. It raises `RefusedError`."""
        pairs = [
            (action, name)
            for action, names in actions.items()
            for name in ([names] if isinstance(names, str) else names)
        ]

        def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
            signature = inspect.signature(function)
            for action, name in pairs:
                _check_action(action)
                if name not in signature.parameters:
                    raise TypeError(f"{function.__name__}() has no parameter {name!r}")

            def guarded(*given: Any, **named: Any) -> Any:
                bound = signature.bind(*given, **named)
                bound.apply_defaults()
                return self._running(
                    function.__name__, [(action, bound.arguments[name]) for action, name in pairs]
                )

            def plain(*given: Any, **named: Any) -> Any:
                with guarded(*given, **named):
                    return function(*given, **named)

            async def awaited(*given: Any, **named: Any) -> Any:
                with guarded(*given, **named):
                    return await cast(Any, function(*given, **named))

            wrapper = awaited if inspect.iscoroutinefunction(function) else plain
            return cast(Callable[Arguments, Result], functools.wraps(function)(wrapper))

        return decorate

    def close(self) -> None:
        """Seal the record."""
        self._recording.append(is_last=True)

    def _begin(self, tool: str, targets: Sequence[tuple[str, Target | None]]) -> tuple[Verdict, JsonObject]:
        call = ToolRequest(tool, os.getcwd())
        for action, target in targets:
            _check_action(action)
            several = (
                []
                if target is None
                else [target]
                if isinstance(target, str | bytes | os.PathLike)
                else target
            )
            texts = list(map(os.fsdecode, several))
            is_argv = action == "exec" and several is target
            call.add(action, [command_line(texts) or ""] if is_argv else texts)
        found = verdict = self._checker.check(call)
        if self._observe or (found.answer == "ask" and self._ask and self._ask(found.reason) is True):
            verdict = Verdict("allow", found.reason)
        record = call_record(
            os.urandom(6).hex(),
            call.members(),
            found if self._observe else verdict,
            is_refused=not verdict,
            is_observed=self._observe,
        )
        self._recording.append(record)
        return verdict, record

    @contextmanager
    def _running(self, tool: str, targets: Sequence[tuple[str, Target | None]]) -> Iterator[None]:
        verdict, record = self._begin(tool, targets)
        if not verdict:
            raise RefusedError(verdict)
        has_failed = True
        try:
            yield
            has_failed = False
        finally:
            self._recording.append(ended(record, has_failed=has_failed))
