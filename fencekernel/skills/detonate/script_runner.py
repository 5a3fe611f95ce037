"""Runs one script among the decoys, and collects its events, network requests, output and files."""

import os
import re
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from fencekernel.model.event import Event
from fencekernel.model.gap import Gap
from fencekernel.sandbox.audit_source import RunSource
from fencekernel.sandbox.launch import NotExecutableError, NotFoundError
from fencekernel.skills.detonate.decoys import HOME
from fencekernel.skills.detonate.markers import Markers
from fencekernel.skills.detonate.sinkhole import CapturedRequest, Sinkhole
from fencekernel.system.requests import Client
from fencekernel.text.display import from_bytes, shorten

MAX_EVENTS, MAX_REQUESTS, MAX_OUTPUT = 200_000, 20_000, 4 << 20
# A connection may still be on its way through the sinkhole after its sender has exited.
_SINKHOLE_WAIT_SECONDS = 1.0
_IDLE_SECONDS = 0.05
# A shell continues after this message, and may still exit with 0.
_COMMAND_NOT_FOUND = re.compile(r"(?m)^\S+: (?:line )?\d+: .{1,200}: (?:command )?not found$")
# With a failing status, these show that the script stopped early.
_FATAL_ERROR = re.compile(
    r"(?m)^(?:[\w.]*(?:Error|Exception)\b(?!: attempted relative).*|[Uu]sage: .*"
    r"|\S+: (?:line )?\d+: [Ss]yntax error.*)"
)


class ScriptLimits(NamedTuple):
    """The limits on one script, in seconds and MB. `grace` is the extra time for leftover processes."""

    timeout: float
    grace: float
    memory: int
    disk: int
    processes: int


@dataclass
class ScriptRun:
    """One run of a script, and everything that was collected from it."""

    name: str
    argv: list[str]
    start: float = 0.0
    end: float = 0.0
    pid: int | None = None
    status: int | None = None
    # Why the run is incomplete, if it is.
    problem: str | None = None
    output: bytearray = field(default_factory=bytearray)
    items: list[Event | Gap] = field(default_factory=list)
    requests: list[CapturedRequest] = field(default_factory=list)
    # The pids that were still running after the grace period.
    stragglers: list[int] = field(default_factory=list)
    # For each written file that holds markers, the names of their decoys.
    copies: dict[str, list[str]] = field(default_factory=dict)


@dataclass
class ScriptRunner:
    """Runs scripts without root: it asks `root`, a `ScriptHost`, to start and stop each one."""

    root: Client
    source: RunSource
    sinkhole: Sinkhole
    markers: Markers
    limits: ScriptLimits

    def run(self, run: ScriptRun) -> None:
        before = self.root.call("limits_hit")
        run.start = run.end = time.time()
        try:
            run.pid = pid = self.root.call("start", run.argv)
        except (NotFoundError, NotExecutableError) as error:
            run.problem = f"it could not start: {error}"
            return
        self.source.launched.add(pid)
        self._watch(run)
        stopped = self.root.call("stop")
        run.stragglers = stopped if run.status is not None else []
        self._collect_remaining(run)
        hit = [name for name, count in self.root.call("limits_hit").items() if count > before[name]]
        run.problem = run.problem or self._problem(run, hit)
        self._search_files(run)

    def _watch(self, run: ScriptRun) -> None:
        """Collect until every process has ended, or the timeout or the grace period is over."""
        deadline = time.monotonic() + self.limits.timeout
        while time.monotonic() < deadline:
            has_output = self._collect(run)
            status, is_empty = self.root.call("poll")
            if run.status is None:
                run.status, run.end = status, time.time()
                if status is not None:
                    deadline = time.monotonic() + self.limits.grace
            if run.status is not None and is_empty:
                return
            time.sleep(_IDLE_SECONDS if self.source.is_idle and not has_output else 0)

    def _collect(self, run: ScriptRun) -> bool:
        """Collect what is waiting, and return whether there was output."""
        self._keep(run, list(self.source.items()))
        requests = self.sinkhole.requests()
        if len(run.requests) < MAX_REQUESTS:
            run.requests += requests
        output, room = self.root.call("output"), MAX_OUTPUT - len(run.output)
        run.output += output[:room]
        if len(output) > room:
            run.problem = (
                run.problem or f"it printed more than {MAX_OUTPUT >> 20} MB, and the rest was not read"
            )
        return bool(output)

    def _keep(self, run: ScriptRun, items: list[Event | Gap]) -> None:
        if len(run.items) < MAX_EVENTS and len(run.requests) < MAX_REQUESTS:
            run.items += items
        else:
            run.problem = "it exceeded the limit on events or requests, so the rest was not analysed"

    def _collect_remaining(self, run: ScriptRun) -> None:
        """Collect what arrives after the script has ended, until the sinkhole is idle."""
        self._keep(run, list(self.source.so_far(self.root)))
        used_network = any(isinstance(item, Event) and item.address for item in run.items)
        count, quiet_since = -1, 0.0
        while (
            count != len(run.requests)
            or (used_network and time.monotonic() - quiet_since < _SINKHOLE_WAIT_SECONDS)
            or self.sinkhole.is_busy()
        ):
            if count != len(run.requests):
                count, quiet_since = len(run.requests), time.monotonic()
            self._collect(run)
            time.sleep(0.02)

    def _problem(self, run: ScriptRun, hit: list[str]) -> str | None:
        if hit:
            return f"it reached the limit on {' and '.join(hit)}"
        if run.status is None:
            return f"it timed out after {self.limits.timeout:g} s"
        if self.sinkhole.has_died:
            return "the sinkhole died"
        if run.stragglers:
            return f"it left processes that were still running after {self.limits.grace:g} s"
        tail = from_bytes(bytes(run.output[-8192:]))
        error = _COMMAND_NOT_FOUND.search(tail) or (run.status and _FATAL_ERROR.search(tail))
        if error or run.status in (126, 127):
            cause = shorten(error[0], 200) if error else f"status {run.status}"
            return f"it could not start, or stopped early: {cause}"
        return f"it was killed by signal {run.status - 128}" if 128 < run.status < 160 else None

    def _search_files(self, run: ScriptRun) -> None:
        for path, content in iter(lambda: self.root.call("next_written"), None):
            if content is None:
                run.problem = run.problem or "it made folders too deep to search"
                continue
            found = self.markers.find(os.fsencode(path) + b"|" + content)
            if others := [name for name in found if name != "~" + path.removeprefix(HOME)]:
                run.copies[path] = others
