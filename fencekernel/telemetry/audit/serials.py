"""Finds lost events, reboots and overlapping logs from the serial numbers of audit events."""

from fencekernel.model.gap import Gap

_WRAP = 1 << 32
# How far a late event can trail the highest serial before it counts as lost.
REORDER_WINDOW = 2048
_MAX_OPEN_HOLES = 256
_MAX_BOOT_SECONDS = 600


class SerialChecker:
    """Follows one host's serial numbers."""

    def __init__(self, node: str | None) -> None:
        self._node = node
        # For speed, `SerialCheckers` advances these two itself while serials come in order.
        self.highest = -2
        self.stamp = b"0:0"
        # The first and last serial, and the time, of each range that is missing.
        self.holes: list[tuple[int, int, float]] = []
        self._first_serial = 0
        self._first_time = 0.0
        self._saw_boot_record = False

    def observe(self, serial: int, stamp: bytes) -> Gap | None:
        """Handle a serial that does not follow the highest one, and return any gap that it shows."""
        time, latest = time_of(stamp), time_of(self.stamp)
        gap = None
        if self.highest < 0:
            self._restart(serial, time)
        elif serial > self.highest and serial - self.highest < _WRAP - REORDER_WINDOW:
            self.holes.append((self.highest + 1, serial - 1, time))
        elif self.highest - serial > _WRAP - REORDER_WINDOW:
            self._first_serial = 0
        elif self._fill(serial) or serial > self.highest:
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
        keep = [] if final else [hole for hole in self.holes if 0 <= self.highest - hole[1] < REORDER_WINDOW]
        keep = keep[-_MAX_OPEN_HOLES:]
        kept = set(keep)
        closed, self.holes = [hole for hole in self.holes if hole not in kept], keep
        message = "events are missing, by their serial numbers: they were lost, or the log was filtered"
        return [Gap("lost", message, last - first + 1, time, node=self._node) for first, last, time in closed]

    def _reboot(self, serial: int, time: float) -> Gap:
        self._restart(serial, time)
        message = "the host restarted; pids mean new processes from here"
        return Gap("reboot", message, time=time, node=self._node)

    def _restart(self, serial: int, time: float) -> None:
        self._first_serial, self._first_time, self._saw_boot_record = serial, time, False

    def _fill(self, serial: int) -> bool:
        for index in range(len(self.holes) - 1, max(len(self.holes) - _MAX_OPEN_HOLES, 0) - 1, -1):
            first, last, time = self.holes[index]
            if first <= serial <= last and self.highest - serial < REORDER_WINDOW:
                parts = ((first, serial - 1, time), (serial + 1, last, time))
                self.holes[index : index + 1] = [part for part in parts if part[0] <= part[1]]
                return True
        return False


def time_of(stamp: bytes) -> float:
    return float(stamp.partition(b":")[0])
