"""Follows the changes to a profile's policy, so that each event is judged by the policy of its time."""

from bisect import bisect_right
from collections.abc import Callable

from fencekernel.model.grant import Grant
from fencekernel.model.json_values import JsonObject
from fencekernel.model.run import PolicyChange, RunRecord
from fencekernel.policy.model import Policy


def change_in(notice: JsonObject, time: float) -> PolicyChange:
    given: JsonObject = {"target": "", "reason": "", "expires": None} | notice
    grant = Grant(**{name: given[name] for name in Grant._fields if name in given})
    return PolicyChange(time, notice["label"], notice.get("run"), grant, notice.get("policy", ""))


class PolicyHistory:
    """The grants that came and went under one run or installed profile. `load` takes a policy's digest."""

    def __init__(self, load: Callable[[str], Policy | None], run: RunRecord | None = None) -> None:
        self._load, self.run = load, run
        self.changes: list[PolicyChange] = []

    def _count_until(self, time: float) -> int:
        return bisect_right(self.changes, time, key=lambda change: change.time)

    def policy_at(self, time: float, base: Policy) -> Policy:
        count = self.changes and self._count_until(time)
        digest = self.changes[count - 1].policy if count else ""
        return (digest and self._load(digest)) or base

    def first_relevant(self, time: float) -> int:
        """Return the index of the first change that concerns a session which began at `time`."""
        index = 0 if self.run else self._count_until(time)
        while index and self.changes[index - 1].policy:
            index -= 1
        return index
