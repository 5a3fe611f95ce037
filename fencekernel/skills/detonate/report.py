"""A detonation's result, for a person and as JSON."""

import shlex
from typing import Any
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
from fencekernel.text.display import first_and_count, from_bytes, plural, shorten
from fencekernel.text.masking import mask_argv, masked_json

_MAX_LINES, _MAX_STEPS, _MAX_REQUESTS, _SHOWN_OUTPUT = 40, 500, 200, 2000
_SYSTEM = ("/usr/", "/lib", "/etc/", "/proc/", "/sys/", "/dev/", "/run/")
_MORE = " (--format json has them)"
_DECLARED = {True: "declared", False: "NOT DECLARED", None: "observed"}


class ScriptTimeline(Sink):
    """Each script's events in order, without the reading of the system's own files."""

    def __init__(self) -> None:
        self.of: dict[str | None, list[JsonObject]] = {}

    def event(self, attributed: AttributedEvent) -> None:
        event = attributed.event
        subject = event.destination or event.target or event.path
        is_routine = event.outcome == "failed" or (
            event.kind == "open" and (subject or "").startswith(_SYSTEM)
        )
        steps = self.of.setdefault(attributed.call_id, [])
        if (
            subject
            and event.kind != "other"
            and (event.outcome == "denied" or not is_routine)
            and len(steps) < _MAX_STEPS
        ):
            kind = "lookup" if event.source == "dns" else event.kind
            step = {"time": rfc3339(event.time), "pid": event.actor.pid, "kind": kind, "resource": subject}
            steps.append(
                present(
                    step
                    | {"access": event.access, "outcome": event.outcome, "argv": mask_argv(event.argv or [])}
                )
            )


def _ending(script_run: ScriptRun) -> str:
    return (
        script_run.problem
        or f"exit status {script_run.status}, after {script_run.end - script_run.start:.1f} s"
    )


def sections(result: DetonationResult) -> Sections:
    scripts, network = [], []
    for script_run in result.script_runs:
        last_words = from_bytes(bytes(script_run.output[-_SHOWN_OUTPUT:])).strip().rpartition("\n")[2]
        scripts.append(
            f"{script_run.name}: {_ending(script_run)}"
            + (f": {shorten(last_words, 200)}" if script_run.status and not script_run.problem else "")
        )
        for each in script_run.requests:
            to = ":".join(map(str, filter(None, (each.host or each.address, each.port)))) or "an address"
            network.append(
                f"looked up {to}"
                if each.kind == "lookup"
                else f"{to} {each.summary} {shorten(each.body, 200)}".strip()
            )
    uses = sorted(result.uses, key=lambda use: (use.declared is not False, use.action, use.resource))
    used = [f"{_DECLARED[use.declared]:12} {use.action:7} {use.resource}" for use in uses]
    used += [f"{'not used':12} {each}" for each in result.unused]
    verdict = f"Verdict on {result.bundle.name}: {result.verdict}"
    verdict += ", and incomplete" if not result.is_complete and result.verdict != "incomplete" else ""
    parts = [
        (verdict, scripts or [plural(0, "script")]),
        (
            "Declared against observed" if result.manifest else "Observed (it has no manifest)",
            first_and_count(used, _MAX_LINES, _MORE),
        ),
        ("The sinkhole", first_and_count(list(dict.fromkeys(network)), _MAX_LINES, _MORE)),
    ]
    return [(title, lines) for title, lines in parts if lines]


def _script(script_run: ScriptRun, steps: ScriptTimeline) -> JsonObject:
    return {
        "name": script_run.name,
        "command": shlex.join(script_run.argv),
        "exit_status": script_run.status,
        "problem": script_run.problem,
        "output": from_bytes(bytes(script_run.output[-_SHOWN_OUTPUT:])),
        "timeline": sorted(steps.of.get(script_run.name, []), key=lambda step: step["time"]),
        "network": [
            present(each._asdict() | {"time": rfc3339(each.time)})
            for each in script_run.requests[:_MAX_REQUESTS]
        ],
    }


def result_object(result: DetonationResult, steps: ScriptTimeline) -> dict[str, Any]:
    ours = {
        "skill": result.bundle.name,
        "verdict": result.verdict,
        "complete": result.is_complete,
        "scripts": [_script(script_run, steps) for script_run in result.script_runs],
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
