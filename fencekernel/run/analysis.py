"""Attributes and judges a run's events as `tail` would, with the agents' logs that the run itself writes."""

import math
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence

from fencekernel.agents.logs.follow import FollowedSession, SessionFollower
from fencekernel.analysis.dispatch import Dispatcher, WatchConfig
from fencekernel.analysis.live_session import LiveSession, News
from fencekernel.detect.context import Context
from fencekernel.detect.sigma.load import RuleSet
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.event import Event
from fencekernel.model.finding import Finding
from fencekernel.model.gap import Gap, GapTally
from fencekernel.model.paths import is_within
from fencekernel.model.report import Report
from fencekernel.model.session import Session
from fencekernel.policy.model import Policy

# Wherever the agent's own folder has been moved to.
_AGENT_LOG = re.compile(
    r"/projects/[^/]+/[0-9a-f-]{36}\.jsonl$|/sessions/.*/rollout-[^/]*\.jsonl$|/chats/session-[^/]*\.jsonl?$"
)
_MAX_LOGS = 256

Listener = Callable[[AttributedEvent, LiveSession], None]


class RunAnalysis:
    def __init__(
        self, policy: Policy, label: str, rules: RuleSet, logs: Sequence[str], listeners: Sequence[Listener]
    ) -> None:
        """`logs` are the logs or folders that the operator has named."""
        self._policy, self._listeners = policy, listeners
        # Nothing is reported before the end, so an agent may take its time to begin its log.
        self._dispatcher = Dispatcher(
            WatchConfig(rules, self._context_for, {label}, follows_logs=True, log_grace=math.inf)
        )
        self._follower = SessionFollower(since=time.time() - 1)
        self._named = [os.path.abspath(path) for path in logs]
        self._written: set[str] = set()
        self._changed: dict[FollowedSession, None] = {}
        self._gaps = GapTally()
        for path in self._named:
            self._follower.add(path, named=True)

    def _context_for(self, session: Session, _first: Event, _home: str | None) -> Context:
        context = Context(session, self._policy.workspace, self._policy.home, self._policy)
        context.has_own_network = True
        return context

    def _is_ours(self, log: str) -> bool:
        return log in self._written or any(is_within(log, path) for path in self._named)

    def take(self, items: Iterable[Event | Gap]) -> None:
        now = time.monotonic()
        for item in items:
            if isinstance(item, Event) and item.outcome == "ok" and (item.target or item.access != "read"):
                path = item.target or item.path or ""
                if path[:1] == "/" and _AGENT_LOG.search(path) and len(self._written) < _MAX_LOGS:
                    self._written.add(path)
                    self._follower.add(os.path.dirname(path), named=False)
            self._dispatcher.take(0, item, now)

    def turn(self, *, final: bool = False) -> None:
        now = time.monotonic()
        self._changed |= dict.fromkeys(self._follower.poll(now, final=final))
        for followed in [each for each in self._changed if self._is_ours(each.session.source)]:
            del self._changed[followed]
            self._dispatcher.notice(followed)
        for gap in self._follower.gaps:
            if self._is_ours(gap.source or ""):
                self._gaps.add(gap)
        self._follower.gaps.clear()
        for news in self._dispatcher.release(now, final=final):
            if not isinstance(news, News):
                self._gaps.add(news[1])
            elif isinstance(news.item, AttributedEvent):
                for listener in self._listeners:
                    listener(news.item, news.watch)

    def finish(self, is_suppressed: Callable[[Finding], bool]) -> Report:
        self.turn(final=True)
        report = Report(gaps=list(self._gaps))
        for watch in (each for each in self._dispatcher.watches if each.coverage.confidences):
            list(watch.untraced(time.time(), final=True))
            report.sessions.append(watch.summary)
            for finding in watch.detector.findings.values():
                (report.suppressed if is_suppressed(finding) else report.findings).append(finding)
        for seeker in self._dispatcher.seekers.values():
            if seeker.watch is None and seeker.session.source in self._written:
                message = "no process could be matched with this log, so its calls explain nothing"
                report.gaps.append(Gap("unseen-session", message, source=seeker.session.source))
        if not any(watch.coverage.kinds["exec"] for watch in self._dispatcher.watches):
            message = "the kernel logged nothing of the command; `fencekernel doctor` checks the audit rules"
            report.gaps.append(Gap("rules", message))
        report.sort()
        return report
