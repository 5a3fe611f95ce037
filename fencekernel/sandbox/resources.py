"""What one run puts on the host: a cgroup, a folder, a profile and audit rules.

All four are named after the run, and its name says which process owns it. The cgroup is made first
and removed last, so the cgroups list what killed runs may have left. No other state is kept.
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

_OURS = re.compile(r"fencekernel-([a-z0-9][a-z0-9._-]*\.run-(\d+)-(\d+)-[0-9a-f]{4})")
_LOCKED = 2
_MODE = Path("/sys/module/apparmor/parameters/mode")


def _start_time(pid: int) -> str | None:
    """With the pid, it names one living process."""
    with suppress(OSError):
        status = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
        return None if status[0] == b"Z" else status[19].decode()
    return None


def require_ready_host() -> None:
    if os.geteuid() != 0:
        raise FencekernelError("only root can confine a command", hint="run it with sudo")
    host.loaded_profiles()
    # It overrides every profile's mode, and their labels do not show it.
    if _MODE.exists() and _MODE.read_text().strip() == "complain":
        raise FencekernelError("AppArmor is in complain mode", hint=f"write enforce to {_MODE}")
    for tool in ("apparmor_parser", "auditctl"):
        host.require_tool(tool)
    status = netlink.status()
    if status is None or not procfs.sees_all_pids():
        raise FencekernelError("the audit system cannot be reached from here", hint="run it on the host")
    if not status.enabled:
        raise FencekernelError("auditing is off", hint="turn it on with: systemctl start auditd")
    if status.enabled == _LOCKED:
        hint = "take `-e 2` out of /etc/audit/rules.d, and reboot"
        raise FencekernelError("the audit rules are locked until the next boot", hint=hint)


class RunResources:
    def __init__(self, name: str) -> None:
        self.name, self.key = name, key_for(name)
        self.cgroup, self.folder = Cgroup(f"fencekernel-{name}"), Path(f"/tmp/fencekernel-{name}")
        self._loading: Callable[[], str] | None = None

    @classmethod
    def new(cls, title: str) -> "RunResources":
        return cls(f"{slug(title)[:24]}.run-{os.getpid()}-{_start_time(os.getpid())}-{os.urandom(2).hex()}")

    def create(self) -> None:
        self.cgroup.create()
        self.folder.mkdir(0o700)
        self.folder.chmod(0o711)

    def start_loading(self, profile: str) -> None:
        """Compiling takes longer than all else, so it goes on beside the rest."""
        self._loading = host.start_loading(profile)

    def _wait_for_profile(self) -> None:
        loading, self._loading = self._loading, None
        if loading:
            loading()

    def finish_loading(self, *, every_send: bool = False) -> None:
        self._wait_for_profile()
        # In front, so that none of the host's `never` rules hides the run.
        lines = run_rule_lines(os.uname().machine, self.name, every_send=every_send)
        host.add_audit_rules([line.replace("-a ", "-A ", 1) for line in lines])

    def remove_rules(self) -> None:
        rules = netlink.rules() or ()
        if any(condition.value == self.key for rule in rules for condition in rule.conditions):
            host.remove_audit_rules(self.key)

    def remove(self) -> None:
        """Unloading a profile frees its processes, so nothing goes until they have."""
        with suppress(FencekernelError):
            self._wait_for_profile()
        with suppress(FileNotFoundError):
            self.cgroup.kill()
        self.remove_rules()
        with suppress(FileNotFoundError):
            host.unload_profile(self.name)
        if os.path.lexists(self.folder):
            # It follows no link, and no depth is too great for it.
            host.run_tool("rm", "-rf", "--one-file-system", "--", os.fspath(self.folder))
        with suppress(FileNotFoundError):
            self.cgroup.path.rmdir()


def clear_leftovers() -> list[str]:
    """Remove what killed runs left. Return what to tell the user."""
    notes = []
    for found in filter(None, map(_OURS.fullmatch, os.listdir(ROOT))):
        if _start_time(int(found[2])) != found[3]:
            try:
                RunResources(found[1]).remove()
                notes.append(f"cleared what the killed run {found[1]} left")
            except (FencekernelError, OSError) as error:
                notes.append(f"cannot clear what the killed run {found[1]} left: {error}")
    return notes
