"""Says which kinds of event the loaded audit rules would log for a target."""

import os
from typing import NamedTuple

from fencekernel.telemetry.audit.netlink import AuditRule
from fencekernel.telemetry.audit.syscalls import ARCHITECTURES

_NEEDED = {"exec": "execve", "open": "openat", "connect": "connect"}
_MACHINES = {"i686": "i386", "armv7l": "arm"}


class AuditTarget(NamedTuple):
    """The processes that must be audited. A field that is None can have any value."""

    label: str | None = None
    uid: int | None = None
    pid: int | None = None

    def __str__(self) -> str:
        if self.pid:
            return f"pid {self.pid}"
        if self.label:
            return f"the profile {self.label}"
        return "the agents" if self.uid is None else f"uid {self.uid}"


def turns_auditing_off(rule: AuditRule) -> bool:
    """Return whether this is `-a never,task`, which hides every later process from syscall rules."""
    return rule.list == "task" and not rule.always and all(test.field == "key" for test in rule.conditions)


def may_hide_opens(rule: AuditRule) -> bool:
    """Return whether this is a `never` rule on syscalls that is not one of a profile's own."""
    return rule.list == "exit" and not rule.always and not rule.key.startswith("fencekernel-")


def uncovered(rules: list[AuditRule], target: AuditTarget, machine: str = os.uname().machine) -> list[str]:
    """Return the kinds of event that `rules` would not log for `target`."""
    if any(map(turns_auditing_off, rules)):
        return list(_NEEDED)
    machine = _MACHINES.get(machine, machine)
    arch = next((key for key, known in ARCHITECTURES.items() if known.name == machine), None)
    if arch is None:
        return []
    numbers = {name: number for number, name in reversed(ARCHITECTURES[arch].syscalls.items())}
    facts = {"arch": int(arch, 16), "subj_role": target.label, "key": None}
    facts |= dict.fromkeys(("uid", "euid", "auid"), target.uid)

    def is_logged(syscall: str) -> bool:
        # The first rule that matches decides. One on a path or a result logs only some of the calls.
        for rule in rules:
            if rule.list != "exit" or not rule.syscalls >> numbers[syscall] & 1:
                continue
            tests = [(test, facts.get(test.field)) for test in rule.conditions]
            if not all(value is None or test.admits(value) for test, value in tests):
                continue
            unknown = {test.field for test, value in tests if value is None}
            if rule.always and unknown <= {*facts, "sessionid"}:
                return True
            if not rule.always and unknown <= {"key"}:
                return False
        return False

    return [kind for kind, syscall in _NEEDED.items() if not is_logged(syscall)]


def load_rules_command(target: AuditTarget) -> str:
    option = f"--user {'NAME' if target.uid is None else target.uid}"
    if target.label and not target.pid:
        option = f"--profile {target.label}"
    install = "sudo tee -a /etc/audit/rules.d/80-agents.rules && sudo augenrules --load"
    return f"fencekernel audit-rules {option} | {install}"
