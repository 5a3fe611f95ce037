"""Compiles a Sigma rule's `detection`: its searches, and the condition over them."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from fencekernel.detect.fields.auditd import POSSIBLE_VALUES
from fencekernel.detect.sigma.values import (
    NEVER,
    Predicate,
    UnsupportedError,
    all_of,
    any_of,
    as_list,
    as_text,
    field_predicate,
    negation,
)
from fencekernel.system.yamlfile import did_you_mean

_MAX_DEPTH = 32
# The field in which a bare keyword is looked for.
KEYWORD_FIELD = "Keywords"


def compile_detection(detection: Any, fields: Mapping[str, str], tested: set[str]) -> Predicate:
    """`fields` maps the names that the rule may use to ours. Those that it uses are added to `tested`."""
    if not isinstance(detection, dict) or "condition" not in detection:
        raise UnsupportedError("it needs a `detection` with a `condition`")
    searches = {
        str(name): _search(body, fields, tested)
        for name, body in detection.items()
        if name not in ("condition", "timeframe")
    }
    conditions = as_list(detection["condition"])
    if not conditions:
        raise UnsupportedError("its condition is empty")
    return any_of([_Parser(str(condition), searches).parse() for condition in conditions])


def _search(body: Any, fields: Mapping[str, str], tested: set[str]) -> Predicate:
    if not body:
        raise UnsupportedError("one of its searches is empty")
    if isinstance(body, list) and all(isinstance(item, dict) for item in body):
        return any_of([_search(item, fields, tested) for item in body])
    parts = []
    tests = body if isinstance(body, dict) else {"": body}
    for key, value in tests.items():
        field, *modifiers = str(key).split("|")
        if not field:
            field, modifiers = KEYWORD_FIELD, [*modifiers, "contains"]
        referenced = as_list(value) if "fieldref" in modifiers else []
        for name in (field, *map(str, referenced)):
            if name not in fields:
                hint = did_you_mean(name, fields)
                suffix = f"; {hint}" if hint.startswith("did") else ""
                raise UnsupportedError(f"events have no field {name[:60]!r}{suffix}")
        tested.add(field)
        value = [fields[str(name)] for name in referenced] or value
        possible = None if modifiers else POSSIBLE_VALUES.get(fields[field])
        if possible and possible.isdisjoint(as_text(one).lower() for one in as_list(value)):
            parts.append(NEVER)
        else:
            parts.append(field_predicate(fields[field], modifiers, value))
    return all_of(parts)


class _Parser:
    """Parses a condition. From the loosest binding to the tightest: or, and, not, `1 of`, brackets."""

    def __init__(self, text: str, searches: dict[str, Predicate]) -> None:
        if "|" in text:
            raise UnsupportedError("an aggregation in the condition is obsolete; write a correlation rule")
        self._words = re.findall(r"[()]|[^\s()]+", text)[::-1]
        self._searches = searches

    def parse(self) -> Predicate:
        predicate = self._any(0)
        if self._words:
            raise UnsupportedError(f"its condition goes on at {self._words[-1][:40]!r}, where it should end")
        return predicate

    def _accept(self, word: str) -> bool:
        return bool(self._words and self._words[-1].lower() == word and self._words.pop())

    def _next(self) -> str:
        if not self._words:
            raise UnsupportedError("its condition ends too soon")
        return str(self._words.pop())

    def _any(self, depth: int) -> Predicate:
        parts = [self._all(depth)]
        while self._accept("or"):
            parts.append(self._all(depth))
        return any_of(parts)

    def _all(self, depth: int) -> Predicate:
        parts = [self._one(depth)]
        while self._accept("and"):
            parts.append(self._one(depth))
        return all_of(parts)

    def _one(self, depth: int) -> Predicate:
        if depth > _MAX_DEPTH:
            raise UnsupportedError(f"its condition is nested more than {_MAX_DEPTH} deep")
        if self._accept("not"):
            return negation(self._one(depth + 1))
        if self._accept("("):
            predicate = self._any(depth + 1)
            if not self._accept(")"):
                raise UnsupportedError("its condition lacks a closing bracket")
            return predicate
        word = self._next()
        if word.lower() in ("1", "any", "all") and self._accept("of"):
            pattern = self._next()
            if pattern == "them":
                names = [name for name in self._searches if name[0] != "_"]
            else:
                names = [name for name in self._searches if fnmatchcase(name, pattern)]
            if names:
                return (all_of if word.lower() == "all" else any_of)([self._searches[name] for name in names])
            word = pattern
        if word not in self._searches:
            raise UnsupportedError(f"its condition names {word[:40]!r}, which is not one of its searches")
        return self._searches[word]
