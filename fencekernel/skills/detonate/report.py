"""Formats a detonation's result as text, JSON and SARIF."""

import shlex
from urllib.parse import quote

from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.clock import rfc3339
from fencekernel.model.codec import report_object
from fencekernel.model.json_values import JsonObject, present
from fencekernel.model.sink import Sink
from fencekernel.report.sarif import sarif_object
from fencekernel.report.view import ReportView, Sections
from fencekernel.skills.detonate.detonation import DetonationResult
from fencekernel.skills.detonate.script_runner import ScriptRun
from fencekernel.skills.detonate.sinkhole import CapturedRequest
from fencekernel.text.display import first_and_count, from_bytes, plural, shorten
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


def _script_line(run: ScriptRun) -> str:
    if run.problem:
        return f"{run.name}: {run.problem}"
    line = f"{run.name}: exit status {run.status}, after {run.end - run.start:.1f} s"
    last_line = from_bytes(bytes(run.output[-_MAX_OUTPUT:])).strip().rpartition("\n")[2]
    return f"{line}: {shorten(last_line, 200)}" if run.status else line


def _request_line(request: CapturedRequest) -> str:
    target = ":".join(map(str, filter(None, (request.host or request.address, request.port)))) or "an address"
    if request.kind == "lookup":
        return f"looked up {target}"
    return f"{target} {request.summary} {shorten(request.body, 200)}".strip()


def sections(result: DetonationResult) -> Sections:
    """Return the sections that a detonation adds to the text and HTML reports."""
    scripts = [_script_line(run) for run in result.script_runs]
    network = [_request_line(request) for run in result.script_runs for request in run.requests]
    uses = sorted(result.uses, key=lambda use: (use.declared is not False, use.action, use.resource))
    used = [f"{_DECLARED[use.declared]:12} {use.action:7} {use.resource}" for use in uses]
    used += [f"{'not used':12} {entry}" for entry in result.unused]
    verdict = f"Verdict on {result.bundle.name}: {result.verdict}"
    if not result.is_complete and result.verdict != "incomplete":
        verdict += ", and incomplete"
    used_title = "Declared against observed" if result.manifest else "Observed (it has no manifest)"
    parts = [
        (verdict, scripts or [plural(0, "script")]),
        (used_title, first_and_count(used, _MAX_LINES, _MORE)),
        ("The sinkhole", first_and_count(list(dict.fromkeys(network)), _MAX_LINES, _MORE)),
    ]
    return [(title, lines) for title, lines in parts if lines]


def _script(run: ScriptRun, steps: ScriptTimeline) -> JsonObject:
    requests = run.requests[:_MAX_REQUESTS]
    return {
        "name": run.name,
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
    whole = sarif_object(ReportView(report, masked=True))
    (run,) = whole["runs"]
    run["properties"] = {"verdict": result.verdict, "complete": result.is_complete}
    run["invocations"][0]["executionSuccessful"] = result.is_complete
    for finding, shown in zip((*report.findings, *report.suppressed), run["results"], strict=True):
        if (name := finding.tool_call or finding.resource) in (*bundle.files, *bundle.links):
            uri = quote(bundle.located(name), errors="replace")
            shown["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] = uri
    return whole
