"""The fields that rules see. Each is worked out when a rule first asks for it. docs/rules.md lists them."""

import errno
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fencekernel.agents.programs import is_one_of
from fencekernel.detect.context import Context
from fencekernel.detect.fields import intent, routine
from fencekernel.detect.fields.auditd import AUDITD_FIELDS
from fencekernel.detect.fields.view import EventView, images
from fencekernel.model.attribution import AttributedEvent, Member
from fencekernel.model.event import Actor, Event
from fencekernel.model.labels import base_label
from fencekernel.model.paths import absolute
from fencekernel.model.session import ToolCall
from fencekernel.policy.network import parse_destination

CATEGORIES = (
    "process_creation", "network_connection", "file_event", "file_access", "file_change", "file_delete",
    "file_rename", "file", "connection", "any", "tool_call",
)  # fmt: skip
_WRITE_CATEGORIES = ("any", "file", "file_event", "file_change")
_OPEN_CATEGORIES = ("any", "file", "file_access")
_OPEN_TO_WRITE_CATEGORIES = (*_OPEN_CATEGORIES, "file_event", "file_change")
_MAX_TARGETS = 16


def _command_lines(
    context: Context, member: Member | None, argv: list[str] | None = None, *, only_inner: bool = False
) -> frozenset[str] | str | None:
    """Return a process's command line. That of an agent's wrapper also stands for the command in it."""
    argv = member.argv if member and argv is None else argv
    if not (member and argv):
        return None
    command = context.wrapped_command(member) if argv is member.argv else None
    if command is None:
        return " ".join(argv)
    return frozenset((command, f"{argv[0]} -c {command}", *(() if only_inner else (" ".join(argv),))))


def _keywords(view: EventView, argv: list[str]) -> str:
    return " ".join(filter(None, (view.exe, " ".join(argv), view.path, view.event.destination)))


def _hostname(view: EventView) -> str | None:
    """Return the host's name. The kernel logs none, so use the process's URLs if all name one host."""
    if view.event.host:
        return view.event.host
    found = (parse_destination(word) for word in view.argv if "://" in word)
    hosts = {url.host for url in found if url and isinstance(url.host, str)}
    return hosts.pop() if len(hosts) == 1 and view.destination else None


def _labels(view: EventView) -> frozenset[str] | None:
    """Return the label with and without our child profiles, so that a profile's name matches its tools."""
    label = view.event.actor.label
    return frozenset((label, base_label(label))) if label else None


def _scope(view: EventView) -> str | None:
    if view.address is None or isinstance(network := view.address.host, str):
        if view.destination:
            return "public" if view.destination.is_public else "loopback"
        return "unix" if (view.event.address or "").startswith("unix:") else None
    if network.is_loopback or network.is_unspecified:
        return "loopback"
    return "public" if network.is_global else "private"


def _ip(view: EventView) -> str | None:
    return str(view.address.host).partition("/")[0] if view.address else None


def _reads_standard_input(view: EventView) -> bool:
    runs_code = is_one_of(view.exe, "shells", "interpreters")
    return runs_code and (
        view.argv[1:2] in (["-"], ["-s"]) or all(re.fullmatch("-[euxl]+", word) for word in view.argv[1:])
    )


def _other_process(view: EventView) -> bool:
    own = re.match(r"/proc/(\d+)/", view.path or "")
    pid = int(own[1][:10]) if own else view.event.peer_pid
    return pid is not None and pid != view.event.actor.pid


def _branch(view: EventView) -> str:
    """Return the call that started the process, or else the agent's child that it descends from."""
    member = view.member
    while member.call is None and member.parent and not member.parent.is_agent:
        member = member.parent
    return member.call.id if member.call else f"pid {member.pid}"


