"""Formats the results of `tail` for standard output, the journal and its output files."""

import io
import json
import os
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from fencekernel.analysis.live_session import LiveSession
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.codec import attributed_line, finding_object, gap_object, stored_members
from fencekernel.model.event import Event
from fencekernel.model.finding import Finding
from fencekernel.model.gap import Gap
from fencekernel.model.report import Report
from fencekernel.model.run import PolicyChange, RunRecord
from fencekernel.report import wording
from fencekernel.report.ocsf import ocsf_object
from fencekernel.report.view import FindingView, ReportView
from fencekernel.system import systemd
from fencekernel.tail.writer import ERR, JOURNAL, OUT, OutputProcess
from fencekernel.text.display import printable, shorten
from fencekernel.text.masking import mask, masked_json

# Past this, a file is left unread and events from the kernel are dropped. Findings have twice the room.
MAX_BACKLOG = 8 << 20
_REDRAW_SECONDS = 0.25
_RUN_KEYS = ("user", "name", "label", "manifest", "workspace", "command", "exit_status")
_GRANT_KEYS = ("status", "action", "target", "by", "reason", "expires")
_LOG_KEYS = (
    "type",
    "id",
    "rule",
    "title",
    "severity",
    "confidence",
    "session",
    "tool_call",
    "resource",
    "action",
)


@dataclass
class OutputStyle:
    """The output format, and where results go besides standard output."""

    form: str = "text"
    masked: bool = True
    everything: bool = False
    # Findings and gaps go to the journal too.
    to_journal: bool = False
    ocsf_descriptor: int | None = None
    stream_descriptor: int | None = None


