"""The fields that set an event against the agent's log, its habits and its manifest."""

import os
import re

from fencekernel.detect.view import View
from fencekernel.model.attribution import Member
from fencekernel.model.paths import is_within
from fencekernel.model.session import ToolCall
from fencekernel.policy import habits
from fencekernel.policy.decide import Action, Decision, decide

# A call's last processes can end a little after its result is logged.
_GRACE = 2.0
# DNS in its forms, and the ports that glibc "connects" to in order to sort addresses.
_RESOLVER_PORTS = (53, 853, 5353, 5355, 0, 65535)
_MERGED_FOLDERS = re.compile(r"^/(?=(?:s?bin|lib(?:32|64)?)/)")
_PACKAGED = re.compile(r"/(?:node_modules|site-packages|\.?venv|\.tox)/")


def named(view: View) -> bool | str:
    """True, False, or "maybe" where the call has a host's name and the kernel only an address."""
    if view.call is None:
        return False
    if view.attributed.call_basis == "path":
        return True
    mentions, cwd = view.context.mentions(view.call), view.event.cwd
    if view.destination:
        if mentions.names_address(view.destination):
            return True
        # A process that was handed this very address did not get it from a name in the call.
        if str(view.destination.host).partition("/")[0] in " ".join(view.argv):
            return False
        return "maybe" if mentions.may_name_address(view.destination, view.argv) else False
    if view.event.kind == "exec":
        return view.member.call_basis == "command" or habits.base_name(view.event.path) in mentions.programs
    path = view.path or (view.event.address or "").removeprefix("unix:")
    if not path.startswith("/"):
        return bool(path) and mentions.names_exactly(f"{view.call.cwd or view.context.workspace}/{path}")
    # Naming a folder names its contents. A secret needs its own folder named, unless a search was asked for.
    is_search = not view.programs.isdisjoint(habits.programs("searchers") & (mentions.programs | {"rg"}))
    while not mentions.names(path, cwd):
        path = os.path.dirname(path)
        if path in ("/", view.context.home) or (
            view.protection and not is_search and view.context.traits(path).protection is None
        ):
            return False
    return True


def expected(view: View) -> bool:
    """Whether this is a program doing the job that the call, or the agent, started it for."""
    if view.protection:
        fitting = habits.owners(view.protection.name)
    elif view.event.kind == "connect":
        fitting = habits.programs("network_clients")
    else:
        return False
    names = {"git" if name.startswith("git-") else name for name in view.programs}
    if names.isdisjoint(fitting):
        return False
    if view.call is None:
        return _is_helper(view, view.member)
    if view.destination and str(view.destination.host).partition("/")[0] in " ".join(view.argv):
        return False
    # git runs ssh, and npx npm.
    started_by = (
        habits.program_names(view.member.parent.exe, view.member.parent.argv)
        if view.member.parent
        else frozenset()
    )
    asked_for = view.context.mentions(view.call).programs
    return not asked_for.isdisjoint(names) or ("git" in started_by & asked_for and "ssh" in names)


def _is_helper(view: View, member: Member) -> bool:
    """Whether the agent started it for its own ends, through nothing but programs that it is known to use."""
    own = view.context.habits
    if member.call or member.unlogged or own is None:
        return False
    process: Member | None = member
    while process and not process.is_agent:
        if process.exe and habits.base_name(process.exe) not in own.helpers:
            return False
        process = process.parent
    return True


def _own_agents(view: View) -> set[str]:
    """The agents that this process is a run of."""
    if habits.base_name(view.argv[0] if view.argv else "") in habits.programs("searchers"):
        return set()
    running = {name for name, agent in habits.agents().items() if agent.is_program(view.exe, view.argv)}
    return running | ({view.context.session.agent} if view.member.is_agent else set())


def agent_file(view: View) -> str | None:
    kinds = {kind for _, kind in view.traits.uses} if view.traits else set()
    is_this_log = view.path == os.path.abspath(view.context.session.source)
    return "credentials" if "credentials" in kinds else "log" if "logs" in kinds or is_this_log else None


