"""Follows agents' logs as they grow, and folders in which new ones appear."""

import os
import re
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from typing import IO

from fencekernel.agents.behaviour import of_any_agent
from fencekernel.agents.logs.find import LOG_NAME, NOT_LOGS
from fencekernel.agents.logs.formats import SessionLog, fill_in_workspace
from fencekernel.agents.logs.records import MAX_RECORD_BYTES, parse_line, read_records
from fencekernel.model.errors import InputError, unreadable
from fencekernel.model.gap import Gap
from fencekernel.model.json_values import JsonObject
from fencekernel.model.paths import is_within
from fencekernel.model.session import Session
from fencekernel.system.compression import chunks, is_plain
from fencekernel.system.files import open_as_owner, owner_of

# A log that has been still for this long is not read until it changes.
DORMANT = 3600.0
MAX_OPEN = 256
MAX_NAMES = 50_000
MAX_DEPTH = 6
MAX_LOG_BYTES = 2 << 30
_FOLDER_INTERVAL, _DORMANT_INTERVAL = 0.4, 2.0
_RETRY = 30.0
_READ_A_TURN = 2 << 20


@dataclass(eq=False)
class FollowedSession:
    session: Session
    # The user whose folder the log was found in. It can speak only for that user's processes.
    owner: int | None
    changed: float = 0.0


@dataclass(eq=False)
class _Log:
    path: str
    named: bool
    # Its inode, size and time when it was last read to the end, or passed over.
    seen: tuple[int, int, int] | None = None
    file: IO[bytes] | None = None
    content: SessionLog | None = None
    offset: int = 0
    line: int = 0
    rest: bytearray = field(default_factory=bytearray)
    last_read: float = 0.0
    told: set[Gap] = field(default_factory=set)
    # The inode that could not be read, and when to try it again.
    refused: tuple[int, float] = (0, 0.0)

    def close(self) -> None:
        if self.file:
            self.file.close()
        self.file, self.content, self.offset, self.line, self.rest = None, None, 0, 0, bytearray()


