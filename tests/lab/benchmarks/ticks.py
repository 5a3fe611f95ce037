"""Reads the guest's busy time. Its clock counts instructions, so no other load changes that cost."""

from pathlib import Path

# Long enough for a watcher to finish with a job: it analyses the last events, seals the recording, and
# indexes it up to a minute later.
DRAIN_SECONDS = 80


def busy_ticks():
    """A tick is ten million instructions."""
    user, nice, system, _idle, _waiting, *interrupts = map(int, Path("/proc/stat").read_text().split()[1:8])
    return user + nice + system + sum(interrupts)
