"""The interface through which the results of an analysis go to reports, recordings and live output."""

from collections.abc import Callable, Iterable
from typing import Literal

from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.capabilities import CapabilitySet
from fencekernel.model.finding import Finding
from fencekernel.model.gap import Gap
from fencekernel.model.report import SessionSummary

# "stopped" means that watching ended before the session did.
Ending = Literal["ended", "stopped"]


class Sink:
    """Receives results as they arise. A subclass overrides only what it needs."""

    def stored_capabilities(self) -> Iterable[CapabilitySet]:
        """Return what the sessions that it has stored used. Called before a session's first event."""
        return ()

    def session_started(self, summary: SessionSummary) -> None:
        """Called before the session's first event. `summary` keeps changing until the session ends."""

    def event(self, attributed: AttributedEvent) -> None:
        """Called with each event of the session, in order."""

    def finding(self, finding: Finding) -> None:
        """Called when a finding is new, and again if it becomes more severe."""

    def gap(self, gap: Gap) -> None:
        """Called when a live session does something that cannot be seen."""

    def session_ended(self, summary: SessionSummary, ending: Ending) -> None:
        """Called once `summary` has its final findings and gaps."""

    def flush(self, now: float) -> None:
        """Called regularly during live watching, with the monotonic time."""


class EventCallback(Sink):
    """Passes each event to a function."""

    def __init__(self, callback: Callable[[AttributedEvent], object]) -> None:
        self._callback = callback

    def event(self, attributed: AttributedEvent) -> None:
        self._callback(attributed)
