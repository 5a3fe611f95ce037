"""The loop of `tail`: read the source and the agents' logs, judge, report, and let ended sessions go."""

import os
import time
from collections.abc import Callable, Iterable

from fencekernel.agents.logs.follow import DORMANT, SessionFollower
from fencekernel.analysis.dispatch import LOG_GRACE, Dispatcher, WatchConfig
from fencekernel.analysis.live_session import LiveSession
from fencekernel.correlate.coverage import RULES_HINT
from fencekernel.model.errors import FencekernelError
from fencekernel.model.event import Event
from fencekernel.model.gap import Gap
from fencekernel.model.sink import Ending
from fencekernel.tail.publisher import Publisher
from fencekernel.telemetry import procfs
from fencekernel.telemetry.audit.health import COVERAGE_UNKNOWN, Health
from fencekernel.telemetry.audit.rule_coverage import AuditTarget
from fencekernel.telemetry.audit.stream import PositionedItem
from fencekernel.telemetry.sources import FileSource, Source

MAX_SESSIONS = 256
# How long a session is kept after its last known process. With no fork records, one may be unknown.
LINGER, LINGER_WITHOUT_FORKS = 5.0, 600.0
_PAUSE, _PAUSE_WITH_NO_SESSION = 0.1, 0.4
# After a signal, how long what is already waiting is still read.
MAX_STOP_SECONDS = 30.0
_MAX_CATCH_UP_SECONDS = 30.0


class Interval:
    def __init__(self, seconds: float) -> None:
        self._seconds, self.next = seconds, 0.0

    def is_due(self, now: float) -> bool:
        if now < self.next:
            return False
        self.next = now + self._seconds
        return True


