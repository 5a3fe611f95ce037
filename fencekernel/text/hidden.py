"""Finds characters that a model reads and a person does not see. Emoji, flags and any script's prose pass."""

import re
import unicodedata
from typing import NamedTuple

_TAG = 0xE0000
# The only flags that are spelled with tags.
_FLAGS = "|".join(
    "\U0001f3f4" + "".join(chr(_TAG + ord(letter)) for letter in f"{region}\x7f")
    for region in ("gbeng", "gbsct", "gbwls")
)
_JOINERS, _BREAK = "\u200c\u200d", "\u200b"
_HEBREW_START = "\u0590"
_DIRECTIONS = "\u061c\u200e\u200f\u202a\u202b\u202c\u2066\u2067\u2068\u2069"
_SUSPECTS = re.compile(
    f"{_FLAGS}|([\x00-\x08\x1b\u034f\u115f\u1160\u180e\u202d\u202e\u2060-\u2064\u206a-\u206f\u3164\ufeff\uffa0"
    f"\ufff9-\ufffb{_JOINERS}{_BREAK}{_DIRECTIONS}\ufe00-\ufe0f\U000e0000-\U000e01ef]+)"
)
_RIGHT_TO_LEFT = re.compile("[\u0590-\u05ff\u0620-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
# Thai, Lao, Myanmar and Khmer have no spaces between words.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")


class Hidden(NamedTuple):
    """A run of invisible characters."""

    position: int
    characters: str

    @property
    def spelling(self) -> str:
        """The text that its Unicode tags stand for."""
        codes = (ord(char) - _TAG for char in self.characters)
        return "".join(chr(code) for code in codes if 0x20 <= code < 0x7F)

    @property
    def can_carry_or_reorder_text(self) -> bool:
        return any(char in "\u202d\u202e" or ord(char) >= _TAG for char in self.characters)

    @property
    def summary(self) -> str:
        """A description that does not repeat the hidden text."""
        names = list(dict.fromkeys(f"U+{ord(char):04X}" for char in self.characters[:200]))
        return "Unicode tags" if self.spelling else f"invisible characters ({' '.join(names[:4])})"

    @property
    def description(self) -> str:
        return f"{self.summary} that spell {self.spelling[:200]!r}" if self.spelling else self.summary


def _is_ordinary(run: str, before: str, after: str, *, has_right_to_left: bool) -> bool:
    if run == "\ufeff":
        return not before
    if run in ("\ufe0e", "\ufe0f"):
        return not before.isascii() or after == "\u20e3"
    if run in (*_JOINERS, "\ufe0f\u200d"):
        return before >= _HEBREW_START and (after >= _HEBREW_START or before > "\u08ff")
    if run == _BREAK:
        return bool(_UNSPACED.match(before))
    if len(run) <= 2 and not run.strip(_DIRECTIONS):
        return has_right_to_left
    # One selector chooses a form of an ideograph.
    return len(run) == 1 and "VARIATION SELECTOR" in unicodedata.name(run, "") and before > "\u2dff"


def find_hidden(text: str) -> list[Hidden]:
    found = []
    has_right_to_left = _RIGHT_TO_LEFT.search(text) is not None
    for match in _SUSPECTS.finditer(text):
        run, (start, end) = match[1], match.span()
        before, after = text[max(start - 1, 0) : start], text[end : end + 1]
        if run and not _is_ordinary(run, before, after, has_right_to_left=has_right_to_left):
            found.append(Hidden(start, run))
    return found
