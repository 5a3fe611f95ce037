"""Recognises an agent's log by its content, and reads it with the right reader."""

from collections.abc import Iterable

from fencekernel.agents.claude_code import ClaudeReader
from fencekernel.agents.codex import CodexReader
from fencekernel.agents.gemini import GeminiReader
from fencekernel.agents.logs.native import NativeReader
from fencekernel.agents.logs.otlp import OtlpReader
from fencekernel.agents.logs.reader import LogReader
from fencekernel.agents.logs.recorded import RecordingReader
from fencekernel.agents.logs.records import Record
from fencekernel.agents.logs.skillfence import SkillFenceReader
from fencekernel.model.errors import InputError
from fencekernel.model.gap import Gap, GapTally

# From the most particular to the least.
READERS: tuple[type[LogReader], ...] = (
    RecordingReader,
    NativeReader,
    SkillFenceReader,
    OtlpReader,
    CodexReader,
    GeminiReader,
    ClaudeReader,
)
FORMATS_HINT = (
    "pass a Claude Code, Codex, Gemini CLI, OpenTelemetry or SkillFence log; `fencekernel sessions` "
    "lists them"
)
# A log shows what it is long before this many lines.
_MAX_STRANGE_LINES = 1000


class SessionLog:
    """One file. It can be fed more records as the file grows."""

    def __init__(self, source: str, parent: str | None = None) -> None:
        self.source = source
        self.reader: LogReader | None = None
        self._parent = parent
        self._early: list[tuple[int, Record]] = []
        self._gaps = GapTally()
        self._strange = 0

    def feed(self, items: Iterable[tuple[int, Record] | Gap]) -> None:
        for item in items:
            if isinstance(item, Gap):
                self._gaps.add(item)
            elif self.reader:
                self.reader.line = item[0]
                self.reader.feed(item[1])
            else:
                self._early.append(item)
                self._recognise(item[1])
            self._strange += self.reader is None
            if self._strange > _MAX_STRANGE_LINES:
                raise self.refusal()

    def _recognise(self, record: Record) -> None:
        if kind := next((kind for kind in READERS if kind.recognises(record)), None):
            self.reader = kind(self.source)
            if isinstance(self.reader, GeminiReader):
                self.reader.parent = self._parent
            early, self._early = self._early, []
            self.feed(early)

    @property
    def gaps(self) -> list[Gap]:
        return [*self._gaps, *(self.reader.gaps if self.reader else ())]

    def refusal(self) -> InputError:
        """Say why the file gave no session."""
        if isinstance(self.reader, OtlpReader):
            message, hint = (
                "has no execute_tool span",
                "export the traces of an agent that follows the GenAI conventions",
            )
        elif self.reader:
            message, hint = (
                "is an agent's log, but has no record with a time",
                "pass a session in which something happened",
            )
        elif any("jsonrpc" in record for _, record in self._early):
            message, hint = (
                "holds MCP messages, which have no times",
                "pass the log of the agent that made the calls",
            )
        elif not self._strange:
            message, hint = "is empty", FORMATS_HINT
        else:
            message, hint = "is not an agent's log", FORMATS_HINT
        return InputError(message, source=self.source, hint=hint)
