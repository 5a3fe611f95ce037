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


def _parent_and_start(pid: int) -> tuple[int, int]:
    with open(f"/proc/{pid}/stat", "rb") as status:
        fields = status.read().rpartition(b") ")[2].split()
    return int(fields[1]), int(fields[19])


def agent_pid() -> int:
    pid = os.getppid()
    with suppress(OSError, ValueError, IndexError):
        for _ in range(_MAX_WRAPPERS):
            is_wrapper = _is_wrapper(words := words_of(pid))
            # Under a profile, reading the agent's own `stat` would be logged as a denial.
            if not (is_wrapper or os.path.basename(words[0]) in _SHELLS):
                break
            parent, started = _parent_and_start(pid)
            # A shell that began within a second of the hook was started for this call.
            is_new = _parent_and_start(os.getpid())[1] - started < os.sysconf("SC_CLK_TCK")
            if parent <= 1 or not (is_wrapper or is_new):
                break
            pid = parent
    return pid
