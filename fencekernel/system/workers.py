"""Spreads batches of work over forked processes, keeping their order and a bounded number in flight."""

import os
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterable
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

from fencekernel.model.errors import FencekernelError

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

Batch = TypeVar("Batch")
Result = TypeVar("Result")

# Small inputs are done before a worker would have started.
_BATCHES_BEFORE_FORKING = 4
# One process feeds them all, and cannot keep more busy.
_MAX_WORKERS = 3


def map_in_order(work: Callable[[Batch], Result], batches: Iterable[Batch]) -> Generator[Result, None, None]:
    remaining = iter(batches)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    yield from map(work, islice(remaining, _BATCHES_BEFORE_FORKING) if cores > 1 else remaining)
    busy: deque[Connection] = deque()
    workers: dict[int, Connection] = {}
    try:
        for batch in remaining:
            if len(workers) < min(cores, _MAX_WORKERS):
                busy.append(_start(work, workers))
                busy[-1].send(batch)
                continue
            busy.rotate(-1)
            result = busy[-1].recv()
            busy[-1].send(batch)
            yield result
        for connection in busy:
            yield connection.recv()
    except (EOFError, ConnectionError):
        hint = "check the kernel log for lack of memory"
        raise FencekernelError("a worker process died", hint=hint) from None
    finally:
        for pid, connection in workers.items():
            connection.close()
            os.waitpid(pid, 0)


def _start(work: Callable[[Batch], Result], workers: dict[int, "Connection"]) -> "Connection":
    from multiprocessing.connection import Pipe

    ours, theirs = Pipe()
    pid = os.fork()
    if pid == 0:
        # The worker ends when its pipe does, so it never outlives the parent.
        try:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            for connection in (ours, *workers.values()):
                connection.close()
            while True:
                theirs.send(work(theirs.recv()))
        finally:
            os._exit(0)
    theirs.close()
    workers[pid] = ours
    return ours
