"""Appends to a recording's files. A write that fails leaves the file as it was.

`PartWriter` is for one process that holds a part open. `SharedRecording` is for the hook, where each call is
a new process; that is why this module imports so little.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, Protocol

from fencekernel import __version__
from fencekernel.evidence import chain
from fencekernel.evidence.chain import Head, members_of, record_in
from fencekernel.model.clock import rfc3339
from fencekernel.model.json_values import JsonObject, present
from fencekernel.model.paths import STATE_HINT
from fencekernel.system.files import make_folder, open_stored, remove_file, write_all, writing

if TYPE_CHECKING:
    from fencekernel.evidence.keys import SigningKey

# A marker keeps one size, so that it can be brought up to date on a full disk.
_MARKER_BYTES = 320
_BLOCK_BYTES = 1 << 14
# How far back a call's first record is looked for when the call ends.
_RECENT_BYTES = 1 << 22


def statement(kind: str, head: Head, key: "SigningKey | None", **more: Any) -> bytes:
    """Return a signed line that states a chain's head, for a file outside the chain."""
    text = b"{" + members_of({"type": kind, "seq": head.seq, "head": head.hash, **more}).encode()
    return (key.sign(text) if key else text) + b"}"


def lines_backwards(path: str, limit: int) -> Iterator[bytes]:
    """Yield the lines in a file's last `limit` bytes, the last first. A missing file has none."""
    with suppress(FileNotFoundError), open(path, "rb", opener=open_stored) as file:
        position, rest = os.fstat(file.fileno()).st_size, b""
        stop, step = max(position - limit, 0), _BLOCK_BYTES
        while position > stop:
            start = max(position - step, stop)
            data = os.pread(file.fileno(), position - start, start) + rest
            rest, *lines = data.splitlines(keepends=True) or [b""]
            yield from reversed(lines)
            position, step = start, step * 2
        if position == 0 and rest:
            yield rest


def _append(descriptor: int, data: bytes) -> None:
    size = os.fstat(descriptor).st_size
    try:
        write_all(descriptor, data)
    except BaseException:
        with suppress(OSError):
            os.ftruncate(descriptor, size)
        raise


def _seal_record(ending: str | None) -> JsonObject:
    return present({"type": "seal", "time": rfc3339(time.time()), "ending": ending})


class Part(Protocol):
    """A part that is being written, by this process or by another."""

    number: int
    size: int
    head: Head
    sealed: Head

    def add(self, members: str) -> None: ...
    def flush(self) -> None: ...
    def seal(self, ending: str | None = None) -> None: ...
    def close(self) -> None: ...


class RecordingFolder:
    """The numbered parts of one session's recording."""

    def __init__(self, root: str, session: str, suffix: str = "") -> None:
        self.path, self.session = f"{root}/{chain.folder_name(session)}{suffix}", session

    def part(self, number: int, suffix: str = "jsonl") -> str:
        return f"{self.path}/{number:04}.{suffix}"

    def numbers(self) -> list[int]:
        names = os.listdir(self.path) if os.path.isdir(self.path) else []
        return sorted(int(name[:-6]) for name in names if chain.is_part_name(name))

    def first_records(self, number: int) -> list[JsonObject]:
        """Return a part's header, and the record after it."""
        with suppress(FileNotFoundError), open(self.part(number), "rb", opener=open_stored) as file:
            return [record_in(file.readline(_BLOCK_BYTES)) for _ in range(2)]
        return [{}, {}]

    def next_header(self, source: str) -> JsonObject:
        """Return the header of a new part. It continues the chain from the last whole record."""
        numbers, chain_id, previous = self.numbers(), None, None
        for number in reversed(numbers):
            records = map(record_in, lines_backwards(self.part(number), chain.MAX_LINE_BYTES))
            if last := next(filter(None, records), None):
                chain_id = self.first_records(number)[0].get("chain")
                previous = {"part": number, "seq": last["seq"], "head": last["hash"]}
                break
        header = {"type": "recording", "schema": chain.FORMAT_VERSION, "session": self.session}
        # The chain's id distinguishes this recording from an earlier one of the session that was removed.
        header |= {"chain": chain_id or os.urandom(8).hex(), "part": max(numbers, default=0) + 1}
        header |= {"recorder": __version__, "source": source, "host": os.uname().nodename}
        return header | present({"previous": previous})

    def begin_part(self, header: JsonObject, key: "SigningKey | None") -> Part:
        """Create the part that `header` names. If it exists, change `header` to the next free number."""
        make_folder(self.path)
        while True:
            try:
                return PartWriter(self, header, key)
            except FileExistsError:
                header["part"] += 1


