"""Appends to one part of a recording. A write that fails leaves the file as it was."""

import fcntl
import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from fencekernel.evidence.chain import Head, members_of
from fencekernel.evidence.keys import SigningKey
from fencekernel.evidence.layout import marker_of
from fencekernel.model.clock import rfc3339

# A marker keeps one size, so that it can be brought up to date on a full disk.
_MARKER_SIZE = 320


def statement(kind: str, head: Head, key: SigningKey | None, **more: Any) -> bytes:
    """Return a line about a head that stands outside the chain."""
    text = b"{" + members_of({"type": kind, "seq": head.seq, "head": head.hash, **more}).encode()
    return (key.sign(text) if key else text) + b"}"


def is_being_written(part: Path) -> bool:
    try:
        with open(os.open(marker_of(part), os.O_RDONLY | os.O_NONBLOCK), "rb") as marker:
            fcntl.flock(marker, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class PartWriter:
    def __init__(self, path: Path, header: dict[str, Any], key: SigningKey | None) -> None:
        self.path, self.size = path, 0
        self.head = self.sealed = self._stored = Head()
        self._key = key
        self._pending: list[bytes] = []
        self.add(members_of(header))
        with ExitStack() as undo:
            self._marker, self._file = (self._create(each, undo) for each in (marker_of(path), path))
            fcntl.flock(self._marker, fcntl.LOCK_EX)
            self._mark()
            self.flush()
            undo.pop_all()

    @staticmethod
    def _create(path: Path, undo: ExitStack) -> int:
        appends = os.O_APPEND if path.suffix == ".jsonl" else 0
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | appends, 0o600)
        undo.callback(path.unlink)
        undo.callback(os.close, descriptor)
        return descriptor

    def _mark(self) -> None:
        os.pwrite(self._marker, statement("open", self.head, self._key).ljust(_MARKER_SIZE - 1) + b"\n", 0)

    def add(self, members: str, *, signed: bool = False) -> None:
        text = self.head.begin(members)
        line, self.head = self.head.finish(self._key.sign(text) if signed and self._key else text)
        self._pending.append(line)

    def flush(self) -> None:
        data, self._pending = b"".join(self._pending), []
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(self._file, rest) :]
        except OSError:
            self.head = self._stored
            with suppress(OSError):
                os.ftruncate(self._file, self.size)
            raise
        self.size, self._stored = self.size + len(data), self.head

    def seal(self, ending: str | None = None) -> None:
        """Sign the head. With an `ending`, nothing more will follow."""
        seal = {"type": "seal", "time": rfc3339(time.time())} | ({"ending": ending} if ending else {})
        self.add(members_of(seal), signed=True)
        self.flush()
        os.fsync(self._file)
        self.sealed = self.head
        if ending:
            marker_of(self.path).unlink(missing_ok=True)
        else:
            self._mark()

    def close(self) -> None:
        os.close(self._file)
        os.close(self._marker)
