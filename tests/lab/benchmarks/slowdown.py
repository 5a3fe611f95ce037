"""Measures how much each source slows watched and unwatched work, for `make lab-bench ARGS=tail`."""

import os
import statistics
import time
from pathlib import Path

from guest import machine
from guest.machine import fencekernel, sh
from support.tailing import Tail

ROOT = Path("/srv/slowdown")
ROUNDS = 3
MANIFEST = """\
name: NAME
runtimes: [python, git]
capabilities:
  filesystem: {read: ["./**"], write: ["./**"]}
  process: {execute: [sh, git, python3]}
"""
WORK = f"""
for round in 1 2; do
    echo "# $round" >> m1.py
    git status --short && git diff && {" ".join(machine.GIT)} commit -qam Change && git log --stat -3
    python3 -B -m unittest -q
done
"""


def seconds(profile):
    began = time.perf_counter()
    done = machine.run(["sh", "-ec", WORK], ROOT, profile)
    assert done.returncode == 0, done.output
    taken = time.perf_counter() - began
    # So that `tail` has caught up before the next round.
    time.sleep(3)
    return taken


def rounds():
    """Both profiles are the same but for their names, so confinement's own cost drops out."""
    times = [(seconds("watched"), seconds("unwatched")) for _ in range(ROUNDS)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def main():
    machine.keep_every_record()
    files = {f"m{number}.py": f"VALUE = {number}\n" for number in range(100)}
    imports = "".join(f"import m{number}\n" for number in range(100))
    test = "class T(unittest.TestCase):\n    def test(self):\n        self.assertEqual(m7.VALUE, 7)\n"
    machine.make_repository(ROOT, files | {"test_all.py": f"import unittest\n{imports}{test}"})
    for name in ("watched", "unwatched"):
        Path(f"/run/{name}.yaml").write_text(MANIFEST.replace("NAME", name))
        machine.load_profile(f"/run/{name}.yaml", "--workspace", ROOT, "--binary", "/usr/bin/dash")
    seconds("watched")
    results, bases = {}, [rounds()]
    for source in ("file", "netlink", "ebpf"):
        if source != "ebpf":
            machine.load_rules(fencekernel("audit-rules", "--profile", "watched").stdout)
        with Tail("--source", source, "--manifest", "/run/watched.yaml", "--format", "events") as tail:
            results[source] = (*rounds(),)
        results[source] += (len(tail.lines) // ROUNDS,)
        assert {event["label"] for event in tail.lines} == {"watched"}
        sh("auditctl", "-D")
    bases.append(rounds())
    base = statistics.mean(taken for pair in bases for taken in pair)
    how = (
        "KVM"
        if "kvm-clock"
        in Path("/sys/devices/system/clocksource/clocksource0/available_clocksource").read_text()
        else "emulation"
    )
    print(f"Measured under {how}, on {os.cpu_count()} processors. With nothing watching: {base:.1f} s")
    print(
        "noise, as those runs' ratios:", " ".join(f"{taken / base:.2f}" for pair in bases for taken in pair)
    )
    for source, (watched, unwatched, events) in results.items():
        print(f"{source:8} watched {watched / base:.2f}  unwatched {unwatched / base:.2f}  {events:,} events")


main()
