"""Appends a session's calls to a recording. Many short-lived processes may do so at once."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fencekernel import __version__
from fencekernel.evidence.chain import FORMAT_VERSION, Head, folder_name, members_of, record_in
from fencekernel.gate.checker import Verdict
from fencekernel.gate.policy_cache import STATE_HINT
from fencekernel.model.clock import rfc3339
from fencekernel.model.errors import unwritable
from fencekernel.model.paths import STATE_FOLDER
from fencekernel.text.masking import mask

Record = dict[str, Any]
# A call's first record is looked for this far back when it ends.
_RECENT = 1 << 22
_NEAR = 1 << 14


def default_state(home: str) -> str:
    return f"{home}/{STATE_FOLDER}"


def _masked(value: Any) -> Any:
    return (
        mask(value)
        if isinstance(value, str)
        else list(map(_masked, value))
        if isinstance(value, list)
        else value
    )


def call_record(
    identifier: str, members: Record, verdict: Verdict, *, is_refused: bool, is_observed: bool
) -> Record:
    now = rfc3339(time.time())
    record = {
        "type": "call",
        "id": identifier,
        "start": now,
        "status": "denied" if is_refused else "unfinished",
    }
    more = {
        "decision": verdict.answer,
        "reason": verdict.reason,
        "end": is_refused and now,
        "observed": is_observed,
    }
    return (
        record
        | {key: _masked(each) for key, each in members.items()}
        | {key: each for key, each in more.items() if each}
    )


def ended(record: Record, *, has_failed: bool) -> Record:
    kept = {key: each for key, each in record.items() if key not in ("seq", "prev", "hash")}
    return kept | {"end": rfc3339(time.time()), "status": "failed" if has_failed else "ok"}


def _backwards(descriptor: int, most: int) -> Iterator[bytes]:
    position, rest = os.fstat(descriptor).st_size, b""
    stop, step = max(position - most, 0), _NEAR
    while position > stop:
        start = max(position - step, stop)
        rest, *lines = (os.pread(descriptor, position - start, start) + rest).splitlines(keepends=True) or [
            b""
        ]
        yield from reversed(lines)
        position, step = start, step * 2
    yield from [rest] if position == 0 and rest else []


class SharedRecording:
    def __init__(self, state: str, session: str, source: str, described: Record) -> None:
        """`described` is what the session record says: `agent`, `cwd`, `pid` and `manifest`."""
        self.folder = f"{state}/{folder_name(session)}"
        self._session, self._source, self.described = session, source, described

    def _path(self, number: int, suffix: str = "jsonl") -> str:
        return f"{self.folder}/{number:04}.{suffix}"

    def _last_number(self) -> int:
        stems = (name.removesuffix(".jsonl") for name in os.listdir(self.folder))
        return max((int(stem) for stem in stems if stem.isascii() and stem.isdigit()), default=0)

    def _opening(self, number: int) -> list[Record]:
        with suppress(FileNotFoundError), open(self._path(number), "rb") as file:
            return [record_in(file.readline(_NEAR)) for _ in range(2)]
        return [{}, {}]

    def first_description(self) -> Record:
        with suppress(OSError):
            return self._opening(self._last_number())[1]
        return {}

    def recent_calls(self, mark: str) -> Iterator[Record]:
        """Yield the records whose text has `mark`, the latest first."""
        with suppress(FileNotFoundError), open(self._path(self._last_number()), "rb") as file:
            found = (record_in(line) for line in _backwards(file.fileno(), _RECENT) if mark.encode() in line)
            yield from (each for each in found if each.get("type") == "call")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            os.makedirs(os.path.dirname(self.folder), 0o700, exist_ok=True)
            os.makedirs(self.folder, 0o700, exist_ok=True)
            with open(os.open(f"{self.folder}/lock", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
        except OSError as error:
            raise unwritable(self.folder, error, STATE_HINT) from None

    def append(self, *records: Record, is_last: bool = False) -> None:
        with self._locked():
            number, last = self._last_number(), dict[str, Any]()
            if number:
                with open(self._path(number), "rb") as file:
                    last = record_in(next(_backwards(file.fileno(), 1 << 27), b""))
            header, described = self._opening(number)
            # A part stays as it is once it is sealed, torn by a crash, or its agent's process has gone.
            if not last or "ending" in last or described.get("pid") != self.described["pid"]:
                records, number = (*self._new_part(number, header, last), *records), number + 1
                last = {}
            if is_last:
                records += ({"type": "seal", "time": rfc3339(time.time()), "ending": "ended"},)
            self._write(number, Head(last["seq"], last["hash"]) if last else Head(), records)
            if is_last:
                with suppress(FileNotFoundError):
                    os.unlink(self._path(number, "open"))

    def _new_part(self, number: int, before: Record, last: Record) -> list[Record]:
        header = {"type": "recording", "schema": FORMAT_VERSION, "session": self._session}
        header |= {
            "chain": before.get("chain") or os.urandom(8).hex(),
            "part": number + 1,
            "recorder": __version__,
        }
        header |= {"source": self._source, "host": os.uname().nodename}
        if last:
            header["previous"] = {"part": number, "seq": last["seq"], "head": last["hash"]}
        with open(os.open(self._path(number + 1, "open"), os.O_WRONLY | os.O_CREAT, 0o600), "w") as marker:
            marker.write('{"type": "open"}\n')
        return [
            header,
            {"type": "session", "id": self._session, "start": rfc3339(time.time()), **self.described},
        ]

    def _write(self, number: int, head: Head, records: tuple[Record, ...]) -> None:
        data = b""
        for record in records:
            line, head = head.finish(head.begin(members_of(record)))
            data += line
        descriptor = os.open(self._path(number), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        size = os.fstat(descriptor).st_size
        try:
            while data:
                data = data[os.write(descriptor, data) :]
        except BaseException:
            os.ftruncate(descriptor, size)
            raise
        finally:
            os.close(descriptor)
