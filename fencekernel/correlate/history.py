"""Walks back through a log from where an agent was recognised to where it started."""

from collections.abc import Iterator
from typing import NamedTuple

from fencekernel.agents.behaviour import AgentBehaviour
from fencekernel.correlate.locate import Location
from fencekernel.model.event import Event
from fencekernel.model.gap import Gap
from fencekernel.telemetry.audit.assemble import Assembler
from fencekernel.telemetry.audit.decode import decode
from fencekernel.telemetry.audit.index import LogIndex

MAX_LAUNCHERS = 3


class Anchor(NamedTuple):
    """The event at which a process becomes the agent. It is the process's own, or else its child's."""

    location: Location
    pid: int
    event: Event
    position: int

    @property
    def exe(self) -> str | None:
        return self.location.candidate.exe or (
            self.event.actor.exe if self.event.actor.pid == self.pid else None
        )


def _earlier_events(
    log: LogIndex, start: int, before: Event, pid: int, *, children: bool
) -> Iterator[tuple[int, Event]]:
    """Yield the events of `pid`, from `before` backwards to the last boot."""
    needle = b"pid=%d " % pid if children else b" pid=%d " % pid
    for position in range(start, -1, -1):
        block = log[position]
        if needle not in block.data and b"type=SYSTEM_BOOT" not in block.data:
            continue
        assembler = Assembler()
        items = assembler.feed(block)
        # The last event's records may go on in the next block.
        following = log[position + 1] if position + 1 < len(log) else block._replace(data=b"\n")
        items += assembler.feed(
            following._replace(data=following.data[: following.data.rfind(b"\n", 0, 1 << 16)] or b"\n")
        )
        for item in reversed(items + assembler.flush()):
            if isinstance(item, Gap):
                if item.kind == "reboot" and item.node == before.node and (item.time or 0) < before.time:
                    return
            elif needle in item or b"type=SYSTEM_BOOT" in item[:300]:
                event = decode(item)
                if event is None or event.node != before.node or event.time > before.time:
                    continue
                if event.record == "SYSTEM_BOOT":
                    return
                if event.actor.ppid is not None and pid in (
                    event.actor.pid,
                    event.actor.ppid if children else None,
                ):
                    yield position, event


def _start_of(log: LogIndex, anchor: Anchor, *, whole_life: bool) -> Anchor:
    """Return the first event of the process as its present program, or of its whole life."""
    latest = anchor.event if anchor.event.actor.pid == anchor.pid else None
    for position, event in _earlier_events(log, anchor.position, anchor.event, anchor.pid, children=True):
        if event.actor.ses != anchor.event.actor.ses and not whole_life:
            break
        if event.actor.pid == anchor.pid:
            if latest and (event.kind == "exit" or latest.actor.ppid not in (1, event.actor.ppid)):
                break
            if (
                latest
                and not whole_life
                and event.actor.exe != (latest.actor.exe or "").removesuffix(" (deleted)")
            ):
                break
            latest = event
        elif latest and latest.kind == "exec" and latest.outcome == "ok" and event.time <= latest.time:
            # A child from before that exec proves nothing; only the process's own records go further.
            continue
        anchor = anchor._replace(event=event, position=position)
    return anchor


def find_anchor(log: LogIndex, location: Location, behaviour: AgentBehaviour | None) -> Anchor:
    candidate = location.candidate
    anchor = Anchor(location, candidate.process.pid, candidate.event, candidate.position)
    if location.is_forced:
        return _start_of(log, anchor, whole_life=True)
    anchor = _start_of(log, anchor, whole_life=False)
    # npm's `codex` and `gemini` are scripts that start the real agent as a child.
    for _ in range(MAX_LAUNCHERS if behaviour else 0):
        ppid = anchor.event.actor.ppid if anchor.event.actor.pid == anchor.pid else None
        earlier = (
            _earlier_events(log, anchor.position, anchor.event, ppid, children=False)
            if ppid and ppid > 1
            else iter(())
        )
        near = (
            found for found in earlier if found[1].kind == "exec" or found[1].time < anchor.event.time - 300
        )
        position, event = next((found for found in near if found[1].outcome == "ok"), (0, None))
        if not (
            behaviour
            and event
            and ppid
            and event.actor.ses == anchor.event.actor.ses
            and behaviour.is_program(event.actor.exe, event.argv or ())
        ):
            break
        anchor = Anchor(location, ppid, event, position)
    return _before_env(log, anchor)


def is_shebang_of(earlier: Event, later: Event) -> bool:
    """A script that starts with `#!/usr/bin/env node` is the agent from its own exec, before node's."""
    script = (later.argv or [])[1:2]
    is_env = (earlier.argv or [""])[0].endswith("/env")
    return bool(script and is_env and earlier.path and earlier.path.endswith(script[0].lstrip("./")))


def _before_env(log: LogIndex, anchor: Anchor) -> Anchor:
    if (anchor.event.argv or [])[1:2] and anchor.event.actor.pid == anchor.pid:
        for position, event in _earlier_events(
            log, anchor.position, anchor.event, anchor.pid, children=False
        ):
            if event.argv and event.id != anchor.event.id:
                return (
                    anchor._replace(event=event, position=position)
                    if is_shebang_of(event, anchor.event)
                    else anchor
                )
    return anchor
