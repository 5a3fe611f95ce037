"""Opens a file in a folder that a user controls, with no more than that user's rights."""

import os
import pwd
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from fencekernel.model.errors import InputError


@contextmanager
def as_user(uid: int) -> Iterator[None]:
    groups, gid = os.getgroups(), os.getegid()
    their_gid = 65534
    with suppress(KeyError):
        their_gid = pwd.getpwuid(uid).pw_gid
    os.setgroups([])
    os.setegid(their_gid)
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(gid)
        os.setgroups(groups)


def _first_foreign_folder(path: str) -> Path | None:
    return next(
        (folder for folder in reversed(Path(os.path.abspath(path)).parents) if os.lstat(folder).st_uid), None
    )


def owner_of(path: str) -> int | None:
    """Return the user, other than root, who controls what `path` leads to."""
    with suppress(OSError):
        if top := _first_foreign_folder(path):
            return os.lstat(top).st_uid
    return None


def open_with_owners_rights(path: str, flags: int) -> int:
    """Root goes as far as the first folder that someone else owns. From there on it is that user."""
    flags |= os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY
    if os.geteuid() != 0 or not (top := _first_foreign_folder(path)):
        return os.open(path, flags, 0o600)
    uid, start = os.lstat(top).st_uid, os.open(top, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        with as_user(uid):
            return os.open(os.path.relpath(os.path.abspath(path), top), flags, 0o600, dir_fd=start)
    finally:
        os.close(start)


def open_as_owner(path: str) -> IO[bytes]:
    """A planted link gains nothing, and a FIFO stalls nothing."""
    if not stat.S_ISREG(os.lstat(path).st_mode):
        raise InputError(
            "is not a regular file", source=path, hint="name it directly to read it all the same"
        )
    descriptor = open_with_owners_rights(path, os.O_RDONLY)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise InputError("is not a regular file", source=path)
    return open(descriptor, "rb")
