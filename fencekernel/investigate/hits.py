"""What a search looks for, and one event that it found."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from fencekernel.investigate.patterns import EventQuery
from fencekernel.model.codec import stored_members
from fencekernel.model.event import Event
from fencekernel.model.json_values import present
from fencekernel.report import wording
from fencekernel.text.display import printable, shorten
from fencekernel.text.masking import mask


@dataclass(frozen=True)
class Search:
    """The events that are wanted, and the sessions and calls that they must be of, if any."""

    events: EventQuery
    # The starts of their ids, or their keys in the index.
    sessions: tuple[str, ...] = ()
    calls: tuple[str, ...] = ()


class SearchHit(NamedTuple):
    """An event, with its session and tool call where it has them."""

    event: Event
    session: str | None = None
    agent: str | None = None
    call: str | None = None
    confidence: str | None = None
    # The session's key, in a store.
    key: str | None = None

    def json_line(self, *, masked: bool) -> str:
        known = {
            "session": self.session,
            "agent": self.agent,
            "tool_call": self.call,
            "confidence": self.confidence,
        }
        more = json.dumps(present(known))[1:-1]
        return f"{{{stored_members(self.event, masked=masked)}{', ' if more else ''}{more}}}"

    def cells(self, *, masked: bool) -> list[str]:
        """Return its user, process, action, session and call, ready to show."""
        actor = self.event.actor
        user = actor.user or ("?" if actor.uid is None else f"uid {actor.uid}")
        program = (actor.exe or actor.comm or "?").rpartition("/")[2]
        doubt = f" ({self.confidence} confidence)" if self.confidence not in (None, "high") else ""
        cells = (
            f"{user}@{self.event.node}" if self.event.node else user,
            f"{program}[{actor.pid}]",
            wording.describe_event(self.event, masked=masked),
            f"{self.session}{doubt}" if self.session else "no agent",
            self.call or ("no call" if self.session else ""),
        )
        return [printable(shorten(mask(cell) if masked else cell, 600)) for cell in cells]
