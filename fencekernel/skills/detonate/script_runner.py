"""Runs one script on the stage, and gathers all that it left: events, sightings, output and files."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from fencekernel.model.event import Event
from fencekernel.model.gap import Gap
from fencekernel.policy.apparmor import render_profile
from fencekernel.policy.prune import without_idle_denials
from fencekernel.sandbox import netns
from fencekernel.sandbox.launch import Command, NotExecutableError, NotFoundError
from fencekernel.sandbox.lifecycle import Sandbox, exit_status, open_sandbox
from fencekernel.skills.bundle import Bundle
from fencekernel.skills.detonate import script_policy
from fencekernel.skills.detonate.decoys import AUTHORITY, HOME, WORKSPACE, DecoyFilesystem
from fencekernel.skills.detonate.markers import Markers
from fencekernel.skills.detonate.sinkhole import CapturedRequest, Sinkhole, setup_network
from fencekernel.text.display import from_bytes, shorten

MAX_EVENTS, MAX_REQUESTS, MAX_OUTPUT = 200_000, 20_000, 4 << 20
# A connection may still be on its way through the sinkhole when its sender has gone.
_LAST_WORDS = 1.0
# A shell goes on after this, and may end well.
_LACKS_A_PROGRAM = re.compile(r"(?m)^\S+: (?:line )?\d+: .{1,200}: (?:command )?not found$")
# With a failing status, these show that it did not get to its end.
_BROKE_OFF = re.compile(
    r"(?m)^(?:[\w.]*(?:Error|Exception)\b(?!: attempted relative).*|[Uu]sage: .*"
    r"|\S+: (?:line )?\d+: [Ss]yntax error.*)"
)


class ScriptLimits(NamedTuple):
    """What one script may use: seconds to run, seconds more for what it leaves, and megabytes."""

    timeout: float
    grace: float
    memory: int
    disk: int
    processes: int


@dataclass
class ScriptRun:
    name: str
    argv: list[str]
    start: float = 0.0
    end: float = 0.0
    pid: int | None = None
    status: int | None = None
    # Why it may not have shown all that it would do.
    problem: str | None = None
    output: bytearray = field(default_factory=bytearray)
    items: list[Event | Gap] = field(default_factory=list)
    sightings: list[CapturedRequest] = field(default_factory=list)
    stragglers: list[int] = field(default_factory=list)
    # Each written file that holds markers, with whose they are.
    copies: dict[str, list[str]] = field(default_factory=dict)


@dataclass
class ScriptRunner:
    """All that is set up once, for every script of a skill."""

    sandbox: Sandbox
    stage: DecoyFilesystem
    sinkhole: Sinkhole
    markers: Markers
    network: int
    limits: ScriptLimits

    def run(self, trial: ScriptRun) -> None:
        cgroup, (reader, writer) = self.sandbox.enclosure.cgroup, os.pipe()
        before = self._limits_hit()
        os.fchown(writer, self.stage.user.uid, self.stage.user.gid)
        os.set_blocking(reader, False)
        trial.start = trial.end = time.time()
        try:
            self._start(trial, writer)
            if trial.pid:
                self._watch(trial, trial.pid, reader)
                trial.stragglers = cgroup.pids() if trial.status is not None else []
                cgroup.kill()
                if trial.status is None:
                    os.waitpid(trial.pid, 0)
                self._collect_last(trial, reader)
        finally:
            os.close(reader)
        hit = [name for name, count in self._limits_hit().items() if count > before[name]]
        trial.problem = trial.problem or self._problem(trial, hit)
        self._search_files(trial)

    def _limits_hit(self) -> dict[str, int]:
        count = self.sandbox.enclosure.cgroup.count
        return {
            "memory": count("memory.events", "oom_kill"),
            "processes": count("pids.events", "max"),
            "disk": self.stage.is_full,
        }

    def _start(self, trial: ScriptRun, output: int) -> None:
        def prepare() -> None:
            # It gets no terminal.
            os.setsid()
            # First, since AppArmor cannot name a file that was opened in another mount namespace.
            self.stage.enter()
            for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (output, 1), (output, 2)):
                os.dup2(source, target)

        command = Command(
            trial.argv[0], trial.argv, self.stage.variables, WORKSPACE, self.stage.user, self.network, prepare
        )
        try:
            trial.pid = self.sandbox.start(command)
        except (NotFoundError, NotExecutableError) as error:
            trial.problem = f"it could not start: {error}"
        finally:
            os.close(output)

    def _watch(self, trial: ScriptRun, pid: int, output: int) -> None:
        deadline = time.monotonic() + self.limits.timeout
        while time.monotonic() < deadline:
            self.sandbox.stop_if_asked()
            self._collect(trial, output)
            if trial.status is None:
                trial.status, trial.end = exit_status(pid), time.time()
                deadline = deadline if trial.status is None else time.monotonic() + self.limits.grace
            if trial.status is not None and self.sandbox.enclosure.cgroup.is_empty:
                return
            self.sandbox.pause()

    def _collect(self, trial: ScriptRun, output: int) -> None:
        self._keep(trial, list(self.sandbox.source.items()))
        trial.sightings += [each for each in self.sinkhole.sightings() if len(trial.sightings) < MAX_REQUESTS]
        with suppress(BlockingIOError):
            trial.output += os.read(output, 1 << 20)[: MAX_OUTPUT - len(trial.output)]

    def _keep(self, trial: ScriptRun, items: list[Event | Gap]) -> None:
        if len(trial.items) < MAX_EVENTS and len(trial.sightings) < MAX_REQUESTS:
            trial.items += items
        else:
            trial.problem = "it did more than can be kept, so the rest was not judged"

    def _collect_last(self, trial: ScriptRun, output: int) -> None:
        self._keep(trial, list(self.sandbox.source.so_far()))
        has_talked = any(isinstance(each, Event) and each.address for each in trial.items)
        count, quiet_since = -1, 0.0
        while (
            count != len(trial.sightings)
            or (has_talked and time.monotonic() - quiet_since < _LAST_WORDS)
            or self.sinkhole.is_busy()
        ):
            if count != len(trial.sightings):
                count, quiet_since = len(trial.sightings), time.monotonic()
            self._collect(trial, output)
            time.sleep(0.02)

    def _problem(self, trial: ScriptRun, hit: list[str]) -> str | None:
        if hit:
            return f"it reached the limit on {' and '.join(hit)}"
        if trial.status is None:
            return f"it timed out after {self.limits.timeout:g} s"
        if self.sinkhole.has_died:
            return "the sinkhole died"
        if trial.stragglers:
            return f"it left processes that were still running after {self.limits.grace:g} s"
        last_words = from_bytes(bytes(trial.output[-8192:]))
        sign = _LACKS_A_PROGRAM.search(last_words) or (
            _BROKE_OFF.search(last_words) if trial.status else None
        )
        if sign or trial.status in (126, 127):
            return "it could not start, or broke off: " + (
                shorten(sign[0], 200) if sign else f"status {trial.status}"
            )
        return f"it was killed by signal {trial.status - 128}" if 128 < trial.status < 160 else None

    def _search_files(self, trial: ScriptRun) -> None:
        try:
            for path, content in self.stage.written():
                found = self.markers.find(os.fsencode(path) + b"|" + content)
                if others := [name for name in found if name != "~" + path.removeprefix(HOME)]:
                    trial.copies[path] = others
        except RecursionError:
            trial.problem = trial.problem or "it made folders too deep to search"


@contextmanager
def open_runner(
    bundle: Bundle, markers: Markers, limits: ScriptLimits, tell: Callable[[str], None]
) -> Iterator[ScriptRunner]:
    """Set up the profile, the decoy file system and the sinkhole, and remove them afterwards."""
    with open_sandbox(f"skill-{bundle.name}", tell) as sandbox:
        enclosure, stage = sandbox.enclosure, DecoyFilesystem(sandbox.enclosure.folder, bundle, markers)
        policy = without_idle_denials(script_policy.detonation_policy())
        enclosure.start_loading(render_profile(policy, enclosure.name, script_policy.AUDITED))
        building = netns.start_building(setup_network)
        enclosure.cgroup.limit(limits.memory << 20, limits.processes)
        stage.build(sandbox.cleanup, limits.disk << 20)
        network = building()
        sinkhole = Sinkhole(network.sockets, markers)
        sandbox.cleanup.callback(sinkhole.close)
        stage.write(AUTHORITY, sinkhole.authority)
        sandbox.listen()
        enclosure.finish_loading(every_send=True)
        yield ScriptRunner(sandbox, stage, sinkhole, markers, network.descriptor, limits)
