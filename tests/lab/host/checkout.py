"""Finds the checkout, asks git about it, and locks the files that several labs share."""

import fcntl
import subprocess
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parents[3]
OUTPUT = CHECKOUT / "build/lab"


class LabError(Exception):
    """The lab could not do its job. The message says why."""


class Revision(NamedTuple):
    commit: str
    dirty: bool


def git(*arguments, folder=CHECKOUT):
    done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True)
    if done.returncode:
        raise LabError(f"git {' '.join(arguments)} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def current_revision(folder=CHECKOUT):
    """Return the commit, and whether any file differs from it. A new file counts, unless git ignores it."""
    commit = git("rev-parse", "HEAD", folder=folder).decode().strip()
    changes = git("--no-optional-locks", "status", "--porcelain", "--untracked-files=normal", folder=folder)
    return Revision(commit, dirty=bool(changes))


@contextmanager
def locked(path, waiting=None):
    """Hold a lock on `path`. If another thread or process has it, print `waiting` and wait."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if waiting:
                print(waiting, flush=True)
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
