"""Defines the result of a check, and helpers that the checks share."""

from pathlib import Path
from typing import Literal, NamedTuple

# A `warning` limits what can be seen or kept. A `problem` leaves something unconfined or unseen now.
CheckStatus = Literal["ok", "unknown", "warning", "problem"]
RERUN_AS_ROOT = "sudo fencekernel doctor"


class Check(NamedTuple):
    """The result of one check, with the command that fixes it."""

    name: str
    status: CheckStatus
    message: str
    fix: str | None = None


def needs_root(name: str, what: str) -> Check:
    return Check(name, "unknown", f"only root, outside any container, can read {what}", RERUN_AS_ROOT)


def read_text(path: str | Path) -> str | None:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return None
