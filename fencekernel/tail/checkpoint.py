"""Stores how far a log has been read and reported, so that a restart loses and repeats nothing.

A restart reads again from the start of the oldest open session, to rebuild its process tree, and skips the
results that the checkpoint lists as reported.
"""

import fcntl
import json
import os
import time
from dataclasses import asdict, dataclass, field
from typing import Any

from fencekernel.model.errors import InputError, reason_for
from fencekernel.model.json_values import typed
from fencekernel.system.files import make_folder, open_stored, stored_json
from fencekernel.telemetry.audit.follow import FileMark

FORMAT_VERSION = 1
_FILE = "tail.json"
_MAX_LOCK_WAIT_SECONDS = 10.0
_MAX_BYTES = 64 << 20


@dataclass
class Checkpoint:
    """Positions in the audit log. The field names are the keys of the stored JSON."""

    log: str
    restart: int = 0
    # Everything before this position has been analysed.
    settled: int = 0
    reached: int = 0
    saved_at: float = 0.0
    landmarks: list[FileMark] = field(default_factory=list)
    # The position of the last event reported, for each session and for each watched tree's first process.
    marks: dict[str, int] = field(default_factory=dict)
    # The findings and gaps that no single event caused, each with the read position at the time.
    told: dict[str, int] = field(default_factory=dict)

    def encode(self) -> bytes:
        self.marks, self.told = (
            {key: position for key, position in positions.items() if position >= self.restart}
            for positions in (self.marks, self.told)
        )
        return json.dumps({"schema": FORMAT_VERSION, **asdict(self)}).encode()


def _positions(members: dict[str, Any], key: str) -> dict[str, int]:
    return {name: int(position) for name, position in typed(members, key, dict, {}).items()}


class StateFile:
    """The file in the --state folder that holds the checkpoint. It is locked while `tail` runs."""

    def __init__(self, folder: str) -> None:
        self.path = os.path.join(folder, _FILE)
        try:
            make_folder(folder)
            self.descriptor = open_stored(self.path, os.O_RDWR | os.O_CREAT)
        except OSError as error:
            message = f"cannot keep state here: {reason_for(error)}"
            raise InputError(message, source=folder, hint="name a writable folder") from None
        # After a kill -9, the last writer may still be finishing its lines.
        deadline = time.monotonic() + _MAX_LOCK_WAIT_SECONDS
        while not self._lock():
            if time.monotonic() > deadline:
                raise InputError("another `tail` is using this", source=self.path, hint="use another --state")
            time.sleep(0.1)

    def _lock(self) -> bool:
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def read(self, log: str) -> Checkpoint | None:
        data = os.pread(self.descriptor, min(os.fstat(self.descriptor).st_size, _MAX_BYTES), 0)
        if not data.strip():
            return None
        what, hint = "the state that `tail` writes", "delete it; --from-start then reads the whole log"
        with stored_json(self.path, data, FORMAT_VERSION, what, hint, line=1) as members:
            checkpoint = Checkpoint(
                log=str(members["log"]),
                restart=int(members["restart"]),
                settled=int(members["settled"]),
                reached=int(members["reached"]),
                saved_at=float(members["saved_at"]),
                landmarks=[FileMark(str(head), int(position)) for head, position in members["landmarks"]],
                marks=_positions(members, "marks"),
                told=_positions(members, "told"),
            )
        if checkpoint.log != log:
            hint = "give each log its own --state"
            raise InputError(f"is the state for {checkpoint.log}", source=self.path, hint=hint)
        return checkpoint
