"""Compares what two recorded sessions used."""

from typing import NamedTuple

from fencekernel.evidence.capabilities import Capability, generalise, used
from fencekernel.evidence.layout import find_recordings
from fencekernel.evidence.reader import StoredSession
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.codec import gap_object
from fencekernel.model.errors import InputError
from fencekernel.model.gap import Gap
from fencekernel.model.json_values import JsonObject
from fencekernel.model.report import SessionSummary
from fencekernel.model.sink import EventCallback

# Each capability, with the tool call that first used it.
Capabilities = dict[Capability, str | None]


class Difference(NamedTuple):
    """The capabilities that the later session added and removed, and the number that both used."""

    before: SessionSummary
    after: SessionSummary
    added: Capabilities
    removed: Capabilities
    shared: int

    @property
    def gaps(self) -> list[Gap]:
        return [*self.before.gaps, *self.after.gaps]

    def to_dict(self) -> JsonObject:
        changes = {
            name: [capability._asdict() | {"tool_call": call} for capability, call in found.items()]
            for name, found in (("added", self.added), ("removed", self.removed))
        }
        names = {"before": self.before.session.id, "after": self.after.session.id}
        return {"schema": 1, **names, **changes, "gaps": [gap_object(gap, masked=True) for gap in self.gaps]}


def compare_recordings(before: str, after: str) -> Difference:
    (first, old), (second, new) = _capabilities(before), _capabilities(after)
    added = {key: new[key] for key in sorted(new.keys() - old)}
    removed = {key: old[key] for key in sorted(old.keys() - new)}
    return Difference(first, second, added, removed, len(new) - len(added))


def _capabilities(name: str) -> tuple[SessionSummary, Capabilities]:
    found = find_recordings(name)
    if len(found) > 1:
        hint = f"name one of them, such as {found[0][0].parent}"
        raise InputError(f"holds {len(found)} sessions", source=name, hint=hint)
    exact: Capabilities = {}

    def note(attributed: AttributedEvent) -> None:
        for capability in used(attributed):
            exact[capability] = exact.get(capability) or attributed.call_id

    summary = StoredSession(found[0]).replay(EventCallback(note))
    general: Capabilities = {}
    for capability, call in exact.items():
        key = generalise(capability, summary.session.cwd, summary.home)
        general[key] = general.get(key) or call
    return summary, general
