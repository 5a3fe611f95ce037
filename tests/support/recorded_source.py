"""Stands in for the kernel's multicast group, so that a run's real source can read recorded records."""

import os
from types import SimpleNamespace
from unittest import mock

from fencekernel.sandbox.audit_source import RunSource
from fencekernel.telemetry import sources


class RecordedSource(RunSource):
    def __init__(self, resources, pid):
        reading, self._writing = os.pipe()
        drain = SimpleNamespace(descriptor=reading, losses=lambda: (0, 0))
        with (
            mock.patch.object(sources, "Drain", return_value=drain),
            mock.patch.object(sources, "netlink") as netlink,
        ):
            netlink.listen().getsockopt.return_value = 1 << 30
            super().__init__(resources)
        self.launched.add(pid)

    def send(self, records):
        """Leave a few records waiting, as the kernel would."""
        os.write(self._writing, records)

    def read_all(self, records):
        """Return what the source makes of `records`. They go in pieces that fit any pipe."""
        items = []
        for start in range(0, len(records), 4096):
            self.send(records[start : start + 4096])
            items += self.items()
        return [*items, *self.items(final=True)]
