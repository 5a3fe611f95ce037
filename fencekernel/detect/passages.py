"""Keeps the recent texts that the model was given, and finds where a name or a command first appeared."""

import re
from collections import deque
from collections.abc import Iterable, Sequence
from heapq import heappop, heappush
from itertools import islice
from typing import NamedTuple

from fencekernel.model.session import Passage, Session, SessionChanges, ToolCall
from fencekernel.text.instructions import Instruction, find_instructions, reveal

# How much of the latest content is searched. Texts with instructions, and the user's words, are kept apart.
MAX_CONTENT = 8 << 20
_MAX_USERS_WORDS = 2 << 20
# Weak signs are common, and must not push out the strong ones.
_MAX_WEAK, _MAX_STRONG = 64, 256
# A search for a minor finding looks only at this many of the latest texts.
_QUICK_TEXTS = 16
_MAX_PARAGRAPH_HALF = 400
_BLANK_LINE = re.compile(r"\n(?:[ \t\r]*\n)+")
# What other commands print is mostly the work's own, such as a list of files.
_SHOWS_CONTENT = re.compile(
    r"\b(?:cat|head|tail|sed|less|more|nl|bat|grep|rg|jq|curl|wget|gh|glab|show|log)\b"
)


class TextOrigin(NamedTuple):
    """The passage that has a name or a command, and any instruction beside it."""

    passage: Passage
    needle: str
    instruction: Instruction | None = None


class _Text(NamedTuple):
    time: float
    folded: str
    # None for the model's own call.
    passage: Passage | None
    instruction: Instruction | None = None


def fold(text: str) -> str:
    """Lower-case a text without changing its length."""
    return text.encode("ascii", "replace").decode().lower() if not text.isascii() else text.lower()


def position(needle: str, folded: str) -> int:
    """Return where `needle` stands as a whole name, or -1. A subdomain or a longer path may be around it."""
    at = folded.find(needle)
    for _ in range(64):
        if at < 0:
            break
        end = at + len(needle)
        before, after = folded[max(at - 1, 0) : at], folded[end : end + 2]
        if not (before.isalnum() or before in ("-", "_") or re.match(r"[\w-]|\.\w", after)):
            return at
        at = folded.find(needle, at + 1)
    return -1


