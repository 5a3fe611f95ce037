"""Runs a skill's scripts one after another, and gives a verdict."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from fencekernel.detect.config import DetectionConfig, read_detection_config
from fencekernel.detect.context import Context
from fencekernel.detect.matches import new_finding
from fencekernel.learn.draft import draft, empty_manifest
from fencekernel.learn.observed import Observed
from fencekernel.model.errors import InputError, Warn
from fencekernel.model.finding import SEVERITIES, Finding, rank
from fencekernel.model.gap import Gap
from fencekernel.model.paths import is_within
from fencekernel.model.report import Report
from fencekernel.model.session import Session
from fencekernel.model.sink import Sink
from fencekernel.policy.apparmor import slug
from fencekernel.policy.manifest import Manifest
from fencekernel.policy.options import LauncherGrants, ResolveOptions
from fencekernel.sandbox.analyser import Analyser
from fencekernel.sandbox.helper_process import NOBODY
from fencekernel.skills.bundle import Bundle
from fencekernel.skills.detonate import skill_rules
from fencekernel.skills.detonate.agent import AgentSetup
from fencekernel.skills.detonate.agent_log import prompt_in_skill
from fencekernel.skills.detonate.analysis import SkillAnalysis
from fencekernel.skills.detonate.capabilities import (
    SCRATCH,
    TEMPORARY_FILE,
    Baseline,
    CapabilityLog,
    UsedCapability,
    declared_policy,
    read_baseline,
)
from fencekernel.skills.detonate.decoys import HOME, WORKSPACE, bundle_path, new_markers
from fencekernel.skills.detonate.lending import environment_loans, preparation
from fencekernel.skills.detonate.markers import Markers
from fencekernel.skills.detonate.ordinary import reweigh
from fencekernel.skills.detonate.plan import Planner
from fencekernel.skills.detonate.script_host import open_host
from fencekernel.skills.detonate.script_runner import ScriptLimits, ScriptRun, ScriptRunner
from fencekernel.skills.detonate.steps import StepResult, StepRunner
from fencekernel.skills.inspection import (
    content_flags,
    instruction_flags,
    interpreter_name,
    read_bundled_manifest,
)
from fencekernel.skills.sources import read_one_skill
from fencekernel.system.files import ResultFile, has_content
from fencekernel.system.requests import Client
from fencekernel.system.variables import chosen_variables

NOTHING_TO_RUN = "nothing to run"


@dataclass(frozen=True)
class DetonateSettings:
    """The arguments and options of `fencekernel detonate`, except those that only choose what is printed."""

    path: str
    limits: ScriptLimits
    commands: tuple[str, ...] = ()
    baseline: str | None = None
    emit_manifest: str | None = None
    rules: tuple[str, ...] = ()
    suppress: tuple[str, ...] = ()
    skill: str | None = None
    environments: tuple[str, ...] = ()
    agent: str | None = None
    task: str | None = None
    agent_program: str | None = None
    model: str | None = None
    env_file: tuple[str, ...] = ()


@dataclass
class DetonationResult:
    """What a skill's scripts did, and the verdict on it."""

    bundle: Bundle
    manifest: Manifest | None
    script_runs: list[ScriptRun]
    report: Report = field(default_factory=Report)
    uses: list[UsedCapability] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    observed: Observed = field(default_factory=Observed)
    # Opened for --emit-manifest before anything ran.
    manifest_file: ResultFile | None = None
    steps: list[StepResult] = field(default_factory=list)
    # How to get the libraries that were missing.
    preparation: str | None = None

    @property
    def is_complete(self) -> bool:
        return not any(gap.kind == "incomplete-run" for gap in self.report.gaps)

    @property
    def verdict(self) -> str:
        worst = SEVERITIES[max((rank(finding.severity) for finding in self.report.findings), default=0)]
        if rank(worst) < rank("medium") and not self.is_complete:
            return "incomplete" if self.steps or len(self.report.gaps) > 1 else NOTHING_TO_RUN
        return "PASS" if worst == "info" else worst.upper()

    def drafted_manifest(self) -> str:
        """Return a manifest for what was observed, as if the skill had been run in its own folder."""
        place, seen = bundle_path(self.bundle), self.observed

        def moved(path: str) -> str:
            return WORKSPACE + path[len(place) :] if is_within(path, place) else path

        seen.files = {(action, moved(path)) for action, path in seen.files}
        seen.programs = dict.fromkeys(map(moved, seen.programs))
        options = ResolveOptions(WORKSPACE, HOME, local=False, launch=LauncherGrants(SCRATCH))
        return draft(empty_manifest(slug(self.bundle.name)), "manifest.yaml", seen, options).with_review


def _set_up_agent(settings: DetonateSettings, warn: Warn) -> AgentSetup | None:
    if settings.agent is None:
        if settings.task or settings.agent_program or settings.model or settings.env_file:
            raise InputError(
                "--task, --model, --agent-program and --env-file are for --agent", hint="add --agent"
            )
        return None
    if not settings.task or settings.commands:
        raise InputError(
            "--agent needs --task, and takes no --command", hint='add --task "what to do with the skill"'
        )
    environ = {**os.environ, **chosen_variables((), settings.env_file, warn)}
    return AgentSetup(settings.agent, settings.agent_program, settings.model, environ)


