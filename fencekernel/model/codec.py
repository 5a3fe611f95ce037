"""Writes the model as JSON, and reads it back. docs/report.schema.json describes the forms.

Scripts and stored files depend on these keys: add to them, and never change them. The `*_from_json` functions
raise ValueError for a record that is malformed.
"""

import errno
import json
import re
from dataclasses import asdict
from functools import lru_cache
from json.encoder import encode_basestring_ascii as quote
from typing import Any

from fencekernel.model.attribution import AttributedEvent, Basis, CallBasis, Confidence
from fencekernel.model.clock import parse_time, rfc3339
from fencekernel.model.event import Access, Actor, AppArmorRecord, Event, EventKind, Outcome, Refusal
from fencekernel.model.finding import Finding, FlowStep, OtherMatch, PromptedBy, Severity, Step
from fencekernel.model.gap import Gap
from fencekernel.model.grant import Grant
from fencekernel.model.json_values import JsonObject, choice, objects, present, strings, text, texts, typed
from fencekernel.model.report import Denial, Report, RequestCount, SessionSummary
from fencekernel.model.run import PolicyChange, RunRecord
from fencekernel.model.session import CallKind, CallStatus, Session, ToolCall
from fencekernel.text.audit_records import printable_records
from fencekernel.text.masking import mask, mask_argv, masked_json

SCHEMA = 1
EVENTS_WITH_RECORDS = 5
_EVENT_ID = re.compile(r"(bpf:|net:|)\d{1,12}\.\d{1,9}:\d{1,10}")
_ERRORS = {name: number for number, name in errno.errorcode.items()}


@lru_cache(maxsize=8192)
def _quote_short(text: str) -> str:
    return quote(mask(text))


def _quote_masked(text: str) -> str:
    return _quote_short(text) if len(text) < 256 else quote(mask(text))


@lru_cache(maxsize=2048)
def _actor_members(actor: Actor, masked: bool) -> str:
    text = _quote_masked if masked else quote
    numbers = (("pid", actor.pid), ("ppid", actor.ppid), ("uid", actor.uid), ("ses", actor.ses))
    names = (("exe", actor.exe), ("comm", actor.comm), ("label", actor.label))
    return "".join(f', "{key}": {value}' for key, value in numbers if value is not None) + "".join(
        f', "{key}": {text(value)}' for key, value in names if value is not None
    )


def identity_members(event: Event) -> str:
    """Return the members that tell an event from all others. They come first in its object."""
    return f'"id": "{event.id}"' if event.node is None else f'"id": "{event.id}", "node": {quote(event.node)}'


def event_members(event: Event, *, masked: bool = True) -> str:
    """Return the members of the event's JSON object, without the braces."""
    text = _quote_masked if masked else quote
    line = identity_members(event)
    line += f', "time": "{rfc3339(event.time)}", "kind": "{event.kind}"{_actor_members(event.actor, masked)}'
    if event.cwd is not None:
        line += f', "cwd": {text(event.cwd)}'
    if event.syscall:
        name = event.syscall
        line += f', "syscall_number": {name}' if name.isdigit() else f', "syscall": "{name}"'
    if event.record:
        line += f', "record": {quote(event.record)}'
    if event.outcome:
        line += f', "outcome": "{event.outcome}"'
    if event.result is not None and event.result < 0 and event.outcome != "ok":
        line += f', "error": "{errno.errorcode.get(-event.result, -event.result)}"'
    if event.path is not None:
        line += f', "path": {text(event.path)}'
        if not event.path_resolved:
            line += ', "path_resolved": false'
        if event.path_inferred:
            line += ', "path_inferred": true'
        if event.path_unsure:
            line += ', "path_unsure": true'
    if event.access:
        line += f', "access": "{event.access}"'
    if event.created:
        line += ', "created": true'
    if event.kind == "open" and not event.apparmor:
        return line
    if event.argv is not None:
        line += f', "argv": [{", ".join(map(quote, mask_argv(event.argv) if masked else event.argv))}]'
    if not event.argv_complete:
        line += ', "argv_complete": false'
    if event.target is not None:
        line += f', "target": {text(event.target)}'
        if not event.target_resolved:
            line += ', "target_resolved": false'
    if event.address is not None:
        line += f', "address": {text(event.address)}'
    if event.host is not None:
        line += f', "host": {text(event.host)}' + (f', "port": {event.port}' if event.port else "")
    if event.refusal is not None:
        line += f', "refusal": {text(event.refusal.message)}'
    if event.kind == "fork" and event.outcome == "ok" and event.result:
        line += f', "child": {event.result}'
    if event.is_narrow:
        line += ', "narrow": true'
    if event.peer_pid:
        line += f', "peer_pid": {event.peer_pid}'
    if event.apparmor:
        records = []
        for record in event.apparmor:
            pairs = record._asdict().items()
            records.append(", ".join(f'"{key}": {text(value)}' for key, value in pairs if value is not None))
        line += f', "apparmor": [{{{"}, {".join(records)}}}]'
    return line


