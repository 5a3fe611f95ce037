"""Opens the index, and starts a new one in place of one that is damaged or of another version."""

import hashlib
import os
import sqlite3
from contextlib import suppress
from enum import IntEnum
from pathlib import Path

from fencekernel.system.files import is_private_folder, open_stored, owner_of

# Hidden, since scripts take each name in the folder for a session.
INDEX_NAME = ".index.sqlite"
INDEX_VERSION = 1
_SCHEMA = Path(__file__).with_name("schema.sql").read_text()
# The errors that a new index would meet too.
_NOT_DAMAGE = (
    sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL, sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_NOMEM,
)  # fmt: skip


class TextKind(IntEnum):
    """What a row of `texts` is."""

    PATH = 1
    DESTINATION = 2
    PROGRAM = 3


def milliseconds(time: float | None) -> int | None:
    return None if time is None else round(time * 1000)


def index_beside(folder: str) -> str | None:
    """Return the index's path in a folder of recordings, if nobody else could have put a file there."""
    is_usable = is_private_folder(folder) and os.access(folder, os.W_OK)
    return os.path.join(os.path.realpath(folder), INDEX_NAME) if is_usable else None


def index_in_cache(folder: str) -> str | None:
    """Return the path of the caller's own index of a folder, for one that they cannot write."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    digest = hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()[:16]
    place = os.path.join(cache, "fencekernel", f"index-{digest}")
    # sudo can keep the HOME of its caller.
    if not os.path.isabs(place) or owner_of(f"{place}/{INDEX_NAME}") not in (None, os.geteuid()):
        return None
    with suppress(OSError):
        os.makedirs(place, 0o700, exist_ok=True)
    return index_beside(place)


def is_damage(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF not in _NOT_DAMAGE


def discard(path: str | None) -> None:
    for name in (path, f"{path}-journal") if path else ():
        with suppress(OSError):
            os.unlink(name)


def connect(path: str | None, wait: float) -> sqlite3.Connection:
    """Open the index at `path`, or else one in memory. It waits this many seconds for another writer."""
    if path:
        os.close(open_stored(path, os.O_RDWR | os.O_CREAT))
    database = sqlite3.connect(path or ":memory:", wait, isolation_level=None, check_same_thread=False)
    database.row_factory = sqlite3.Row
    try:
        for pragma in (
            "trusted_schema = OFF",
            "temp_store = MEMORY",
            "secure_delete = ON",
            "cache_size = -16000",
        ):
            database.execute(f"PRAGMA {pragma}")
        if _version(database) == 0:
            _create(database)
        if _version(database) != INDEX_VERSION:
            raise sqlite3.DatabaseError("the index is of another version")
    except sqlite3.Error:
        database.close()
        raise
    return database


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _create(database: sqlite3.Connection) -> None:
    # The file shrinks when recordings are removed.
    database.execute("PRAGMA auto_vacuum = FULL")
    database.execute("BEGIN IMMEDIATE")
    # Another process may have been first.
    if _version(database) == 0:
        for statement in _SCHEMA.split(";\n"):
            database.execute(statement)
        database.execute(f"PRAGMA user_version = {INDEX_VERSION}")
    database.execute("COMMIT")
