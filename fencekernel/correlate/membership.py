"""Decides whether a process is the agent's, and on what basis."""

from typing import NamedTuple
from weakref import WeakSet

from fencekernel.agents.programs import is_one_of
from fencekernel.correlate.processes import Process, ProcessTable
from fencekernel.model.attribution import Basis, Confidence
from fencekernel.model.event import Actor
from fencekernel.model.paths import is_within

# With no LOGIN record to vouch for an audit session, a pid must follow a known one this closely.
_NEAR = 64


class Adoption(NamedTuple):
    basis: Basis
    confidence: Confidence


class Family:
    """The processes that descend from one run of an agent.

    Ancestry breaks at an orphan, and at a subshell that left no record. A label, a cgroup or an audit session
    bridges the break, but only for as long as nobody outside the family has been seen with it.
    """

    def __init__(
        self, root: Process, table: ProcessTable, confidence: Confidence, *, since: int | None = None
    ) -> None:
        self.root, self.table, self.confidence = root, table, confidence
        # Children from before the agent's own exec are its launcher's.
        self._since = table.order if since is None else since
        self._lap = table.laps
        self._strangers: WeakSet[Process] = WeakSet()
        self._kin: WeakSet[Process] = WeakSet([root])
        self._adopted: WeakSet[Process] = WeakSet()
        self._marks: dict[Basis, object] = {}
        self._shared: set[Basis] = set()
        root.kept = True
        self.note_marks(root.actor or Actor(ses=root.ses, label=root.first_label))
        for process in list(table.by_pid.values()):
            if process.actor:
                self.screen(process)

    def note_marks(self, actor: Actor) -> None:
        label = None if actor.label == "unconfined" or ":" in (actor.label or "") else actor.label
        marks: tuple[tuple[Basis, object], ...] = (
            ("label", label),
            ("cgroup", actor.cgroup),
            ("audit-session", actor.ses),
        )
        self._marks = {basis: mark for basis, mark in marks if mark is not None}

    def exclusive_mark(self, basis: Basis) -> object:
        return None if basis in self._shared else self._marks.get(basis)

    def _common_marks(self, actor: Actor) -> list[Basis]:
        theirs = {
            "label": (actor.label or "").partition("//null-")[0],
            "cgroup": actor.cgroup,
            "audit-session": actor.ses,
        }
        return [basis for basis, mark in self._marks.items() if theirs[basis] == mark]

    def strongest_basis(self, actor: Actor) -> Basis | None:
        return next((basis for basis in self._common_marks(actor) if basis not in self._shared), None)

    def is_stranger(self, process: Process) -> bool:
        return process in self._strangers

    def is_descendant(self, process: Process) -> bool:
        if process in self._kin:
            return True
        child = process
        for ancestor in process.ancestors():
            if ancestor in self._kin and (ancestor is not self.root or child.order > self._since):
                self._kin.add(process)
                process.kept = True
                return True
            child = ancestor
        return False

    def claims(self, process: Process, workspace: str | None) -> bool:
        """Whether `process` is the agent's by more than a guess."""
        if not self.screen(process):
            return False
        if self.is_descendant(process) or process in self._adopted:
            return True
        if not any(each in self._adopted for each in process.ancestors()):
            adoption = self.adopt(process, workspace)
            if adoption is None or adoption.confidence == "low":
                return False
        self._adopted.add(process)
        return True

    def disown(self, process: Process) -> None:
        """`process` was started from outside, unless it is seen to descend from the root."""
        if not self.is_descendant(process) and not any(each in self._adopted for each in process.ancestors()):
            self._strangers.add(process)

    def top_of(self, process: Process) -> Process:
        """Return the last process up the chain, short of the root."""
        return [
            process,
            *(
                each
                for each in process.ancestors()
                if each is not self.root and each not in self.root.ancestors()
            ),
        ][-1]

    def screen(self, process: Process) -> bool:
        """Return whether `process` may be the agent's. One that cannot be spoils the marks that it shares."""
        if process in self._kin:
            return True
        if process not in self._strangers:
            if self.is_descendant(process) or not self._is_outsider(process):
                return True
            self._strangers.add(process)
        # The shell that started the agent shares its audit session, and is no rival while it only waits.
        if process.actor and process not in self.root.ancestors():
            self._shared.update(self._common_marks(process.actor))
        return False

    def _is_outsider(self, process: Process) -> bool:
        root, chain = self.root, [process, *process.ancestors()]
        if root in chain:
            return False
        top = chain[-1]
        if (
            any(each in self._strangers or each.logged_in for each in chain)
            or top is [root, *root.ancestors()][-1]
        ):
            return True
        if top.actor is None and top.ses is None and process.actor is None:
            # An AppArmor record alone gives only the label.
            return top.first_label != self._marks.get("label")
        label = self._marks.get("label")
        if top.ses != root.ses or (label and (top.first_label or "").partition("//null-")[0] != label):
            return True
        if top.first_time < root.first_time or (top.pid < root.pid and self.table.laps == self._lap):
            return True
        # Another run of the same agent, unless only ours can be in this audit session.
        return bool(
            not root.logged_in
            and root.actor
            and any(each.actor and each.actor.exe == root.actor.exe and each.fresh for each in chain[-2:])
            and not _is_common(root.actor)
        )

    def adopt(self, process: Process, workspace: str | None) -> Adoption | None:
        """Judge a process that passed the screen but does not visibly descend from the root."""
        actor = process.actor or Actor(label=process.first_label)
        basis, top = self.strongest_basis(actor), self.top_of(process)
        if basis and self.root.logged_in and self.exclusive_mark("audit-session") == actor.ses:
            return Adoption(basis, "high")
        if self.root in process.ancestors():
            return None
        earlier = self.table.born_before(top)
        is_new = bool(earlier) and (earlier[0] is self.root or earlier[0].order > self._since)
        if basis and (basis != "audit-session" or (is_new and top.pid - earlier[0].pid < _NEAR)):
            return Adoption(basis, "medium")
        if self.root.actor and actor.uid != self.root.actor.uid:
            return None
        if basis and top.actor:
            return Adoption("heuristic", "low")
        # A lead: born among the family's processes, and standing where they do or where a daemon goes.
        relatives = [each for each in earlier if self.is_descendant(each) or each.kept]
        cwd = top.first_cwd or "/"
        is_at_home = cwd in ("/", "/tmp", *(each.first_cwd for each in relatives)) or is_within(
            cwd, workspace or "/"
        )
        return Adoption("heuristic", "low") if is_new and relatives and is_at_home else None


def _is_common(actor: Actor) -> bool:
    """Whether the agent's executable is one that its own commands would run too."""
    return is_one_of(actor.exe, "shells", "interpreters")