def stored_members(event: Event, *, masked: bool) -> str:
    """Return `event_members`, with the further keys that rules can test."""
    user = f', "user": {quote(event.actor.user)}' if event.actor.user else ""
    return event_members(event, masked=masked) + user + (', "directory": true' if event.directory else "")


def event_from_json(members: JsonObject) -> Event:
    def string(key: str) -> Any:
        return typed(members, key, str)

    def number(key: str) -> Any:
        return typed(members, key, int)

    time, identifier = parse_time(members.get("time")), _EVENT_ID.fullmatch(string("id") or "")
    if time is None or identifier is None or not re.fullmatch(r"\w*", string("syscall") or "", re.ASCII):
        raise ValueError("event")
    actor = Actor(*map(number, ("pid", "ppid", "uid", "ses")), *map(string, ("exe", "comm", "label", "user")))
    event = Event(identifier[0], time, choice(members, "kind", EventKind), actor)
    for key in ("node", "syscall", "record", "cwd", "path", "target", "address", "host"):
        setattr(event, key, string(key))
    for key in ("argv_complete", "path_resolved", "target_resolved"):
        setattr(event, key, members.get(key) is not False)
    for key in ("path_inferred", "path_unsure", "created", "directory"):
        setattr(event, key, members.get(key) is True)
    if not event.syscall and number("syscall_number") is not None:
        event.syscall = str(number("syscall_number"))
    event.outcome = choice(members, "outcome", Outcome, optional=True)
    event.access = choice(members, "access", Access, optional=True)
    event.result = number("child") or -_ERRORS.get(string("error"), 0) or None
    event.argv = strings(members, "argv") if "argv" in members else None
    event.is_narrow = members.get("narrow") is True
    event.port, event.peer_pid = number("port"), number("peer_pid")
    event.refusal = Refusal("recorded", string("refusal")) if string("refusal") else None
    event.apparmor = tuple(
        AppArmorRecord(*(typed(record, key, str) for key in AppArmorRecord._fields))
        for record in objects(members, "apparmor")
    )
    if identifier[1] == "bpf:":
        event.source = "ebpf"
    elif identifier[1] == "net:":
        event.source = "dns" if event.syscall == "lookup" else "proxy"
    return event


def raw_records(event: Event, *, masked: bool) -> list[str]:
    """Return the lines that are shown as an event's evidence. An event with none stands for itself."""
    if event.source in ("ebpf", "proxy", "dns") and not event.raw:
        return [f"{{{event_members(event, masked=masked)}}}"]
    return printable_records(event.raw, event.argv, masked=masked)


def attribution_members(attributed: AttributedEvent) -> str:
    call = json.dumps(attributed.call.id) if attributed.call else "null"
    members = f'"tool_call": {call}, "confidence": "{attributed.confidence}", "basis": "{attributed.basis}"'
    return f'{members}, "tool_call_basis": "{attributed.call_basis}"' if attributed.call_basis else members


def attributed_line(attributed: AttributedEvent, *, masked: bool) -> str:
    event, session = event_members(attributed.event, masked=masked), json.dumps(attributed.session)
    return f'{{{event}, "session": {session}, {attribution_members(attributed)}}}'


def _masked_if(masked: bool, members: JsonObject) -> JsonObject:
    return dict(masked_json(members)) if masked else members


def _time_or_none(time: float | None) -> str | None:
    return None if time is None else rfc3339(time)


def finding_object(finding: Finding, *, masked: bool) -> JsonObject:
    required = {
        "type": "finding",
        "id": finding.id,
        "rule": finding.rule,
        "title": finding.title,
        "severity": finding.severity,
        "confidence": finding.confidence,
        "session": finding.session,
        "tool_call": finding.tool_call,
        "resource": finding.resource,
        "reasons": finding.reasons,
        "events": [event.id for event in finding.events],
    }
    members = required | present({
        "time": rfc3339(finding.time),
        "action": finding.action,
        "count": finding.count,
        "node": finding.events[0].node if finding.events else None,
        "basis": finding.basis,
        "tool_call_basis": finding.call_basis,
        "author": finding.author,
        "tags": finding.tags,
        "suppressed": finding.suppressed,
        "also": [match._asdict() for match in finding.also],
        "flow": [step._asdict() for step in finding.flow],
        "prompted_by": finding.prompted_by and finding.prompted_by._asdict(),
    })  # fmt: skip
    chain = [
        present({"pid": step.pid, "exe": step.exe, "argv": mask_argv(step.argv) if masked else step.argv})
        for step in finding.chain
    ]
    records = [
        line for event in finding.events[:EVENTS_WITH_RECORDS] for line in raw_records(event, masked=masked)
    ]
    return _masked_if(masked, members | {"processes": chain}) | {"records": records}


