"""Keeps a folder of recordings: seals them at intervals, and holds the folder to its limits."""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from fencekernel.evidence.chain import Head
from fencekernel.evidence.keys import SigningKey
from fencekernel.evidence.layout import is_being_written, parts_in
from fencekernel.evidence.recording import Recording
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.errors import FencekernelError, InputError, reason_for
from fencekernel.model.finding import Finding
from fencekernel.model.gap import Gap
from fencekernel.model.report import SessionSummary
from fencekernel.model.sink import Ending, Sink
from fencekernel.text.display import plural

SEAL_INTERVAL = 10.0
_PRUNE_INTERVAL = 3600.0
_OUR_FILE = re.compile(r"\d{4,9}\.(?:jsonl|open|sig)")


class Retention(NamedTuple):
    size: int
    age: float


class Seal(NamedTuple):
    session: str
    chain: str
    part: int
    head: Head


class Recorder(Sink):
    """Stores each session as a recording under one folder. A failure to store never stops the watching."""

    def __init__(
        self,
        folder: str,
        key: SigningKey | None,
        limits: Retention,
        tell: Callable[[Seal | Gap | FencekernelError], None],
        *,
        source: str,
        may_repeat: bool = False,
    ) -> None:
        """`tell` is given each seal and problem. `may_repeat` says that the source can be read again."""
        self._source, self._may_repeat = source, may_repeat
        self.folder, self.has_failed = Path(folder), False
        self._key, self._limits, self._tell = key, limits, tell
        self._open: dict[str, Recording] = {}
        self._told: dict[str, set[str]] = {}
        self._is_failing = self._is_full = False
        self._used = self._pruned_at = 0.0
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not os.access(folder, os.W_OK | os.X_OK):
                raise PermissionError(13, "Permission denied")
            self._prune()
        except OSError as error:
            raise InputError(
                f"cannot record here: {reason_for(error)}",
                source=folder,
                hint="name a folder that you may write",
            ) from None

    def session_started(self, summary: SessionSummary) -> None:
        name, root = summary.session.id, os.fspath(self.folder)
        with self._guarded(name):
            self._open[name] = Recording(root, summary, self._source, self._key, may_repeat=self._may_repeat)

    def event(self, attributed: AttributedEvent) -> None:
        self.add(attributed.session, attributed)

    def finding(self, finding: Finding) -> None:
        self.add(finding.session, finding)

    def gap(self, gap: Gap) -> None:
        self.add(gap.session or "", gap)

    def add(self, session: str, item: AttributedEvent | Finding | Gap) -> None:
        recording = self._open.get(session)
        if recording is None:
            return
        # A flood must not push out all other sessions, nor its own findings.
        is_event = isinstance(item, AttributedEvent)
        if recording.expected_size > self._limits.size // (4 if is_event else 2) or (
            self._is_full and is_event
        ):
            why = f"{'events' if is_event else 'findings and gaps'} were not stored, for the limit on size"
            recording.miss(why)
            self._tell_once(session, why, is_stored=False)
            return
        recording.add(item)
        if isinstance(item, AttributedEvent) and self._key and item.event.actor.uid in (0, self._key.owner):
            self._tell_once(session, "a process of this session ran as a user who can read the signing key")

    def _tell_once(self, session: str, message: str, *, is_stored: bool = True) -> None:
        if message not in self._told.setdefault(session, set()):
            self._told[session].add(message)
            gap = Gap("evidence", message, time=time.time(), session=session)
            self._tell(gap)
            if is_stored:
                self._open[session].add(gap)

    def flush(self, now: float) -> None:
        for name, recording in self._open.items():
            before = recording.size
            with self._guarded(name):
                recording.flush()
                if recording.has_begun and now - recording.last_seal >= SEAL_INTERVAL:
                    recording.last_seal = now
                    self._seal(recording)
            self._is_failing &= recording.size == before
            self._used += recording.size - before
        overdue = time.monotonic() - self._pruned_at
        if overdue > (
            SEAL_INTERVAL if self._is_full else 0 if self._used > self._limits.size else _PRUNE_INTERVAL
        ):
            with suppress(OSError):
                self._prune()

    def _seal(self, recording: Recording, ending: str | None = None) -> None:
        before = recording.part.sealed if recording.part else None
        recording.seal(ending)
        if (part := recording.part) and part.sealed != before:
            self._tell(
                Seal(recording.summary.session.id, recording.header["chain"], part.number, part.sealed)
            )

    def session_ended(self, summary: SessionSummary, ending: Ending) -> None:
        session = summary.session.id
        self._told.pop(session, None)
        recording = self._open.pop(session, None)
        if recording is None or not recording.has_begun:
            return
        before = recording.size
        with self._guarded(session):
            recording.flush()
            if recording.size <= self._limits.size // 2:
                recording.add_findings(summary.findings)
            for gap in summary.gaps:
                recording.add(gap)
            self._seal(recording, ending)
        self._used += recording.size - before
        if recording.part:
            recording.part.close()

    @contextmanager
    def _guarded(self, session: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._is_failing:
                message = f"cannot store evidence: {reason_for(error)}"
                hint = "what is stored is whole, and watching goes on. Make room, or lower --record-max-size"
                self._tell(FencekernelError(message, source=self.folder, hint=hint))
                self._tell(Gap("evidence", message, time=time.time(), session=session))
            self.has_failed = self._is_failing = True

    def _stored(self) -> Iterator[tuple[float, int, Path]]:
        """Yield the time and size of each folder that holds a recording and nothing else."""
        for folder in self.folder.iterdir():
            with suppress(OSError):
                files = {} if folder.is_symlink() else {each.name: each.stat() for each in folder.iterdir()}
                if files and all(map(_OUR_FILE.fullmatch, files)) and _begins_as_ours(parts_in(folder)):
                    changed = max(each.st_mtime for each in files.values())
                    yield changed, sum(each.st_size for each in files.values()), folder

    def _prune(self) -> None:
        self._pruned_at = time.monotonic()
        stored = sorted(self._stored())
        self._used = sum(size for _, size, _ in stored)
        # Some room is made, or each write would bring another search.
        wanted = self._limits.size * (0.9 if self._used > self._limits.size else 1)
        in_use, crowded_out = {Path(recording.folder.path) for recording in self._open.values()}, 0
        for changed, size, folder in stored:
            is_old = time.time() - changed > self._limits.age
            if (
                (is_old or self._used > wanted)
                and folder not in in_use
                and not any(map(is_being_written, parts_in(folder)))
            ):
                shutil.rmtree(folder)
                self._used, crowded_out = self._used - size, crowded_out + (not is_old)
        self._is_full = self._used > self._limits.size
        if crowded_out:
            message = f"deleted the oldest {plural(crowded_out, 'recording')} to stay under --record-max-size"
            self._tell(Gap("evidence", message, time=time.time(), source=str(self.folder)))


def _begins_as_ours(parts: list[Path]) -> bool:
    for part in parts[:1]:
        with open(part, "rb") as file:
            return b'"type": "recording"' in file.read(128)
    return False
