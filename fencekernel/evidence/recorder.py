"""Records sessions in a folder, seals them at intervals, and deletes recordings past the limits."""

import math
import os
import re
import stat
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from weakref import WeakSet

from fencekernel.evidence.baselines import MAX_SESSIONS, capabilities_in
from fencekernel.evidence.chain import Head
from fencekernel.evidence.index.feeder import IndexFeeder
from fencekernel.evidence.keys import SigningKey
from fencekernel.evidence.layout import is_being_written, parts_in
from fencekernel.evidence.owners import Owner, first_owner, is_shared, share_recording
from fencekernel.evidence.recording import Recording
from fencekernel.evidence.writer import RecordingFolder
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.capabilities import CapabilitySet
from fencekernel.model.errors import FencekernelError, InputError, reason_for
from fencekernel.model.finding import Finding
from fencekernel.model.gap import Gap
from fencekernel.model.report import SessionSummary
from fencekernel.model.sink import Ending, Sink
from fencekernel.system import systemd
from fencekernel.system.files import is_private_folder, make_folder, open_stored, remove_folder
from fencekernel.text.display import plural, printable, shorten
from fencekernel.text.masking import mask

SEAL_INTERVAL_SECONDS = 10.0
_PRUNE_INTERVAL_SECONDS = 3600.0
_OUR_FILE = re.compile(r"\d{4,9}\.(?:jsonl|open|sig)")


class Retention(NamedTuple):
    """The most bytes that a folder of recordings may hold, and the most seconds that one is kept."""

    size: int
    age: float


UNLIMITED = Retention(1 << 60, math.inf)


class Seal(NamedTuple):
    """A notice that a part was sealed at `head`."""

    session: str
    chain: str
    part: int
    head: Head

    def journal_entry(self) -> bytes:
        fields = {"type": "seal", "session": self.session, "chain": self.chain, "part": self.part}
        fields |= {"seq": self.head.seq, "head": self.head.hash}
        name = printable(shorten(mask(self.session), 1000))
        message = f"sealed session {name}, part {self.part}, at record {self.head.seq}: {self.head.hash}"
        return systemd.journal_entry(message, systemd.PRIORITIES["info"], fields)