def finding_from_json(members: JsonObject) -> Finding:
    """Read a recording's finding, whose `records` are a list for each event."""
    time, node = parse_time(members.get("time")) or 0, typed(members, "node", str)
    events = [Event(name, time, "other", Actor(), node) for name in strings(members, "events")]
    for event, lines in zip(events, members.get("records") or (), strict=False):
        event.raw = "\n".join(lines).encode(errors="backslashreplace")
    steps = objects(members, "processes")
    return Finding(
        **{key: typed(members, key, str, "") for key in ("rule", "title", "session", "resource", "action")},
        **{key: typed(members, key, str) for key in ("tool_call", "author", "suppressed")},
        severity=choice(members, "severity", Severity),
        confidence=choice(members, "confidence", Confidence),
        reasons=strings(members, "reasons"),
        time=time,
        basis=choice(members, "basis", Basis, optional=True),
        call_basis=choice(members, "tool_call_basis", CallBasis, optional=True),
        chain=[
            Step(typed(step, "pid", int, 0), typed(step, "exe", str), strings(step, "argv")) for step in steps
        ],
        events=events,
        count=typed(members, "count", int, 0),
        tags=strings(members, "tags"),
        flow=[_flow_step(step) for step in objects(members, "flow")],
        prompted_by=_prompted_by(typed(members, "prompted_by", dict, {})),
        also=[_other_match(match) for match in objects(members, "also")],
        stored_id=typed(members, "id", str),
    )


def _flow_step(members: JsonObject) -> FlowStep:
    event, call, program = (typed(members, key, str) for key in ("event", "tool_call", "program"))
    return FlowStep(
        event, call, typed(members, "action", str, ""), typed(members, "resource", str, ""), program
    )


def _prompted_by(members: JsonObject) -> PromptedBy | None:
    source, excerpt = (typed(members, key, str, "") for key in ("source", "excerpt"))
    return PromptedBy(typed(members, "tool_call", str), source, excerpt) if members else None


def _other_match(members: JsonObject) -> OtherMatch:
    severity, confidence = choice(members, "severity", Severity), choice(members, "confidence", Confidence)
    return OtherMatch(typed(members, "rule", str, ""), severity, confidence)


def gap_object(gap: Gap, *, masked: bool) -> JsonObject:
    members = {"type": "gap", "kind": gap.kind, "message": gap.message, "count": gap.count}
    where = {"source": gap.source, "line": gap.line, "node": gap.node, "session": gap.session}
    return _masked_if(masked, members | present({"time": _time_or_none(gap.time), **where}))


def gap_from_json(members: JsonObject) -> Gap:
    return Gap(
        typed(members, "kind", str, "lost"),
        typed(members, "message", str, ""),
        typed(members, "count", int, 1),
        parse_time(members.get("time")),
        line=typed(members, "line", int),
        **{key: typed(members, key, str) for key in ("source", "node", "session")},
    )


def call_object(call: ToolCall) -> JsonObject:
    about = {"id": call.id, "tool": call.tool, "kind": call.kind, "status": call.status}
    times = {"start": rfc3339(call.start), "end": _time_or_none(call.end)}
    subjects = {"commands": call.commands, "paths": call.paths, "urls": call.urls}
    more = {"cwd": call.cwd, "background": call.background or None, "subagent": call.subagent}
    return present({**about, **times, **subjects, **more})


def call_from_json(members: JsonObject) -> ToolCall:
    kind, start = choice(members, "kind", CallKind), parse_time(members.get("start"))
    if start is None:
        raise ValueError("start")
    call = ToolCall(text(members.get("id")) or "", text(members.get("tool")) or "", kind, start)
    call.end, call.status = parse_time(members.get("end")), choice(members, "status", CallStatus)
    call.commands, call.paths, call.urls = (texts(members.get(key)) for key in ("commands", "paths", "urls"))
    call.cwd, call.subagent = text(members.get("cwd")), text(members.get("subagent"))
    call.background = members.get("background") is True
    if line := typed(members, "line", int):
        call.logged_at = typed(members, "log", str, ""), line
    return call


