"""A folder of recordings with its index, as `search`, `digest` and `dashboard` read it."""

import os
import sqlite3
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from fencekernel.evidence.index import database
from fencekernel.evidence.index.update import IndexUpdate
from fencekernel.evidence.layout import is_being_written, marker_of, parts_in, recordings_in
from fencekernel.model.errors import FencekernelError, InputError, unreadable
from fencekernel.model.finding import SEVERITIES, rank
from fencekernel.model.gap import Gap
from fencekernel.system import privileges
from fencekernel.system.users import name_of_user
from fencekernel.tail.settings import SERVICE_CONFIG, TailSettings

_SERVICE_FOLDER = "/var/lib/fencekernel/sessions"
_SERVICE_USER = "fencekernel"
_WAIT_SECONDS = 120.0
EMPTY_HINT = (
    "start the service (sudo systemctl start fencekernel) and run an agent; or store what an audit log "
    "shows: fencekernel scan /var/log/audit/ --record DIR"
)
_Result = TypeVar("_Result")


class SessionRow(NamedTuple):
    """One session as the index has it. `key` stands for its host, its user and its id."""

    key: str
    id: str
    host: str
    uid: int | None
    user: str
    agent: str
    workspace: str | None
    home: str | None
    manifest: str | None
    first: float
    last: float
    events: int
    calls: int
    # By severity, without the suppressed ones.
    findings: Counter[str]
    # "ended", "live", "unfinished" or "altered", by the hash chain alone.
    state: str

    @property
    def severity(self) -> str | None:
        return next((level for level in reversed(SEVERITIES) if self.findings[level]), None)

    @property
    def rank(self) -> int:
        return max((rank(level) for level in SEVERITIES if self.findings[level]), default=-1)


def service_folder() -> str:
    """Return the folder in which this host's service records."""
    folder = _SERVICE_FOLDER
    if os.access(SERVICE_CONFIG, os.R_OK):
        folder = TailSettings(config=SERVICE_CONFIG).with_config().record or folder
    try:
        os.stat(folder)
    except FileNotFoundError:
        hint = f"name a folder of recordings; or {EMPTY_HINT}"
        raise InputError("the service has recorded nothing here", source=folder, hint=hint) from None
    except OSError as error:
        raise unreadable(folder, error) from None
    return folder


def become_owner(folder: str) -> None:
    """If root is reading the service's folder, give up root for the service's user, and so use its index.

    Any other user could edit their index to hide something, so root keeps its own for their folders.
    """
    with suppress(OSError):
        owner = os.stat(folder).st_uid
        if os.geteuid() == 0 and name_of_user(owner) == _SERVICE_USER:
            privileges.become_if_possible(owner, [folder, *(entry.path for entry in os.scandir(folder))])


