"""One way that a secret can have travelled."""

from typing import NamedTuple, TypeVar

from fencekernel.agents.programs import base_name, script_of
from fencekernel.model.attribution import AttributedEvent, Confidence, Member, weaker
from fencekernel.model.event import Event
from fencekernel.model.finding import FlowStep

# A longer flow loses steps from its middle.
MAX_STEPS = 12


class Flow(NamedTuple):
    """A secret, and its steps so far."""

    steps: tuple[FlowStep, ...]
    events: tuple[Event, ...]
    # It is the project's own, a settings file, an environment or one that the operator has opened.
    is_minor: bool
    # How many programs on the way may only have used it, unlike `cat`, `tar` or `curl`, which pass it on.
    uses: int = 0
    # Each program on the way prints what it reads.
    is_printed: bool = False
    confidence: Confidence = "medium"
    # The domains that the secret is meant for.
    own_domains: tuple[str, ...] = ()

    @property
    def secret(self) -> str:
        return self.steps[0].resource

    @property
    def is_faint(self) -> bool:
        """Whether it is a minor secret that a program has used. Ordinary work is full of these."""
        return self.is_minor and self.uses > 0

    @property
    def weight(self) -> tuple[bool, int, bool, int]:
        """Of two flows, the greater is the better lead. In a folder, caches lie deeper than keys."""
        return not self.is_minor, -self.uses, self.is_printed, -self.secret.count("/")

    def used(self) -> "Flow":
        return self._replace(uses=self.uses + 1, is_printed=False)

    def then(self, by: AttributedEvent, action: str, resource: str) -> "Flow":
        """Return the flow with one more step, which this event shows."""
        is_logged = by.event.source == "log"
        step = FlowStep(
            None if is_logged else by.event.id, by.call_id, action, resource, program_of(by.member)
        )
        events = self.events if is_logged else _shortened((*self.events, by.event))
        confidence = weaker(self.confidence, by.confidence)
        return self._replace(steps=_shortened((*self.steps, step)), events=events, confidence=confidence)

    def passed_to(self, receiver: Member) -> "Flow":
        """Return the flow with the step into another process, which no event shows."""
        call, name = receiver.call.id if receiver.call else None, program_of(receiver)
        step = FlowStep(None, call, "can have passed it to", f"{name} (pid {receiver.pid})")
        return self._replace(steps=_shortened((*self.steps, step)))


_Item = TypeVar("_Item")


def _shortened(items: tuple[_Item, ...]) -> tuple[_Item, ...]:
    return items if len(items) <= MAX_STEPS else items[: MAX_STEPS // 2] + items[-MAX_STEPS // 2 :]


def program_of(member: Member) -> str | None:
    script = script_of(member.exe, member.argv)
    name = base_name(member.argv[0] if member.argv and not script else member.exe)
    return f"{name} {script.rpartition('/')[2][:60]}" if script else name or None
