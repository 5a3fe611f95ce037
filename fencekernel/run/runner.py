"""Runs one command under a manifest, from loading its profile to its report."""

import json
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from fencekernel.model.errors import FencekernelError, InputError, Warn
from fencekernel.model.event import Event
from fencekernel.model.gap import Gap
from fencekernel.model.json_values import JsonObject
from fencekernel.model.report import Report
from fencekernel.model.sink import Sink
from fencekernel.policy.apparmor import render_profile
from fencekernel.policy.manifest import read_manifest
from fencekernel.policy.model import READ, WRITE, FileRule, Origin, Policy
from fencekernel.policy.options import LauncherGrants, ResolveOptions
from fencekernel.policy.path_patterns import PathPattern
from fencekernel.policy.prune import without_idle_denials
from fencekernel.policy.resolve import resolve
from fencekernel.run.network import RunNetwork
from fencekernel.run.plan import CommandSettings, RunPlan, failures_as_125, make_plan
from fencekernel.sandbox import environment
from fencekernel.sandbox.install import make_user_folders
from fencekernel.sandbox.launch import Command
from fencekernel.sandbox.lifecycle import Sandbox, open_sandbox, terminal_restored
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


def private_grants(folder: str | None = None) -> tuple[FileRule, ...]:
    """Return the grants for a run's private folder, or with no `folder` for that of any run."""
    origin = Origin("binary", "run", "its private folder")
    base, inside = (folder, "") if folder else ("/tmp", "fencekernel-*/")
    return (
        FileRule(True, WRITE, PathPattern(base, f"{inside}tmp/**").glob, origin),
        FileRule(True, READ, PathPattern(base, f"{inside}node-proxy.cjs").top, origin),
    )


def _policy(plan: RunPlan, program: str, folder: str) -> Policy:
    launch = plan.launch._replace(
        grants=(*private_grants(folder), *plan.launch.grants),
        program_folders=tuple(environment.users_folders(plan.home, os.environ)),
    )
    binary = plan.options.binary or program
    options = ResolveOptions(plan.workspace, plan.home, binary, plan.options.trust, launch=launch)
    policy = resolve(plan.manifest, options)
    if policy.missing_folders:
        make_user_folders(policy.missing_folders, plan.home)
        policy = resolve(plan.manifest, options)
    return policy


class ConfinedRun:
    """Carries out a plan: opens the sandbox, starts the command, and analyses its events."""

    def __init__(self, plan: RunPlan, warn: Warn) -> None:
        self._plan, self._warn = plan, warn
        self._path = environment.search_path(plan.home, plan.workspace, os.environ)
        if "PATH" in plan.variables:
            self._path = plan.variables["PATH"].split(":")
        self.program = environment.find_command(plan.argv[0], self._path, plan.workspace, warn)

    def run(self, sinks: Sequence[Sink]) -> RunResult:
        plan = self._plan
        with open_sandbox(plan.manifest["name"][0].text, self._warn) as sandbox:
            resources = sandbox.resources
            self.policy = policy = _policy(plan, self.program, os.path.realpath(resources.folder))
            pruned = without_idle_denials(policy)
            profile = render_profile(pruned, resources.name, plan.audited, audits_sockets=bool(plan.audited))
            resources.start_loading(profile)
            self._network = RunNetwork(policy) if policy.network else None
            if self._network:
                self._network.start(sandbox, environment.upstream_variables(plan.variables, os.environ))
            sandbox.listen()
            return self._supervise(sandbox, sinks)

    def _command(self, sandbox: Sandbox) -> Command:
        plan, temporary = self._plan, sandbox.resources.folder / "tmp"
        temporary.mkdir(0o700)
        os.chown(temporary, plan.user.uid, plan.user.gid)
        variables = environment.command_variables(
            self.policy, plan.user, self._path, os.fspath(temporary), os.environ
        )
        for name, value in plan.variables.items():
            # A proxy that the operator names is our proxy's upstream, and the command must not use it.
            if not environment.PROXY_VARIABLES.fullmatch(name):
                variables[name] = value
        if self._network:
            variables |= self._network.variables(variables.get("NODE_OPTIONS", ""))
        warnings = [] if plan.audited else self.policy.warnings
        for warning in (*warnings, *environment.missing_keys(self.policy, variables)):
            self._warn(str(warning))
        network = self._network.namespace.descriptor if self._network else None
        command = Command(self.program, plan.argv, variables, plan.workspace, plan.user, network)
        if plan.audited:
            command.prepare = partial(os.dup2, 2, 1)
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

    def _supervise(self, sandbox: Sandbox, sinks: Sequence[Sink]) -> RunResult:
        # These imports and the rules are slow, so they are read while the profile compiles.
        from fencekernel.detect.config import read_detection_config
        from fencekernel.run.analysis import RunAnalysis
        from fencekernel.sandbox.launcher_events import LauncherEvents

        plan, resources = self._plan, sandbox.resources
        detection = read_detection_config(plan.rules, plan.suppress, self._warn)
        analysis = RunAnalysis(self.policy, resources.name, detection, plan.logs, sinks)
        self._refusals = LauncherEvents(on_host=self._network.is_host_port if self._network else None)
        command = self._command(sandbox)
        resources.finish_loading()

        def poll() -> None:
            analysis.take(self._mark_events(sandbox.source.items()))
            analysis.poll()

        with terminal_restored():
            pid = sandbox.start(command)
            if self._network:
                self._network.start_accepting()
            status = sandbox.wait(pid, poll)
            stopped = len(resources.cgroup.pids())
            resources.cgroup.kill()
        analysis.take(self._mark_events(sandbox.source.rest(), final=True))
        report = analysis.finish()
        if analysis.denials.wants_own_sandbox:
            advice = analysis.denials.sandbox_advice
            self._warn(f"a program's own sandbox could not start without a user namespace: {advice}")
        if stopped:
            self._warn(f"stopped {plural(stopped, 'process')} that the command left running")
        return RunResult(status, report, resources.name, stopped)
