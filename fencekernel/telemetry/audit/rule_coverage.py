"""Says which kinds of event the loaded audit rules would log for a target."""

import os
from typing import NamedTuple

from fencekernel.telemetry.audit.netlink import AuditRule
from fencekernel.telemetry.audit.syscalls import ARCHITECTURES

_NEEDED = {"exec": "execve", "open": "openat", "connect": "connect"}
_MACHINES = {"i686": "i386", "armv7l": "arm"}


class AuditTarget(NamedTuple):
    """Whose processes are to be seen. What is None could be anything."""

    label: str | None = None
    uid: int | None = None
    pid: int | None = None

    def __str__(self) -> str:
        if self.pid:
            return f"pid {self.pid}"
        return (
            f"the profile {self.label}"
            if self.label
            else "the agents"
            if self.uid is None
            else f"uid {self.uid}"
        )


def turns_auditing_off(rule: AuditRule) -> bool:
    """`-a never,task` makes every later process invisible to syscall rules."""
    return rule.list == "task" and not rule.always and all(each.field == "key" for each in rule.conditions)


def uncovered(rules: list[AuditRule], target: AuditTarget, machine: str = os.uname().machine) -> list[str]:
    if any(map(turns_auditing_off, rules)):
        return list(_NEEDED)
    known = next(
        (each for each in ARCHITECTURES.items() if each[1].name == _MACHINES.get(machine, machine)), None
    )
    if known is None:
        return []
    numbers = {name: number for number, name in reversed(known[1].syscalls.items())}
    facts = {"arch": int(known[0], 16), "subj_role": target.label, "key": None}
    facts |= dict.fromkeys(("uid", "euid", "auid"), target.uid)

    def is_logged(syscall: str) -> bool:
        # The first rule that fits decides. One on a path or a result logs only some of the calls.
        for rule in (each for each in rules if each.list == "exit" and each.syscalls >> numbers[syscall] & 1):
            unknown = [each.field for each in rule.conditions if facts.get(each.field) is None]
            if not all(
                each.admits(value) for each in rule.conditions if (value := facts.get(each.field)) is not None
            ):
                continue
            if rule.always and set(unknown) <= {*facts, "sessionid"}:
                return True
            if not rule.always and set(unknown) <= {"key"}:
                return False
        return False

    return [kind for kind, syscall in _NEEDED.items() if not is_logged(syscall)]


def load_rules_command(target: AuditTarget) -> str:
    whose = (
        f"--profile {target.label}"
        if target.label and not target.pid
        else f"--user {'NAME' if target.uid is None else target.uid}"
    )
    keep = "sudo tee -a /etc/audit/rules.d/80-agents.rules && sudo augenrules --load"
    return f"fencekernel audit-rules {whose} | {keep}"
