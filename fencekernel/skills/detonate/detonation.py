"""Runs a skill's scripts one after another, and gives a verdict."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from fencekernel.detect.config import DetectionConfig, read_detection_config
from fencekernel.detect.context import Context
from fencekernel.detect.detector import new_finding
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
from fencekernel.skills.bundle import Bundle, Script, read_bundle
from fencekernel.skills.detonate import skill_rules
from fencekernel.skills.detonate.analysis import SkillAnalysis
from fencekernel.skills.detonate.capabilities import (
    SCRATCH,
    TEMPORARY_FILE,
    CapabilityLog,
    UsedCapability,
    declared_policy,
    read_baseline,
)
from fencekernel.skills.detonate.decoys import HOME, WORKSPACE, bundle_path, new_markers
from fencekernel.skills.detonate.script_runner import ScriptLimits, ScriptRun, ScriptRunner, open_runner
from fencekernel.skills.inspection import content_flags, interpreter_name, read_bundled_manifest
from fencekernel.system.files import ResultFile, has_content

MAX_SCRIPTS = 100


@dataclass(frozen=True)
class DetonateSettings:
    """The arguments and options of `fencekernel detonate`, but for those that only choose what is printed."""

    path: str
    limits: ScriptLimits
    commands: tuple[str, ...] = ()
    baseline: str | None = None
    emit_manifest: str | None = None
    rules: tuple[str, ...] = ()
    suppress: tuple[str, ...] = ()


@dataclass
class DetonationResult:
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
        worst = SEVERITIES[max((rank(each.severity) for each in self.report.findings), default=0)]
        if rank(worst) < rank("medium") and not self.is_complete:
            return "incomplete"
        return "PASS" if worst == "info" else worst.upper()

    def drafted_manifest(self) -> str:
        """The bundle's files are given as the workspace's, as when a skill is run in its own folder."""
        place, seen = bundle_path(self.bundle), self.observed

        def moved(path: str) -> str:
            return WORKSPACE + path[len(place) :] if is_within(path, place) else path

        seen.files = {(action, moved(path)) for action, path in seen.files}
        seen.programs = dict.fromkeys(map(moved, seen.programs))
        options = ResolveOptions(WORKSPACE, HOME, local=False, launch=LauncherGrants(SCRATCH))
        return draft(empty_manifest(slug(self.bundle.name)), "manifest.yaml", seen, options).with_review


def _argv(script: Script, place: str) -> list[str]:
    """A script may name an interpreter where its author kept one."""
    name, words = interpreter_name(script), " ".join(script.interpreter).split()
    at = next((index for index, word in enumerate(words) if os.path.basename(word) == name), 0)
    named = [words[at]] if os.path.dirname(words[at]) in SYSTEM_FOLDERS else []
    usual = [
        f"{folder}/{each}"
        for each in (name, "python3" if name == "python" else name)
        for folder in SYSTEM_FOLDERS
    ]
    program = next(filter(is_program, named + usual), words[at] if "/" in words[at] else f"/usr/bin/{name}")
    return [program, *words[at + 1 :], f"{place}/{script.path}"]


def detonate_skill(
    settings: DetonateSettings, sinks: Sequence[Sink], warn: Warn, tell: Callable[[str], None]
) -> DetonationResult:
    """Run each script of a skill, and return what it did. `tell` is given a line of progress for each."""
    bundle, emitted = read_bundle(settings.path), settings.emit_manifest
    detection = read_detection_config(settings.rules, settings.suppress, warn, skill_rules.ALL)
    manifest = read_bundled_manifest(bundle)
    if not (manifest or bundle.scripts or settings.commands or bundle.content("SKILL.md") is not None):
        raise InputError(
            "holds no SKILL.md, manifest or script", source=settings.path, hint="name a skill's folder"
        )
    baseline = read_baseline(settings.baseline) if settings.baseline else None
    if emitted and has_content(emitted):
        raise InputError("exists already", source=emitted, hint="name a new file")
    if os.geteuid() != 0:
        raise InputError(
            "only root can detonate a skill", hint="run it with sudo; `fencekernel inspect` needs none"
        )
    file = ResultFile(emitted) if emitted else None
    detonation = Detonation(bundle, manifest, settings.commands, detection, sinks)
    with open_runner(bundle, detonation.markers, settings.limits, tell) as runner:
        for script_run in detonation.planned:
            tell(f"running {script_run.name}")
            detonation.run_script(script_run, runner)
    result = detonation.finish(baseline)
    result.manifest_file = file
    return result


class Detonation:
    """Plans a skill's scripts, analyses each as a runner runs it, and puts the result together."""

    def __init__(
        self,
        bundle: Bundle,
        manifest: Manifest | None,
        commands: Sequence[str],
        detection: DetectionConfig,
        sinks: Sequence[Sink],
    ) -> None:
        place, scripts = bundle_path(bundle), bundle.scripts
        self.planned = [
            ScriptRun(f"command {number}", ["/bin/sh", "-c", text]) for number, text in enumerate(commands, 1)
        ]
        self._problems: list[str] = []
        if not commands:
            self.planned = [ScriptRun(script.path, _argv(script, place)) for script in scripts[:MAX_SCRIPTS]]
            if len(scripts) > MAX_SCRIPTS:
                self._problems.append(f"only the first {MAX_SCRIPTS} scripts were run")
            elif not scripts:
                self._problems.append("it has no script, so nothing was run; pass --command")
        interpreters = {
            "env",
            *(script_run.argv[0] for script_run in self.planned),
            *filter(None, map(interpreter_name, scripts)),
        }
        policy = declared_policy(manifest, bundle, place, sorted(interpreters)) if manifest else None
        session = Session(
            bundle.name, "skill", bundle.located("SKILL.md"), time.time(), time.time(), WORKSPACE
        )
        context = Context(session, WORKSPACE, HOME, policy)
        context.has_own_network, context.bundle = True, place
        self.markers, self._usage = new_markers(), CapabilityLog(context)
        self._result = DetonationResult(bundle, manifest, [])
        self._analysis = SkillAnalysis(
            context, detection, self.markers, [*sinks, self._usage, self._result.observed]
        )

    def run_script(self, script_run: ScriptRun, runner: ScriptRunner) -> None:
        """Run a script. One that failed after a download gets a second try, with JSON for an answer."""
        self._run(script_run, runner)
        if script_run.status and any(request.summary.startswith("GET ") for request in script_run.requests):
            again = ScriptRun(f"{script_run.name}, answered with JSON", script_run.argv)
            runner.sinkhole.answer_with_data(True)
            self._run(again, runner)
            runner.sinkhole.answer_with_data(False)
            script_run.problem = script_run.problem if again.problem else None

    def _run(self, script_run: ScriptRun, runner: ScriptRunner) -> None:
        runner.run(script_run)
        self._analysis.add(script_run)
        self._result.script_runs.append(script_run)

    def finish(self, baseline: set[tuple[str, str]] | None) -> DetonationResult:
        result, analysis = self._result, self._analysis
        result.uses = list(self._usage.uses.values())
        result.unused = self._usage.unused(result.manifest) if result.manifest else []
        findings = [*analysis.proofs, *_of_content(result.bundle, analysis.session)]
        if baseline is not None:
            findings += _of_new_uses(result.uses, baseline, analysis.session)
        summary = analysis.finish(more=findings)
        problems = [
            f"{script_run.name}: {script_run.problem}"
            for script_run in result.script_runs
            if script_run.problem
        ]
        gaps = [Gap("incomplete-run", problem) for problem in (*problems, *self._problems)]
        result.report = Report.of([summary], [*gaps, *summary.gaps, *analysis.detection.gaps])
        return result


