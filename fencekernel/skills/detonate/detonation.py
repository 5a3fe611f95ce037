"""Sets a skill's scripts off, one after another, and comes to a verdict."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fencekernel.detect.config import DetectionConfig
from fencekernel.detect.context import Context
from fencekernel.learn.draft import draft, empty_manifest
from fencekernel.learn.observed import Observed
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.finding import SEVERITIES, Finding, rank
from fencekernel.model.gap import Gap
from fencekernel.model.paths import is_within
from fencekernel.model.report import Report
from fencekernel.model.session import Session
from fencekernel.policy.apparmor import render_profile, slug
from fencekernel.policy.manifest import Manifest
from fencekernel.policy.path_patterns import SYSTEM_FOLDERS, is_program
from fencekernel.policy.prune import without_idle_denials
from fencekernel.policy.resolve import LauncherGrants, ResolveOptions
from fencekernel.sandbox import netns
from fencekernel.sandbox.lifecycle import open_sandbox
from fencekernel.skills.bundle import Bundle, Script
from fencekernel.skills.detonate import script_policy, sinkhole, skill_rules
from fencekernel.skills.detonate.analysis import SkillAnalysis
from fencekernel.skills.detonate.capabilities import SCRATCH, CapabilityLog, UsedCapability, declared_policy
from fencekernel.skills.detonate.decoys import (
    AUTHORITY,
    HOME,
    WORKSPACE,
    DecoyFilesystem,
    bundle_path,
    new_markers,
)
from fencekernel.skills.detonate.script_runner import ScriptLimits, ScriptRun, ScriptRunner
from fencekernel.skills.inspection import content_flags, interpreter_name, read_bundled_manifest

MAX_SCRIPTS = 100


@dataclass
class DetonationResult:
    bundle: Bundle
    manifest: Manifest | None
    trials: list[ScriptRun]
    report: Report = field(default_factory=Report)
    uses: list[UsedCapability] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    observed: Observed = field(default_factory=Observed)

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
        setting = ResolveOptions(WORKSPACE, HOME, local=False, launch=LauncherGrants(SCRATCH))
        return draft(empty_manifest(slug(self.bundle.name)), "manifest.yaml", seen, setting).with_review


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


def _run_script(trial: ScriptRun, where: ScriptRunner, analysis: SkillAnalysis) -> list[ScriptRun]:
    """A script that expected JSON, and choked on the program that it was served, gets a second try."""
    where.run(trial)
    analysis.add(trial)
    if not (trial.status and any(each.summary.startswith("GET ") for each in trial.sightings)):
        return [trial]
    again = ScriptRun(f"{trial.name}, answered with JSON", trial.argv)
    where.sinkhole.answer_with_data(True)
    where.run(again)
    where.sinkhole.answer_with_data(False)
    analysis.add(again)
    trial.problem = trial.problem if again.problem else None
    return [trial, again]


def detonate(
    bundle: Bundle,
    commands: Sequence[str],
    limits: ScriptLimits,
    judging: DetectionConfig,
    baseline: set[tuple[str, str]] | None,
    listeners: Sequence[Callable[[AttributedEvent], None]],
    tell: Callable[[str], None],
) -> DetonationResult:
    manifest, place, scripts = read_bundled_manifest(bundle), bundle_path(bundle), bundle.scripts
    trials = [
        ScriptRun(f"command {number}", ["/bin/sh", "-c", each]) for number, each in enumerate(commands, 1)
    ]
    trials = trials or [ScriptRun(script.path, _argv(script, place)) for script in scripts[:MAX_SCRIPTS]]
    interpreters = sorted(
        {"env", *(trial.argv[0] for trial in trials), *filter(None, map(interpreter_name, scripts))}
    )
    session = Session(bundle.name, "skill", bundle.located("SKILL.md"), time.time(), time.time(), WORKSPACE)
    context = Context(
        session, WORKSPACE, HOME, declared_policy(manifest, bundle, place, interpreters) if manifest else None
    )
    context.has_own_network, context.bundle = True, place
    result, usage, markers = DetonationResult(bundle, manifest, []), CapabilityLog(context), new_markers()
    analysis = SkillAnalysis(context, judging.rules, markers, [*listeners, usage.add, result.observed.add])
    with open_sandbox(f"skill-{bundle.name}", tell) as sandbox:
        enclosure, stage = sandbox.enclosure, DecoyFilesystem(sandbox.enclosure.folder, bundle, markers)
        policy = without_idle_denials(script_policy.detonation_policy())
        enclosure.start_loading(render_profile(policy, enclosure.name, script_policy.AUDITED))
        building = netns.start_building(sinkhole.setup_network)
        enclosure.cgroup.limit(limits.memory, limits.processes)
        stage.build(sandbox.cleanup, limits.disk)
        network = building()
        hole = sinkhole.Sinkhole(network.sockets, markers)
        sandbox.cleanup.callback(hole.close)
        stage.write(AUTHORITY, hole.authority)
        sandbox.listen()
        enclosure.finish_loading(every_send=True)
        for trial in trials:
            tell(f"running {trial.name}")
            result.trials += _run_script(
                trial, ScriptRunner(sandbox, stage, hole, markers, network.descriptor, limits), analysis
            )
    result.uses, result.unused = list(usage.uses.values()), usage.unused(manifest) if manifest else []
    report, findings = result.report, [*analysis.findings(), *_of_content(bundle, session)]
    findings += [] if baseline is None else _of_new_uses(result.uses, baseline, session)
    for finding in findings:
        (report.suppressed if judging.suppress(finding) else report.findings).append(finding)
    problems = [f"{trial.name}: {trial.problem}" for trial in result.trials if trial.problem]
    problems += [] if trials else ["it has no script, so nothing was run; pass --command"]
    problems += [f"only its first {MAX_SCRIPTS} scripts were run"] * (
        not commands and len(scripts) > MAX_SCRIPTS
    )
    report.gaps = [*(Gap("incomplete-run", each) for each in problems), *analysis.gaps, *judging.gaps]
    report.sessions = [analysis.summary]
    report.sort()
    return result


def _of_content(bundle: Bundle, session: Session) -> list[Finding]:
    rules = {"hidden-text": skill_rules.HIDDEN_TEXT, "link-out": skill_rules.LINK_OUT}
    flags = {
        (flag.kind, flag.file): flag for flag in reversed(list(content_flags(bundle))) if flag.kind in rules
    }
    return [
        skill_rules.finding(
            rules[flag.kind],
            session.id,
            None,
            session.start or 0,
            "bundles",
            os.path.relpath(flag.file, bundle.root),
            flag.message,
        )
        for flag in flags.values()
    ]


def _of_new_uses(
    uses: list[UsedCapability], baseline: set[tuple[str, str]], session: Session
) -> list[Finding]:
    found = []
    for action, resource, _, first in uses:
        is_scratch = action != "exec" and resource == "a temporary file"
        if (action, resource) not in baseline and not is_scratch:
            verb = {"exec": "run", "connect": "connect to"}.get(action, action)
            call = first.call.id if first.call else None
            made = skill_rules.finding(
                skill_rules.NEW_CAPABILITY, session.id, call, 0, f"began to {verb}", resource, by=first
            )
            if action == "connect" or (action != "exec" and resource[0] != "."):
                made.severity = "high"
                made.reasons.append("outside (+1): it reaches beyond the workspace")
            found.append(made)
    return found
