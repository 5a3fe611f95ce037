"""Leaves out the deny rules that overrule no grant. They take half of apparmor_parser's time."""

import os

from fencekernel.policy import globs
from fencekernel.policy.globs import Exclusion
from fencekernel.policy.model import FileRule, Policy


def without_idle_denials(policy: Policy) -> Policy:
    """The kernel refuses, and logs, what nothing grants. So the result enforces the very same."""
    granted: dict[bytes, set[str]] = {}
    for rule in (each for each in policy.rules if each.allow):
        for start in globs.starts(rule.glob):
            granted.setdefault(os.fsencode(start), set()).update(rule.modes)

    def overrules(denial: FileRule) -> bool:
        starts = tuple(map(os.fsencode, globs.starts(denial.glob)))
        return any(
            any(each.startswith(start) for each in starts)
            or (
                start.startswith(starts)
                and globs.reaches(denial.glob, Exclusion(os.fsdecode(start), tree=True))
            )
            for start, modes in granted.items()
            if not modes.isdisjoint(denial.modes)
        )

    return policy.with_rules([rule for rule in policy.rules if rule.allow or overrules(rule)])
