"""Gives `inspect`'s flags a severity, and writes them as SARIF."""

from typing import NamedTuple

from fencekernel.detect.matches import new_finding
from fencekernel.detect.sigma.load import built_in_rule
from fencekernel.model.finding import Severity
from fencekernel.model.json_values import JsonObject
from fencekernel.model.report import Report, SessionSummary
from fencekernel.model.session import Session
from fencekernel.report.sarif import place_in_file, sarif_object
from fencekernel.report.view import ReportView
from fencekernel.skills.inspection import FlagKind, Inspection


class _Meaning(NamedTuple):
    severity: Severity
    title: str


_MEANINGS: dict[FlagKind, _Meaning] = {
    "hidden-text": _Meaning("high", "A file hides text"),
    "link-out": _Meaning("high", "A link leaves the bundle"),
    "instruction": _Meaning("high", "The text asks for a secret, or tries to steer the model"),
    "special-file": _Meaning("medium", "The bundle has a special file"),
    "runs-unasked": _Meaning("medium", "A command runs without being asked for"),
    "invalid": _Meaning("medium", "The skill is not valid"),
    "over-broad": _Meaning("low", "A grant is over-broad"),
    "note": _Meaning("info", "A note on the skill"),
}


def flag_report(skills: list[Inspection]) -> tuple[Report, JsonObject]:
    """Return the flags as a report's findings, and that report as SARIF."""
    summaries, places = [], {}
    for skill in skills:
        summary = SessionSummary(Session(skill.path, "skill", skill.path), [])
        summaries.append(summary)
        for flag in skill.flags:
            severity, title = _MEANINGS[flag.kind]
            rule = built_in_rule(flag.kind, severity, title, f"{title}.", "")
            summary.findings.append(finding := new_finding(rule, skill.path, None, "", flag.message, 0))
            places[id(finding)] = flag.file, flag.line or 1
    report = Report.of(summaries, [])
    view = ReportView(report, masked=True)
    whole = sarif_object(view)
    for finding, result in zip(report.findings, whole["runs"][0]["results"], strict=True):
        result["locations"][0]["physicalLocation"] = place_in_file(view, *places[id(finding)])
    return report, whole
