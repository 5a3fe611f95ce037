"""Carries out `fencekernel run` as root, for sudo or the launcher: its manifest, report and recording."""

import json
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from functools import partial

from fencekernel.model.capabilities import CapabilitySet
from fencekernel.model.errors import FencekernelError, InputError, Warn
from fencekernel.model.json_values import JsonObject
from fencekernel.model.paths import is_within
from fencekernel.model.sink import Sink
from fencekernel.policy.choice import choose_manifest, refuse_quarantined, refuse_wide_workspace
from fencekernel.policy.decisions import Decisions
from fencekernel.policy.extends import with_bases
from fencekernel.policy.manifest import Manifest, read_manifest
from fencekernel.run.confined import ConfinedRun, RunResult, Show
from fencekernel.run.plan import LauncherClient, RunPlan, failures_as_125, make_plan, probe
from fencekernel.run.settings import RunSettings
from fencekernel.sandbox.launch import User
from fencekernel.sandbox.publish import PublishedPort
from fencekernel.system import linux
from fencekernel.system.files import ResultFile, as_user


def _load_manifest(settings: RunSettings, user: User, workspace: str, home: str, warn: Warn) -> Manifest:
    with as_user(user.uid) if user.uid else nullcontext():
        decisions = Decisions(user.home)
    if settings.manifest:
        manifest = with_bases(read_manifest(settings.manifest), home)
    else:
        if not settings.command.options.workspace:
            refuse_wide_workspace(workspace, home)
        manifest = choose_manifest(workspace, home, decisions, warn)
    refuse_quarantined(manifest, workspace, decisions)
    return manifest


def _open_recorder(
    plan: RunPlan, folder: str, key: str | None, problems: list[object], stack: ExitStack
) -> Sink:
    from fencekernel.evidence.signer import RunRecorder

    def check() -> JsonObject:
        if is_within(plan.workspace, os.path.realpath(folder)):
            message = "holds the workspace, and the command may write nothing in the folder of --record"
            raise InputError(message, source=folder, hint="name a folder of its own")
        return {}

    def become() -> None:
        if plan.client:
            linux.become(plan.user.uid, plan.user.gid, plan.user.groups)
            plan.client.settle_in()

    probe(plan.client, check)
    scope = CapabilitySet(plan.manifest["name"][0].text, plan.workspace, plan.home, time.time())
    recorder = RunRecorder(folder, key, problems.append, become, scope)
    stack.callback(recorder.close)
    plan.add_output(folder, recorder.signer.fileno())
    return recorder


def run_confined(
    settings: RunSettings, sinks: Sequence[Sink], warn: Warn, show: Show, client: LauncherClient | None = None
) -> int:
    """Run a command under its manifest, store its report and recording if asked, and return its status.

    `warn` and `show` write to standard error. For a `client`, only the analysing process calls them.
    """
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
        load = partial(_load_manifest, settings)
        plan = make_plan(load, settings.command, client.warn if client else warn, client)
        plan.logs, plan.rules, plan.suppress = settings.session, settings.rules, settings.suppress
        plan.published = list(map(PublishedPort.parse, settings.publish))
        plan.memory, plan.processes, plan.full = settings.memory, settings.processes, settings.full
        plan.hidden += filter(None, (*settings.rules, *settings.suppress, settings.key))
        if (
            file := ResultFile(settings.report, client.report if client else None)
            if settings.report
            else None
        ):
            plan.add_output(file.path, file.descriptor)
        if settings.record:
            sinks = [*sinks, _open_recorder(plan, settings.record, settings.key, problems, stack)]
        return ConfinedRun(plan, warn).run(sinks, store_and_show)
