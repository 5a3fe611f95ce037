"""Phrases that every format shares."""

import re
from collections import Counter
from collections.abc import Sequence

from fencekernel.model.clock import rfc3339
from fencekernel.model.finding import SEVERITIES, Finding, Step
from fencekernel.model.gap import Gap
from fencekernel.model.report import SessionSummary
from fencekernel.model.session import ToolCall
from fencekernel.text.display import plural, shorten
from fencekernel.text.masking import mask, mask_argv


def describe_gap(gap: Gap) -> str:
    where = gap.source or gap.node
    if where and gap.line:
        where += f":{gap.line}"
    details = [f"{gap.count:,}"] if gap.count > 1 else []
    if gap.time is not None:
        details.append(f"{'first ' if gap.count > 1 else ''}at {rfc3339(gap.time)}")
    text = f"{where}: {gap.message}" if where else gap.message
    return f"{text} ({', '.join(details)})" if details else text


def command_line(argv: Sequence[str], *, masked: bool, limit: int = 160) -> str:
    """An agent's wrapper runs to kilobytes with the command last, so a long one loses its middle."""
    words = mask_argv(argv) if masked else argv
    line = " ".join(word if word and not re.search(r"[\s\"']", word) else f"'{word}'" for word in words)
    return line if len(line) <= limit else f"{line[: limit // 3]}…{line[-(limit - limit // 3 - 1) :]}"


def describe_step(step: Step, *, masked: bool, is_wrapper: bool = False) -> str:
    """The shell of a call is named alone, since the call beside it has the command."""
    name = (step.exe or "?").rpartition("/")[2]
    is_long_script = (
        is_wrapper and len(step.argv) > 2 and step.argv[1].startswith("-") and sum(map(len, step.argv)) > 120
    )
    return name if is_long_script or not step.argv else command_line(step.argv, masked=masked)


def describe_call(call: ToolCall, *, masked: bool, limit: int = 160) -> str:
    subject = mask(call.subject) if masked else call.subject
    return f"{call.tool}: {shorten(subject, limit)}" if subject else call.tool


def severity_counts(findings: Sequence[Finding]) -> str:
    counts = Counter(finding.severity for finding in findings)
    return (
        ", ".join(f"{counts[severity]} {severity}" for severity in reversed(SEVERITIES) if counts[severity])
        or "none"
    )


def event_counts(summary: SessionSummary) -> str:
    total = summary.confidences.total()
    doubtful = ", ".join(
        f"{summary.confidences[level]:,} at {level} confidence"
        for level in ("medium", "low")
        if summary.confidences[level]
    )
    return plural(total, "event") + (f" ({doubtful})" if doubtful else "")


def clock(time: float) -> str:
    return rfc3339(time)[11:19]
