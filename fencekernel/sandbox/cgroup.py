"""Creates, limits and kills a run's cgroup."""

import math
import os
import time
from contextlib import suppress
from pathlib import Path

from fencekernel.model.errors import FencekernelError, reason_for

ROOT = Path("/sys/fs/cgroup")
_KILL_TIMEOUT_SECONDS = 30.0
_CONTROLLERS = {"memory", "pids"}
_LIMITS = ("memory.max", "memory.high", "memory.swap.max", "pids.max", "cpu.max")


def of(pid: int | str) -> Path:
    lines = os.fsdecode(Path(f"/proc/{pid}/cgroup").read_bytes()).split("\n")
    return ROOT / next((line[4:] for line in lines if line.startswith("0::/")), "")


def _controls_children(cgroup: Path) -> bool:
    return _CONTROLLERS.issubset((cgroup / "cgroup.subtree_control").read_text().split())


def choose_parent(callers: Path, uid: int | None, *, needs_controllers: bool) -> Path:
    """Return where a run's cgroup goes: in the caller's, or in its user's slice if the caller is not there.

    A cgroup that has processes cannot limit its children, so a run with limits goes in one further up.
    """
    parent, users = callers, ROOT / f"user.slice/user-{uid}.slice"
    if users.is_dir() and not parent.is_relative_to(users):
        parent = users
    while needs_controllers and parent != ROOT and not _controls_children(parent):
        parent = parent.parent
    return parent


def _strictness(limit: str) -> float:
    """Return a number by which values of one limit compare. cpu.max has a quota and a period."""
    amount, _, period = limit.strip().partition(" ")
    return math.inf if amount == "max" else int(amount) / int(period or 1)


class Cgroup:
    """A v2 cgroup. It holds every process of a run, even one that daemonises, and kills them all at once."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def create(self, callers: Path) -> None:
        hint = "it needs cgroup v2 at /sys/fs/cgroup and Linux 5.14, outside any container"
        if not (ROOT / "cgroup.controllers").exists():
            raise FencekernelError("this host has no cgroup v2", hint=hint)
        try:
            self.path.mkdir()
            self.path.chmod(0o755)
            (self.path / "cgroup.kill").stat()
        except OSError as error:
            raise FencekernelError(f"cannot make a cgroup: {reason_for(error)}", hint=hint) from None
        # The run is not below these cgroups of its caller, so it takes over their limits.
        for left in (
            cgroup for cgroup in (callers, *callers.parents) if not self.path.is_relative_to(cgroup)
        ):
            for name in _LIMITS:
                with suppress(FileNotFoundError):
                    self._tighten(name, (left / name).read_text())

    def _tighten(self, name: str, limit: str) -> None:
        if _strictness(limit) < _strictness((self.path / name).read_text()):
            (self.path / name).write_text(limit)

    def limit(self, memory: int | None, processes: int | None) -> None:
        try:
            if not all((self.path / name).exists() for name in ("memory.max", "pids.max")):
                (ROOT / "cgroup.subtree_control").write_text("+memory +pids")
            self._tighten("memory.max", str(memory or "max"))
            self._tighten("pids.max", str(processes or "max"))
        except OSError as error:
            hint = "the kernel needs the memory and pids controllers"
            raise FencekernelError(f"cannot set limits: {reason_for(error)}", hint=hint) from None
        with suppress(FileNotFoundError):
            self._tighten("memory.swap.max", "0" if memory else "max")

    def count(self, file: str, key: str) -> int:
        counters = dict(line.split() for line in (self.path / file).read_text().splitlines())
        return int(counters.get(key, 0))

    def join(self) -> None:
        (self.path / "cgroup.procs").write_text("0")

    def pids(self) -> list[int]:
        return list(map(int, (self.path / "cgroup.procs").read_text().split()))

    @property
    def is_empty(self) -> bool:
        return not self.count("cgroup.events", "populated")

    def kill(self) -> None:
        deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
        while not self.is_empty:
            if time.monotonic() > deadline:
                hint = "they stay confined, and the next run tries again"
                raise FencekernelError(f"cannot kill processes {self.pids()}", source=self.path, hint=hint)
            (self.path / "cgroup.kill").write_text("1")
            time.sleep(0.01)
