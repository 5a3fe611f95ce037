"""Looks, once a run has ended, for the two ways to a hook that no path rule can close."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress

from fencekernel.policy.decide import decide
from fencekernel.policy.model import Policy
from fencekernel.sandbox.supervisor.git_files import FIXED_GIT_FOLDER

_MAX_SECONDS = 10.0
_IN_MODULES = re.compile(r"\.git/(?:worktrees/[^/]+/)?modules(?:/|$)")
_NOT_FOLDERS_OF_GIT = ("objects", "refs", "logs")


def _has_changed(paths: list[str], since: float) -> bool:
    for path in paths:
        with suppress(OSError):
            if os.lstat(path).st_ctime >= since:
                return True
    return False


def sweep(policy: Policy, since: float) -> Iterator[str]:
    """Remove new links that stand for a submodule's git folder, and yield a warning for each thing found."""
    deadline = time.monotonic() + _MAX_SECONDS
    for root in dict.fromkeys((policy.workspace, *policy.git_folders)):
        for folder, children, files in os.walk(root):
            if time.monotonic() > deadline:
                yield f"{root} is too large to search for git folders that the command may have planted"
                return
            if _IN_MODULES.search(folder):
                yield from _remove_links(policy, [f"{folder}/{name}" for name in children + files], since)
            if "HEAD" not in files or not {"objects", "commondir"}.intersection(children + files):
                continue
            if folder.endswith(".git"):
                children[:] = [name for name in children if name not in _NOT_FOLDERS_OF_GIT]
            parts = [folder, *(f"{folder}/{name}" for name in ("HEAD", "config", "hooks", "commondir"))]
            if decide(policy, "write", f"{folder}/config").allowed and _has_changed(parts, since):
                yield f"{folder} is a git folder in which the command could plant hooks. Run no git there"


def _remove_links(policy: Policy, paths: list[str], since: float) -> Iterator[str]:
    for path in filter(os.path.islink, paths):
        target = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
        is_ours = FIXED_GIT_FOLDER.fullmatch(target) and FIXED_GIT_FOLDER.fullmatch(os.path.realpath(path))
        if not is_ours and decide(policy, "write", path).allowed and _has_changed([path], since):
            os.unlink(path)
            yield f"removed the link {path}, which could have led git to planted hooks"
