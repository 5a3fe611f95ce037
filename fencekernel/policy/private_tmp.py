"""Works out which of /tmp, /var/tmp and /dev/shm a run gets to itself, and what it still shares in them."""

import os
from collections.abc import Iterator
from functools import lru_cache

from fencekernel.model.paths import is_within
from fencekernel.policy import globs
from fencekernel.policy.globs import ANY_DIRECTORIES, ONE, SLASH, Exclusion, Glob, Wildcard
from fencekernel.policy.model import FileRule, Policy, PrivateTmp
from fencekernel.policy.path_patterns import PathPattern

TEMPORARY_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")


def private_tmp_for(policy: Policy) -> PrivateTmp:
    """Return the layout. A folder stays the host's if the manifest needs it in a way that no mount gives."""
    folders: list[str] = []
    shared: list[str] = []
    for folder in TEMPORARY_FOLDERS:
        if os.path.isdir(folder) and os.path.realpath(folder) == folder:
            entries = list(_shared_entries(policy, folder))
            if folder not in entries:
                folders.append(folder)
                shared += dict.fromkeys(entries)
    return PrivateTmp(tuple(folders), tuple(shared))


def _top_entry(path: str, folder: str) -> str:
    return "/".join(path.split("/")[: folder.count("/") + 2]).rstrip("/")


def _shared_entries(policy: Policy, folder: str) -> Iterator[str]:
    """Yield the entries of `folder` that the run needs from the host, or `folder` itself if it needs all."""
    for path in (policy.workspace, policy.home or "/"):
        if is_within(path, folder) and os.path.isdir(path):
            yield _top_entry(path, folder)
    for rule in policy.rules:
        start = globs.fixed_start(rule.glob)
        if not rule.allow or not is_within(start, folder):
            continue
        entry, is_declared = _top_entry(start, folder), rule.origin.kind == "manifest"
        if entry == folder or (start == entry and not _names_one_path(rule)):
            if is_declared:
                yield folder
        elif os.path.isdir(entry) or (os.path.exists(entry) and "w" not in rule.modes):
            yield folder if os.path.islink(entry) else entry
        elif is_declared and "w" in rule.modes:
            # A file that is mounted cannot be replaced, and one that is missing cannot be mounted.
            yield folder
    for rule in policy.sockets:
        if is_within(globs.fixed_start(rule.glob), folder):
            for path in sorted(f"{folder}/{name}" for name in os.listdir(folder)):
                places = PathPattern(path, "**").exclusions
                if any(globs.reaches(rule.glob, place) for place in places) and not os.path.islink(path):
                    yield path


def _names_one_path(rule: FileRule) -> bool:
    return all(isinstance(token, int) or token == globs.MAYBE_DIRECTORY for token in rule.glob)


def is_runtimes_scratch(rule: FileRule, layout: PrivateTmp) -> bool:
    """Return whether a rule is a runtime's grant to write its own files in a private folder."""
    is_runtimes = rule.allow and rule.origin.kind == "runtime" and "w" in rule.modes
    return is_runtimes and layout.holds(globs.fixed_start(rule.glob))


def private_globs(layout: PrivateTmp) -> list[Glob]:
    """Return, for each private folder, a glob for all of it that is not shared."""
    shared = [exclusion for path in layout.shared for exclusion in PathPattern(path, "**").exclusions]
    found = []
    for folder in layout.folders:
        start = globs.literal(f"{folder}/")
        parts = globs.subtract(PathPattern(folder, "**").glob, shared)
        found.append(start + globs.either(part[len(start) :] for part in parts))
    return found


def outside_private(layout: PrivateTmp, glob: Glob) -> Glob:
    """Rewrite a glob that matches at any depth, so that it spares the subfolders of the private folders.

    Nothing in those outlives the run, and nothing can be moved in or out, since each is a file system of its
    own. `globs.subtract` would give many globs, which would take apparmor_parser far longer.
    """
    if not layout.folders or glob[:2] != (SLASH, ANY_DIRECTORIES):
        return glob
    return (*_folders_outside(layout), *glob[2:])


@lru_cache(maxsize=8)
def _folders_outside(layout: PrivateTmp) -> Glob:
    children: dict[str, set[str]] = {}
    for folder in layout.folders:
        while folder != "/":
            folder, name = os.path.split(folder)
            children.setdefault(folder, set()).add(name)
    others = [globs.literal(path[1:]) for path in layout.shared]
    for parent, names in sorted(children.items()):
        siblings = globs.subtract((ONE, Wildcard.NAME), map(Exclusion, sorted(names)))
        others.append(_inside(parent) + globs.either(siblings))
    anywhere = (*globs.either(others), SLASH, ANY_DIRECTORIES)
    right_in = map(_inside, (*sorted(children), *layout.folders))
    return (SLASH, *globs.either([anywhere, *right_in]))


def _inside(folder: str) -> Glob:
    return globs.literal(f"{folder}/".lstrip("/"))
