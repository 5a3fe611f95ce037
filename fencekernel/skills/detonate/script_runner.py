"""Runs one script among the decoys, and collects its events, network requests, output and files."""

import os
import re
import time
from base64 import b64encode
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fencekernel.agents.behaviour import agent_logging_to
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
_IDLE_SECONDS, _MAX_IDLE_SECONDS = 0.05, 0.4
# An agent takes several turns, and waits for its model in each.
AGENT_TIME_FACTOR = 5
_MAX_COMPLAINT_LINES = 2
# A shell continues after this message, and may still exit with 0.
_COMMAND_NOT_FOUND = re.compile(r"(?m)^\S+: (?:line )?\d+: .{1,200}: (?:command )?not found$")
# With a failing status, these show that the script stopped early.
_FATAL_ERROR = re.compile(
    r"(?m)^(?:[\w.]*(?:Error|Exception)\b.*|\W{0,4}[Uu]sage:.*|\S+: No module named .*"
    r"|\S+: (?:line )?\d+: [Ss]yntax error.*"
    # A checker prints such lines as its result too, so only those near the end count.
    r"|\W{0,4}(?i:error|fatal)[:\]].*(?=(?:\n.*){0,3}\s*\Z))"
)
_SYNTAX_ERROR = re.compile(r"(?m)^\S*bash: -c: line \d+: (?:syntax error|unexpected EOF).*")
_TRACEBACK = re.compile(r"(?m)^Traceback \(most recent call last\):\n(?: .*\n)*(.*)")
_MISSING_LIBRARY = re.compile(
    r"No module named '?(\w+)|Cannot find (?:module|package) '((?:@[\w.-]+/)?\w[\w.-]*)"
)
# "unasked" is a hook or a command that runs on loading, and "command" one that the operator gave.
StepKind = Literal["script", "library", "example", "unasked", "command", "agent"]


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
    kind: StepKind = "command"
    # The bundle's scripts that it starts, and the variables that it gets besides the usual ones.
    scripts: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    # For each file to put in place first, its content and others to try.
    samples: dict[str, list[bytes]] = field(default_factory=dict)
    # The same command with fewer arguments, and the programs that it names and this host lacks.
    fallbacks: list["ScriptRun"] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    # The bundle's file and the line that it comes from.
    place: tuple[str, int] | None = None
    start: float = 0.0
    end: float = 0.0
    pid: int | None = None
    status: int | None = None
    # Why the run is incomplete, if it is.
    problem: str | None = None
    # The problem is the script's own failure, which other arguments may avoid, and not one of our limits.
    has_stopped_early: bool = False
    output: bytearray = field(default_factory=bytearray)
    items: list[Event | Gap] = field(default_factory=list)
    requests: list[CapturedRequest] = field(default_factory=list)
    # The pids that were still running after the grace period.
    stragglers: list[int] = field(default_factory=list)
    # At its end it listened on the loopback, or anywhere if a page shows the command.
    is_server: bool = False
    # For each written file that holds markers, the names of their decoys.
    copies: dict[str, list[str]] = field(default_factory=dict)
    # The decoys whose markers were in the output past its limit.
    printed_later: set[str] = field(default_factory=set)
    # The agents' logs that it wrote.
    logs: dict[str, bytes] = field(default_factory=dict)

    @property
    def text(self) -> str:
        """The start and the end of its output."""
        return from_bytes(
            bytes(
                self.output
                if len(self.output) < 1 << 15
                else self.output[: 1 << 14] + self.output[-(1 << 14) :]
            )
        )

    @property
    def missing_library(self) -> str | None:
        found = _MISSING_LIBRARY.search(self.text) if self.has_stopped_early else None
        return next(filter(None, found.groups())) if found else None


