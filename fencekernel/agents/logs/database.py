"""Reads an agent's SQLite log as JSON records, without changing it.

SQLite opens files by name, and the user controls both the names and the content. So it runs in a child, which
reads only that user's files, and is killed if it stalls. Root's child first becomes that user.
"""

import json
import os
import select
import signal
import sqlite3
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from urllib.parse import quote

from fencekernel.agents.logs.records import MAX_RECORD_BYTES, read_records
from fencekernel.agents.opencode import database_records
from fencekernel.model.errors import InputError
from fencekernel.model.gap import Gap
from fencekernel.model.json_values import JsonObject
from fencekernel.system.children import start_child
from fencekernel.system.compression import CHUNK
from fencekernel.system.files import reachable_owner
from fencekernel.system.privileges import become_for_good

# The longest that a finished database may take. One of several gigabytes takes about a minute.
MAX_SECONDS = 300.0
_MAX_STALL_SECONDS = 20.0
_BUSY_SECONDS = 2
_MAX_HEAP_BYTES = 256 << 20
# The child has standard error, its pipe, and SQLite's three files.
_MAX_DESCRIPTORS = 16
_OPEN: list[sqlite3.Connection] = []


def read_database(
    path: str, owner: int, since: float = 0, seconds: float = MAX_SECONDS
) -> Iterator[tuple[int, JsonObject] | Gap]:
    """Yield the records that have changed since a time. `owner` is the file's, as the caller saw it."""
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as pipe:
        try:
            pid = start_child(partial(_write_records, path, owner, since, writer), [writer])
        finally:
            os.close(writer)
        try:
            last: JsonObject = {}
            for item in read_records(_pieces(pipe.fileno(), path, time.monotonic() + seconds), path):
                if isinstance(item, Gap) or "opencode" in item[1]:
                    yield item
                else:
                    last = item[1]
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    if not last.get("complete"):
        raise _unreadable(path, last.get("error") or "its reader died")


def _unreadable(path: str, reason: str) -> InputError:
    hint = "pass OpenCode's opencode.db, with any opencode.db-wal beside it"
    return InputError(f"cannot read this database: {reason}", source=path, hint=hint)


def _pieces(descriptor: int, path: str, deadline: float) -> Iterator[bytes]:
    """Yield what the child writes. The time is kept here, since the child's user can stop the child."""
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    while (left := deadline - time.monotonic()) > 0 and poll.poll(min(left, _MAX_STALL_SECONDS) * 1000):
        if not (piece := os.read(descriptor, CHUNK)):
            return
        yield piece
    raise _unreadable(path, "it takes too long")


def _address(path: str) -> str:
    """Return the URI with which SQLite reads the database and its write-ahead log, and creates no file."""
    beside = [name for name in (f"{path}-wal", f"{path}-shm") if os.path.lexists(name)]
    if not all(stat.S_ISREG(os.lstat(name).st_mode) for name in beside):
        raise sqlite3.DatabaseError("its -wal or -shm file is not a regular file")
    if f"{path}-wal" not in beside:
        options = "immutable=1"
    elif f"{path}-shm" in beside:
        options = "readonly_shm=1"
    else:
        # A copy. With no locks and in exclusive mode, SQLite keeps the log's index in memory.
        options = "vfs=unix-none"
    return f"file:{quote(os.fsencode(path))}?mode=ro&{options}"


def _require_owner(owner: int) -> None:
    """Raise unless each file that SQLite has opened is the owner's. A name may have become a link."""
    for descriptor in set(range(_MAX_DESCRIPTORS)) - {2}:
        with suppress(OSError):
            status = os.fstat(descriptor)
            if stat.S_ISREG(status.st_mode) and status.st_uid != owner:
                raise sqlite3.DatabaseError("its files have different owners")


def _write_records(path: str, owner: int, since: float, descriptor: int) -> int:
    # In case the parent dies while a query is running.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(MAX_SECONDS) + 1)
    with suppress(BrokenPipeError), open(descriptor, "w") as pipe:
        try:
            if os.geteuid() == 0 and (uid := reachable_owner(path)):
                become_for_good(uid)
            address = _address(os.path.realpath(path))
            database = sqlite3.connect(address, uri=True, timeout=_BUSY_SECONDS)
            # Closing it could fold the write-ahead log into the file, so it stays open until the child exits.
            _OPEN.append(database)
            database.text_factory = partial(str, encoding="utf-8", errors="replace")
            database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_RECORD_BYTES)
            if address.endswith("unix-none"):
                database.execute("PRAGMA locking_mode = EXCLUSIVE")
            database.executescript("PRAGMA trusted_schema = OFF; PRAGMA temp_store = MEMORY; BEGIN")
            database.execute(f"PRAGMA hard_heap_limit = {_MAX_HEAP_BYTES}")
            database.execute("SELECT count(*) FROM sqlite_master")
            _require_owner(owner)
            for record in database_records(database, since):
                print(json.dumps(record, default=repr), file=pipe)
            print(json.dumps({"complete": True}), file=pipe)
        except (sqlite3.Error, OSError, MemoryError) as error:
            print(json.dumps({"error": str(error) or "it needs too much memory"}), file=pipe)
    return 0
