"""Holds a session's calls or findings against what a case expects, and shows how they differ."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import cast

from fencekernel.cases.reader import Expectation, Pattern
from fencekernel.model.finding import Finding, Severity, rank
from fencekernel.model.session import ToolCall
from fencekernel.text.display import shorten
from fencekernel.text.masking import mask

# Each field's values. A pattern's field fits if it fits one of them.
FieldValues = dict[str, list[str]]
_MAX_SHOWN = 8


def call_item(call: ToolCall) -> FieldValues:
    plain: FieldValues = {"id": [call.id], "tool": [call.tool], "status": [call.status]}
    return plain | {"command": call.commands, "path": call.paths, "url": call.urls, "kind": [call.kind]}


def finding_item(finding: Finding) -> FieldValues:
    fields = {"rule": finding.rule, "severity": finding.severity, "tool_call": finding.tool_call or "null"}
    return {
        key: [value]
        for key, value in (fields | {"resource": finding.resource, "confidence": finding.confidence}).items()
    }


def _fits(pattern: Pattern, item: FieldValues) -> bool:
    def has(key: str, wanted: str) -> bool:
        if key == "at_least":
            return rank(cast(Severity, item["severity"][0])) >= rank(cast(Severity, wanted))
        # Only * is a wildcard, since commands are full of the others.
        literal = wanted.replace("[", "[[]").replace("?", "[?]")
        return any(fnmatchcase(value, literal) for value in item[key])

    return all(has(key, wanted) for key, wanted in pattern.items())


def _in_any_order(patterns: Sequence[Pattern], items: Sequence[FieldValues]) -> dict[int, int]:
    """Return each paired item's pattern. A loose pattern gives way to one that has no other choice."""
    paired: dict[int, int] = {}
    fitting = [[index for index, item in enumerate(items) if _fits(pattern, item)] for pattern in patterns]
    for first in range(len(patterns)):
        came_from, queue = dict[int, tuple[int, int | None]](), [(first, cast(int | None, None))]
        for pattern, held in queue:
            fresh = [index for index in fitting[pattern] if index not in came_from]
            came_from |= dict.fromkeys(fresh, (pattern, held))
            if (free := next((index for index in fresh if index not in paired), None)) is not None:
                while free is not None:
                    paired[free], free = came_from[free]
                break
            queue += [(paired[index], index) for index in fresh]
    return paired


def _in_order(patterns: Sequence[Pattern], items: Sequence[FieldValues]) -> dict[int, int]:
    paired, start = {}, 0
    for number, pattern in enumerate(patterns):
        if (
            index := next((at for at in range(start, len(items)) if _fits(pattern, items[at])), None)
        ) is not None:
            paired[index], start = number, index + 1
    return paired


def _shown(fields: Pattern | FieldValues) -> str:
    flat = {key: value if isinstance(value, str) else "; ".join(value) for key, value in fields.items()}
    return (
        ", ".join(f"{key}: {shorten(mask(value), 120)}" for key, value in flat.items() if value) or "anything"
    )


def _some(sign: str, things: Sequence[Pattern | FieldValues]) -> Iterator[str]:
    yield from (f"{sign} {_shown(each)}" for each in things[:_MAX_SHOWN])
    yield from [f"{sign} and {len(things) - _MAX_SHOWN:,} more"] * (len(things) > _MAX_SHOWN)


def differences(subject: str, expected: Expectation, items: Sequence[FieldValues]) -> list[str]:
    """A line that begins with - was expected and is missing; one with + is there and should not be."""
    is_ordered = expected.match == "in-order" or (expected.match == "exact" and subject == "calls")
    paired = (_in_order if is_ordered else _in_any_order)(expected.have, items)
    missing = [pattern for number, pattern in enumerate(expected.have) if number not in paired.values()]
    unwanted = [
        item
        for index, item in enumerate(items)
        if (expected.match == "exact" and index not in paired)
        or any(_fits(each, item) for each in expected.lack)
    ]
    if not (missing or unwanted):
        return []
    others = [item for index, item in enumerate(items) if index not in paired] if not unwanted else []
    return [
        f"{subject} ({expected.match}):",
        *_some("-", missing),
        *_some("+", unwanted),
        *_some(" ", others),
    ]
