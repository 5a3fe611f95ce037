"""Holds the helpers that the lab's tests, benchmarks and sample recorder use inside the guest."""

from pathlib import Path

# Profiles, audit rules and agents must never reach the machine that someone works on.
if "fencekernel-lab" not in Path("/proc/cmdline").read_text().split():
    raise SystemExit("this runs only inside the lab's guest: use `make lab`")
