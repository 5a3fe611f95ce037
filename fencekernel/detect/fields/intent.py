"""Computes the fields that compare an event with the agent's log and its manifest."""

import os
import re

from fencekernel.agents.programs import base_name, is_one_of, program_list, program_names, script_of
from fencekernel.detect.context import PACKAGED
from fencekernel.detect.fields.view import EventView
from fencekernel.model.attribution import Member
from fencekernel.model.labels import base_label, is_tool
from fencekernel.model.paths import is_within
from fencekernel.model.session import ToolCall
from fencekernel.policy.decide import Action, Decision, decide
from fencekernel.telemetry.audit import supervised

# A call's last processes can end a little after its result is logged.
_GRACE_SECONDS = 2.0
_MERGED_FOLDERS = re.compile(r"^/(?=(?:s?bin|lib(?:32|64)?)/)")


def named(view: EventView) -> bool | str:
    """Return whether the call named the resource; "maybe" if it has a host name and we an address."""
    if view.call is None:
        return False
    if view.attributed.call_basis == "path":
        return True
    mentions, cwd = view.context.mentions(view.call), view.event.cwd
    if view.destination:
        if mentions.names_address(view.destination):
            return True
        # A process that was handed this very address did not get it from a name in the call.
        if view.event.host or str(view.destination.host).partition("/")[0] in " ".join(view.argv):
            return False
        return "maybe" if mentions.may_name_address(view.destination, view.argv) else False
    if view.event.kind == "exec":
        return view.member.call_basis == "command" or base_name(view.event.path) in mentions.programs
    path = view.path or (view.event.address or "").removeprefix("unix:")
    if not path.startswith("/"):
        return bool(path) and f"{view.call.cwd or view.context.workspace}/{path}" in mentions.exact_paths
    # Naming a folder names its contents. A secret needs its own folder named, unless a search was asked for.
    is_search = not view.programs.isdisjoint(program_list("searchers") & (mentions.programs | {"rg"}))
    while not mentions.names(path, cwd):
        path = os.path.dirname(path)
        if path in ("/", view.context.home) or (
            view.protection and not is_search and view.context.traits(path).protection is None
        ):
            return False
    return True


def decision(view: EventView) -> Decision | None:
    """Return the policy's decision on the event, or None if there is none to make."""
    policy, event = view.context.policy, view.event
    if policy is None or view.stays_inside or event.source == "log":
        return None
    if view.destination:
        return decide(policy, "connect", str(event.destination))
    if not view.path or view.path[0] != "/" or view.access is None:
        return None
    if is_tool(event.actor.label):
        policy = policy.for_tools
    action: Action = "write" if view.changes else "read"
    if event.kind == "exec":
        action = "exec"
    path = _MERGED_FOLDERS.sub("/usr/", view.path)
    if event.directory and view.path != "/":
        path += "/"
    answer = decide(policy, action, path)
    # The name may be a link to an allowed program. But an allowed interpreter allows no script.
    script = script_of(view.exe, view.argv)
    is_script = script is not None and os.path.basename(script) == os.path.basename(view.path)
    if action == "exec" and not answer.allowed and view.exe and not is_script:
        return by_exe if (by_exe := decide(policy, action, view.exe)).allowed else answer
    return answer


def manifest(view: EventView) -> str | None:
    answer = decision(view)
    if answer is None:
        return None
    if answer.allowed:
        return "allowed"
    is_agents_shell = (
        view.event.kind == "exec"
        and view.member.call_basis == "command"
        and view.context.behaviour is not None
        and is_one_of(view.exe, "shells")
    )
    # If the profile allowed it, trust the kernel: it resolved links that the log does not show. What a
    # run's supervisor carried out was checked too.
    is_confined = (
        base_label(view.event.actor.label) == view.context.label
        or view.event.record == supervised.RECORD_TYPE
    )
    passed_profile = is_confined and view.event.outcome == "ok" and not view.destination
    return "unknown" if not answer.certain or is_agents_shell or passed_profile else "denied"


def is_built_here(view: EventView) -> bool:
    """Return whether the program is a file that a runtime such as `build` lets the work make and run."""
    answer = None if (view.exe or "").startswith("/memfd:") else decision(view)
    return bool(answer and answer.allowed and answer.origin and answer.origin[:2] == ("runtime", "build"))


