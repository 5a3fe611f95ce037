"""One host's process tree, rebuilt from its events. It knows nothing of sessions.

A pid is only a name that the kernel hands out again; a `Process` is one life under it.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from fencekernel.agents.programs import is_one_of, program_list
from fencekernel.model.event import Actor, Event

# Without exit records nothing says who has died, so the longest silent are forgotten past these sizes.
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
    # When it was last heard of: how often the pids had wrapped, and how many processes had been seen.
    lap: int = 0
    heard: int = 0
    # Its birth was seen, or nearly: `first_time` is about when its pid was handed out.
    fresh: bool = False
    forked: bool = False
    # Its parent was not logged, and is inferred from a command line that only a fork can have inherited.
    inferred: bool = False
    first_cwd: str | None = None
    logged_in: bool = False
    in_pid_namespace: bool = False
    exited: bool = False
    kept: bool = False
    # Until then it is known to be alive, whatever its pid seems to say.
    alive_until: float = 0.0

    def ancestors(self) -> Iterator["Process"]:
        process = self.parent
        for _ in range(_MAX_CHAIN_LENGTH):
            if process is None:
                return
            yield process
            process = process.parent


class ProcessTable:
    def __init__(self) -> None:
        self.by_pid: dict[int, Process] = {}
        self.laps = 0
        self.order = 0
        self._clock = 0
        self._fell_back = False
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
            if (
                process is None
                or process.exited
                or (actor.label and process.actor and actor.label != process.actor.label)
            ):
                return self._add(actor.pid, None, event) if event.kind == "denial" else None
            return process
        if process is None or (
            (process.actor is not actor or process.exited) and self._is_another(process, event)
        ):
            process = self._add(actor.pid, None, event)
        if process.actor is None:
            self._introduce(process, event)
        if actor.ppid is not None:
            process.actor = actor
        self._hear(process, event)
        if event.record == "LOGIN":
            process.ses, process.logged_in = actor.ses, True
        elif event.record != "URINGOP":
            process.ses = actor.ses
        if event.kind == "fork" and event.outcome == "ok" and event.result:
            self._forked(process, event.result, event)
        elif event.kind == "exec" and event.outcome == "ok" and _is_shell(actor):
            self._shells.append((process, _title(event)))
        elif event.kind == "exit":
            self._exit(process)
        return process

    def born_before(self, process: Process) -> list[Process]:
        """Return the few processes born just before it, going by their pids, the nearest first."""
        below = (self.by_pid.get(pid) for pid in range(process.pid - 1, process.pid - _NEIGHBOURHOOD, -1))
        # The lower pid was handed out first, but a quiet process is logged late.
        earlier = list(
            islice(
                (each for each in below if each and each.fresh and each.first_time <= process.first_time + 2),
                8,
            )
        )
        # A neighbour from before the pids wrapped is far older than the rest, and is followed by newer ones.
        return [
            each
            for index, each in enumerate(earlier)
            if all(each.first_time > other.first_time - 5 for other in earlier[index:])
        ]

    def born_after(self, process: Process, since: float) -> Process | None:
        above = (self.by_pid.get(pid) for pid in range(process.pid + 1, process.pid + _NEIGHBOURHOOD))
        return next((each for each in above if each and each.fresh and each.first_time >= since - 1), None)

    def _add(self, pid: int, parent: Process | None, event: Event, *, listed: bool = True) -> Process:
        self.order += 1
        process = Process(pid, parent, event.time, self.order, event.actor.ses, event.actor.label)
        self._hear(process, event)
        process.first_cwd = event.cwd
        process.in_pid_namespace = bool(parent and parent.in_pid_namespace)
        if listed:
            self.by_pid[pid] = process
            if len(self.by_pid) > self._prune_at:
                self._prune()
        return process

    def _hear(self, process: Process, event: Event) -> None:
        process.last_time, process.lap, process.heard = (
            max(process.last_time, event.time),
            self.laps,
            self.order,
        )

    def _introduce(self, process: Process, event: Event) -> None:
        ppid = event.actor.ppid
        if not process.forked and ppid and ppid not in (1, process.pid):
            parent = self._parent(ppid, event)
            if (
                parent is not process
                and process not in parent.ancestors()
                and not (_is_subreaper(parent) and not parent.kept)
            ):
                process.parent, process.in_pid_namespace = parent, parent.in_pid_namespace
                if (
                    parent.actor is None
                    and parent.parent is None
                    and event.kind != "exec"
                    and _is_shell(event.actor)
                ):
                    self._infer_subshell(parent, event)
            if process.first_time == event.time and (event.kind == "exec" or parent.actor):
                process.fresh = True
                self._tick(process.pid, trusted=event.kind == "exec")

    def _infer_subshell(self, subshell: Process, event: Event) -> None:
        """A subshell leaves no record, but its forks still bear the command line of the shell above it."""
        title = _title(event)
        shells = [
            shell
            for shell, theirs in self._shells
            if title and theirs == title and shell.ses == subshell.ses and not shell.exited
            if 0 < subshell.pid - shell.pid < _NEIGHBOURHOOD and shell.lap == self.laps
        ]
        # One agent's shells may all begin alike. If two agents' do, nothing tells them apart.
        if len({shell.parent for shell in shells}) == 1 and subshell not in shells[-1].ancestors():
            subshell.parent, subshell.inferred = shells[-1], True

    def _parent(self, ppid: int, event: Event) -> Process:
        parent = self.by_pid.get(ppid)
        if (
            parent is None
            or (parent.exited and event.time > parent.last_time + 1)
            or self._is_lapped(parent, event)
        ):
            return self._add(ppid, None, event)
        if parent.ses != event.actor.ses and event.record not in ("LOGIN", "URINGOP"):
            # A child is born into its parent's audit session, so this pid is not the parent that we know.
            return self._add(ppid, None, event, listed=False)
        self._hear(parent, event)
        return parent

    def _is_lapped(self, process: Process, event: Event) -> bool:
        """Whether the pids came round while it was silent, so that its own may be another's now."""
        passed = self.laps - process.lap > (process.pid > max(self._clock, event.actor.pid or 0))
        # A pid that is handed out anew is followed closely by its children's.
        near = 0 <= (event.actor.pid or 0) - process.pid < _DISORDER
        return (
            passed
            and near
            and self.order - process.heard > _DISORDER
            and not process.forked
            and event.time > process.alive_until
        )

    def _is_another(self, known: Process, event: Event) -> bool:
        actor, before = event.actor, known.actor
        if known.exited and not (event.time <= known.last_time + 1 and event.kind != "exec"):
            return True
        if event.record == "URINGOP":
            return False
        # Root may have logged in, with the LOGIN record filtered out.
        may_log_in = before is not None and known.ses is None and before.uid == 0
        if actor.ses != known.ses and event.record != "LOGIN" and not may_log_in:
            return True
        if before is None and not known.forked and self.order - known.heard > _DISORDER:
            # A subshell that was never seen shows itself soon, or not at all.
            return event.time > known.alive_until and (known.lap < self.laps or event.kind == "exec")
        parent_pid = before.ppid if before else known.parent.pid if known.parent else actor.ppid
        if event.record == "LOGIN" or actor.ppid == parent_pid:
            # The same parent may be given the same pid again, a lap later.
            return (
                known.lap < self.laps
                and known.pid > self._clock
                and 0 < known.pid - self._clock < _DISORDER
                and event.kind == "exec"
                and event.time > known.alive_until
            )
        return not self._was_reparented(known, event)

    def _was_reparented(self, known: Process, event: Event) -> bool:
        actor, before = event.actor, known.actor
        new_parent = self.by_pid.get(actor.ppid or 0)
        if before and event.kind != "exec" and _program(before) != _program(actor):
            return False
        if actor.ppid == 1 or (new_parent and _is_subreaper(new_parent)):
            return known.forked or self.laps == known.lap or known.pid > self._clock
        if known.parent and known.parent.exited and known.forked:
            return True
        # A new child would still be running its parent's program.
        inherits = (
            new_parent is None or new_parent.actor is None or _program(new_parent.actor) == _program(actor)
        )
        return bool(before and event.kind != "exec" and (not inherits or event.time <= known.alive_until))

    def _forked(self, parent: Process, pid: int, event: Event) -> None:
        # A fork's result is numbered in the caller's pid namespace, and every other pid in the host's.
        parent.in_pid_namespace |= pid < _RESERVED_PIDS < parent.pid
        child = self.by_pid.get(pid)
        if parent.in_pid_namespace or child is parent:
            return
        # The child's own records can come first, and always do after vfork.
        is_early_child = (
            child and not child.forked and child.first_time >= event.time and child.ses == parent.ses
        )
        if (
            child is None
            or not is_early_child
            or child.parent not in (None, parent)
            or child in parent.ancestors()
        ):
            plausible = -_DISORDER < pid - self._clock < _MAX_PID_STEP or self._fell_back
            if child and not child.exited and (not plausible or event.time <= child.alive_until):
                self._tick(pid, trusted=True)
                return
            child = self._add(pid, parent, event)
        child.parent, child.first_time, child.forked, child.fresh = parent, event.time, True, True
        self._tick(pid, trusted=True)

    def _tick(self, pid: int, *, trusted: bool) -> None:
        """Follow the newest pid. Two births in a row far below it mean that the pids have wrapped."""
        if pid > self._clock - _DISORDER:
            if trusted or pid - self._clock < _DISORDER:
                self._clock, self._fell_back = max(pid, self._clock), False
        elif trusted and self._fell_back:
            self._clock, self._fell_back, self.laps = pid, False, self.laps + 1
        elif trusted:
            self._fell_back = True

    def _exit(self, process: Process) -> None:
        process.exited = True
        self._exited.append(process)
        if len(self._exited) > _MAX_EXITED:
            gone = self._exited.popleft()
            if self.by_pid.get(gone.pid) is gone:
                del self.by_pid[gone.pid]

    def _prune(self) -> None:
        by_age = sorted(
            self.by_pid.values(),
            key=lambda process: max(process.last_time, process.alive_until),
            reverse=True,
        )
        others = [process for process in by_age if not process.kept][: MAX_PROCESSES // 2]
        kept = [process for process in by_age if process.kept][:MAX_KEPT_PROCESSES]
        self.by_pid = {process.pid: process for process in others + kept}
        self._prune_at = len(self.by_pid) + MAX_PROCESSES // 2


def _program(actor: Actor) -> str:
    return (actor.exe or "").removesuffix(" (deleted)")


def _is_shell(actor: Actor) -> bool:
    return is_one_of(actor.exe, "shells")


def _title(event: Event) -> bytes:
    """The start of the process's command line, as the audit record has it. A short one is anybody's."""
    return event.proctitle if len(event.proctitle) >= 32 else b""


def _is_subreaper(process: Process) -> bool:
    return process.actor is not None and _program(process.actor).rpartition("/")[2] in program_list(
        "subreapers"
    )
