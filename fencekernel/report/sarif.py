"""Renders the report as SARIF 2.1.0."""

import hashlib
import re
from urllib.parse import quote

from fencekernel import __version__
from fencekernel.model.codec import finding_object, gap_object
from fencekernel.model.finding import Finding
from fencekernel.model.json_values import JsonObject
from fencekernel.report.view import ReportView

_LEVELS = {"info": "note", "low": "note", "medium": "warning", "high": "error", "critical": "error"}
_NOT_PROPERTIES = ("type", "rule", "title", "tags")
_RANKS = {"info": 0, "low": 25, "medium": 50, "high": 75, "critical": 95}


def fingerprint(finding: Finding, resource: str) -> str:
    """Return a stable id for a finding. `resource` is masked, so that the id cannot help guess a secret."""
    identity = (finding.rule, finding.session, finding.tool_call, resource)
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def _message(text: str) -> JsonObject:
    """Escape text for a SARIF message, in which brackets make a link and braces a placeholder."""
    return {"text": re.sub(r"([\\\[\]])", r"\\\1", text).replace("{", "{{").replace("}", "}}")}


def sarif_object(view: ReportView) -> JsonObject:
    report = view.report
    logs = {summary.session.id: summary.session.source for summary in report.sessions}
    rules: dict[str, JsonObject] = {}
    results = []
    for finding in (*report.findings, *report.suppressed):
        details = finding_object(finding, masked=view.masked)
        properties: JsonObject = {"tags": list(dict.fromkeys(details.get("tags", ())))}
        if finding.author:
            properties["author"] = details["author"]
        title = _message(view.safe(finding.title))
        rule = {"id": finding.rule, "shortDescription": title, "properties": properties}
        rules.setdefault(finding.rule, rule)
        under = f" under tool call {finding.tool_call}" if finding.tool_call else ""
        credit = f" (rule by {finding.author})" if finding.author not in (None, "fencekernel") else ""
        text = view.safe(f"{finding.title}: {finding.action} {finding.resource}{under}{credit}", 2000)
        uri = quote(view.safe(logs[finding.session]), errors="replace")
        location = {
            "physicalLocation": {"artifactLocation": {"uri": uri}},
            "logicalLocations": [{"name": view.safe(finding.resource), "kind": "resource"}],
        }
        result = {
            "ruleId": finding.rule,
            "ruleIndex": list(rules).index(finding.rule),
            "level": _LEVELS[finding.severity],
            "rank": _RANKS[finding.severity],
            "message": _message(text),
            "locations": [location],
            "partialFingerprints": {"fencekernel/v1": fingerprint(finding, details["resource"])},
            "properties": {key: value for key, value in details.items() if key not in _NOT_PROPERTIES},
        }
        if finding.suppressed:
            result["suppressions"] = [{"kind": "external", "justification": view.safe(finding.suppressed)}]
        results.append(result)
    notices = [
        {"level": "warning", "message": _message(text), "properties": gap_object(gap, masked=view.masked)}
        for gap, text in zip(report.gaps, view.gaps, strict=True)
    ]
    run = {
        "tool": {"driver": {"name": "fencekernel", "version": __version__, "rules": list(rules.values())}},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notices}],
        "results": results,
    }
    return {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
