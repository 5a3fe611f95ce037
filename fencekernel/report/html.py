"""Renders the report as one self-contained HTML file that makes no network requests."""

import base64
import gzip
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.codec import raw_records
from fencekernel.model.finding import Finding
from fencekernel.model.report import SessionSummary
from fencekernel.model.sink import Sink
from fencekernel.report import wording
from fencekernel.report.timeline import Timeline, tree_lines
from fencekernel.report.view import CAVEAT, ReportView, Sections
from fencekernel.text.display import plural, printable, shorten
from fencekernel.text.masking import mask_name

PAGE_FOLDER = Path(__file__).with_name("page")
MAX_EVENTS = 300_000
# Raw records are most of the bytes. They are packed in batches, and the page unpacks one when asked.
_BATCH_SIZE = 500


class EventTable(Sink):
    """Every attributed event, packed for the page."""

    def __init__(self, *, masked: bool) -> None:
        self._masked = masked
        self._strings: dict[str, int] = {}
        self._rows: list[str] = []
        self._batches: list[str] = []
        self._records: list[list[str]] = []
        self.left_out = 0

    def _index(self, text: str) -> int:
        return self._strings.setdefault(text, len(self._strings))

    def _text(self, text: str) -> int:
        return self._index(printable(shorten(mask_name(text) if self._masked else text, 400)))

    def event(self, attributed: AttributedEvent) -> None:
        if len(self._rows) >= MAX_EVENTS:
            self.left_out += 1
            return
        event = attributed.event
        if event.argv:
            subject = wording.command_line(event.argv, masked=self._masked, limit=300)
        else:
            paths = " → ".join(filter(None, (event.path, event.target)))
            subject = paths or event.destination or event.syscall or event.record or ""
        row = (
            event.id,
            round(event.time * 1000),
            self._index(event.kind),
            self._index(event.access or ""),
            self._index(event.outcome or ""),
            event.actor.pid or 0,
            self._text((event.actor.exe or "").rpartition("/")[2]),
            self._text(subject),
            self._index(call_key(attributed.session, attributed.call_id)),
            self._index(attributed.confidence),
        )
        self._rows.append(json.dumps(row, separators=(",", ":")))
        self._records.append(raw_records(event, masked=self._masked))
        if len(self._records) == _BATCH_SIZE:
            self._pack()

    def _pack(self) -> None:
        packed = gzip.compress(json.dumps(self._records).encode(), 6, mtime=0)
        self._batches.append(base64.b64encode(packed).decode())
        self._records = []

    def script_data(self) -> Markup:
        if self._records:
            self._pack()
        others = json.dumps({"batch": _BATCH_SIZE, "strings": list(self._strings), "records": self._batches})
        text = f'{others[:-1]}, "rows": [{",".join(self._rows)}]}}'
        # Nothing in a script element may look like the start of a tag.
        return Markup(text.replace("<", "\\u003c"))


def call_key(session: str, call: str | None) -> str:
    return hashlib.sha256(repr((session, call)).encode()).hexdigest()[:12]


def lanes_of(view: ReportView, summary: SessionSummary, timeline: Timeline) -> Iterator[dict[str, Any]]:
    """Yield what the template shows of each call, and last of the activity outside any call."""
    session = summary.session
    entries = list(timeline.entries(session))
    start = min([session.start or 0, *(caused.first for _, caused in entries if caused.first)])
    length = max([session.end or 0, start + 0.001, *(caused.last for _, caused in entries)]) - start

    def percent(time: float) -> str:
        return f"{min(max((time - start) / length, 0), 1) * 100:.2f}%"

    def bar(first: float, last: float) -> dict[str, str]:
        return {"x": percent(first), "width": percent(start + max(last - first, length / 300))}

    for call, caused in entries:
        call_id = call.id if call else None
        findings = view.findings_of(session.id, call_id)
        title = wording.describe_call(call, masked=view.masked) if call else "the agent's own activity"
        yield {
            "key": call_key(session.id, call_id),
            "id": view.safe(call.id) if call else "no call",
            "title": view.safe(title),
            "time": wording.clock(call.start) if call else "",
            "status": call.status if call and call.status != "ok" else "",
            "events": plural(caused.kinds.total(), "event"),
            "call_bar": bar(call.start, call.end or call.start) if call else None,
            "activity_bar": bar(caused.first, caused.last) if caused.first else None,
            "marks": [(shown, percent(shown.finding.time)) for shown in findings[:40][::-1]],
            "open": any(shown.is_major for shown in findings),
            "call": call_id,
            "findings": findings,
            "tree": tree_lines(caused, [shown.finding for shown in findings]),
            "hidden": caused.hidden,
        }


def _source_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def templates(*more: jinja2.BaseLoader) -> jinja2.Environment:
    """Return the templates that the report and the dashboard share, and `more`."""
    shared = jinja2.DictLoader({path.name: path.read_text("utf-8") for path in PAGE_FOLDER.glob("*.html")})
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([shared, *more]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"caveat": CAVEAT, "records": _records}
    return environment


def _records(view: ReportView, finding: Finding) -> list[str]:
    return [line for event in finding.events[:5] for line in raw_records(event, masked=view.masked)]


def html_pieces(
    view: ReportView, timeline: Timeline, table: EventTable, sections: Sections = ()
) -> Iterator[str]:
    style, script = ((PAGE_FOLDER / name).read_text("utf-8") for name in ("report.css", "report.js"))
    lanes = [list(lanes_of(view, summary, timeline)) for summary in view.report.sessions]
    return (
        templates()
        .get_template("report.html")
        .generate(
            view=view,
            sections=sections,
            sessions=list(zip(view.sessions, lanes, strict=True)),
            table=table,
            style=Markup(style),
            script=Markup(script),
            policy=f"default-src 'none'; img-src data:; style-src {_source_hash(style)}; "
            f"script-src {_source_hash(script)}",
        )
    )
