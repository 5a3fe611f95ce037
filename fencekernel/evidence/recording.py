"""Turns one session's events, findings and gaps into the records of its next part."""

import os
import re
import time
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from fencekernel.evidence.chain import members_of
from fencekernel.evidence.keys import SigningKey
from fencekernel.evidence.writer import Part, RecordingFolder
from fencekernel.model import codec
from fencekernel.model.attribution import AttributedEvent, Member
from fencekernel.model.clock import rfc3339
from fencekernel.model.errors import reason_for
from fencekernel.model.event import Event
from fencekernel.model.finding import Finding
from fencekernel.model.gap import Gap, GapTally
from fencekernel.model.json_values import present
from fencekernel.model.report import SessionSummary
from fencekernel.model.session import SessionChanges, ToolCall
from fencekernel.system.files import open_stored
from fencekernel.text.masking import mask_argv, masked_json

_MAX_ANCESTRY_DEPTH = 64
_TYPICAL_RECORD_BYTES = 700
_EVENT = re.compile(rb'\{"seq": \d+, "prev": "\w+", "type": "event", ("id": .*?), "time": "')


class Recording:
    """Buffers one session's records and writes them to a new part. Each call and process is written once."""

    def __init__(
        self,
        folder: RecordingFolder,
        summary: SessionSummary,
        source: str,
        key: SigningKey | None,
        *,
        may_repeat: bool,
    ) -> None:
        """With `may_repeat`, the log is being read again after a restart, and stored events are skipped."""
        self.folder, self.summary = folder, summary
        self.part: Part | None = None
        self.last_seal = 0.0
        self.header, self._key = self.folder.next_header(source), key
        if summary.uid is not None:
            self.header |= {"uid": summary.uid, "node": summary.host or ""}
        parts = list(map(self.folder.part, self.folder.numbers()))
        self._earlier_size = sum(map(os.path.getsize, parts))
        # Eight bytes an event, since a long session has millions.
        self._earlier_events = array("q", sorted(_event_keys(parts)) if may_repeat else ())
        self._is_repeating = bool(self._earlier_events)
        # Gaps that are new only if the next event is.
        self._undecided: list[Gap] = []
        self._pending: list[str] = []
        self._pending_events = 0
        self._missed = GapTally()
        self._reset_written()

    def _reset_written(self) -> None:
        self._processes: WeakKeyDictionary[Member, int] = WeakKeyDictionary()
        self._process_count = self.part.head.seq if self.part else 0
        self._calls: dict[str, ToolCall] = {}
        self._changes = SessionChanges(self.summary.session)
        self._findings: dict[str, tuple[object, ...]] = {}
        self._described: dict[str, Any] = {}
        self._run: dict[str, Any] = {}
        self._change_count = 0

    @property
    def size(self) -> int:
        return self._earlier_size + (self.part.size if self.part else 0)

    @property
    def expected_size(self) -> int:
        return self.size + _TYPICAL_RECORD_BYTES * len(self._pending)

    def miss(self, why: str, count: int = 1) -> None:
        self._missed.add(Gap("evidence", why, count, time.time(), session=self.summary.session.id))

    def add(self, item: AttributedEvent | Finding | Gap) -> None:
        if isinstance(item, AttributedEvent):
            waiting, self._undecided = self._undecided, []
            self._is_repeating = self._is_stored(item.event)
            if not self._is_repeating:
                for gap in waiting:
                    self.add(gap)
                self._add_event(item)
        elif self._is_repeating:
            if isinstance(item, Gap):
                self._undecided.append(item)
        elif isinstance(item, Finding):
            self.add_findings([item])
        else:
            self._pending.append(members_of(codec.gap_object(item, masked=True)))

    def _is_stored(self, event: Event) -> bool:
        if not self._earlier_events:
            return False
        key = hash(codec.identity_members(event).encode())
        index = bisect_left(self._earlier_events, key)
        return index < len(self._earlier_events) and self._earlier_events[index] == key

    def _add_event(self, attributed: AttributedEvent) -> None:
        if attributed.call and attributed.call.id not in self._calls:
            self._add_calls([attributed.call])
        process = self._process_number(attributed.member)
        event = codec.stored_members(attributed.event, masked=True)
        attribution = codec.attribution_members(attributed)
        self._pending.append(f'"type": "event", {event}, {attribution}, "process": {process}')
        self._pending_events += 1

    def _process_number(self, member: Member, depth: int = 0) -> int:
        if member in self._processes:
            return self._processes[member]
        parent = member.parent if depth < _MAX_ANCESTRY_DEPTH else None
        parent_number = self._process_number(parent, depth + 1) if parent else None
        self._process_count += 1
        self._processes[member] = self._process_count
        described = {
            "type": "process",
            "process": self._process_count,
            "pid": member.pid,
            "parent": parent_number,
            "started": rfc3339(member.started),
            "confidence": member.confidence,
            "adopted_by": member.adopted_by,
            "exe": masked_json(member.exe),
            "argv": None if parent and parent.argv is member.argv else mask_argv(member.argv),
        }
        self._pending.append(members_of(present(described)))
        return self._process_count

    def _add_calls(self, calls: Iterable[ToolCall]) -> None:
        for call in calls:
            if self._calls.get(call.id) != call:
                self._calls[call.id] = replace(call)
                record = {"type": "call"} | masked_json(codec.call_object(call)) | {"id": call.id}
                if call.logged_at:
                    log, record["line"] = call.logged_at
                    record |= {} if log == self.summary.session.source else {"log": masked_json(log)}
                self._pending.append(members_of(record))

    def add_findings(self, findings: Iterable[Finding]) -> None:
        """Add the findings that are new or have changed. A reader keeps the last version."""
        for finding in findings:
            version = (finding.rule, finding.severity, finding.confidence, finding.count, *finding.also)
            if self._findings.get(name := finding.id) != version:
                self._findings[name] = version
                events = finding.events[: codec.EVENTS_WITH_RECORDS]
                record = codec.finding_object(finding, masked=True)
                record["records"] = [codec.raw_records(event, masked=True) for event in events]
                self._pending.append(members_of(record))

    def _add_session_changes(self) -> None:
        """Add what the session's log has said since the last time."""
        summary = self.summary
        described = masked_json(codec.summary_members(summary))
        described |= {"type": "session"}
        if described != self._described:
            self._described = described
            self._pending.append(members_of(described))
        self._add_calls(self._changes.calls())
        for change in summary.changes[self._change_count :]:
            self._pending.append(members_of({"type": "policy-changed"} | masked_json(change.to_dict())))
        self._change_count = len(summary.changes)
        if summary.run and (run := masked_json(codec.run_object(summary))) != self._run:
            self._run = run
            self._pending.append(members_of(run))

    def flush(self) -> None:
        """Write the pending records. An OSError loses them, and the next seal records that as a gap."""
        if not self._pending:
            return
        if not self._described:
            self._add_session_changes()
        try:
            part = self.part = self.part or self.folder.begin_part(self.header, self._key)
            for members in self._pending:
                part.add(members)
            part.flush()
        except OSError as error:
            if self._pending_events:
                self.miss(f"events were not stored: {reason_for(error)}", self._pending_events)
            self._reset_written()
            raise
        finally:
            self._pending, self._pending_events = [], 0

    def seal(self, ending: str | None = None) -> None:
        self._add_session_changes()
        self._pending += [members_of(codec.gap_object(gap, masked=True)) for gap in self._missed]
        # It goes last, where `baselines.read_capabilities` looks for it.
        if ending and self.summary.capabilities:
            self._pending.append(members_of({"type": "capabilities"} | self.summary.capabilities.to_dict()))
        self.flush()
        self._missed = GapTally()
        if self.part and (ending or self.part.head != self.part.sealed):
            self.part.seal(ending)

    @property
    def has_begun(self) -> bool:
        """Whether there is anything to write: false while everything added was already stored."""
        return bool(self.part or self._pending or any(True for _ in self._missed))


def _event_keys(parts: list[str]) -> Iterator[int]:
    """Yield a hash of each stored event's `identity_members`. Parsing every line would take far longer."""
    for part in parts:
        with open(part, "rb", opener=open_stored) as file:
            for line in file:
                if line.endswith(b"\n") and (found := _EVENT.match(line)):
                    yield hash(found[1])
