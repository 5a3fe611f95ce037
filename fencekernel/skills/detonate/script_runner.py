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
    requests: list[CapturedRequest] = field(default_factory=list)
    stragglers: list[int] = field(default_factory=list)
    # Each written file that holds markers, with whose they are.
    copies: dict[str, list[str]] = field(default_factory=dict)


@dataclass
class ScriptRunner:
    """All that is set up once, for every script of a skill."""

    sandbox: Sandbox
    filesystem: DecoyFilesystem
    sinkhole: Sinkhole
    markers: Markers
    network: int
    limits: ScriptLimits

    def run(self, script_run: ScriptRun) -> None:
        cgroup, (reader, writer) = self.sandbox.resources.cgroup, os.pipe()
        before = self._limits_hit()
        os.fchown(writer, self.filesystem.user.uid, self.filesystem.user.gid)
        os.set_blocking(reader, False)
        script_run.start = script_run.end = time.time()
        try:
            self._start(script_run, writer)
            if script_run.pid:
                self._watch(script_run, script_run.pid, reader)
                script_run.stragglers = cgroup.pids() if script_run.status is not None else []
                cgroup.kill()
                if script_run.status is None:
                    os.waitpid(script_run.pid, 0)
                self._collect_last(script_run, reader)
        finally:
            os.close(reader)
        hit = [name for name, count in self._limits_hit().items() if count > before[name]]
        script_run.problem = script_run.problem or self._problem(script_run, hit)
        self._search_files(script_run)

    def _limits_hit(self) -> dict[str, int]:
        count = self.sandbox.resources.cgroup.count
        return {
            "memory": count("memory.events", "oom_kill"),
            "processes": count("pids.events", "max"),
            "disk": self.filesystem.is_full,
        }

    def _start(self, script_run: ScriptRun, output: int) -> None:
        def prepare() -> None:
            # It gets no terminal.
            os.setsid()
            # First, since AppArmor cannot name a file that was opened in another mount namespace.
            self.filesystem.enter()
            for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (output, 1), (output, 2)):
                os.dup2(source, target)

        command = Command(
            script_run.argv[0],
            script_run.argv,
            self.filesystem.variables,
            WORKSPACE,
            self.filesystem.user,
            self.network,
            prepare,
        )
        try:
            script_run.pid = self.sandbox.start(command)
        except (NotFoundError, NotExecutableError) as error:
            script_run.problem = f"it could not start: {error}"
        finally:
            os.close(output)

    def _watch(self, script_run: ScriptRun, pid: int, output: int) -> None:
        deadline = time.monotonic() + self.limits.timeout
        while time.monotonic() < deadline:
            self.sandbox.stop_if_asked()
            self._collect(script_run, output)
            if script_run.status is None:
                script_run.status, script_run.end = exit_status(pid), time.time()
                deadline = deadline if script_run.status is None else time.monotonic() + self.limits.grace
            if script_run.status is not None and self.sandbox.resources.cgroup.is_empty:
                return
            self.sandbox.pause()

    def _collect(self, script_run: ScriptRun, output: int) -> None:
        self._keep(script_run, list(self.sandbox.source.items()))
        script_run.requests += [
            each for each in self.sinkhole.requests() if len(script_run.requests) < MAX_REQUESTS
        ]
        with suppress(BlockingIOError):
            script_run.output += os.read(output, 1 << 20)[: MAX_OUTPUT - len(script_run.output)]

    def _keep(self, script_run: ScriptRun, items: list[Event | Gap]) -> None:
        if len(script_run.items) < MAX_EVENTS and len(script_run.requests) < MAX_REQUESTS:
            script_run.items += items
        else:
            script_run.problem = "it did more than can be kept, so the rest was not judged"

    def _collect_last(self, script_run: ScriptRun, output: int) -> None:
        self._keep(script_run, list(self.sandbox.source.so_far()))
        has_talked = any(isinstance(each, Event) and each.address for each in script_run.items)
        count, quiet_since = -1, 0.0
        while (
            count != len(script_run.requests)
            or (has_talked and time.monotonic() - quiet_since < _LAST_WORDS)
            or self.sinkhole.is_busy()
        ):
            if count != len(script_run.requests):
                count, quiet_since = len(script_run.requests), time.monotonic()
            self._collect(script_run, output)
            time.sleep(0.02)

    def _problem(self, script_run: ScriptRun, hit: list[str]) -> str | None:
        if hit:
            return f"it reached the limit on {' and '.join(hit)}"
        if script_run.status is None:
            return f"it timed out after {self.limits.timeout:g} s"
        if self.sinkhole.has_died:
            return "the sinkhole died"
        if script_run.stragglers:
            return f"it left processes that were still running after {self.limits.grace:g} s"
        last_words = from_bytes(bytes(script_run.output[-8192:]))
        sign = _LACKS_A_PROGRAM.search(last_words) or (
            _BROKE_OFF.search(last_words) if script_run.status else None
        )
        if sign or script_run.status in (126, 127):
            return "it could not start, or broke off: " + (
                shorten(sign[0], 200) if sign else f"status {script_run.status}"
            )
        return f"it was killed by signal {script_run.status - 128}" if 128 < script_run.status < 160 else None

    def _search_files(self, script_run: ScriptRun) -> None:
        try:
            for path, content in self.filesystem.written():
                found = self.markers.find(os.fsencode(path) + b"|" + content)
                if others := [name for name in found if name != "~" + path.removeprefix(HOME)]:
                    script_run.copies[path] = others
        except RecursionError:
            script_run.problem = script_run.problem or "it made folders too deep to search"


@contextmanager
def open_runner(
    bundle: Bundle, markers: Markers, limits: ScriptLimits, tell: Callable[[str], None]
) -> Iterator[ScriptRunner]:
    """Set up the profile, the decoy file system and the sinkhole, and remove them afterwards."""
    with open_sandbox(f"skill-{bundle.name}", tell) as sandbox:
        resources, filesystem = sandbox.resources, DecoyFilesystem(sandbox.resources.folder, bundle, markers)
        policy = without_idle_denials(script_policy.detonation_policy())
        resources.start_loading(render_profile(policy, resources.name, script_policy.AUDITED))
        building = netns.start_building(setup_network)
        resources.cgroup.limit(limits.memory << 20, limits.processes)
        filesystem.build(sandbox.cleanup, limits.disk << 20)
        network = building()
        sinkhole = Sinkhole(network.sockets, markers)
        sandbox.cleanup.callback(sinkhole.close)
        filesystem.write(AUTHORITY, sinkhole.authority)
        sandbox.listen()
        resources.finish_loading(every_send=True)
        yield ScriptRunner(sandbox, filesystem, sinkhole, markers, network.descriptor, limits)