class SessionFollower:
    def __init__(self, *, since: float) -> None:
        """A log that was last changed before `since` is not read until it changes again."""
        self.roots: dict[str, bool] = {}
        self.sessions: dict[tuple[str, str], FollowedSession] = {}
        self.gaps: list[Gap] = []
        self._since = since
        self._logs: dict[str, _Log] = {}
        self._active: dict[_Log, None] = {}
        # For each folder: its time when it was listed, and the folders in it.
        self._folders: dict[str, tuple[int, list[str]]] = {}
        self._next_folders = self._next_dormant = 0.0
        self._is_full = False

    def add(self, path: str, *, named: bool) -> None:
        """`path` is a log or a folder, and need not exist yet."""
        path = os.path.abspath(path)
        self.roots.setdefault(path, named)
        if named and LOG_NAME.search(path):
            # Claude Code keeps its subagents' logs in a folder of the same name.
            self.roots.setdefault(LOG_NAME.sub("", path), False)

    def remove(self, path: str) -> None:
        path = os.path.abspath(path)
        for root in (path, LOG_NAME.sub("", path)):
            self.roots.pop(root, None)
        self._folders.clear()
        for name in [name for name in self._logs if not any(is_within(name, root) for root in self.roots)]:
            self._rest(self._logs.pop(name))

    def poll(self, now: float, *, final: bool = False) -> list[FollowedSession]:
        """Return the sessions that have changed. Other files cost a `stat`, which is not audited."""
        if final or now >= self._next_folders:
            self._next_folders = now + _FOLDER_INTERVAL
            for root, named in self.roots.items():
                self._scan(root, 0, named=named)
        logs = list(self._active)
        if final or now >= self._next_dormant:
            self._next_dormant, logs = now + _DORMANT_INTERVAL, list(self._logs.values())
        changed = [each for log in logs for each in self._refresh(log, now, final=final)]
        for log in [log for log in self._active if now - log.last_read > DORMANT]:
            self._rest(log)
        return list(dict.fromkeys(changed))

    def named_owners(self) -> list[int]:
        """The users in whose homes the operator has named a log or a folder."""
        owners = (
            owner_of(os.path.join(root, "log"))
            for root, named in self.roots.items()
            if named and "/." in root
        )
        return sorted({owner for owner in owners if owner is not None})

    def forget(self, followed: FollowedSession) -> None:
        del self.sessions[followed.session.agent, followed.session.id]

    def _rest(self, log: _Log) -> None:
        log.close()
        self._active.pop(log, None)

    def _scan(self, path: str, depth: int, *, named: bool = False) -> None:
        try:
            status = os.lstat(path) if depth else os.stat(path)
        except OSError:
            self._folders.pop(path, None)
            return
        if not stat.S_ISDIR(status.st_mode):
            if named:
                self._notice(path, named=True)
            return
        listed, children = self._folders.get(path, (0, []))
        if listed != status.st_mtime_ns:
            children = list(self._list(path)) if named or _is_owners(path, status) else []
            # A change in the same tick of the clock would leave the time as it is.
            self._folders[path] = (
                0 if abs(time.time() - status.st_mtime) < 0.05 else status.st_mtime_ns,
                children,
            )
        for child in children if depth < MAX_DEPTH else ():
            self._scan(child, depth + 1)

    def _list(self, folder: str) -> Iterator[str]:
        """Notice the logs in `folder`, and yield the folders."""
        try:
            with os.scandir(folder) as entries:
                for count, entry in enumerate(entries):
                    if max(count, len(self._logs) + len(self._folders)) >= MAX_NAMES:
                        message = (
                            f"there are over {MAX_NAMES:,} logs and folders; further ones are not followed"
                        )
                        self.gaps += [] if self._is_full else [Gap("session-log", message, source=folder)]
                        self._is_full = True
                        return
                    if entry.name in NOT_LOGS or any(
                        re.search(skipped, entry.path) for skipped in of_any_agent("not_logs")
                    ):
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        yield entry.path
                    elif LOG_NAME.search(entry.name):
                        self._notice(entry.path, named=False)
        except OSError as error:
            self.gaps.append(Gap("session-log", unreadable(None, error).message, source=folder))

    def _notice(self, path: str, *, named: bool) -> None:
        if path not in self._logs:
            self._logs[path] = _Log(path, named)
            self._next_dormant = 0.0

    def _refresh(self, log: _Log, now: float, *, final: bool) -> list[FollowedSession]:
        try:
            status = os.stat(log.path, follow_symlinks=log.named)
        except OSError:
            status = None
        if log.file and (
            status is None
            or status.st_ino != os.fstat(log.file.fileno()).st_ino
            or status.st_size < log.offset
        ):
            self._tell(log, Gap("session-log", "the log was removed, replaced or cut short", source=log.path))
            self._rest(log)
        if status is None:
            del self._logs[log.path]
            self._rest(log)
            return []
        state = (status.st_ino, status.st_size, status.st_mtime_ns)
        is_refused = log.refused[0] == status.st_ino and now < log.refused[1]
        if is_refused or (state == log.seen and not (final and log.rest)):
            return []
        if log.seen is None and not log.named and status.st_mtime < self._since:
            log.seen = state
            return []
        try:
            self._read(log, final=final)
        except (InputError, OSError) as error:
            problem = error if isinstance(error, InputError) else unreadable(log.path, error)
            self._rest(log)
            log.seen, log.refused = (0, 0, 0), (status.st_ino, now + _RETRY)
            self._tell(log, Gap("session-log", f"not followed: {problem.message}", source=log.path))
            return []
        log.seen = state if log.file is None or log.offset >= status.st_size else (0, 0, 0)
        log.last_read, self._active[log] = now, None
        changed = self._absorb(log, now)
        if len(self._active) > MAX_OPEN:
            self._rest(min(self._active, key=lambda each: each.last_read))
        return changed

    def _read(self, log: _Log, *, final: bool) -> None:
        if log.file is None or log.content is None:
            log.file = _open(log)
            log.content = SessionLog(log.path)
        descriptor = log.file.fileno()
        if os.fstat(descriptor).st_size > MAX_LOG_BYTES:
            raise InputError(f"is larger than {MAX_LOG_BYTES >> 30} GB")
        head = b"" if log.offset else os.pread(descriptor, 8, 0).removeprefix(b"\xef\xbb\xbf")
        if not is_plain(head) or re.match(rb"[{[]\r?\n", head):
            # One document, which is written anew each time. It may be caught half written.
            with log.file as file:
                log.file = None
                items = read_records(chunks(file, log.path), log.path)
                log.content.feed(item for item in items if not isinstance(item, Gap))
            return
        while data := os.pread(descriptor, _READ_A_TURN, log.offset):
            log.content.feed(_whole_lines(log, data if log.offset else data.removeprefix(b"\xef\xbb\xbf")))
            log.offset += len(data)
            # One swollen log must not keep us from the kernel's events.
            if self._since and not final:
                break
        if final:
            log.content.feed(_whole_lines(log, b"\n"))

    def _tell(self, log: _Log, gap: Gap) -> None:
        if (kind := replace(gap, count=1)) not in log.told:
            log.told.add(kind)
            self.gaps.append(gap)

    def _absorb(self, log: _Log, now: float) -> list[FollowedSession]:
        if log.content is None or log.content.reader is None:
            if log.named and log.content and log.line:
                self._tell(log, Gap("session-log", log.content.refusal().message, source=log.path))
            return []
        changed = []
        owner = None if log.named else owner_of(log.path)
        for part in (each for each in log.content.reader.sessions.values() if each.start is not None):
            followed = self.sessions.setdefault(
                (part.agent, part.id), FollowedSession(replace(part, calls={}), owner)
            )
            if followed.owner == owner and _merge(followed.session, part):
                followed.changed = now
                changed.append(followed)
        for gap in log.content.gaps:
            self._tell(log, replace(gap, session=changed[-1].session.id) if changed else gap)
        return changed