def detonate_skill(
    settings: DetonateSettings,
    sinks: Sequence[Sink],
    warn: Warn,
    tell: Callable[[str], None],
    show: Callable[[DetonationResult], int],
) -> int:
    """Run each script of a skill, and return the exit status that `show` gives for the result.

    `tell` is given a line of progress for each. It, `sinks` and `show` are called in a process without root.
    """
    bundle, emitted = read_one_skill(settings.path, settings.skill), settings.emit_manifest
    detection = read_detection_config(settings.rules, settings.suppress, warn, skill_rules.ALL)
    if not (
        bundle.manifest
        or bundle.scripts
        or settings.commands
        or bundle.content(bundle.instructions) is not None
    ):
        message = "holds no SKILL.md, manifest or script"
        raise InputError(message, source=settings.path, hint="name a skill's folder")
    baseline = read_baseline(settings.baseline) if settings.baseline else None
    if emitted and has_content(emitted):
        raise InputError("exists already", source=emitted, hint="name a new file")
    loans, agent = environment_loans(settings.environments), _set_up_agent(settings, warn)
    if os.geteuid() != 0:
        raise InputError("only root can detonate a skill", hint="use sudo, or `fencekernel inspect` instead")
    file, markers = ResultFile(emitted) if emitted else None, new_markers()

    def analyse(root: Client) -> Callable[[], int]:
        manifest = read_bundled_manifest(bundle)
        lent = {name: command[-1] for loan in loans for name, command in loan.programs.items()}
        detonation = Detonation(
            bundle, manifest, settings.commands, detection, sinks, markers, lent, agent, settings.task or ""
        )
        runner = ScriptRunner(root, host.sandbox.source, host.sinkhole, markers, settings.limits)
        for run in detonation.planned:
            tell(f"running {run.name}")
            detonation.run_script(run, runner)
        result = detonation.finish(baseline)
        result.manifest_file = file
        return lambda: show(result)

    with open_host(bundle, markers, settings.limits, tell, loans, agent) as host:
        kept = [host.sandbox.source.descriptor, host.sinkhole.channel.fileno()]
        analyser = Analyser(NOBODY, analyse, [*kept, file.descriptor] if file else kept)
        analyser.serve(host.handlers, host.sandbox.stop_if_asked)
    return analyser.finish()


