"""Forks small helper processes, so that reading or writing and the main process never block each other."""

import fcntl
import mmap
import os
import signal
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import pairwise

PIPE_BYTES = 1 << 20


def wide_pipe() -> tuple[int, int]:
    ends = os.pipe()
    with suppress(OSError):
        fcntl.fcntl(ends[1], fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    return ends


def shared_counters(count: int) -> memoryview:
    return memoryview(mmap.mmap(-1, 8 * count)).cast("Q")


def start_child(work: Callable[[], int], kept: Iterable[int]) -> int:
    """Run `work` with only the descriptors `kept`. It ignores our signals, and ends with its pipe."""
    if pid := os.fork():
        return pid
    status = 1
    try:
        os.setsid()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        for low, high in pairwise([-1, *sorted({2, *kept}), os.sysconf("SC_OPEN_MAX")]):
            if low + 1 < high:
                os.closerange(low + 1, high)
        status = work()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)
