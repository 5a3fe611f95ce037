"""Remembers which files can hold a secret, through renames and links."""

import os

from fencekernel.detect.flows.flow import Flow

MAX_FILES = 4096
_MAX_FOLDERS = 50_000


class MarkedFiles:
    """The flow into each file. A folder stands for all that is in it."""

    def __init__(self) -> None:
        self._flows: dict[str, Flow] = {}
        self._folders: dict[str, Flow] = {}
        # A hash of each folder above a marked file, so that most renames need no search.
        self._above: set[int] = set()
        self.forgotten = 0

    def __bool__(self) -> bool:
        return bool(self._flows or self._folders)

    def get(self, path: str) -> Flow | None:
        found = self._flows.get(path)
        if found is None and self._folders:
            return next(
                (flow for folder, flow in self._folders.items() if path.startswith(f"{folder}/")), None
            )
        return found

    def mark(self, path: str, flow: Flow, *, may_be_folder: bool = False) -> None:
        known = self._flows.get(path)
        if known and known.weight >= flow.weight:
            return
        if len(self._flows) >= MAX_FILES:
            # The faintest and oldest go first, so that a flood of output cannot push out a copy.
            kept = sorted(self._flows.items(), key=lambda item: item[1].weight)[MAX_FILES // 2 :]
            self.forgotten += len(self._flows) - len(kept)
            self._flows, self._above = {}, set()
            for name, other in kept:
                self._put(name, other)
        self._put(path, flow)
        if may_be_folder and len(self._folders) < 32:
            self._folders[path] = flow

    def _put(self, path: str, flow: Flow) -> None:
        self._flows[path] = flow
        while len(self._above) < _MAX_FOLDERS and hash(path := os.path.dirname(path)) not in self._above:
            self._above.add(hash(path))

    def clear(self, path: str) -> None:
        self._flows.pop(path, None)
        self._folders.pop(path, None)

    def take(self, path: str) -> list[tuple[str, Flow, bool]]:
        """Remove what is at or under `path`. Return each name's rest, its flow, and if it is a folder."""
        names = [path] if path in self._flows else []
        if hash(path) in self._above or len(self._above) >= _MAX_FOLDERS:
            names += [name for name in self._flows if name.startswith(f"{path}/")]
        return [
            (name[len(path) :], self._flows.pop(name), bool(self._folders.pop(name, None))) for name in names
        ]