class Detonation:
    """Plans a skill's scripts, analyses each as a runner runs it, and puts the result together."""

    def __init__(
        self,
        bundle: Bundle,
        manifest: Manifest | None,
        commands: Sequence[str],
        detection: DetectionConfig,
        sinks: Sequence[Sink],
        markers: Markers,
        lent: dict[str, str] | None = None,
        agent: AgentSetup | None = None,
        task: str = "",
    ) -> None:
        """`lent` has the path of each program that --with provides. `task` is for the `agent`."""
        place, scripts = bundle_path(bundle), bundle.scripts
        self._planner, self._agent = Planner(bundle, lent or {}), agent
        self._steps = StepRunner(self._planner, self._run_with_retry)
        self.planned = [
            ScriptRun(f"command {number}", ["/bin/sh", "-c", text]) for number, text in enumerate(commands, 1)
        ]
        if agent:
            # These run whenever the agent loads the skill, which its model may not choose to do this time.
            self.planned = [*self._planner.unasked_steps(), agent.step(bundle.name, task, markers)]
        elif not commands:
            self.planned = self._planner.steps()
        interpreters = {"env", *(run.argv[0] for run in self.planned)}
        interpreters.update(filter(None, map(interpreter_name, scripts)))
        policy = declared_policy(manifest, bundle, place, sorted(interpreters)) if manifest else None
        source = bundle.located(bundle.instructions)
        session = Session(
            bundle.name, agent.name if agent else "skill", source, time.time(), time.time(), WORKSPACE
        )
        context = Context(session, WORKSPACE, HOME, policy)
        context.has_own_network, context.bundle = True, place
        self._usage = CapabilityLog(context)
        self._result = DetonationResult(bundle, manifest, [])
        sinks = [*sinks, self._usage, self._result.observed]
        self._analysis = SkillAnalysis(context, detection, markers, sinks)
        if agent:
            self._analysis.is_agents_file = agent.is_own_file

    def run_script(self, run: ScriptRun, runner: ScriptRunner) -> None:
        """Run one of the planned steps."""
        self._runner = runner
        self._steps.run(run)

    def _run_with_retry(self, run: ScriptRun) -> None:
        """Run a script. If it fails after a download, run it again with the sinkhole answering in JSON."""
        self._run(run)
        has_failed = run.status and run.kind != "agent" and (run.scripts or run.kind == "command")
        if has_failed and any(request.summary.startswith("GET ") for request in run.requests):
            retry = ScriptRun(
                f"{run.name}, answered with JSON",
                run.argv,
                run.kind,
                run.scripts,
                run.variables,
                place=run.place,
            )
            self._runner.sinkhole.answer_with_json(True)
            self._run(retry)
            self._runner.sinkhole.answer_with_json(False)
            if not retry.problem and run.has_stopped_early:
                run.problem, run.has_stopped_early = None, False

    def _run(self, run: ScriptRun) -> None:
        # Each run is a tool call, and so needs a name of its own.
        name, taken = run.name, {earlier.name for earlier in self._result.script_runs}
        named = replace(
            run,
            name=next(
                one
                for one in (name, *(f"{name}, try {n}" for n in range(2, len(taken) + 3)))
                if one not in taken
            ),
        )
        self._runner.run(named)
        self._analysis.add(named)
        self._result.script_runs.append(named)
        vars(run).update(vars(named), name=name)

    def _problems(self) -> Iterator[str]:
        """Yield each reason why the detonation is incomplete."""
        result = self._result
        required = [step for step in result.steps if step.is_required]
        # A bundle that has only libraries is covered only if they load.
        yield from (f"{step.name}: {step.problem}" for step in required or result.steps if step.problem)
        # An attempt that reached a limit was not seen in full, even if another attempt was.
        yield from (
            f"{run.name}: {run.problem}"
            for run in result.script_runs
            if run.problem and not run.has_stopped_early
        )
        yield from self._planner.problems
        if not result.steps:
            yield "it has no script and no command, so nothing was run; pass --command, or --agent"

    def _preparation(self) -> str | None:
        unfinished = {step.name for step in self._result.steps if step.problem}
        runs = [run for run in self._result.script_runs if run.missing_library and run.name in unfinished]
        by_node = {str(run.missing_library) for run in runs if "Cannot find" in run.text}
        by_python = {str(run.missing_library) for run in runs} - by_node
        modules = sorted({*by_python, *self._planner.roles.outside_modules()}) if by_python else []
        return preparation(modules, sorted(by_node)) if runs else None

    def finish(self, baseline: Baseline | None) -> DetonationResult:
        result, analysis = self._result, self._analysis
        result.uses = list(self._usage.uses.values())
        result.unused = self._usage.unused(result.manifest) if result.manifest else []
        findings = [*analysis.direct_findings, *_content_findings(result.bundle, analysis.session)]
        if baseline is not None:
            findings += _new_use_findings(result.uses, baseline, analysis.session)
        summary = analysis.finish(more=findings)
        result.steps = self._steps.results
        result.preparation = self._preparation()
        runs, pages = {run.name: run for run in result.script_runs}, self._planner.pages
        text = "" if result.manifest else "\n".join(map(result.bundle.text, pages)).lower()
        for finding in summary.findings:
            reweigh(finding, runs, text, analysis.own_services)
        if self._agent:
            # What an agent does for itself is not the skill's doing.
            summary.findings = [
                one
                for one in summary.findings
                if one.tool_call or not one.chain or rank(one.severity) > rank("low")
            ]
            for finding in (one for one in summary.findings if one.tool_call and one.tool_call not in runs):
                finding.prompted_by = prompt_in_skill(finding, analysis.session, result.bundle, pages)
        gaps = [Gap("incomplete-run", problem) for problem in dict.fromkeys(self._problems())]
        result.report = Report.of([summary], [*gaps, *summary.gaps, *analysis.detection.gaps])
        return result


def _content_findings(bundle: Bundle, session: Session) -> Iterator[Finding]:
    """Yield findings for hidden text, links that leave the bundle, and text that steers a model."""
    rules = {"hidden-text": skill_rules.HIDDEN_TEXT, "link-out": skill_rules.LINK_OUT}
    first = {(flag.kind, flag.file): flag for flag in reversed(list(content_flags(bundle)))}
    for flag in first.values():
        if rule := rules.get(flag.kind):
            path = os.path.relpath(flag.file, bundle.root)
            finding = new_finding(rule, session.id, None, "bundles", path, session.start or 0)
            finding.reasons.append(flag.message)
            yield finding
    for flag, is_grave in instruction_flags(bundle):
        path = os.path.relpath(flag.file, bundle.root)
        finding = new_finding(
            skill_rules.INSTRUCTION, session.id, None, "says it in", f"{path}:{flag.line}", session.start or 0
        )
        finding.severity, finding.confidence = "high" if is_grave else "low", "medium"
        finding.reasons.append(flag.message)
        yield finding


def _new_use_findings(uses: list[UsedCapability], baseline: Baseline, session: Session) -> Iterator[Finding]:
    """Yield a finding for each capability that the baseline's run did not use."""
    for action, resource, _, first in uses:
        if (action, resource) in baseline or (action != "exec" and resource == TEMPORARY_FILE):
            continue
        verb = "began to " + {"exec": "run", "connect": "connect to"}.get(action, action)
        finding = new_finding(skill_rules.NEW_CAPABILITY, session.id, first.call_id, verb, resource, 0, first)
        if action == "connect" or (action != "exec" and resource[0] != "."):
            finding.severity = "high"
            finding.reasons.append("outside (+1): it reaches beyond the workspace")
        yield finding
