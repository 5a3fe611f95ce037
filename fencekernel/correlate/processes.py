"""Rebuilds one host's process tree from its events. It knows nothing of sessions.

The kernel reuses pids, so one pid can stand for several `Process` objects in turn.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from fencekernel.agents.programs import is_one_of, program_list
from fencekernel.model.event import Actor, Event
from fencekernel.model.labels import base_label

# Without exit records nothing says who has died, so past these sizes the least recently seen are dropped.
MAX_PROCESSES = 16_384
MAX_KEPT_PROCESSES = 65_536
_MAX_EXITED = 1024
# After a wrap the kernel starts again from 300, so a smaller pid is one of a new pid namespace.
_RESERVED_PIDS = 300
# Pids reach the log a little out of order, and threads take some without a trace.
_DISORDER, _NEIGHBOURHOOD, _MAX_PID_STEP = 64, 512, 4096
_MAX_CHAIN_LENGTH = 256
_MAX_SHELLS = 128


@dataclass(slots=True, eq=False, weakref_slot=True)
class Process:
    """One process, from its start to its exit."""

    pid: int
    parent: "Process | None"
    first_time: float
    # Its place among all processes, by first sight.
    order: int
    ses: int | None
    first_label: str | None
    # None until it has an event of its own: so far it is only someone's parent, or a fork's result.
    actor: Actor | None = None
    last_time: float = 0.0
    # The table's `wraps` and `order` when it was last seen.
    wraps: int = 0
    last_order: int = 0
    # Its start was seen, or nearly: `first_time` is about when its pid was handed out.
    birth_seen: bool = False
    forked: bool = False
    # Its parent was not logged, and is inferred from a command line that only a fork can have inherited.
    inferred: bool = False
    first_cwd: str | None = None
    logged_in: bool = False
    in_pid_namespace: bool = False
    exited: bool = False
    # It belongs to a family, so the table drops it last.
    kept: bool = False
    # Until then it is known to be alive, even if its pid appears to have been reused.
    alive_until: float = 0.0

    @property
    def exe(self) -> str | None:
        return self.actor.exe if self.actor else None

    @property
    def is_shell(self) -> bool:
        return is_one_of(self.exe, "shells")

    def lineage(self) -> list["Process"]:
        """Return the process and its ancestors, the nearest first."""
        return [self, *self.ancestors()]

    def ancestors(self) -> Iterator["Process"]:
        process = self.parent
        for _ in range(_MAX_CHAIN_LENGTH):
            if process is None:
                return
            yield process
            process = process.parent


class ProcessTable:
    """One host's processes by pid. It detects when a pid has been reused."""

    def __init__(self) -> None:
        self.by_pid: dict[int, Process] = {}
        self.wraps = 0
        self.order = 0
        self._newest_pid = 0
        self._saw_low_pid = False
        self._exited: deque[Process] = deque()
        self._prune_at = MAX_PROCESSES
        self._shells: deque[tuple[Process, bytes]] = deque(maxlen=_MAX_SHELLS)

    def observe(self, event: Event) -> Process | None:
        """Return the process behind `event`, and learn what the event says of others."""
        actor = event.actor
        if not actor.pid:
            return None
        process = self.by_pid.get(actor.pid)
        if actor.ppid is None and event.record != "LOGIN":
            # Only syscall records name the parent.
            label = base_label(actor.label)
            is_relabelled = process and process.actor and label and label != base_label(process.actor.label)
            if process is None or process.exited or is_relabelled:
                return self._add(actor.pid, None, event) if event.kind == "denial" else None
            return process
        has_changed = process and (process.actor is not actor or process.exited)
        if process is None or (has_changed and self._is_reused(process, event)):
            process = self._add(actor.pid, None, event)
        if process.actor is None:
            self._link_to_parent(process, event)
        if actor.ppid is not None:
            process.actor = actor
        self._mark_seen(process, event)
        if event.record == "LOGIN":
            process.ses, process.logged_in = actor.ses, True
        elif event.record != "URINGOP":
            process.ses = actor.ses
        if event.kind == "fork" and event.outcome == "ok" and event.result:
            self._note_fork(process, event.result, event)
        elif event.kind == "exec" and event.outcome == "ok" and is_one_of(actor.exe, "shells"):
            self._shells.append((process, _title(event)))
        elif event.kind == "exit":
            self._exit(process)
        return process

    def born_before(self, process: Process) -> list[Process]:
        """Return the few processes born just before it, going by their pids, the nearest first."""
        below = (self.by_pid.get(pid) for pid in range(process.pid - 1, process.pid - _NEIGHBOURHOOD, -1))
        # The lower pid was handed out first, but a quiet process is logged late.
        latest = process.first_time + 2
        older = (other for other in below if other and other.birth_seen and other.first_time <= latest)
        earlier = list(islice(older, 8))
        # A neighbour from before the pids wrapped is far older than the rest, and is followed by newer ones.
        return [
            neighbour
            for index, neighbour in enumerate(earlier)
            if all(neighbour.first_time > other.first_time - 5 for other in earlier[index:])
        ]

    def born_after(self, process: Process, since: float) -> Process | None:
        above = (self.by_pid.get(pid) for pid in range(process.pid + 1, process.pid + _NEIGHBOURHOOD))
        newer = (other for other in above if other and other.birth_seen and other.first_time >= since - 1)
        return next(newer, None)

    def _add(self, pid: int, parent: Process | None, event: Event, *, listed: bool = True) -> Process:
        self.order += 1
        process = Process(pid, parent, event.time, self.order, event.actor.ses, event.actor.label)
        self._mark_seen(process, event)
        process.first_cwd = event.cwd
        process.in_pid_namespace = bool(parent and parent.in_pid_namespace)
        if listed:
            self.by_pid[pid] = process
            if len(self.by_pid) > self._prune_at:
                self._prune()
        return process

    def _mark_seen(self, process: Process, event: Event) -> None:
        process.last_time = max(process.last_time, event.time)
        process.wraps, process.last_order = self.wraps, self.order

    def _link_to_parent(self, process: Process, event: Event) -> None:
        ppid = event.actor.ppid
        if not process.forked and ppid and ppid not in (1, process.pid):
            parent = self._parent(ppid, event)
            if process not in parent.lineage() and (parent.kept or not _is_subreaper(parent)):
                process.parent, process.in_pid_namespace = parent, parent.in_pid_namespace
                is_unlogged = parent.actor is None and parent.parent is None
                if is_unlogged and event.kind != "exec" and is_one_of(event.actor.exe, "shells"):
                    self._infer_subshell(parent, event)
            if process.first_time == event.time and (event.kind == "exec" or parent.actor):
                process.birth_seen = True
                self._note_new_pid(process.pid, trusted=event.kind == "exec")

    def _infer_subshell(self, subshell: Process, event: Event) -> None:
        """Find the parent of an unlogged subshell: its forks still have that shell's command line."""
        title = _title(event)
        shells = [
            shell
            for shell, theirs in self._shells
            if title and theirs == title and shell.ses == subshell.ses and not shell.exited
            if 0 < subshell.pid - shell.pid < _NEIGHBOURHOOD and shell.wraps == self.wraps
        ]
        # One agent's shells may all begin alike. If two agents' do, nothing tells them apart.
        if len({shell.parent for shell in shells}) == 1 and subshell not in shells[-1].ancestors():
            subshell.parent, subshell.inferred = shells[-1], True

    def _parent(self, ppid: int, event: Event) -> Process:
        parent = self.by_pid.get(ppid)
        is_long_dead = parent and parent.exited and event.time > parent.last_time + 1
        if parent is None or is_long_dead or self._may_be_reused(parent, event):
            return self._add(ppid, None, event)
        if parent.ses != event.actor.ses and event.record not in ("LOGIN", "URINGOP"):
            # A child is born into its parent's audit session, so this pid is not the parent that we know.
            return self._add(ppid, None, event, listed=False)
        self._mark_seen(parent, event)
        return parent

    def _may_be_reused(self, process: Process, event: Event) -> bool:
        """Return whether the pids wrapped while `process` was silent, so that its pid may be another's."""
        if process.forked or event.time <= process.alive_until:
            return False
        pid = event.actor.pid or 0
        # The latest wrap counts only once the new pids have reached this one.
        wraps = self.wraps - 1 if process.pid > max(self._newest_pid, pid) else self.wraps
        # A reused pid is followed closely by its children's.
        is_near = 0 <= pid - process.pid < _DISORDER
        return wraps > process.wraps and is_near and self.order - process.last_order > _DISORDER

    def _is_reused(self, known: Process, event: Event) -> bool:
        """Return whether `event` is from a new process that has the pid of `known`."""
        actor, before = event.actor, known.actor
        if known.exited and not (event.time <= known.last_time + 1 and event.kind != "exec"):
            return True
        if event.record == "URINGOP":
            return False
        # Root may have logged in, with the LOGIN record filtered out.
        may_log_in = before is not None and known.ses is None and before.uid == 0
        if actor.ses != known.ses and event.record != "LOGIN" and not may_log_in:
            return True
        if before is None and not known.forked and self.order - known.last_order > _DISORDER:
            # A subshell that was never seen shows itself soon, or not at all.
            return event.time > known.alive_until and (known.wraps < self.wraps or event.kind == "exec")
        parent_pid = known.parent.pid if known.parent else actor.ppid
        if event.record == "LOGIN" or actor.ppid == (before.ppid if before else parent_pid):
            # The same parent may be given the same pid again after the pids wrap.
            is_next = known.wraps < self.wraps and 0 < known.pid - self._newest_pid < _DISORDER
            return is_next and event.kind == "exec" and event.time > known.alive_until
        return not self._was_reparented(known, event)

    def _was_reparented(self, known: Process, event: Event) -> bool:
        actor, before = event.actor, known.actor
        new_parent = self.by_pid.get(actor.ppid or 0)
        if before and event.kind != "exec" and program_path(before) != program_path(actor):
            return False
        if actor.ppid == 1 or (new_parent and _is_subreaper(new_parent)):
            return known.forked or self.wraps == known.wraps or known.pid > self._newest_pid
        if known.parent and known.parent.exited and known.forked:
            return True
        # A new child would still be running its parent's program.
        parent_actor = new_parent.actor if new_parent else None
        inherits = parent_actor is None or program_path(parent_actor) == program_path(actor)
        return bool(before and event.kind != "exec" and (not inherits or event.time <= known.alive_until))

    def _note_fork(self, parent: Process, pid: int, event: Event) -> None:
        # A fork's result is numbered in the caller's pid namespace, and every other pid in the host's.
        parent.in_pid_namespace |= pid < _RESERVED_PIDS < parent.pid
        child = self.by_pid.get(pid)
        if parent.in_pid_namespace or child is parent:
            return
        # The child's own records can come first, and always do after vfork.
        is_early = child and not child.forked and child.first_time >= event.time and child.ses == parent.ses
        if child is None or not is_early or child.parent not in (None, parent) or child in parent.ancestors():
            plausible = -_DISORDER < pid - self._newest_pid < _MAX_PID_STEP or self._saw_low_pid
            if child and not child.exited and (not plausible or event.time <= child.alive_until):
                self._note_new_pid(pid, trusted=True)
                return
            child = self._add(pid, parent, event)
        child.parent, child.first_time, child.forked, child.birth_seen = parent, event.time, True, True
        self._note_new_pid(pid, trusted=True)

    def _note_new_pid(self, pid: int, *, trusted: bool) -> None:
        """Follow the newest pid. Two births in a row far below it mean that the pids have wrapped."""
        if pid > self._newest_pid - _DISORDER:
            if trusted or pid - self._newest_pid < _DISORDER:
                self._newest_pid, self._saw_low_pid = max(pid, self._newest_pid), False
        elif trusted and self._saw_low_pid:
            self._newest_pid, self._saw_low_pid, self.wraps = pid, False, self.wraps + 1
        elif trusted:
            self._saw_low_pid = True

    def _exit(self, process: Process) -> None:
        process.exited = True
        self._exited.append(process)
        if len(self._exited) > _MAX_EXITED:
            gone = self._exited.popleft()
            if self.by_pid.get(gone.pid) is gone:
                del self.by_pid[gone.pid]

    def _prune(self) -> None:
        by_age = sorted(self.by_pid.values(), key=lambda known: -max(known.last_time, known.alive_until))
        others = [process for process in by_age if not process.kept][: MAX_PROCESSES // 2]
        kept = [process for process in by_age if process.kept][:MAX_KEPT_PROCESSES]
        self.by_pid = {process.pid: process for process in others + kept}
        self._prune_at = len(self.by_pid) + MAX_PROCESSES // 2


def program_path(actor: Actor) -> str:
    return (actor.exe or "").removesuffix(" (deleted)")


def _title(event: Event) -> bytes:
    """Return the start of the audit record's command line, unless it is too short to be distinctive."""
    return event.proctitle if len(event.proctitle) >= 32 else b""


def _is_subreaper(process: Process) -> bool:
    name = program_path(process.actor).rpartition("/")[2] if process.actor else None
    return name in program_list("subreapers")
