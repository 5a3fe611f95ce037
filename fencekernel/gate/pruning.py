"""Removes the hook's old recordings."""

import fcntl
import os
import time
from contextlib import ExitStack, suppress
from typing import IO

from fencekernel.evidence.chain import record_in

# The rest wait for a later session, so that no call is held up for long.
_MAX_REMOVED = 200
_NO_LINK = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


def _remove_if_old(state: int, name: str, before: float) -> bool:
    """Remove a recording, unless it is another user's or recorder's, or has a signature or any added file.

    It works through descriptors, so that no link that is put in its place is followed.
    """
    with ExitStack() as held:
        held.callback(os.close, folder := os.open(name, _NO_LINK | os.O_DIRECTORY, dir_fd=state))

        def opened(file: str) -> IO[bytes]:
            return held.enter_context(open(os.open(file, _NO_LINK, dir_fd=folder), "rb"))

        if (status := os.fstat(folder)).st_uid != os.geteuid() or status.st_mtime > before:
            return False
        fcntl.flock(opened("lock"), fcntl.LOCK_EX | fcntl.LOCK_NB)
        files = os.listdir(folder)
        if not all(file.endswith((".jsonl", ".open")) or file == "lock" for file in files):
            return False
        if any(os.lstat(file, dir_fd=folder).st_mtime > before for file in files):
            return False
        headers = (record_in(opened(file).readline(1 << 14)) for file in files if file.endswith(".jsonl"))
        if {header.get("source") for header in headers} != {"hook"}:
            return False
        for file in files:
            os.unlink(file, dir_fd=folder)
        os.rmdir(name, dir_fd=state)
        return True


def prune(state: str, days: int) -> None:
    before, removed = time.time() - days * 86400, 0
    with suppress(OSError), ExitStack() as held:
        held.callback(os.close, top := os.open(state, os.O_RDONLY | os.O_DIRECTORY))
        for name in os.listdir(top):
            with suppress(OSError):
                removed += removed < _MAX_REMOVED and _remove_if_old(top, name, before)
