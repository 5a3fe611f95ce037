"""The main loop of `tail`: reads events and agents' logs, analyses, reports, and closes ended sessions."""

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
from fencekernel.model.labels import base_label
from fencekernel.model.sink import Ending
from fencekernel.tail.publisher import Publisher
from fencekernel.tail.runs import RunTracker
from fencekernel.telemetry import procfs
from fencekernel.telemetry.audit.health import COVERAGE_UNKNOWN, Health
from fencekernel.telemetry.audit.rule_coverage import AuditTarget
from fencekernel.telemetry.audit.stream import PositionedItem
from fencekernel.telemetry.sources import FileSource, Source

MAX_SESSIONS = 256
# How long a session is kept after its last known process. With no fork records, one may be unknown.
LINGER_SECONDS, LINGER_SECONDS_WITHOUT_FORKS = 5.0, 600.0
_PAUSE_SECONDS, _IDLE_PAUSE_SECONDS = 0.1, 0.4
# How long queued input is still read after a signal to stop.
MAX_STOP_SECONDS = 30.0
_MAX_CATCH_UP_SECONDS = 30.0


class Interval:
    """A timer that is due at most once in `seconds`."""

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
        self,
        source: Source,
        config: WatchConfig,
        logs: SessionFollower,
        publisher: Publisher,
        *,
        follows_runs: bool = False,
    ) -> None:
        """With `follows_runs`, every run of this host is a session, whether or not its agent keeps a log."""
        self.source, self.logs, self.publisher = source, logs, publisher
        self.dispatcher = Dispatcher(config, publisher.sinks_for, publisher.gap)
        self.should_stop = self.should_stop_now = self.should_reload = False
        self.new_log_roots: Callable[[], list[str]] = list
        self._output, self._config = publisher.output, config
        self._runs = RunTracker(config.runs, publisher.announce, publisher.gap, follows_runs=follows_runs)
        config.history_for, config.name_for = self._runs.attach, publisher.name_for
        is_local_audit = source.uses_audit and source.is_this_host
        self._health = Health(needs_auditd=source.kind != "netlink") if is_local_audit else None
        self._own_pid = os.getpid() if source.is_this_host else None
        self._existing_processes: list[Event] = []
        self._idle_since: dict[LiveSession, tuple[float, float]] = {}
        self._sweep_timer = Interval(300)
        self._cleanup_timer = Interval(0.5)
        self._health_timer = Interval(2)
        self._audit_rules_timer = Interval(10)
        self._save_timer = Interval(2)

    def start(self) -> None:
        now, source = time.monotonic(), self.source
        self._update_source_filter()
        if source.is_this_host:
            self._existing_processes = procfs.running()
            self._runs.adopt_running()
        for warning in source.warnings:
            self._output.say(f"warning: {warning}")
        if self._health and not self._health.can_ask:
            self._output.say(f"warning: {COVERAGE_UNKNOWN}")
        self._check_host(now)
        # Old events must not be analysed before the calls that explain them have been read.
        while self._read_logs(now) and source.can_wait and time.monotonic() < now + _MAX_CATCH_UP_SECONDS:
            pass
        self._commit(now)

    def run(self, reload: Callable[[], None]) -> None:
        try:
            self._loop(reload)
        except FencekernelError:
            # The source has failed. What was read before is still reported and sealed.
            self.finish(time.monotonic())
            raise
        self.finish(time.monotonic())

    def _loop(self, reload: Callable[[], None]) -> None:
        writer, stop_by = self._output.writer, None
        while not self.source.has_ended and writer.status is None:
            if self.should_stop and stop_by is None:
                stop_by = time.monotonic() + MAX_STOP_SECONDS
                self.source.stop()
            if stop_by and (self.should_stop_now or time.monotonic() > stop_by):
                break
            if self.should_reload:
                self.should_reload = False
                reload()
                self._health_timer.next = self._audit_rules_timer.next = 0.0
            if self.source.can_wait and self._output.is_backed_up:
                if stop_by:
                    break
                writer.pump(_PAUSE_SECONDS)
                continue
            self.poll(time.monotonic())
            if self.source.is_idle and not self.source.has_ended:
                pause = _PAUSE_SECONDS if self.dispatcher.sessions else _IDLE_PAUSE_SECONDS
                pause_ends = time.monotonic() + pause
                writer.pump(_PAUSE_SECONDS)
                time.sleep(max(pause_ends - time.monotonic(), 0))

    def poll(self, now: float) -> None:
        items = self.source.read(now)
        self._read_logs(now)
        self._take(items, now)
        self.dispatcher.release(now)
        self._check_host(now)
        is_busy = bool(items) and not self.source.is_idle
        if self._cleanup_timer.is_due(now) or is_busy or len(self.dispatcher.sessions) > MAX_SESSIONS:
            self._clean_up(now)
        self.publisher.flush(now)
        self._output.draw(now, self.publisher.open)
        self._commit(now)

    def finish(self, now: float) -> None:
        self._read_logs(now, final=True)
        self._take(self.source.read(now, final=True), now)
        self.dispatcher.release(now, final=True)
        self._health_timer.next = 0.0
        self._check_host(now)
        self._report_unseen(now, final=True)
        is_cut_short = not self.source.has_ended
        if is_cut_short and not self.publisher.checkpoint:
            self._publish_gaps([Gap("coverage", "watching stopped before all queued events were read")])
        # Before the sessions are closed, since a restart must read them again.
        self._update_checkpoint()
        for live in list(self.dispatcher.sessions):
            if self.source.is_this_host:
                live.notice_deaths(float("inf"))
            live.prune()
            is_stopped = is_cut_short or (self.should_stop and live.has_processes)
            self._close_session(live, "stopped" if is_stopped else "ended")
        self.publisher.flush(now, final=True)
        if left_out := self.source.left_out():
            self._output.say(left_out)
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
        if self._existing_processes and (items or self.source.is_idle):
            # A process that started later appears in the events themselves.
            first = min(next(times, self.source.since), self.source.since or float("inf"))
            for event in self._existing_processes:
                if (event.time < first or self.source.kind == "ebpf") and event.actor.pid != self._own_pid:
                    self.dispatcher.take(items[0][0] if items else self.source.unfinished, event, now)
            self._existing_processes = []
        for position, item in items:
            if isinstance(item, Gap):
                if item.kind == "rules":
                    self._audit_rules_timer.next = min(self._audit_rules_timer.next, now + 1)
                if self._health and not self._health.is_news(item):
                    continue
            elif item.actor.pid == self._own_pid:
                continue
            for taken in [item] if isinstance(item, Gap) else self._runs.take(position, item):
                self._output.save(taken)
                self.dispatcher.take(position, taken, now)
        self._publish_gaps(self.source.gaps)
        self.source.gaps.clear()

    def _publish_gaps(self, gaps: Iterable[Gap]) -> None:
        for gap in gaps:
            self._output.save(gap)
            self.dispatcher.spread(gap)
            self.publisher.gap(gap)

    def _targets(self) -> list[AuditTarget]:
        targets = [AuditTarget(label=name) for name in sorted(self._config.profiles)]
        if self._config.pid and (actor := procfs.actor_of(self._config.pid)):
            targets.append(AuditTarget(base_label(actor.label) or None, actor.uid, actor.pid))
        if self._config.follows_logs and not targets:
            targets = [AuditTarget(uid=uid) for uid in self.logs.named_owners()] or [AuditTarget()]
        return targets

    def _update_source_filter(self) -> None:
        for root in self.new_log_roots():
            self.logs.add(root, named=False)
        self.source.select(self._config.profiles, self._config.pid, self.logs.roots)

    def _check_host(self, now: float) -> None:
        if self._health_timer.is_due(now):
            self._update_source_filter()
            self._publish_gaps(self._health.losses() if self._health else ())
        if self._health and self._audit_rules_timer.is_due(now):
            for gap, fix in self._health.blind_spots(self._targets()):
                self._output.say(f"warning: {gap.message}. To fix it: {fix}")
                self._publish_gaps([gap])

    def _clean_up(self, now: float) -> None:
        dispatcher, is_idle = self.dispatcher, self.source.is_idle
        linger = LINGER_SECONDS if dispatcher.are_forks_logged else LINGER_SECONDS_WITHOUT_FORKS
        for live in list(dispatcher.sessions):
            if live.session.has_log:
                live.read_until(dispatcher.dispatched_time)
            # While we are behind, a process that has ended may still have events to come.
            if self.source.is_this_host and is_idle:
                live.notice_deaths(dispatcher.dispatched_time)
            live.prune()
            if live.has_processes and not self._has_timed_out(live):
                self._idle_since.pop(live, None)
                continue
            since, since_in_log = self._idle_since.setdefault(live, (now, dispatcher.queued_time))
            # A session's exits are known before its earlier events have been dispatched to it.
            past_its_end = dispatcher.dispatched_time - max(since_in_log, live.coverage.last_time)
            waited = max(now - max(since, live.last_arrival) if is_idle else 0, past_its_end)
            if waited > linger and past_its_end >= 0 and not live.held:
                self._close_session(live, "ended")
        ranked = sorted(dispatcher.sessions, key=lambda live: (live.has_processes, live.last_arrival))
        for live in ranked[: max(len(ranked) - MAX_SESSIONS, 0)]:
            if live.has_processes:
                message = f"there are over {MAX_SESSIONS} sessions at once, so this one is no longer followed"
                self.publisher.gap(Gap("coverage", message, time=time.time(), session=live.session.id))
            self._close_session(live, "stopped" if live.has_processes else "ended")
        self._report_unseen(now)
        if self._sweep_timer.is_due(dispatcher.dispatched_time):
            is_alive = procfs.is_alive if self.source.is_this_host else lambda _: False
            dispatcher.forget_processes(dispatcher.dispatched_time - DORMANT, is_alive)
        for followed, finder in list(dispatcher.finders.items()):
            if finder.live is None and now - followed.changed > 2 * DORMANT:
                dispatcher.forget(followed)
                self.logs.forget(followed)

    def _has_timed_out(self, live: LiveSession) -> bool:
        """Another host's log may not show a process tree's end. A later event reopens it by its label."""
        silence = self.dispatcher.dispatched_time - live.coverage.last_time
        longest = DORMANT if self.dispatcher.are_forks_logged else LINGER_SECONDS
        return bool(live.profile) and not self.source.is_this_host and not live.held and silence > longest

    def _close_session(self, live: LiveSession, ending: Ending) -> None:
        live.release(time.monotonic(), final=True)
        live.read_until(self.dispatcher.dispatched_time, is_last=ending == "ended")
        if live.has_events:
            self.publisher.record_gaps(live)
        gaps = live.summary.gaps = [gap for gap in live.coverage.gaps() if gap.kind in ("coverage", "path")]
        if ending == "stopped":
            message = "watching stopped before the session was seen to end"
            gaps.append(Gap("coverage", message, time=time.time()))
        live.finish(ending)
        self.dispatcher.remove(live)
        self._idle_since.pop(live, None)

    def _report_unseen(self, now: float, *, final: bool = False) -> None:
        """Report a gap for each agent whose log shows commands while the kernel shows no process."""
        source, dispatcher = self.source, self.dispatcher
        if not (source.is_idle or final):
            return
        local_since = source.since if source.is_this_host else None
        since = local_since or dispatcher.first_time or source.since or float("inf")
        # Events that have been read may still be waiting to be dispatched to their session.
        latest = dispatcher.latest_time if final else dispatcher.dispatched_time
        until = (time.time() if source.is_this_host else latest) - (0 if final else LOG_GRACE)
        for finder in dispatcher.finders.values():
            if finder.live or finder.is_reported_unseen:
                continue
            session, after = finder.session, max(since, finder.seen_until)
            if (session.end or 0) < after:
                continue
            commands = (call for call in session.calls.values() if call.kind == "shell")
            if any(call.status == "ok" and after < call.start < until for call in commands):
                finder.is_reported_unseen = True
                hint = RULES_HINT if source.uses_audit else "name its process with --pid"
                message = f"the agent's log shows commands, but none of its processes is seen; {hint}"
                self.publisher.gap(Gap("unseen-session", message, time=time.time(), session=session.id))

    def _update_checkpoint(self) -> None:
        if (checkpoint := self.publisher.checkpoint) and isinstance(self.source, FileSource):
            # While a restart reads the log again, it must not forget how far the last run got.
            log = self.source.log
            ahead = (mark for mark in checkpoint.landmarks if mark.position >= log.position)
            checkpoint.landmarks = list(dict.fromkeys([*log.landmarks, *ahead]))
            checkpoint.reached = max(checkpoint.reached, log.position)
            waiting = (self.source.unfinished, self.dispatcher.unfinished, self.publisher.unfinished)
            settled = min(position for position in waiting if position is not None)
            checkpoint.settled = max(checkpoint.settled, settled)
            checkpoint.restart = min(settled, self.dispatcher.oldest_needed(settled))
            checkpoint.saved_at = time.time()

    def _commit(self, now: float) -> None:
        writer, checkpoint = self._output.writer, self.publisher.checkpoint
        if checkpoint and (writer.has_messages or (self._save_timer.is_due(now) and not writer.backlog)):
            self._update_checkpoint()
            writer.commit(checkpoint.encode())
        else:
            writer.commit()
