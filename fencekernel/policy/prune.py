"""Removes the rules that change nothing, since apparmor_parser takes long over them."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from fencekernel.policy import globs
from fencekernel.policy.globs import ANY_DIRECTORIES, SLASH, Either, Exclusion, Glob, reaches
from fencekernel.policy.model import DENY_WRITE, FileRule, Policy
from fencekernel.policy.path_patterns import PathPattern
from fencekernel.policy.private_tmp import outside_private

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

    rules = [rule for rule in policy.rules if rule.allow or overrides_a_grant(rule)]
    return policy.with_rules(_with_one_deep_write_denial(policy, rules))


def _with_one_deep_write_denial(policy: Policy, rules: list[FileRule]) -> list[FileRule]:
    """Merge the write denials that hold at any depth, and start them at the folders that can be written.

    This halves the time that the developer runtime takes to compile.
    """
    anywhere = outside_private(policy.private_tmp, (SLASH, ANY_DIRECTORIES))
    deep = [
        rule for rule in rules if (rule.allow, rule.modes, rule.glob[:2]) == (False, DENY_WRITE, anywhere)
    ]
    trees, folders = set[str](), {f"{folder}/" for folder in policy.private_tmp.folders}
    for rule in rules:
        start = globs.fixed_start(rule.glob)
        if not rule.allow or "w" not in rule.modes or policy.private_tmp.holds(start):
            continue
        folder = start[: start.rindex("/") + 1]
        # The grant may begin in the middle of a protected path, as it does for a worktree's repository.
        if protected := re.search(r"[^/]*\.(?:git|envrc)/", folder):
            trees.add(folder[: protected.start()])
        else:
            (folders if _is_one_name(rule.glob[len(os.fsencode(folder)) :]) else trees).add(folder)
    if not deep or any(
        f"{private}/".startswith(tuple(trees)) for private in ("", *policy.private_tmp.folders)
    ):
        return rules
    starts = [globs.literal(folder) for folder in sorted(folders)]
    starts += [(*_factored(map(globs.literal, sorted(trees))), ANY_DIRECTORIES)] if trees else []
    if not starts:
        return rules
    below_root = globs.either(start[1:] for start in starts)
    merged = (SLASH, *below_root, *_factored(rule.glob[2:] for rule in deep))
    return [*(rule for rule in rules if rule not in deep), deep[0]._replace(glob=merged)]


def _is_one_name(glob: Glob) -> bool:
    def stays_in_name(token: globs.Token) -> bool:
        if isinstance(token, Either):
            return all(map(_is_one_name, token.options))
        if isinstance(token, globs.AnyBut):
            return SLASH in token.excluded
        return token not in (SLASH, globs.Wildcard.PATH)

    return all(map(stays_in_name, glob[:-1] if glob[-1:] == (globs.MAYBE_DIRECTORY,) else glob))


def _factored(options: Iterable[Glob]) -> Glob:
    """Return one glob for any of the options, in which they share their beginnings."""
    by_first: dict[Glob, list[Glob]] = {}
    for option in dict.fromkeys(options):
        by_first.setdefault(option[:1], []).append(option[1:])
    return globs.either(
        first + (_factored(rests) if rests[1:] else rests[0]) for first, rests in by_first.items()
    )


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
        if is_tree and rule.allow and rule.origin.kind == "runtime":
            folders.setdefault(rule._replace(glob=()), []).append(rule.glob[1:-2])
        else:
            kept.append(rule)
    return kept + [
        rule._replace(glob=(SLASH, *globs.either(tops), *_TREE_ENDING)) for rule, tops in folders.items()
    ]
