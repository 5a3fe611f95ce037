"""Times `correlate` and `tail` on sessions that own their log, and on ten times as much of them."""

import statistics
import subprocess
import sys

from bench.timing import judge, once
from support.cli import COMMAND

ROUNDS = 3


def _written(folder, name, size):
    """A child writes it: on Linux a process's peak memory counts that of the parent that forked it."""
    folder /= f"{name}-{size}"
    argv = [sys.executable, "-m", "bench.workloads", name, str(size), folder]
    print(f"{name} {size:,}: {int(subprocess.check_output(argv)):,} events", flush=True)
    return folder


def _correlate(folder):
    return once([*COMMAND, "correlate", folder / "logs", folder / "audit.log"], cpu=True)


def _tail(folder):
    (session,) = (folder / "logs").iterdir()
    with open(folder / "audit.log", "rb") as records:
        return once([*COMMAND, "tail", "-", "--session", session], records, cpu=True)


def _compare(name, runs, limit):
    """Judge pairs of runs, each ours and then its reference."""
    ours, theirs = (statistics.median(seconds for seconds, _ in side) for side in zip(*runs, strict=True))
    judge(name, ours / theirs, limit, f"{ours:.2f} s against {theirs:.2f} s")
    judge(f"{name}, MB", max(size for (_, size), _ in runs), 150)


def bench_growth(ausearch, folder):
    for name, size in (("install", 100_000), ("mixed", 5000)):
        work = _written(folder, name, size)
        csv = [ausearch, "--input", work / "audit.log", "--format", "csv"]
        runs = [(_correlate(work), _tail(work), once(csv, cpu=True)) for _ in range(ROUNDS)]
        _compare(f"correlate / ausearch --format csv, {name}", [run[::2] for run in runs], 3)
        _compare(f"tail - / ausearch --format csv, {name}", [run[1:] for run in runs], 3)
    for name, size, what in (("repeated", 500, "calls"), ("sessions", 30, "sessions")):
        small, large = _written(folder, name, size), _written(folder, name, size * 10)
        runs = [(_correlate(large), _correlate(small)) for _ in range(ROUNDS)]
        _compare(f"correlate, ten times the {what}", runs, 11)
    argv = [sys.executable, "-m", "bench.new_call", folder]
    early, late = map(float, subprocess.check_output(argv).split())
    note = f"{late * 1000:.1f} ms against {early * 1000:.1f} ms"
    judge("tail, a new call after 5,000 / after 500", late / early, 1.5, note)
