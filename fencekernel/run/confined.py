"""Carries out a plan: opens the sandbox, starts the run's processes, and waits for the command."""

import os
import shlex
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import NamedTuple

from fencekernel.detect.config import DetectionConfig, built_in_detection, read_detection_config
from fencekernel.model.errors import CANNOT_CONFINE, CannotSeeError, FencekernelError, Warn
from fencekernel.model.json_values import JsonObject
from fencekernel.model.report import Report
from fencekernel.model.run import RunRecord
from fencekernel.model.sink import Sink
from fencekernel.policy.apparmor import render_profile
from fencekernel.policy.audit_rules import can_be_narrow
from fencekernel.policy.history import PolicyHistory
from fencekernel.policy.model import Policy
from fencekernel.policy.options import RUN_ID_VARIABLE
from fencekernel.policy.prune import without_idle_denials
from fencekernel.policy.suggest import TURN_NETWORK_ON
from fencekernel.run import keys, ssh
from fencekernel.run.analysis import RunAnalysis
from fencekernel.run.command_setup import CommandSetup, final_variables, set_up
from fencekernel.run.control import RunControl, RunGrants, log_end
from fencekernel.run.network import RunNetwork
from fencekernel.run.plan import AfterLaunchError, RunPlan
from fencekernel.run.request_feed import RequestFeed
from fencekernel.run.watcher import Ending, RunWatcher, watched_descriptors
from fencekernel.sandbox import environment, mountns, registry
from fencekernel.sandbox.analyser import Analyser
from fencekernel.sandbox.cgroup import Cgroup
from fencekernel.sandbox.control_link import ControlLink
from fencekernel.sandbox.grant_book import log_notice
from fencekernel.sandbox.launch import Command, LaunchError
from fencekernel.sandbox.lifecycle import open_sandbox
from fencekernel.sandbox.run_events import start_notice
from fencekernel.sandbox.supervisor.process import Supervisor
from fencekernel.system import linux
from fencekernel.system.requests import Client
from fencekernel.text.display import plural, shorten
from fencekernel.text.masking import mask_argv


class RunResult(NamedTuple):
    """A finished run's exit status and report."""

    status: int
    report: Report
    profile: str
    # Processes that were still running when the command ended.
    stopped: int
    id: str = ""

    def to_dict(self) -> JsonObject:
        about = {"id": self.id, "exit_status": self.status, "profile": self.profile, "stopped": self.stopped}
        return self.report.to_dict() | {"run": about}


Show = Callable[[RunResult], None]


