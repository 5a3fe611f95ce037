"""Runs one command under a manifest, from loading its profile to its report."""

import json
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from fencekernel.model.errors import FencekernelError, InputError, Warn
from fencekernel.model.event import Event
from fencekernel.model.gap import Gap
from fencekernel.model.json_values import JsonObject
from fencekernel.model.report import Report
from fencekernel.model.sink import Sink
from fencekernel.policy.apparmor import render_profile
from fencekernel.policy.manifest import read_manifest
from fencekernel.policy.model import EXECUTE, READ, FileRule, Origin, Policy
from fencekernel.policy.options import LauncherGrants, ResolveOptions
from fencekernel.policy.path_patterns import PathPattern
from fencekernel.policy.prune import without_idle_denials
from fencekernel.policy.resolve import resolve
from fencekernel.policy.runtimes import with_included
from fencekernel.policy.suggest import TURN_NETWORK_ON
from fencekernel.run import ssh
from fencekernel.run.command_setup import prepare_variables, require_model
from fencekernel.run.network import RunNetwork
from fencekernel.run.plan import CommandSettings, RunPlan, failures_as_125, make_plan
from fencekernel.sandbox import environment, mountns
from fencekernel.sandbox.cgroup import Cgroup
from fencekernel.sandbox.launch import Command, LaunchError
from fencekernel.sandbox.lifecycle import Sandbox, open_sandbox, terminal_restored
from fencekernel.sandbox.publish import PublishedPort
from fencekernel.sandbox.terminal import Terminal, is_interactive
from fencekernel.sandbox.user_folders import fill_cache, make_folders
from fencekernel.system import linux
from fencekernel.system.files import ResultFile
from fencekernel.text.display import plural

if TYPE_CHECKING:
    from fencekernel.evidence.recorder import Recorder


@dataclass(frozen=True)
class RunSettings:
    """The arguments and options of `fencekernel run`, except those that only choose what is printed."""

    manifest: str
    command: CommandSettings
    report: str | None = None
    record: str | None = None
    key: str | None = None
    session: tuple[str, ...] = ()
    rules: tuple[str, ...] = ()
    suppress: tuple[str, ...] = ()
    publish: tuple[str, ...] = ()
    memory: int | None = None
    processes: int | None = None


class RunResult(NamedTuple):
    """A finished run's exit status and report."""

    status: int
    report: Report
    profile: str
    # Processes that were still running when the command ended.
    stopped: int

    def to_dict(self) -> JsonObject:
        about = {"exit_status": self.status, "profile": self.profile, "stopped": self.stopped}
        return self.report.to_dict() | {"run": about}


def run_confined(settings: RunSettings, sinks: Sequence[Sink], warn: Warn) -> RunResult:
    """Run a command under its manifest, and store its report and recording if they were asked for."""
    if settings.key and not settings.record:
        raise InputError("--key signs what --record stores", hint="add --record DIR")
    # Recorder errors are held until the command exits, so that they do not mix with its output.
    problems: list[object] = []
    with failures_as_125():
        plan = make_plan(read_manifest(settings.manifest), settings.command, warn)
        plan.logs, plan.rules, plan.suppress = settings.session, settings.rules, settings.suppress
        plan.published = list(map(PublishedPort.parse, settings.publish))
        plan.memory, plan.processes = settings.memory, settings.processes
        confined = ConfinedRun(plan, warn)
        file = ResultFile(settings.report) if settings.report else None
        if file:
            plan.launch = LauncherGrants(sealed=(os.path.realpath(file.path),))
        if settings.record:
            sinks = [*sinks, _recorder(settings.record, settings.key, problems.append)]
        result = confined.run(sinks)
        for problem in problems:
            if isinstance(problem, FencekernelError):
                warn(str(problem))
        if file:
            file.write(json.dumps(result.to_dict(), indent=2) + "\n")
    return result


