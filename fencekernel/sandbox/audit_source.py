"""One run's events, out of all that the kernel multicasts."""

import time
from collections.abc import Iterator

from fencekernel.model.event import ConfigChange, Event
from fencekernel.model.gap import Gap
from fencekernel.sandbox import host
from fencekernel.sandbox.resources import RunResources
from fencekernel.telemetry.audit.gaps import gap_in
from fencekernel.telemetry.sources import NetlinkSource

# These gaps come with an event, which says whether they concern this run.
_OF_AN_EVENT = ("incomplete", "io_uring", "rules", "auditd")
_MAX_SILENCE_SECONDS = 3.0
_MAX_DRAIN_SECONDS = 120.0


class RunSource(NetlinkSource):
    def __init__(self, resources: RunResources) -> None:
        super().__init__()
        self._resources = resources
        self.launched: set[int] = set()
        self._removal = f'op=remove_rule key="{resources.key}"'.encode()
        self._awaited = self._last_bytes = b""
        self._is_ending = self._has_all = False

    def _next_bytes(self, now: float) -> bytes:
        data = super()._next_bytes(now)
        if self._awaited and data:
            self._has_all |= self._awaited in self._last_bytes + data
            self._last_bytes = data[-len(self._awaited) :]
        return data

    def items(self, *, final: bool = False) -> Iterator[Event | Gap]:
        for _, item in self.read(time.monotonic(), final=final):
            if isinstance(item, Gap):
                yield from [item] if item.kind not in _OF_AN_EVENT else []
            elif item.actor.label == self._resources.name and not self._is_launchers(item):
                yield from [gap] if not item.argv_complete and (gap := gap_in(item)) else []
                yield item
            elif item.record == "LOGIN" and item.actor.pid in self.launched:
                yield item
            elif item.config_change and self._blinds_us(item.config_change):
                yield Gap("rules", "the run's audit rules were removed or turned off", time=item.time)
        yield from self.gaps
        self.gaps.clear()

    def _blinds_us(self, change: ConfigChange) -> bool:
        is_our_rule = change == ("remove-rule", self._resources.key)
        return change.kind == "disable" or (is_our_rule and not self._is_ending)

    def _is_launchers(self, event: Event) -> bool:
        """The launcher is under the profile for a moment before it executes the command."""
        if event.actor.pid not in self.launched:
            return False
        if event.kind != "exec":
            return True
        self.launched.discard(event.actor.pid)
        return False

    def so_far(self) -> Iterator[Event | Gap]:
        """Yield all that has happened up to now, by sending a record of our own after it."""
        self._awaited = f"{self._resources.key}-{time.monotonic_ns()}".encode()
        host.run_tool("auditctl", "-m", self._awaited.decode())
        yield from self._until_awaited()

    def rest(self) -> Iterator[Event | Gap]:
        """Call this once the processes are gone. The record of our rules' removal follows all of theirs."""
        yield from self.items()
        self._is_ending, self._awaited = True, self._removal
        self._resources.remove_rules()
        yield from self._until_awaited()

    def _until_awaited(self) -> Iterator[Event | Gap]:
        self._has_all = False
        began = heard = time.monotonic()
        while not self._has_all and time.monotonic() < min(
            heard + _MAX_SILENCE_SECONDS, began + _MAX_DRAIN_SECONDS
        ):
            before = self._last_bytes
            yield from self.items()
            if self._last_bytes is before:
                time.sleep(0.005)
            else:
                heard = time.monotonic()
        yield from self.items(final=True)
        if not self._has_all:
            yield Gap("lost", "the end of the run's audit records was not seen, so the last may be missing")
