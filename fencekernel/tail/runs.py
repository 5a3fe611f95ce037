"""Follows every run and every grant on the host, by the notices that root puts in the audit log."""

from collections.abc import Callable, Iterator
from functools import lru_cache

from fencekernel.analysis.run_summary import follow_history
from fencekernel.detect.context import Context
from fencekernel.model.errors import InputError
from fencekernel.model.event import Event
from fencekernel.model.gap import Gap
from fencekernel.model.labels import base_label
from fencekernel.model.run import PolicyChange, RunRecord
from fencekernel.policy.history import PolicyHistory
from fencekernel.policy.model import Policy
from fencekernel.sandbox import registry
from fencekernel.sandbox.run_events import RunEvents, run_in

# An ended run is kept this long, since its sessions are opened after their events have waited.
_KEEP_SECONDS = 120.0
_MAX_RUNS = 4096


class _Run(RunEvents):
    def __init__(self, record: RunRecord, base: str, load: Callable[[str], Policy | None]) -> None:
        super().__init__(PolicyHistory(load, record))
        self.record, self.base = record, base
        # Until its exec, the process under the run's profile is still the launcher.
        self.has_begun = False


class RunTracker:
    """Completes the events of runs, and knows the policy of each run and installed profile at any time."""

    def __init__(
        self,
        labels: set[str],
        announce: Callable[[RunRecord | PolicyChange, int], None],
        on_gap: Callable[[Gap], None],
        *,
        follows_runs: bool,
    ) -> None:
        """It keeps the runs' labels in `labels`, and gives `announce` each notice's position in the log."""
        # Without `follows_runs`, a run is still completed if its agent's log is watched.
        self._labels = labels if follows_runs else set()
        self._announce = announce if follows_runs else lambda *_: None
        self._on_gap = on_gap
        self._load = lru_cache(maxsize=16)(self._read_policy)
        # By label, the oldest first. One label serves one run after another.
        self._runs: dict[str, list[_Run]] = {}
        self._installed: dict[str, RunEvents] = {}

    def _read_policy(self, digest: str) -> Policy | None:
        try:
            return registry.published_policy(digest)
        except InputError as error:
            self._on_gap(Gap("manifest", f"events are not compared with the policy of their time: {error}"))
            return None

    def adopt_running(self) -> None:
        """Take up the runs and grants whose notices were logged before watching began."""
        for state in (*registry.run_states(), *registry.installed_states()):
            if state.run:
                self._begin(state.run, state.base).has_begun = True
            history = self._events_of(state.label).history
            run = state.run.id if state.run else None
            history.changes += (
                PolicyChange(one.given, state.label, run, one, state.policy) for one in state.active
            )

    def _begin(self, record: RunRecord, base: str) -> _Run:
        runs = self._runs.setdefault(record.label, [])
        # A log that is read again has the start of a run that was adopted, and all its grants.
        runs[:] = [run for run in runs if run.record.id != record.id]
        runs.append(_Run(record, base, self._load))
        self._labels.add(record.label)
        return runs[-1]

    def _events_of(self, label: str) -> RunEvents:
        if runs := self._runs.get(label):
            return runs[-1]
        return self._installed.setdefault(label, RunEvents(PolicyHistory(self._load)))

    def take(self, position: int, event: Event) -> Iterator[Event]:
        """Yield the events to analyse in place of this one."""
        if event.notice:
            yield from self._take_notice(position, event)
        elif self._runs and (runs := self._runs.get(base_label(event.actor.label))):
            run = runs[-1]
            run.has_begun |= event.kind == "exec"
            if run.has_begun:
                yield from run.take(event)
                yield from run.requests()
        else:
            yield event

    def _take_notice(self, position: int, event: Event) -> Iterator[Event]:
        notice = event.notice or {}
        kind, label = notice["kind"], notice["label"]
        if kind == "start":
            self._forget_old(event.time)
            self._announce(self._begin(run_in(notice), notice["policy"]).record, position)
        elif label in self._runs or (kind == "grant" and "run" not in notice):
            events = self._events_of(label)
            yield from events.take(event)
            yield from events.rest() if kind == "end" else events.requests()
            if kind == "grant":
                self._announce(events.history.changes[-1], position)
            elif kind == "end" and events.history.run:
                self._announce(events.history.run, position)

    def _forget_old(self, now: float) -> None:
        # A run whose supervisor was killed has no end.
        surplus = list(self._runs)[:-_MAX_RUNS]
        for label, runs in list(self._runs.items()):
            ends = [run.record.started for run in runs[1:]] + [now]
            runs[:] = [
                run
                for run, end in zip(runs, ends, strict=True)
                if (run.record.ended or end) > now - _KEEP_SECONDS
            ]
            if not runs or label in surplus:
                del self._runs[label]
                self._labels.discard(label)

    def attach(self, context: Context, event: Event) -> PolicyHistory | None:
        """Give a new session its run's policy, or its installed profile's grants. `event` is its first."""
        label = base_label(event.actor.label)
        if runs := self._runs.get(label):
            run = next((run for run in reversed(runs) if run.record.started <= event.time + 0.05), runs[0])
            history, base = run.history, self._load(run.base)
        elif context.policy and label:
            history, base = self._events_of(label).history, context.policy
        else:
            return None
        if base:
            follow_history(context, history, base)
        return history
