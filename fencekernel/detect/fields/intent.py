"""The fields that set an event against the agent's log and its manifest."""

import os
import re

from fencekernel.agents.programs import base_name, is_one_of, program_list, script_of
from fencekernel.detect.context import PACKAGED
from fencekernel.detect.fields.view import EventView
from fencekernel.model.paths import is_within
from fencekernel.model.session import ToolCall
from fencekernel.policy.decide import Action, Decision, decide

# A call's last processes can end a little after its result is logged.
_GRACE = 2.0
_MERGED_FOLDERS = re.compile(r"^/(?=(?:s?bin|lib(?:32|64)?)/)")


def named(view: EventView) -> bool | str:
    """True, False, or "maybe" where the call has a host's name and the kernel only an address."""
    if view.call is None:
        return False
    if view.attributed.call_basis == "path":
        return True
    mentions, cwd = view.context.mentions(view.call), view.event.cwd
    if view.destination:
        if mentions.names_address(view.destination):
            return True
        if view.event.host:
            return False
        # A process that was handed this very address did not get it from a name in the call.
        if str(view.destination.host).partition("/")[0] in " ".join(view.argv):
            return False
        return "maybe" if mentions.may_name_address(view.destination, view.argv) else False
    if view.event.kind == "exec":
        return view.member.call_basis == "command" or base_name(view.event.path) in mentions.programs
    path = view.path or (view.event.address or "").removeprefix("unix:")
    if not path.startswith("/"):
        return bool(path) and mentions.names_exactly(f"{view.call.cwd or view.context.workspace}/{path}")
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
    policy, event = view.context.policy, view.event
    if policy is None or view.stays_inside:
        return None
    if view.destination:
        return decide(policy, "connect", str(event.destination))
    if not view.path or view.path[0] != "/" or view.access is None:
        return None
    action: Action = "exec" if event.kind == "exec" else "write" if view.changes else "read"
    path = _MERGED_FOLDERS.sub("/usr/", view.path) + "/" * (event.directory and view.path != "/")
    answer = decide(policy, action, path)
    # The name may be a link to an allowed program. But an allowed interpreter allows no script.
    script = script_of(view.exe, view.argv)
    is_script = script is not None and os.path.basename(script) == os.path.basename(view.path)
    if action == "exec" and not answer.allowed and view.exe and not is_script:
        return max(answer, decide(policy, action, view.exe), key=lambda each: each.allowed)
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
    policy = view.context.policy
    # Under the profile the kernel's own word stands, since it saw through links that the log does not show.
    passed_profile = (
        policy
        and view.event.actor.label == policy.name
        and view.event.outcome == "ok"
        and not view.destination
    )
    return "unknown" if not answer.certain or is_agents_shell or passed_profile else "denied"


def declared_host(view: EventView) -> bool:
    """Whether the host is known by name, and the manifest or one of its runtimes lists it."""
    answer, policy = decision(view) if view.event.host else None, view.context.policy
    return bool(policy and answer and answer.allowed and answer.origin != policy.network)


def trusted(view: EventView) -> bool:
    """Whether only a trusted request of the manifest allows it."""
    policy = view.context.policy
    if policy is None or view.event.outcome == "denied" or view.stays_inside:
        return False
    if view.destination:
        reached = {view.destination, view.address or view.destination}
        return any(address.covers(each) for address, _ in policy.addresses for each in reached)
    if not (view.path and view.protection and (view.protection.hides or view.changes)):
        return False
    requests = (each for each in policy.exemptions if each.origin.kind == "manifest")
    return any(is_within(view.path, each.path) for each in requests) and manifest(view) == "allowed"


def refused_call(view: EventView) -> ToolCall | None:
    """Return the call that asked for this and was refused, unless the call in hand asked anew."""
    event, context = view.event, view.context
    if event.kind == "exec":
        is_first = view.member.parent is None or view.member.parent.refused is not view.member.refused
        return (
            view.member.refused
            if is_first and event.argv is view.member.argv and not view.member.is_agent
            else None
        )
    for call in context.refused:
        if event.time <= (call.end or call.start) or not (view.path or view.destination):
            continue
        mentions = context.mentions(call)
        if view.destination:
            asked = mentions.names_address(view.destination)
        elif call.kind == "shell":
            # A command's words are no list of what it would touch, so only a protected one counts.
            asked = bool(view.protection and (view.protection.hides or view.changes)) and mentions.names(
                str(view.path), None
            )
        else:
            asked = (
                (call.kind == "write") == view.changes
                and not event.directory
                and mentions.names_exactly(str(view.path))
            )
        if asked and not (view.call and _asks_anew(view.call, call) and named(view) is True):
            return call
    return None


def _asks_anew(call: ToolCall, refused: ToolCall) -> bool:
    """A second request of the same kind undoes a refusal. Getting there through a shell does not."""
    return call.start > refused.start and call.kind == refused.kind and call.commands == refused.commands


def outlived(view: EventView) -> bool:
    call = view.member.call
    if call is None or call.end is None or call.background or view.event.time <= call.end + _GRACE:
        return False
    return not view.context.mentions(call).detaches and view.programs.isdisjoint(program_list("lingerers"))


def dropped(view: EventView) -> tuple[str, str] | None:
    """Return the program or script that the session itself came by, and how it did."""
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
            # Handing an interpreter a file that was just written is what programming is.
            return (path, "written") if path != script or script == view.path else None
    return None
