"""Converts findings to OCSF Detection Findings."""

import re

from fencekernel import __version__
from fencekernel.model.attribution import CONFIDENCES
from fencekernel.model.codec import finding_object
from fencekernel.model.finding import Finding, Step, rank
from fencekernel.model.json_values import JsonObject
from fencekernel.policy.network import parse_destination
from fencekernel.report import wording
from fencekernel.report.sarif import fingerprint
from fencekernel.text.display import printable
from fencekernel.text.masking import mask

OCSF_VERSION = "1.3.0"
_FINDINGS, _DETECTION_FINDING, _CREATE = 2, 2004, 1
_RULE_ANALYTIC, _NEW, _SUPPRESSED = 1, 1, 3
_EXTRAS = (
    "id", "session", "tool_call", "tool_call_basis", "basis", "resource", "events", "author", "tags", "node",
    "also", "flow", "prompted_by",
)  # fmt: skip


def ocsf_object(finding: Finding, *, masked: bool) -> JsonObject:
    details = finding_object(finding, masked=masked)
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
            "correlation_uid": details["session"],
        },
        "finding_info": {
            "uid": fingerprint(finding, details["resource"]),
            "title": details["title"],
            "desc": "; ".join(details["reasons"]),
            "analytic": {"type_id": _RULE_ANALYTIC, "name": finding.rule},
            "attacks": attacks,
        },
        **({"evidences": [_evidence(finding, details["resource"], masked=masked)]} if finding.chain else {}),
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


def _evidence(finding: Finding, resource: str, *, masked: bool) -> JsonObject:
    evidence = {"process": _process(finding.chain, masked=masked)}
    if resource.startswith("/"):
        evidence["file"] = _file(resource)
    elif (address := parse_destination(resource)) and not isinstance(address.host, str):
        evidence["dst_endpoint"] = {"ip": str(address.host.network_address), "port": address.port or 0}
    return evidence
