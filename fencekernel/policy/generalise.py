"""Turns paths into patterns that will still fit on the next run, and in another home."""

import os
import re
from collections.abc import Collection, Iterable
from itertools import takewhile

from fencekernel.agents.behaviour import of_any_agent
from fencekernel.model.paths import is_within

# What differs in each run: ids, dates, counters and mkstemp's letters.
_VOLATILE = re.compile(
    r"(?<=^/proc/)\d+(?:/task/\d+)?|(?<=^/dev/pts/)\d+|(?<=/fd/)\d+$|(?<=/objects/)[0-9a-f]{2}(?=/)"
    r"|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|\d{4}[-/]\d\d[-/]\d\d(?:T[\d:-]{5,8})?"
    r"|(?<![0-9A-Za-z])(?:\d{10,}-[0-9a-z]{6}|(?=[a-f]*\d)[0-9a-f]{8,}|\d{4,})(?![0-9A-Za-z])"
    r"|(?<=/tmp_obj_)\w{6}|(?<=/tmp\.)\w{6,10}(?=/|$)|(?<=/tmp)[a-z0-9_]{8}(?![a-z0-9_])"
    + "".join(f"|{pattern}" for pattern in of_any_agent("volatile_names"))
)
# By prefix, the depth at which a folder belongs to one program or project. None above it is granted whole.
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
# What mkstemp and its relatives make: letters of both cases or with digits, at the end of a name.
_SEEMS_RANDOM = re.compile(
    r"(?:[._-]|^tmp|/tmp)(?=[a-zA-Z]*\d+[a-zA-Z]|\w*[a-z][A-Z]|\w*[A-Z]{2}[a-z])[A-Za-z0-9]{6,12}(?:\.[a-z]{1,4})?$"
)
_MAX_NAMED_FILES = 2
_MAX_IN_WORKSPACE = 6
_MAX_PATTERNS = 16
_UNQUOTABLE = re.compile(r"[*\0-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]|\$(?=\{)")


def portable(path: str, workspace: str | None, home: str | None) -> str:
    """Replace the workspace with `.`, the home with `~`, and whatever differs in each run with `*`."""
    for folder, name in ((workspace, "."), (home, "~")):
        if folder and folder != "/" and (name == "~" or folder != home) and is_within(path, folder):
            path = name + path[len(folder) :]
    return _VOLATILE.sub("*", path)


def as_pattern(path: str, workspace: str, home: str | None) -> str:
    """Return a path as a manifest would have it, with a * for what differs from run to run."""
    # A byte that is not text comes to us as \xNN.
    plain = re.sub(r"\\x[0-9a-f]{2}", "?", path)
    plain = _UNQUOTABLE.sub(lambda match: "?" * len(match[0].encode(errors="replace")), plain)
    plain = re.sub(r"^/tmp/fencekernel-[^/]+", "/tmp/fencekernel-*", plain)
    general = portable(plain, workspace, home)
    if re.match(r"/proc/\d+/task/\d", path):
        return general.replace("/proc/*/", "/proc/*/task/*/")
    # A name that is all digits must not become everything in a home or in /tmp.
    if whole := re.match(r"(~|/(?!proc/)[^/]+|)/\*(?=/|$)", general):
        name = plain[len(home or "") if whole[1] == "~" else len(whole[1]) :].split("/")[1]
        return f"{whole[1]}/{name}{general[whole.end() :]}"
    return general


def _grantable_folder(path: str) -> str | None:
    depth = next((depth for start, depth in _DEPTHS if re.match(start, path)), 1)
    names = path.split("/")
    return "/".join(names[:depth]) if len(names) > depth and names[depth - 1] else None


