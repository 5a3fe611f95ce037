"""Finds the few rules that could match an event, by the field values that they require."""

from fencekernel.detect.fields.table import EventFields
from fencekernel.detect.sigma.load import Rule
from fencekernel.detect.sigma.values import index_key

# The rules that are always evaluated, and the others by field and value.
_Groups = tuple[list[Rule], dict[str, dict[str, list[Rule]]]]


class RuleIndex:
    """The rules that raise findings or are part of a correlation, grouped by category on first use."""

    def __init__(self, rules: list[Rule]) -> None:
        parts = {part for rule in rules for part in rule.parts}
        self._rules = [rule for rule in rules if rule.alerts or rule in parts]
        self._by_categories: dict[tuple[str, ...], _Groups] = {}

    def candidates(self, fields: EventFields) -> list[Rule]:
        always, guarded = self._by_categories.get(fields.categories) or self._build(fields.categories)
        found = always
        for field, rules in guarded.items():
            actual = fields[field]
            if actual is None:
                continue
            if type(actual) is not frozenset:
                more = rules.get(index_key(actual))
            else:
                more = [rule for value in sorted(actual) for rule in rules.get(index_key(value), ())]
            if more:
                found = list(dict.fromkeys(found + more))
        return found

    def _build(self, categories: tuple[str, ...]) -> _Groups:
        always, guarded = self._by_categories[categories] = [], {}
        for rule in self._rules:
            if rule.predicate and not rule.categories.isdisjoint(categories):
                if not rule.predicate.guard:
                    always.append(rule)
                for field, key in rule.predicate.guard or ():
                    guarded.setdefault(field, {}).setdefault(key, []).append(rule)
        return always, guarded
