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


def _has_changed(paths: list[str], since: float) -> bool:
    for path in paths:
        with suppress(OSError):
            if os.lstat(path).st_ctime >= since:
                return True
    return False


def sweep(policy: Policy, since: float) -> list[str]:
    """Remove new links that stand for a submodule's git folder, and return a warning for each thing found."""
    deadline, warnings = time.monotonic() + _MAX_SECONDS, []

    def note_unreadable(error: OSError) -> None:
        if _has_changed([error.filename], since):
            warnings.append(f"{error.filename} cannot be searched for planted git folders")

    # The repository's own folders come first, so that a large workspace cannot hide them.
    for root in dict.fromkeys((f"{policy.workspace}/.git", *policy.git_folders, policy.workspace)):
        for folder, children, files in os.walk(root, onerror=note_unreadable) if os.path.isdir(root) else ():
            if time.monotonic() > deadline:
                return [f"{root} is too large to search for planted git folders", *warnings]
            if folder == policy.workspace and ".git" in children:
                children.remove(".git")
            if _IN_MODULES.search(folder):
                warnings += _remove_links(policy, [f"{folder}/{name}" for name in children + files], since)
            if "HEAD" in files and {"objects", "commondir"}.intersection(children + files):
                parts = [folder, *(f"{folder}/{name}" for name in ("HEAD", "config", "hooks", "commondir"))]
                if decide(policy, "write", f"{folder}/config").allowed and _has_changed(parts, since):
                    warnings.append(f"{folder} is a git folder that may have planted hooks. Run no git there")
    return warnings


def _remove_links(policy: Policy, paths: list[str], since: float) -> Iterator[str]:
    for path in filter(os.path.islink, paths):
        target = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
        is_ours = FIXED_GIT_FOLDER.fullmatch(target) and FIXED_GIT_FOLDER.fullmatch(os.path.realpath(path))
        if not is_ours and decide(policy, "write", path).allowed and _has_changed([path], since):
            os.unlink(path)
            yield f"removed the link {path}, which could have led git to planted hooks"
