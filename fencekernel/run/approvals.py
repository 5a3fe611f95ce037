"""Queues a run's requests for `approve`, folds their repeats, and answers the processes that wait."""

import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from fencekernel.model.errors import InputError
from fencekernel.model.json_values import JsonObject
from fencekernel.policy.decide import Action, Decision, decide
from fencekernel.policy.generalise import as_pattern, enclosing_pattern
from fencekernel.policy.model import Policy
from fencekernel.policy.network import parse_destination
from fencekernel.policy.suggest import network_entry

MAX_PENDING, _MAX_WAITERS = 32, 256
# A request is shown only after this time, in which its repeats and its tool call arrive.
SETTLE_SECONDS = 1.0
# After a rejection, a program's retries are not new requests.
MUTE_SECONDS = 60.0


class Waiter(NamedTuple):
    """A process whose request is held, with the function that answers it."""

    target: str
    deadline: float
    answer: Callable[[bool], None]


@dataclass
class PendingRequest:
    """Something that was refused, and that a grant would allow."""

    id: int
    action: str
    target: str
    # What a grant would name: for this one use, and for the work that it is part of.
    exact: str
    wide: str
    # `reason`, `process`, `call`, and `is_claimed` if those are the word of a process in the run.
    about: JsonObject
    first: float
    count: int = 1
    waiters: list[Waiter] = field(default_factory=list)


def _decision(policy: Policy, action: str, target: str) -> Decision | None:
    """Return None for a target that no user's grant could name."""
    if action == "connect":
        destination = parse_destination(target)
        return (
            decide(policy, "connect", target)
            if destination and destination.is_public and policy.network
            else None
        )
    is_valid = action in ("read", "write", "exec") and target[:1] == "/" and target.isprintable()
    return decide(policy, cast(Action, action), target) if is_valid else None


def _patterns(policy: Policy, action: str, target: str) -> tuple[str, str]:
    if action == "connect" and (destination := parse_destination(target)):
        return network_entry(destination), network_entry(destination)
    exact = as_pattern(target, policy.workspace, policy.home)
    exact += "." if exact.endswith("/") else ""
    if action == "exec":
        return exact, exact
    return exact, enclosing_pattern(target, policy.workspace, policy.home, writing=action == "write")


class Approvals:
    """The requests that nobody has answered yet. A refused one stays, for an `approve` that starts later."""

    def __init__(self, policy: Policy, clock: Callable[[], float] = time.monotonic) -> None:
        self._policy, self._clock, self._numbers = policy, clock, itertools.count(1)
        self._pending: dict[tuple[str, str], PendingRequest] = {}
        self._muted: dict[tuple[str, str], float] = {}
        # Requests that were dropped from a full queue, since that was last reported.
        self._dropped = 0

    def add(self, action: str, target: str, about: JsonObject, waiter: Waiter | None = None) -> bool | None:
        """Queue a request. Return its answer, or None if `waiter` is held and will be answered later."""
        decision = None
        with suppress(InputError, ValueError):
            decision = _decision(self._policy, action, target)
        if decision is None or decision.allowed or decision.origin:
            return bool(decision and decision.allowed)
        now, (exact, wide) = self._clock(), _patterns(self._policy, action, target)
        if self._muted.get((action, wide), 0) > now:
            return False
        if request := self._pending.get((action, wide)):
            request.count += 1
        else:
            about = about | {"reason": decision.reason}
            request = PendingRequest(next(self._numbers), action, target, exact, wide, about, now)
            self._pending[action, wide] = request
        self._forget_late(now)
        is_held = (
            waiter is not None and sum(len(one.waiters) for one in self._pending.values()) < _MAX_WAITERS
        )
        if waiter and is_held:
            request.waiters.append(waiter)
        if len(self._pending) > MAX_PENDING:
            self._dropped += 1
            oldest = min(self._pending.values(), key=lambda one: (bool(one.waiters), one.id))
            self._close(oldest)
        return None if is_held else False

    def describe(self, target: str, about: JsonObject) -> None:
        for request in self._pending.values():
            if request.target == target:
                request.about |= about

    def _forget_late(self, now: float) -> None:
        for request in self._pending.values():
            request.waiters = [waiter for waiter in request.waiters if waiter.deadline > now]

    def _is_allowed(self, action: str, target: str) -> bool:
        return decide(self._policy, cast(Action, action), target).allowed

    def _close(self, request: PendingRequest) -> None:
        del self._pending[request.action, request.wide]
        for waiter in request.waiters:
            waiter.answer(self._is_allowed(request.action, waiter.target))

    def use(self, policy: Policy) -> None:
        """Take a new policy, and release what it allows."""
        self._policy = policy
        for request in list(self._pending.values()):
            if self._is_allowed(request.action, request.target):
                self._close(request)

    def reject(self, number: int) -> None:
        now = self._clock()
        for request in [one for one in self._pending.values() if one.id == number]:
            self._muted = {key: until for key, until in self._muted.items() if until > now}
            self._muted[request.action, request.wide] = now + MUTE_SECONDS
            self._close(request)

    def refuse_waiters(self) -> None:
        """Answer no to all that wait, since nobody is there any more."""
        for request in self._pending.values():
            while request.waiters:
                request.waiters.pop().answer(False)

    def next(self) -> JsonObject:
        """Return the request to show, of those that are held if any is, and the counts of the others."""
        now = self._clock()
        self._forget_late(now)
        settled = [one for one in self._pending.values() if now - one.first >= SETTLE_SECONDS]
        request = min(settled, key=lambda one: (not one.waiters, one.id), default=None)
        if request is None:
            return {}
        dropped, self._dropped = self._dropped, 0
        shown = {key: getattr(request, key) for key in ("id", "action", "target", "exact", "wide", "count")}
        held = max((waiter.deadline - now for waiter in request.waiters), default=0)
        counts = {
            "age": now - request.first,
            "held": held,
            "others": len(self._pending) - 1,
            "dropped": dropped,
        }
        return request.about | shown | counts
