"""Runs one script among the decoys, and collects its events, network requests, output and files."""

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
from fencekernel.skills.detonate.decoys import CA_CERTIFICATE, HOME, WORKSPACE, DecoyFilesystem
from fencekernel.skills.detonate.markers import Markers
from fencekernel.skills.detonate.sinkhole import CapturedRequest, Sinkhole, setup_network
from fencekernel.text.display import from_bytes, shorten

MAX_EVENTS, MAX_REQUESTS, MAX_OUTPUT = 200_000, 20_000, 4 << 20
# A connection may still be on its way through the sinkhole after its sender has exited.
_SINKHOLE_WAIT_SECONDS = 1.0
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
    """Runs scripts in the sandbox, decoy file system and sinkhole that all of a skill's scripts share."""

    sandbox: Sandbox
    filesystem: DecoyFilesystem
    sinkhole: Sinkhole
    markers: Markers
    network: int
    limits: ScriptLimits

    def run(self, run: ScriptRun) -> None:
        cgroup = self.sandbox.resources.cgroup
        reader, writer = os.pipe()
        before = self._limits_hit()
        os.fchown(writer, self.filesystem.user.uid, self.filesystem.user.gid)
        os.set_blocking(reader, False)
        run.start = run.end = time.time()
        try:
            self._start(run, writer)
            if run.pid:
                self._watch(run, run.pid, reader)
                run.stragglers = cgroup.pids() if run.status is not None else []
                cgroup.kill()
                if run.status is None:
                    os.waitpid(run.pid, 0)
                self._collect_remaining(run, reader)
        finally:
            os.close(reader)
        hit = [name for name, count in self._limits_hit().items() if count > before[name]]
        run.problem = run.problem or self._problem(run, hit)
        self._search_files(run)

    def _limits_hit(self) -> dict[str, int]:
        count = self.sandbox.resources.cgroup.count
        return {
            "memory": count("memory.events", "oom_kill"),
            "processes": count("pids.events", "max"),
            "disk": self.filesystem.is_full,
        }

    def _start(self, run: ScriptRun, output: int) -> None:
        def prepare() -> None:
            # Detach from our terminal.
            os.setsid()
            # First, since AppArmor cannot name a file that was opened in another mount namespace.
            self.filesystem.enter()
            for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (output, 1), (output, 2)):
                os.dup2(source, target)

        variables, user = self.filesystem.variables, self.filesystem.user
        command = Command(run.argv[0], run.argv, variables, WORKSPACE, user, self.network, prepare)
        try:
            run.pid = self.sandbox.start(command)
        except (NotFoundError, NotExecutableError) as error:
            run.problem = f"it could not start: {error}"
        finally:
            os.close(output)

    def _watch(self, run: ScriptRun, pid: int, output: int) -> None:
        """Collect until every process has ended, or the timeout or the grace period is over."""
        deadline = time.monotonic() + self.limits.timeout
        while time.monotonic() < deadline:
            self.sandbox.stop_if_asked()
            self._collect(run, output)
            if run.status is None:
                run.status, run.end = exit_status(pid), time.time()
                if run.status is not None:
                    deadline = time.monotonic() + self.limits.grace
            if run.status is not None and self.sandbox.resources.cgroup.is_empty:
                return
            self.sandbox.pause()

    def _collect(self, run: ScriptRun, output: int) -> None:
        self._keep(run, list(self.sandbox.source.items()))
        requests = self.sinkhole.requests()
        if len(run.requests) < MAX_REQUESTS:
            run.requests += requests
        with suppress(BlockingIOError):
            run.output += os.read(output, 1 << 20)[: MAX_OUTPUT - len(run.output)]

    def _keep(self, run: ScriptRun, items: list[Event | Gap]) -> None:
        if len(run.items) < MAX_EVENTS and len(run.requests) < MAX_REQUESTS:
            run.items += items
        else:
            run.problem = "it exceeded the limit on events or requests, so the rest was not analysed"

    def _collect_remaining(self, run: ScriptRun, output: int) -> None:
        """Collect what arrives after the script has ended, until the sinkhole is idle."""
        self._keep(run, list(self.sandbox.source.so_far()))
        used_network = any(isinstance(item, Event) and item.address for item in run.items)
        count, quiet_since = -1, 0.0
        while (
            count != len(run.requests)
            or (used_network and time.monotonic() - quiet_since < _SINKHOLE_WAIT_SECONDS)
            or self.sinkhole.is_busy()
        ):
            if count != len(run.requests):
                count, quiet_since = len(run.requests), time.monotonic()
            self._collect(run, output)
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
        try:
            for path, content in self.filesystem.written():
                found = self.markers.find(os.fsencode(path) + b"|" + content)
                if others := [name for name in found if name != "~" + path.removeprefix(HOME)]:
                    run.copies[path] = others
        except RecursionError:
            run.problem = run.problem or "it made folders too deep to search"


@contextmanager
def open_runner(
    bundle: Bundle, markers: Markers, limits: ScriptLimits, tell: Callable[[str], None]
) -> Iterator[ScriptRunner]:
    """Set up the profile, the decoy file system and the sinkhole, and remove them afterwards."""
    with open_sandbox(f"skill-{bundle.name}", tell) as sandbox:
        resources, filesystem = sandbox.resources, DecoyFilesystem(sandbox.resources.folder, bundle, markers)
        policy = without_idle_denials(script_policy.detonation_policy())
        resources.start_loading(render_profile(policy, resources.name, script_policy.AUDITED))
        wait_for_network = netns.start_building(setup_network)
        resources.cgroup.limit(limits.memory << 20, limits.processes)
        filesystem.build(sandbox.cleanup, limits.disk << 20)
        network = wait_for_network()
        sinkhole = Sinkhole(network.sockets, markers)
        sandbox.cleanup.callback(sinkhole.close)
        filesystem.write(CA_CERTIFICATE, sinkhole.authority)
        sandbox.listen()
        resources.finish_loading(every_send=True)
        yield ScriptRunner(sandbox, filesystem, sinkhole, markers, network.descriptor, limits)
