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
from fencekernel.system.compression import CHUNK, has_bare_cr, is_plain
from fencekernel.telemetry.audit import auditd, netlink
from fencekernel.telemetry.audit.follow import LogFollower
from fencekernel.telemetry.audit.stream import AuditStream, PositionedItem
from fencekernel.telemetry.drain import Drain

_SMALL_BUFFER = 8 << 20
_GATHER_SECONDS = 0.01
# After this long with no record, none is taken to be on its way from the kernel.
_QUIET_SECONDS = 0.5


class Source(ABC):
    """A live supply of events and gaps, which is polled and never blocks."""

    kind = name = ""
    # Its pids and times are comparable with /proc and the local clock.
    is_this_host = True
    uses_audit = True
    # Nothing is lost if it is left unread for a while.
    can_wait = False

    def __init__(self) -> None:
        # The earliest time that its events may have.
        self.since = time.time()
        self.has_ended = self.is_idle = False
        # Gaps in the source itself, as opposed to those found in its records.
        self.gaps: list[Gap] = []
        self.warnings: list[str] = []

    @property
    def unfinished(self) -> int:
        """The position of the first input that `read` has not yet returned."""
        return 0

    @property
    def format_error(self) -> InputError | None:
        """Why some of its input could not be read, if the cause is known."""
        return None

    def select(self, profiles: Set[str], pid: int | None, log_roots: Iterable[str]) -> None:
        """Set what is watched, for a source that filters. It is called again every few seconds."""
        return

    @abstractmethod
    def read(self, now: float, *, final: bool = False) -> list[PositionedItem]:
        """Return the events and gaps that have been completed since the last call."""

    def left_out(self) -> str | None:
        """Say how many events it has counted and not returned, for a source that filters."""
        return None

    def stop(self) -> None:
        """Read only what has happened up to now, and then set `has_ended`."""
        self.has_ended = True

    def close(self) -> None:
        return


class _RecordSource(Source):
    _stream: AuditStream
    _is_stopping = False
    # The time of `stop` on the records' clock, and the monotonic time of that or of the last data.
    _stop_time = _quiet_since = 0.0

    @property
    def unfinished(self) -> int:
        return self._stream.unfinished

    @property
    def format_error(self) -> InputError | None:
        return self._stream.format_error

    @abstractmethod
    def _next_bytes(self, now: float) -> bytes:
        """Return what is waiting, without blocking."""

    def read(self, now: float, *, final: bool = False) -> list[PositionedItem]:
        data = b"" if final else self._next_bytes(now)
        self.is_idle = len(data) < CHUNK // 8
        if data:
            self._quiet_since = now
            self._stream.feed(data, now)
        if final and self._is_stopping:
            return list(self._stream.take_after_stop(now))
        return list(self._stream.take(now, final=final))

    def stop(self) -> None:
        self._is_stopping, self._stop_time, self._quiet_since = True, time.time(), time.monotonic()

    def _has_passed_stop(self) -> bool:
        """Return whether a record from after `stop` has been read. The kernel sends them in order."""
        return self._stop_time < self._stream.last_time <= time.time()

    def _is_backlog_empty(self, now: float) -> bool:
        """Return whether the kernel holds no more records. On a busy host they wait there for seconds."""
        if now - self._quiet_since < _QUIET_SECONDS:
            return False
        status = netlink.status()
        return not (status and status.backlog)


class FileSource(_RecordSource):
    """An audit log that is still being written."""

    kind, can_wait = "file", True

    def __init__(
        self, path: str, log: LogFollower, since: float, syslog_tags: frozenset[bytes] = frozenset()
    ) -> None:
        """`log` is already positioned where reading begins, at about the time `since`."""
        super().__init__()
        self.name, self.log, self.since = path, log, since
        auditd_folder = os.path.realpath(os.path.dirname(auditd.log_file()))
        self.is_this_host = os.path.dirname(os.path.realpath(path)) == auditd_folder
        self._stop_at: int | None = None
        self._stream = AuditStream(path, self.log.position, syslog_tags)

    def _next_bytes(self, now: float) -> bytes:
        data, starts_file = self.log.read()
        if starts_file:
            self._stream.end_line(now)
        self.gaps += self.log.gaps
        self.log.gaps.clear()
        if self._stop_at is not None and (not data or self.log.position >= self._stop_at):
            self.has_ended = (
                not self.is_this_host or self._has_passed_stop() or (not data and self._is_backlog_empty(now))
            )
        return data

    def stop(self) -> None:
        super().stop()
        self._stop_at = self.log.position + self.log.unread()


