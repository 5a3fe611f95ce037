"""Gathers what some work used: programs, files and hosts."""

import os
import re
from dataclasses import dataclass, field

from fencekernel.evidence.capabilities import used
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.event import Event
from fencekernel.model.sink import Sink
from fencekernel.policy.decide import Action
from fencekernel.policy.network import Destination, parse_destination
from fencekernel.policy.path_patterns import real_path

MAX_PATHS = 500_000
_OWN_PROCESS = re.compile(r"^/proc/(?:self|thread-self)(?=/|$)")
# These lead to a descriptor that is open already, and not to the file that they name here.
_DESCRIPTOR = re.compile(r"/dev/(?:std(?:in|out|err)|fd/.*)|/proc/[^/]+/(?:fd/.+|exe|cwd.*|root.*)|/memfd:.*")
_RESOLVER_PORTS = (0, 53, 65535)


@dataclass
class Observed(Sink):
    """A sink that collects the programs, files and hosts in a session's events."""

    # A folder's path ends in a slash.
    files: set[tuple[Action, str]] = field(default_factory=set)
    # With links unresolved, since a link's folder may identify its venv.
    programs: dict[str, None] = field(default_factory=dict)
    removed: set[str] = field(default_factory=set)
    destinations: dict[Destination, None] = field(default_factory=dict)
    # Addresses that a name led to, and that are not public.
    private_addresses: dict[Destination, None] = field(default_factory=dict)
    uses_sockets: bool = False
    # What the launcher refused.
    refused: dict[str, None] = field(default_factory=dict)

    def event(self, attributed: AttributedEvent) -> None:
        event = attributed.event
        if event.kind == "connect" or event.refusal:
            self._add_connection(event)
        elif len(self.files) < MAX_PATHS:
            self._add_files(attributed)

    def _add_files(self, attributed: AttributedEvent) -> None:
        event, uses = attributed.event, attributed.event.audited
        self.uses_sockets |= any(use.operation == "create" and use.name is None for use in uses)
        if event.kind in ("delete", "rename") and event.path:
            self.removed.add(event.path)
        if event.kind == "exec":
            if event.outcome == "ok" and (path := event.path if event.path_resolved else event.actor.exe):
                self.programs[event.actor.exe or path if _DESCRIPTOR.fullmatch(path) else path] = None
            return
        # AppArmor's own records are exact, so they are preferred. A stat() needs no grant.
        named = [use for use in uses if use.name and use.operation != "getattr"]
        for use in named:
            self.files.add(("write" if set(use.requested) & set("wacdkl") else "read", str(use.name)))
        if named and event.outcome != "denied":
            return
        for action, path, _ in used(attributed):
            if action in ("read", "write") and path[0] == "/" and not _DESCRIPTOR.fullmatch(path):
                real = _resolve(_OWN_PROCESS.sub(f"/proc/{event.actor.pid}", path), event).rstrip("/")
                if event.directory or event.syscall == "rmdir" or not real:
                    real += "/"
                self.files.add(("read" if action == "read" else "write", real))

    def _add_connection(self, event: Event) -> None:
        wanted, address = (parse_destination(text or "") for text in (event.destination, event.address))
        is_proxied = event.source == "proxy"
        if event.refusal:
            self.uses_sockets |= event.kind == "connect" and event.refusal.kind != "unix-socket"
            if event.syscall != "io_uring_setup":
                self.refused[
                    f"{event.destination or event.target or event.syscall}: {event.refusal.message}"
                ] = None
            return
        if wanted is None or not (event.host or event.has_ip_address):
            return
        self.uses_sockets = True
        if not is_proxied and (wanted.is_loopback or wanted.port in _RESOLVER_PORTS):
            return
        self.destinations[wanted] = None
        if is_proxied and event.host and wanted.is_public and address and not address.is_public:
            self.private_addresses[address] = None


def _resolve(path: str, event: Event) -> str:
    """Resolve links as the call did: an open follows a final link, but a rename or a delete does not."""
    if event.kind == "open":
        return real_path(path)
    folder, name = os.path.split(path)
    return os.path.join(real_path(folder), name)
