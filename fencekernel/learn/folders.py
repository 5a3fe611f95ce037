"""Turns many paths into a few patterns that will still fit on the next run."""

import os
import re
from collections.abc import Collection, Iterable
from itertools import takewhile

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
# Up to this many files are named one by one.
_FEW = 2
_MAX_IN_WORKSPACE = 6
_MAX_IN_ALL = 16
_UNWRITABLE = re.compile(r"[*\0-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]|\$(?=\{)")
_RUNS_FOLDER = re.compile(r"^/tmp/fencekernel-[^/]+")


def spelled(path: str, workspace: str, home: str | None) -> str:
    """Return a path as a manifest would have it, with a * for what differs from run to run."""
    # A byte that is not text comes to us as \xNN.
    plain = _RUNS_FOLDER.sub(
        "/tmp/fencekernel-*", _UNWRITABLE.sub(_as_any, re.sub(r"\\x[0-9a-f]{2}", "?", path))
    )
    general = generalise(Capability("read", plain), workspace, home).resource
    if re.match(r"/proc/\d+/task/\d", path):
        return general.replace("/proc/*/", "/proc/*/task/*/")
    # A name that is all digits must not become everything in a home or in /tmp.
    if whole := re.match(r"(~|/(?!proc/)[^/]+|)/\*(?=/|$)", general):
        name = plain[len(home or "") if whole[1] == "~" else len(whole[1]) :].split("/")[1]
        return f"{whole[1]}/{name}{general[whole.end() :]}"
    return general


def _as_any(match: re.Match[str]) -> str:
    return "?" * len(match[0].encode(errors="replace"))


def _own_folder(path: str) -> str | None:
    depth = next((depth for start, depth in _DEPTHS if re.match(start, path)), 1)
    names = path.split("/")
    return "/".join(names[:depth]) if len(names) > depth and names[depth - 1] else None


def _merged(paths: set[str]) -> set[str]:
    """Many files of one kind, in a folder that is not granted whole, become what their names share."""
    kinds: dict[tuple[str, str], list[str]] = {}
    for path in paths:
        folder, _, name = path.rpartition("/")
        kinds.setdefault((folder, os.path.splitext(name)[1]), []).append(name)
    found = set()
    for (folder, ending), names in kinds.items():
        start = "".join(
            each[0] for each in takewhile(lambda each: len(set(each)) == 1, zip(*names, strict=False))
        )
        is_telling = (
            len(start) > 2 or (ending and folder not in ("/etc", "/dev")) or len(names) > _MAX_IN_ALL * 4
        )
        is_many = len(names) > _MAX_IN_WORKSPACE and folder != "."
        found |= (
            {f"{folder}/{start.rstrip('*')}*{ending}"}
            if is_many and is_telling
            else {f"{folder}/{name}" for name in names}
        )
    return found


def _passing(path: str) -> str:
    """A file that came and went probably had a random ending."""
    folder, _, name = path.rpartition("/")
    stem = re.match(r".+[._-](?=[^._-]{4,}(?:\.[a-z]{1,4})?$)|\W?.{1,3}", name)
    return f"{folder}/{stem[0] if stem else name}*".replace("**", "*")


def patterns(paths: Iterable[str], *, writing: bool, passing: Collection[str] = ()) -> list[str]:
    """The paths are as `spelled` returns them. `passing` are those that were removed again."""
    groups: dict[str | None, set[str]] = {}
    for path in paths:
        folder = _own_folder(path)
        if writing and folder in passing:
            path, folder = _passing(str(folder)) + path[len(str(folder)) :], _passing(str(folder))
        groups.setdefault(folder, set()).add(_passing(path) if writing and path in passing else path)
    loose = _merged(groups.pop(None, set()))
    found = _covering(loose, groups, writing=writing, few=_FEW)
    if len(found) > _MAX_IN_ALL:
        found = _covering(loose, groups, writing=writing, few=0)
    if sum(each.startswith(".") for each in found) > _MAX_IN_WORKSPACE:
        found = ["./**", *(each for each in found if not each.startswith("."))]
    return found


def _covering(loose: set[str], groups: dict[str | None, set[str]], *, writing: bool, few: int) -> list[str]:
    # A final dot names a folder without its contents.
    found = {path + "." * path.endswith("/") for path in loose}
    for folder, paths in groups.items():
        in_workspace = str(folder).startswith(".")
        if writing and in_workspace:
            found.add(f"{folder}/**")
        elif len(paths) <= few and not any(path.endswith("/") for path in paths):
            found |= paths
        else:
            common = os.path.commonpath([os.path.dirname(path) for path in paths])
            found.add(f"{'./' * in_workspace}{common}/**")
    return sorted(("." if each in ("./.", "./") else each for each in found), key=_order)


def _order(pattern: str) -> tuple[int, str]:
    return ".~/".index(pattern[0]), pattern
