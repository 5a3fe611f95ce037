"""Renders the report as SARIF 2.1.0."""

import hashlib
import os
import re
from contextlib import suppress
from urllib.parse import quote

from fencekernel import __version__
from fencekernel.model.codec import finding_object, gap_object
from fencekernel.model.finding import Finding
from fencekernel.model.json_values import JsonObject
from fencekernel.model.paths import is_within
from fencekernel.model.session import Session
from fencekernel.report.view import CAVEAT, ReportView

_LEVELS = {"info": "note", "low": "note", "medium": "warning", "high": "error", "critical": "error"}
_NOT_PROPERTIES = ("type", "rule", "title", "tags")
_RANKS = {"info": 0, "low": 25, "medium": 50, "high": 75, "critical": 95}
# GitHub shows over 9 as critical, 7 or more as high, and 4 or more as medium.
_SECURITY_SEVERITIES = {"info": "0.1", "low": "2.5", "medium": "5.0", "high": "7.5", "critical": "9.5"}


def fingerprint(finding: Finding, resource: str) -> str:
    """Return a stable id for a finding. `resource` is masked, so that the id cannot help guess a secret."""
    identity = (finding.rule, finding.session, finding.tool_call, resource)
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def _message(text: str) -> JsonObject:
    """Escape text for a SARIF message, in which brackets make a link and braces a placeholder."""
    return {"text": re.sub(r"([\\\[\]])", r"\\\1", text).replace("{", "{{").replace("}", "}}")}


def _rule(view: ReportView, finding: Finding, details: JsonObject) -> JsonObject:
    tags = list(dict.fromkeys((*details.get("tags", ()), "security")))
    properties = {"tags": tags, "security-severity": _SECURITY_SEVERITIES[finding.severity]}
    # A finding's first reason is its rule's description.
    description = view.safe(finding.reasons[0].partition("): ")[2] if finding.reasons else "", 1000)
    description = description or view.safe(finding.title)
    return {
        "id": finding.rule,
        "shortDescription": _message(view.safe(finding.title)),
        "fullDescription": _message(description),
        "help": _message(f"{description} {CAVEAT}"),
        "properties": properties | ({"author": details["author"]} if finding.author else {}),
    }


def _place(view: ReportView, finding: Finding, session: Session) -> JsonObject:
    """Return the line of the call in the agent's log."""
    call = session.calls.get(finding.tool_call or "")
    path, line = call.logged_at if call and call.logged_at else ("", 1)
    return place_in_file(view, path or session.source, max(line, 1))


def place_in_file(view: ReportView, path: str, line: int) -> JsonObject:
    """Return a line as a location. A path under the current folder is made relative, as GitHub needs."""
    path = path.removeprefix("./")
    with suppress(OSError):
        if is_within(path, os.getcwd()):
            path = os.path.relpath(path)
    region = {"startLine": line, "startColumn": 1, "endLine": line, "endColumn": 2}
    return {"artifactLocation": {"uri": quote(view.safe(path), errors="replace")}, "region": region}


def sarif_object(view: ReportView) -> JsonObject:
    report = view.report
    rules: dict[str, JsonObject] = {}
    results = []
    for finding, summary in report.with_sessions():
        details = finding_object(finding, masked=view.masked)
        # GitHub has one severity for a rule. The findings come gravest first.
        rules.setdefault(finding.rule, _rule(view, finding, details))
        under = f" under tool call {finding.tool_call}" if finding.tool_call else ""
        credit = f" (rule by {finding.author})" if finding.author not in (None, "fencekernel") else ""
        text = view.safe(f"{finding.title}: {finding.action} {finding.resource}{under}{credit}", 2000)
        identity = fingerprint(finding, details["resource"])
        location = {
            "physicalLocation": _place(view, finding, summary.session),
            "logicalLocations": [{"name": view.safe(finding.resource), "kind": "resource"}],
        }
        result = {
            "ruleId": finding.rule,
            "ruleIndex": list(rules).index(finding.rule),
            "level": _LEVELS[finding.severity],
            "rank": _RANKS[finding.severity],
            "message": _message(text),
            "locations": [location],
            "partialFingerprints": {
                "fencekernel/v1": identity,
                "primaryLocationLineHash": f"{identity[:16]}:1",
            },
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
