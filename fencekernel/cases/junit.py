"""Writes the results of test cases as JUnit XML."""

from collections import Counter
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from fencekernel.cases.runner import CaseResult


def junit_xml(results: list[CaseResult]) -> str:
    root = Element("testsuites", _counts(results))
    for file in dict.fromkeys(result.file for result in results):
        own = [result for result in results if result.file == file]
        suite = SubElement(root, "testsuite", {"name": file, **_counts(own)})
        for name, _, line, status, details in own:
            case = SubElement(suite, "testcase", name=name, classname=file, file=file, line=str(line))
            if details:
                kind = "failure" if status == "failed" else "error"
                SubElement(case, kind, message=details[0]).text = "\n".join(details)
    indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + tostring(root, "unicode")


def _counts(results: list[CaseResult]) -> dict[str, str]:
    statuses = Counter(result.status for result in results)
    return {"tests": str(len(results)), "failures": str(statuses["failed"]), "errors": str(statuses["error"])}
