"""Checks and records the calls of one `Guard`, for it and for the adapters to frameworks."""

import json
import os
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from fencekernel.agents.tools import ToolRequest, request_from_arguments
from fencekernel.evidence.writer import SharedRecording
from fencekernel.gate.authorise import Authoriser
from fencekernel.gate.call_records import call_record, ended
from fencekernel.gate.checker import Verdict
from fencekernel.gate.live_checker import LiveChecker
from fencekernel.gate.toolmap import ToolMap
from fencekernel.model.errors import FencekernelError
from fencekernel.model.json_values import JsonObject
from fencekernel.text.display import printable, shorten
from fencekernel.text.masking import mask

Decided = tuple[ToolRequest, Verdict]


class OpenCall:
    """A call that has been decided. `refusal` is the text for the model, if the tool must not run.

    As a context, it records the call's end.
    """

    def __init__(self, verdict: Verdict, record: JsonObject | None, recording: SharedRecording) -> None:
        self.verdict, self._record, self._recording = verdict, record if verdict else None, recording
        self.refusal = None if verdict else f"fencekernel refused this call: {verdict.reason}"
        self.has_failed = False

    def __enter__(self) -> "OpenCall":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.end(has_failed=self.has_failed or kind is not None)

    def end(self, *, has_failed: bool) -> None:
        record, self._record = self._record, None
        try:
            if record:
                self._recording.append(ended(record, has_failed=has_failed))
        except FencekernelError as error:
            # The tool has run, so its result must still reach the model.
            warnings.warn(f"fencekernel: {error}", stacklevel=2)


class RecordedCalls:
    """Decides each call, asks about one that is undeclared, and records it."""

    def __init__(
        self,
        checker: LiveChecker,
        recording: SharedRecording,
        tool_map: ToolMap | None,
        ask: Callable[[str], bool] | None,
        observe: bool,
    ) -> None:
        self._checker, self._recording, self._ask, self._observe = checker, recording, ask, observe
        self._authorise = Authoriser(checker, tool_map, ()) if tool_map else None
        self.mapped: Iterable[str] = tool_map.tools if tool_map else ()
        self._ids: set[str] = set()
        self._asking = threading.RLock()

    def by_request(self, request: ToolRequest) -> Decided:
        return request, self._checker.check(request)

    def by_names(self, tool: str, arguments: Any, folder: str | None = None) -> Decided:
        """Decide as the hook does: by a known tool's role, or else by the names of the arguments."""
        return self.by_request(request_from_arguments(tool, arguments, folder or os.getcwd()))

    def by_map(self, tool: str, arguments: Any) -> Decided:
        """Decide by the tool map, if there is one. `arguments` may be JSON."""
        given = dict(json.loads(arguments or "{}") if isinstance(arguments, str) else arguments)
        if self._authorise is None:
            return self.by_names(tool, given)
        request, verdict = self._authorise(tool, given)
        if verdict.answer != "ask" or tool in self.mapped:
            return request, verdict
        # A yes to an unmapped tool must not open a protected path, and the person must see the call.
        request, guessed = self.by_names(tool, given)
        call = printable(shorten(mask(f"{tool} {given}"), 300))
        return request, guessed if guessed.answer == "deny" else Verdict("ask", f"{call}: {verdict.reason}")

    def record(self, call_id: str | None, request: ToolRequest, verdict: Verdict) -> OpenCall:
        if verdict.answer == "ask" and not self._observe and self._ask:
            # Parallel calls ask one at a time.
            with self._asking:
                verdict = Verdict("allow", verdict.reason) if self._ask(verdict.reason) is True else verdict
        # Some models number their calls anew in each turn, and one patch may have several operations.
        suffix = os.urandom(6).hex()
        name = f"{call_id}-{suffix}" if call_id in self._ids else call_id or suffix
        self._ids.update(filter(None, [call_id]))
        is_refused = not (verdict or self._observe)
        record = call_record(
            name, request.members(), verdict, is_refused=is_refused, is_observed=self._observe
        )
        self._recording.append(record)
        return OpenCall(verdict if is_refused else Verdict("allow", verdict.reason), record, self._recording)

    def begin_by(self, call_id: str | None, decide: Callable[[], Decided]) -> OpenCall:
        """Decide and record a call. Any failure refuses it, since some frameworks would run it."""
        try:
            return self.record(call_id, *decide())
        except Exception as error:
            reason = mask(f"it could not be checked and recorded: {error or type(error).__name__}")
            return OpenCall(Verdict("deny", reason), None, self._recording)

    def begin(self, call_id: str | None, tool: str, arguments: Any) -> OpenCall:
        return self.begin_by(call_id, lambda: self.by_map(tool, arguments))
