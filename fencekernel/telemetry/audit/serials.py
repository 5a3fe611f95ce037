"""Finds lost events, reboots and overlapping logs from the serial numbers of audit events."""

from bisect import bisect_left
from operator import attrgetter
from typing import NamedTuple

from fencekernel.model.gap import Gap

_WRAP = 1 << 32
# How far a late event can trail the highest serial before it counts as lost.
REORDER_WINDOW = 2048
_MAX_OPEN_HOLES = 256
_MAX_BOOT_SECONDS = 600
# A late event is stamped this close to its hole. After a reboot or in another file, the same serial is not.
_LATE_SECONDS = 5


class _Hole(NamedTuple):
    """A range of missing serials."""

    first: int
    last: int
    # The time on the event after it.
    time: float
    # When a live reader saw that event, on the monotonic clock.
    noticed: float


class SerialChecker:
    """Follows one host's serial numbers."""

    def __init__(self, node: str | None) -> None:
        self._node = node
        # For speed, `SerialCheckers` advances these two itself while serials come in order.
        self.highest = -2
        self.stamp = b"0:0"
        self._holes: list[_Hole] = []
        # Holes that `overdue` has reported. An event that fills one is late, and no sign of an overlap.
        self._reported: list[_Hole] = []
        self._first_serial = 0
        self._first_time = 0.0
        self._saw_boot_record = False

    def observe(self, serial: int, stamp: bytes, now: float) -> Gap | None:
        """Handle a serial that does not follow the highest one, and return any gap that it shows."""
        time, latest = time_of(stamp), time_of(self.stamp)
        gap = None
        if self.highest < 0:
            self._restart(serial, time)
        elif serial > self.highest and serial - self.highest < _WRAP - REORDER_WINDOW:
            self._holes.append(_Hole(self.highest + 1, serial - 1, time, now))
        elif self.highest - serial > _WRAP - REORDER_WINDOW:
            self._first_serial = 0
        elif self._fill(serial) or self._is_late(serial, time) or serial > self.highest:
            return None
        elif time > latest + 1 and (self.highest - serial > 16 or time > latest + 5):
            gap = self._reboot(serial, time)
        elif 0 < self._first_serial - serial < REORDER_WINDOW and abs(time - self._first_time) < 2:
            return None
        else:
            self._restart(serial, time)
            message = (
                "the log goes back in time: files overlap, were joined out of order, or have the newest first"
            )
            gap = Gap("overlap", message, time=time, node=self._node)
        self.highest, self.stamp = serial, stamp
        return gap

    def boot_record(self, serial: int, stamp: bytes) -> Gap | None:
        """Handle systemd's SYSTEM_BOOT record, and return a reboot that the serials did not show."""
        time = time_of(stamp)
        is_current_boot = self._first_serial < REORDER_WINDOW and time - self._first_time < _MAX_BOOT_SECONDS
        gap = self._reboot(serial, time) if self._saw_boot_record or not is_current_boot else None
        self._saw_boot_record = True
        return gap

    def lost(self, *, final: bool = False) -> list[Gap]:
        """Return the holes that no late event can fill any more."""
        keep = (
            [] if final else [hole for hole in self._holes if 0 <= self.highest - hole.last < REORDER_WINDOW]
        )
        keep = keep[-_MAX_OPEN_HOLES:]
        kept = set(keep)
        closed, self._holes = [hole for hole in self._holes if hole not in kept], keep
        return self._gaps(closed)

    def overdue(self, before: float) -> list[Gap]:
        """Return the holes that a live reader noticed before the given time."""
        count = bisect_left(self._holes, before, key=attrgetter("noticed"))
        if not count:
            return []
        closed, self._holes = self._holes[:count], self._holes[count:]
        self._reported = (self._reported + closed)[-_MAX_OPEN_HOLES:]
        return self._gaps(closed)

    def _gaps(self, holes: list[_Hole]) -> list[Gap]:
        message = "events are missing, by their serial numbers: they were lost, or the log was filtered"
        return [
            Gap("lost", message, hole.last - hole.first + 1, hole.time, node=self._node) for hole in holes
        ]

    def _reboot(self, serial: int, time: float) -> Gap:
        self._restart(serial, time)
        message = "the host restarted; pids mean new processes from here"
        return Gap("reboot", message, time=time, node=self._node)

    def _restart(self, serial: int, time: float) -> None:
        self._first_serial, self._first_time, self._saw_boot_record = serial, time, False
        self._reported.clear()

    def _is_late(self, serial: int, time: float) -> bool:
        """Return whether this event has already been reported as lost."""
        return any(
            hole.first <= serial <= hole.last and abs(time - hole.time) < _LATE_SECONDS
            for hole in self._reported
        )

    def _fill(self, serial: int) -> bool:
        holes = self._holes
        for index in range(len(holes) - 1, max(len(holes) - _MAX_OPEN_HOLES, 0) - 1, -1):
            hole = holes[index]
            if hole.first <= serial <= hole.last and self.highest - serial < REORDER_WINDOW:
                parts = hole._replace(last=serial - 1), hole._replace(first=serial + 1)
                holes[index : index + 1] = [part for part in parts if part.first <= part.last]
                return True
        return False


def time_of(stamp: bytes) -> float:
    return float(stamp.partition(b":")[0])
