"""Finds the agent's process among the hook's ancestors, past any shells and wrappers."""

import os
import re
from contextlib import suppress

_SHELLS = (b"sh", b"bash", b"dash", b"zsh")
_MAX_WRAPPERS = 8
_WRAPPER_NAME = rb"(?i)(?<![a-z])hooks?(?![a-z])[^/]*(?:/[^/]*)?$|fencekernel[^/]*$"


def words_of(pid: int) -> list[bytes]:
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        return file.read().split(b"\0")


def _is_wrapper(words: list[bytes]) -> bool:
    """Return whether a process has our command line in its own, or is a script that is named as a hook."""
    text = b" ".join(words)
    if b" hook " in text and (b"--manifest" in text or os.path.basename(words[0]) in _SHELLS):
        return True
    is_script = os.path.basename(words[0]).startswith((*_SHELLS, b"python"))
    scripts = [word for word in words[1:] if word[:1] != b"-"][:1] if is_script else []
    # The word is looked for first, since compiling the pattern would slow every call.
    named = (path for path in scripts if b"hook" in path.lower() or b"fencekernel" in path)
    return any(re.search(_WRAPPER_NAME, path) for path in named)


def _is_new_shell(words: list[bytes], started: int, own_start: int) -> bool:
    """Return whether a shell began just before the hook, and so was started for this call."""
    return os.path.basename(words[0]) in _SHELLS and own_start - started < os.sysconf("SC_CLK_TCK")


def _parent_and_start(pid: int) -> tuple[int, int]:
    with open(f"/proc/{pid}/stat", "rb") as status:
        fields = status.read().rpartition(b") ")[2].split()
    return int(fields[1]), int(fields[19])


def agent_pid() -> int:
    pid = os.getppid()
    with suppress(OSError, ValueError, IndexError):
        own_start = _parent_and_start(os.getpid())[1]
        for _ in range(_MAX_WRAPPERS):
            (parent, started), words = _parent_and_start(pid), words_of(pid)
            if parent <= 1 or not (_is_wrapper(words) or _is_new_shell(words, started, own_start)):
                break
            pid = parent
    return pid
