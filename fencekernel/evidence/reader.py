"""Reads a recording back into the values that a report is made of."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from fencekernel.agents.logs.recorded import call_from_json
from fencekernel.evidence.chain import Head
from fencekernel.evidence.layout import marker_of, read_lines
from fencekernel.evidence.verify import check_link
from fencekernel.model.attribution import CONFIDENCES, AttributedEvent, Basis, CallBasis, Member
from fencekernel.model.clock import parse_time
from fencekernel.model.event import Actor, Event
from fencekernel.model.finding import SEVERITIES, Finding, Step
from fencekernel.model.gap import Gap, GapTally
from fencekernel.model.report import AgentProcess, Report, SessionSummary
from fencekernel.model.session import Session
from fencekernel.telemetry.ebpf.saved import event_from_json, gap_from_json, objects, strings, typed

Record = dict[str, Any]
_MAX_PROCESSES = 200_000


def _choice(record: Record, key: str, choices: tuple[Any, ...], *, optional: bool = False) -> Any:
    if record.get(key) not in choices and not (optional and record.get(key) is None):
        raise ValueError(key)
    return record.get(key)


def _time(record: Record, key: str) -> float:
    return parse_time(record.get(key)) or 0


def _finding(record: Record) -> Finding:
    def text(key: str, default: str | None = "") -> Any:
        return typed(record, key, str, default)

    time = _time(record, "time")
    events = [Event(name, time, "other", Actor(), text("node", None)) for name in strings(record, "events")]
    for event, lines in zip(events, record.get("records") or (), strict=False):
        event.raw = "\n".join(lines).encode(errors="backslashreplace")
    return Finding(
        text("rule"),
        text("title"),
        _choice(record, "severity", SEVERITIES),
        _choice(record, "confidence", CONFIDENCES),
        text("session"),
        text("tool_call", None),
        text("resource"),
        strings(record, "reasons"),
        time,
        text("action"),
        _choice(record, "basis", get_args(Basis), optional=True),
        _choice(record, "tool_call_basis", get_args(CallBasis), optional=True),
        [
            Step(typed(each, "pid", int, 0), typed(each, "exe", str), strings(each, "argv"))
            for each in objects(record, "processes")
        ],
        events,
        typed(record, "count", int, 0),
        text("author", None),
        strings(record, "tags"),
        text("suppressed", None),
    )


class StoredSession:
    def __init__(self, parts: list[Path]) -> None:
        self._parts = parts
        self.summary = SessionSummary(Session(parts[0].parent.name, "unknown", str(parts[0].parent)), [])
        self.gaps = GapTally()
        self._findings: dict[tuple[str, str | None, str], Finding] = {}
        self._members: dict[int, Member] = {}
        self._last_seqs: dict[str, int] = {}

    def events(self) -> Iterator[AttributedEvent]:
        """The summary, findings and gaps are complete once these have all been read."""
        for part in self._parts:
            self._members.clear()
            yield from self._read(part)

    def add_to(self, report: Report) -> None:
        report.sessions.append(self.summary)
        for finding in self._findings.values():
            (report.findings if finding.suppressed is None else report.suppressed).append(finding)
        report.gaps += self.gaps

    def _flaw(self, message: str, part: Path, line: int | None = None) -> None:
        self.gaps.add(Gap("evidence", message, source=str(part), line=line, session=self.summary.session.id))

    def _read(self, part: Path) -> Iterator[AttributedEvent]:
        head, has_ended, is_whole = Head(), False, True
        for line in read_lines(part):
            if is_whole and not line.is_torn and check_link(line, head, iter(())):
                is_whole = False
                self._flaw("the chain is broken; `fencekernel evidence verify` says how", part, line.number)
            if not line.record:
                continue
            if line.number == 1 and isinstance(previous := line.record.get("previous"), dict):
                last = self._last_seqs.get(str(previous.get("part")), -1)
                if not isinstance(previous.get("seq"), int) or last < previous["seq"]:
                    self._flaw("the part before this one is missing, or cut short", part, 1)
            self._last_seqs[part.stem.lstrip("0")] = line.head.seq
            head, has_ended = line.head, line.record.get("type") == "seal" and "ending" in line.record
            try:
                if attributed := self._take(line.record):
                    yield attributed
            except (ValueError, TypeError):
                self._flaw("records that could not be read were skipped", part, line.number)
        if not has_ended:
            why = (
                "is still being made, or its recorder crashed"
                if marker_of(part).exists()
                else "lacks its end"
            )
            self._flaw(f"the recording {why}", part)

    def _take(self, record: Record) -> AttributedEvent | None:
        """A type that this version does not know is passed over, so that later ones may add some."""
        match record.get("type"):
            case "event":
                return self._event(record)
            case "process":
                self._process(record)
            case "call":
                call = call_from_json(record)
                self.summary.session.calls[call.id] = call
            case "session":
                self._session(record)
            case "recording":
                self.summary.session.id = typed(record, "session", str, "")
            case "finding":
                finding = _finding(record)
                self._findings[finding.rule, finding.tool_call, finding.resource] = finding
            case "gap":
                self.gaps.add(replace(gap_from_json(record), session=self.summary.session.id))
        return None

    def _session(self, record: Record) -> None:
        session = self.summary.session
        session.agent, session.source = (
            typed(record, "agent", str, "unknown"),
            typed(record, "source", str, ""),
        )
        session.version, session.cwd = typed(record, "version", str), typed(record, "cwd", str)
        session.has_log = record.get("has_log") is not False
        for key in ("start", "end"):
            session.cover(parse_time(record.get(key)))
        self.summary.home = typed(record, "home", str)
        for each in objects(record, "processes"):
            exe, node, evidence = (typed(each, key, str) for key in ("exe", "node", "evidence"))
            agent = AgentProcess(
                typed(each, "pid", int, 0),
                exe,
                node,
                _choice(each, "confidence", CONFIDENCES),
                evidence or "",
            )
            self.summary.processes += [] if agent in self.summary.processes else [agent]

    def _process(self, record: Record) -> None:
        parent = self._members.get(typed(record, "parent", int, -1))
        self._members[typed(record, "process", int, -1)] = Member(
            typed(record, "pid", int, 0),
            parent,
            _time(record, "started"),
            _choice(record, "confidence", CONFIDENCES),
            _choice(record, "adopted_by", get_args(Basis), optional=True),
            typed(record, "exe", str),
            parent.argv if parent and "argv" not in record else strings(record, "argv"),
        )
        if len(self._members) > _MAX_PROCESSES:
            self._members = dict(list(self._members.items())[_MAX_PROCESSES // 2 :])

    def _event(self, record: Record) -> AttributedEvent:
        event, summary = event_from_json(record), self.summary
        confidence = _choice(record, "confidence", CONFIDENCES)
        call_basis = _choice(record, "tool_call_basis", get_args(CallBasis), optional=True)
        member = self._members.get(typed(record, "process", int, -1)) or Member(
            event.actor.pid or 0, None, event.time, confidence
        )
        if event.kind == "exec" and event.argv is not None and event.outcome != "denied":
            member.exe, member.argv, member.call_basis = event.actor.exe, event.argv, call_basis
        call = summary.session.calls.get(typed(record, "tool_call", str))
        basis = _choice(record, "basis", get_args(Basis))
        summary.confidences[confidence] += 1
        summary.events_by_call[call.id if call else None] += 1
        return AttributedEvent(event, summary.session.id, member, confidence, basis, call, call_basis)
