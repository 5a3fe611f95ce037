"""Writes the output of `tail` from a child process: a slow reader blocks nothing, and kill -9 cuts no line.

A frame holds lines and the checkpoint that counts them as reported. The child skips an incomplete frame.
"""

import marshal
import os
import select
import signal
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from fencekernel.model.errors import reason_for
from fencekernel.system import systemd
from fencekernel.system.children import shared_counters, start_child, wide_pipe
from fencekernel.text.display import printable

OUT, ERR, JOURNAL = 1, 2, -1
# How long the reader may stall after a signal to stop.
STALL_TIMEOUT_SECONDS = 5.0
_LENGTH = struct.Struct("=Q")
_CHUNK_BYTES = 1 << 12
_FAILED = 2
_SHORT_WAIT_SECONDS = 0.1


class OutputFile(NamedTuple):
    """An open file, and its name for error messages."""

    descriptor: int
    name: str


class OutputProcess:
    """Starts the writing child process, and passes it frames through a pipe."""

    def __init__(self, files: list[OutputFile], state: OutputFile | None) -> None:
        self._names = {OUT: "standard output", ERR: "", JOURNAL: "the journal", **dict(files)}
        self._state = state
        self._messages: list[tuple[int, bytes]] = []
        self._backlog, self._waiting = bytearray(), 0
        self._written, self._last_seen = shared_counters(1), 0
        # The writer's exit status, once it has ended.
        self.status: int | None = None
        self._input, self._pipe = wide_pipe()
        kept = [self._input, OUT, *(file.descriptor for file in (*files, state) if file)]
        self._pid = start_child(self._run, kept)
        os.close(self._input)
        os.set_blocking(self._pipe, False)

    @property
    def backlog(self) -> int:
        return len(self._backlog) + self._waiting

    @property
    def has_messages(self) -> bool:
        return bool(self._messages)

    def put(self, descriptor: int, data: bytes) -> None:
        self._messages.append((descriptor, data))
        self._waiting += len(data)

    def commit(self, state: bytes | None = None) -> None:
        if self._messages or state:
            frame = marshal.dumps((self._messages, state))
            self._backlog += _LENGTH.pack(len(frame)) + frame
            self._messages, self._waiting = [], 0
        # Wait briefly only if the writer is making progress.
        before, self._last_seen = self._last_seen, self._written[0]
        self.pump(_SHORT_WAIT_SECONDS if before != self._last_seen else 0)

    def pump(self, seconds: float = 0) -> None:
        """Pass on as much as the writer takes within `seconds`."""
        deadline = time.monotonic() + seconds
        with suppress(BrokenPipeError):
            while self._backlog:
                if not select.select([], [self._pipe], [], max(deadline - time.monotonic(), 0))[1]:
                    break
                with suppress(BlockingIOError):
                    del self._backlog[: os.write(self._pipe, self._backlog[: 1 << 16])]
        self._reap()

    def _reap(self) -> None:
        if self.status is None and (ended := os.waitpid(self._pid, os.WNOHANG))[0]:
            self.status = abs(os.waitstatus_to_exitcode(ended[1]))

    def close(self, is_urgent: Callable[[], bool]) -> bool:
        """Wait for the writer to finish, and return whether it did. If urgent, kill a stalled one."""
        self.commit()
        written, since, is_open = -1, 0.0, True
        while self.status is None:
            if is_open and not self._backlog:
                os.close(self._pipe)
                is_open = False
            if self._backlog:
                self.pump(0.05)
            else:
                time.sleep(0.005)
            self._reap()
            if self._written[0] != written:
                written, since = self._written[0], time.monotonic()
            elif self.status is None and is_urgent() and time.monotonic() - since > STALL_TIMEOUT_SECONDS:
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)
                return False
        return True

    def _run(self) -> int:
        self._failing: set[int] = set()
        with open(self._input, "rb") as frames:
            while len(length := frames.read(_LENGTH.size)) == _LENGTH.size:
                (size,) = _LENGTH.unpack(length)
                if len(frame := frames.read(size)) < size:
                    break
                messages, state = marshal.loads(frame)
                for descriptor, data in messages:
                    if (error := self._deliver(descriptor, data)) and descriptor == OUT:
                        return 0 if isinstance(error, BrokenPipeError) else _FAILED
                if state and self._state:
                    self._save(self._state, state)
        return int(bool(self._failing - {ERR, JOURNAL}))

    def _deliver(self, descriptor: int, data: bytes) -> OSError | None:
        try:
            if descriptor == JOURNAL:
                systemd.send_to_journal(data)
            rest = memoryview(b"" if descriptor == JOURNAL else data)
            while rest:
                try:
                    rest = rest[os.write(descriptor, rest[:_CHUNK_BYTES]) :]
                except BlockingIOError:
                    select.select([], [descriptor], [])
                self._written[0] += 1
        except OSError as error:
            self._report_error(OutputFile(descriptor, self._names[descriptor]), error)
            return error
        return None

    def _save(self, file: OutputFile, state: bytes) -> None:
        # One write, never shorter than the last, and no open that could be audited.
        try:
            os.pwrite(file.descriptor, state.ljust(os.fstat(file.descriptor).st_size), 0)
        except OSError as error:
            self._report_error(file, error)

    def _report_error(self, file: OutputFile, error: OSError) -> None:
        if file.descriptor not in self._failing and not isinstance(error, BrokenPipeError):
            self._failing.add(file.descriptor)
            text = printable(f"error: {file.name}: cannot write: {reason_for(error)}")
            with suppress(OSError):
                os.write(ERR, f"{text}\n".encode())