class Store:
    """Answers questions from the index, after bringing it up to date."""

    def __init__(self, name: str) -> None:
        """`name` is a folder of recordings, or one recording."""
        try:
            parts = parts_in(Path(name))
        except NotADirectoryError:
            hint = (
                "name a folder of recordings; `fencekernel scan LOG --record DIR` makes one from an audit log"
            )
            raise InputError("is not a folder", source=name, hint=hint) from None
        except OSError as error:
            raise unreadable(name, error) from None
        self._only = os.path.basename(os.path.realpath(name)) if parts else None
        self.folder = Path(os.path.realpath(name)).parent if parts else Path(name)
        self._index = None if parts else database.index_beside(name) or database.index_in_cache(name)
        self._in_memory: sqlite3.Connection | None = None
        # What the last answer could not cover.
        self.warnings: list[str] = []
        self._unreadable: list[Path] = []

    def ask(self, question: Callable[[sqlite3.Connection], _Result]) -> _Result:
        """Return the answer. A damaged index is rebuilt; one that cannot be written is made in memory."""
        # A folder that was named by mistake is left as it is.
        is_a_store = self._index and (os.path.exists(self._index) or any(self.folder.glob("*/[0-9]*.jsonl")))
        for place in (self._index, self._index) if is_a_store else ():
            try:
                with closing(database.connect(place, _WAIT_SECONDS)) as index:
                    return self._ask(index, question)
            except sqlite3.Error as error:
                if not database.is_damage(error):
                    break
                database.discard(place)
            except BrokenPipeError:
                raise
            except OSError:
                break
        try:
            self._index = None if is_a_store else self._index
            self._in_memory = self._in_memory or database.connect(None, 0)
            return self._ask(self._in_memory, question)
        except sqlite3.Error as error:
            raise FencekernelError(f"cannot index the recordings: {error}", source=self.folder) from None

    def _ask(self, index: sqlite3.Connection, question: Callable[[sqlite3.Connection], _Result]) -> _Result:
        self.warnings = []
        try:
            only = [parts_in(self.folder / self._only)] if self._only else None
            recordings = only or recordings_in(self.folder, self.warnings.append)
        except OSError as error:
            raise unreadable(error.filename or self.folder, error) from None
        update = IndexUpdate(index)
        update.everything(list(filter(None, recordings)))
        self._unreadable = update.unreadable
        # One transaction, so that every query sees the same rows.
        index.execute("BEGIN")
        with index:
            return question(index)

    def path_of(self, part: sqlite3.Row) -> Path:
        return self.folder / os.fsdecode(part["folder"]) / str(part["name"])

    def _state(self, part: sqlite3.Row) -> str:
        if part["broken_at"]:
            return "altered"
        if part["has_ended"]:
            return "ended"
        path = self.path_of(part)
        return "live" if is_being_written(path) else "unfinished" if marker_of(path).exists() else "altered"

    def sessions(self, index: sqlite3.Connection) -> list[SessionRow]:
        """Return every session, the latest first."""
        findings: dict[str, Counter[str]] = {}
        counted = "SELECT session, severity, count(*) FROM findings WHERE NOT is_suppressed GROUP BY 1, 2"
        for key, severity, count in index.execute(counted):
            findings.setdefault(key, Counter())[SEVERITIES[severity]] = count
        calls = dict(map(tuple, index.execute("SELECT part, count(*) FROM calls GROUP BY part")))
        parts: dict[str, list[sqlite3.Row]] = {}
        for part in index.execute("SELECT * FROM parts"):
            parts.setdefault(part["session"], []).append(part)
        found = []
        for row in index.execute("SELECT * FROM sessions ORDER BY last DESC, key"):
            own = parts.get(row["key"], [])
            states = set(map(self._state, own))
            found.append(
                SessionRow(
                    **{
                        name: row[name]
                        for name in ("key", "id", "host", "uid", "workspace", "home", "manifest")
                    },
                    user=row["user"] or ("unknown" if row["uid"] is None else f"uid {row['uid']}"),
                    agent=row["agent"] or "unknown",
                    first=(row["first"] or 0) / 1000,
                    last=(row["last"] or 0) / 1000,
                    events=sum(part["events"] for part in own),
                    calls=max((calls.get(part["id"], 0) for part in own), default=0),
                    findings=findings.get(row["key"], Counter()),
                    state=next(
                        (state for state in ("altered", "live", "unfinished") if state in states), "ended"
                    ),
                )
            )
        return found

    def alterations(self, index: sqlite3.Connection) -> list[Gap]:
        """Return a gap for each part whose hash chain is broken, or that is cut short or unreadable."""
        suspects = "SELECT parts.*, sessions.id AS shown FROM parts JOIN sessions ON key = session"
        parts = index.execute(f"{suspects} WHERE broken_at OR NOT has_ended")
        message = "the recording was altered; run `fencekernel evidence verify`"
        return [
            Gap(
                "evidence",
                message,
                source=str(self.path_of(part)),
                line=part["broken_at"],
                session=part["shown"],
            )
            for part in parts
            if self._state(part) == "altered"
        ] + [
            Gap("evidence", "the recording cannot be read", source=str(path), session=path.parent.name)
            for path in self._unreadable
        ]
