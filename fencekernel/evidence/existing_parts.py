"""What a session's earlier parts hold, for the recorder that adds the next."""

import re
from array import array
from bisect import bisect_left
from json.encoder import encode_basestring_ascii as quote
from pathlib import Path
from typing import Any

from fencekernel.evidence.layout import last_record, parts_in
from fencekernel.model.event import Event

_EVENT = re.compile(rb'\{"seq": \d+, "prev": "\w+", "type": "event", ("id": .*?), "time": "')
_CHAIN = re.compile(rb'"chain": "(\w+)"')


class ExistingParts:
    def __init__(self, folder: Path, *, may_repeat: bool) -> None:
        parts = parts_in(folder) if folder.is_dir() else []
        self.size = sum(part.stat().st_size for part in parts)
        self.next_number = int(parts[-1].stem) + 1 if parts else 1
        self.head: dict[str, Any] | None = None
        self.chain: str | None = None
        for part in reversed(parts):
            if record := last_record(part):
                self.head = {"part": int(part.stem), "seq": record["seq"], "head": record["hash"]}
                with open(part, "rb") as file:
                    self.chain = found[1].decode() if (found := _CHAIN.search(file.read(4096))) else None
                break
        # Eight bytes an event, since a long session has millions.
        self._events = array("q", sorted(name for part in parts if may_repeat for name in _names_in(part)))

    @property
    def has_events(self) -> bool:
        return bool(self._events)

    def holds(self, event: Event) -> bool:
        """After a restart a log is read again, and these events must not be stored again."""
        if not self._events:
            return False
        node = "" if event.node is None else f', "node": {quote(event.node)}'
        name = hash(f'"id": "{event.id}"{node}'.encode())
        place = bisect_left(self._events, name)
        return place < len(self._events) and self._events[place] == name


def _names_in(part: Path) -> list[int]:
    with open(part, "rb") as file:
        return [hash(found[1]) for line in file if line.endswith(b"\n") and (found := _EVENT.match(line))]
