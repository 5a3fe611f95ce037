"""Lists the files, programs and addresses that a run used, in a form that is comparable between runs."""

from typing import NamedTuple

from fencekernel.model.attribution import AttributedEvent
from fencekernel.policy.generalise import portable


class Capability(NamedTuple):
    """An action on a resource, such as reading one file."""

    action: str
    resource: str
    # The attempt was refused.
    denied: bool = False


def used(attributed: AttributedEvent) -> list[Capability]:
    """Return what an event used or was refused. A file that was only looked for is neither."""
    event = attributed.event
    denied = event.outcome == "denied"
    if event.outcome == "failed" and (event.kind != "connect" or (event.address or "").startswith("unix:")):
        return []
    pairs: list[tuple[str, str | None]] = []
    if event.kind == "exec":
        pairs = [("exec", event.path or event.actor.exe)]
    elif event.kind == "connect":
        pairs = [("connect", event.destination)]
    elif event.kind in ("rename", "link", "delete"):
        paths = [event.target] if event.kind == "link" else [event.target, event.path]
        pairs = [("write", path) for path in paths]
    elif event.access:
        pairs = [(action, event.path) for action in event.access.split("-")]
    elif event.apparmor:
        verdict = event.apparmor[0]
        resource = verdict.name or verdict.capability or verdict.family or verdict.peer
        pairs = [(verdict.operation or "use", resource)]
    return [Capability(action, resource, denied) for action, resource in pairs if resource]


def generalise(capability: Capability, workspace: str | None, home: str | None) -> Capability:
    """Replace the workspace with `.`, the home with `~`, and whatever differs in each run with `*`."""
    resource = capability.resource
    if capability.action == "connect" and not resource.startswith("unix:"):
        return capability
    return capability._replace(resource=portable(resource, workspace, home))
