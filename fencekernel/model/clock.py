"""Times are seconds since the epoch inside, and RFC 3339 in UTC outside."""

from functools import lru_cache
from time import gmtime, strftime

# The end of the year 9999, past which RFC 3339 has no spelling.
LATEST = 253_402_300_799
SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
WHEN_HINT = "use a time like 2026-03-01T09:30:00Z, Unix seconds, an age like 15m, yesterday or today"


@lru_cache(maxsize=64)
def _whole_second(seconds: int) -> str:
    return strftime("%Y-%m-%dT%H:%M:%S", gmtime(seconds))


def rfc3339(time: float) -> str:
    if not 0 <= time <= LATEST:
        time = 0 if time < 0 else LATEST
    millis = round(time * 1000)
    return f"{_whole_second(millis // 1000)}.{millis % 1000:03}Z"


def parse_time(text: object) -> float | None:
    """Read an ISO 8601 time; one with no zone is UTC."""
    if not isinstance(text, str):
        return None
    # The hook only writes times, and this import would slow its start.
    from datetime import UTC, datetime

    try:
        moment = datetime.fromisoformat(text)
        time = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        return None
    return time if 0 <= time <= LATEST else None


def parse_when(text: str) -> float | None:
    """Read a time, Unix seconds, an age, or the local midnight that began today or yesterday."""
    import re
    from datetime import date, datetime, timedelta
    from time import time

    text = text.strip()
    if text.lower() in ("today", "yesterday"):
        day = date.today() - timedelta(days=text.lower() == "yesterday")
        return datetime(day.year, day.month, day.day).timestamp()
    if age := re.fullmatch(r"(\d{1,9})([smhdw])", text):
        return time() - int(age[1]) * SECONDS_PER_UNIT[age[2]]
    return float(text) if re.fullmatch(r"\d{9,12}(\.\d+)?", text) else parse_time(text)


def parse_duration(text: str) -> int:
    from fencekernel.text.amounts import parse_amount

    return parse_amount(text, SECONDS_PER_UNIT, 1, "a length of time like 90s, 30m, 2h or 7d")