FIELDS: dict[str, Callable[[EventView], Any]] = {
    # Sigma's own.
    "Image": lambda view: view.images,
    "CommandLine": lambda view: _command_lines(view.context, view.member, view.argv),
    "ParentImage": lambda view: (parent := view.member.parent) and images(parent.exe, parent.run_as),
    "ParentCommandLine": lambda view: _command_lines(view.context, view.member.parent),
    "ProcessId": lambda view: view.event.actor.pid,
    "ParentProcessId": lambda view: view.event.actor.ppid,
    "User": lambda view: (
        view.event.actor.user or ("root" if view.event.actor.uid == 0 else view.event.actor.uid)
    ),
    "LogonId": lambda view: view.event.actor.ses,
    "CurrentDirectory": lambda view: view.event.cwd,
    "TargetFilename": lambda view: view.path,
    "FileName": lambda view: view.path,
    "SourceFilename": lambda view: view.event.path if view.event.target else None,
    "DestinationIp": _ip,
    "DestinationPort": lambda view: view.destination and view.destination.port,
    "DestinationHostname": _hostname,
    "DestinationIsIpv6": lambda view: ":" in ip if (ip := _ip(view)) else None,
    "Initiated": lambda view: view.event.kind == "connect" or None,
    "Keywords": lambda view: _keywords(view, view.argv),
    # What three of those mean in a rule for Linux in general, and the fields of a rule for auditd.
    "_InnerCommandLine": lambda view: _command_lines(view.context, view.member, view.argv, only_inner=True),
    "_InnerParentCommandLine": lambda view: _command_lines(view.context, view.member.parent, only_inner=True),
    "_InnerKeywords": lambda view: _keywords(view, view.inner_argv),
    **AUDITD_FIELDS,
    # The event's.
    "Kind": lambda view: "call" if view.event.source == "log" else view.event.kind,
    "Syscall": lambda view: view.event.syscall,
    "Outcome": lambda view: view.event.outcome,
    "Error": lambda view: errno.errorcode.get(-(view.event.result or 0)),
    "Access": lambda view: view.access,
    "Directory": lambda view: view.event.directory,
    "Address": lambda view: view.event.address,
    "AddressScope": _scope,
    "Label": _labels,
    "AppArmor": lambda view: view.event.apparmor[-1].outcome if view.event.apparmor else None,
    "Launcher": lambda view: "denied" if view.event.refusal else None,
    "Program": lambda view: view.programs,
    "ProgramKind": lambda view: view.kinds,
    "ShellOnConnection": intent.shell_on_connection,
    "ReadsStandardInput": _reads_standard_input,
    "OtherProcess": _other_process,
    # The session's.
    "SessionId": lambda view: view.context.session.id,
    "Agent": lambda view: view.context.session.agent,
    "HasLog": lambda view: view.context.session.has_log,
    "Confidence": lambda view: view.attributed.confidence,
    "ToolCallId": lambda view: view.call and view.call.id,
    "Branch": _branch,
    "ToolName": lambda view: view.call and view.call.tool,
    "ToolInput": lambda view: view.call and view.call.subject,
    "ToolStatus": lambda view: view.call and view.call.status,
    "Area": lambda view: view.traits and view.traits.area,
    "Protection": lambda view: view.protection and view.protection.name,
    "ProtectionCategory": lambda view: view.protection and view.protection.category,
    "AgentFile": routine.agent_file,
    "Named": intent.named,
    "Manifest": intent.manifest,
    "Trusted": intent.trusted,
    "DeclaredHost": intent.declared_host,
    "Runtime": routine.runtime,
    "Expected": routine.expected,
    "Refused": lambda view: intent.refused_call(view) is not None,
    "Outlived": intent.outlived,
    "Dropped": lambda view: found[1] if (found := intent.dropped(view)) else None,
}


class EventFields(dict[str, Any]):
    """An event's fields by name. Each is computed on first use."""

    __slots__ = ("categories", "view")

    def __init__(self, view: EventView, categories: tuple[str, ...]) -> None:
        self.view, self.categories = view, categories

    def __missing__(self, name: str) -> Any:
        value = self[name] = FIELDS[name](self.view)
        return value


def fields_of(attributed: AttributedEvent, context: Context) -> Iterable[EventFields]:
    """Return the event once for each thing that it touches: a rename has two."""
    event = attributed.event
    if event.kind == "open" or (event.kind == "denial" and event.access):
        view = EventView(attributed, context, event.path, event.access)
        return (EventFields(view, _OPEN_TO_WRITE_CATEGORIES if event.writes else _OPEN_CATEGORIES),)
    return () if event.kind in ("fork", "exit") else _fields_of_other(attributed, context)


def _fields_of_other(attributed: AttributedEvent, context: Context) -> Iterator[EventFields]:
    event = attributed.event

    def about(path: str | None, access: str | None, *categories: str) -> EventFields:
        return EventFields(EventView(attributed, context, path, access), categories)

    if event.kind == "exec":
        # A failed exec is usually a shell trying each folder in PATH.
        if event.outcome != "failed":
            yield about(event.path, "execute", "any", "process_creation")
    elif event.kind == "connect":
        internet = ("network_connection",) if event.host is not None or event.has_ip_address else ()
        yield about(None, None, "any", "connection", *internet)
    elif event.kind == "delete":
        yield about(event.path, "delete", "any", "file", "file_delete", "file_change")
    elif event.kind == "rename":
        yield about(event.path, "move", "file", "file_change")
        yield about(event.target or event.path, "write", *_WRITE_CATEGORIES, "file_rename")
    elif event.kind == "link":
        if not (event.syscall or "").startswith("symlink"):
            yield about(event.path, "read", "file")
        yield about(event.target or event.path, "write", *_WRITE_CATEGORIES)
    elif event.apparmor or event.peer_pid or event.refusal:
        yield about(event.path, None, "any")


def fields_of_call(call: ToolCall, context: Context) -> Iterator[EventFields]:
    """Yield a tool call as an event, once for each host or file that its arguments name."""

    def about(access: str | None = None, **members: Any) -> EventFields:
        event = Event(
            f"call {call.id}", call.start, members.pop("kind", "other"), Actor(), source="log", **members
        )
        agent = Member(0, None, call.start, "high", is_agent=True)
        attributed = AttributedEvent(event, context.session.id, agent, "high", "lineage", call, "path")
        return EventFields(EventView(attributed, context, event.path, access), ("tool_call",))

    urls = [url for url in map(parse_destination, call.urls[:_MAX_TARGETS]) if url]
    for url in urls:
        host = url.host if isinstance(url.host, str) else str(url.host.network_address)
        yield about(kind="connect", host=f"[{host}]" if ":" in host else host, port=url.port)
    for path in call.paths[:_MAX_TARGETS]:
        whole = absolute(path, call.cwd or context.workspace, context.home) or path
        yield about("write" if call.kind == "write" else "read", path=whole)
    if not (urls or call.paths):
        yield about()
