"""Lists the files, programs and addresses that a run used, in a form that is comparable between runs."""

import re
from typing import NamedTuple

from fencekernel.agents.behaviour import of_any_agent
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.paths import is_within

# What differs in each run: ids, dates, counters and mkstemp's letters.
_VOLATILE = re.compile(
    r"(?<=^/proc/)\d+(?:/task/\d+)?|(?<=^/dev/pts/)\d+|(?<=/fd/)\d+$|(?<=/objects/)[0-9a-f]{2}(?=/)"
    r"|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|\d{4}[-/]\d\d[-/]\d\d(?:T[\d:-]{5,8})?"
    r"|(?<![0-9A-Za-z])(?:\d{10,}-[0-9a-z]{6}|(?=[a-f]*\d)[0-9a-f]{8,}|\d{4,})(?![0-9A-Za-z])"
    r"|(?<=/tmp_obj_)\w{6}|(?<=/tmp\.)\w{6,10}(?=/|$)|(?<=/tmp)[a-z0-9_]{8}(?![a-z0-9_])"
    + "".join(f"|{pattern}" for pattern in of_any_agent("volatile_names"))
)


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
    for folder, name in ((workspace, "."), (home, "~")):
        if folder and folder != "/" and (name == "~" or folder != home) and is_within(resource, folder):
            resource = name + resource[len(folder) :]
    return capability._replace(resource=_VOLATILE.sub("*", resource))
