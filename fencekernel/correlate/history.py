"""Walks back through a log from where an agent was recognised to where it started."""

from collections.abc import Iterator
from typing import NamedTuple

from fencekernel.agents.behaviour import AgentBehaviour
from fencekernel.correlate.locate import Location
from fencekernel.correlate.processes import program_path
from fencekernel.model.event import Event
from fencekernel.model.gap import Gap
from fencekernel.telemetry.audit.assemble import Assembler
from fencekernel.telemetry.audit.index import LogIndex

MAX_LAUNCHERS = 3
_STRADDLING_EVENTS = 64


class Anchor(NamedTuple):
    """The event at which a process becomes the agent. It is the process's own, or else its child's."""

    location: Location
    pid: int
    event: Event
    position: int

    @property
    def exe(self) -> str | None:
        actor = self.event.actor
        return self.location.candidate.exe or (actor.exe if actor.pid == self.pid else None)


def _earlier_events(log: LogIndex, anchor: Anchor, pid: int, *, children: bool) -> Iterator[Anchor]:
    """Yield an anchor at each event of `pid` (and its `children`), from `anchor` back to the last boot."""
    before = anchor.event
    needle = b"pid=%d " % pid if children else b" pid=%d " % pid
    for position in range(anchor.position, -1, -1):
        outline = log.outline(position)
        if needle.lstrip() not in outline and b"SYSTEM_BOOT " not in outline:
            continue
        assembler = Assembler()
        items = assembler.feed_parsed(log.parsed(position))
        # The last event's records may go on in the next block.
        if position + 1 < len(log):
            following = log.parsed(position + 1)
            items += assembler.feed_parsed(following._replace(runs=following.runs[:_STRADDLING_EVENTS]))
        for item in reversed(items + assembler.flush()):
            if isinstance(item, Gap):
                if item.kind == "reboot" and item.node == before.node and (item.time or 0) < before.time:
                    return
            elif needle in item or b"type=SYSTEM_BOOT" in item[:300]:
                event = log.decode(item, None)
                if event is None or event.node != before.node or event.time > before.time:
                    continue
                if event.record == "SYSTEM_BOOT":
                    return
                actor = event.actor
                if actor.ppid is not None and (actor.pid == pid or (children and actor.ppid == pid)):
                    yield Anchor(anchor.location, pid, event, position)


def _start_of(log: LogIndex, anchor: Anchor, *, whole_life: bool) -> Anchor:
    """Return the first event of the process as its present program, or of its whole life."""
    latest = anchor.event if anchor.event.actor.pid == anchor.pid else None
    for earlier in _earlier_events(log, anchor, anchor.pid, children=True):
        event = earlier.event
        if event.actor.ses != anchor.event.actor.ses and not whole_life:
            break
        if event.actor.pid == anchor.pid:
            if latest and (event.kind == "exit" or latest.actor.ppid not in (1, event.actor.ppid)):
                break
            if latest and not whole_life and event.actor.exe != program_path(latest.actor):
                break
            latest = event
        elif latest and latest.kind == "exec" and latest.outcome == "ok" and event.time <= latest.time:
            # A child from before that exec proves nothing; only the process's own records go further.
            continue
        anchor = earlier
    return anchor


def find_anchor(log: LogIndex, location: Location, behaviour: AgentBehaviour | None) -> Anchor:
    """Return the event at which the located agent, or the launcher above it, started."""
    candidate = location.candidate
    anchor = Anchor(location, candidate.process.pid, candidate.event, candidate.position)
    if location.is_forced:
        return _start_of(log, anchor, whole_life=True)
    anchor = _start_of(log, anchor, whole_life=False)
    # npm's `codex` and `gemini` are scripts that start the real agent as a child.
    for _ in range(MAX_LAUNCHERS):
        if not (behaviour and (launcher := _launcher_of(log, anchor, behaviour))):
            break
        anchor = launcher
    return _before_env(log, anchor)


def _launcher_of(log: LogIndex, anchor: Anchor, behaviour: AgentBehaviour) -> Anchor | None:
    """Return the start of the anchor's parent, if that also runs the agent's program."""
    child = anchor.event.actor
    if child.pid == anchor.pid and child.ppid and child.ppid > 1:
        for parent in _earlier_events(log, anchor, child.ppid, children=False):
            event, actor = parent.event, parent.event.actor
            if event.outcome == "ok" and (event.kind == "exec" or event.time < anchor.event.time - 300):
                is_agent = actor.ses == child.ses and behaviour.is_program(actor.exe, event.argv or ())
                return parent if is_agent else None
    return None


def is_shebang_of(earlier: Event, later: Event) -> bool:
    """Return whether `earlier` is the exec of a `#!/usr/bin/env` script that `later` interprets."""
    script = (later.argv or [])[1:2]
    is_env = (earlier.argv or [""])[0].endswith("/env")
    return bool(script and is_env and earlier.path and earlier.path.endswith(script[0].lstrip("./")))


def _before_env(log: LogIndex, anchor: Anchor) -> Anchor:
    """Go back one exec for a `#!/usr/bin/env node` script, which is the agent before node starts."""
    if (anchor.event.argv or [])[1:2] and anchor.event.actor.pid == anchor.pid:
        for earlier in _earlier_events(log, anchor, anchor.pid, children=False):
            if earlier.event.argv and earlier.event.id != anchor.event.id:
                return earlier if is_shebang_of(earlier.event, anchor.event) else anchor
    return anchor
