"""Drains a socket into a large queue, because its own buffer is small and its writer never waits."""

import errno
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from fencekernel.system.children import PIPE_BYTES, shared_counters, start_child, wide_pipe

QUEUE_BYTES = 32 << 20
_DROPPED, _OVERFLOWS, _STOP = range(3)
_READS_PER_POLL = 4096
_STOP_CHECK_MILLISECONDS = 400


class Drain:
    """A child process that copies whole lines from a socket to the pipe `descriptor`."""

    def __init__(
        self, link: socket.socket, receive: Callable[[socket.socket], bytes | None], pause: float = 0.0
    ) -> None:
        """`receive` returns None at the end of the input. The socket must hold `pause` seconds of it."""
        self._link, self._receive, self._pause = link, receive, pause
        self._counters, self._reported = shared_counters(3), (0, 0)
        self.descriptor, self._pipe = wide_pipe()
        self._pid = start_child(self._run, (link.fileno(), self._pipe))
        os.close(self._pipe)
        link.close()

    def stop(self) -> None:
        """Queue what is waiting now and no more. `descriptor` reaches end of file after that."""
        self._counters[_STOP] = 1

    def close(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)

    def losses(self) -> tuple[int, int]:
        """Return the counts of records dropped from the queue, and of socket overflows, since last asked."""
        before, self._reported = self._reported, (self._counters[_DROPPED], self._counters[_OVERFLOWS])
        return self._reported[0] - before[0], self._reported[1] - before[1]

    def _run(self) -> int:
        self._link.setblocking(False)
        os.set_blocking(self._pipe, False)
        self._queue, self._rest = bytearray(), b""
        is_open = True
        while is_open or self._queue:
            poll = select.poll()
            poll.register(self._pipe, select.POLLOUT if self._queue else 0)
            if is_open:
                poll.register(self._link, select.POLLIN)
            ready = dict(poll.poll(_STOP_CHECK_MILLISECONDS))
            if ready.get(self._pipe, 0) & select.POLLERR:
                break
            is_stopping = self._counters[_STOP]
            is_open = is_open and self._fill(_READS_PER_POLL * (16 if is_stopping else 1)) and not is_stopping
            with suppress(BlockingIOError, BrokenPipeError):
                del self._queue[: os.write(self._pipe, self._queue[:PIPE_BYTES])]
            # Waking for each record costs several times as much as copying it.
            if self._pause and ready and self._is_empty and not self._queue:
                time.sleep(self._pause)
        return 0

    def _fill(self, reads: int) -> bool:
        self._is_empty = False
        for _ in range(reads):
            try:
                data = self._receive(self._link)
            except BlockingIOError:
                self._is_empty = True
                break
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    return False
                self._counters[_OVERFLOWS] += 1
                continue
            if data is None:
                self._queue += self._rest
                return False
            # Only whole lines are kept or dropped.
            data = self._rest + data
            end = data.rfind(b"\n") + 1 or (len(data) if len(data) > PIPE_BYTES else 0)
            data, self._rest = data[:end], data[end:]
            if len(self._queue) < QUEUE_BYTES:
                self._queue += data
            else:
                self._counters[_DROPPED] += data.count(b"\n")
        return True
