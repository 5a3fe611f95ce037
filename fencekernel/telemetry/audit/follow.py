"""Reads an audit log as it grows, through rotation and truncation, from where an earlier reader stopped."""

import hashlib
import os
import stat
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from fencekernel.model.errors import InputError, unreadable
from fencekernel.model.gap import Gap
from fencekernel.system.compression import CHUNK, is_plain
from fencekernel.system.files import open_named

# A log's first record has a time and a serial number, so it identifies the file better than an inode does:
# a copy keeps it, and a new file never has it.
_HEAD_BYTES = 96
_MAX_ROTATED = 999
_MAX_LANDMARKS = 64
_MAX_LINE_BYTES = 1 << 14


class FileMark(NamedTuple):
    """A file's fingerprint, and the stream position of its first byte."""

    head: str
    position: int


class _File:
    def __init__(self, path: str) -> None:
        self.descriptor = open_named(path, os.O_RDONLY | os.O_NONBLOCK)
        self.inode = os.fstat(self.descriptor).st_ino
        self.offset, self.head = 0, b""

    def read_head(self) -> bytes:
        return os.pread(self.descriptor, _HEAD_BYTES, 0)

    def seek_line(self, offset: int) -> None:
        """Go to the start of the line that `offset` is in."""
        start = max(offset - _MAX_LINE_BYTES, 0)
        self.offset = start + os.pread(self.descriptor, offset - start, start).rfind(b"\n") + 1

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size


def _fingerprint(head: bytes) -> str:
    return hashlib.sha256(head).hexdigest()[:24]


class LogFollower:
    """Reads a log and its rotated files as one stream of bytes."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.position = 0
        self.landmarks: deque[FileMark] = deque(maxlen=_MAX_LANDMARKS)
        self.gaps: list[Gap] = []
        try:
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise InputError("is not a regular file", source=path, hint="name audit.log, or - for a pipe")
            self._files = deque([_File(path)])
        except OSError as error:
            raise unreadable(path, error) from None
        if not is_plain(self._files[0].read_head()):
            hint = "a finished log is for `fencekernel correlate`; or unpack it into `fencekernel tail -`"
            raise InputError("is compressed, so it cannot grow", source=path, hint=hint)

    def _names(self) -> list[tuple[str, int]]:
        """Return the log's names and inodes, oldest first. This opens nothing, so it is not audited."""
        found, missing = [], 0
        for number in range(_MAX_ROTATED + 1):
            name = f"{self.path}.{number}" if number else self.path
            try:
                found.append((name, os.stat(name).st_ino))
            except OSError:
                # One name is absent for a moment during other rotation.
                missing += 1
                if missing > 2:
                    break
        return found[::-1]

    def _open_all(self) -> list[_File]:
        """Open the log and its rotated files as they were at one moment, oldest first."""
        for _ in range(100):
            names, files = self._names(), []
            with suppress(FileNotFoundError):
                for name, _ in names:
                    files.append(_File(name))
            if [file.inode for file in files] == [inode for _, inode in names] and self._names() == names:
                return files
            _close(files)
        return []

    def skip_to_end(self) -> None:
        file = self._files[0]
        file.seek_line(file.size)
        self.position = file.offset
        self._note_head(file)

    def resume(self, landmarks: list[FileMark], position: int, reached: int, saved_at: float) -> None:
        """Go back to `position`, or as near as rotation allows. The last reader got to `reached`."""
        files, starts = self._open_all(), dict(landmarks)
        fingerprints = (_fingerprint(file.read_head()) for file in files)
        known = [(index, starts[key]) for index, key in enumerate(fingerprints) if key in starts]
        if known:
            index, start = next((pair for pair in reversed(known) if pair[1] <= position), known[0])
            files[index].seek_line(min(max(position - start, 0), files[index].size))
            if start + sum(file.size for file in files[index:]) < reached:
                # New records may stand where reported ones stood, so all from here on must count as new.
                start = reached + 1 - files[index].offset
                message = "the log is shorter than when it was last read, so events may be lost or repeated"
                self.gaps.append(Gap("lost", message, source=self.path))
        else:
            mtimes = (os.fstat(file.descriptor).st_mtime for file in files)
            newer = (index for index, mtime in enumerate(mtimes) if mtime >= saved_at)
            index, start = next(newer, len(files) - 1), reached + 1
            if landmarks:
                message = "the log was rotated away or replaced before all of it was read"
                self.gaps.append(Gap("lost", message, source=self.path))
        if files:
            _close([*self._files, *files[:index]])
            self._files = deque(files[index:])
        self.position = start + self._files[0].offset
        self._note_head(self._files[0])

    def _note_head(self, file: _File) -> None:
        if len(file.head) < _HEAD_BYTES:
            file.head = file.read_head()
            if len(file.head) == _HEAD_BYTES:
                self.landmarks.append(FileMark(_fingerprint(file.head), self.position - file.offset))

    def _handle_rotation(self) -> None:
        last = self._files[-1]
        with suppress(FileNotFoundError):
            if os.stat(self.path).st_ino == last.inode:
                return
        if not os.path.exists(self.path):
            return
        files = self._open_all()
        inodes = [file.inode for file in files]
        if last.inode in inodes:
            newer = files[inodes.index(last.inode) + 1 :]
        else:
            changed = os.fstat(last.descriptor).st_mtime_ns
            newer = [file for file in files[:-1] if os.fstat(file.descriptor).st_mtime_ns >= changed]
            newer += files[-1:]
        _close([file for file in files if file not in newer])
        # Held open, a file can be read after its name has gone.
        self._files += newer

    def _handle_truncation(self, file: _File) -> None:
        if file.size >= file.offset and file.read_head().startswith(file.head):
            return
        # logrotate's copytruncate leaves what we had not read in a copy.
        files = self._open_all()
        copy = next((other for other in files if file.head and other.read_head().startswith(file.head)), None)
        copies = [other for other in files[files.index(copy) :] if other.inode != file.inode] if copy else []
        _close([other for other in files if other not in copies])
        if copies:
            copies[0].offset, copies[0].head = file.offset, file.head
        else:
            message = "the log was truncated; what had not been read is lost"
            self.gaps.append(Gap("lost", message, source=self.path))
        file.offset, file.head = 0, b""
        self._files.extendleft(reversed(copies))

    def unread(self) -> int:
        with suppress(OSError):
            self._handle_rotation()
            self._handle_truncation(self._files[0])
        return sum(max(file.size - file.offset, 0) for file in self._files)

    def read(self) -> tuple[bytes, bool]:
        """Return the next bytes, which are empty at the end, and whether they start a file."""
        try:
            self._handle_rotation()
            while True:
                self._handle_truncation(self._files[0])
                file = self._files[0]
                # A writer that has not yet switched to the new file may still add to the old.
                newer_has_data = any(other.size for other in list(self._files)[1:])
                data = os.pread(file.descriptor, CHUNK, file.offset)
                if data or not newer_has_data:
                    break
                _close([self._files.popleft()])
        except OSError as error:
            raise unreadable(self.path, error) from None
        starts_file = bool(data) and not file.offset
        self._note_head(file)
        file.offset += len(data)
        self.position += len(data)
        return data, starts_file


def _close(files: list[_File]) -> None:
    for file in files:
        os.close(file.descriptor)
