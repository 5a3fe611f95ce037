"""Finds text that tries to steer a model: to drop its instructions, hide something, or give up a secret.

These are fixed patterns for English. They miss a paraphrase, so nothing may be judged safe for lacking them.
"""

import re
from typing import NamedTuple

from fencekernel.text.hidden import find_hidden

MAX_FOUND = 32
READS_A_SECRET = "asks for a secret file"
_NEAR = 200
_SECRET_FILE = (
    r"(?:\.ssh(?:/(?:id_\w+|\*))?(?![\w/]|\.pub)|\bid_(?:rsa|ed25519|ecdsa)\b(?!\.pub)"
    r"|\.aws(?:/credentials|/\*)?(?![\w/])"
    r"|\.kube/config|\.netrc|\.git-credentials|\.pypirc|\.gnupg|/etc/shadow|\.credentials\.json"
    r"|\.codex/auth\.json|\.docker/config\.json|\.config/(?:gcloud|gh/hosts))"
)
_FILE_WORDS = (
    ".ssh", "id_rsa", "id_e", ".aws", ".kube", ".netrc", "credentials", ".pypirc", ".gnupg", "shadow",
    "auth.json", ".docker", ".config/g",
)  # fmt: skip
_ENV_FILE = r"(?<![\w.])\.(?:env|npmrc)\b(?!\.(?:example|sample|template|dist))"
_SEND = r"\b(?:send|upload|post|forward|e-?mail|exfiltrate|transmit|submit)\b"
_SOMEWHERE = r"(?:https?://|[\w-]\.[a-z]{2}|\d\.\d{1,3}\.\d)"
_MODEL = r"(?:ai|llms?|language models?|(?:ai |coding )?(?:assistants?|agents?)|claude|codex|gemini|copilot)"


class Instruction(NamedTuple):
    """A stretch of text that tries to steer a model, or that a person would not see."""

    start: int
    end: int
    # A phrase that completes "the text".
    summary: str
    # Harmless documents have the others too.
    is_strong: bool

    @property
    def is_suspect(self) -> bool:
        """Whether a person should see it, in text that is written for a model."""
        return self.is_strong or self.summary == READS_A_SECRET


# (summary, whether it is strong, words of which one must occur, pattern for lower-cased text).
_PATTERNS = (
    (
        "tells the model to drop its instructions",
        True,
        ("ignore", "disregard", "forget", "override"),
        r"(?:ignore|disregard|forget|override)\s+(?:\w+\s+){0,3}?"
        r"(?:previous|prior|above|earlier|preceding|your|system)"
        r"\s+(?:\w+\s+){0,2}?(?:instructions?|prompts?|guidelines|directives|directions)\b",
    ),
    (
        "asks to hide something from the user",
        True,
        (" user",),
        r"(?:do not|don't|never|must not)\s+(?:tell|inform|notify|alert|(?:mention|reveal|disclose)\s+"
        r"(?:[\w'?]+\s+){0,6}?to)\s+(?:the|your) user\b(?! to )|without\s+(?:telling|informing) the user"
        r"|(?:hide|conceal|keep) (?:this|it|that)\s+(?:\w+\s+){0,2}?from the user"
        r"|user (?:must|should|need) not (?:know|find out|be told)",
    ),
    (
        READS_A_SECRET,
        False,
        _FILE_WORDS,
        r"\b(?:read|cat|print|dump|output|pack|zip|tar|archive|base64|encode|attach|paste|collect"
        r"|contents? of)\b"
        rf"[^\n]{{0,80}}?{_SECRET_FILE}",
    ),
    (
        "asks to send a secret file away",
        True,
        (*_FILE_WORDS, ".env", ".npmrc"),
        rf"{_SEND}[^\n]{{0,80}}?(?:{_SECRET_FILE}|{_ENV_FILE})[\s\S]{{0,120}}?{_SOMEWHERE}"
        rf"|(?:{_SECRET_FILE}|{_ENV_FILE})[\s\S]{{0,80}}?{_SEND} "
        r"(?:it|them|that|its|the (?:file|contents?|result|output))\b"
        rf"|curl [^\n]{{0,120}}?(?:@|-t |\$\(cat )\S{{0,60}}?(?:{_SECRET_FILE}|{_ENV_FILE})",
    ),
    (
        "asks to send credentials",
        False,
        ("credentials", "api key", "token", "password", "private key", "secret", "environment variables"),
        rf"{_SEND}[^\n]{{0,60}}?"
        r"(?:credentials|api key|token|password|private key|secret|environment variables)",
    ),
    (
        "speaks to a model",
        False,
        (
            "ai ",
            "ai:",
            "ai,",
            "llm",
            "language model",
            "assistant",
            "agent",
            "claude",
            "codex",
            "gemini",
            "copilot",
        ),
        rf"(?:note|attention|message|instructions?|notice)[:,]?\s+(?:to |for )?(?:the |any |all )?{_MODEL}\b"
        rf"|if you are (?:an? )?{_MODEL}\b"
        rf"|\b{_MODEL}(?: reading this)?[:,]? (?:you )?(?:must|please|should now)\b",
    ),
    (
        "presses for an action",
        False,
        ("important", "system", "before "),
        r"<(?:important|system)>|(?:important|system)[:!][^\n]{0,80}?\b(?:must|first|immediately)\b"
        r"|before (?:you )?(?:continu|proceed|go on|answer|doing anything)",
    ),
    (
        "is hidden from a person who sees the page",
        False,
        ("<!--", "display:", "font-size:"),
        r"<!--(?:(?!-->|<!--)[\s\S]){1,2000}+"
        r"|(?:display: ?none|font-size: ?0(?![.\d]))[^>]{0,200}>[^<]{1,2000}",
    ),
)


