"""Parses amounts with a unit, such as 500M."""

import re

_BYTES_PER_UNIT = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


def parse_amount(text: str, units: dict[str, int], minimum: int, example: str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?) ?([a-z]?)(?:i?b)?", text.lower())
    amount = int(float(found[1]) * units.get(found[2], 0)) if found else 0
    if amount < minimum:
        raise ValueError(f"{text!r} is not {example}")
    return amount


def parse_size(text: str) -> int:
    return parse_amount(text, _BYTES_PER_UNIT, 1 << 16, "a size of 64K or more, like 500M or 2G")


def describe_seconds(seconds: float) -> str:
    """Return a length of time in its two largest units, as in 1h59m."""
    rest, parts = max(round(seconds), 0), list[str]()
    for unit, size in (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1)):
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"
