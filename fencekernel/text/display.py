"""Formats other people's text for a terminal or a report."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Spell out what a terminal or a reader would act on: escapes, line breaks, direction marks."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def from_bytes(data: bytes) -> str:
    return data.decode("utf-8", "backslashreplace")


def plural(count: int, noun: str) -> str:
    ending = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else ending}"


def first_and_count(items: Sequence[str], limit: int, note: str = "") -> list[str]:
    """Return the first `limit` items, and a last one that counts the rest."""
    if len(items) <= limit:
        return list(items)
    return [*items[:limit], f"and {len(items) - limit:,} more{note}"]
