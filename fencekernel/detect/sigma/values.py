"""Compiles a Sigma field test (a field, its modifiers and its values) into a predicate."""

import base64
import fnmatch
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from ipaddress import ip_address, ip_network
from typing import Any, NamedTuple

Fields = Mapping[str, Any]
Test = Callable[[Any], bool]
# A field, and the last part of the lower-cased value that it must have.
IndexKeys = frozenset[tuple[str, str]]

_PLACES = ("contains", "startswith", "endswith")
COMPARISONS = {"lt": operator.lt, "lte": operator.le, "gt": operator.gt, "gte": operator.ge}
_REGEX_FLAGS = {"i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL}
_OTHER_MODIFIERS = ("all", "re", "cidr", "exists", "cased", "neq", "fieldref", "base64", "base64offset")
MODIFIERS = (*_PLACES, *COMPARISONS, *_REGEX_FLAGS, *_OTHER_MODIFIERS)
# The result of a test on one of these is remembered for each value.
_FIELDS_WITH_FEW_VALUES = (
    "AgentFile", "Confidence", "Dropped", "Expected", "HasLog", "Image", "Manifest", "Named", "OtherProcess",
    "Outlived", "Program", "ProgramKind", "ReadsStandardInput", "Refused", "Runtime", "ShellOnConnection",
    "Syscall", "ToolName", "Trusted",
)  # fmt: skip


class UnsupportedError(Exception):
    """A rule is valid Sigma, or may be, but cannot be evaluated here."""


class Predicate(NamedTuple):
    """A compiled test of an event's fields."""

    holds: Callable[[Fields], bool]
    # It can hold only for events that meet one of these, which is what rules are indexed by.
    guard: IndexKeys | None = None
    # Returns what is left to test once some fields are known, if that may be less than all of it.
    simplify: "Callable[[Fields], Predicate | None] | None" = None

    def given(self, known: Fields) -> "Predicate":
        """Return the test for events that have these values. It is NEVER or ALWAYS if they decide it."""
        return (self.simplify and self.simplify(known)) or self


# A test for a value that no event of ours has.
NEVER = Predicate(lambda _: False)
ALWAYS = Predicate(lambda _: True)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else str(value).lower()


@lru_cache(maxsize=4096, typed=True)
def index_key(value: Any) -> str:
    return as_text(value).rpartition("/")[2].lower()


def _each(actual: Any) -> Iterable[Any]:
    """Return a field's values. One with several, such as a process's names, matches if one of them does."""
    return actual if isinstance(actual, frozenset) else (actual,)


def all_of(parts: list[Predicate]) -> Predicate:
    if NEVER in parts:
        return NEVER
    parts = [part for part in parts if part is not ALWAYS] or [ALWAYS]
    if len(parts) == 1:
        return parts[0]
    tests = [part.holds for part in parts]
    guard = next((part.guard for part in parts if part.guard), None)

    def holds(fields: Fields) -> bool:
        for test in tests:  # noqa: SIM110 (a loop is several times faster)
            if not test(fields):
                return False
        return True

    return Predicate(holds, guard, lambda known: all_of([part.given(known) for part in parts]))


def any_of(parts: list[Predicate]) -> Predicate:
    if ALWAYS in parts:
        return ALWAYS
    parts = [part for part in parts if part is not NEVER] or [NEVER]
    if len(parts) == 1:
        return parts[0]
    tests, guards = [part.holds for part in parts], [part.guard for part in parts if part.guard]
    guard = frozenset().union(*guards) if len(guards) == len(parts) else None

    def holds(fields: Fields) -> bool:
        for test in tests:  # noqa: SIM110 (a loop is several times faster)
            if test(fields):
                return True
        return False

    return Predicate(holds, guard, lambda known: any_of([part.given(known) for part in parts]))


def negation(inner: Predicate) -> Predicate:
    if inner in (NEVER, ALWAYS):
        return ALWAYS if inner is NEVER else NEVER
    test = inner.holds
    return Predicate(lambda fields: not test(fields), None, lambda known: negation(inner.given(known)))


def _of_one_field(field: str, holds: Callable[[Fields], bool], guard: IndexKeys | None = None) -> Predicate:
    def simplify(known: Fields) -> Predicate | None:
        return (ALWAYS if holds(known) else NEVER) if field in known else None

    return Predicate(holds, guard, simplify)


def _split_wildcards(value: str) -> list[str]:
    """Return literal text and wildcards in turn. A backslash escapes only a wildcard or itself."""
    pieces = [""]
    for escaped, wildcard, plain in re.findall(r"\\([*?\\])|([*?])|(.)", value, re.DOTALL):
        if wildcard:
            pieces += [wildcard, ""]
        else:
            pieces[-1] += escaped or plain
    return pieces


def _string_test(value: str, place: str | None, *, cased: bool) -> Test:
    pieces = _split_wildcards(value if cased else value.lower())
    fold: Callable[[Any], str] = as_text if cased else lambda actual: as_text(actual).lower()
    if len(pieces) == 1:
        compare = {"contains": operator.contains, "startswith": str.startswith, "endswith": str.endswith}
        matches: Callable[[str, str], bool] = compare.get(place or "", operator.eq)  # type: ignore[assignment]
        return lambda actual: matches(fold(actual), pieces[0])
    # fnmatch's translation does not backtrack, whatever the text.
    pattern = "".join(
        piece if index % 2 else re.sub(r"([*?\[])", r"[\1]", piece) for index, piece in enumerate(pieces)
    )
    if place in ("contains", "endswith"):
        pattern = "*" + pattern
    if place in ("contains", "startswith"):
        pattern += "*"
    compiled = re.compile(fnmatch.translate(pattern))
    return lambda actual: compiled.match(fold(actual)) is not None


def _base64_forms(value: str, *, shifted: bool) -> list[str]:
    data = value.encode("utf-8", "replace")
    if not shifted:
        return [base64.b64encode(data).decode()]
    # Leave off the characters that depend on the neighbouring bytes.
    return [
        base64.b64encode(b" " * shift + data).decode()[(0, 2, 3)[shift] : (shift + len(data)) * 4 // 3]
        for shift in range(3)
    ]


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return float("nan")


def _in_network(text: str) -> Test:
    try:
        network = ip_network(text, strict=False)
    except ValueError:
        raise UnsupportedError(f"{text!r} is not a network, as `cidr` needs") from None

    def test(actual: Any) -> bool:
        try:
            return ip_address(actual) in network
        except ValueError:
            return False

    return test


def _value_test(value: Any, modifiers: list[str], place: str | None) -> Test:
    if isinstance(value, dict | list):
        raise UnsupportedError("a field's value must be text, a number or a list of those")
    text = as_text(value)
    if "re" in modifiers:
        try:
            pattern = re.compile(text, sum(flag for name, flag in _REGEX_FLAGS.items() if name in modifiers))
        except (re.error, RecursionError, OverflowError) as error:
            message = f"Python cannot compile the regular expression {text[:60]!r}: {error}"
            raise UnsupportedError(message) from None
        return lambda actual: pattern.search(as_text(actual)) is not None
    if "cidr" in modifiers:
        return _in_network(text)
    if compare := next((function for name, function in COMPARISONS.items() if name in modifiers), None):
        return lambda actual: bool(compare(_number(actual), _number(value)))
    if "base64" in modifiers or "base64offset" in modifiers:
        forms = _base64_forms(text, shifted="base64offset" in modifiers)
        tests = [_string_test(form, place, cased=True) for form in forms]
        return lambda actual: any(test(actual) for test in tests)
    return _string_test(text, place, cased="cased" in modifiers)


def field_predicate(field: str, modifiers: list[str], given: Any) -> Predicate:
    if unknown := [name for name in modifiers if name not in MODIFIERS]:
        raise UnsupportedError(f"the modifier {unknown[0]!r} is not supported")
    values = as_list(given)
    if "exists" in modifiers:
        return _of_one_field(field, lambda fields: (fields[field] is not None) == (as_text(given) == "true"))
    combine = all if "all" in modifiers else any
    place = next((name for name in modifiers if name in _PLACES), None)
    if "fieldref" in modifiers:

        def refers(fields: Fields, other: str) -> bool:
            literals = (re.sub(r"([*?\\])", r"\\\1", as_text(value)) for value in _each(fields[other]))
            tests = [_string_test(literal, place, cased=False) for literal in literals]
            return fields[other] is not None and any(any(map(test, _each(fields[field]))) for test in tests)

        return Predicate(
            lambda fields: (
                fields[field] is not None
                and combine(refers(fields, other) for other in values) != ("neq" in modifiers)
            )
        )
    takes_null, negated = None in values or not values, "neq" in modifiers
    tests = [_value_test(value, modifiers, place) for value in values if value is not None]

    def passes(actual: Any) -> bool:
        if actual is None:
            return takes_null and not negated
        actuals = _each(actual)
        return (bool(tests) and combine(any(map(test, actuals)) for test in tests)) != negated

    test = lru_cache(maxsize=32, typed=True)(passes) if field in _FIELDS_WITH_FEW_VALUES else passes
    is_plain = not takes_null and not any(
        len(_split_wildcards(as_text(value))) > 1 or "\\" in as_text(value) for value in values
    )
    ends_a_name = modifiers == ["endswith"] and all("/" in as_text(value) for value in values)
    is_guarded = is_plain and (not modifiers or ends_a_name)
    guard = frozenset((field, index_key(value)) for value in values) if is_guarded else None
    return _of_one_field(field, lambda fields: test(fields[field]), guard)
