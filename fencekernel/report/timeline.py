"""Collects the processes and actions that each tool call caused, in bounded memory."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from fencekernel.model.attribution import AttributedEvent, Member, weaker
from fencekernel.model.finding import Finding, Step
from fencekernel.model.session import Session, ToolCall
from fencekernel.model.sink import Sink
from fencekernel.report import wording

MAX_PROCESSES = 200
_MAX_ACTIONS = 8
_SHOWN_KINDS = ("rename", "delete", "link", "connect")


@dataclass
class ProcessNode:
    """A process in a call's tree, with the first few things that it did."""

    pid: int
    command: str
    note: str = ""
    # When it was first seen, which tells it from an earlier process with the same pid.
    since: float = 0.0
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


class TreeLine(NamedTuple):
    """A process in a call's tree, with its findings, and its actions that no finding already tells of."""

    depth: int
    node: ProcessNode
    # Positions in the list of findings that was given.
    flagged: list[int]
    actions: list[str]


def tree_lines(caused: CallActivity, findings: Sequence[Finding]) -> list[TreeLine]:
    """Return a call's tree, with each of the call's `findings` under the process that it is about."""
    lines = [TreeLine(depth, node, [], list(node.actions)) for depth, node in caused.walk()]
    by_pid: dict[int, list[TreeLine]] = {}
    for line in sorted(lines, key=lambda line: line.node.since):
        by_pid.setdefault(line.node.pid, []).append(line)
    for number, finding in sorted(enumerate(findings), key=lambda pair: pair[1].time):
        if finding.chain and (same := by_pid.get(finding.chain[-1].pid)):
            line = next((line for line in reversed(same) if line.node.since <= finding.time), same[0])
            line.flagged.append(number)
            told = f"{finding.action} {finding.resource}"
            line.actions[:] = [text for text in line.actions if text.partition(" (")[0] != told]
    return lines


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
        elif action := _action(attributed, masked=self._masked):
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
        node = ProcessNode(member.pid, self._command(member), since=member.started)
        # As in a finding, a call that was inferred lowers the confidence.
        confidence = weaker(member.confidence, "medium" if member.call_basis == "pid-order" else "high")
        notes = ["parent not seen"] if member.parent is None and member.adopted_by else []
        notes += [f"{confidence} confidence"] if notes or confidence != "high" else []
        node.note = "; ".join(notes)
        ancestor = member.parent
        while ancestor and not caused.nodes.get(ancestor):
            ancestor = ancestor.parent
        parent = caused.nodes[ancestor] if ancestor else None
        (parent.children if parent else caused.roots).append(node)
        caused.shown += 1
        caused.nodes[member] = node
        return node


def _action(attributed: AttributedEvent, *, masked: bool) -> str | None:
    event = attributed.event
    subject = event.target or event.path or event.destination
    if event.outcome not in ("denied", "would-deny"):
        if not subject or subject.startswith(("/dev/", "/proc/self/")):
            return None
        if event.outcome == "failed" and (event.kind != "connect" or subject.startswith("unix:")):
            return None
        if not (event.writes or event.kind in _SHOWN_KINDS):
            return None
    return wording.describe_event(event, masked=masked)