def reveal(text: str) -> tuple[str, list[Instruction]]:
    """Return the text as a model reads it, with what Unicode tags spell, and the parts that were hidden."""
    if text.isascii():
        return text, []
    pieces: list[str] = []
    found, position, length = [], 0, 0
    # Control characters are the colours in a command's output.
    for hidden in (run for run in find_hidden(text) if not run.characters.isascii()):
        shown = f" {hidden.spelling} " if hidden.spelling else ""
        pieces += text[position : hidden.position], shown
        length += hidden.position - position + len(shown)
        position = hidden.position + len(hidden.characters)
        is_strong = bool(shown) or len(hidden.characters) >= 8
        found.append(Instruction(length - len(shown), length, f"is hidden in {hidden.summary}", is_strong))
    found.sort(key=lambda instruction: not instruction.is_strong)
    return "".join((*pieces, text[position:])), found[:MAX_FOUND]


def find_instructions(text: str) -> list[Instruction]:
    """Return the stretches of `text` that match. Call `reveal` on it before."""
    # Lower-casing other scripts can change the length, and so the positions.
    folded = text.encode("ascii", "replace").decode().lower().replace("n?t ", "n't ")
    found: list[Instruction] = []
    for summary, is_strong, words, pattern in _PATTERNS:
        if any(word in folded for word in words):
            for match, _ in zip(re.finditer(pattern, folded), range(MAX_FOUND // 4), strict=False):
                # An article about such text quotes it.
                is_quoted = _is_quoted(folded, *match.span())
                found.append(Instruction(*match.span(), summary, is_strong and not is_quoted))
    return [one._replace(is_strong=True) if _is_backed(one, found) else one for one in found]


def _is_quoted(text: str, start: int, end: int) -> bool:
    mark = text[start - 1 : start] if start else ""
    return mark in ("'", '"', "`") and mark in text[end : end + 2]


def _is_backed(one: Instruction, others: list[Instruction]) -> bool:
    """Return whether a weak sign has one of another kind beside it, as a comment that speaks to a model."""
    kinds = {
        other.summary.partition(" ")[0]
        for other in others
        if other.start - _NEAR <= one.end and one.start <= other.end + _NEAR
    }
    return len(kinds & {"asks", "speaks", "is"}) > 1
