"""Compares a session's calls or findings with what a case expects, and describes the differences."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import cast

from fencekernel.cases.reader import Expectation, Pattern
from fencekernel.model.finding import Finding, Severity, rank
from fencekernel.model.session import ToolCall
from fencekernel.text.display import shorten
from fencekernel.text.masking import mask

# Each field's values. A pattern's field matches if it matches any of them.
FieldValues = dict[str, list[str]]
_MAX_SHOWN = 8


def call_item(call: ToolCall) -> FieldValues:
    plain: FieldValues = {"id": [call.id], "tool": [call.tool], "status": [call.status]}
    return plain | {"command": call.commands, "path": call.paths, "url": call.urls, "kind": [call.kind]}


def finding_item(finding: Finding) -> FieldValues:
    fields = {"rule": finding.rule, "severity": finding.severity, "tool_call": finding.tool_call or "null"}
    fields |= {"resource": finding.resource, "confidence": finding.confidence}
    return {key: [value] for key, value in fields.items()}


def finding_differences(expected: Expectation, findings: Sequence[Finding]) -> list[str]:
    """Compare findings with a case, which may list an act once, or once for each rule that matched it."""
    matches = []
    for finding in findings:
        matches += [finding, *(replace(finding, **other._asdict()) for other in finding.also)]
    matches.sort(key=lambda match: (match.time, match.rule, match.resource))
    items = list(map(finding_item, matches))
    lines = differences("findings", expected, items)
    has_unwanted = any(_matches(pattern, item) for pattern in expected.lack for item in items)
    if (
        lines
        and not has_unwanted
        and not differences("findings", expected, list(map(finding_item, findings)))
    ):
        return []
    return lines


def _matches(pattern: Pattern, item: FieldValues) -> bool:
    def has(key: str, wanted: str) -> bool:
        if key == "at_least":
            return rank(cast(Severity, item["severity"][0])) >= rank(cast(Severity, wanted))
        # Only * is a wildcard, since commands often contain ? and [.
        literal = wanted.replace("[", "[[]").replace("?", "[?]")
        return any(fnmatchcase(value, literal) for value in item[key])

    return all(has(key, wanted) for key, wanted in pattern.items())


def _pair_in_any_order(patterns: Sequence[Pattern], items: Sequence[FieldValues]) -> dict[int, int]:
    """Return a maximum matching, from item index to pattern index."""
    paired: dict[int, int] = {}
    candidates = [
        [index for index, item in enumerate(items) if _matches(pattern, item)] for pattern in patterns
    ]
    for first in range(len(patterns)):
        # Search breadth first for a free item, moving earlier patterns to other items if need be.
        came_from: dict[int, tuple[int, int | None]] = {}
        queue: list[tuple[int, int | None]] = [(first, None)]
        for pattern, held_item in queue:
            unvisited = [index for index in candidates[pattern] if index not in came_from]
            came_from |= dict.fromkeys(unvisited, (pattern, held_item))
            if (free := next((index for index in unvisited if index not in paired), None)) is not None:
                while free is not None:
                    paired[free], free = came_from[free]
                break
            queue += [(paired[index], index) for index in unvisited]
    return paired


def _pair_in_order(patterns: Sequence[Pattern], items: Sequence[FieldValues]) -> dict[int, int]:
    paired, start = {}, 0
    for number, pattern in enumerate(patterns):
        index = next((at for at in range(start, len(items)) if _matches(pattern, items[at])), None)
        if index is not None:
            paired[index], start = number, index + 1
    return paired


def _describe(fields: Pattern | FieldValues) -> str:
    flat = {key: value if isinstance(value, str) else "; ".join(value) for key, value in fields.items()}
    text = ", ".join(f"{key}: {shorten(mask(value), 120)}" for key, value in flat.items() if value)
    return text or "anything"


def _diff_lines(sign: str, rows: Sequence[Pattern | FieldValues]) -> Iterator[str]:
    yield from (f"{sign} {_describe(row)}" for row in rows[:_MAX_SHOWN])
    if len(rows) > _MAX_SHOWN:
        yield f"{sign} and {len(rows) - _MAX_SHOWN:,} more"


def differences(subject: str, expected: Expectation, items: Sequence[FieldValues]) -> list[str]:
    """Return a diff, empty if the case passes. `-` marks a missing item, and `+` an unwanted one."""
    is_ordered = expected.match == "in-order" or (expected.match == "exact" and subject == "calls")
    paired = (_pair_in_order if is_ordered else _pair_in_any_order)(expected.have, items)
    missing = [pattern for number, pattern in enumerate(expected.have) if number not in paired.values()]
    unwanted = [
        item
        for index, item in enumerate(items)
        if (expected.match == "exact" and index not in paired)
        or any(_matches(pattern, item) for pattern in expected.lack)
    ]
    if not (missing or unwanted):
        return []
    lines = [f"{subject} ({expected.match}):", *_diff_lines("-", missing), *_diff_lines("+", unwanted)]
    if not unwanted:
        lines += _diff_lines(" ", [item for index, item in enumerate(items) if index not in paired])
    return lines