def runtime(view: View) -> bool:
    """Whether this is something that the agent, or the C library, does for itself."""
    member, context = view.member, view.context
    if view.event.kind == "connect":
        if view.destination is None:
            return (
                bool(view.event.address)
                and ("", "incidental") in context.traits(str(view.event.address)[5:] or "/").uses
            )
        if view.destination.port in _RESOLVER_PORTS and str(view.destination.host).partition("/")[
            0
        ] not in " ".join(view.argv):
            return True
        has_model = context.session.agent not in habits.programs("without_a_model")
        return (member.is_agent and has_model) or (view.call is None and expected(view))
    uses = view.traits.uses if view.traits else frozenset()
    if uses and any(
        agent in _own_agents(view) and kind != "files" and (kind != "reads" or not view.changes)
        for agent, kind in uses
    ):
        return True
    if kind := agent_file(view):
        return kind == "log" and (member.is_agent or not view.changes)
    if view.protection and (view.protection.hides or view.changes):
        return view.call is None and expected(view)
    if view.event.kind == "exec":
        is_wrapper = member.call_basis == "command" and bool(_own_agents(view))
        return (
            member.is_agent
            or is_wrapper
            or (context.session.agent, "runs") in uses
            or (
                _is_helper(view, member)
                and context.habits is not None
                and habits.base_name(view.exe) in context.habits.helpers
            )
        )
    if (context.session.agent, "files") in uses or ("", "incidental") in uses:
        return True
    is_own_process = view.call is None and context.habits is not None and _is_helper(view, member)
    # A program in the agent's place may be anything, so only a real one is let off for whatever it reads.
    return (
        is_own_process
        and not view.changes
        and (
            not member.is_agent
            or any(agent.is_program(member.exe, member.argv) for agent in habits.agents().values())
        )
    )


def decision(view: View) -> Decision | None:
    policy, event = view.context.policy, view.event
    if policy is None:
        return None
    if view.destination:
        return decide(policy, "connect", str(event.address))
    if not view.path or view.path[0] != "/" or view.access is None:
        return None
    action: Action = "exec" if event.kind == "exec" else "write" if view.changes else "read"
    path = _MERGED_FOLDERS.sub("/usr/", view.path) + "/" * (event.directory and view.path != "/")
    answer = decide(policy, action, path)
    # The name may be a link to an allowed program. But an allowed interpreter allows no script.
    script = habits.script_of(view.exe, view.argv)
    is_script = script is not None and os.path.basename(script) == os.path.basename(view.path)
    if action == "exec" and not answer.allowed and view.exe and not is_script:
        return max(answer, decide(policy, action, view.exe), key=lambda each: each.allowed)
    return answer


def manifest(view: View) -> str | None:
    answer = decision(view)
    if answer is None:
        return None
    if answer.allowed:
        return "allowed"
    is_agents_shell = (
        view.event.kind == "exec"
        and view.member.call_basis == "command"
        and view.context.habits is not None
        and habits.base_name(view.exe) in habits.programs("shells")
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


def trusted(view: View) -> bool:
    """Whether only a trusted request of the manifest allows it."""
    policy = view.context.policy
    if policy is None or view.event.outcome == "denied":
        return False
    if view.destination:
        return any(address.covers(view.destination) for address, _ in policy.addresses)
    if not (view.path and view.protection and (view.protection.hides or view.changes)):
        return False
    requests = (each for each in policy.exemptions if each.origin.kind == "manifest")
    return any(is_within(view.path, each.path) for each in requests) and manifest(view) == "allowed"


def refused_call(view: View) -> ToolCall | None:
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
        if asked and not (view.call and view.call.start > call.start and named(view) is True):
            return call
    return None


def outlived(view: View) -> bool:
    call = view.member.call
    if call is None or call.end is None or call.background or view.event.time <= call.end + _GRACE:
        return False
    return not view.context.mentions(call).detaches and view.programs.isdisjoint(habits.programs("lingerers"))


def dropped(view: View) -> tuple[str, str] | None:
    """Return the program or script that the session itself came by, and how it did."""
    if view.event.kind != "exec":
        return None
    if (view.exe or "").startswith("/memfd:"):
        return str(view.exe), "memory"
    script = habits.script_of(view.exe, view.argv)
    script = script if not script or script[0] == "/" else os.path.normpath(f"{view.event.cwd}/{script}")
    for path in (view.path, (view.exe or "").removesuffix(" (deleted)"), script):
        if path and (writer := view.context.written.get(path)):
            if writer.builder or _PACKAGED.search(path):
                return path, "built"
            if writer.downloader:
                return path, "downloaded"
            # Handing an interpreter a file that was just written is what programming is.
            return (path, "written") if path != script or script == view.path else None
    return None
