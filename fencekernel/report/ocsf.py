"""Converts findings to OCSF Detection Findings."""

import re

from fencekernel import __version__
from fencekernel.model.attribution import CONFIDENCES
from fencekernel.model.codec import finding_object
from fencekernel.model.finding import Finding, Step, rank
from fencekernel.model.json_values import JsonObject, present
from fencekernel.model.report import SessionSummary
from fencekernel.policy.network import parse_destination
from fencekernel.report import wording
from fencekernel.report.sarif import fingerprint
from fencekernel.text.display import printable, shorten
from fencekernel.text.masking import mask, masked_json

OCSF_VERSION = "1.3.0"
_FINDINGS, _DETECTION_FINDING, _CREATE = 2, 2004, 1
_RULE_ANALYTIC, _NEW, _SUPPRESSED = 1, 1, 3
_EXTRAS = (
    "id", "session", "tool_call", "tool_call_basis", "basis", "resource", "events", "author", "tags", "node",
    "also", "flow", "prompted_by",
)  # fmt: skip


def ocsf_object(finding: Finding, summary: SessionSummary, *, masked: bool) -> JsonObject:
    details = finding_object(finding, masked=masked)
    evidences = _evidences(finding, details, summary, masked=masked)
    actor = _actor(summary)
    matches = (re.fullmatch(r"attack\.(t\d{4}(?:\.\d{3})?)", tag) for tag in finding.tags)
    techniques = [found[1].upper() for found in matches if found]
    attacks = [
        {"technique": {"uid": uid[:5]}} | ({"sub_technique": {"uid": uid}} if "." in uid else {})
        for uid in techniques
    ]
    credit = f" (rule by {details['author']})" if finding.author not in (None, "fencekernel") else ""
    return {
        "category_uid": _FINDINGS,
        "category_name": "Findings",
        "class_uid": _DETECTION_FINDING,
        "class_name": "Detection Finding",
        "activity_id": _CREATE,
        "type_uid": _DETECTION_FINDING * 100 + _CREATE,
        "time": round(finding.time * 1000),
        "severity_id": rank(finding.severity) + 1,
        "severity": "Informational" if finding.severity == "info" else finding.severity.title(),
        "confidence_id": CONFIDENCES.index(finding.confidence) + 1,
        "confidence": finding.confidence.title(),
        "status_id": _SUPPRESSED if finding.suppressed else _NEW,
        "count": max(finding.count, 1),
        "message": printable(f"{details['title']}: {finding.action} {details['resource']}{credit}"),
        "metadata": {
            "version": OCSF_VERSION,
            "product": {"name": "fencekernel", "vendor_name": "fencekernel", "version": __version__},
            "profiles": ["host"],
            "correlation_uid": details["session"],
        },
        "finding_info": {
            "uid": fingerprint(finding, details["resource"]),
            "title": details["title"],
            "desc": "; ".join(details["reasons"]),
            "analytic": {"type_id": _RULE_ANALYTIC, "name": finding.rule},
            "attacks": attacks,
        },
        "device": {"type_id": 0, "name": summary.host or "unknown"} | present({"hostname": summary.host}),
        "actor": masked_json(actor) if masked else actor,
        **({"evidences": evidences} if evidences else {}),
        "raw_data": "\n".join(details["records"]),
        "unmapped": {key: details[key] for key in _EXTRAS if key in details},
    }


def _file(path: str) -> JsonObject:
    return {"path": path, "name": path.rpartition("/")[2] or path, "type_id": 0}


def _process(chain: list[Step], *, masked: bool) -> JsonObject:
    step = chain[-1]
    process = {"pid": step.pid, "cmd_line": wording.command_line(step.argv, masked=masked, limit=4096)}
    process |= {"file": _file(mask(step.exe) if masked else step.exe)} if step.exe else {}
    return process | ({"parent_process": _process(chain[:-1], masked=masked)} if len(chain) > 1 else {})


def _actor(summary: SessionSummary) -> JsonObject:
    """Return the agent as an application, with its user and its session."""
    session = summary.session
    user = present({"name": summary.user, "uid": None if summary.uid is None else str(summary.uid)})
    return {"app_name": session.agent, "session": {"uid": session.id}} | ({"user": user} if user else {})


def _place(resource: str) -> JsonObject:
    if resource.startswith("/"):
        return {"file": _file(resource)}
    found = parse_destination(resource)
    if found is None or (isinstance(found.host, str) and "." not in found.host):
        return {}
    where = (
        {"hostname": found.host} if isinstance(found.host, str) else {"ip": str(found.host.network_address)}
    )
    return {"dst_endpoint": where | {"port": found.port or 0}}


def _api(call_id: str | None, summary: SessionSummary, *, masked: bool) -> JsonObject:
    """Return a tool call as a request to the agent, whose operation is the tool."""
    if call_id is None:
        return {}
    call = summary.session.calls.get(call_id)
    request = {"uid": call_id} | present(
        {"data": call and shorten(mask(call.subject) if masked else call.subject, 4096)}
    )
    api = {
        "operation": call.tool if call else "unknown",
        "request": request,
        "service": {"name": summary.session.agent},
    }
    return {"api": masked_json(api) if masked else api}


def _evidences(
    finding: Finding, details: JsonObject, summary: SessionSummary, *, masked: bool
) -> list[JsonObject]:
    """Return the act itself, and then each file that its data went through."""
    own = {"process": _process(finding.chain, masked=masked)} if finding.chain else {}
    own |= _place(details["resource"]) | _api(finding.tool_call, summary, masked=masked)
    files = {
        step["resource"]: step["tool_call"] for step in details.get("flow", ()) if step["resource"][:1] == "/"
    }
    files.pop(details["resource"], None)
    steps = (_place(path) | _api(call, summary, masked=masked) for path, call in files.items())
    return list(filter(None, (own, *steps)))