@contextmanager
def _as_input_error(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot record here: {reason_for(error)}"
        raise InputError(message, source=folder, hint="name a writable folder") from None


def prepare_folder(folder: str) -> None:
    with _as_input_error(folder):
        make_folder(folder)


class Recorder(Sink):
    """Stores each session as a recording under one folder. A failure to store never stops the watching."""

    def __init__(
        self,
        folder: str,
        key: SigningKey | None,
        limits: Retention,
        notify: Callable[[Seal | Gap | FencekernelError], None],
        *,
        source: str,
        may_repeat: bool = False,
        is_live: bool = True,
        shares: bool = False,
    ) -> None:
        """`notify` is given each seal and problem. `may_repeat` says that the source can be read again.

        With `shares`, each user may read the recordings of their own sessions.
        """
        self._source, self._may_repeat, self._is_live, self._shares = source, may_repeat, is_live, shares
        self.stored_count = self.repeated_count = 0
        self._feeder = IndexFeeder(folder)
        self._shared_parts: WeakSet[Recording] = WeakSet()
        self.folder = Path(folder)
        self.has_failed = False
        self._key, self._limits, self._notify = key, limits, notify
        self._open: dict[str, Recording] = {}
        self._reported: dict[str, set[str]] = {}
        self._is_failing = self._is_full = False
        self._used_bytes = self._pruned_at = 0.0
        self._key_owner = key.owner if key else None
        self._capabilities: deque[CapabilitySet] | None = None
        self._prepare()

    def _prepare(self) -> None:
        prepare_folder(os.fspath(self.folder))
        with _as_input_error(os.fspath(self.folder)):
            self._prune()
            if self._shares:
                if not is_private_folder(os.fspath(self.folder)):
                    hint = "record in a folder of your own that others cannot write, or leave out --share"
                    raise InputError(
                        "cannot share from a folder that others control", source=self.folder, hint=hint
                    )
                # Whatever only the folder's own mode has kept private must stay so.
                for entry in self.folder.iterdir():
                    if not (entry.is_symlink() or is_shared(os.fspath(entry))):
                        entry.chmod(entry.stat().st_mode & stat.S_IRWXU)
                        self._share(os.fspath(entry))
                self.folder.chmod(0o755)

    def _share(self, folder: str) -> None:
        # A file system may have no ACLs. Root can still read the recording.
        with suppress(OSError):
            share_recording(folder)

    def _folder_of(self, summary: SessionSummary) -> RecordingFolder:
        root, name = os.fspath(self.folder), summary.session.id
        plain = RecordingFolder(root, name)
        if summary.uid is None:
            return plain
        owner = Owner(summary.host or "", summary.uid)
        apart = RecordingFolder(root, name, owner.suffix)
        others = (each.summary for each in self._open.values() if each.folder.path == plain.path)
        owners = [first_owner(plain.path), *(Owner(other.host or "", other.uid or 0) for other in others)]
        is_taken = any(other and not _is_same_owner(other, owner) for other in owners)
        return apart if is_taken or os.path.isdir(apart.path) else plain

    def stored_capabilities(self) -> Iterable[CapabilitySet]:
        # Logs may be read in any order after an incident, so there --baseline says what is earlier.
        if not self._is_live:
            return ()
        if self._capabilities is None:
            self._capabilities = deque(capabilities_in(self.folder), MAX_SESSIONS)
        return self._capabilities

    def session_started(self, summary: SessionSummary) -> None:
        self.begin(summary.session.id, summary)

    def begin(self, name: str, summary: SessionSummary) -> None:
        """Start a recording. `name` stands for it in later calls."""
        with self._reporting_errors(summary.session.id):
            folder = self._folder_of(summary)
            self._open[name] = Recording(
                folder, summary, self._source, self._key, may_repeat=self._may_repeat
            )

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
        # A flood of events must not evict all other sessions, nor leave no room for its own findings.
        is_event = isinstance(item, AttributedEvent)
        allowance = self._limits.size // (4 if is_event else 2)
        if recording.expected_size > allowance or (self._is_full and is_event):
            what = "events" if is_event else "findings and gaps"
            why = f"{what} were not stored, to stay under --record-max-size"
            recording.miss(why)
            self._report_once(session, why, is_stored=False)
            return
        recording.add(item)
        if (
            isinstance(item, AttributedEvent)
            and self._is_live
            and self._key_owner is not None
            and item.event.actor.uid in (0, self._key_owner)
        ):
            self._report_once(session, "a process of this session ran as a user who can read the signing key")

    def _report_once(self, session: str, message: str, *, is_stored: bool = True) -> None:
        if message not in self._reported.setdefault(session, set()):
            self._reported[session].add(message)
            gap = Gap("evidence", message, time=time.time(), session=self._open[session].summary.session.id)
            self._notify(gap)
            if is_stored:
                self._open[session].add(gap)

    def flush(self, now: float) -> None:
        for recording in self._open.values():
            before = recording.size
            with self._reporting_errors(recording.summary.session.id):
                recording.flush()
                if recording.has_begun and now - recording.last_seal >= SEAL_INTERVAL_SECONDS:
                    recording.last_seal = now
                    self._seal(recording)
            self._is_failing &= recording.size == before
            self._note_growth(recording, before)
        self._feeder.flush(now)
        if self._is_full:
            interval = SEAL_INTERVAL_SECONDS
        else:
            interval = 0 if self._used_bytes > self._limits.size else _PRUNE_INTERVAL_SECONDS
        if time.monotonic() - self._pruned_at > interval:
            with suppress(OSError):
                self._prune()

    def finish(self) -> None:
        """Bring the index up to date with all that was recorded."""
        self._feeder.finish()

    def _note_growth(self, recording: Recording, before: int) -> None:
        if recording.size == before:
            return
        self._used_bytes += recording.size - before
        self._feeder.note(recording.folder.path)
        if self._shares and recording not in self._shared_parts:
            self._shared_parts.add(recording)
            self._share(recording.folder.path)

    def _seal(self, recording: Recording, ending: str | None = None) -> None:
        before = recording.part.sealed if recording.part else None
        recording.seal(ending)
        if (part := recording.part) and part.sealed != before:
            session, chain = recording.summary.session.id, recording.header["chain"]
            self._notify(Seal(session, chain, part.number, part.sealed))

    def session_ended(self, summary: SessionSummary, ending: Ending) -> None:
        self.end(summary.session.id, summary, ending)

    def end(self, name: str, summary: SessionSummary, ending: Ending) -> None:
        session = summary.session.id
        self._reported.pop(name, None)
        recording = self._open.pop(name, None)
        if recording is None or not recording.has_begun:
            self.repeated_count += recording is not None
            return
        self.stored_count += 1
        if summary.capabilities and self._capabilities is not None:
            self._capabilities.append(summary.capabilities)
        before = recording.size
        with self._reporting_errors(session):
            recording.flush()
            if recording.size <= self._limits.size // 2:
                recording.add_findings(summary.findings)
            for gap in summary.gaps:
                recording.add(gap)
            self._seal(recording, ending)
        self._note_growth(recording, before)
        if recording.part:
            recording.part.close()

    @contextmanager
    def _reporting_errors(self, session: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._is_failing:
                message = f"cannot store evidence: {reason_for(error)}"
                hint = "stored records are intact; watching continues. Free space, or lower --record-max-size"
                self._notify(FencekernelError(message, source=self.folder, hint=hint))
                self._notify(Gap("evidence", message, time=time.time(), session=session))
            self.has_failed = self._is_failing = True

    def _stored(self) -> Iterator[tuple[float, int, Path]]:
        """Yield the time and size of each folder that holds a recording and nothing else."""
        for folder in self.folder.iterdir():
            with suppress(OSError):
                files = {} if folder.is_symlink() else {path.name: path.stat() for path in folder.iterdir()}
                if files and all(map(_OUR_FILE.fullmatch, files)) and _has_recording_header(parts_in(folder)):
                    changed = max(status.st_mtime for status in files.values())
                    yield changed, sum(status.st_size for status in files.values()), folder

    def _prune(self) -> None:
        self._pruned_at = time.monotonic()
        stored = sorted(self._stored())
        self._used_bytes = sum(size for _, size, _ in stored)
        # Go down to 90% of the limit, or each write would cause another scan.
        wanted = self._limits.size * (0.9 if self._used_bytes > self._limits.size else 1)
        in_use = {Path(recording.folder.path) for recording in self._open.values()}
        evicted = 0
        for changed, size, folder in stored:
            is_old = time.time() - changed > self._limits.age
            should_delete = is_old or self._used_bytes > wanted
            # Whoever can read a marker can lock it, and a shared folder has no other recorder.
            if (
                should_delete
                and folder not in in_use
                and (self._shares or not any(map(is_being_written, parts_in(folder))))
            ):
                remove_folder(folder)
                self._feeder.note(os.fspath(folder))
                self._used_bytes -= size
                evicted += not is_old
        self._is_full = self._used_bytes > self._limits.size
        if evicted:
            message = f"deleted the oldest {plural(evicted, 'recording')} to stay under --record-max-size"
            self._notify(Gap("evidence", message, time=time.time(), source=str(self.folder)))


class SessionRecorder(Sink):
    """Records one session among several at once, whose ids need not differ."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._name = recorder, os.urandom(8).hex()

    def stored_capabilities(self) -> Iterable[CapabilitySet]:
        return self._recorder.stored_capabilities()

    def session_started(self, summary: SessionSummary) -> None:
        self._recorder.begin(self._name, summary)

    def add(self, item: AttributedEvent | Finding | Gap) -> None:
        self._recorder.add(self._name, item)

    event = finding = gap = add  # type: ignore[assignment]

    def session_ended(self, summary: SessionSummary, ending: Ending) -> None:
        self._recorder.end(self._name, summary, ending)


def _is_same_owner(first: Owner, second: Owner) -> bool:
    """A log that names no host may be any host's."""
    return first.uid == second.uid and (first.host == second.host or not (first.host and second.host))


def _has_recording_header(parts: list[Path]) -> bool:
    for part in parts[:1]:
        with open(part, "rb", opener=open_stored) as file:
            return b'"type": "recording"' in file.read(128)
    return False
