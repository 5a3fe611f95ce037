"""Marks the events that the launcher's seccomp filter or network namespace refused."""

import errno
import re
from collections.abc import Callable, Iterator

from fencekernel.model.event import Event, Refusal
from fencekernel.policy.network import parse_destination
from fencekernel.sandbox import seccomp

_NO_DNS = Refusal("no-dns", "there is no DNS inside a run; the proxy looks names up")
_NO_ROUTE = Refusal("no-route", "there is no route out but the proxy, which this program did not use")
_NOT_OPENED = Refusal("closed-port", "the run has a loopback of its own, and this host port is not opened")
_FOREIGN_ARCHITECTURE = Refusal("syscall", "only programs of the host's own architecture run")
_NAME_SERVICE = re.compile(
    r"/etc/(?:nsswitch\.conf|passwd|group|hosts|host\.conf|resolv\.conf|services)|/run/systemd/userdb.*"
)
# Before it reads such a file, the C library tries the socket of nscd twice.
_NSCD_TRIES = 2
_MAX_HELD = 64
# The C library "connects" to these to sort addresses, and sends nothing.
_SORTING_PORTS = (0, 65535)


class LauncherEvents:
    """Marks refused events. `on_host` says whether a port listens on the host but not in the run."""

    def __init__(self, *, has_dns: bool = False, on_host: Callable[[int], bool] | None = None) -> None:
        self._has_dns, self._on_host = has_dns, on_host
        self._held: dict[int | None, list[Event]] = {}

    def mark(self, event: Event) -> Iterator[Event]:
        """Mark and yield the event, or hold it if it is a refused Unix socket."""
        if event.record == "SECCOMP":
            _mark_syscall(event)
            if event.syscall == "socket":
                # The process's next event shows whether this was only the C library trying nscd.
                held = self._held.setdefault(event.actor.pid, [])
                held.append(event)
                if len(held) > _MAX_HELD:
                    yield held.pop(0)
                return
        elif event.has_ip_address and (event.kind == "connect" or event.result == -errno.ENETUNREACH):
            self._mark_connection(event)
        if self._held and event.kind != "other" and (held := self._held.pop(event.actor.pid, [])):
            is_lookup = event.kind == "open" and _NAME_SERVICE.fullmatch(event.path or "")
            yield from held[:-_NSCD_TRIES] if is_lookup and len(held) >= _NSCD_TRIES else held
        yield event

    def rest(self) -> list[Event]:
        held, self._held = self._held, {}
        return [event for events in held.values() for event in events]

    def _mark_connection(self, event: Event) -> None:
        to = parse_destination(event.address or "")
        if to is None or to.port in _SORTING_PORTS:
            return
        has_no_route = event.result in (-errno.ENETUNREACH, -errno.EADDRNOTAVAIL) and not to.is_loopback
        if has_no_route or (to.port == 53 and to.is_loopback and not self._has_dns):
            event.kind, event.outcome = "connect", "denied"
            event.refusal = _NO_DNS if to.port == 53 else _NO_ROUTE
        elif to.is_loopback and event.outcome != "ok" and self._on_host and self._on_host(to.port or 0):
            event.outcome, event.refusal = "denied", _NOT_OPENED


def _mark_syscall(event: Event) -> None:
    """Mark a seccomp record as a denial, unless it comes from a filter of the program's own."""
    if event.seccomp is None:
        return
    number, is_native = event.seccomp
    if not is_native:
        event.syscall, event.refusal = str(number), _FOREIGN_ARCHITECTURE
    elif ban := seccomp.logged_bans().get(number):
        event.syscall, event.refusal = ban.syscall, ban.refusal
    else:
        return
    event.kind, event.outcome = "denial", "denied"
