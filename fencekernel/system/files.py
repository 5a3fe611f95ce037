"""Opens and writes files safely: within limits, whole or not at all, and with no more rights than needed.

The hook imports this on every tool call, so it avoids slow imports such as pathlib.
"""

import json
import os
import pwd
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from fencekernel.model.errors import InputError, check_schema, unreadable, unwritable

StrPath = str | os.PathLike[str]
# The first line of the profiles and rules that we generate. Only a file that has it is ever replaced.
MARKER = "# Made by fencekernel."
_UNTRUSTED_PATH_FLAGS = os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY
_STREAMS = {"-": 1, "/dev/stdout": 1, "/dev/stderr": 2}


def read_limited(path: str, limit: int = -1) -> bytes:
    """Return up to `limit` bytes of a file that the user named."""
    try:
        with open(path, "rb") as file:
            return file.read(limit)
    except OSError as error:
        raise unreadable(path, error) from None


@contextmanager
def stored_json(
    path: str, data: bytes, schema: int, what: str, hint: str, line: int | None = None
) -> Iterator[Any]:
    """Parse a JSON file that we stored. A key that the block finds missing or malformed is an InputError."""
    try:
        members = json.loads(data)
        check_schema(members["schema"], schema, what, path, line)
        yield members
    except (ValueError, LookupError, TypeError, RecursionError, OverflowError) as error:
        line = line or getattr(error, "lineno", None)
        raise InputError(f"is not {what}", source=path, line=line, hint=hint) from None


def read_regular(path: str, limit: int, folder: int | None = None) -> bytes:
    """Return up to `limit` bytes of a file that anyone may have planted. Anything irregular is empty."""
    if not stat.S_ISREG(os.lstat(path, dir_fd=folder).st_mode):
        return b""
    with open(os.open(path, os.O_RDONLY | _UNTRUSTED_PATH_FLAGS, dir_fd=folder), "rb") as file:
        return file.read(limit) if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else b""


def read_head(path: str, limit: int) -> bytes:
    """`read_regular`, for a file that need not exist or be readable."""
    with suppress(OSError, ValueError):
        return read_regular(path, limit)
    return b""


def read_generated(path: StrPath) -> str | None:
    """Return the file that we generated at `path`, or None if there is none. Refuse anyone else's."""
    try:
        is_regular = stat.S_ISREG(os.lstat(path).st_mode)
    except FileNotFoundError:
        return None
    text = read_regular(os.fspath(path), -1).decode("utf-8", "surrogateescape")
    if not is_regular or (text and not text.startswith(MARKER)):
        message = "fencekernel did not make this, and will not replace it"
        raise InputError(message, source=path, hint="move it, or use another name")
    return text


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def create_file(path: str, data: bytes, mode: int = 0o666, *, sync: bool = False) -> None:
    """Write a new file. An existing file or link is an OSError, and a failed write leaves nothing."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        write_all(descriptor, data)
        if sync:
            os.fsync(descriptor)
    except OSError:
        os.unlink(path)
        raise
    finally:
        os.close(descriptor)


def replace_file(path: StrPath, text: str, mode: int = 0o600, *, sync: bool = False) -> None:
    """Replace a file atomically, so that a reader sees all of the old one or all of the new."""
    folder, name = os.path.split(path)
    # The leading dot keeps AppArmor's and auditd's loaders away from a half-written file.
    temporary = os.path.join(folder, f".{name}.{os.urandom(4).hex()}")
    try:
        create_file(temporary, text.encode("utf-8", "surrogateescape"), mode, sync=sync)
        os.replace(temporary, path)
    finally:
        with suppress(OSError):
            os.unlink(temporary)


@contextmanager
def writing(path: object, hint: str = "check its folder") -> Iterator[None]:
    """Turn an OSError in the block into a "cannot write" error that names `path`."""
    try:
        yield
    except OSError as error:
        raise unwritable(path, error, hint) from None


def in_shared_folder(path: str) -> bool:
    with suppress(OSError):
        return bool(os.stat(os.path.dirname(path)).st_mode & stat.S_IWOTH)
    return False


@contextmanager
def as_user(uid: int) -> Iterator[None]:
    """Run the block with the effective ids of `uid`. The caller is root."""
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


def _first_foreign_folder(path: str) -> str | None:
    """Return the highest folder above `path` that root does not own."""
    names = os.path.abspath(path).split("/")
    folders = ("/".join(names[:count]) or "/" for count in range(1, len(names)))
    return next((folder for folder in folders if os.lstat(folder).st_uid), None)


def owner_of(path: str) -> int | None:
    """Return the user, other than root, who controls what `path` leads to."""
    with suppress(OSError):
        if top := _first_foreign_folder(path):
            return os.lstat(top).st_uid
    return None


def _open_with_owners_rights(path: str, flags: int) -> int:
    """Open `path` as root as far as the first folder that someone else owns, and from there as that user."""
    flags |= _UNTRUSTED_PATH_FLAGS
    if os.geteuid() != 0 or not (top := _first_foreign_folder(path)):
        return os.open(path, flags, 0o600)
    uid, start = os.lstat(top).st_uid, os.open(top, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        with as_user(uid):
            return os.open(os.path.relpath(os.path.abspath(path), top), flags, 0o600, dir_fd=start)
    finally:
        os.close(start)


def open_as_owner(path: str) -> IO[bytes]:
    """Open a regular file in a user's folder for reading. A link gains nothing, and a FIFO cannot block."""
    if stat.S_ISREG(os.lstat(path).st_mode):
        descriptor = _open_with_owners_rights(path, os.O_RDONLY)
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            return open(descriptor, "rb")
        os.close(descriptor)
    raise InputError("is not a regular file", source=path, hint="name it directly to read it all the same")


def has_content(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0


class ResultFile:
    """A file that root opens before an untrusted command runs, and fills afterwards.

    No link is followed, and nothing is emptied until `write`. A new file belongs to the caller of sudo.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        if path in _STREAMS:
            self._descriptor = os.dup(_STREAMS[path])
            return
        with writing(path, "name a file that is no link, in a folder that exists"):
            is_new = not os.path.lexists(path)
            flags = os.O_WRONLY | (os.O_CREAT | os.O_EXCL if is_new else 0)
            self._descriptor = _open_with_owners_rights(path, flags)
            owner, caller = os.fstat(self._descriptor).st_uid, int(os.environ.get("SUDO_UID", 0))
            # In a folder like /tmp, anyone could have put it there.
            if in_shared_folder(os.path.abspath(path)) and owner not in (0, os.geteuid(), caller):
                raise InputError("is another user's file", source=path, hint="name a new one")
            if is_new and os.geteuid() == 0 == owner and "SUDO_UID" in os.environ:
                os.fchown(self._descriptor, caller, int(os.environ.get("SUDO_GID", -1)))
        os.set_blocking(self._descriptor, True)

    def write(self, text: str) -> None:
        with writing(self.path), open(self._descriptor, "w", encoding="utf-8") as file:
            if self.path not in _STREAMS and stat.S_ISREG(os.fstat(self._descriptor).st_mode):
                file.truncate(0)
            file.write(text)
