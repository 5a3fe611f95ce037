"""Runs a skill's scripts one after another, and gives a verdict."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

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
from fencekernel.policy.path_patterns import SYSTEM_FOLDERS, is_program
from fencekernel.sandbox.analyser import Analyser
from fencekernel.sandbox.helper_process import NOBODY
from fencekernel.skills.bundle import Bundle, Script, read_bundle
from fencekernel.skills.detonate import skill_rules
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
from fencekernel.skills.detonate.markers import Markers
from fencekernel.skills.detonate.script_host import open_host
from fencekernel.skills.detonate.script_runner import ScriptLimits, ScriptRun, ScriptRunner
from fencekernel.skills.inspection import content_flags, interpreter_name, read_bundled_manifest
from fencekernel.system.files import ResultFile, has_content
from fencekernel.system.requests import Client

MAX_SCRIPTS = 100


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

    @property
    def is_complete(self) -> bool:
        return not any(gap.kind == "incomplete-run" for gap in self.report.gaps)

    @property
    def verdict(self) -> str:
        worst = SEVERITIES[max((rank(finding.severity) for finding in self.report.findings), default=0)]
        if rank(worst) < rank("medium") and not self.is_complete:
            return "incomplete"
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


def _argv(script: Script, place: str) -> list[str]:
    """Return a script's command line. Its #! line may name a path that only its author's machine has."""
    name, words = interpreter_name(script), script.interpreter
    at = next((index for index, word in enumerate(words) if os.path.basename(word) == name), 0)
    candidates = [words[at]] if os.path.dirname(words[at]) in SYSTEM_FOLDERS else []
    for alias in (name, "python3" if name == "python" else name):
        candidates += [f"{folder}/{alias}" for folder in SYSTEM_FOLDERS]
    program = next(filter(is_program, candidates), words[at] if "/" in words[at] else f"/usr/bin/{name}")
    return [program, *words[at + 1 :], f"{place}/{script.path}"]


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
    bundle, emitted = read_bundle(settings.path), settings.emit_manifest
    detection = read_detection_config(settings.rules, settings.suppress, warn, skill_rules.ALL)
    if not (bundle.manifest or bundle.scripts or settings.commands or bundle.content("SKILL.md") is not None):
        message = "holds no SKILL.md, manifest or script"
        raise InputError(message, source=settings.path, hint="name a skill's folder")
    baseline = read_baseline(settings.baseline) if settings.baseline else None
    if emitted and has_content(emitted):
        raise InputError("exists already", source=emitted, hint="name a new file")
    if os.geteuid() != 0:
        raise InputError("only root can detonate a skill", hint="use sudo, or `fencekernel inspect` instead")
    file, markers = ResultFile(emitted) if emitted else None, new_markers()

    def analyse(root: Client) -> Callable[[], int]:
        manifest = read_bundled_manifest(bundle)
        detonation = Detonation(bundle, manifest, settings.commands, detection, sinks, markers)
        runner = ScriptRunner(root, host.sandbox.source, host.sinkhole, markers, settings.limits)
        for run in detonation.planned:
            tell(f"running {run.name}")
            detonation.run_script(run, runner)
        result = detonation.finish(baseline)
        result.manifest_file = file
        return lambda: show(result)

    with open_host(bundle, markers, settings.limits, tell) as host:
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
    ) -> None:
        place, scripts = bundle_path(bundle), bundle.scripts
        self._problems: list[str] = []
        self.planned = [
            ScriptRun(f"command {number}", ["/bin/sh", "-c", text]) for number, text in enumerate(commands, 1)
        ]
        if not commands:
            self.planned = [ScriptRun(script.path, _argv(script, place)) for script in scripts[:MAX_SCRIPTS]]
            if len(scripts) > MAX_SCRIPTS:
                self._problems.append(f"only the first {MAX_SCRIPTS} scripts were run")
            elif not scripts:
                self._problems.append("it has no script, so nothing was run; pass --command")
        interpreters = {"env", *(run.argv[0] for run in self.planned)}
        interpreters.update(filter(None, map(interpreter_name, scripts)))
        policy = declared_policy(manifest, bundle, place, sorted(interpreters)) if manifest else None
        source = bundle.located("SKILL.md")
        session = Session(bundle.name, "skill", source, time.time(), time.time(), WORKSPACE)
        context = Context(session, WORKSPACE, HOME, policy)
        context.has_own_network, context.bundle = True, place
        self._usage = CapabilityLog(context)
        self._result = DetonationResult(bundle, manifest, [])
        sinks = [*sinks, self._usage, self._result.observed]
        self._analysis = SkillAnalysis(context, detection, markers, sinks)

    def run_script(self, run: ScriptRun, runner: ScriptRunner) -> None:
        """Run a script. If it fails after a download, run it again with the sinkhole answering in JSON."""
        self._run(run, runner)
        if run.status and any(request.summary.startswith("GET ") for request in run.requests):
            retry = ScriptRun(f"{run.name}, answered with JSON", run.argv)
            runner.sinkhole.answer_with_json(True)
            self._run(retry, runner)
            runner.sinkhole.answer_with_json(False)
            if not retry.problem:
                run.problem = None

    def _run(self, run: ScriptRun, runner: ScriptRunner) -> None:
        runner.run(run)
        self._analysis.add(run)
        self._result.script_runs.append(run)

    def finish(self, baseline: Baseline | None) -> DetonationResult:
        result, analysis = self._result, self._analysis
        result.uses = list(self._usage.uses.values())
        result.unused = self._usage.unused(result.manifest) if result.manifest else []
        findings = [*analysis.direct_findings, *_content_findings(result.bundle, analysis.session)]
        if baseline is not None:
            findings += _new_use_findings(result.uses, baseline, analysis.session)
        summary = analysis.finish(more=findings)
        problems = [f"{run.name}: {run.problem}" for run in result.script_runs if run.problem]
        gaps = [Gap("incomplete-run", problem) for problem in (*problems, *self._problems)]
        result.report = Report.of([summary], [*gaps, *summary.gaps, *analysis.detection.gaps])
        return result


def _content_findings(bundle: Bundle, session: Session) -> Iterator[Finding]:
    """Yield a finding for each file that hides text, and each link that leaves the bundle."""
    rules = {"hidden-text": skill_rules.HIDDEN_TEXT, "link-out": skill_rules.LINK_OUT}
    first = {(flag.kind, flag.file): flag for flag in reversed(list(content_flags(bundle)))}
    for flag in first.values():
        if rule := rules.get(flag.kind):
            path = os.path.relpath(flag.file, bundle.root)
            finding = new_finding(rule, session.id, None, "bundles", path, session.start or 0)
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
