"""Asks this host's audit system whether it can still see what is watched."""

import os
import time
from contextlib import suppress
from pathlib import Path

from fencekernel.model.gap import Gap
from fencekernel.telemetry import procfs
from fencekernel.telemetry.audit import netlink, rule_coverage
from fencekernel.telemetry.audit.gaps import AUDITD_STOPPED
from fencekernel.telemetry.audit.rule_coverage import AuditTarget, load_rules_command, uncovered

COVERAGE_UNKNOWN = (
    "without CAP_AUDIT_CONTROL the audit rules cannot be listed, so their coverage is unknown. Loss is "
    "inferred from serial numbers, ENOBUFS and CONFIG_CHANGE records"
)
_PID_FILE = Path("/run/auditd.pid")


class Health:
    """Polls the audit system for lost records, a stopped auditd and missing rules."""

    def __init__(self, *, needs_auditd: bool) -> None:
        self._status = netlink.status()
        self.can_ask = self._status is not None
        self._reported: set[str] = set()
        self._pid_file: tuple[int, int] = (0, 0)
        self._is_auditd_down = not needs_auditd and not self._auditd_runs(self._status)

    def is_news(self, gap: Gap) -> bool:
        """Return False for a repeated stop of auditd, which both the records and polling can report."""
        if gap.kind != "auditd":
            return True
        was_down, self._is_auditd_down = self._is_auditd_down, gap.is_stop
        return not (was_down and self._is_auditd_down)

    def _auditd_runs(self, status: netlink.AuditStatus | None) -> bool:
        if status:
            return bool(status.pid) and procfs.is_alive(status.pid)
        with suppress(OSError, ValueError):
            # Read it only when it changes, since an open may be audited.
            if (changed := os.stat(_PID_FILE).st_mtime_ns) != self._pid_file[0]:
                self._pid_file = changed, int(_PID_FILE.read_text())
            return procfs.is_alive(self._pid_file[1])
        return False

    def losses(self) -> list[Gap]:
        before, status = self._status, netlink.status() if self.can_ask else None
        if self.can_ask and status is None:
            return []
        self._status, gaps = status, []
        if before and status and status.lost > before.lost:
            count = status.lost - before.lost
            gaps.append(Gap("lost", "the kernel dropped audit records", count, time.time()))
        was_down, self._is_auditd_down = self._is_auditd_down, not self._auditd_runs(status)
        if self._is_auditd_down and not was_down:
            gaps.append(Gap("auditd", AUDITD_STOPPED, time=time.time(), is_stop=True))
        return gaps

    def blind_spots(self, targets: list[AuditTarget]) -> list[tuple[Gap, str]]:
        """Return each new gap in the rules' coverage, with the command that fixes it."""
        rules = netlink.rules() if self.can_ask else None
        if rules is None:
            return []
        found = {}
        if self._status and not self._status.enabled:
            found["auditing is turned off"] = "sudo auditctl -e 1"
        if any(map(rule_coverage.turns_auditing_off, rules)):
            found["a `never,task` rule hides every new process"] = "sudo auditctl -d never,task"
        if not found:
            for target in targets:
                if kinds := uncovered(rules, target):
                    message = f"no audit rule covers {target}: {', '.join(kinds)} events are not seen"
                    found[message] = load_rules_command(target)
        old, self._reported = self._reported, set(found)
        return [(Gap("rules", text, time=time.time()), fix) for text, fix in found.items() if text not in old]
