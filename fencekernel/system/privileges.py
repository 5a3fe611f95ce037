"""Gives up root, in a process that goes on running our code."""

import os
import pwd
import sys
from contextlib import suppress

from fencekernel.system import data
from fencekernel.system.files import as_user

NOBODY_ID = 65534


def can_load_our_code(uid: int) -> bool:
    """Return whether a user can read fencekernel and its libraries, which may be in root's home."""
    folders = [path for path in (*sys.path, *map(os.fspath, data.own_folders())) if os.path.isdir(path)]
    with as_user(uid):
        return all(os.access(path, os.R_OK | os.X_OK, effective_ids=True) for path in folders)


def become_for_good(uid: int) -> None:
    """Take a user's ids, with no other group and no way back."""
    from fencekernel.system import linux

    gid = NOBODY_ID
    with suppress(KeyError):
        gid = pwd.getpwuid(uid).pw_gid
    linux.become(uid, gid, [])
    linux.forbid_new_privileges()


def become_if_possible(uid: int, needed: list[str]) -> None:
    """Become a user who can run our code and read the `needed` paths. Otherwise, stay root."""
    if uid and can_load_our_code(uid):
        with as_user(uid):
            is_readable = all(
                os.access(os.path.abspath(path), os.R_OK, effective_ids=True) for path in needed
            )
        if is_readable:
            become_for_good(uid)
