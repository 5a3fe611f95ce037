"""Keeps the index up to date for a recorder, in small steps, so that watching never waits for it."""

import math
import os
from contextlib import closing, suppress
from pathlib import Path

from fencekernel.evidence.layout import parts_in
from fencekernel.model.errors import FencekernelError

# Whoever reads the index catches up first, so this only spares them the work.
_INTERVAL_SECONDS = 60.0
_BUDGET_BYTES = 2 << 20
_WAIT_SECONDS = 0.05


class IndexFeeder:
    """Indexes the recordings that have changed. A failure loses nothing: the recordings have it all."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._changed: dict[str, None] = {}
        self._due: float | None = None

    def note(self, recording: str) -> None:
        """Note that a recording's folder has grown, or has been removed."""
        self._changed[recording] = None

    def flush(self, now: float) -> None:
        if not self._changed:
            return
        self._due = self._due or now + _INTERVAL_SECONDS
        if now >= self._due:
            self._due = now if self._update(_BUDGET_BYTES) else None

    def finish(self) -> None:
        if self._changed:
            self._update(math.inf)

    def _update(self, budget: float) -> bool:
        """Return whether it stopped with more to do."""
        import sqlite3

        from fencekernel.evidence.index import database
        from fencekernel.evidence.index.update import IndexUpdate

        path = database.index_beside(self._folder)
        if path is None:
            self._changed.clear()
            return False
        try:
            with suppress(OSError, FencekernelError), closing(database.connect(path, _WAIT_SECONDS)) as index:
                update = IndexUpdate(index, budget)
                for name in list(self._changed):
                    update.folder(os.path.basename(name), parts_in(Path(name)) if os.path.isdir(name) else [])
                    if update.is_cut_short:
                        return True
                    del self._changed[name]
        except sqlite3.Error as error:
            if database.is_damage(error):
                database.discard(path)
        return False
