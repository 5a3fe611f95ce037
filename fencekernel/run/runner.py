"""Runs one command under a manifest, from loading its profile to its report."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from fencekernel.model.errors import CannotSeeError, FencekernelError, InputError, Warn
from fencekernel.model.json_values import JsonObject
from fencekernel.model.paths import is_within
from fencekernel.model.report import Report
from fencekernel.model.sink import Sink
from fencekernel.policy.apparmor import render_profile
from fencekernel.policy.decide import decide
from fencekernel.policy.manifest import read_manifest
from fencekernel.policy.model import EXECUTE, READ, FileRule, Origin, Policy
from fencekernel.policy.options import LauncherGrants, ResolveOptions
from fencekernel.policy.path_patterns import PathPattern, real_path
from fencekernel.policy.prune import without_idle_denials
from fencekernel.policy.resolve import resolve
from fencekernel.policy.runtimes import agent_arguments, with_included
from fencekernel.policy.suggest import TURN_NETWORK_ON
from fencekernel.run import ssh
from fencekernel.run.command_setup import prepare_variables, require_model
from fencekernel.run.network import RunNetwork
from fencekernel.run.plan import AfterLaunchError, CommandSettings, RunPlan, failures_as_125, make_plan
from fencekernel.sandbox import environment, mountns
from fencekernel.sandbox.analyser import Analyser
from fencekernel.sandbox.cgroup import Cgroup
from fencekernel.sandbox.launch import Command, LaunchError
from fencekernel.sandbox.lifecycle import Sandbox, open_sandbox, terminal_restored
from fencekernel.sandbox.publish import PublishedPort
from fencekernel.sandbox.terminal import Terminal, is_interactive
from fencekernel.sandbox.user_folders import fill_cache, make_folders
from fencekernel.system import linux
from fencekernel.system.files import ResultFile
from fencekernel.system.requests import Client
from fencekernel.text.display import plural

if TYPE_CHECKING:
    from fencekernel.run.watcher import RunWatcher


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


Show = Callable[[RunResult], None]


def run_confined(settings: RunSettings, sinks: Sequence[Sink], warn: Warn, show: Show) -> int:
    """Run a command under its manifest, store its report and recording if asked, and return its status."""
    if settings.key and not settings.record:
        raise InputError("--key signs what --record stores", hint="add --record DIR")
    # Recorder errors are held until the command exits, so that they do not mix with its output.
    problems: list[object] = []

    def store_and_show(result: RunResult) -> None:
        for problem in problems:
            if isinstance(problem, FencekernelError):
                warn(str(problem))
        try:
            if file:
                file.write(json.dumps(result.to_dict(), indent=2) + "\n")
        finally:
            show(result)

    with failures_as_125(), ExitStack() as stack:
        plan = make_plan(read_manifest(settings.manifest), settings.command, warn)
        plan.logs, plan.rules, plan.suppress = settings.session, settings.rules, settings.suppress
        plan.published = list(map(PublishedPort.parse, settings.publish))
        plan.memory, plan.processes = settings.memory, settings.processes
        plan.hidden += filter(None, (*settings.rules, *settings.suppress, settings.key))
        confined = ConfinedRun(plan, warn)
        if file := ResultFile(settings.report) if settings.report else None:
            plan.add_output(file.path, file.descriptor)
        if settings.record:
            from fencekernel.evidence.signer import RunRecorder

            if is_within(plan.workspace, os.path.realpath(settings.record)):
                message = "holds the workspace, and the command may write nothing in the folder of --record"
                raise InputError(message, source=settings.record, hint="name a folder of its own")
            recorder = RunRecorder(settings.record, settings.key, problems.append)
            stack.callback(recorder.close)
            plan.add_output(settings.record, recorder.signer.fileno())
            sinks = [*sinks, recorder]
        return confined.run(sinks, store_and_show)


def launcher_grants(folder: str | None = None) -> LauncherGrants:
    """Return the grants for a run's private folder, or with no `folder` for that of any run."""
    origin = Origin("binary", "run", "its private folder")
    base, inside = (folder, "") if folder else ("/tmp", "fencekernel-*/")
    grants = (
        FileRule(True, READ, PathPattern(base, f"{inside}node-proxy.cjs").top, origin),
        FileRule(True, READ, PathPattern(base, f"{inside}git-template/**").glob, origin),
        # The folder is on PATH, and programs such as uv list each folder that is.
        FileRule(True, READ, PathPattern(base, f"{inside}ssh/**").glob, origin),
        FileRule(True, EXECUTE, PathPattern(base, f"{inside}ssh/*").top, origin),
    )
    return LauncherGrants(grants, temporary=PathPattern(base, f"{inside}tmp/**"), supervises_git=True)


def _on_disk(paths: Iterable[str]) -> tuple[str, ...]:
    """Return the absolute paths of those that are files or folders, and not streams. Links are kept."""
    found = (path for path in paths if os.path.isfile(path) or os.path.isdir(path))
    return tuple(os.path.join(os.getcwd(), path) for path in found if path != "-")


