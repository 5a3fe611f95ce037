"""Passes each piece of news to the output and the recorder, once, also across restarts."""

import hashlib
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from fencekernel.analysis.live_session import LiveSession, News
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.finding import Finding
from fencekernel.model.gap import Gap, GapTally
from fencekernel.tail.checkpoint import Checkpoint
from fencekernel.tail.output import Output

if TYPE_CHECKING:
    from fencekernel.evidence.recorder import Recorder

# Gaps of one wording within this time are reported as one, with their count.
_FOLDING = 1.0
_GAPS = "gaps"


def _name(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class Publisher:
    def __init__(
        self, output: Output, suppress: Callable[[Finding], bool], progress: Checkpoint | None
    ) -> None:
        self.output, self.suppress, self.progress = output, suppress, progress
        self.recorder: Recorder | None = None
        self.source = ""
        self.may_repeat = False
        # The sessions that have been announced, and the severity with which each finding was reported.
        self.open: dict[LiveSession, dict[tuple[str, str | None, str], str]] = {}
        self._before = (
            replace(progress, marks=dict(progress.marks), told=dict(progress.told)) if progress else None
        )
        self._folding: list[tuple[int | None, Gap]] = []
        self._fold_until = 0.0
        # Gaps about one session, which may not have begun yet.
        self._of_sessions: deque[Gap] = deque(maxlen=256)

    @property
    def unfinished(self) -> int | None:
        return min((position for position, _ in self._folding if position is not None), default=None)

    def _is_old(self, watch: LiveSession, position: int) -> bool:
        if self.progress is None or self._before is None:
            return False
        own, roots = f"session {watch.session.id}", [f"pid {each.pid}" for each in watch.summary.processes]
        # A tree may have been reported before its log turned up.
        for key in [own] if watch.session.has_log else roots:
            self.progress.marks[key] = max(self.progress.marks.get(key, 0), position)
        if position > self._before.reached:
            return False
        is_settled = not watch.session.has_log and position < self._before.settled
        return is_settled or any(position <= self._before.marks.get(key, -1) for key in (own, *roots))

    def _was_told(self, position: int, *parts: object) -> bool:
        if self.progress is None or self._before is None:
            return False
        name = _name(*parts)
        self.progress.told[name] = max(position, self.progress.reached)
        return name in self._before.told

    def news(self, news: News) -> None:
        watch, item, entry = news
        if isinstance(item, Finding):
            self.suppress(item)
        is_old = (
            self._is_old(watch, entry.position)
            if entry
            else self._was_told(0, watch.session.id, *_identity(item))
        )
        if watch not in self.open:
            self._begin(watch, is_old=is_old)
        if self.recorder:
            self.recorder.add(watch.session.id, item)
        if is_old:
            return
        if isinstance(item, AttributedEvent):
            self.output.event(item)
        elif isinstance(item, Gap):
            self.output.gap(item)
        else:
            key, reported = (item.rule, item.tool_call, item.resource), self.open[watch]
            self.output.finding(item, watch, replaces=reported.get(key))
            if item.suppressed is None:
                reported[key] = item.severity

    def _begin(self, watch: LiveSession, *, is_old: bool) -> None:
        self.open[watch] = {}
        if not is_old:
            self.output.session(watch)
        if self.recorder:
            self.recorder.begin(watch.summary, self.source, may_repeat=self.may_repeat)
            self._store_gaps(watch)

    def end(self, watch: LiveSession, ending: str) -> None:
        if watch not in self.open:
            return
        findings = list(watch.detector.findings.values())
        for finding in findings:
            self.suppress(finding)
        self._store_gaps(watch)
        del self.open[watch]
        if ending == "ended" and not self._was_told(0, watch.session.id, watch.coverage.last_time):
            self.output.session(watch, has_ended=True)
        if self.recorder:
            gaps = [gap for gap in watch.coverage.gaps() if gap.kind in ("coverage", "path")]
            if ending == "stopped":
                gaps.append(
                    Gap("coverage", "watching stopped before the session was seen to end", time=time.time())
                )
            self.recorder.end(watch.session.id, findings, gaps, ending)

    def gap(self, gap: Gap, now: float, position: int | None = None) -> None:
        """A `position` is given for a gap that the records tell of, and so would tell of again."""
        if not self._folding:
            self._fold_until = now + _FOLDING
        self._folding.append((position, gap))
        if gap.kind in ("session-log", "manifest", "coverage") and (gap.session or gap.source):
            self._of_sessions.append(gap)

    def _unfold(self) -> None:
        fresh = GapTally()
        folding, self._folding = self._folding, []
        for position, gap in folding:
            if position is None or not self._is_old_gap(position, gap):
                fresh.add(gap)
        for gap in fresh:
            self.output.gap(gap)
        for watch in self.open:
            self._store_gaps(watch)

    def _store_gaps(self, watch: LiveSession) -> None:
        session, gaps = watch.session, watch.take_gaps()
        own = [gap for gap in self._of_sessions if gap.session == session.id or gap.source == session.source]
        for gap in own:
            self._of_sessions.remove(gap)
        for gap in (*gaps, *own):
            if self.recorder:
                self.recorder.add(session.id, gap)

    def _is_old_gap(self, position: int, gap: Gap) -> bool:
        if self.progress is None or self._before is None:
            return False
        # A hole in the serial numbers is noticed sooner or later, by how fast the log is read.
        if gap.kind == "lost":
            return self._was_told(position, gap.message, gap.time, gap.count)
        self.progress.marks[_GAPS] = max(self.progress.marks.get(_GAPS, 0), position)
        return position <= self._before.marks.get(_GAPS, -1)

    def flush(self, now: float, *, final: bool = False) -> None:
        for gap in self.output.dropped():
            self.gap(gap, now)
        if self._folding and (final or now >= self._fold_until):
            self._unfold()
        if self.recorder:
            self.recorder.flush(now)


def _identity(item: AttributedEvent | Finding | Gap) -> tuple[object, ...]:
    return (item.rule, item.tool_call, item.resource) if isinstance(item, Finding) else (item,)
