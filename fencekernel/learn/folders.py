"""Turns many paths into a few patterns that will still fit on the next run."""

import os
import re
from collections.abc import Collection, Iterable

from fencekernel.evidence.capabilities import Capability, generalise

# How many names down a folder is one program's or project's own. Nothing above it is granted whole.
_DEPTHS = (
    (r"\./", 2),
    (r"~/\.local/(?:share|state|lib)/", 4),
    (r"~/\.(?:config|cache|local)/", 3),
    (r"~/", 2),
    (r"/(?:proc|dev)/", 99),
    (r"/(?:sys|usr/local)/", 5),
    (r"/(?:usr|var|home|run|mnt|media)/", 4),
    (r"/", 3),
)
# Up to this many files that are only read are named one by one.
_FEW = 2
_MOST_IN_WORKSPACE = 6
_MOST_IN_ALL = 16
_RUNS_FOLDER = re.compile(r"^/tmp/fencekernel-[^/]+")


def spelled(path: str, workspace: str, home: str | None) -> str:
    """Return a path as a manifest would have it, with a * for what differs from run to run."""
    plain = _RUNS_FOLDER.sub("/tmp/fencekernel-*", re.sub(r"[*\0-\x1f\x7f\ud800-\udfff]|\$(?=\{)", "?", path))
    # A byte that is not text comes to us as \xNN.
    general = generalise(Capability("read", re.sub(r"\\x[0-9a-f]{2}", "?", plain)), workspace, home).resource
    return general.replace("/proc/*/", "/proc/*/task/*/") if re.match(r"/proc/\d+/task/\d", path) else general


def _own_folder(path: str) -> str | None:
    depth = next(depth for start, depth in _DEPTHS if re.match(start, path))
    names = path.split("/")
    folder = "/".join(names[:depth])
    return folder if len(names) > depth and not re.fullmatch(r"\W*", names[depth - 1]) else None


def _passing(path: str) -> str:
    """A file that came and went probably had a random ending."""
    folder, _, name = path.rpartition("/")
    stem = re.match(r".+[._-](?=[^._-]{4,}(?:\.[a-z]{1,4})?$)|\W?.{1,3}", name)
    return f"{folder}/{stem[0] if stem else name}*".replace("**", "*")


def patterns(paths: Iterable[str], *, writing: bool, passing: Collection[str] = ()) -> list[str]:
    """The paths are as `spelled` returns them. `passing` are those that were removed again."""
    groups: dict[str | None, set[str]] = {}
    for path in paths:
        groups.setdefault(_own_folder(path), set()).add(path)
    loose = {_passing(path) if writing and path in passing else path for path in groups.pop(None, ())}
    found = _covering(loose, groups, writing=writing, few=_FEW)
    if len(found) > _MOST_IN_ALL:
        found = _covering(loose, groups, writing=writing, few=0)
    if sum(each.startswith(".") for each in found) > _MOST_IN_WORKSPACE:
        found = ["./**", *(each for each in found if not each.startswith("."))]
    return found


def _covering(loose: set[str], groups: dict[str | None, set[str]], *, writing: bool, few: int) -> list[str]:
    # A final dot names a folder without its contents.
    found = {path + "." * path.endswith("/") for path in loose}
    for folder, paths in groups.items():
        if not writing and len(paths) <= few and not any(path.endswith("/") for path in paths):
            found |= paths
        elif writing and str(folder).startswith("."):
            found.add(f"{folder}/**")
        else:
            common = os.path.commonpath([os.path.dirname(path) for path in paths])
            found.add(f"{'./' * str(folder).startswith('.')}{common}/**")
    return sorted(("." if each == "./." else each for each in found), key=_order)


def _order(pattern: str) -> tuple[int, str]:
    return ".~/".index(pattern[0]), pattern