class TailLoop:
    """Reads the source and the agents' logs in turn, until the source ends or a signal stops it."""

    def __init__(
        self, source: Source, config: WatchConfig, logs: SessionFollower, publisher: Publisher
    ) -> None:
        self.source, self.logs, self.publisher = source, logs, publisher
        self.dispatcher = Dispatcher(config, publisher.sinks_for, publisher.gap)
        self.is_told_to_stop = self.is_told_to_hurry = self.is_told_to_reload = False
        self.new_log_roots: Callable[[], list[str]] = list
        self._output, self._config = publisher.output, config
        self._health = (
            Health(needs_auditd=source.kind != "netlink")
            if source.uses_audit and source.is_this_host
            else None
        )
        self._own_pid = os.getpid() if source.is_this_host else None
        self._running: list[Event] = []
        self._sweeping = Interval(300)
        self._emptied: dict[LiveSession, tuple[float, float]] = {}
        self._tidying, self._asking, self._listing, self._saving = (
            Interval(0.5),
            Interval(2),
            Interval(10),
            Interval(2),
        )

    def start(self) -> None:
        now, source = time.monotonic(), self.source
        self._select()
        if source.is_this_host:
            self._running = procfs.running()
        for warning in source.warnings:
            self._output.say(f"warning: {warning}")
        if self._health and not self._health.can_ask:
            self._output.say(f"warning: {COVERAGE_UNKNOWN}")
        self._check_host(now)
        # Old events must not be judged before the calls that explain them have been read.
        while self._read_logs(now) and source.can_wait and time.monotonic() < now + _MAX_CATCH_UP_SECONDS:
            pass
        self._commit(now)

    def run(self, reload: Callable[[], None]) -> None:
        try:
            self._loop(reload)
        except FencekernelError:
            # The source has failed. What it gave before is still reported and sealed.
            self.finish(time.monotonic())
            raise
        self.finish(time.monotonic())

    def _loop(self, reload: Callable[[], None]) -> None:
        writer, stop_by = self._output.writer, None
        while not self.source.has_ended and writer.status is None:
            if self.is_told_to_stop and stop_by is None:
                stop_by = time.monotonic() + MAX_STOP_SECONDS
                self.source.stop()
            if stop_by and (self.is_told_to_hurry or time.monotonic() > stop_by):
                break
            if self.is_told_to_reload:
                self.is_told_to_reload = False
                reload()
                self._asking.next = self._listing.next = 0.0
            if self.source.can_wait and self._output.is_backed_up:
                if stop_by:
                    break
                writer.pump(_PAUSE)
                continue
            self.poll(time.monotonic())
            if self.source.is_idle and not self.source.has_ended:
                pause_ends = time.monotonic() + (
                    _PAUSE if self.dispatcher.sessions else _PAUSE_WITH_NO_SESSION
                )
                writer.pump(_PAUSE)
                time.sleep(max(pause_ends - time.monotonic(), 0))

    def poll(self, now: float) -> None:
        items = self.source.read(now)
        self._read_logs(now)
        self._take(items, now)
        self.dispatcher.release(now)
        self._check_host(now)
        if (
            self._tidying.is_due(now)
            or (items and not self.source.is_idle)
            or len(self.dispatcher.sessions) > MAX_SESSIONS
        ):
            self._tidy(now)
        self.publisher.flush(now)
        self._output.draw(now, self.publisher.open)
        self._commit(now)

    def finish(self, now: float) -> None:
        self._read_logs(now, final=True)
        self._take(self.source.read(now, final=True), now)
        self.dispatcher.release(now, final=True)
        self._asking.next = 0.0
        self._check_host(now)
        self._report_unseen(now, final=True)
        is_cut_short = not self.source.has_ended
        if is_cut_short and not self.publisher.checkpoint:
            self._tell_gaps([Gap("coverage", "watching stopped before all that was waiting had been read")])
        # Before the sessions are closed, since a restart must read them again.
        self._update_checkpoint()
        for live in list(self.dispatcher.sessions):
            if self.source.is_this_host:
                live.notice_deaths(float("inf"))
            live.prune()
            self._retire(
                live,
                "stopped" if is_cut_short or (self.is_told_to_stop and live.has_processes) else "ended",
            )
        self.publisher.flush(now, final=True)
        self._output.finish()
        self._output.writer.commit(self.publisher.checkpoint.encode() if self.publisher.checkpoint else None)

    def _read_logs(self, now: float, *, final: bool = False) -> bool:
        changed = self.logs.poll(now, final=final)
        for followed in changed:
            self.dispatcher.notice(followed)
        while self.logs.gaps:
            self.publisher.gap(self.logs.gaps.pop(0))
        return bool(changed)

    def _take(self, items: list[PositionedItem], now: float) -> None:
        times = (item.time for _, item in items if isinstance(item, Event))
        if self._running and (items or self.source.is_idle):
            # A younger process is told of by the events themselves.
            first = min(next(times, self.source.since), self.source.since or float("inf"))
            for event in self._running:
                if (event.time < first or self.source.kind == "ebpf") and event.actor.pid != self._own_pid:
                    self.dispatcher.take(items[0][0] if items else self.source.unfinished, event, now)
            self._running = []
        for position, item in items:
            if isinstance(item, Gap):
                if item.kind == "rules":
                    self._listing.next = min(self._listing.next, now + 1)
                if self._health and not self._health.is_news(item):
                    continue
            elif item.actor.pid == self._own_pid:
                continue
            self._output.save(item)
            self.dispatcher.take(position, item, now)
        self._tell_gaps(self.source.gaps)
        self.source.gaps.clear()

    def _tell_gaps(self, gaps: Iterable[Gap]) -> None:
        for gap in gaps:
            self._output.save(gap)
            self.dispatcher.spread(gap)
            self.publisher.gap(gap)

    def _targets(self) -> list[AuditTarget]:
        targets = [AuditTarget(label=name) for name in sorted(self._config.profiles)]
        if self._config.pid and (actor := procfs.actor_of(self._config.pid)):
            targets.append(AuditTarget(actor.label, actor.uid, actor.pid))
        if self._config.follows_logs and not targets:
            targets = [AuditTarget(uid=uid) for uid in self.logs.named_owners()] or [AuditTarget()]
        return targets

    def _select(self) -> None:
        for root in self.new_log_roots():
            self.logs.add(root, named=False)
        self.source.select(self._config.profiles, self._config.pid, self.logs.roots)

    def _check_host(self, now: float) -> None:
        if self._asking.is_due(now):
            self._select()
            self._tell_gaps(self._health.losses() if self._health else ())
        if self._health and self._listing.is_due(now):
            for gap, fix in self._health.blind_spots(self._targets()):
                self._output.say(f"warning: {gap.message}. To fix it: {fix}")
                self._tell_gaps([gap])

    def _tidy(self, now: float) -> None:
        dispatcher, is_idle = self.dispatcher, self.source.is_idle
        linger = LINGER if dispatcher.are_forks_logged else LINGER_WITHOUT_FORKS
        for live in list(dispatcher.sessions):
            if live.session.has_log:
                live.read_until(dispatcher.dispatched_time)
            # While we are behind, a process that has ended may still have events to come.
            if self.source.is_this_host and is_idle:
                live.notice_deaths(dispatcher.dispatched_time)
            live.prune()
            if live.has_processes and not self._has_fallen_silent(live):
                self._emptied.pop(live, None)
                continue
            since, since_in_log = self._emptied.setdefault(live, (now, dispatcher.queued_time))
            # Its exits are known before the events that came ahead of them have been given to it.
            past_its_end = dispatcher.dispatched_time - max(since_in_log, live.coverage.last_time)
            waited = max((now - max(since, live.last_arrival)) * is_idle, past_its_end)
            if waited > linger and past_its_end >= 0 and not live.held:
                self._retire(live, "ended")
        crowd = sorted(dispatcher.sessions, key=lambda live: (live.has_processes, live.last_arrival))
        for live in crowd[: max(len(crowd) - MAX_SESSIONS, 0)]:
            if live.has_processes:
                message = f"there are over {MAX_SESSIONS} sessions at once, so this one is no longer followed"
                self.publisher.gap(Gap("coverage", message, time=time.time(), session=live.session.id))
            self._retire(live, "stopped" if live.has_processes else "ended")
        self._report_unseen(now)
        if self._sweeping.is_due(dispatcher.dispatched_time):
            is_alive = procfs.is_alive if self.source.is_this_host else lambda _: False
            dispatcher.forget_processes(dispatcher.dispatched_time - DORMANT, is_alive)
        for followed, finder in list(dispatcher.finders.items()):
            if finder.live is None and now - followed.changed > 2 * DORMANT:
                dispatcher.forget(followed)
                self.logs.forget(followed)

    def _has_fallen_silent(self, live: LiveSession) -> bool:
        """Another host's log may not tell of a tree's end. If it goes on, its label opens it anew."""
        silence = self.dispatcher.dispatched_time - live.coverage.last_time
        longest = DORMANT if self.dispatcher.are_forks_logged else LINGER
        return bool(live.profile) and not self.source.is_this_host and not live.held and silence > longest

    def _retire(self, live: LiveSession, ending: Ending) -> None:
        live.release(time.monotonic(), final=True)
        live.read_until(self.dispatcher.dispatched_time, is_last=ending == "ended")
        if live.has_events:
            self.publisher.record_gaps(live)
        gaps = live.summary.gaps = [gap for gap in live.coverage.gaps() if gap.kind in ("coverage", "path")]
        if ending == "stopped":
            gaps.append(
                Gap("coverage", "watching stopped before the session was seen to end", time=time.time())
            )
        live.finish(ending)
        self.dispatcher.remove(live)
        self._emptied.pop(live, None)

    def _report_unseen(self, now: float, *, final: bool = False) -> None:
        """An agent that runs commands, and of which the kernel says nothing, is a blind spot."""
        source, dispatcher = self.source, self.dispatcher
        if not (source.is_idle or final):
            return
        since = (
            (source.is_this_host and source.since) or dispatcher.first_time or source.since or float("inf")
        )
        until = (time.time() if source.is_this_host else dispatcher.latest_time) - (0 if final else LOG_GRACE)
        for finder in dispatcher.finders.values():
            calls = () if finder.live or finder.is_reported_unseen else finder.session.calls.values()
            after = max(since, finder.seen_until)
            if any(
                call.kind == "shell" and call.status == "ok" and after < call.start < until for call in calls
            ):
                finder.is_reported_unseen = True
                hint = RULES_HINT if source.uses_audit else "name its process with --pid"
                message = f"the agent's log shows commands, but none of its processes is seen; {hint}"
                self.publisher.gap(
                    Gap("unseen-session", message, time=time.time(), session=finder.session.id)
                )

    def _update_checkpoint(self) -> None:
        if (checkpoint := self.publisher.checkpoint) and isinstance(self.source, FileSource):
            checkpoint.landmarks, checkpoint.reached = (
                list(self.source.log.landmarks),
                self.source.log.position,
            )
            waiting = (self.source.unfinished, self.dispatcher.unfinished, self.publisher.unfinished)
            settled = min(position for position in waiting if position is not None)
            checkpoint.settled = max(checkpoint.settled, settled)
            checkpoint.restart = min(settled, self.dispatcher.oldest_needed(settled))
            checkpoint.saved_at = time.time()

    def _commit(self, now: float) -> None:
        writer, checkpoint = self._output.writer, self.publisher.checkpoint
        if checkpoint and (writer.has_messages or (self._saving.is_due(now) and not writer.backlog)):
            self._update_checkpoint()
            writer.commit(checkpoint.encode())
        else:
            writer.commit()