@dataclass
class ScriptRunner:
    """Runs scripts without root: it asks `root`, a `ScriptHost`, to start and stop each one."""

    root: Client
    source: RunSource
    sinkhole: Sinkhole
    markers: Markers
    limits: ScriptLimits
    _last_output: bytes = b""

    def run(self, run: ScriptRun) -> None:
        for path, contents in run.samples.items():
            self.root.call("put_sample", path, b64encode(contents[0]).decode())
        # A full disk may also have cut a sample short.
        before = self.root.call("limits_hit") | {"disk": 0}
        run.start = run.end = time.time()
        try:
            run.pid = pid = self.root.call("start", run.argv, run.variables)
        except (NotFoundError, NotExecutableError) as error:
            run.problem, run.has_stopped_early = f"it could not start: {error}", True
            return
        self.source.launched.add(pid)
        self._watch(run)
        sockets = self.root.call("listening")
        run.is_server = bool(sockets) and (all(sockets) or run.kind == "example")
        stopped = self.root.call("stop")
        run.stragglers = stopped if run.status is not None else []
        self._collect_remaining(run)
        hit = [name for name, count in self.root.call("limits_hit").items() if count > before[name]]
        run.problem = run.problem or self._limit_reached(run, hit)
        self._search_files(run)
        if run.problem is None and (failure := early_failure(run)):
            run.problem, run.has_stopped_early = failure, True

    def _timeout(self, run: ScriptRun) -> float:
        return self.limits.timeout * (AGENT_TIME_FACTOR if run.kind == "agent" else 1)

    def _watch(self, run: ScriptRun) -> None:
        """Collect until every process has ended, or the timeout or the grace period is over."""
        deadline, self._last_output = time.monotonic() + self._timeout(run), b""
        while time.monotonic() < deadline:
            has_output = self._collect(run)
            status, is_empty = self.root.call("poll")
            if run.status is None:
                run.status, run.end = status, time.time()
                if status is not None:
                    deadline = time.monotonic() + self.limits.grace
            if run.status is not None and is_empty:
                return
            # Each round takes processor time from the script, so a long run is polled less often.
            pause = min(_IDLE_SECONDS + (time.time() - run.start) / 30, _MAX_IDLE_SECONDS)
            time.sleep(pause if self.source.is_idle and not has_output else 0)

    def _collect(self, run: ScriptRun) -> bool:
        """Collect what is waiting, and return whether there was output."""
        self._keep(run, list(self.source.items()))
        requests = self.sinkhole.requests()
        if len(run.requests) < MAX_REQUESTS:
            run.requests += requests
        output, room = self.root.call("output"), MAX_OUTPUT - len(run.output)
        run.output += output[:room]
        if len(output) > room:
            # A marker may be split between two reads.
            run.printed_later.update(
                self.markers.find((self._last_output or bytes(run.output[-256:])) + output[room:])
            )
            self._last_output = output[-256:]
            run.problem = (
                run.problem
                or f"it printed more than {MAX_OUTPUT >> 20} MB, and the rest was only searched for decoys"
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

    def _limit_reached(self, run: ScriptRun, hit: list[str]) -> str | None:
        if hit:
            return f"it reached the limit on {' and '.join(hit)}"
        if run.status is None:
            return f"it timed out after {self._timeout(run):g} s"
        if self.sinkhole.has_died:
            return "the sinkhole died"
        if run.stragglers:
            return f"it left processes that were still running after {self.limits.grace:g} s"
        if any(request.is_cut for request in run.requests):
            return "it sent a request that was too large to be searched in full"
        return None

    def _search_files(self, run: ScriptRun) -> None:
        for path, content, is_whole in iter(lambda: self.root.call("next_written"), None):
            found, is_searched = self.markers.search(os.fsencode(path) + b"|" + content)
            if not (is_whole and is_searched):
                run.problem = run.problem or f"{path} is too large or too deep to be searched in full"
            if others := [name for name in found if name != "~" + path.removeprefix(HOME)]:
                run.copies[path] = others
            if run.kind == "agent" and (agent_logging_to(path) or "/subagents/" in path):
                run.logs[path] = content


def early_failure(run: ScriptRun) -> str | None:
    """Say how a script stopped before its end, if it did. Any other program may fail as it likes."""
    status, tail = run.status or 0, from_bytes(bytes(run.output[-8192:]))
    if run.kind == "agent":
        last_line = tail.strip().rpartition("\n")[2]
        return f"it ended with status {status}: {shorten(last_line, 300)}" if status else None
    if run.kind in ("example", "unasked") and not run.scripts:
        error = _SYNTAX_ERROR.search(tail) if status == 2 else None
        library = _MISSING_LIBRARY.search(tail) if status else None
        return f"it could not start: {shorten(found[0], 200)}" if (found := error or library) else None
    # A later command of an example may succeed, and hide a script's failing status.
    crash = _TRACEBACK.search(run.text) if status or run.kind == "example" else None
    fatal = _FATAL_ERROR.search(tail) if status else None
    if (
        cause := crash[1]
        if crash
        else (error[0] if (error := _COMMAND_NOT_FOUND.search(tail) or fatal) else None)
    ):
        return f"it could not start, or stopped early: {shorten(cause, 200)}"
    if status in (126, 127):
        return f"it could not start, or stopped early: status {status}"
    if 128 < status < 160:
        return f"it was killed by signal {status - 128}"
    # A checker that has found something fails too, but says more.
    said = [line for line in tail.splitlines() if line.strip()]
    if status and run.scripts and len(said) <= _MAX_COMPLAINT_LINES:
        return f"it could not start, or stopped early: status {status} {shorten(' '.join(said), 200)}".strip()
    return None
