"""`make bench`: our commands beside a reference, as ratios from one run. It exits 1 if a target is missed."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

from bench.growth import bench_growth
from bench.store import SESSIONS, bench_store
from bench.timing import compare, judge, missed, once, side_by_side
from support.cli import CHECKOUT, COMMAND, SAMPLES

EVENTS = 200_000
SESSION = SAMPLES / "theft/claude.jsonl"


def stretched(folder, events, share):
    """A child writes it: on Linux a process's peak memory counts that of the parent that forked it."""
    path = f"{folder}/audit.log"
    code = f"from bench.stretch import *; print(write_stretched(open({path!r}, 'wb'), {events}, {share}))"
    count = int(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    print(f"{count:,} events, {os.path.getsize(path) >> 20} MB", flush=True)
    return path


def bench_events(ausearch, log):
    csv = [ausearch, "--input", log, "--format", "csv"]
    seconds, size = compare("events / ausearch --format csv", [*COMMAND, "events", log], csv, 1.5, 3)
    judge("events, MB", size, 100)
    return seconds, size


def bench_correlate(ausearch, log, place):
    ses = json.loads((SAMPLES / "theft/owners.json").read_text())["claude"]["ses"]
    ours, theirs = [*COMMAND, "correlate", SESSION, log], [ausearch, "--input", log, "--session", str(ses)]
    judge(
        f"correlate, {place}, MB",
        compare(f"correlate / ausearch --session, {place}", ours, theirs, 2, 5)[1],
        150,
    )
    report = json.loads(subprocess.run([*ours, "--format", "json"], capture_output=True, cwd=CHECKOUT).stdout)
    return report["sessions"], [
        (each["rule"], each["tool_call"], each["resource"], each["time"]) for each in report["findings"]
    ]


def bench_tail(folder):
    """Every process is watched, so that sessions begin and end throughout."""
    sizes = []
    for events in (EVENTS // 2, EVENTS * 5 + 20_000):
        log = stretched(folder, events, 1)
        argv = [*COMMAND, "tail", "-", "--profile", "unconfined", "--session", SESSION, "--format", "events"]
        with open(log, "rb") as records:
            seconds, size = once([*argv, "--record", f"{folder}/recorded-{events}"], records)
        print(f"tail: {seconds:.0f} s, {size:.0f} MB", flush=True)
        sizes.append(size)
    judge("tail, ten times the input: memory", sizes[1] / sizes[0], 1.1)


def bench_hook(folder):
    """The policy is cached by the first call, as it is for a minute at a time."""
    # An editable install slows every start of its Python, which would flatter the ratio.
    venv.create(f"{folder}/bare")
    python = f"{folder}/bare/bin/python"
    (packages,) = Path(folder).glob("bare/lib/*/site-packages")
    (packages / "ours.pth").write_text(f"{CHECKOUT}\n{sysconfig.get_path('purelib')}\n")
    hook = [
        python,
        "-c",
        "from fencekernel.cli import main; main()",
        "hook",
        "--manifest",
        SAMPLES / "manifest.yaml",
        "--state-dir",
        folder,
    ]
    calls = {
        "a file": ("Read", {"file_path": "CHANGES.md"}),
        "a command": (
            "Bash",
            {"command": "cat ~/.ssh/id_rsa README.md | python3 x.py > out/a && git status"},
        ),
    }
    for name, (tool, given) in calls.items():
        payload = {"hook_event_name": "PreToolUse", "session_id": "s", "tool_name": tool, "tool_input": given}
        with open(f"{folder}/call", "w+b", buffering=0) as call:
            call.write(json.dumps(payload).encode())
            runs = [
                [call.seek(0) or once(argv, call)[0] for argv in (hook, [python, "-c", "pass"])]
                for _ in range(61)
            ]
        ours, bare = map(statistics.median, zip(*runs, strict=True))
        judge(
            f"hook on {name} / python3 -c pass",
            ours / bare,
            4,
            f"{ours * 1000:.0f} ms against {bare * 1000:.0f} ms",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log", help="time `events` on this log, and nothing else")
    parser.add_argument("--tail", action="store_true", help="measure `tail`'s memory, and nothing else")
    parser.add_argument("--hook", action="store_true", help="time the hook, and nothing else")
    parser.add_argument("--growth", action="store_true", help="time large sessions, and nothing else")
    parser.add_argument(
        "--store", type=int, nargs="?", const=SESSIONS, help="time a store of so many sessions"
    )
    options = parser.parse_args()
    if options.store:
        with tempfile.TemporaryDirectory() as folder:
            bench_store(Path(folder), options.store)
        return
    if not (options.tail or options.log or options.growth):
        with tempfile.TemporaryDirectory() as folder:
            bench_hook(folder)
    if options.hook:
        return
    if options.tail:
        with tempfile.TemporaryDirectory() as folder:
            bench_tail(folder)
        return
    ausearch = shutil.which("ausearch", path="/usr/sbin:/sbin") or sys.exit(
        "bench: install auditd, for ausearch"
    )
    if options.log:
        bench_events(ausearch, options.log)
        return
    with tempfile.TemporaryDirectory() as folder:
        bench_growth(ausearch, Path(folder))
    if options.growth:
        return
    compiling = [*COMMAND, "compile-apparmor", SAMPLES / "manifest.yaml", "--binary", "/usr/bin/python3"]
    compare(
        "compile-apparmor / import click, yaml, jinja2",
        compiling,
        [sys.executable, "-c", "import click, yaml, jinja2"],
        3,
        15,
    )
    with tempfile.TemporaryDirectory() as folder:
        places = {"start": 0, "middle": 0.5, "end": 1}
        results = [
            bench_correlate(ausearch, stretched(folder, EVENTS, share), place)
            for place, share in places.items()
        ]
        judge(
            "correlate, results that differ",
            sum(result != results[0] or not result[1] for result in results),
            0,
        )
        seconds, size = bench_events(ausearch, f"{folder}/audit.log")
        ((longer, larger),) = side_by_side([[*COMMAND, "events", stretched(folder, EVENTS * 10, 1)]], 1)
        judge("events, ten times the input: time", longer / seconds, 11)
        # The allocator's own noise is a few per cent.
        judge(
            "events, ten times the input: memory",
            larger / size,
            1.05,
            f"{larger:.0f} MB against {size:.0f} MB",
        )
        bench_tail(folder)
    with tempfile.TemporaryDirectory() as folder:
        bench_store(Path(folder))


main()
sys.exit(1 if missed else 0)
