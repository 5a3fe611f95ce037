"""Evaluates Sigma correlations: sequences and counts of other rules' matches."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from fencekernel.detect.sigma.load import LIMIT_TESTS, Correlation, Rule
from fencekernel.model.finding import Finding

_MAX_GROUPS = 4096
_MAX_COUNTED = 100_000


class Hit(NamedTuple):
    """One match of a correlation's part, and the value that a `value_count` counts."""

    finding: Finding
    counted: Any = None


class Tracker:
    """Follows one correlation rule. `feed` yields the hits that together fulfil it."""

    def __init__(self, rule: Rule, correlation: Correlation) -> None:
        self.rule, self.correlation = rule, correlation
        self._steps: dict[object, dict[int, list[Hit]]] = {}
        self._windows: dict[object, deque[Hit]] = {}
        # "At least" is known the moment it is reached. Any other limit has to wait for the window's end.
        self._is_threshold = correlation.limits.keys() <= {"gt", "gte"}

    def feed(self, group: object, matched: list[Rule], hit: Hit) -> Iterator[list[Hit]]:
        for table in (self._steps, self._windows):
            if len(table) > _MAX_GROUPS:
                del table[next(iter(table))]
        if self.correlation.kind.startswith("temporal"):
            return self._follow(group, matched, hit)
        return self._count(group, hit)

    def _is_recent(self, earlier: Hit, hit: Hit) -> bool:
        return hit.finding.time - earlier.finding.time <= self.correlation.seconds

    def _follow(self, group: object, matched: list[Rule], hit: Hit) -> Iterator[list[Hit]]:
        steps = self._steps[group] = self._steps.pop(group, {})
        parts = self.rule.parts
        # Backwards, so that one event does not take two steps.
        for index in reversed([index for index, part in enumerate(parts) if part in matched]):
            if self.correlation.kind == "temporal" or index == 0:
                steps[index] = [hit]
            elif index - 1 in steps and self._is_recent(steps[index - 1][0], hit):
                steps[index] = [*steps[index - 1], hit]
        if self.correlation.kind == "temporal_ordered":
            if sequence := steps.pop(len(parts) - 1, None):
                yield sequence
        elif len(steps) == len(parts) and all(self._is_recent(step, hit) for (step,) in steps.values()):
            yield [steps[index][0] for index in range(len(parts))]

    def _holds(self, window: deque[Hit]) -> bool:
        values = {hit.counted for hit in window} - {None} if self.correlation.counted_field else window
        return all(LIMIT_TESTS[name](len(values), limit) for name, limit in self.correlation.limits.items())

    def _count(self, group: object, hit: Hit) -> Iterator[list[Hit]]:
        window = self._windows[group] = self._windows.pop(group, deque(maxlen=_MAX_COUNTED))
        if not self._is_threshold and window and not self._is_recent(window[0], hit):
            if self._holds(window):
                yield list(window)
            window.clear()
        while window and not self._is_recent(window[0], hit):
            window.popleft()
        window.append(hit)
        limits = self.correlation.limits.values()
        if self._is_threshold and len(window) >= min(limits) and self._holds(window):
            yield list(window)
            window.clear()

    def finish(self) -> Iterator[list[Hit]]:
        if not self._is_threshold:
            yield from (list(window) for window in self._windows.values() if window and self._holds(window))
        self._windows.clear()
