"""Folds the rules' matches into findings: repeats into one match, and one act's matches into one finding."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

from fencekernel.model.attribution import CONFIDENCES
from fencekernel.model.finding import Finding, FindingKey, OtherMatch, Severity, rank

# Past this, a rule's further resources under one call and severity share a finding.
MAX_RESOURCES = 50
MAX_EVENTS = 20
OTHER_RESOURCES = "(other resources)"
# These say little of what was done, so among equally severe matches another rule names the finding.
_GENERAL_RULES = (
    "prompted-action", "apparmor-denial", "launcher-denial", "outside-manifest", "unnamed-connection",
    "unnamed-file", "unlogged-program", "new-capability",
)  # fmt: skip
MarkSuppressed = Callable[[Finding], None]


class FindingSet:
    """One session's matches. A suppression hides a rule's match, and leaves the act's other matches."""

    def __init__(self) -> None:
        self._matches: dict[FindingKey, Finding] = {}
        self._ids: dict[FindingKey, str] = {}
        self._acts: dict[str, list[FindingKey]] = {}
        self._resources: Counter[tuple[str, str | None, Severity]] = Counter()
        self._changed: dict[FindingKey, None] = {}

    def __len__(self) -> int:
        return len(self._acts)

    def add(self, match: Finding) -> None:
        key = match.key
        if key not in self._matches:
            group = (match.rule, match.tool_call, match.severity)
            if self._resources[group] >= MAX_RESOURCES:
                match.resource, match.act = OTHER_RESOURCES, f"{match.rule} {match.severity}"
                key = (match.rule, match.tool_call, f"\0{match.severity}")
            else:
                self._resources[group] += 1
        known = self._matches.setdefault(key, match)
        if known is match:
            self._ids[key], self._changed[key] = match.id, None
            self._acts.setdefault(self._ids[key], []).append(key)
            return
        is_worse = _importance(match) > _importance(known)
        kept, other = (match, known) if is_worse else (known, match)
        seen = {event.id for event in kept.events}
        kept.count += other.count - sum(event.id in seen for event in other.events)
        kept.events = (kept.events + [event for event in other.events if event.id not in seen])[:MAX_EVENTS]
        kept.act, self._matches[key] = known.act, kept
        if is_worse:
            self._changed[key] = None

    def take_changed(self, mark_suppressed: MarkSuppressed) -> list[Finding]:
        """Return the findings that are new, or that a graver match now names."""
        if not self._changed:
            return []
        changed, self._changed = self._changed, {}
        acts = dict.fromkeys(map(self._ids.__getitem__, changed))
        named = {self._matches[key].key for key in changed}
        return [finding for finding in self._findings(acts, mark_suppressed) if finding.key in named]

    def all(self, mark_suppressed: MarkSuppressed) -> list[Finding]:
        return self._findings(self._acts, mark_suppressed)

    def _findings(self, acts: Iterable[str], mark_suppressed: MarkSuppressed) -> list[Finding]:
        found = []
        for act in acts:
            matches = [self._matches[key] for key in self._acts[act]]
            for match in matches:
                mark_suppressed(match)
            found += [replace(match, act=None) for match in matches if match.suppressed is not None]
            if active := sorted((match for match in matches if match.suppressed is None), key=_precedence):
                found.append(_merged(*active))
        return found


def _importance(match: Finding) -> tuple[int, int]:
    return rank(match.severity), CONFIDENCES.index(match.confidence)


def _precedence(match: Finding) -> tuple[int, bool, int, str]:
    generality = _GENERAL_RULES.index(match.rule) if match.rule in _GENERAL_RULES else -1
    return -rank(match.severity), not match.flow, generality, match.rule


def _merged(first: Finding, *others: Finding) -> Finding:
    also = [OtherMatch(other.rule, other.severity, other.confidence) for other in others]
    found = replace(first, also=also)
    for other in others:
        found.flow, found.prompted_by = found.flow or other.flow, found.prompted_by or other.prompted_by
    return found
