"""The report as SARIF 2.1.0."""

import hashlib
import re
from urllib.parse import quote

from fencekernel import __version__
from fencekernel.model.codec import finding_object, gap_object
from fencekernel.model.finding import Finding
from fencekernel.model.json_values import JsonObject
from fencekernel.report.view import ReportView

_LEVELS = {"info": "note", "low": "note", "medium": "warning", "high": "error", "critical": "error"}
_RANKS = {"info": 0, "low": 25, "medium": 50, "high": 75, "critical": 95}


def fingerprint(finding: Finding, resource: str) -> str:
    """It is made of the masked resource, so that it cannot be used to guess a secret."""
    return hashlib.sha256(
        repr((finding.rule, finding.session, finding.tool_call, resource)).encode()
    ).hexdigest()[:32]


def _message(text: str) -> JsonObject:
    """In a SARIF message, brackets make a link and braces a placeholder."""
    return {"text": re.sub(r"([\\\[\]])", r"\\\1", text).replace("{", "{{").replace("}", "}}")}


def sarif_object(view: ReportView) -> JsonObject:
    report = view.report
    logs = {summary.session.id: summary.session.source for summary in report.sessions}
    rules: dict[str, JsonObject] = {}
    results = []
    for finding in (*report.findings, *report.suppressed):
        details = finding_object(finding, masked=view.masked)
        properties = {"tags": list(dict.fromkeys(details.get("tags", ())))} | (
            {"author": details["author"]} if finding.author else {}
        )
        rules.setdefault(
            finding.rule,
            {
                "id": finding.rule,
                "shortDescription": _message(view.safe(finding.title)),
                "properties": properties,
            },
        )
        under = f" under tool call {finding.tool_call}" if finding.tool_call else ""
        credit = f" (rule by {finding.author})" if finding.author not in (None, "fencekernel") else ""
        result = {
            "ruleId": finding.rule,
            "ruleIndex": list(rules).index(finding.rule),
            "level": _LEVELS[finding.severity],
            "rank": _RANKS[finding.severity],
            "message": _message(
                view.safe(f"{finding.title}: {finding.action} {finding.resource}{under}{credit}", 2000)
            ),
            "locations": [
                {
                    "physicalLocation": {
                        "artifactLocation": {"uri": quote(view.safe(logs[finding.session]), errors="replace")}
                    },
                    "logicalLocations": [{"name": view.safe(finding.resource), "kind": "resource"}],
                }
            ],
            "partialFingerprints": {"fencekernel/v1": fingerprint(finding, details["resource"])},
            "properties": {
                key: value for key, value in details.items() if key not in ("type", "rule", "title", "tags")
            },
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
