"""Follows agents' logs as they grow, and folders in which new ones appear."""

import os
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from weakref import WeakKeyDictionary

from fencekernel.agents.logs.find import LOG_NAME, is_skipped, last_change
from fencekernel.agents.logs.formats import fill_in_workspace
from fencekernel.agents.logs.growing import DatabaseQueries, GrowingLog, belongs_to_folder_owner
from fencekernel.model.errors import InputError, unreadable
from fencekernel.model.gap import Gap
from fencekernel.model.paths import is_within
from fencekernel.model.session import Session, SessionChanges
from fencekernel.system.files import owner_of

# A log that has not changed for this many seconds is closed until it changes again.
DORMANT = 3600.0
MAX_OPEN = 256
MAX_NAMES = 50_000
MAX_DEPTH = 6
_TOO_MANY_NAMES = f"there are over {MAX_NAMES:,} logs and folders; further ones are not followed"
_FOLDER_INTERVAL, _DORMANT_INTERVAL = 0.4, 2.0
_RETRY_SECONDS = 30.0


@dataclass(eq=False)
class FollowedSession:
    """A session that is kept up to date from its logs."""

    session: Session
    # The user whose folder the log was found in. The log may explain only that user's processes.
    owner: int | None
    changed: float = 0.0
    is_named: bool = False


@dataclass(eq=False)
class _Log(GrowingLog):
    # Its inode, size and time when it was last read to the end, or skipped.
    seen: tuple[int, int, float] | None = None
    last_read: float = 0.0
    reported: set[Gap] = field(default_factory=set)
    # The inode that could not be read, and when to try it again.
    refused: tuple[int, float] = (0, 0.0)
    # How much of its content each session has been given.
    merged: WeakKeyDictionary[FollowedSession, SessionChanges] = field(default_factory=WeakKeyDictionary)


