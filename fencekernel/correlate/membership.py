"""Decides whether a process is the agent's, and on what basis."""

from typing import NamedTuple
from weakref import WeakSet

from fencekernel.agents.programs import is_one_of
from fencekernel.correlate.processes import Process, ProcessTable
from fencekernel.model.attribution import Basis, Confidence
from fencekernel.model.event import Actor
from fencekernel.model.labels import base_label
from fencekernel.model.paths import is_within

# With no LOGIN record to show whose an audit session is, a pid must follow a known one this closely.
_MAX_PID_STEP = 64


class Adoption(NamedTuple):
    """The evidence that ties a process to a family when its ancestry does not."""

    basis: Basis
    confidence: Confidence


class Family:
    """The processes that descend from one run of an agent.

    Ancestry breaks at an orphan, and at a subshell that left no record. Such a process can still be adopted
    by a mark (the root's label, cgroup or audit session), as long as no outsider has been seen with it.
    """

    def __init__(
        self, root: Process, table: ProcessTable, confidence: Confidence, *, since: int | None = None
    ) -> None:
        self.root, self.table, self.confidence = root, table, confidence
        # Children from before the agent's own exec are its launcher's.
        self._since = table.order if since is None else since
        self._wraps = table.wraps
        self._outsiders: WeakSet[Process] = WeakSet()
        self._descendants: WeakSet[Process] = WeakSet([root])
        self._adopted: WeakSet[Process] = WeakSet()
        self._marks: dict[Basis, object] = {}
        self._shared: set[Basis] = set()
        root.kept = True
        self.note_marks(root.actor or Actor(ses=root.ses, label=root.first_label))
        for process in list(table.by_pid.values()):
            if process.actor:
                self.may_include(process)

    def note_marks(self, actor: Actor) -> None:
        label = None if actor.label == "unconfined" or ":" in (actor.label or "") else actor.label
        label = base_label(label) or None
        marks: dict[Basis, object] = {"label": label, "cgroup": actor.cgroup, "audit-session": actor.ses}
        self._marks = {basis: mark for basis, mark in marks.items() if mark is not None}
        # `strongest_basis`'s last answer. A process's events come in runs.
        self._last_basis: tuple[Actor, Basis | None] | None = None

    def exclusive_mark(self, basis: Basis) -> object:
        """Return the root's mark of this kind, unless an outsider has been seen with it."""
        return None if basis in self._shared else self._marks.get(basis)

    def _common_marks(self, actor: Actor) -> list[Basis]:
        theirs = {"label": base_label(actor.label), "cgroup": actor.cgroup, "audit-session": actor.ses}
        return [basis for basis, mark in self._marks.items() if theirs[basis] == mark]

    def strongest_basis(self, actor: Actor) -> Basis | None:
        if self._last_basis is None or self._last_basis[0] is not actor:
            exclusive = (basis for basis in self._common_marks(actor) if basis not in self._shared)
            self._last_basis = actor, next(exclusive, None)
        return self._last_basis[1]

    def is_known_outsider(self, process: Process) -> bool:
        return process in self._outsiders

    def is_descendant(self, process: Process) -> bool:
        if process in self._descendants:
            return True
        child = process
        for ancestor in process.ancestors():
            if ancestor in self._descendants and (ancestor is not self.root or child.order > self._since):
                self._descendants.add(process)
                process.kept = True
                return True
            child = ancestor
        return False

    def claims(self, process: Process, workspace: str | None) -> bool:
        """Return whether `process` is the agent's by more than a guess."""
        if process in self._descendants:
            return True
        if not self.may_include(process):
            return False
        if self.is_descendant(process) or process in self._adopted:
            return True
        if not self._has_adopted_ancestor(process):
            adoption = self.adopt(process, workspace)
            if adoption is None or adoption.confidence == "low":
                return False
        self._adopted.add(process)
        return True

    def disown(self, process: Process) -> None:
        """Record that `process` was started from outside, unless it is seen to descend from a member."""
        if not self.is_descendant(process) and not self._has_adopted_ancestor(process):
            self._outsiders.add(process)

    def _has_adopted_ancestor(self, process: Process) -> bool:
        return any(ancestor in self._adopted for ancestor in process.ancestors())

    def may_include(self, process: Process) -> bool:
        """Return whether `process` may be the agent's. If not, its marks no longer identify the family."""
        if process in self._descendants:
            return True
        if process not in self._outsiders:
            if self.is_descendant(process) or not self._started_outside(process):
                return True
            self._outsiders.add(process)
        # The shell that started the agent shares its audit session, but does not count: it only waits.
        if process.actor and process not in self.root.ancestors():
            self._shared.update(self._common_marks(process.actor))
            self._last_basis = None
        return False

    def _started_outside(self, process: Process) -> bool:
        root, chain = self.root, process.lineage()
        if root in chain:
            return False
        top = chain[-1]
        if any(above in self._outsiders or above.logged_in for above in chain) or top is root.lineage()[-1]:
            return True
        if top.actor is None and top.ses is None and process.actor is None:
            # An AppArmor record alone gives only the label.
            return (base_label(top.first_label) or None) != self._marks.get("label")
        label = self._marks.get("label")
        if top.ses != root.ses or (label and base_label(top.first_label) != label):
            return True
        if top.first_time < root.first_time or (top.pid < root.pid and self.table.wraps == self._wraps):
            return True
        # Another run of the same agent, unless only ours can be in this audit session.
        if root.logged_in or not root.actor:
            return False
        is_rerun = any(above.actor and above.exe == root.exe and above.birth_seen for above in chain[-2:])
        # The agent's own commands run shells and interpreters too.
        return is_rerun and not is_one_of(root.exe, "shells", "interpreters")

    def adopt(self, process: Process, workspace: str | None) -> Adoption | None:
        """Return the evidence, if any, for a possible member that does not visibly descend from the root."""
        actor = process.actor or Actor(label=process.first_label)
        basis = self.strongest_basis(actor)
        if basis and self.root.logged_in and self.exclusive_mark("audit-session") == actor.ses:
            return Adoption(basis, "high")
        if self.root in process.ancestors():
            return None
        unshared = [above for above in process.ancestors() if above not in self.root.lineage()]
        top = unshared[-1] if unshared else process
        earlier = self.table.born_before(top)
        is_new = bool(earlier) and (earlier[0] is self.root or earlier[0].order > self._since)
        if basis and (basis != "audit-session" or (is_new and top.pid - earlier[0].pid < _MAX_PID_STEP)):
            return Adoption(basis, "medium")
        if self.root.actor and actor.uid != self.root.actor.uid:
            return None
        if basis and top.actor:
            return Adoption("heuristic", "low")
        # A guess: it started among the family's processes, in one of their folders or where daemons go.
        relatives = [other for other in earlier if self.is_descendant(other) or other.kept]
        cwd, folders = top.first_cwd or "/", ("/", "/tmp", *(other.first_cwd for other in relatives))
        is_familiar = cwd in folders or is_within(cwd, workspace or "/")
        return Adoption("heuristic", "low") if is_new and relatives and is_familiar else None
