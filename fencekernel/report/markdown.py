"""The report for a ticket or a pull request."""

import re
from collections.abc import Iterator

from fencekernel.report.view import CAVEAT, ReportView


def code(text: str) -> str:
    """Inside a code span nothing is markup, a link or a mention. The fence outlasts any backticks in it."""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text or text != text.strip() else f"{fence}{text}{fence}"


def prose(text: str) -> str:
    """Plain words stay prose. Anything that could be more becomes code."""
    return text if re.fullmatch(r"[A-Za-z][A-Za-z0-9 ,'-]*", text) else code(text)


def markdown_lines(view: ReportView) -> Iterator[str]:
    yield from ("# fencekernel report", "", f"{view.tally} {CAVEAT}")
    for session in view.sessions:
        yield from ("", f"## {code(session.heading)}", "")
        yield from (f"- {key}: {prose(value)}" for key, value in session.facts)
    yield from ("", "## Findings")
    for finding in view.findings:
        yield from ("", f"### {finding.severity.upper()}: {prose(finding.title)}", "")
        yield f"- chain: {' → '.join(map(code, (*finding.chain, finding.what)))}"
        yield from (f"- why: {code(reason)}" for reason in finding.reasons)
        yield f"- {code(finding.footer)}"
        yield from [f"- records: {code(finding.records)}"] if finding.records else []
    yield from ("", "None.") if not view.findings else ()
    yield from ("", "## Gaps", "")
    yield from [f"- {code(gap)}" for gap in view.gaps] or ["None."]