class ConfinedRun:
    """One run. `warn` writes to standard error, which for the launcher's client only the analyser has."""

    def __init__(self, plan: RunPlan, warn: Warn) -> None:
        self._plan, self._id = plan, os.urandom(4).hex()
        self._analysers_warn, self._warn = warn, plan.client.warn if plan.client else warn
        self._network: RunNetwork | None = None
        # What a failure exits with once the command has started, since 125 says that nothing ran.
        self._status: int | None = None

    def run(self, sinks: Sequence[Sink], show: Show) -> int:
        """Return the command's status. `sinks` and `show` are called in another process, without root."""
        plan, callers = self._plan, self._plan.client.caller.cgroup if self._plan.client else None
        title, is_limited = plan.manifest["name"][0].text, bool(plan.memory or plan.processes)
        try:
            with open_sandbox(
                title, self._warn, plan.user.uid, is_limited=is_limited, callers=callers
            ) as sandbox:
                self._sandbox, self._control = sandbox, RunControl()
                status, analyser = self._supervise(*self._prepare(), sinks, show)
            analyser.finish()
        except (FencekernelError, OSError) as error:
            if self._status is None:
                raise
            raise AfterLaunchError(error, self._status) from None
        return status

    def _render(self, policy: Policy) -> str:
        name, audited = self._sandbox.resources.name, self._plan.audited
        pruned = without_idle_denials(policy)
        return render_profile(pruned, name, audited, audits_sockets=bool(audited), in_namespace=True)

    def _prepare(self) -> tuple[CommandSetup, mountns.Mounts]:
        plan, sandbox, resources = self._plan, self._sandbox, self._sandbox.resources
        self._folder = os.path.realpath(resources.folder)
        setup = set_up(plan, self._folder, self._warn)
        policy = setup.policy
        if plan.published and not policy.network:
            raise LaunchError("--publish needs the network", source=policy.source, hint=TURN_NETWORK_ON)
        self._source = f"{resources.name} {plan.audited} {setup.stored}"
        resources.start_loading(self._source, lambda: self._render(policy))
        if plan.memory or plan.processes:
            resources.cgroup.limit(plan.memory, plan.processes)
        with_terminal = plan.console.wants_terminal
        wait_for_mounts = mountns.start_building(
            policy.private_tmp, plan.user.uid, with_terminal=with_terminal
        )
        if policy.network:
            self._network = RunNetwork(policy, plan.published)
            upstream = environment.upstream_variables(plan.variables, plan.environ)
            self._network.start(
                sandbox, upstream, setup.keys, setup.authorities, self._control.proxy, self._id
            )
        sandbox.listen()
        return setup, wait_for_mounts()

    def _command(self, setup: CommandSetup, mounts: mountns.Mounts) -> Command:
        plan, network, folder = self._plan, self._network, self._sandbox.resources.folder
        variables = final_variables(plan, setup, folder, network) | {RUN_ID_VARIABLE: self._id}

        def prepare() -> None:
            linux.enter_mounts(mounts.descriptor)
            if plan.audited:
                os.dup2(2, 1)

        # The run's own ssh has the settings that lead to the proxy.
        own_ssh = folder / "ssh" / plan.argv[0]
        program = os.fspath(own_ssh) if plan.argv[0] in ssh.CLIENTS and own_ssh.exists() else plan.program
        added = list(setup.runtime.arguments) if setup.runtime and mounts.terminal else []
        added += keys.url_arguments(setup.runtime, setup.keys, network.proxy_url) if network else []
        argv, descriptor = (
            [plan.argv[0], *added, *plan.argv[1:]],
            network.namespace.descriptor if network else None,
        )
        command = Command(program, argv, variables, plan.workspace, plan.user, descriptor, prepare)
        command.enters_at_exec = setup.enters_at_exec
        command.inherit = plan.client.caller.pass_on if plan.client else None
        command.job = plan.console.job(plan.user, mounts.terminal)
        return command

    def _record(self, policy: Policy) -> RunRecord:
        plan, label = self._plan, self._sandbox.resources.name
        who, manifest = (
            (plan.user.name, plan.user.uid),
            (policy.name, str(policy.manifest), plan.manifest.digest),
        )
        command = shorten(shlex.join(mask_argv(plan.argv)), 300)
        listeners = self._network.listeners if self._network else []
        return RunRecord(self._id, label, *who, *manifest, plan.workspace, command, time.time(), listeners)

    def _detection(self, warn: Warn) -> DetectionConfig:
        rules, suppress = self._plan.rules, self._plan.suppress
        return read_detection_config(rules, suppress, warn) if rules or suppress else built_in_detection()

    def _start_analyser(
        self, policy: Policy, record: RunRecord, supervisor: Supervisor, sinks: Sequence[Sink], show: Show
    ) -> Analyser:
        plan, source, link = self._plan, self._sandbox.source, self._control.analyser
        # Under sudo the rules may be root's alone. A client's are read with its rights, and were checked.
        read = None if plan.client else self._detection(self._warn)

        def analyse(root: Client) -> Callable[[], int]:
            if plan.client:
                plan.client.settle_in()
                time.tzset()
            detection, feed = read or self._detection(lambda _: None), RequestFeed(ControlLink(link))
            history = PolicyHistory(lru_cache(maxsize=8)(registry.published_policy), record)
            analysis = RunAnalysis(policy, history, detection, plan.logs, sinks, feed)
            ending, report = RunWatcher(analysis, source, self._network, supervisor).watch(
                root, self._analysers_warn
            )

            def finish() -> int:
                show(RunResult(ending.status, report, record.label, ending.stopped, record.id))
                return 0

            return finish

        kept = [*watched_descriptors(source, self._network, supervisor), link.fileno(), *plan.descriptors]
        return Analyser(
            plan.user,
            analyse,
            kept,
            plan.console.streams if plan.client else (),
            is_operators=not plan.client,
        )

    def _supervise(
        self, setup: CommandSetup, mounts: mountns.Mounts, sinks: Sequence[Sink], show: Show
    ) -> tuple[int, Analyser]:
        plan, sandbox, resources, policy = self._plan, self._sandbox, self._sandbox.resources, setup.policy
        command, record = self._command(setup, mounts), self._record(policy)
        supervisor = Supervisor(policy, record.label, plan.user, mounts.descriptor, self._control.supervisor)
        sandbox.cleanup.callback(supervisor.close)
        command.supervise = supervisor.attach
        analyser = self._start_analyser(policy, record, supervisor, sinks, show)
        resources.finish_loading(is_narrow=not plan.full and can_be_narrow(policy))
        state = registry.ProfileState(
            record.label, record, registry.publish(record.label, setup.stored, record.uid)
        )
        state.save()
        log_notice(start_notice(record, state.base))
        with ExitStack() as ending:
            ending.callback(
                lambda: log_end(record.label, CANNOT_CONFINE if self._status is None else self._status)
            )
            ending.callback(self._control.finish)
            book = RunGrants(state, policy, plan, self._folder, self._render, self._source)
            self._control.start(book, resources)
            status, stopped = self._run_command(command, mounts, analyser)
        analyser.send(Ending(status, stopped))
        analyser.serve(sandbox.handlers)
        self._warn_of_limits(resources.cgroup)
        if stopped:
            self._warn(f"stopped {plural(stopped, 'process')} that the command left running")
        return status, analyser

    def _run_command(self, command: Command, mounts: mountns.Mounts, analyser: Analyser) -> tuple[int, int]:
        """Return the command's status, and the number of processes that it left."""
        sandbox, console, cgroup = self._sandbox, self._plan.console, self._sandbox.resources.cgroup

        def poll() -> None:
            # Without the control process, no grant would ever end.
            if console.is_gone or self._control.has_died:
                cgroup.kill()

        with console.restoring():
            launched = sandbox.start(command)
            self._status = CannotSeeError.exit_code
            analyser.send(launched.command)
            for slave in mounts.terminal[1:]:
                os.close(slave)
            with console.attached(launched):
                if self._network:
                    self._network.start_accepting()
                self._status = status = sandbox.wait(
                    launched.child, poll, console.suspend if mounts.terminal else None
                )
                stopped = len(cgroup.pids())
                cgroup.kill()
        if self._control.has_died:
            self._warn("the run was ended, because the process that enforces the expiry of grants died")
        return status, stopped

    def _warn_of_limits(self, cgroup: Cgroup) -> None:
        if self._plan.memory and (killed := cgroup.count("memory.events", "oom_kill")):
            self._warn(f"the kernel killed {plural(killed, 'process')} at the limit of --memory")
        if self._plan.processes and cgroup.count("pids.events", "max"):
            self._warn("a process or a thread could not start, at the limit of --processes")
