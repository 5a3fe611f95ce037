"""`fencekernel test`"""

import json
import os
from typing import Any
from xml.etree import ElementTree

import click

from fencekernel.agents.logs.find import find_sessions
from fencekernel.cases import matching
from fencekernel.cases.reader import Case, read_cases
from fencekernel.cli.options import manifest_options
from fencekernel.cli.output import fail
from fencekernel.cli.policy import local_policy
from fencekernel.evidence.layout import find_recordings
from fencekernel.evidence.reader import StoredSession
from fencekernel.model.errors import FencekernelError, InputError
from fencekernel.model.report import Report, SessionSummary
from fencekernel.policy.decide import decide
from fencekernel.policy.manifest import read_manifest
from fencekernel.policy.targets import resolve_target
from fencekernel.text.masking import mask, plural, printable

# With these, something that a case says is absent may only be unseen.
_BLINDING = ("lost", "evidence", "unseen-session")


def _options(case: Case, given: dict[str, Any]) -> dict[str, Any]:
    """The command line wins over the file."""
    own = {key: given[key] or case.setting(key) for key in ("workspace", "home", "binary")}
    lists = {key: case.settings.get(key, []) for key in ("rules", "suppress")}
    return (
        given
        | own
        | lists
        | {"trust": given["trust"] or case.setting("trust") == "true", "pid": None, "node": None}
    )


def _wrong_actions(case: Case, options: dict[str, Any]) -> list[str]:
    path = str(case.setting("manifest"))
    policy = local_policy(
        read_manifest(path), options | {"workspace": options["workspace"] or os.path.dirname(path)}
    )
    lines = []
    for allowed, action, target in case.actions:
        decision = decide(policy, action, resolve_target(policy, action, target))
        if decision.allowed != allowed:
            wanted, got = ("allow", "refuse") if allowed else ("refuse", "allow")
            lines += [f"- {wanted} {action} {target}", f"+ {got} {action} {target} ({decision.reason})"]
    return lines


def _report(case: Case, options: dict[str, Any]) -> Report:
    session = str(case.setting("session"))
    if "log" in case.settings:
        from fencekernel.cli.correlate import report_for
        from fencekernel.cli.reporting import Reporter

        return report_for(
            session, case.settings["log"], case.setting("manifest"), options, Reporter("json", masked=True)
        )
    if "findings" not in case.expected:
        return Report([SessionSummary(each, []) for each in find_sessions(session, []).sessions])
    report = Report()
    for stored in map(StoredSession, find_recordings(session)):
        if not sum(1 for _ in stored.events()):
            raise InputError(
                "has no events, so it can have no findings",
                source=session,
                hint="add `log:` with the audit log",
            )
        stored.add_to(report)
    return report


def _run(case: Case, options: dict[str, Any]) -> list[str]:
    lines = _wrong_actions(case, options) if case.actions else []
    if not case.expected:
        return lines
    report = _report(case, options)
    calls = sorted(
        (call for each in report.sessions for call in each.session.calls.values()),
        key=lambda call: call.start,
    )
    findings = sorted(report.findings, key=lambda each: (each.time, each.rule, each.resource))
    items = {
        "calls": list(map(matching.call_item, calls)),
        "findings": list(map(matching.finding_item, findings)),
    }
    for subject, expected in case.expected.items():
        lines += matching.differences(subject, expected, items[subject])
    if (expected_findings := case.expected.get("findings")) and (
        expected_findings.lack or expected_findings.match == "exact"
    ):
        lines += [
            f"cannot tell what is absent: {gap.message}" for gap in report.gaps if gap.kind in _BLINDING
        ]
    return lines


def _result(case: Case, given: dict[str, Any]) -> dict[str, Any]:
    try:
        lines = _run(case, _options(case, given))
        status = "failed" if lines else "passed"
    except FencekernelError as error:
        status, lines = "error", [str(error), *error.hint.splitlines()]
    about = {"name": printable(mask(case.name)), "file": printable(case.file), "line": case.line}
    return about | {"status": status, "details": [printable(mask(line)) for line in lines]}


def _junit(results: list[dict[str, Any]]) -> str:
    def counts(some: list[dict[str, Any]]) -> dict[str, str]:
        statuses = [each["status"] for each in some]
        return {
            "tests": str(len(some)),
            "failures": str(statuses.count("failed")),
            "errors": str(statuses.count("error")),
        }

    root = ElementTree.Element("testsuites", counts(results))
    for file in dict.fromkeys(each["file"] for each in results):
        own = [each for each in results if each["file"] == file]
        suite = ElementTree.SubElement(root, "testsuite", {"name": file, **counts(own)})
        for each in own:
            case = ElementTree.SubElement(
                suite, "testcase", name=each["name"], classname=file, file=file, line=str(each["line"])
            )
            if each["details"]:
                kind = "failure" if each["status"] == "failed" else "error"
                ElementTree.SubElement(case, kind, message=each["details"][0]).text = "\n".join(
                    each["details"]
                )
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode")


@click.command()
@click.argument("paths", metavar="FILE...", nargs=-1, required=True)
@manifest_options
@click.option("--format", "form", type=click.Choice(["text", "json", "junit"]), default="text")
def test(paths: tuple[str, ...], form: str, **options: Any) -> None:
    """Run YAML cases: what a manifest must allow or refuse, and what a session must have or lack.

    It needs no root. Exit 0 if all pass, 1 if one fails, 2 if one cannot be run.

    \b
    Example:
      fencekernel test samples/cases.yaml
    """
    results = []
    for path in paths:
        try:
            results += [_result(case, options) for case in read_cases(path)]
        except InputError as error:
            fail(error)
            details = [printable(mask(str(error)))]
            results.append(
                {
                    "name": "the file",
                    "file": printable(path),
                    "line": 1,
                    "status": "error",
                    "details": details,
                }
            )
    statuses = [each["status"] for each in results]
    counts = {status: statuses.count(status) for status in ("passed", "failed", "error")}
    if form == "json":
        print(json.dumps({"schema": 1, **counts, "cases": results}, indent=2))
    elif form == "junit":
        print(_junit(results))
    else:
        for each in results:
            word = {"passed": "ok", "failed": "FAILED", "error": "ERROR"}[each["status"]]
            print(f"{word:6} {each['file']}:{each['line']}: {each['name']}")
            print("".join(f"         {line}\n" for line in each["details"]), end="")
        print(f"{counts['passed']} passed, {counts['failed']} failed, {plural(counts['error'], 'error')}")
    click.get_current_context().exit(2 if counts["error"] else 1 if counts["failed"] else 0)