class PartWriter:
    """Writes a new part, and signs its seals. Its marker file is locked for as long as it is open."""

    def __init__(self, folder: RecordingFolder, header: JsonObject, key: "SigningKey | None") -> None:
        self.number: int = header["part"]
        self.size = 0
        self.head = self.sealed = self._stored = Head()
        self._key, self._marker_path = key, folder.part(self.number, "open")
        self._pending: list[bytes] = []
        self.add(members_of(header))
        with ExitStack() as undo:
            self._marker = self._create(self._marker_path, 0, undo)
            self._file = self._create(folder.part(self.number), os.O_APPEND, undo)
            fcntl.flock(self._marker, fcntl.LOCK_EX)
            self._update_marker()
            self.flush()
            undo.pop_all()

    @staticmethod
    def _create(path: str, flags: int, undo: ExitStack) -> int:
        descriptor = open_stored(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | flags)
        undo.callback(remove_file, path)
        undo.callback(os.close, descriptor)
        return descriptor

    def _update_marker(self) -> None:
        os.pwrite(self._marker, statement("open", self.head, self._key).ljust(_MARKER_BYTES - 1) + b"\n", 0)

    def add(self, members: str, *, signed: bool = False) -> None:
        text = self.head.begin(members)
        line, self.head = self.head.finish(self._key.sign(text) if signed and self._key else text)
        self._pending.append(line)

    def flush(self) -> None:
        data, self._pending = b"".join(self._pending), []
        try:
            _append(self._file, data)
        except OSError:
            self.head = self._stored
            raise
        self.size, self._stored = self.size + len(data), self.head

    def seal(self, ending: str | None = None) -> None:
        """Sign the head. With an `ending`, nothing more will follow."""
        self.add(members_of(_seal_record(ending)), signed=True)
        self.flush()
        os.fsync(self._file)
        self.sealed = self.head
        if ending:
            with suppress(FileNotFoundError):
                remove_file(self._marker_path)
        else:
            self._update_marker()

    def close(self) -> None:
        os.close(self._file)
        os.close(self._marker)


class SharedRecording(RecordingFolder):
    """An unsigned recording of tool calls, to which many processes may append at once."""

    def __init__(self, root: str, session: str, source: str, described: JsonObject) -> None:
        """`described` is what its session record says: `agent`, `pid`, `cwd`, `home` and `manifest`."""
        super().__init__(root, session)
        self._source, self.described = source, described

    def stored_description(self) -> JsonObject:
        with suppress(OSError):
            return self.first_records(max(self.numbers(), default=0))[1]
        return {}

    def recent_calls(self, mark: str) -> Iterator[JsonObject]:
        """Yield the call records whose text has `mark`, the latest first."""
        for line in lines_backwards(self.part(max(self.numbers(), default=0)), _RECENT_BYTES):
            if mark.encode() in line and (record := record_in(line)).get("type") == "call":
                yield record

    def append(self, *records: JsonObject, is_last: bool = False) -> None:
        with writing(self.path, STATE_HINT):
            for folder in (os.path.dirname(self.path), self.path):
                os.makedirs(folder, 0o700, exist_ok=True)
            with open(open_stored(f"{self.path}/lock", os.O_WRONLY | os.O_CREAT), "wb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                number = self._write([*records, _seal_record("ended")] if is_last else list(records))
                if is_last:
                    with suppress(FileNotFoundError):
                        os.unlink(self.part(number, "open"))

    def _write(self, records: list[JsonObject]) -> int:
        """Return the number of the part that took the records."""
        number = max(self.numbers(), default=0)
        last = record_in(next(lines_backwards(self.part(number), chain.MAX_LINE_BYTES), b""))
        # A part stays as it is once it is sealed, torn by a crash, or its agent's process has gone.
        is_open = last and "ending" not in last
        if is_open and self.first_records(number)[1].get("pid") == self.described["pid"]:
            head = Head(last["seq"], last["hash"])
        else:
            session = {"type": "session", "id": self.session, "start": rfc3339(time.time()), **self.described}
            head, number, records = Head(), number + 1, [self.next_header(self._source), session, *records]
            with open(open_stored(self.part(number, "open"), os.O_WRONLY | os.O_CREAT), "w") as marker:
                marker.write('{"type": "open"}\n')
        data = b""
        for record in records:
            line, head = head.finish(head.begin(members_of(record)))
            data += line
        with open(open_stored(self.part(number), os.O_WRONLY | os.O_CREAT | os.O_APPEND), "ab") as file:
            _append(file.fileno(), data)
        return number