def _session_members(session: Session) -> JsonObject:
    about = {"id": session.id, "agent": session.agent, "version": session.version, "source": session.source}
    times = {"start": _time_or_none(session.start), "end": _time_or_none(session.end)}
    return present({**about, **times, "cwd": session.cwd})


def session_object(session: Session, *, masked: bool) -> JsonObject:
    calls = list(map(call_object, session.calls.values()))
    return _masked_if(masked, _session_members(session) | {"calls": calls})


def summary_members(summary: SessionSummary) -> JsonObject:
    """Return what is known of a session but for its calls, unmasked."""
    processes = [present(process._asdict()) for process in summary.processes]
    more: JsonObject = {"home": summary.home, "processes": processes, "logging": summary.logging}
    more |= {"user": summary.user, "uid": summary.uid, "host": summary.host}
    return _session_members(summary.session) | present(more) | {"has_log": summary.session.has_log}


def _summary_object(summary: SessionSummary) -> JsonObject:
    calls = [
        call_object(call) | {"events": summary.events_by_call[key]}
        for key, call in summary.session.calls.items()
    ]
    changes = [change.to_dict() for change in summary.changes]
    launch = present({"run": summary.run and summary.run.to_dict(), "policy_changes": changes})
    launch |= present({"capabilities": summary.capabilities and summary.capabilities.to_dict()})
    return summary_members(summary) | {"events": summary.confidences.total(), "calls": calls} | launch


def run_object(summary: SessionSummary) -> JsonObject:
    """Return a recording's `run` record, unmasked."""
    denials = [with_released_keys(asdict(denial)) for denial in summary.denials]
    lists = {"denials": denials, "requests": [request._asdict() for request in summary.requests]}
    return {"type": "run", **(summary.run.to_dict() if summary.run else {}), **lists}


def read_run_into(summary: SessionSummary, members: JsonObject) -> None:
    names = ("id", "label", "user", "name", "manifest", "manifest_digest", "workspace", "command")
    summary.run = RunRecord(
        **{name: typed(members, name, str, "") for name in names},
        uid=typed(members, "uid", int, 0),
        started=parse_time(members.get("started")) or 0,
        ended=parse_time(members.get("ended")),
        exit_status=typed(members, "exit_status", int),
    )
    summary.denials = [
        Denial(
            **{key: typed(denial, key, str, "") for key in ("action", "resource", "reason")},
            **{key: typed(denial, key, str) for key in ("protection", "program", "tool_call")},
            fix=typed(denial, "mend", str),
            incidental=denial.get("incidental") is True,
            count=typed(denial, "count", int, 1),
        )
        for denial in objects(members, "denials")
    ]
    kinds = (str, int, str, str, int, str, str, int)
    summary.requests = [
        RequestCount._make(typed(request, *pair) for pair in zip(RequestCount._fields, kinds, strict=True))
        for request in objects(members, "requests")
    ]


def change_from_json(members: JsonObject) -> PolicyChange:
    stored = typed(members, "grant", dict, {})
    grant = Grant(
        **{key: typed(stored, key, str, "") for key in ("id", "action", "target", "reason", "by", "status")},
        given=parse_time(stored.get("given")) or 0,
        expires=parse_time(stored.get("expires")),
        once=stored.get("once") is True,
        trusted=stored.get("trusted") is True,
    )
    label, run, policy = (typed(members, key, str) for key in ("label", "run", "policy"))
    return PolicyChange(parse_time(members.get("time")) or 0, label, run, grant, policy)


def report_object(report: Report, *, masked: bool) -> JsonObject:
    members = {
        "schema": SCHEMA,
        "sessions": [_masked_if(masked, _summary_object(summary)) for summary in report.sessions],
        "findings": [finding_object(finding, masked=masked) for finding in report.findings],
        "suppressed": [finding_object(finding, masked=masked) for finding in report.suppressed],
        "gaps": [gap_object(gap, masked=masked) for gap in report.gaps],
    }
    if report.denials is not None:
        members["denials"] = masked_json([with_released_keys(asdict(denial)) for denial in report.denials])
        members["requests"] = masked_json([request._asdict() for request in report.requests])
    return members


def with_released_keys(members: JsonObject) -> JsonObject:
    """Return `members` with the key `fix` spelled `mend`, as scripts know it."""
    return {"mend" if key == "fix" else key: value for key, value in members.items()}
