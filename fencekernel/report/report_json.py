"""The JSON forms of a report and its parts. docs/report.schema.json describes them."""

import json
from dataclasses import asdict

from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.clock import rfc3339
from fencekernel.model.finding import Finding
from fencekernel.model.gap import Gap
from fencekernel.model.report import Report, SessionSummary
from fencekernel.report.event_json import event_members
from fencekernel.report.records import raw_records
from fencekernel.report.session_json import Json, masked_json, present, session_object, time_or_none
from fencekernel.text.masking import mask_argv

SCHEMA = 1
EVENTS_WITH_RECORDS = 5


def attribution_members(attributed: AttributedEvent) -> str:
    call = json.dumps(attributed.call.id) if attributed.call else "null"
    members = f'"tool_call": {call}, "confidence": "{attributed.confidence}", "basis": "{attributed.basis}"'
    return f'{members}, "tool_call_basis": "{attributed.call_basis}"' if attributed.call_basis else members


def attributed_line(attributed: AttributedEvent, *, masked: bool) -> str:
    event, session = event_members(attributed.event, masked=masked), json.dumps(attributed.session)
    return f'{{{event}, "session": {session}, {attribution_members(attributed)}}}'


def finding_object(finding: Finding, *, masked: bool) -> Json:
    required = {
        "type": "finding",
        "rule": finding.rule,
        "title": finding.title,
        "severity": finding.severity,
        "confidence": finding.confidence,
        "session": finding.session,
        "tool_call": finding.tool_call,
        "resource": finding.resource,
        "reasons": finding.reasons,
        "events": [event.id for event in finding.events],
    }
    members = required | present({
        "time": rfc3339(finding.time),
        "action": finding.action,
        "count": finding.count,
        "node": finding.events[0].node if finding.events else None,
        "basis": finding.basis,
        "tool_call_basis": finding.call_basis,
        "author": finding.author,
        "tags": finding.tags,
        "suppressed": finding.suppressed,
    })  # fmt: skip
    chain = [
        present({"pid": step.pid, "exe": step.exe, "argv": mask_argv(step.argv) if masked else step.argv})
        for step in finding.chain
    ]
    members |= {"processes": chain}
    records = [
        line for event in finding.events[:EVENTS_WITH_RECORDS] for line in raw_records(event, masked=masked)
    ]
    return dict(masked_json(members) if masked else members) | {"records": records}


def gap_object(gap: Gap, *, masked: bool) -> Json:
    members = {"type": "gap", "kind": gap.kind, "message": gap.message, "count": gap.count}
    members |= present(
        {
            "time": time_or_none(gap.time),
            "source": gap.source,
            "line": gap.line,
            "node": gap.node,
            "session": gap.session,
        }
    )
    return dict(masked_json(members)) if masked else members


def _session_object(summary: SessionSummary, *, masked: bool) -> Json:
    members = session_object(summary.session, masked=masked)
    calls = [
        call | {"events": summary.events_by_call[call_id]}
        for call, call_id in zip(members.pop("calls"), summary.session.calls, strict=True)
    ]
    seen = present(
        {"home": summary.home, "processes": [present(process._asdict()) for process in summary.processes]}
    )
    return (
        members
        | (masked_json(seen) if masked else seen)
        | {"events": summary.confidences.total(), "calls": calls}
    )


def report_object(report: Report, *, masked: bool) -> Json:
    return {
        "schema": SCHEMA,
        "sessions": [_session_object(summary, masked=masked) for summary in report.sessions],
        "findings": [finding_object(finding, masked=masked) for finding in report.findings],
        "suppressed": [finding_object(finding, masked=masked) for finding in report.suppressed],
        "gaps": [gap_object(gap, masked=masked) for gap in report.gaps],
    } | _of_a_run(report)


def _of_a_run(report: Report) -> Json:
    if report.denials is None:
        return {}
    lists = {
        "denials": list(map(asdict, report.denials)),
        "requests": [each._asdict() for each in report.requests],
    }
    return dict(masked_json(lists))
