"""Reads what earlier sessions used from the ends of their recordings."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from fencekernel.evidence.chain import record_in
from fencekernel.evidence.layout import find_recordings, parts_in
from fencekernel.evidence.writer import lines_backwards
from fencekernel.model.capabilities import CapabilitySet
from fencekernel.model.errors import Warn
from fencekernel.model.report import SessionSummary
from fencekernel.model.sink import Sink

MAX_SESSIONS = 2000
_MAX_PARTS = 16
_MAX_RECORD_BYTES = 1 << 20


def read_capabilities(parts: Iterable[Path]) -> Iterator[CapabilitySet]:
    """Yield the record before each part's last seal, if it has one. Damage only makes more look new."""
    for part in parts:
        with suppress(OSError, ValueError, TypeError, OverflowError):
            for line in islice(lines_backwards(os.fspath(part), _MAX_RECORD_BYTES), 2):
                if (record := record_in(line)).get("type") == "capabilities":
                    yield CapabilitySet.from_dict(record)


def capabilities_in(folder: Path) -> Iterator[CapabilitySet]:
    """Yield those of the latest sessions in a folder of recordings."""
    sessions = []
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    sessions.append((entry.stat().st_mtime, entry.path))
    for _, session in sorted(sessions)[-MAX_SESSIONS:]:
        with suppress(OSError):
            yield from read_capabilities(parts_in(Path(session))[-_MAX_PARTS:])


class StoredBaseline(Sink):
    """Offers the sessions that `--baseline` names for comparison. It stores nothing."""

    def __init__(self, name: str, warn: Warn) -> None:
        self._stored = list(read_capabilities(part for parts in find_recordings(name) for part in parts))
        self._name, self._warn = name, warn

    def session_started(self, summary: SessionSummary) -> None:
        if summary.capabilities and summary.capabilities.baseline_among(self._stored) is None:
            self._warn(
                f"{self._name}: nothing counts as new in {summary.session.id}, since no earlier session "
                "there has the same manifest, workspace and home, "
                "and ends with its capabilities"
            )

    def stored_capabilities(self) -> list[CapabilitySet]:
        return self._stored