def _of_content(bundle: Bundle, session: Session) -> Iterator[Finding]:
    """Yield a finding for each file that hides text, and each link that leaves the bundle."""
    rules = {"hidden-text": skill_rules.HIDDEN_TEXT, "link-out": skill_rules.LINK_OUT}
    flags = {
        (flag.kind, flag.file): flag for flag in reversed(list(content_flags(bundle))) if flag.kind in rules
    }
    for flag in flags.values():
        path = os.path.relpath(flag.file, bundle.root)
        found = new_finding(rules[flag.kind], session.id, None, "bundles", path, session.start or 0)
        found.reasons.append(flag.message)
        yield found


def _of_new_uses(
    uses: list[UsedCapability], baseline: set[tuple[str, str]], session: Session
) -> list[Finding]:
    found = []
    for action, resource, _, first in uses:
        is_scratch = action != "exec" and resource == TEMPORARY_FILE
        if (action, resource) not in baseline and not is_scratch:
            verb = {"exec": "run", "connect": "connect to"}.get(action, action)
            made = new_finding(
                skill_rules.NEW_CAPABILITY, session.id, first.call_id, f"began to {verb}", resource, 0, first
            )
            if action == "connect" or (action != "exec" and resource[0] != "."):
                made.severity = "high"
                made.reasons.append("outside (+1): it reaches beyond the workspace")
            found.append(made)
    return found
