"""What could not be seen. A report with gaps never reads as a clean one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class Gap:
    kind: str
    message: str
    count: int = 1
    time: float | None = None
    source: str | None = None
    line: int | None = None
    node: str | None = None
    session: str | None = None


class GapTally:
    """Folds gaps of one kind and wording into the first of them, adding up their counts."""

    def __init__(self) -> None:
        self._first: dict[tuple[str | None, ...], Gap] = {}

    def add(self, gap: Gap) -> None:
        key = (gap.kind, gap.message, gap.source, gap.node, gap.session)
        first = self._first.get(key)
        self._first[key] = gap if first is None else replace(first, count=first.count + gap.count)

    def __iter__(self) -> Iterator[Gap]:
        return iter(self._first.values())