def _recorder(folder: str, key: str | None, on_problem: Callable[[object], None]) -> "Recorder":
    from fencekernel.evidence.keys import read_signing_key
    from fencekernel.evidence.recorder import Recorder, Retention

    # A run removes none of the recordings that it finds.
    unlimited = Retention(1 << 60, math.inf)
    return Recorder(folder, read_signing_key(key) if key else None, unlimited, on_problem, source="run")


def launcher_grants(folder: str | None = None) -> LauncherGrants:
    """Return the grants for a run's private folder, or with no `folder` for that of any run."""
    origin = Origin("binary", "run", "its private folder")
    base, inside = (folder, "") if folder else ("/tmp", "fencekernel-*/")
    grants = (
        FileRule(True, READ, PathPattern(base, f"{inside}node-proxy.cjs").top, origin),
        FileRule(True, READ, PathPattern(base, f"{inside}git-template/**").glob, origin),
        FileRule(True, EXECUTE, PathPattern(base, f"{inside}ssh/*").top, origin),
    )
    return LauncherGrants(grants, temporary=PathPattern(base, f"{inside}tmp/**"), supervises_git=True)


def _policy(plan: RunPlan, program: str, folder: str) -> Policy:
    ours = launcher_grants(folder)
    launch = ours._replace(
        grants=(*ours.grants, *plan.launch.grants),
        sealed=plan.launch.sealed,
        program_folders=tuple(environment.users_folders(plan.home, os.environ)),
        # `learn` sees the host's /tmp, since it cannot know beforehand what the work needs there.
        private_tmp=not plan.audited,
        variables={**os.environ, **plan.variables},
    )
    binary = plan.options.binary or program
    options = ResolveOptions(plan.workspace, plan.home, binary, plan.options.trust, launch=launch)
    policy = resolve(plan.manifest, options)
    if missing := policy.missing_folders + policy.needed_folders:
        make_folders(missing, plan.user.uid, plan.user.gid)
        policy = resolve(plan.manifest, options)
    fill_cache(policy, plan.user.uid, plan.user.gid)
    return policy