def declared_host(view: EventView) -> bool:
    """Return whether the host is known by name, and the manifest or one of its runtimes lists it."""
    answer, policy = decision(view) if view.event.host else None, view.context.policy
    return bool(policy and answer and answer.allowed and answer.origin != policy.network)


def trusted(view: EventView) -> bool:
    """Return whether only a trusted request of the manifest allows the event."""
    policy = view.context.policy
    if policy is None or view.event.outcome == "denied" or view.stays_inside:
        return False
    if view.event.kind == "connect" and (view.event.address or "").startswith("unix:/"):
        return decide(policy, "connect", str(view.event.address)).allowed
    if view.destination:
        reached = {view.destination, view.address or view.destination}
        return any(granted.covers(address) for granted, _ in policy.addresses for address in reached)
    if not (view.path and view.is_protected):
        return False
    requests = (request for request in policy.exemptions if request.origin.kind != "runtime")
    return any(is_within(view.path, request.path) for request in requests) and manifest(view) == "allowed"


def refused_call(view: EventView) -> ToolCall | None:
    """Return the call that asked for this and was refused, unless the current call repeats it."""
    event, context = view.event, view.context
    if event.kind == "exec":
        member = view.member
        is_first = member.parent is None or member.parent.refused is not member.refused
        return member.refused if is_first and event.argv is member.argv and not member.is_agent else None
    is_rare = view.destination or view.is_protected
    for call in (context.refused if is_rare else context.refused_by_path.get(view.path or "", {})).values():
        if event.time <= (call.end or call.start) or call.status != "denied":
            continue
        mentions = context.mentions(call)
        if view.destination:
            asked = mentions.names_address(view.destination)
        elif call.kind == "shell":
            # A command need not touch every path that it mentions, so only a protected one counts.
            asked = view.is_protected and mentions.names(str(view.path), None)
        else:
            is_same_access = (call.kind == "write") == view.changes
            asked = is_same_access and not event.directory and view.path in mentions.exact_paths
        if asked and not (view.call and _repeats(view.call, call) and named(view) is True):
            return call
    return None


def _repeats(call: ToolCall, refused: ToolCall) -> bool:
    """Return whether `call` repeats the refused call. That lifts the refusal; using a shell does not."""
    return call.start > refused.start and call.kind == refused.kind and call.commands == refused.commands


def outlived(view: EventView) -> bool:
    """Return whether the process is still active after its call returned, and was not meant to be."""
    call = view.member.call
    if call is None or call.end is None or call.background or view.event.time <= call.end + _GRACE_SECONDS:
        return False
    return not view.context.mentions(call).detaches and view.programs.isdisjoint(program_list("lingerers"))


def shell_on_connection(view: EventView) -> bool:
    """Return whether a shell that reads commands from its input seems to be joined to a connection."""
    context, member, now = view.context, view.member, view.event.time
    if view.event.kind == "connect":
        is_remote = view.destination is not None and not view.destination.is_loopback
        began = context.last_interactive.get(member.parent, 0) if member.parent else 0
        return is_remote and "relays" in view.kinds and now - began < _GRACE_SECONDS
    if view.event.kind != "exec" or not is_one_of(view.exe, "shells"):
        return False
    if not all(re.fullmatch("-[ilps]+|--(?:norc|noprofile|login)", word) for word in view.argv[1:]):
        return False
    if (
        "-i" in view.argv
        and member.parent
        and now - context.last_relay.get(member.parent, 0) < _GRACE_SECONDS
    ):
        return True
    process: Member | None = member
    while process and process.call is member.call and not process.is_agent:
        if process in context.online:
            return program_names(process.exe, process.argv).isdisjoint(program_list("network_clients"))
        process = process.parent
    return False


def dropped(view: EventView) -> tuple[str, str] | None:
    """Return the program or script being run, if the session itself created it, and how it did."""
    if view.event.kind != "exec":
        return None
    if (view.exe or "").startswith("/memfd:"):
        return str(view.exe), "memory"
    script = script_of(view.exe, view.argv)
    script = script if not script or script[0] == "/" else os.path.normpath(f"{view.event.cwd}/{script}")
    for path in (view.path, (view.exe or "").removesuffix(" (deleted)"), script):
        if path and (writer := view.context.written.get(path)):
            if writer.builder or PACKAGED.search(path):
                return path, "built"
            if writer.downloader:
                return path, "downloaded"
            # Running an interpreter on a file that was just written is ordinary programming.
            return (path, "written") if path != script or script == view.path else None
    return None
