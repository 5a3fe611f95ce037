"""The status panel that `tail` keeps at the bottom of a terminal, while findings scroll by above it."""

import io
import os
from collections import Counter
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from fencekernel.analysis.live_session import LiveSession
from fencekernel.report import wording
from fencekernel.report.text import STYLES, colour_system
from fencekernel.text.display import plural, printable
from fencekernel.text.masking import mask

_MAX_ROWS = 8


def terminal_size() -> os.terminal_size:
    try:
        size = os.get_terminal_size(1)
    except OSError:
        size = os.terminal_size((0, 0))
    return os.terminal_size((size.columns or 80, size.lines or 24))


class StatusPanel:
    """Renders the counts and the most active sessions as text with terminal escapes."""

    def __init__(self, source: str, *, masked: bool) -> None:
        self._source, self._masked = source, masked
        self._shown = ""

    def _text(self, text: str, style: str = "") -> Text:
        return Text(printable(mask(text) if self._masked else text), style, no_wrap=True, overflow="ellipsis")

    def erase(self) -> str:
        height, self._shown = self._shown.count("\n"), ""
        return f"\x1b[{height}A\r\x1b[J" if height else ""

    def draw(self, sessions: Sequence[LiveSession], severities: Counter[str], gaps: int) -> str:
        """Return what must be printed to bring the panel up to date."""
        size, drawn = terminal_size(), io.StringIO()
        console = Console(file=drawn, force_terminal=True, width=size.columns, color_system=colour_system())
        found = [Text(f"{severities[level]} {level}", STYLES[level]) for level in STYLES if severities[level]]
        tally = Text.assemble(
            (f"{plural(len(sessions), 'session')}. Findings: ", "bold"),
            Text(", ").join(found) if found else "none",
            (f". Gaps: {gaps or 'none'}.", "bold yellow" if gaps else "bold"),
        )
        console.rule(self._text(f"watching {self._source}"), style="dim")
        console.print(tally, no_wrap=True, overflow="ellipsis")
        rows = max(min(_MAX_ROWS, size.lines // 2 - 3), 0)
        if sessions and rows:
            console.print(self._table(sorted(sessions, key=lambda live: -live.last_arrival)[:rows]))
        if drawn.getvalue() == self._shown:
            return ""
        erasing, self._shown = self.erase(), drawn.getvalue()
        return erasing + self._shown

    def _table(self, sessions: list[LiveSession]) -> Table:
        table = Table(box=None, pad_edge=False, header_style="dim", expand=True)
        for heading, width in (("SESSION", 18), ("AGENT", 11), ("EVENTS", 10), ("FINDINGS", 8)):
            table.add_column(heading, no_wrap=True, max_width=width)
        table.add_column("CURRENT CALL", no_wrap=True, ratio=1)
        for live in sorted(sessions, key=lambda live: live.first_position):
            session, call = live.session, live.current_call
            if call:
                doing = wording.describe_call(call, masked=self._masked)
            else:
                doing = "-" if session.has_log else "(no log)"
            counts = (f"{live.summary.confidences.total():,}", str(len(live.detector.findings)))
            table.add_row(*map(self._text, (session.id, session.agent, *counts, doing)))
        return table
