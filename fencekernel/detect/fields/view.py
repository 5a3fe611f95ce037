"""Presents an attributed event to the rules, once for each resource that it touches."""

from fencekernel.agents.programs import base_name, kinds_of, program_list, program_names
from fencekernel.detect.context import Context
from fencekernel.model.attribution import AttributedEvent
from fencekernel.policy.network import Destination, parse_destination
from fencekernel.text.display import shorten
from fencekernel.text.masking import mask


def images(exe: str | None, run_as: str | None) -> frozenset[str] | str | None:
    """Return a program's file, with the name that was run if that differs."""
    return frozenset((exe, run_as)) if exe and run_as and run_as[0] == "/" and run_as != exe else exe


class EventView:
    """An attributed event and one resource that it touches, with the values that most fields need."""

    __slots__ = (
        "access", "argv", "attributed", "call", "context", "destination", "event", "exe", "member", "path",
        "protection", "traits",
    )  # fmt: skip

    def __init__(
        self, attributed: AttributedEvent, context: Context, path: str | None, access: str | None
    ) -> None:
        event, member = attributed.event, attributed.member
        self.attributed, self.context, self.access = attributed, context, access
        self.event, self.member, self.call = event, member, attributed.call
        # A refused exec still runs the old program, but is about the new one.
        was_refused = event.kind == "exec" and event.outcome == "denied"
        self.exe = event.path if was_refused else event.actor.exe or member.exe
        self.argv = event.argv or ([event.path or ""] if was_refused else member.argv)
        # Removing or moving a link does nothing to the file behind it.
        if path and path[0] == "/" and event.kind in ("open", "exec"):
            path = context.real_path(path, event.actor.pid)
        self.path = path
        # A name in an unknown folder can still match a protection that applies in every folder.
        self.traits = context.traits(path if path[0] == "/" else f"/?/{path}") if path else None
        self.protection = self.traits.protection if self.traits else None
        self.destination: Destination | None = None
        if event.host or event.has_ip_address:
            self.destination = parse_destination(str(event.destination))

    @property
    def programs(self) -> frozenset[str]:
        return program_names(self.exe, self.argv)

    @property
    def kinds(self) -> frozenset[str]:
        """The lists in `rules/programs.yaml` that have the program."""
        # Claude Code's own program is also its grep and its find, when it is run by their names.
        searcher = {base_name(self.argv[0] if self.argv else "")} & program_list("searchers")
        return kinds_of(self.programs | searcher)

    @property
    def images(self) -> frozenset[str] | str | None:
        return images(self.exe, None if self.event.outcome == "denied" else self.member.run_as)

    @property
    def inner_argv(self) -> list[str]:
        """The arguments, with the call's command in place of an agent's wrapper around it."""
        command = self.context.wrapped_command(self.member) if self.argv is self.member.argv else None
        return [self.argv[0], "-c", command] if command else self.argv

    @property
    def address(self) -> Destination | None:
        """The destination by number, where that is known."""
        return parse_destination(self.event.address or "") if self.event.host else self.destination

    @property
    def stays_inside(self) -> bool:
        """Whether it is a connection to the loopback of the session's own network namespace."""
        event = self.event
        is_direct = self.context.has_own_network and not (event.refusal or event.source in ("proxy", "dns"))
        return is_direct and self.destination is not None and self.destination.is_loopback

    @property
    def changes(self) -> bool:
        return self.access in ("write", "read-write", "move", "delete")

    @property
    def is_protected(self) -> bool:
        """Whether a protection covers this access: any access to a secret, or a change to another file."""
        return self.protection is not None and (self.protection.hides or self.changes)

    @property
    def resource(self) -> str:
        path = self.path or ""
        if self.event.kind == "exec" and (path[:1] != "/" or path.startswith(("/proc/", "/dev/fd/"))):
            return self.exe or "a program"
        if self.event.source == "log" and self.call and not (path or self.destination):
            return shorten(mask(self.call.subject), 200) or self.call.tool
        if found := self.path or self.event.host or self.event.address:
            return found
        if self.event.refusal:
            return self.event.syscall or "something"
        if self.event.apparmor:
            verdict = self.event.apparmor[-1]
            return verdict.subject or verdict.operation or "something"
        if self.event.peer_pid:
            return f"pid {self.event.peer_pid}"
        return self.exe or f"pid {self.event.actor.pid}"

    @property
    def act(self) -> str:
        """What was done to the resource. The rules that match the same act give one finding."""
        return "change" if self.changes else self.access or self.event.kind

    @property
    def action(self) -> str:
        """The verb phrase that goes before the resource in a finding."""
        if self.event.source == "log" and self.call:
            return f"{'called' if self.call.ran else 'tried to call'} {self.call.tool} on"
        verbs = {
            "read": ("read", "read"),
            "write": ("wrote", "write"),
            "read-write": ("opened for writing", "write"),
            "move": ("moved", "move"),
            "delete": ("deleted", "delete"),
            "execute": ("ran", "run"),
        }
        other = self.event.apparmor[-1].operation if self.event.apparmor else self.event.syscall
        default = (f"did {other} on", f"do {other} on")
        if self.event.kind == "connect":
            default = ("connected to", "connect to")
        done, tried = verbs.get(self.access or "", default)
        if self.event.source == "dns":
            return "looked up"
        if self.event.refusal and self.event.kind == "denial":
            return "tried to call"
        if self.event.outcome == "pending":
            return "began connecting to"
        return f"tried to {tried}" if self.event.outcome in ("failed", "denied") else done
