"""Removes the rules that change nothing, since apparmor_parser takes long over them."""

import os
from collections.abc import Iterable, Iterator, Sequence

from fencekernel.policy import globs
from fencekernel.policy.globs import Either, Exclusion, Glob, reaches
from fencekernel.policy.model import FileRule, Policy
from fencekernel.policy.path_patterns import PathPattern

_TREE_ENDING = PathPattern("/", "**").glob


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


def _choices(glob: Glob) -> Iterator[Glob]:
    """Yield the globs that result from picking one option of each choice between names."""
    for index, token in enumerate(glob):
        if isinstance(token, Either) and all(token.options):
            for option in token.options:
                yield from _choices((*glob[:index], *option, *glob[index + 1 :]))
            return
    yield glob


def without_repeated_grants(rules: Sequence[FileRule]) -> Iterator[FileRule]:
    """Yield the rules, without the parts of the runtimes' grants that another grant has already.

    On choices that overlap, such as {stat,statm} and {stat,cmdline}, apparmor_parser 3.0 can loop for ever.
    """
    trees: dict[str, list[set[str]]] = {}
    for rule in rules:
        for glob in _choices(rule.glob) if rule.allow and rule.glob[-2:] == _TREE_ENDING else ():
            if globs.literal(start := globs.fixed_start(glob)) == glob[:-1]:
                trees.setdefault(start, []).append(set(rule.modes))
    seen: set[tuple[str, Glob]] = set()

    def is_new(modes: str, glob: Glob) -> bool:
        start = globs.fixed_start(glob)
        above = (start[: end + 1] for end, char in enumerate(start) if char == "/")
        wider = (
            granted
            for folder in above
            if glob != (*globs.literal(folder), _TREE_ENDING[1])
            for granted in trees.get(folder, ())
        )
        # A hard link is allowed only within one rule, so a rule with `l` is never left to a wider one.
        if (modes, glob) in seen or ("l" not in modes and any(granted >= set(modes) for granted in wider)):
            return False
        seen.add((modes, glob))
        return True

    for rule in rules:
        if not rule.allow or rule.origin.kind != "runtime":
            yield rule
            continue
        choices = list(_choices(rule.glob))
        new = [glob for glob in choices if is_new(rule.modes, glob)]
        yield from [rule] if new == choices else (rule._replace(glob=glob) for glob in new)


def with_merged_trees(rules: Iterable[FileRule]) -> list[FileRule]:
    """Return the rules, with each runtime's grants of whole folders as one rule for each mode.

    Each `**` multiplies the states that apparmor_parser works through, and merged folders share one.
    """
    kept: list[FileRule] = []
    folders: dict[FileRule, list[Glob]] = {}
    for rule in rules:
        is_tree = rule.glob[-2:] == _TREE_ENDING and len(rule.glob) > 2
        if is_tree and rule.allow and rule.origin.kind == "runtime" and "l" not in rule.modes:
            folders.setdefault(rule._replace(glob=()), []).append(rule.glob[1:-2])
        else:
            kept.append(rule)
    return kept + [
        rule._replace(glob=(globs.SLASH, *globs.either(tops), *_TREE_ENDING))
        for rule, tops in folders.items()
    ]
