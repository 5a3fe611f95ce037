"""Finds the rules that match an event, and runs as few of their tests as it can."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from fencekernel.detect.fields.table import EventFields
from fencekernel.detect.sigma.load import Rule
from fencekernel.detect.sigma.values import NEVER, Fields, index_key

# The fields that an event's shape settles. They cost little to work out, and have few values.
_SHAPE_FIELDS = (
    "Kind", "Outcome", "Access", "Directory", "AppArmor", "Launcher", "Area", "Protection",
    "ProtectionCategory", "HasLog", "Syscall",
)  # fmt: skip
# These have one value for every event of a session with no manifest.
_POLICY_FIELDS = ("Manifest", "Trusted", "DeclaredHost")
_MAX_SHAPES = 4096


class _Test(NamedTuple):
    """What is left of a rule for events of one shape."""

    rule: Rule
    holds: Callable[[Fields], bool]


# The tests that are always run, and the others by the field and the value that they require.
_Groups = tuple[list[_Test], dict[str, dict[str, list[_Test]]]]


def _shape(fields: EventFields) -> tuple[Any, ...]:
    """Return a key that is the same only for events whose categories and `_SHAPE_FIELDS` are."""
    view = fields.view
    event, traits, protection = view.event, view.traits, view.protection
    return (
        fields.categories, event.kind, event.source, event.outcome, view.access, event.directory,
        event.apparmor[-1].outcome if event.apparmor else None, not event.refusal, traits and traits.area,
        protection and protection.name, view.context.session.has_log, event.syscall,
        view.context.policy is None,
    )  # fmt: skip


class RuleIndex:
    """The rules that raise findings or are part of a correlation, simplified for each shape of event."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        parts = {part for rule in rules for part in rule.parts}
        self._rules = [rule for rule in rules if rule.alerts or rule in parts]
        self._by_shape: dict[tuple[Any, ...], _Groups] = {}

    def matching(self, fields: EventFields) -> list[Rule]:
        shape = _shape(fields)
        if (groups := self._by_shape.get(shape)) is None:
            # A log may hold any number as a syscall.
            if len(self._by_shape) >= _MAX_SHAPES:
                self._by_shape.clear()
            groups = self._by_shape[shape] = self._build(fields)
        tests, guarded = groups
        for field, by_value in guarded.items():
            actual = fields[field]
            if actual is None:
                continue
            if type(actual) is not frozenset:
                more = by_value.get(index_key(actual))
            else:
                more = [test for value in sorted(actual) for test in by_value.get(index_key(value), ())]
            if more:
                tests = list(dict.fromkeys(tests + more))
        return [rule for rule, holds in tests if holds(fields)] if tests else []

    def _build(self, fields: EventFields) -> _Groups:
        settled = (*_SHAPE_FIELDS, *(_POLICY_FIELDS if fields.view.context.policy is None else ()))
        known = {name: fields[name] for name in settled}
        always: list[_Test] = []
        guarded: dict[str, dict[str, list[_Test]]] = {}
        for rule in self._rules:
            if rule.predicate is None or rule.categories.isdisjoint(fields.categories):
                continue
            if (rest := rule.predicate.given(known)) is NEVER:
                continue
            test = _Test(rule, rest.holds)
            if not rest.guard:
                always.append(test)
            for field, key in sorted(rest.guard or ()):
                guarded.setdefault(field, {}).setdefault(key, []).append(test)
        return always, guarded


# Sessions share an index, since each shape is simplified only when it first occurs.
index_of = lru_cache(maxsize=2)(RuleIndex)