class PipeSource(_RecordSource):
    """Standard input, as from `zcat` or `ssh`. The writer blocks while it is not read."""

    kind, name = "stdin", "standard input"
    can_wait, is_this_host = True, False

    def __init__(self, descriptor: int = 0, syslog_tags: frozenset[bytes] = frozenset()) -> None:
        super().__init__()
        self.since = 0.0
        self._descriptor, self._stream = descriptor, AuditStream(self.name, 0, syslog_tags)
        self._reads_left: int | None = None

    def _next_bytes(self, now: float) -> bytes:
        data = b""
        while len(data) < CHUNK and not self.has_ended and select.select([self._descriptor], [], [], 0)[0]:
            more = os.read(self._descriptor, CHUNK)
            data, self.has_ended = data + more, not more
        if not self.unfinished and not is_plain(data):
            hint = "decompress it first, as with zcat, or pass it to `fencekernel correlate`"
            raise InputError("is compressed, or UTF-16", source=self.name, hint=hint)
        if not self.unfinished and self.can_wait and has_bare_cr(data):
            hint = "convert it with tr '\\r' '\\n', or pass it to `fencekernel correlate`"
            raise InputError("has lines that end in CR alone", source=self.name, hint=hint)
        if self._reads_left is not None:
            self._reads_left -= 1
            self.has_ended |= not (data and self._reads_left)
        return data

    def stop(self) -> None:
        super().stop()
        if self.can_wait:
            # Enough for the largest pipe.
            self._reads_left = 5


class _DrainedSource(PipeSource):
    """A socket whose writer never waits, read through a `Drain`."""

    can_wait, is_this_host = False, True

    def __init__(self, drain: Drain) -> None:
        super().__init__(drain.descriptor)
        self._drain, self.since = drain, time.time()

    def _next_bytes(self, now: float) -> bytes:
        dropped, overflows = self._drain.losses()
        if dropped:
            message = "records came faster than they could be judged, and were dropped"
            self.gaps.append(Gap("lost", message, dropped, time.time()))
        if overflows:
            self.gaps.append(Gap("lost", "the netlink socket overflowed (ENOBUFS)", overflows, time.time()))
        data = super()._next_bytes(now)
        if self._is_stopping and (self._has_passed_stop() or (not data and self._is_backlog_empty(now))):
            self._drain.stop()
        return data

    def close(self) -> None:
        self._drain.close()


class NetlinkSource(_DrainedSource):
    """The kernel's audit multicast group."""

    kind, name = "netlink", "the audit multicast group"

    def __init__(self) -> None:
        link = netlink.listen()
        buffer_bytes = link.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
        super().__init__(
            Drain(link, netlink.receive_line, 0 if buffer_bytes < _SMALL_BUFFER else _GATHER_SECONDS)
        )
        if buffer_bytes < _SMALL_BUFFER:
            self.warnings.append(
                f"the socket holds only {buffer_bytes >> 10} kB, so a burst may overflow it. To raise that: "
                f"sudo sysctl net.core.rmem_max={netlink.WANTED_BUFFER}"
            )

    def _next_bytes(self, now: float) -> bytes:
        data = super()._next_bytes(now)
        if self.has_ended and not self._is_stopping:
            raise CannotSeeError(
                "the process that reads the audit group has died", hint="restart fencekernel"
            )
        # The rest of the queue is later still. Unlike auditd, this source never carries other hosts' records.
        self.has_ended |= self._is_stopping and self._has_passed_stop()
        return data


def standard_input(syslog_tags: frozenset[bytes]) -> Source:
    if os.isatty(0):
        raise InputError("standard input is a terminal", hint="pipe audit records in, or name a log")
    if not stat.S_ISSOCK(os.fstat(0).st_mode):
        return PipeSource(0, syslog_tags)
    # auditd gives a plugin one end of a socket pair.
    return _DrainedSource(Drain(socket.socket(fileno=os.dup(0)), lambda link: link.recv(CHUNK) or None))
