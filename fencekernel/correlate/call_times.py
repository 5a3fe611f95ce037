"""Indexes tool calls by a key and the time in which they ran."""

from collections.abc import Iterable
from math import inf

from fencekernel.model.session import ToolCall

MAX_SHORT_CALL_SECONDS = 600.0
_BUCKET_SECONDS = 8
# A key, and a stretch of time. None stands for any time: it has the long calls, and those with no end.
_Place = tuple[str, int | None]


class CallTimes:
    """Finds the calls near a time, at a cost that does not grow with the session."""

    def __init__(self) -> None:
        self._calls: dict[_Place, list[ToolCall]] = {}
        self._places: dict[str, list[_Place]] = {}

    def put(self, call: ToolCall, keys: Iterable[str]) -> None:
        """File a call under these keys, and take it from wherever it was filed before."""
        for place in self._places.pop(call.id, ()):
            if others := [other for other in self._calls[place] if other.id != call.id]:
                self._calls[place] = others
            else:
                del self._calls[place]
        end = inf if call.end is None else max(call.end, call.start)
        buckets = _buckets(call.start, end) if end - call.start <= MAX_SHORT_CALL_SECONDS else (None,)
        self._places[call.id] = [(key, bucket) for key in set(keys) for bucket in buckets]
        for place in self._places[call.id]:
            self._calls.setdefault(place, []).append(call)

    def near(self, key: str, first: float, last: float) -> Iterable[ToolCall]:
        """Return the calls with this key that ran between two times, and a few that did not."""
        places = (self._calls.get((key, bucket), ()) for bucket in (*_buckets(first, last), None))
        return {call.id: call for calls in places for call in calls}.values()


def _buckets(first: float, last: float) -> range:
    return range(int(first // _BUCKET_SECONDS), int(last // _BUCKET_SECONDS) + 1)