class Output:
    """Queues formatted results for the writer. With `may_drop`, it drops them while the reader is behind."""

    def __init__(self, writer: OutputProcess, style: OutputStyle, source: str, *, may_drop: bool) -> None:
        self.writer, self._style, self._may_drop = writer, style, may_drop
        self.severities: Counter[str] = Counter()
        self.gaps = 0
        self._dropped = 0
        self._next_draw = 0.0
        self._screen = None
        # systemd sets JOURNAL_STREAM if standard output is the journal, where each line would appear twice.
        status, journal_stream = os.fstat(OUT), os.environ.get("JOURNAL_STREAM")
        self._stdout_is_journal = style.to_journal and journal_stream == f"{status.st_dev}:{status.st_ino}"
        self._has_journal = os.path.exists(systemd.JOURNAL_SOCKET)
        if style.form == "text" and os.isatty(OUT) and os.environ.get("TERM") != "dumb":
            from fencekernel.tail.screen import StatusPanel

            self._screen = StatusPanel(source, masked=style.masked)

    @property
    def is_backed_up(self) -> bool:
        return self.writer.backlog > MAX_BACKLOG

    def _put(self, descriptor: int, data: str | bytes, *, room: int = 2) -> None:
        if descriptor == OUT and self._stdout_is_journal:
            return
        if self._may_drop and self.writer.backlog > room * MAX_BACKLOG:
            self._dropped += 1
            return
        if self._screen and descriptor in (OUT, ERR) and (erasing := self._screen.erase()):
            self.writer.put(OUT, erasing.encode())
            self._next_draw = 0.0
        encoded = data if isinstance(data, bytes) else f"{data}\n".encode(errors="backslashreplace")
        self.writer.put(descriptor, encoded)

    def _safe(self, text: str) -> str:
        return printable(shorten(mask(text) if self._style.masked else text, 2000))

    def say(self, text: str) -> None:
        self._put(ERR, printable(mask(text)))

    def save(self, item: Event | Gap) -> None:
        """Append to the --save file, if there is one."""
        if (file := self._style.stream_descriptor) is None:
            return
        if isinstance(item, Gap):
            self._put(file, json.dumps(gap_object(item, masked=False)))
        else:
            self._put(file, f"{{{stored_members(item, masked=False)}}}", room=1)

    def event(self, attributed: AttributedEvent) -> None:
        if self._style.form == "events":
            self._put(OUT, attributed_line(attributed, masked=self._style.masked), room=1)

    def finding(self, finding: Finding, live: LiveSession, *, replaces: str | None = None) -> None:
        """Report a finding. `replaces` is the severity with which it was reported before, if it was."""
        style = self._style
        if style.form == "ocsf" or style.ocsf_descriptor is not None:
            line = json.dumps(ocsf_object(finding, live.summary, masked=style.masked))
            for descriptor in (OUT if style.form == "ocsf" else None, style.ocsf_descriptor):
                if descriptor is not None:
                    self._put(descriptor, line)
        if finding.suppressed is not None:
            return
        self.severities[finding.severity] += 1
        if replaces:
            self.severities[replaces] -= 1
        if style.form == "json":
            self._put(OUT, json.dumps(finding_object(finding, masked=style.masked)))
        if style.form == "text" or style.to_journal:
            (view,) = ReportView(Report([live.summary], [finding]), masked=style.masked).findings
            if style.form == "text":
                self._put(OUT, self._finding_text(view))
            if style.to_journal:
                self._put(JOURNAL, self._finding_entry(view, live))

    def _one_line(self, view: FindingView) -> str:
        finding = view.finding
        where = f"session {self._safe(finding.session)}, {view.chain[0]}, {finding.confidence} confidence"
        return f"{view.severity.upper()} {view.title}: {view.what} [{where}]"

    def _finding_text(self, view: FindingView) -> str:
        if not (self._style.everything or (self._screen and view.is_major)):
            return f"{wording.clock(view.finding.time)} {self._one_line(view)}"
        from fencekernel.report.text import Printer
        from fencekernel.tail.screen import terminal_size

        text = io.StringIO()
        footer = f"{view.footer}, session {self._safe(view.finding.session)}"
        Printer(text, terminal_size().columns if self._screen else None).finding(view._replace(footer=footer))
        return text.getvalue().removeprefix("\n")

    def _finding_entry(self, view: FindingView, live: LiveSession) -> bytes:
        details = finding_object(view.finding, masked=self._style.masked)
        call = live.session.calls.get(view.finding.tool_call or "")
        last = details["processes"][-1] if details["processes"] else {}
        fields = {key: details.get(key) for key in _LOG_KEYS} | {
            "agent": live.session.agent,
            "call": wording.describe_call(call, masked=self._style.masked, limit=2000) if call else None,
            "pid": last.get("pid"),
            "exe": last.get("exe"),
            "events": " ".join(details["events"]),
        }
        for key, value in fields.items():
            fields[key] = None if value is None else printable(shorten(str(value), 4096))
        # Truncated JSON would not parse, so its largest members are left out until it fits.
        forms = (
            json.dumps({key: details[key] for key in details if key not in omitted})
            for omitted in ((), ("records",), ("records", "processes"))
        )
        fields["json"] = next((form for form in forms if len(form) <= systemd.MAX_VALUE_BYTES), None)
        return systemd.journal_entry(self._one_line(view), systemd.PRIORITIES[view.severity], fields)

    def gap(self, gap: Gap) -> None:
        style = self._style
        self.gaps += 1
        members = gap_object(gap, masked=style.masked)
        about = f"session {gap.session}: " if gap.session else ""
        text = self._safe(f"gap: {about}{wording.describe_gap(gap)}")
        if style.form == "json":
            self._put(OUT, json.dumps(members))
        elif style.form == "text":
            self._put(OUT, f"{wording.clock(gap.time or time.time())} {text}")
        elif not self._stdout_is_journal:
            self._put(ERR, text)
        if style.to_journal:
            fields = {key: members.get(key) for key in ("type", "kind", "count", "session")}
            fields["json"] = json.dumps(members)
            self._put(JOURNAL, systemd.journal_entry(text, systemd.PRIORITIES["gap"], fields))

    def notice(self, item: RunRecord | PolicyChange) -> None:
        """Report a run or a grant, in text and to the journal. Scripts read the other formats."""
        members = masked_json(item.to_dict())
        if isinstance(item, RunRecord):
            text, when = f"run {wording.describe_run(item)}: {item.command}", item.ended or item.started
            fields = {"type": "run", "run": item.id} | {key: members.get(key) for key in _RUN_KEYS}
        else:
            text, when = f"grant to {item.run or item.label} {wording.describe_grant(item.grant)}", item.time
            fields = {"type": "grant", "run": item.run, "label": item.label, "grant": item.grant.id}
            fields |= {key: members["grant"].get(key) for key in _GRANT_KEYS}
        if self._style.form == "text":
            self._put(OUT, f"{wording.clock(when)} {self._safe(text)}")
        if self._style.to_journal:
            safe = {key: None if value is None else printable(str(value)) for key, value in fields.items()}
            entry = systemd.journal_entry(
                self._safe(text), systemd.PRIORITIES["info"], safe | {"json": json.dumps(members)}
            )
            self._put(JOURNAL, entry)

    def seal(self, entry: bytes) -> None:
        if self._has_journal:
            self._put(JOURNAL, entry)

    def session(self, live: LiveSession, *, has_ended: bool = False) -> None:
        if self._style.form != "text":
            return
        session, summary = live.session, live.summary
        if has_ended:
            found = [finding for finding in live.findings() if finding.suppressed is None]
            what = f"ended: {wording.activity(summary)}; findings: {wording.severity_counts(found)}"
        else:
            what = "; ".join(
                f"is pid {agent.pid}, {agent.confidence} confidence: {agent.evidence}"
                for agent in summary.processes
            )
        when = wording.clock(live.coverage.last_time or time.time())
        self._put(OUT, self._safe(f"{when} session {session.id} ({session.agent}) {what}"))

    def dropped(self, *, final: bool = False) -> list[Gap]:
        """Return a gap for the dropped lines, once the reader has caught up or at the end."""
        if not self._dropped or (self.writer.backlog > MAX_BACKLOG // 2 and not final):
            return []
        count, self._dropped = self._dropped, 0
        gap = Gap("output", "lines were dropped because the output was not read in time", count, time.time())
        self.save(gap)
        return [gap]

    def draw(self, now: float, sessions: Sequence[LiveSession]) -> None:
        if self._screen and now >= self._next_draw and self.writer.backlog < 1 << 20:
            self._next_draw = now + _REDRAW_SECONDS
            if text := self._screen.draw(sessions, self.severities, self.gaps):
                self.writer.put(OUT, text.encode())

    def finish(self) -> None:
        self._may_drop = False
        for gap in self.dropped(final=True):
            self.gap(gap)
        if self._style.form == "text":
            found = wording.describe_counts(self.severities)
            self._put(OUT, f"Findings: {found}. Gaps: {self.gaps or 'none'}.")
