"""Counts the instructions that the whole host executes for `run -- true`, for `make lab-bench ARGS=start`."""

import sys
import time

from benchmarks.ticks import DRAIN_SECONDS, busy_ticks
from guest import launcher, running, service

ROUNDS, TARGET = 20, 15
MANIFESTS = {
    "offline.yaml": "name: bench\n",
    "online.yaml": "name: bench\ncapabilities: {network: {enabled: true, domains: [example.com]}}\n",
}


def cost(line, root, rounds):
    """Return the ticks for one of many runs of a command. The first, which fills caches, is not counted."""
    for count in (1, rounds):
        before = busy_ticks()
        shell = launcher.start("bash", "-ec", f"for n in $(seq {count}); do {line}; done", cwd=root)
        errors = shell.communicate()[1]
        assert shell.returncode == 0, errors
        time.sleep(DRAIN_SECONDS if "fencekernel" in line else 0)
    return (busy_ticks() - before) / rounds


def main():
    launcher.install()
    root = running.fresh("bench", MANIFESTS)
    bare = cost("python3 -c pass", root, 5 * ROUNDS)
    print(f"python3 -c pass: {bare * 10:.0f} million instructions")
    ratios = []
    for name in (*MANIFESTS, ""):
        recorded = len(list(service.SESSIONS.glob("*/")))
        ratios.append(cost(f"fencekernel run {name} -- true", root, ROUNDS) / bare)
        assert len(list(service.SESSIONS.glob("*/"))) == recorded + ROUNDS + 1
        print(f"run {name or '(the default manifest)'} -- true: {ratios[-1]:.1f} times that")
    sys.exit(max(ratios) > TARGET)


main()
