"""Checks each call against the policy of the moment. Inside a run, it asks the user for what is missing."""

import time
from contextlib import closing, suppress

from fencekernel.agents.tools import ToolRequest
from fencekernel.gate.checker import Checker, Verdict
from fencekernel.gate.in_force import PolicySource
from fencekernel.model.paths import ask_socket
from fencekernel.policy.network import parse_destination
from fencekernel.policy.suggest import how_to_ask, network_entry
from fencekernel.text.display import printable, shorten
from fencekernel.text.masking import mask

# Below the time after which the hook gives up.
HOLD_SECONDS = 30.0
_MAX_ASKED = 5


class LiveChecker:
    """What the hook, the MCP proxy and `Guard` check with. With `asks` false, it holds no call."""

    def __init__(self, source: PolicySource, home: str, state: str, *, asks: bool = True) -> None:
        self.source, self._home, self._state, self._asks = source, home, state, asks

    def checker(self) -> Checker:
        return Checker(self.source.current(), self._home, self._state)

    def check(self, request: ToolRequest) -> Verdict:
        checker = self.checker()
        verdict = checker.check(request)
        if verdict.answer == "ask" and self._asks and self.source.run and checker.misses:
            deadline = time.monotonic() + HOLD_SECONDS
            call = mask(shorten(f"{request.tool} {'; '.join(request.commands)}".strip(), 300))
            # Each is asked even after a no, so that the user sees all that the call needs.
            if [miss for miss in list(checker.misses)[:_MAX_ASKED] if self._ask(*miss, call, deadline)]:
                checker = self.checker()
                verdict = checker.check(request)
        return self.with_advice(verdict, checker)

    def with_advice(self, verdict: Verdict, checker: Checker) -> Verdict:
        """Add to a verdict how the user can grant the first thing that it lacks."""
        if not (verdict.answer == "ask" and self.source.subject and checker.misses):
            return verdict
        action, target = next(iter(checker.misses))
        destination = parse_destination(target) if action == "connect" else None
        advice = how_to_ask(
            self.source.subject,
            action,
            network_entry(destination) if destination else target,
            needs_trust=bool(destination and not destination.is_public),
            sudo=not self.source.run,
        )
        return verdict._replace(reason=f"{verdict.reason}. {printable(shorten(mask(advice), 1000))}")

    def _ask(self, action: str, target: str, call: str, deadline: float) -> bool:
        # Only a call that is refused pays for importing `socket`.
        from fencekernel.system.channel import Channel

        seconds = max(deadline - time.monotonic(), 0)
        with (
            suppress(OSError, EOFError),
            closing(Channel.connect(ask_socket(str(self.source.run)))) as channel,
        ):
            channel.link.settimeout(seconds + 2)
            channel.send({"action": action, "target": target[:2000], "call": call, "seconds": seconds})
            return channel.receive().get("is_granted") is True
        return False
