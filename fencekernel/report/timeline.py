"""Collects the processes and actions that each tool call caused, in bounded memory."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from fencekernel.model.attribution import AttributedEvent, Member
from fencekernel.model.finding import Step
from fencekernel.model.session import Session, ToolCall
from fencekernel.model.sink import Sink
from fencekernel.report import wording

MAX_PROCESSES = 200
_MAX_ACTIONS = 8
_VERBS = {"rename": "renamed to", "delete": "deleted", "link": "linked", "connect": "connected to"}


@dataclass
class ProcessNode:
    """A process in a call's tree, with the first few things that it did."""

    pid: int
    command: str
    note: str = ""
    reads: int = 0
    actions: dict[str, None] = field(default_factory=dict)
    more_actions: int = 0
    children: list["ProcessNode"] = field(default_factory=list)


@dataclass
class CallActivity:
    """The event counts, time span and process tree of one tool call."""

    kinds: Counter[str] = field(default_factory=Counter)
    first: float | None = None
    last: float = 0.0
    roots: list[ProcessNode] = field(default_factory=list)
    shown: int = 0
    hidden: int = 0
    nodes: WeakKeyDictionary[Member, ProcessNode | None] = field(default_factory=WeakKeyDictionary)

    def walk(self) -> Iterator[tuple[int, ProcessNode]]:
        pending = [(0, node) for node in reversed(self.roots)]
        while pending:
            depth, node = pending.pop()
            yield depth, node
            pending += [(depth + 1, child) for child in reversed(node.children)]


class Timeline(Sink):
    """Groups events by the tool call that caused them."""

    def __init__(self, *, masked: bool) -> None:
        self._masked = masked
        self._caused: dict[tuple[str, str | None], CallActivity] = {}

    def entries(self, session: Session) -> Iterator[tuple[ToolCall | None, CallActivity]]:
        """Yield each call in order, then None for the activity outside any call."""
        for call in (*session.calls.values(), None):
            yield call, self._caused.get((session.id, call.id if call else None)) or CallActivity()

    def event(self, attributed: AttributedEvent) -> None:
        event, member = attributed.event, attributed.member
        key = (attributed.session, attributed.call_id)
        caused = self._caused.get(key) or self._caused.setdefault(key, CallActivity())
        caused.kinds[event.kind] += 1
        caused.first, caused.last = min(caused.first or event.time, event.time), max(caused.last, event.time)
        node = caused.nodes[member] if member in caused.nodes else self._node(caused, member)
        if node is None:
            return
        if event.kind == "exec" and event.argv:
            node.command = self._command(member)
        elif event.kind == "open" and event.access == "read" and event.outcome == "ok":
            node.reads += 1
        elif action := _action(attributed):
            if len(node.actions) < _MAX_ACTIONS:
                node.actions[action] = None
            elif action not in node.actions:
                node.more_actions += 1

    def _command(self, member: Member) -> str:
        is_fork = member.parent is not None and member.parent.argv is member.argv
        is_wrapper = member.call_basis == "command" or is_fork
        step = Step(member.pid, member.exe, member.argv)
        return wording.describe_step(step, masked=self._masked, is_wrapper=is_wrapper)

    def _node(self, caused: CallActivity, member: Member) -> ProcessNode | None:
        if caused.shown >= MAX_PROCESSES:
            caused.hidden += 1
            caused.nodes[member] = None
            return None
        node = ProcessNode(member.pid, self._command(member))
        if member.parent is None and member.adopted_by:
            node.note = f"parent not seen; {member.confidence} confidence"
        ancestor = member.parent
        while ancestor and not caused.nodes.get(ancestor):
            ancestor = ancestor.parent
        parent = caused.nodes[ancestor] if ancestor else None
        (parent.children if parent else caused.roots).append(node)
        caused.shown += 1
        caused.nodes[member] = node
        return node


def _action(attributed: AttributedEvent) -> str | None:
    event = attributed.event
    subject = event.target or event.path or event.destination
    if event.outcome in ("denied", "would-deny"):
        return f"{event.outcome}: {event.syscall or event.kind} {subject or ''}".strip()
    if not subject or subject.startswith(("/dev/", "/proc/self/")):
        return None
    if event.outcome == "failed" and (event.kind != "connect" or subject.startswith("unix:")):
        return None
    if event.source == "dns":
        return f"looked up {subject}"
    verb = "wrote" if event.writes else _VERBS.get(event.kind)
    return f"{'tried to connect to' if event.outcome == 'failed' else verb} {subject}" if verb else None
