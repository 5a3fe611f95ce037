"""Stores a run's sessions as `tail --record` would."""

import time
from collections.abc import Callable

from fencekernel.analysis.live_session import LiveSession
from fencekernel.evidence.keys import read_signing_key
from fencekernel.evidence.recorder import Recorder, Retention, Seal
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.errors import FencekernelError
from fencekernel.model.gap import Gap
from fencekernel.model.report import Report

# A run removes none of the recordings that it finds.
_NO_LIMITS = Retention(1 << 60, float("inf"))


class Keeper:
    def __init__(self, folder: str, key: str | None, warn: Callable[[str], None]) -> None:
        self._warn, self._problems = warn, list[str]()
        self._recorder = Recorder(folder, read_signing_key(key) if key else None, _NO_LIMITS, self._note)
        self._sessions: set[str] = set()
        self._next_flush = 0.0

    def _note(self, news: Seal | Gap | FencekernelError) -> None:
        """The terminal is the command's until it ends."""
        self._problems += [str(news)] if isinstance(news, FencekernelError) else []

    def add(self, attributed: AttributedEvent, watch: LiveSession) -> None:
        if attributed.session not in self._sessions:
            self._sessions.add(attributed.session)
            self._recorder.begin(watch.summary, "run", may_repeat=False)
        self._recorder.add(attributed.session, attributed)
        if (now := time.monotonic()) > self._next_flush:
            self._next_flush = now + 0.5
            self._recorder.flush(now)

    def finish(self, report: Report) -> None:
        for session in self._sessions:
            findings = [each for each in (*report.findings, *report.suppressed) if each.session == session]
            self._recorder.end(session, findings, report.gaps, "ended")
        for problem in self._problems:
            self._warn(problem)