class SessionFollower:
    """Polls logs and folders of logs. A log last changed before `since` is read only if it changes again."""

    def __init__(self, *, since: float) -> None:
        self.roots: dict[str, bool] = {}
        self.sessions: dict[tuple[object, ...], FollowedSession] = {}
        self.gaps: list[Gap] = []
        self._since = since
        self._logs: dict[str, _Log] = {}
        self._active: dict[_Log, None] = {}
        # The databases that have changed and have not had their turn, in the order in which they asked.
        self._waiting: dict[_Log, None] = {}
        # For each folder: its time when it was listed, and the folders in it.
        self._folders: dict[str, tuple[int, list[str]]] = {}
        self._next_folders = self._next_dormant = 0.0
        self._queries = DatabaseQueries(max(since - DORMANT, 0))
        self._is_full = False

    def add(self, path: str, *, named: bool) -> None:
        """Follow a log or a folder, which need not exist yet. `named` means that the operator gave it."""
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
            self._close(self._logs.pop(name))

    def poll(self, now: float, *, final: bool = False) -> list[FollowedSession]:
        """Return the sessions that have changed. Other files cost a `stat`, which is not audited."""
        if final or now >= self._next_folders:
            self._next_folders = now + _FOLDER_INTERVAL
            for root, named in self.roots.items():
                self._scan(root, 0, named=named)
        logs = list(self._active)
        if final or now >= self._next_dormant:
            self._next_dormant, logs = now + _DORMANT_INTERVAL, list(self._logs.values())
        logs, self._waiting = list(dict.fromkeys([*self._waiting, *logs])), {}
        changed = [session for log in logs for session in self._refresh(log, now, final=final)]
        for log in [log for log in self._active if now - log.last_read > DORMANT]:
            self._close(log)
        return list(dict.fromkeys(changed))

    def named_owners(self) -> list[int]:
        """Return the users in whose homes the operator has named a log or a folder."""
        roots = (root for root, named in self.roots.items() if named and "/." in root)
        owners = (owner_of(os.path.join(root, "log")) for root in roots)
        return sorted({owner for owner in owners if owner is not None})

    def forget(self, followed: FollowedSession) -> None:
        key = followed.session.agent, followed.session.id
        del self.sessions[key if self.sessions.get(key) is followed else (*key, followed.owner)]

    def _close(self, log: _Log) -> None:
        log.close()
        log.merged.clear()
        self._active.pop(log, None)
        self._waiting.pop(log, None)

    def _scan(self, path: str, depth: int, *, named: bool = False) -> None:
        try:
            status = os.lstat(path) if depth else os.stat(path)
        except OSError:
            self._folders.pop(path, None)
            return
        if not stat.S_ISDIR(status.st_mode):
            if named:
                self._track(path, named=True)
            return
        listed, children = self._folders.get(path, (0, []))
        if listed != status.st_mtime_ns:
            children = list(self._list(path)) if named or belongs_to_folder_owner(path, status) else []
            # A second change within one clock tick leaves the mtime as it is, so list a fresh folder again.
            is_fresh = abs(time.time() - status.st_mtime) < 0.05
            self._folders[path] = (0 if is_fresh else status.st_mtime_ns, children)
        if depth < MAX_DEPTH:
            for child in children:
                self._scan(child, depth + 1)

    def _list(self, folder: str) -> Iterator[str]:
        """Track the logs in `folder`, and yield its subfolders."""
        try:
            with os.scandir(folder) as entries:
                for count, entry in enumerate(entries):
                    if max(count, len(self._logs) + len(self._folders)) >= MAX_NAMES:
                        if not self._is_full:
                            self.gaps.append(Gap("session-log", _TOO_MANY_NAMES, source=folder))
                        self._is_full = True
                        return
                    if is_skipped(entry.path):
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        yield entry.path
                    elif LOG_NAME.search(entry.name):
                        self._track(entry.path, named=False)
        except OSError as error:
            self.gaps.append(Gap("session-log", unreadable(None, error).message, source=folder))

    def _track(self, path: str, *, named: bool) -> None:
        if path not in self._logs:
            self._logs[path] = _Log(path, named)
            self._next_dormant = 0.0

    def _refresh(self, log: _Log, now: float, *, final: bool) -> list[FollowedSession]:
        try:
            status = os.stat(log.path, follow_symlinks=log.named)
        except OSError:
            status = None
        if log.is_replaced(status):
            self._report(
                log, Gap("session-log", "the log was removed, replaced or cut short", source=log.path)
            )
            self._close(log)
        if status is None:
            del self._logs[log.path]
            self._close(log)
            return []
        state = (status.st_ino, status.st_size, last_change(log.path) if log.is_database else status.st_mtime)
        is_refused = log.refused[0] == status.st_ino and now < log.refused[1]
        if is_refused or (state == log.seen and not (final and log.rest)):
            return []
        if log.seen is None and not log.named and state[2] < self._since:
            log.seen = state
            return []
        try:
            # One huge log must not delay the reading of kernel events.
            if not log.read(self._queries, now, to_end=final or not self._since, final=final):
                self._waiting[log] = None
                return []
        except (InputError, OSError) as error:
            problem = error if isinstance(error, InputError) else unreadable(log.path, error)
            self._close(log)
            log.seen, log.refused = (0, 0, 0), (status.st_ino, now + _RETRY_SECONDS)
            self._report(log, Gap("session-log", f"not followed: {problem.message}", source=log.path))
            return []
        log.seen = state if log.file is None or log.offset >= status.st_size else (0, 0, 0)
        log.last_read, self._active[log] = now, None
        changed = self._merge_sessions(log, now)
        if len(self._active) > MAX_OPEN:
            self._close(min(self._active, key=lambda active: active.last_read))
        return changed

    def _report(self, log: _Log, gap: Gap) -> None:
        if (kind := replace(gap, count=1)) not in log.reported:
            log.reported.add(kind)
            self.gaps.append(gap)

    def _merge_sessions(self, log: _Log, now: float) -> list[FollowedSession]:
        if log.content is None or log.content.reader is None:
            if log.named and log.content and log.line:
                self._report(log, Gap("session-log", log.content.refusal().message, source=log.path))
            return []
        changed = []
        owner = None if log.named else owner_of(log.path)
        for part in log.content.sessions:
            new = FollowedSession(
                replace(part, calls={}, passages={}, changed_calls=[]), owner, is_named=log.named
            )
            followed = self.sessions.get((part.agent, part.id, owner))
            followed = followed or self.sessions.setdefault((part.agent, part.id), new)
            # The agent chooses the id, so another user's session may have the same one.
            if followed.owner != owner and not (log.named or followed.is_named):
                followed = self.sessions[part.agent, part.id, owner] = new
            if followed not in log.merged or log.merged[followed].session is not part:
                log.merged[followed] = SessionChanges(part)
            if followed.owner == owner and _merge(followed.session, log.merged[followed], log):
                followed.changed = now
                changed.append(followed)
        for gap in log.content.gaps:
            self._report(log, replace(gap, session=changed[-1].session.id) if changed else gap)
        return changed


def _merge(session: Session, changes: SessionChanges, log: _Log) -> bool:
    """Bring `session` up to date with one of its files. A call that is taken out of the log stays."""
    part = changes.session
    before = (session.start, session.end, session.pid)
    session.cover(part.start)
    session.cover(part.end)
    session.cwd, session.pid = session.cwd or part.cwd, part.pid or session.pid
    session.version = session.version or part.version
    fill_in_workspace(session, part.source)
    is_changed = not session.calls or before != (session.start, session.end, session.pid)
    session.passages |= changes.passages()
    for changed in changes.calls():
        call, known = changed, session.calls.get(changed.id)
        # A database is not read from its start again, so its reader cannot tell that an id was used before.
        if known and log.is_database and abs(known.start - call.start) > 1:
            call = replace(call, id=f"{call.id}-{call.start:.0f}")
            known = session.calls.get(call.id)
        if known == call:
            continue
        is_changed = True
        if known is None:
            session.calls[call.id] = replace(call)
        else:
            # In place, since processes are tied to this object.
            for member in fields(call):
                setattr(known, member.name, getattr(call, member.name))
            session.note_change(known)
    return is_changed
