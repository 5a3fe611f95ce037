"""Creates and removes what one run needs on the host.

A link to its cgroup is created first and removed last, so that a killed run can be found. A run holds a lock
on its name. A later run takes a free name again, since the name is part of the compiled profile.
"""

import fcntl
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fencekernel.model.errors import FencekernelError
from fencekernel.model.labels import RUN_LABEL
from fencekernel.model.paths import private_folder
from fencekernel.policy.apparmor import slug
from fencekernel.policy.audit_rules import key_for, run_rule_lines
from fencekernel.sandbox import host, profile_cache, registry
from fencekernel.sandbox.cgroup import ROOT, Cgroup
from fencekernel.telemetry import procfs
from fencekernel.telemetry.audit import netlink
from fencekernel.telemetry.audit.rule_coverage import may_hide_opens

_CGROUP_NAME = re.compile(f"fencekernel-({RUN_LABEL})")
RUNS = Path("/run/fencekernel-runs")
_MAX_NAMES_PER_USER = 128
_AUDIT_LOCKED = 2
_MODE_FILE = Path("/sys/module/apparmor/parameters/mode")


def _start_time(pid: int) -> str | None:
    """Return a live process's start time. Pid and start time together survive pid reuse."""
    with suppress(OSError):
        status = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
        return None if status[0] == b"Z" else status[19].decode()
    return None


def try_lock(name: str) -> int | None:
    """Return a descriptor that holds the lock of this name, or None if another process has it."""
    RUNS.mkdir(0o700, exist_ok=True)
    descriptor = os.open(RUNS / f"{name}.lock", os.O_WRONLY | os.O_CREAT, 0o600)
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Its holder may have removed it.
        if os.fstat(descriptor).st_nlink:
            return descriptor
    os.close(descriptor)
    return None


def require_ready_host() -> None:
    if os.geteuid() != 0:
        raise FencekernelError("only root can confine a command", hint="run it with sudo")
    host.loaded_profiles()
    # The global mode overrides every profile's mode, and labels do not show it.
    if _MODE_FILE.exists() and _MODE_FILE.read_text().strip() == "complain":
        raise FencekernelError("AppArmor is in complain mode", hint=f"write enforce to {_MODE_FILE}")
    for tool in ("apparmor_parser", "auditctl"):
        host.require_tool(tool)
    status = netlink.status()
    if status is None or not procfs.sees_all_pids():
        raise FencekernelError("the audit system cannot be reached from here", hint="run it on the host")
    if not status.enabled:
        raise FencekernelError("auditing is off", hint="turn it on with: systemctl start auditd")
    if status.enabled == _AUDIT_LOCKED:
        hint = "take `-e 2` out of /etc/audit/rules.d, and reboot"
        raise FencekernelError("the audit rules are locked until the next boot", hint=hint)


class RunResources:
    """A run's cgroup, folder, profile and audit rules. All bear its name."""

    def __init__(self, name: str, uid: int, lock: int) -> None:
        self.name, self.key, self._uid, self.lock = name, key_for(name), uid, lock
        self.folder, self._link = Path(private_folder(name)), RUNS / f"fencekernel-{name}"
        # The first release made no link, and put each cgroup at the root.
        self.cgroup = Cgroup(self._link.readlink() if self._link.is_symlink() else ROOT / self._link.name)
        self._loading: Callable[[], None] | None = None

    @classmethod
    def claim(cls, title: str, uid: int) -> "RunResources":
        """Take a name that an earlier run of this user and title has left, or else a new one."""
        start = f"{slug(title)[:24]}.run-{uid}-"
        known = sorted(path.stem for path in RUNS.glob(f"*.run-{uid}-*.lock"))
        names = [name for name in known if name.startswith(start)]
        for name in known if len(known) > _MAX_NAMES_PER_USER else ():
            if name not in names and (lock := try_lock(name)) is not None:
                (RUNS / f"{name}.lock").unlink()
                os.close(lock)
        while True:
            name = names.pop(0) if names else start + os.urandom(4).hex()
            if (lock := try_lock(name)) is not None:
                resources = cls(name, uid, lock)
                # Anyone can take a known name in /tmp.
                if not (resources._link.is_symlink() or os.path.lexists(resources.folder)):
                    return resources
                os.close(lock)

    def create(self, parent_cgroup: Path, callers: Path) -> None:
        self.cgroup = Cgroup(parent_cgroup / self._link.name)
        self._link.symlink_to(self.cgroup.path)
        self.cgroup.create(callers)
        self.folder.mkdir(0o700)
        self.folder.chmod(0o711)

    def start_loading(self, source: str, render: Callable[[], str]) -> None:
        """Compile the profile in the background, since that is the slowest step. See `profile_cache`."""
        self._loading = profile_cache.start_loading(source, render)

    def _wait_for_profile(self) -> None:
        loading, self._loading = self._loading, None
        if loading:
            loading()

    def finish_loading(self, *, is_narrow: bool = False, every_send: bool = False) -> None:
        self._wait_for_profile()
        # Narrow rules go after the host's own, where one of those could hide the run's reads.
        loaded = netlink.rules() if is_narrow else None
        is_narrow = loaded is not None and not any(map(may_hide_opens, loaded))
        lines = run_rule_lines(os.uname().machine, self.name, is_narrow=is_narrow, every_send=every_send)
        host.load_audit_rules(lines, RUNS / f"{self.name}.rules")

    def remove_rules(self) -> None:
        host.remove_audit_rules(self.key)

    def remove(self) -> None:
        """Kill the processes, then remove the rest. Unloading the profile first would unconfine them."""
        with suppress(FencekernelError, OSError):
            self._wait_for_profile()
        with suppress(FileNotFoundError):
            self.cgroup.kill()
        self.remove_rules()
        with suppress(FileNotFoundError):
            host.unload_profile(self.name)
        registry.forget(self.name, self._uid)
        if os.path.lexists(self.folder) and self.folder.lstat().st_uid == 0:
            # rm follows no symlink, and has no limit on depth.
            host.run_tool("rm", "-rf", "--one-file-system", "--", os.fspath(self.folder))
        with suppress(FileNotFoundError):
            self.cgroup.path.rmdir()
        self._link.unlink(missing_ok=True)
        os.close(self.lock)


def clear_leftovers() -> list[str]:
    """Remove the resources of killed runs, and return a message for each run."""
    notes = []
    names = {name for folder in (RUNS, ROOT) if folder.is_dir() for name in os.listdir(folder)}
    for found in filter(None, map(_CGROUP_NAME.fullmatch, sorted(names))):
        # A run of the first release holds no lock, and has its pid where the uid is now.
        name, number, start_time = found.groups()
        if (start_time and _start_time(int(number)) == start_time) or (lock := try_lock(name)) is None:
            continue
        if not (start_time or os.path.lexists(RUNS / found[0])):
            # It has ended by itself since the folder was listed.
            os.close(lock)
            continue
        try:
            RunResources(name, int(number), lock).remove()
            notes.append(f"cleaned up after the killed run {name}")
        except (FencekernelError, OSError) as error:
            os.close(lock)
            notes.append(f"cannot clean up after the killed run {name}: {error}")
    return notes
