"""Says which kinds of event the loaded audit rules would log for a target."""

import os
from collections.abc import Callable
from typing import NamedTuple

from fencekernel.telemetry.audit.netlink import AuditRule
from fencekernel.telemetry.audit.syscalls import ARCHITECTURES

_NEEDED = {"exec": "execve", "open": "openat", "connect": "connect"}
_MACHINES = {"i686": "i386", "armv7l": "arm"}
_PERMISSION_TO_READ, _A_DESCRIPTOR = 4, 3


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


def may_log_reads(rule: AuditRule, is_wanted: Callable[[str], bool]) -> bool:
    """Return whether this rule is not a profile's own, and may log a successful read of a wanted path."""
    native = _native()
    if rule.list != "exit" or not rule.always or rule.key.startswith("fencekernel-") or native is None:
        return False
    for test in rule.conditions:
        if (
            (test.field in ("path", "dir") and not is_wanted(str(test.value)))
            or (test.field == "perm" and not int(test.value) & _PERMISSION_TO_READ)
            or (test.field == "success" and not test.admits(1))
            or (test.field == "exit" and not test.admits(_A_DESCRIPTOR))
            or (test.field == "arch" and not test.admits(native.arch))
        ):
            return False
    return bool(rule.syscalls >> native.numbers["openat"] & 1)


class _Native(NamedTuple):
    arch: int
    numbers: dict[str, int]


def _native(machine: str = os.uname().machine) -> _Native | None:
    """Return a machine's audit architecture and syscall numbers, if we know them."""
    name = _MACHINES.get(machine, machine)
    for arch, known in ARCHITECTURES.items():
        if known.name == name:
            return _Native(int(arch, 16), {call: number for number, call in reversed(known.syscalls.items())})
    return None


def uncovered(rules: list[AuditRule], target: AuditTarget, machine: str = os.uname().machine) -> list[str]:
    """Return the kinds of event that `rules` would not log for `target`."""
    if any(map(turns_auditing_off, rules)):
        return list(_NEEDED)
    if (native := _native(machine)) is None:
        return []
    numbers = native.numbers
    facts = {"arch": native.arch, "subj_role": target.label, "key": None}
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
        # These would come before an installed profile's rules, and must not leave out what those keep.
        option = f"--profile {target.label} --full"
    install = "sudo tee -a /etc/audit/rules.d/80-agents.rules && sudo augenrules --load"
    return f"fencekernel audit-rules {option} | {install}"