def _is_owners(path: str, status: os.stat_result) -> bool:
    """We may be able to read what its owner cannot, so a link in a user's folder must lead to their own."""
    return owner_of(path) in (None, os.geteuid(), status.st_uid)


def _open(log: _Log) -> IO[bytes]:
    flags = os.O_RDONLY | os.O_NONBLOCK
    file = os.fdopen(os.open(log.path, flags), "rb") if log.named else open_as_owner(log.path)
    status = os.fstat(file.fileno())
    if stat.S_ISREG(status.st_mode) and (log.named or _is_owners(log.path, status)):
        return file
    file.close()
    raise InputError("is not a regular file of the user whose folder it is in")


def _whole_lines(log: _Log, data: bytes) -> Iterator[tuple[int, JsonObject] | Gap]:
    *endings, rest = data.split(b"\n")
    for ending in endings:
        line, log.rest, log.line = bytes(log.rest + ending), bytearray(), log.line + 1
        yield from parse_line(line, log.path, log.line)
    # Past the limit a line is cut, and is then reported as broken.
    log.rest += rest[: MAX_RECORD_BYTES - len(log.rest)]


def _merge(session: Session, part: Session) -> bool:
    """Bring `session` up to date with one of its files. A call that is taken out of the log stays."""
    before = (session.start, session.end, session.pid)
    session.cover(part.start)
    session.cover(part.end)
    session.cwd, session.pid = session.cwd or part.cwd, part.pid or session.pid
    session.version = session.version or part.version
    fill_in_workspace(session, part.source)
    is_changed = not session.calls or before != (session.start, session.end, session.pid)
    for call in part.calls.values():
        known = session.calls.get(call.id)
        if known == call:
            continue
        is_changed = True
        if known is None:
            session.calls[call.id] = replace(call)
        else:
            # In place, since processes are tied to this very object.
            for each in fields(call):
                setattr(known, each.name, getattr(call, each.name))
    return is_changed