def enclosing_pattern(path: str, workspace: str, home: str | None, *, writing: bool) -> str:
    """Return a pattern for `path` and its neighbours: its folder, unless that is one that many share."""
    pattern = as_pattern(path, workspace, home)
    top = _grantable_folder(pattern)
    if top is None:
        if pattern.endswith("/"):
            is_whole = pattern == "./" or (writing and pattern not in ("/", "~/"))
            return f"{pattern}**" if is_whole else f"{pattern}."
        return _temporary_pattern(pattern) if writing and _SEEMS_RANDOM.search(pattern) else pattern
    if writing and _SEEMS_RANDOM.search(top):
        return f"{_temporary_pattern(top)}/**"
    # A hidden folder belongs to one program, and a build fills its output folder as it likes.
    if "/." in top or (writing and top.startswith(".")) or top.startswith("/usr/"):
        return f"{top}/**"
    below = os.path.dirname(pattern)[len(top) :].split("/")
    steady = takewhile(lambda name: "*" not in name and not _SEEMS_RANDOM.search(name), below)
    return f"{top}{'/'.join(steady)}/**"


def _merge_similar(paths: set[str]) -> set[str]:
    """Replace many files that share a folder and an extension with one pattern."""
    kinds: dict[tuple[str, str], list[str]] = {}
    for path in paths:
        folder, _, name = path.rpartition("/")
        kinds.setdefault((folder, os.path.splitext(name)[1]), []).append(name)
    found = set()
    for (folder, ending), names in kinds.items():
        start = os.path.commonprefix(names)  # noqa: RUF071 (these are names, not paths)
        is_specific = len(start) > 2 or (ending and folder not in ("/etc", "/dev"))
        is_many = len(names) > _MAX_IN_WORKSPACE and folder != "."
        if is_many and (is_specific or len(names) > _MAX_PATTERNS * 4):
            found.add(f"{folder}/{start.rstrip('*')}*{ending}")
        else:
            found.update(f"{folder}/{name}" for name in names)
    return found


def _temporary_pattern(path: str) -> str:
    """Replace the end of a removed file's name with `*`, since it was probably random."""
    folder, _, name = path.rpartition("/")
    stem = re.match(r".+[._-](?=[^._-]{4,}(?:\.[a-z]{1,4})?$)|\W?.{1,3}", name)
    return f"{folder}/{stem[0] if stem else name}*".replace("**", "*")


def patterns(paths: Iterable[str], *, writing: bool, removed: Collection[str] = ()) -> list[str]:
    """Return patterns that cover `paths`. These and the `removed` paths come from `as_pattern`."""
    groups: dict[str | None, set[str]] = {}
    for path in paths:
        folder = _grantable_folder(path)
        if writing and folder and folder in removed:
            below = path.removeprefix(folder)
            folder = _temporary_pattern(folder)
            path = folder + below
        groups.setdefault(folder, set()).add(
            _temporary_pattern(path) if writing and path in removed else path
        )
    ungrouped = _merge_similar(groups.pop(None, set()))
    found = _cover(ungrouped, groups, writing=writing, max_named=_MAX_NAMED_FILES)
    if len(found) > _MAX_PATTERNS:
        found = _cover(ungrouped, groups, writing=writing, max_named=0)
    if sum(pattern.startswith(".") for pattern in found) > _MAX_IN_WORKSPACE:
        found = ["./**", *(pattern for pattern in found if not pattern.startswith("."))]
    return found


def _cover(
    ungrouped: set[str], groups: dict[str | None, set[str]], *, writing: bool, max_named: int
) -> list[str]:
    # A final dot names a folder without its contents.
    found = {f"{path}." if path.endswith("/") else path for path in ungrouped}
    for folder, paths in groups.items():
        in_workspace = str(folder).startswith(".")
        if writing and in_workspace:
            found.add(f"{folder}/**")
        elif len(paths) <= max_named and not any(path.endswith("/") for path in paths):
            found |= paths
        else:
            common = os.path.commonpath([os.path.dirname(path) for path in paths])
            found.add(f"./{common}/**" if in_workspace else f"{common}/**")
    return sorted(("." if pattern in ("./.", "./") else pattern for pattern in found), key=_order)


def _order(pattern: str) -> tuple[int, str]:
    return ".~/".index(pattern[0]), pattern
