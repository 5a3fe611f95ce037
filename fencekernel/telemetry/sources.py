"""Where audit records come from: a growing file, standard input, or the kernel's multicast group."""

import os
import select
import socket
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Set

from fencekernel.model.errors import CannotSeeError, InputError
from fencekernel.model.gap import Gap
from fencekernel.system.compression import CHUNK, is_plain
from fencekernel.telemetry.audit import auditd, netlink
from fencekernel.telemetry.audit.follow import LogFollower
from fencekernel.telemetry.audit.stream import AuditStream, PositionedItem
from fencekernel.telemetry.drain import Drain

_SMALL_BUFFER = 8 << 20


class Source(ABC):
    kind = name = ""
    # Its pids are those of /proc, and its times those of our clock.
    is_this_host = True
    uses_audit = True
    # Nothing is lost if it is left unread for a while.
    can_wait = False
    # The earliest time that it may tell of.
    since = 0.0

    def __init__(self) -> None:
        self.since = time.time()
        self.has_ended = self.is_idle = False
        # Its own troubles, as opposed to those that its records tell of.
        self.gaps: list[Gap] = []
        self.warnings: list[str] = []

    @property
    def unfinished(self) -> int:
        return 0

    def select(self, profiles: Set[str], pid: int | None, log_roots: Iterable[str]) -> None:
        """Say what is watched, for a source that filters. It is called again every few seconds."""
        return

    @abstractmethod
    def read(self, now: float, *, final: bool = False) -> list[PositionedItem]:
        """Return what has become whole since the last time."""

    def stop(self) -> None:
        """From now on, read only what is already there, and then set `has_ended`."""
        self.has_ended = True

    def close(self) -> None:
        return


class _RecordSource(Source):
    _stream: AuditStream

    @property
    def unfinished(self) -> int:
        return self._stream.unfinished

    @abstractmethod
    def _next_bytes(self, now: float) -> bytes:
        """Return what is waiting, without blocking."""

    def read(self, now: float, *, final: bool = False) -> list[PositionedItem]:
        data = b"" if final else self._next_bytes(now)
        self.is_idle = len(data) < CHUNK // 8
        if data:
            self._stream.feed(data, now)
        return list(self._stream.take(now, final=final))


class FileSource(_RecordSource):
    kind, can_wait = "file", True

    def __init__(self, path: str, log: LogFollower, since: float) -> None:
        """`log` stands where reading is to begin, which is at about the time `since`."""
        super().__init__()
        self.name, self.log, self.since = path, log, since
        self.is_this_host = os.path.dirname(os.path.realpath(path)) == os.path.realpath(
            os.path.dirname(auditd.log_file())
        )
        self._stop_at: int | None = None

        self._stream = AuditStream(path, self.log.position)

    def _next_bytes(self, now: float) -> bytes:
        piece = self.log.read()
        if piece.starts_file:
            self._stream.end_line(now)
        self.gaps += self.log.gaps
        self.log.gaps.clear()
        if self._stop_at is not None:
            self.has_ended = not piece.data or self.log.position >= self._stop_at
        return piece.data

    def stop(self) -> None:
        self._stop_at = self.log.position + self.log.unread()


class PipeSource(_RecordSource):
    """Standard input, as from `zcat` or `ssh`. Whoever writes it can wait for us."""

    kind, name, can_wait, is_this_host = "stdin", "standard input", True, False

    def __init__(self, descriptor: int = 0) -> None:
        super().__init__()
        self.since = 0.0
        self._descriptor, self._stream = descriptor, AuditStream(self.name)
        self._reads_left: int | None = None

    def _next_bytes(self, now: float) -> bytes:
        data = b""
        while len(data) < CHUNK and not self.has_ended and select.select([self._descriptor], [], [], 0)[0]:
            more = os.read(self._descriptor, CHUNK)
            data, self.has_ended = data + more, not more
        if not self.unfinished and not is_plain(data):
            hint = "unpack it on the way, as with zcat; or give it to `fencekernel correlate`"
            raise InputError("is compressed, or UTF-16", source=self.name, hint=hint)
        if self._reads_left is not None:
            self._reads_left -= 1
            self.has_ended |= not (data and self._reads_left)
        return data

    def stop(self) -> None:
        # Enough for the largest pipe.
        self._reads_left = 5


class _DrainedSource(PipeSource):
    can_wait, is_this_host = False, True

    def __init__(self, drain: Drain) -> None:
        super().__init__(drain.descriptor)
        self._drain, self.since = drain, time.time()

    def _next_bytes(self, now: float) -> bytes:
        dropped, overflows = self._drain.losses()
        if dropped:
            self.gaps.append(
                Gap(
                    "lost",
                    "records came faster than they could be judged, and were dropped",
                    dropped,
                    time.time(),
                )
            )
        if overflows:
            self.gaps.append(Gap("lost", "the netlink socket overflowed (ENOBUFS)", overflows, time.time()))
        return super()._next_bytes(now)

    def stop(self) -> None:
        self._drain.stop()

    def close(self) -> None:
        self._drain.close()


class PluginSource(_DrainedSource):
    """auditd gives a plugin one end of a socket pair."""

    def __init__(self) -> None:
        super().__init__(Drain(socket.socket(fileno=os.dup(0)), lambda link: link.recv(CHUNK) or None))


class NetlinkSource(_DrainedSource):
    kind, name = "netlink", "the audit multicast group"

    def __init__(self) -> None:
        link = netlink.listen()
        room = link.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
        super().__init__(Drain(link, netlink.receive_line))
        self._is_stopping = False
        if room < _SMALL_BUFFER:
            self.warnings.append(
                f"the socket holds only {room >> 10} kB, so a burst may overflow it. To raise that: "
                f"sudo sysctl net.core.rmem_max={netlink.WANTED_BUFFER}"
            )

    def _next_bytes(self, now: float) -> bytes:
        data = super()._next_bytes(now)
        if self.has_ended and not self._is_stopping:
            raise CannotSeeError("the process that reads the audit group has died", hint="start again")
        return data

    def stop(self) -> None:
        self._is_stopping = True
        super().stop()


def standard_input() -> Source:
    if os.isatty(0):
        raise InputError("standard input is a terminal", hint="pipe audit records in, or name a log")
    return PluginSource() if stat.S_ISSOCK(os.fstat(0).st_mode) else PipeSource()
