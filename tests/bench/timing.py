"""Times commands, and judges the ratios."""

import os
import statistics
import subprocess
import time

from support.cli import CHECKOUT

missed = []


def once(argv, stdin=subprocess.DEVNULL, *, cpu=False):
    """Return the seconds taken, by the clock or of CPU, and the peak memory in MB of the largest process."""
    began = time.perf_counter()
    process = subprocess.Popen(
        argv, stdin=stdin, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd=CHECKOUT
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, argv
    seconds = usage.ru_utime + usage.ru_stime if cpu else time.perf_counter() - began
    return seconds, usage.ru_maxrss / 1024


def side_by_side(commands, rounds):
    """Take turns, so that a busy moment of the machine falls on all alike."""
    runs = [[once(argv) for argv in commands] for _ in range(rounds)]
    return [
        (statistics.median(seconds for seconds, _ in each), max(size for _, size in each))
        for each in zip(*runs, strict=True)
    ]


def judge(name, value, limit, note=""):
    print(
        f"{name:52}{value:7.2f}  (at most {limit:g}){'' if value <= limit else '  MISSED'}  {note}".rstrip(),
        flush=True,
    )
    missed.extend([name] * (value > limit))


def compare(name, ours, theirs, limit, rounds):
    (seconds, size), (reference, _) = side_by_side([ours, theirs], rounds)
    judge(name, seconds / reference, limit, f"{seconds:.2f} s against {reference:.2f} s")
    return seconds, size