def _policy(plan: RunPlan, program: str, folder: str) -> Policy:
    ours = launcher_grants(folder)
    launch = ours._replace(
        grants=(*ours.grants, *plan.grants),
        sealed=_on_disk(plan.sealed),
        hidden=_on_disk(plan.hidden),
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
        # What a failure exits with once the command has started, since 125 says that nothing ran.
        self._status: int | None = None

    def run(self, sinks: Sequence[Sink], show: Show) -> int:
        """Return the command's status. `sinks` and `show` are called in another process, without root."""
        try:
            status, analyser = self._run_in_sandbox(sinks, show)
            analyser.finish()
        except (FencekernelError, OSError) as error:
            if self._status is None:
                raise
            raise AfterLaunchError(error, self._status) from None
        return status

    def _run_in_sandbox(self, sinks: Sequence[Sink], show: Show) -> tuple[int, Analyser]:
        plan = self._plan
        title, is_limited = plan.manifest["name"][0].text, bool(plan.memory or plan.processes)
        with open_sandbox(title, self._warn, plan.user.uid, is_limited=is_limited) as sandbox:
            resources = sandbox.resources
            self.policy = policy = _policy(plan, self.program, os.path.realpath(resources.folder))
            pruned = without_idle_denials(policy)
            audits = bool(plan.audited)
            profile = render_profile(
                pruned, resources.name, plan.audited, audits_sockets=audits, in_namespace=True
            )
            resources.start_loading(profile)
            if is_limited:
                resources.cgroup.limit(plan.memory, plan.processes)
            wait_for_mounts = mountns.start_building(policy.private_tmp, with_terminal=is_interactive())
            if plan.published and not policy.network:
                raise LaunchError("--publish needs the network", source=policy.source, hint=TURN_NETWORK_ON)
            self._network = RunNetwork(policy, plan.published) if policy.network else None
            if self._network:
                self._network.start(sandbox, environment.upstream_variables(plan.variables, os.environ))
            sandbox.listen()
            return self._supervise(sandbox, wait_for_mounts(), sinks, show)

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
        argv = [plan.argv[0], *(agent_arguments(program) if mounts.terminal else ()), *plan.argv[1:]]
        command = Command(program, argv, variables, plan.workspace, plan.user, descriptor, prepare)
        # The kernel checks no rule for that exec, so a program that the policy refuses goes the other way.
        is_granted = decide(self.policy, "exec", real_path(program)).allowed
        command.enters_at_exec = bool(self.policy.tool_rules) and is_granted
        if mounts.terminal:
            command.terminal = Terminal(mounts.terminal[0], mounts.terminal[1], plan.user.uid)
        return command

    def _start_analyser(self, watcher: "RunWatcher", label: str, show: Show) -> Analyser:
        def analyse(root: Client) -> Callable[[], int]:
            ending, report = watcher.watch(root, self._warn)

            def finish() -> int:
                show(RunResult(ending.status, report, label, ending.stopped))
                return 0

            return finish

        return Analyser(self._plan.user, analyse, [*watcher.descriptors, *self._plan.descriptors])

    def _supervise(
        self, sandbox: Sandbox, mounts: mountns.Mounts, sinks: Sequence[Sink], show: Show
    ) -> tuple[int, Analyser]:
        # These imports and the rules are slow, so they are read while the profile compiles.
        from fencekernel.detect.config import read_detection_config
        from fencekernel.run.analysis import RunAnalysis
        from fencekernel.run.watcher import Ending, RunWatcher
        from fencekernel.sandbox.supervisor.process import Supervisor

        plan, resources, network = self._plan, sandbox.resources, self._network
        detection = read_detection_config(plan.rules, plan.suppress, self._warn)
        analysis = RunAnalysis(self.policy, resources.name, detection, plan.logs, sinks)
        command = self._command(sandbox, mounts)
        with_git = "git" in self.policy.runtimes
        supervisor = Supervisor(self.policy, plan.user, mounts.descriptor, with_git=with_git)
        sandbox.cleanup.callback(supervisor.close)
        command.supervise = supervisor.attach
        watcher = RunWatcher(analysis, sandbox.source, network, supervisor)
        analyser = self._start_analyser(watcher, resources.name, show)
        resources.finish_loading()

        def poll() -> None:
            # The proxy would stop once nobody read its messages.
            if network and analyser.is_waiting_or_gone:
                list(network.proxy.messages())

        with terminal_restored(), ExitStack() as relay:
            launched = sandbox.start(command)
            self._status = CannotSeeError.exit_code
            analyser.send(launched.command)
            if command.terminal:
                relay.enter_context(command.terminal.relayed())
            if network:
                network.start_accepting()
            self._status = status = sandbox.wait(launched.child, poll, command.terminal)
            stopped = len(resources.cgroup.pids())
            resources.cgroup.kill()
        analyser.send(Ending(status, stopped))
        analyser.serve(sandbox.handlers)
        self._warn_of_limits(resources.cgroup)
        if stopped:
            self._warn(f"stopped {plural(stopped, 'process')} that the command left running")
        return status, analyser

    def _warn_of_limits(self, cgroup: Cgroup) -> None:
        if self._plan.memory and (killed := cgroup.count("memory.events", "oom_kill")):
            self._warn(f"the kernel killed {plural(killed, 'process')} at the limit of --memory")
        if self._plan.processes and cgroup.count("pids.events", "max"):
            self._warn("a process or a thread could not start, at the limit of --processes")
