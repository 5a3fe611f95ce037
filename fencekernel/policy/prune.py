"""Removes the deny rules that override no grant, since they take half of apparmor_parser's time."""

import os

from fencekernel.policy import globs
from fencekernel.policy.globs import Exclusion, reaches
from fencekernel.policy.model import FileRule, Policy


def without_idle_denials(policy: Policy) -> Policy:
    """Return an equivalent, smaller policy. The kernel already refuses and logs what nothing grants."""
    granted: dict[bytes, set[str]] = {}
    for rule in policy.rules:
        if rule.allow:
            for start in globs.starts(rule.glob):
                granted.setdefault(os.fsencode(start), set()).update(rule.modes)

    def overrides_a_grant(denial: FileRule) -> bool:
        starts = tuple(map(os.fsencode, globs.starts(denial.glob)))
        for start, modes in granted.items():
            if modes.isdisjoint(denial.modes):
                continue
            if any(denied.startswith(start) for denied in starts):
                return True
            if start.startswith(starts) and reaches(denial.glob, Exclusion(os.fsdecode(start), tree=True)):
                return True
        return False

    return policy.with_rules([rule for rule in policy.rules if rule.allow or overrides_a_grant(rule)])
