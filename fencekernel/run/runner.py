"""One run of a command under a manifest, from loading its profile to its report."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from fencekernel.model.event import Event
from fencekernel.model.gap import Gap
from fencekernel.model.report import Report
from fencekernel.policy.apparmor import render_profile
from fencekernel.policy.manifest import Manifest
from fencekernel.policy.model import READ, WRITE, FileRule, Origin, Policy
from fencekernel.policy.path_patterns import PathPattern
from fencekernel.policy.prune import without_idle_denials
from fencekernel.policy.resolve import LauncherGrants, ResolveOptions, resolve
from fencekernel.run.network import RunNetwork
from fencekernel.sandbox import environment
from fencekernel.sandbox.install import make_user_folders
from fencekernel.sandbox.launch import Command, User
from fencekernel.sandbox.lifecycle import Sandbox, open_sandbox, terminal_restored
from fencekernel.text.masking import plural

if TYPE_CHECKING:
    from fencekernel.detect.config import DetectionConfig
    from fencekernel.run.analysis import Listener


@dataclass
class RunPlan:
    manifest: Manifest
    argv: list[str]
    user: User
    workspace: str
    home: str
    binary: str | None = None
    trust: bool = False
    # The variables that the operator has chosen to pass.
    variables: dict[str, str] = field(default_factory=dict)
    logs: Sequence[str] = ()
    launch: LauncherGrants = field(default_factory=LauncherGrants)
    audited: Sequence[FileRule] = ()
    shows_policy_warnings: bool = True
    # It runs as root in the new process.
    prepare: Callable[[], None] = lambda: None


class RunResult(NamedTuple):
    status: int
    report: Report
    profile: str
    # Processes that were still running when the command ended.
    stopped: int


def private_grants(folder: str | None = None) -> tuple[FileRule, ...]:
    """With no `folder`, those of any run."""
    origin = Origin("binary", "run", "its private folder")
    base, inside = (folder, "") if folder else ("/tmp", "fencekernel-*/")
    return (
        FileRule(True, WRITE, PathPattern(base, f"{inside}tmp/**").glob, origin),
        FileRule(True, READ, PathPattern(base, f"{inside}node-proxy.cjs").top, origin),
    )


def _policy(plan: RunPlan, program: str, folder: str) -> Policy:
    launch = replace(
        plan.launch,
        grants=(*private_grants(folder), *plan.launch.grants),
        program_folders=tuple(environment.users_folders(plan.home, os.environ)),
    )
    setting = ResolveOptions(plan.workspace, plan.home, plan.binary or program, plan.trust, launch=launch)
    policy = resolve(plan.manifest, setting)
    if policy.missing_folders:
        make_user_folders(policy.missing_folders, plan.home)
        policy = resolve(plan.manifest, setting)
    return policy


class ConfinedRun:
    def __init__(self, plan: RunPlan, warn: Callable[[str], None]) -> None:
        self._plan, self._warn = plan, warn
        self._path = environment.search_path(plan.home, plan.workspace, os.environ)
        if "PATH" in plan.variables:
            self._path = plan.variables["PATH"].split(":")
        self.program = environment.find_command(plan.argv[0], self._path, plan.workspace, warn)

    def __call__(
        self, judging: Callable[[], "DetectionConfig"], listeners: Sequence["Listener"] = ()
    ) -> RunResult:
        """`judging` is read, and most modules imported, while the profile compiles."""
        plan = self._plan
        with open_sandbox(plan.manifest["name"][0].text, self._warn) as sandbox:
            enclosure = sandbox.enclosure
            self.policy = policy = _policy(plan, self.program, os.path.realpath(enclosure.folder))
            enclosure.start_loading(
                render_profile(
                    without_idle_denials(policy),
                    enclosure.name,
                    plan.audited,
                    audits_sockets=bool(plan.audited),
                )
            )
            self._egress = RunNetwork(policy) if policy.network else None
            if self._egress:
                self._egress.start(sandbox, environment.upstream_variables(plan.variables, os.environ))
            sandbox.listen()
            return self._supervise(sandbox, judging(), listeners)

    def _command(self, sandbox: Sandbox) -> Command:
        plan, temporary = self._plan, sandbox.enclosure.folder / "tmp"
        temporary.mkdir(0o700)
        os.chown(temporary, plan.user.uid, plan.user.gid)
        variables = environment.command_variables(
            self.policy, plan.user, self._path, os.fspath(temporary), os.environ
        )
        # A proxy that the operator names is ours to go through.
        variables |= {
            name: value
            for name, value in plan.variables.items()
            if not environment.PROXY_VARIABLES.fullmatch(name)
        }
        if self._egress:
            variables |= self._egress.variables(variables.get("NODE_OPTIONS", ""))
        warnings = self.policy.warnings if plan.shows_policy_warnings else []
        for warning in (*warnings, *environment.missing_keys(self.policy, variables)):
            self._warn(warning)
        network = self._egress.namespace.descriptor if self._egress else None
        return Command(self.program, plan.argv, variables, plan.workspace, plan.user, network, plan.prepare)

    def _marked(self, items: Iterable[Event | Gap], *, final: bool = False) -> Iterator[Event | Gap]:
        egress = self._egress
        for item in items:
            if isinstance(item, Gap):
                yield item
            elif not (egress and egress.traffic.replaces(item)):
                yield from self._refusals.mark(item)
        if final:
            yield from self._refusals.rest()
        if egress:
            for request in egress.proxy.requests(final=final):
                egress.traffic.add(request)
            yield from egress.traffic.events(final=final)
            if final and egress.proxy.has_died:
                yield Gap(
                    "proxy", "the proxy died, and nothing could be reached after that", time=time.time()
                )

    def _supervise(
        self, sandbox: Sandbox, judging: "DetectionConfig", listeners: Sequence["Listener"]
    ) -> RunResult:
        from fencekernel.run.analysis import RunAnalysis
        from fencekernel.run.denials import DenialLog
        from fencekernel.run.requests import RequestTally
        from fencekernel.sandbox.launcher_events import LauncherEvents

        enclosure, denials = sandbox.enclosure, DenialLog(self.policy)
        requests = RequestTally()
        listeners = [
            *listeners,
            lambda attributed, watch: denials.add(attributed, watch.context),
            lambda attributed, _: requests.add(attributed),
        ]
        judge = RunAnalysis(self.policy, enclosure.name, judging.rules, self._plan.logs, listeners)
        self._refusals, command = (
            LauncherEvents(is_hosts=self._egress.is_hosts_port if self._egress else None),
            self._command(sandbox),
        )
        enclosure.finish_loading()

        def turn() -> None:
            judge.take(self._marked(sandbox.source.items()))
            judge.turn()

        with terminal_restored():
            pid = sandbox.start(command)
            if self._egress:
                self._egress.open_doors()
            status = sandbox.wait(pid, turn)
            stopped = len(enclosure.cgroup.pids())
            enclosure.cgroup.kill()
        judge.take(self._marked(sandbox.source.rest(), final=True))
        report = judge.finish(judging.suppress)
        report.denials, report.requests = denials(), requests()
        report.gaps += judging.gaps
        if left_out := denials.left_out + requests.left_out:
            report.gaps.append(Gap("limit", "further denials and requests are not listed", left_out))
        if denials.wants_own_sandbox:
            self._warn(
                f"a program's own sandbox could not start without a user namespace: {denials.sandbox_advice}"
            )
        if stopped:
            self._warn(f"stopped {plural(stopped, 'process')} that the command left running")
        return RunResult(status, report, enclosure.name, stopped)
