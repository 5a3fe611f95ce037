"""Says which events a search is for: by path, destination, program, command text and user."""

import os
import pwd
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache

from fencekernel.model.errors import InputError
from fencekernel.model.event import Event
from fencekernel.policy import globs
from fencekernel.policy.network import Destination, parse_destination
from fencekernel.telemetry.select import EventFilter

_MAX_PATTERN_LENGTH = 4096
_VERSION = re.compile(r"[\d.]+$")


def absolute_patterns(pattern: str) -> list[str]:
    """Return the globs that a pattern stands for. One that names no folder applies in every folder."""
    if not 0 < len(pattern) <= _MAX_PATTERN_LENGTH:
        raise InputError("a path must have 1 to 4,096 characters", hint="try --path '~/.ssh/*'")
    pattern = pattern.rstrip("/") or "/**"
    if pattern == "~" or pattern.startswith("~/"):
        return [f"/home/*{pattern[1:]}", f"/root{pattern[1:]}"]
    if pattern.partition("/")[0] in (".", ".."):
        return [os.path.abspath(pattern)]
    return [pattern if pattern[0] == "/" else f"/**/{pattern.removeprefix('**/')}"]


def parse_place(text: str) -> Destination | str:
    """Return a host, address or network with its port; or the address of a Unix socket, as text."""
    if text.startswith(("unix:", "/", "@")):
        return f"unix:{text.removeprefix('unix:')}"
    if (found := parse_destination(text)) is None:
        hint = "write it like 192.0.2.80, 192.0.2.0/24, example.com:443 or unix:/run/docker.sock"
        raise InputError(f"{text[:100]!r} is not an address, a network or a host", hint=hint)
    return found


def _is_at(wanted: Destination | str, destination: str, *, any_port: bool) -> bool:
    if isinstance(wanted, str) or destination.startswith("unix:"):
        return isinstance(wanted, str) and fnmatchcase(destination, wanted)
    found = parse_destination(destination)
    if found is None or not (any_port or wanted.port in (None, found.port)):
        return False
    return Destination(wanted.host).covers(Destination(found.host))


def _is_named(pattern: str, program: str) -> bool:
    """python3 names python3.11 too, since that is the file that runs."""
    name = program.removesuffix(" (deleted)")
    name = name if "/" in pattern else os.path.basename(name)
    return fnmatchcase(name, pattern) or (
        name.startswith(pattern) and bool(_VERSION.match(name, len(pattern)))
    )


@dataclass(frozen=True)
class EventQuery(EventFilter):
    """An `EventFilter` with patterns. An event must fit one value of each field that has any."""

    paths: tuple[str, ...] = ()
    addresses: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    commands: tuple[str, ...] = ()
    users: tuple[str, ...] = ()
    accesses: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.since is not None and self.until is not None and self.since > self.until:
            raise InputError("--since is later than --until", hint="swap them")
        # These raise InputError, which is best done before any log is read.
        _ = self.path_globs, self.places

    @cached_property
    def path_globs(self) -> list[str]:
        return [glob for pattern in self.paths for glob in absolute_patterns(pattern)]

    @cached_property
    def places(self) -> list[Destination | str]:
        return list(map(parse_place, self.addresses))

    @cached_property
    def host_names(self) -> list[str]:
        hosts = (place.host for place in self.places if not isinstance(place, str))
        return [host.removeprefix("*.") for host in hosts if isinstance(host, str)]

    @cached_property
    def uids(self) -> set[int]:
        """The uids that the users have on this host, for records that have no names."""
        found = {int(user) for user in self.users if user.isdecimal() and len(user) < 11}
        for user in self.users:
            with suppress(KeyError, ValueError):
                found.add(pwd.getpwnam(user).pw_uid)
        return found

    @cached_property
    def _matcher(self) -> globs.Matcher:
        return globs.Matcher([(*globs.parse(text), globs.ITSELF_AND_BELOW) for text in self.path_globs])

    def has_path(self, path: str | None) -> bool:
        """A folder stands for all that is in it, and a name in an unknown folder may be anywhere."""
        with suppress(UnicodeError):
            return bool(path and self._matcher.matches(path if path[0] == "/" else f"/?/{path}"))
        return False

    def has_destination(self, destination: str | None, *, any_port: bool = False) -> bool:
        return bool(destination) and any(
            _is_at(place, str(destination), any_port=any_port) for place in self.places
        )

    def has_program(self, program: str | None) -> bool:
        return bool(program) and any(_is_named(pattern, str(program)) for pattern in self.programs)

    def admits(self, event: Event) -> bool:
        return (
            (not self.paths or self.has_path(event.path) or self.has_path(event.target))
            and (not self.addresses or self._reaches(event))
            and (not self.programs or self.has_program(event.actor.exe) or self._starts_program(event))
            and (not self.commands or any(text in " ".join(event.argv or ()) for text in self.commands))
            and (not self.users or self._is_by_user(event))
            and (not self.accesses or not _accesses(event).isdisjoint(self.accesses))
            and super().admits(event)
        )

    def _reaches(self, event: Event) -> bool:
        if self.has_destination(event.address) or self.has_destination(event.host and event.destination):
            return True
        # The kernel logs no names, so a command that has the name is the nearest thing to a record of it.
        return bool(event.argv) and any(_names_host(event.argv or (), name) for name in self.host_names)

    def _starts_program(self, event: Event) -> bool:
        """A script, a link or a refused program is named only by its exec's path."""
        return event.kind == "exec" and event.outcome != "failed" and self.has_program(event.path)

    def _is_by_user(self, event: Event) -> bool:
        actor = event.actor
        if actor.user is None:
            return actor.uid in self.uids
        return actor.user in self.users or str(actor.uid) in self.users


def _accesses(event: Event) -> set[str]:
    if event.kind in ("rename", "delete", "link"):
        return {"write"}
    return set((event.access or "").split("-"))


def _names_host(argv: Sequence[str], name: str) -> bool:
    return _host_pattern(name).search(" ".join(argv).lower()) is not None


@lru_cache(maxsize=64)
def _host_pattern(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![\w-]){re.escape(name)}(?![\w-]|\.\w)")