class ConfinedRun:
    """Carries out a plan: opens the sandbox, starts the command, and analyses its events."""

    def __init__(self, plan: RunPlan, warn: Warn) -> None:
        self._plan, self._warn = plan, warn
        runtimes = with_included([entry.text for entry in plan.manifest["runtimes"]])
        self._path = environment.search_path(plan.home, plan.workspace, os.environ, runtimes)
        if "PATH" in plan.variables:
            self._path = plan.variables["PATH"].split(":")
        self.program = environment.find_command(plan.argv[0], self._path, plan.workspace, warn)

    def run(self, sinks: Sequence[Sink]) -> RunResult:
        plan = self._plan
        with open_sandbox(plan.manifest["name"][0].text, self._warn) as sandbox:
            resources = sandbox.resources
            self.policy = policy = _policy(plan, self.program, os.path.realpath(resources.folder))
            pruned = without_idle_denials(policy)
            audits = bool(plan.audited)
            profile = render_profile(
                pruned, resources.name, plan.audited, audits_sockets=audits, in_namespace=True
            )
            resources.start_loading(profile)
            if plan.memory or plan.processes:
                resources.cgroup.limit(plan.memory, plan.processes)
            wait_for_mounts = mountns.start_building(policy.private_tmp, with_terminal=is_interactive())
            if plan.published and not policy.network:
                raise LaunchError("--publish needs the network", source=policy.source, hint=TURN_NETWORK_ON)
            self._network = RunNetwork(policy, plan.published) if policy.network else None
            if self._network:
                self._network.start(sandbox, environment.upstream_variables(plan.variables, os.environ))
            sandbox.listen()
            return self._supervise(sandbox, wait_for_mounts(), sinks)

    def _command(self, sandbox: Sandbox, mounts: mountns.Mounts) -> Command:
        plan, network = self._plan, self._network
        variables = prepare_variables(plan, self.policy, self._path, sandbox.resources.folder, network)
        warnings = [] if plan.audited else self.policy.warnings
        for warning in (*warnings, *environment.missing_keys(self.policy, variables)):
            self._warn(str(warning))
        require_model(self.policy, self.program, plan.argv, variables)

        def prepare() -> None:
            linux.enter_mounts(mounts.descriptor)
            if plan.audited:
                os.dup2(2, 1)

        # The run's own ssh has the settings that lead to the proxy.
        own_ssh = sandbox.resources.folder / "ssh" / plan.argv[0]
        program = os.fspath(own_ssh) if plan.argv[0] in ssh.CLIENTS and own_ssh.exists() else self.program
        descriptor = network.namespace.descriptor if network else None
        command = Command(program, plan.argv, variables, plan.workspace, plan.user, descriptor, prepare)
        if mounts.terminal:
            command.terminal = Terminal(mounts.terminal[0], mounts.terminal[1], plan.user.uid)
        return command

    def _mark_events(self, items: Iterable[Event | Gap], *, final: bool = False) -> Iterator[Event | Gap]:
        network = self._network
        for item in items:
            if isinstance(item, Gap):
                yield item
            elif not (network and network.proxy_events.replaces(item)):
                yield from self._refusals.mark(item)
        if final:
            yield from self._refusals.rest()
        if network:
            for request in network.proxy.requests(final=final):
                network.proxy_events.add(request)
            yield from network.proxy_events.events(final=final)
            if final and network.proxy.has_died:
                message = "the proxy died, and nothing could be reached after that"
                yield Gap("proxy", message, time=time.time())

    def _supervise(self, sandbox: Sandbox, mounts: mountns.Mounts, sinks: Sequence[Sink]) -> RunResult:
        # These imports and the rules are slow, so they are read while the profile compiles.
        from fencekernel.detect.config import read_detection_config
        from fencekernel.run.analysis import RunAnalysis
        from fencekernel.sandbox.launcher_events import LauncherEvents
        from fencekernel.sandbox.supervisor.process import Supervisor

        plan, resources = self._plan, sandbox.resources
        detection = read_detection_config(plan.rules, plan.suppress, self._warn)
        analysis = RunAnalysis(self.policy, resources.name, detection, plan.logs, sinks)
        self._refusals = LauncherEvents(on_host=self._network.is_host_port if self._network else None)
        command = self._command(sandbox, mounts)
        with_git = "git" in self.policy.runtimes
        supervisor = Supervisor(self.policy, resources.name, plan.user, mounts.descriptor, with_git=with_git)
        sandbox.cleanup.callback(supervisor.close)
        command.supervise = supervisor.attach
        resources.finish_loading()

        def poll() -> None:
            analysis.take(self._mark_events(sandbox.source.items()))
            analysis.poll()

        with terminal_restored(), ExitStack() as relay:
            pid = sandbox.start(command)
            if command.terminal:
                relay.enter_context(command.terminal.relayed())
            if self._network:
                self._network.start_accepting()
            status = sandbox.wait(pid, poll, command.terminal)
            stopped = len(resources.cgroup.pids())
            resources.cgroup.kill()
        analysis.take(self._mark_events(sandbox.source.rest(), final=True))
        for warning in supervisor.finish(changed_files=analysis.changed_files):
            self._warn(warning)
        if supervisor.has_died:
            message = "the supervisor died, and no connection could be made after that"
            analysis.take([Gap("proxy", message, time=time.time())])
        report = analysis.finish()
        self._warn_of_limits(resources.cgroup)
        if analysis.denials.wants_own_sandbox:
            advice = analysis.denials.sandbox_advice
            self._warn(f"a program's own sandbox could not start without a user namespace: {advice}")
        if stopped:
            self._warn(f"stopped {plural(stopped, 'process')} that the command left running")
        return RunResult(status, report, resources.name, stopped)

    def _warn_of_limits(self, cgroup: Cgroup) -> None:
        if self._plan.memory and (killed := cgroup.count("memory.events", "oom_kill")):
            self._warn(f"the kernel killed {plural(killed, 'process')} at the limit of --memory")
        if self._plan.processes and cgroup.count("pids.events", "max"):
            self._warn("a process or a thread could not start, at the limit of --processes")
