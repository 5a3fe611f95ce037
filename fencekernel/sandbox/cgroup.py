"""Creates, limits and kills a run's cgroup."""

import time
from contextlib import suppress
from pathlib import Path

from fencekernel.model.errors import FencekernelError, reason_for

ROOT = Path("/sys/fs/cgroup")
_KILL_TIMEOUT_SECONDS = 30.0


class Cgroup:
    """A v2 cgroup. It holds every process of a run, even one that daemonises, and kills them all at once."""

    def __init__(self, name: str) -> None:
        self.path = ROOT / name

    def create(self) -> None:
        hint = "it needs cgroup v2 at /sys/fs/cgroup and Linux 5.14, outside any container"
        if not (ROOT / "cgroup.controllers").exists():
            raise FencekernelError("this host has no cgroup v2", hint=hint)
        try:
            self.path.mkdir()
            self.path.chmod(0o755)
            (self.path / "cgroup.kill").stat()
        except OSError as error:
            raise FencekernelError(f"cannot make a cgroup: {reason_for(error)}", hint=hint) from None

    def limit(self, memory: int | None, processes: int | None) -> None:
        try:
            if not all((self.path / name).exists() for name in ("memory.max", "pids.max")):
                (ROOT / "cgroup.subtree_control").write_text("+memory +pids")
            (self.path / "memory.max").write_text(str(memory or "max"))
            (self.path / "pids.max").write_text(str(processes or "max"))
        except OSError as error:
            hint = "the kernel needs the memory and pids controllers"
            raise FencekernelError(f"cannot set limits: {reason_for(error)}", hint=hint) from None
        with suppress(FileNotFoundError):
            (self.path / "memory.swap.max").write_text("0" if memory else "max")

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
