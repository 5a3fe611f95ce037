"""Formats a detonation's result as text, JSON and SARIF."""

import shlex

from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.clock import rfc3339
from fencekernel.model.codec import report_object
from fencekernel.model.json_values import JsonObject, present
from fencekernel.model.sink import Sink
from fencekernel.report.sarif import place_in_file, sarif_object
from fencekernel.report.view import ReportView, Sections
from fencekernel.skills.detonate.detonation import NOTHING_TO_RUN, DetonationResult
from fencekernel.skills.detonate.script_runner import ScriptRun
from fencekernel.skills.detonate.sinkhole import CapturedRequest
from fencekernel.skills.detonate.skill_rules import INSTRUCTION
from fencekernel.skills.detonate.steps import StepResult
from fencekernel.text.display import first_and_count, from_bytes, shorten
from fencekernel.text.masking import mask_argv, masked_json

_MAX_LINES, _MAX_STEPS, _MAX_REQUESTS, _MAX_OUTPUT = 40, 500, 200, 2000
_SYSTEM_PREFIXES = ("/usr/", "/lib", "/etc/", "/proc/", "/sys/", "/dev/", "/run/")
_MORE = " (--format json has them)"
_DECLARED = {True: "declared", False: "NOT DECLARED", None: "observed"}


class ScriptTimeline(Sink):
    """Collects each script's events, leaving out failed calls and the opening of system files."""

    def __init__(self) -> None:
        self.of: dict[str | None, list[JsonObject]] = {}

    def event(self, attributed: AttributedEvent) -> None:
        event = attributed.event
        subject = event.destination or event.target or event.path
        is_system_file = event.kind == "open" and (subject or "").startswith(_SYSTEM_PREFIXES)
        is_routine = event.outcome == "failed" or (is_system_file and event.outcome != "denied")
        steps = self.of.setdefault(attributed.call_id, [])
        if subject and event.kind != "other" and not is_routine and len(steps) < _MAX_STEPS:
            kind = "lookup" if event.source == "dns" else event.kind
            step = {"time": rfc3339(event.time), "pid": event.actor.pid, "kind": kind, "resource": subject}
            details = {"access": event.access, "outcome": event.outcome, "argv": mask_argv(event.argv or [])}
            steps.append(present(step | details))


def _step_line(step: StepResult, last: ScriptRun | None) -> str:
    command = (
        f" {shorten(' '.join(last.argv[-1].split()), 100)}"
        if last and step.kind in ("example", "unasked")
        else ""
    )
    if step.problem:
        return f"{'NOT COVERED' if step.is_required else 'library':11} {step.name}{command}: {step.problem}"
    last_line = from_bytes(bytes(last.output[-_MAX_OUTPUT:])).strip().rpartition("\n")[2] if last else ""
    status = (
        f": exit status {last.status}: {shorten(last_line, 120)}"
        if last and last.status and not last.problem
        else ""
    )
    return f"{'ran' if step.is_required else 'library':11} {step.name}{command}{status}"


def _coverage(result: DetonationResult) -> list[str]:
    required = [step for step in result.steps if step.is_required]
    done = sum(step.problem is None for step in required)
    lines = [
        f"{done} of {len(required)} scripts and commands ran to their end"
        if result.steps
        else "It has no script and no command."
    ]
    lines += (
        ["An agent's run covers its task only."] if any(step.kind == "agent" for step in required) else []
    )
    last = {run.name.partition(", try ")[0]: run for run in result.script_runs}
    ordered = sorted(result.steps, key=lambda step: (not step.is_required, step.problem is None))
    lines += first_and_count([_step_line(step, last.get(step.name)) for step in ordered], _MAX_LINES, _MORE)
    lines += [f"For the missing libraries: {result.preparation}"] if result.preparation else []
    revision = f", from {result.bundle.revision}" if result.bundle.revision else ""
    return [*lines, f"Digest of what was judged: {result.bundle.digest}{revision}"]


def _request_line(request: CapturedRequest) -> str:
    target = ":".join(map(str, filter(None, (request.host or request.address, request.port)))) or "an address"
    if request.kind == "lookup":
        return f"looked up {target}"
    return f"{target} {request.summary} {shorten(request.body, 200)}".strip()


def sections(result: DetonationResult) -> Sections:
    """Return the sections that a detonation adds to the text and HTML reports."""
    network = [_request_line(request) for run in result.script_runs for request in run.requests]
    uses = sorted(result.uses, key=lambda use: (use.declared is not False, use.action, use.resource))
    used = [f"{_DECLARED[use.declared]:12} {use.action:7} {use.resource}" for use in uses]
    used += [f"{'not used':12} {entry}" for entry in result.unused]
    verdict = f"Verdict on {result.bundle.name}: {result.verdict}"
    if not result.is_complete and result.verdict not in ("incomplete", NOTHING_TO_RUN):
        verdict += ", and incomplete"
    used_title = "Declared against observed" if result.manifest else "Observed (it has no manifest)"
    parts = [
        (verdict, _coverage(result)),
        (used_title, first_and_count(used, _MAX_LINES, _MORE)),
        ("The sinkhole", first_and_count(list(dict.fromkeys(network)), _MAX_LINES, _MORE)),
    ]
    return [(title, lines) for title, lines in parts if lines]


def _script(run: ScriptRun, steps: ScriptTimeline) -> JsonObject:
    requests = run.requests[:_MAX_REQUESTS]
    return {
        "name": run.name,
        "kind": run.kind,
        "command": shlex.join(run.argv),
        "exit_status": run.status,
        "problem": run.problem,
        "output": from_bytes(bytes(run.output[-_MAX_OUTPUT:])),
        "timeline": sorted(steps.of.get(run.name, []), key=lambda step: step["time"]),
        "network": [present(request._asdict() | {"time": rfc3339(request.time)}) for request in requests],
    }


def result_object(result: DetonationResult, steps: ScriptTimeline) -> JsonObject:
    ours = {
        "skill": result.bundle.name,
        "verdict": result.verdict,
        "complete": result.is_complete,
        "digest": result.bundle.digest,
        "revision": result.bundle.revision,
        "coverage": [
            {"name": step.name, "kind": step.kind, "required": step.is_required, "problem": step.problem}
            for step in result.steps
        ],
        "preparation": result.preparation,
        "scripts": [_script(run, steps) for run in result.script_runs],
        "capabilities": [
            {"action": use.action, "resource": use.resource, "declared": use.declared} for use in result.uses
        ],
        "unused": result.unused,
    }
    return {"schema": 1, **masked_json(ours), **report_object(result.report, masked=True)}


def result_sarif(result: DetonationResult) -> JsonObject:
    """Return the report as SARIF, with the verdict, and with each finding located at its script."""
    report, bundle = result.report, result.bundle
    view = ReportView(report, masked=True)
    whole = sarif_object(view)
    (run,) = whole["runs"]
    run["properties"] = {"verdict": result.verdict, "complete": result.is_complete, "digest": bundle.digest}
    run["invocations"][0]["executionSuccessful"] = result.is_complete
    places = {one.name: one.place for one in result.script_runs if one.place}
    for finding, shown in zip((*report.findings, *report.suppressed), run["results"], strict=True):
        name, _, line = (
            finding.resource.rpartition(":")
            if finding.rule == INSTRUCTION.name
            else (finding.resource, "", "1")
        )
        own = (
            (name, int(line)) if not finding.tool_call and name in bundle.paths else (bundle.instructions, 1)
        )
        path, number = places.get(finding.tool_call or "", own)
        shown["locations"][0]["physicalLocation"] = place_in_file(view, bundle.located(path), number)
    return whole
