"""Reads a recording back into the values that a report is made of."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fencekernel.evidence.chain import Head
from fencekernel.evidence.layout import find_recordings, marker_of, read_lines
from fencekernel.evidence.verify import check_link
from fencekernel.model import codec
from fencekernel.model.attribution import AttributedEvent, Basis, CallBasis, Confidence, Member
from fencekernel.model.capabilities import CapabilitySet
from fencekernel.model.clock import parse_time
from fencekernel.model.codec import call_from_json, event_from_json, finding_from_json, gap_from_json
from fencekernel.model.errors import Warn
from fencekernel.model.finding import Finding
from fencekernel.model.gap import Gap, GapTally
from fencekernel.model.json_values import JsonObject, choice, objects, strings, typed
from fencekernel.model.report import AgentProcess, Logging, Report, SessionSummary
from fencekernel.model.session import Session
from fencekernel.model.sink import Sink

_MAX_PROCESSES = 200_000


class StoredSession:
    """Rebuilds one session from its recorded parts. Damage to them becomes a gap."""

    def __init__(self, parts: list[Path]) -> None:
        self._parts = parts
        self.summary = SessionSummary(Session(parts[0].parent.name, "unknown", str(parts[0].parent)), [])
        self._gaps = GapTally()
        self._findings: dict[str, Finding] = {}
        self._members: dict[int, Member] = {}
        self._last_seqs: dict[str, int] = {}
        self._needs_events = True
        self._last_event_time: object = None

    @property
    def last_event(self) -> float | None:
        return parse_time(self._last_event_time)

    def replay(self, *sinks: Sink) -> SessionSummary:
        """Pass each stored event to the sinks, and return the summary with its findings and gaps.

        With no sinks, the events are only counted, and not rebuilt.
        """
        self._needs_events = bool(sinks)
        for part in self._parts:
            self._members.clear()
            for attributed in self._read(part):
                self.summary.count(attributed)
                for sink in sinks:
                    sink.event(attributed)
        self.summary.findings, self.summary.gaps = list(self._findings.values()), list(self._gaps)
        return self.summary

    def _add_gap(self, message: str, part: Path, line: int | None = None) -> None:
        self._gaps.add(Gap("evidence", message, source=str(part), line=line, session=self.summary.session.id))

    def _read(self, part: Path) -> Iterator[AttributedEvent]:
        head, has_ended, is_whole = Head(), False, True
        for line in read_lines(part):
            if is_whole and not line.is_torn and check_link(line, head, iter(())):
                is_whole = False
                self._add_gap("the chain is broken; run `fencekernel evidence verify`", part, line.number)
            if not line.record:
                continue
            if line.number == 1 and isinstance(previous := line.record.get("previous"), dict):
                last = self._last_seqs.get(str(previous.get("part")), -1)
                if not isinstance(previous.get("seq"), int) or last < previous["seq"]:
                    self._add_gap("the part before this one is missing, or cut short", part, 1)
            self._last_seqs[part.stem.lstrip("0")] = line.head.seq
            head, has_ended = line.head, line.record.get("type") == "seal" and "ending" in line.record
            try:
                if attributed := self._load_record(line.record):
                    yield attributed
            except (ValueError, TypeError, OverflowError):
                self._add_gap("records that could not be read were skipped", part, line.number)
        if not has_ended:
            is_open = marker_of(part).exists()
            why = "is still being made, or its recorder crashed" if is_open else "lacks its end"
            self._add_gap(f"the recording {why}", part)

    def _load_record(self, record: JsonObject) -> AttributedEvent | None:
        """Load one record. Unknown types are skipped, so that later versions may add some."""
        if record.get("type") == "event":
            self._last_event_time = record.get("time")
            # The first release's session records name no user.
            if self.summary.uid is None:
                self.summary.uid, self.summary.user = typed(record, "uid", int), typed(record, "user", str)
        match record.get("type"):
            case "event" if self._needs_events:
                return self._event(record)
            case "event":
                self._count(record)
            case "process" if self._needs_events:
                self._process(record)
            case "call":
                call = call_from_json(record)
                self.summary.session.calls[call.id] = call
            case "session":
                self._session(record)
            case "run":
                codec.read_run_into(self.summary, record)
            case "policy-changed":
                if (change := codec.change_from_json(record)) not in self.summary.changes:
                    self.summary.changes.append(change)
            case "capabilities":
                self.summary.capabilities = CapabilitySet.from_dict(record)
            case "recording":
                self.summary.session.id = typed(record, "session", str, "")
            case "finding":
                finding = finding_from_json(record)
                self._findings[finding.id] = finding
            case "gap":
                self._gaps.add(replace(gap_from_json(record), session=self.summary.session.id))
        return None

    def _session(self, record: JsonObject) -> None:
        session = self.summary.session
        session.agent = typed(record, "agent", str, "unknown")
        session.source = typed(record, "source", str, "")
        session.version, session.cwd = typed(record, "version", str), typed(record, "cwd", str)
        session.has_log = record.get("has_log") is not False
        for key in ("start", "end"):
            session.cover(parse_time(record.get(key)))
        self.summary.logging = choice(record, "logging", Logging, optional=True) or self.summary.logging
        self.summary.home = typed(record, "home", str)
        if "uid" in record:
            self.summary.uid = typed(record, "uid", int)
            self.summary.user, self.summary.host = typed(record, "user", str), typed(record, "host", str)
        for stored in objects(record, "processes"):
            exe, node, evidence = (typed(stored, key, str) for key in ("exe", "node", "evidence"))
            confidence = choice(stored, "confidence", Confidence)
            agent = AgentProcess(typed(stored, "pid", int, 0), exe, node, confidence, evidence or "")
            if agent not in self.summary.processes:
                self.summary.processes.append(agent)

    def _process(self, record: JsonObject) -> None:
        parent = self._members.get(typed(record, "parent", int, -1))
        self._members[typed(record, "process", int, -1)] = Member(
            pid=typed(record, "pid", int, 0),
            parent=parent,
            started=parse_time(record.get("started")) or 0,
            confidence=choice(record, "confidence", Confidence),
            adopted_by=choice(record, "adopted_by", Basis, optional=True),
            exe=typed(record, "exe", str),
            argv=parent.argv if parent and "argv" not in record else strings(record, "argv"),
        )
        if len(self._members) > _MAX_PROCESSES:
            self._members = dict(list(self._members.items())[_MAX_PROCESSES // 2 :])

    def _count(self, record: JsonObject) -> None:
        call = self.summary.session.calls.get(typed(record, "tool_call", str))
        self.summary.count_one(choice(record, "confidence", Confidence), call.id if call else None)
        if record.get("kind") == "exit":
            self.summary.note_exit(is_narrow=record.get("narrow") is True)

    def _event(self, record: JsonObject) -> AttributedEvent:
        event, summary = event_from_json(record), self.summary
        confidence = choice(record, "confidence", Confidence)
        call_basis = choice(record, "tool_call_basis", CallBasis, optional=True)
        member = self._members.get(typed(record, "process", int, -1))
        member = member or Member(event.actor.pid or 0, None, event.time, confidence)
        if event.kind == "exec" and event.argv is not None and event.outcome != "denied":
            member.exe, member.argv, member.call_basis = event.actor.exe, event.argv, call_basis
        call = summary.session.calls.get(typed(record, "tool_call", str))
        basis = choice(record, "basis", Basis)
        return AttributedEvent(event, summary.session.id, member, confidence, basis, call, call_basis)


def _changed_since(parts: list[Path], since: float) -> bool:
    with suppress(OSError):
        # Whoever edits a file can set its mtime back, but not its ctime.
        return any(max(status.st_mtime, status.st_ctime) >= since for status in map(os.stat, parts))
    return True


def was_active_since(parts: list[Path], since: float) -> bool:
    stored = StoredSession(parts)
    return max(stored.replay().session.end or 0, stored.last_event or 0) >= since


def recordings_changed_since(name: str, since: float | None, warn: Warn) -> list[list[Path]]:
    """Return the parts of a recording, or of those in a folder, whose files have changed since a time."""
    return [parts for parts in find_recordings(name, warn) if since is None or _changed_since(parts, since)]


def replay_all(recordings: list[list[Path]], *sinks: Sink) -> Report:
    return report_of([StoredSession(parts).replay(*sinks) for parts in recordings])


def read_report(name: str, *sinks: Sink) -> Report:
    return replay_all(find_recordings(name), *sinks)


def report_of(summaries: list[SessionSummary]) -> Report:
    report = Report.of(summaries, [gap for summary in summaries for gap in summary.gaps])
    if any(summary.run for summary in summaries):
        report.denials = [denial for summary in summaries for denial in summary.denials]
        report.requests = [request for summary in summaries for request in summary.requests]
    return report
