"""Reads the guest's busy time. Its clock counts instructions, so no other load changes that cost."""

from pathlib import Path


def busy_ticks():
    """A tick is ten million instructions."""
    user, nice, system, _idle, _waiting, *interrupts = map(int, Path("/proc/stat").read_text().split()[1:8])
    return user + nice + system + sum(interrupts)
