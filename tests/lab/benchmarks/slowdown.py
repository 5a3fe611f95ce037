"""Counts the instructions that the whole host executes for a watched job, for `make lab-bench ARGS=tail`."""

import sys
import time
from pathlib import Path

from benchmarks.ticks import DRAIN_SECONDS, busy_ticks
from guest import launcher, machine, service
from guest.machine import fencekernel, sh
from support.tailing import Tail

ROOT = Path("/srv/slowdown")
JOBS = 4
MANIFEST = """\
name: watched
runtimes: [python, git]
capabilities:
  filesystem: {read: ["./**"], write: ["./**"]}
  process: {execute: [sh, git, python3]}
"""
JOB = f"""
for round in 1 2; do
    echo "# $round" >> m1.py
    git status --short && git diff && {" ".join(machine.GIT)} commit -qam Change && git log --stat -3
    python3 -B -m unittest -q
done
"""


def cost(*prefix, together=1):
    """Return the ticks for one job. With `together`, that many share one launch."""
    before = busy_ticks()
    for _ in range(JOBS // together):
        process = launcher.start(*prefix, "sh", "-ec", JOB * together, cwd=ROOT)
        errors = process.communicate()[1]
        assert process.returncode == 0, errors
    time.sleep(DRAIN_SECONDS)
    return (busy_ticks() - before) / JOBS


def under_tail(source):
    """Return the ticks for one job while `tail` watches and records it, and that of a minute's waiting."""
    recordings = Path(f"/run/recorded-{source}")
    with Tail(
        "--source", source, "--manifest", ROOT / "job.yaml", "--workspace", ROOT, "--record", recordings
    ):
        time.sleep(DRAIN_SECONDS)
        ticks, before = cost("aa-exec", "-p", "watched", "--"), busy_ticks()
        time.sleep(60)
        idle = busy_ticks() - before
    events = sum(part.read_text().count('"type": "event"') for part in recordings.glob("*/*.jsonl"))
    assert events
    print(f"  {events // JOBS:,} events a job; idle, {idle * 10 / 60:.1f} million instructions a second")
    return ticks


def main():
    machine.keep_every_record()
    launcher.install()
    files = {f"m{number}.py": f"VALUE = {number}\n" for number in range(100)}
    imports = "".join(f"import m{number}\n" for number in range(100))
    test = "class T(unittest.TestCase):\n    def test(self):\n        self.assertEqual(m7.VALUE, 7)\n"
    files |= {"test_all.py": f"import unittest\n{imports}{test}", "job.yaml": MANIFEST}
    machine.make_repository(ROOT, files)
    run = ("fencekernel", "run", "job.yaml", "--")
    # The first launch fills the caches.
    cost(*run, together=JOBS)
    results = {"run": (cost(*run), 1.25), f"run, {JOBS} jobs in one": (cost(*run, together=JOBS), 1.25)}
    assert len(list(service.SESSIONS.glob("*/"))) == JOBS + 2
    sh("systemctl", "stop", "fencekernel*")
    alone = cost()
    print(f"the job alone: {alone * 10:.0f} million instructions")

    def show(name, ticks, target=None):
        results[name] = ticks, target
        print(f"{name:32}{ticks / alone:5.2f}" + (f"  (at most {target})" if target else ""), flush=True)

    for name, result in list(results.items()):
        show(name, *result)
    machine.load_profile(ROOT / "job.yaml", "--workspace", ROOT, "--binary", "/usr/bin/dash")
    for options in (["--full"], []):
        sh("auditctl", "-D")
        machine.load_rules(fencekernel("audit-rules", "--profile", "watched", *options).stdout)
        show(" ".join(("auditd alone", *options)), cost("aa-exec", "-p", "watched", "--"))
    show("tail on auditd", under_tail("file"), 1.25)
    sh("auditctl", "-D")
    show("tail on eBPF", under_tail("ebpf"), 1.15)
    sys.exit(any(target and ticks / alone > target for ticks, target in results.values()))


main()
