"""Creates and removes what one run needs on the host.

A link to its cgroup is created first and removed last, so that a killed run can be found. No other state is
kept.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fencekernel.model.errors import FencekernelError
from fencekernel.policy.apparmor import slug
from fencekernel.policy.audit_rules import key_for, run_rule_lines
from fencekernel.sandbox import host
from fencekernel.sandbox.cgroup import ROOT, Cgroup
from fencekernel.telemetry import procfs
from fencekernel.telemetry.audit import netlink

_CGROUP_NAME = re.compile(r"fencekernel-([a-z0-9][a-z0-9._-]*\.run-(\d+)-(\d+)-[0-9a-f]{4})")
RUNS = Path("/run/fencekernel-runs")
_AUDIT_LOCKED = 2
_MODE_FILE = Path("/sys/module/apparmor/parameters/mode")


def _start_time(pid: int) -> str | None:
    """Return a live process's start time. Pid and start time together survive pid reuse."""
    with suppress(OSError):
        status = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
        return None if status[0] == b"Z" else status[19].decode()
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
    """A run's cgroup, folder, profile and audit rules. All bear its name, which identifies its process."""

    def __init__(self, name: str) -> None:
        self.name, self.key = name, key_for(name)
        self.folder, self._link = Path(f"/tmp/fencekernel-{name}"), RUNS / f"fencekernel-{name}"
        # The first release made no link, and put each cgroup at the root.
        self.cgroup = Cgroup(self._link.readlink() if self._link.is_symlink() else ROOT / self._link.name)
        self._loading: Callable[[], str] | None = None

    @classmethod
    def new(cls, title: str) -> "RunResources":
        return cls(f"{slug(title)[:24]}.run-{os.getpid()}-{_start_time(os.getpid())}-{os.urandom(2).hex()}")

    def create(self, parent_cgroup: Path) -> None:
        self.cgroup = Cgroup(parent_cgroup / self._link.name)
        RUNS.mkdir(0o700, exist_ok=True)
        self._link.symlink_to(self.cgroup.path)
        self.cgroup.create()
        self.folder.mkdir(0o700)
        self.folder.chmod(0o711)

    def start_loading(self, profile: str) -> None:
        """Compile and load the profile in the background, since that is the slowest step."""
        self._loading = host.start_loading(profile)

    def _wait_for_profile(self) -> None:
        loading, self._loading = self._loading, None
        if loading:
            loading()

    def finish_loading(self, *, every_send: bool = False) -> None:
        self._wait_for_profile()
        # -A prepends, so that none of the host's `never` rules hides the run.
        lines = run_rule_lines(os.uname().machine, self.name, every_send=every_send)
        host.add_audit_rules([line.replace("-a ", "-A ", 1) for line in lines])

    def remove_rules(self) -> None:
        rules = netlink.rules() or ()
        if any(condition.value == self.key for rule in rules for condition in rule.conditions):
            host.remove_audit_rules(self.key)

    def remove(self) -> None:
        """Kill the processes, then remove the rest. Unloading the profile first would unconfine them."""
        with suppress(FencekernelError):
            self._wait_for_profile()
        with suppress(FileNotFoundError):
            self.cgroup.kill()
        self.remove_rules()
        with suppress(FileNotFoundError):
            host.unload_profile(self.name)
        if os.path.lexists(self.folder):
            # rm follows no symlink, and has no limit on depth.
            host.run_tool("rm", "-rf", "--one-file-system", "--", os.fspath(self.folder))
        with suppress(FileNotFoundError):
            self.cgroup.path.rmdir()
        self._link.unlink(missing_ok=True)


def clear_leftovers() -> list[str]:
    """Remove the resources of killed runs, and return a message for each run."""
    notes = []
    names = {name for folder in (RUNS, ROOT) if folder.is_dir() for name in os.listdir(folder)}
    for found in filter(None, map(_CGROUP_NAME.fullmatch, sorted(names))):
        name, pid, start_time = found.groups()
        if _start_time(int(pid)) != start_time:
            try:
                RunResources(name).remove()
                notes.append(f"cleaned up after the killed run {name}")
            except (FencekernelError, OSError) as error:
                notes.append(f"cannot clean up after the killed run {name}: {error}")
    return notes
