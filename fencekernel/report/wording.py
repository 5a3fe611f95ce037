"""Phrases that every format shares."""

import errno
import re
from collections import Counter
from collections.abc import Sequence

from fencekernel.model.clock import rfc3339
from fencekernel.model.event import Event
from fencekernel.model.finding import SEVERITIES, Finding, Step
from fencekernel.model.gap import Gap
from fencekernel.model.grant import Grant
from fencekernel.model.report import SessionSummary
from fencekernel.model.run import RunRecord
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
    """Join `argv` into a line. A long one loses its middle, since an agent's wrapper has the command last."""
    words = mask_argv(argv) if masked else argv
    line = " ".join(word if word and not re.search(r"[\s\"']", word) else f"'{word}'" for word in words)
    return line if len(line) <= limit else f"{line[: limit // 3]}…{line[-(limit - limit // 3 - 1) :]}"


def describe_step(step: Step, *, masked: bool, is_wrapper: bool = False) -> str:
    """Describe a process. A call's wrapper shell gets only its name, since the call shows the command."""
    name, argv = (step.exe or "?").rpartition("/")[2], step.argv
    is_long_script = is_wrapper and len(argv) > 2 and argv[1].startswith("-") and sum(map(len, argv)) > 120
    return name if is_long_script or not argv else command_line(argv, masked=masked)


def describe_call(call: ToolCall, *, masked: bool, limit: int = 160) -> str:
    subject = mask(call.subject) if masked else call.subject
    return f"{call.tool}: {shorten(subject, limit)}" if subject else call.tool


def describe_counts(counts: Counter[str]) -> str:
    """Return a phrase such as "1 high, 2 low"."""
    return ", ".join(f"{counts[level]} {level}" for level in reversed(SEVERITIES) if counts[level]) or "none"


def severity_counts(findings: Sequence[Finding]) -> str:
    return describe_counts(Counter(finding.severity for finding in findings))


def activity(summary: SessionSummary) -> str:
    """Return a session's numbers of tool calls and events."""
    counts = summary.confidences
    text = f"{plural(len(summary.session.calls), 'tool call')}, {plural(counts.total(), 'event')}"
    doubtful = [f"{counts[level]:,} at {level} confidence" for level in ("medium", "low") if counts[level]]
    text += f" ({', '.join(doubtful)})" if doubtful else ""
    notes = {"narrow": "; routine reads were not logged", "full": "; full logging", None: ""}
    return text + notes[summary.logging]


def clock(time: float) -> str:
    return rfc3339(time)[11:19]


def date_and_time(time: float) -> str:
    return rfc3339(time)[:19].replace("T", " ")


def describe_run(run: RunRecord) -> str:
    ending = "" if run.exit_status is None else f", exit status {run.exit_status}"
    return f"{run.id} by {run.user}, under {run.manifest}{ending}"


def describe_grant(grant: Grant) -> str:
    what = f"{grant.id} {grant.action} {grant.target}"
    if not grant.is_active:
        return f"{what}: {grant.status}"
    until = f"until {rfc3339(grant.expires)[:19]}Z" if grant.expires else "until the run ends"
    return f"{what}: given by {grant.by}, {'once' if grant.once else until} ({grant.reason})"


# What was done, and what was tried.
_VERBS = {
    "read": ("read", "read"),
    "write": ("wrote", "write"),
    "read-write": ("opened for writing", "write"),
    "open": ("opened", "open"),
    "exec": ("ran", "run"),
    "connect": ("connected to", "connect to"),
    "rename": ("renamed", "rename"),
    "delete": ("deleted", "delete"),
    "link": ("linked", "link"),
    "fork": ("started pid", "fork"),
    "exit": ("exited", "exit"),
}


def describe_event(event: Event, *, masked: bool) -> str:
    """Return a phrase such as "read /etc/hosts", with the outcome unless it succeeded."""
    name = event.syscall or event.record or event.kind
    done, tried = _VERBS.get(event.access or event.kind, (name, name))
    subject = " to ".join(filter(None, (event.path, event.target))) or event.destination or ""
    if event.argv:
        subject = command_line(event.argv, masked=masked)
    elif event.kind == "fork" and event.outcome == "ok":
        subject = str(event.result)
    if event.source == "dns":
        return f"looked up {subject}"
    if event.outcome == "pending":
        return f"began connecting to {subject}"
    if event.outcome in ("failed", "denied"):
        why = "denied" if event.outcome == "denied" else errno.errorcode.get(-(event.result or 0), "failed")
        return f"tried to {tried} {subject} ({why})"
    return f"{done} {subject}{' (would be denied)' if event.outcome == 'would-deny' else ''}".strip()