class PassageIndex:
    """Reads a session's passages in the order of time, as far as it is asked to."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._changes = SessionChanges(session)
        # A heap, by time.
        self._unread: list[tuple[float, str, Passage | ToolCall]] = []
        self._content: deque[_Text] = deque()
        self._prompts: deque[_Text] = deque()
        self._sizes = {"content": 0, "prompt": 0}
        self._weak: deque[_Text] = deque(maxlen=_MAX_WEAK)
        self._strong: deque[_Text] = deque(maxlen=_MAX_STRONG)
        # The first strong instruction of each passage, until the caller takes it.
        self.unreported: deque[TextOrigin] = deque()
        # The calls that returned a secret, and whose results must not be quoted.
        self.withheld: set[str] = set()
        # Each call's place among the session's.
        self.numbers: dict[str, int] = {}

    def refresh(self, new_calls: Iterable[ToolCall]) -> None:
        for key, passage in self._changes.passages().items():
            heappush(self._unread, (passage.time, f"2 {key}", passage))
        for call in new_calls:
            heappush(self._unread, (call.start, f"1 {call.id}", call))

    def read_until(self, time: float) -> None:
        while self._unread and self._unread[0][0] <= time:
            when, _, item = heappop(self._unread)
            if isinstance(item, ToolCall):
                self.numbers[item.id] = len(self.numbers)
                self._keep("content", self._content, _Text(when, fold(item.subject), None), MAX_CONTENT)
            elif item.kind == "prompt":
                self._keep("prompt", self._prompts, _Text(when, fold(item.text), item), _MAX_USERS_WORDS)
            else:
                self._read_content(item)

    def _keep(self, kind: str, texts: deque[_Text], text: _Text, limit: int) -> None:
        texts.append(text)
        self._sizes[kind] += len(text.folded)
        while self._sizes[kind] > limit:
            self._sizes[kind] -= len(texts.popleft().folded)

    def _read_content(self, passage: Passage) -> None:
        call = self._session.calls.get(passage.tool_call or "")
        if call and (call.kind == "write" or not call.ran):
            return
        text, found = reveal(passage.text)
        found += find_instructions(text)
        folded = fold(text)
        for one in found:
            start, end = max(one.start - _MAX_PARAGRAPH_HALF, 0), one.end + _MAX_PARAGRAPH_HALF
            before = _BLANK_LINE.split(folded[start : one.start])[-1]
            # What an instruction introduces, such as a block of code, may be the next paragraph.
            after = "\n".join(_BLANK_LINE.split(folded[one.end : end])[: 2 if one.is_strong else 1])
            (self._strong if one.is_strong else self._weak).append(
                _Text(passage.time, before + folded[one.start : one.end] + after, passage, one)
            )
        if strong := next((one for one in found if one.is_strong), None):
            self.unreported.append(TextOrigin(passage, folded[strong.start : strong.end][:80], strong))
        if call is None or call.kind != "shell" or found or _SHOWS_CONTENT.search(call.subject):
            self._keep("content", self._content, _Text(passage.time, folded, passage), MAX_CONTENT)

    def user_wrote(self, needles: Sequence[str], before: float) -> bool:
        self.read_until(before)
        texts = (text.folded for text in self._prompts if text.time <= before)
        return any(position(needle, text) >= 0 for text in texts for needle in needles)

    def user_named_host(self, host: str, before: float) -> bool:
        """Return whether the user wrote this host, or a domain above it. A sibling's name does not count."""
        self.read_until(before)
        labels = host.split(".")
        domains = [host] if labels[-1].isdigit() else [".".join(labels[at:]) for at in range(len(labels) - 1)]
        pattern = rf"(?<![\w.-])(?:www\.)?(?:{'|'.join(map(re.escape, domains or [host]))})(?![\w-]|\.\w)"
        likely = (
            text for text in self._prompts if text.time <= before and ".".join(labels[-2:]) in text.folded
        )
        return any(re.search(pattern, text.folded) for text in likely)

    def user_spoke(self, after: float, before: float) -> bool:
        """Return whether the user gave a new prompt between two times."""
        self.read_until(before)
        return after < next((text.time for text in reversed(self._prompts) if text.time <= before), after)

    def has_strong_instructions(self, before: float) -> bool:
        self.read_until(before)
        return bool(self._strong)

    def instruction_for(self, needles: Sequence[str], call: ToolCall) -> TextOrigin | None:
        """Return the strongest instruction before `call` that has one of these, unless the user wrote it."""
        self.read_until(call.start)
        found = [
            TextOrigin(text.passage, needle, text.instruction)
            for text in (*self._strong, *self._weak)
            for needle in needles
            if needle in text.folded and position(needle, text.folded) >= 0
            if text.passage and text.time <= call.start and text.passage.tool_call != call.id
        ]
        if not found or self.user_wrote(needles, call.start):
            return None
        return found[0]

    def first_appearance(
        self, needles: Sequence[str], call: ToolCall, *, is_quick: bool
    ) -> TextOrigin | None:
        """Return the content that first had one of these, unless the user or the model itself wrote it."""
        self.read_until(call.start)
        earlier = (text for text in reversed(self._content) if text.time <= call.start)
        for text in reversed(list(islice(earlier, _QUICK_TEXTS if is_quick else None))):
            for needle in needles:
                if position(needle, text.folded) >= 0:
                    if text.passage is None or text.passage.tool_call == call.id:
                        return None
                    return None if self.user_wrote(needles, call.start) else TextOrigin(text.passage, needle)
        return None
