"""What `tail` still reads after a signal to stop, tested with a fake clock."""

import os
from unittest import mock

import pytest

from fencekernel.agents.logs.follow import SessionFollower
from fencekernel.analysis.contexts import ContextFactory
from fencekernel.analysis.dispatch import WatchConfig
from fencekernel.detect.config import read_detection_config
from fencekernel.tail import loop
from fencekernel.telemetry import sources
from fencekernel.telemetry.audit import netlink
from support.auditlog import Log
from support.story import launch


class SlowKernel:
    """A clock that starts after the log's last event. Records in `backlog` arrive as it advances."""

    def __init__(self, log, *, delay, tells_backlog=False):
        self.log, self.delay, self.tells_backlog = log, delay, tells_backlog
        self.reading, self.writing = os.pipe()
        self.start, self.elapsed, self.due, self.backlog = log.time + 60, 0.0, delay, []

    def queue(self, process, path):
        process.read(path)
        self.backlog.append(self.log.text.encode())
        self.log.lines.clear()

    def monotonic(self):
        return 100 + self.elapsed

    def time(self):
        return self.start + self.elapsed

    def sleep(self, seconds):
        self.elapsed += seconds
        if self.backlog and self.elapsed >= self.due:
            os.write(self.writing, self.backlog.pop(0))
            self.due = self.elapsed + self.delay

    def status(self):
        return netlink.AuditStatus(1, 1, 1, 0, 8192, 0, len(self.backlog)) if self.tells_backlog else None


def signal_at_once(kernel, monkeypatch, *, is_this_host=True):
    """Return the paths that `tail` reads, and its gaps, if it is told to stop before any record arrives."""
    publisher = mock.MagicMock(checkpoint=None)
    publisher.output.writer.status, publisher.output.is_backed_up = None, False
    config = WatchConfig(read_detection_config((), (), print), ContextFactory(), {"skill"})
    source = sources.PipeSource(kernel.reading)
    tail = loop.TailLoop(source, config, SessionFollower(since=0), publisher)
    # Only now, so that the loop does not examine the auditing of the machine that runs the test.
    source.is_this_host = is_this_host
    monkeypatch.setattr(loop, "time", kernel)
    monkeypatch.setattr(sources, "time", kernel)
    monkeypatch.setattr(netlink, "status", kernel.status)
    tail.should_stop = True
    tail.run(reload=print)
    saved = [getattr(call.args[0], "path", None) or "" for call in publisher.output.save.call_args_list]
    gaps = [call.args[0].message for call in publisher.gap.call_args_list]
    return [path for path in saved if path.startswith("/srv/late/")], gaps


def kernel_with(count, **options):
    log = Log(forks=True)
    process = launch(log)
    kernel, paths = SlowKernel(log, **options), [f"/srv/late/{number}" for number in range(count)]
    for path in paths:
        kernel.queue(process, path)
    return kernel, process, paths


@pytest.mark.parametrize(("delay", "tells_backlog"), [(0.05, False), (3, True)])
def test_records_that_were_in_the_kernels_backlog_are_read(monkeypatch, delay, tells_backlog):
    kernel, _, paths = kernel_with(5, delay=delay, tells_backlog=tells_backlog)
    assert signal_at_once(kernel, monkeypatch) == (paths, [])


def test_a_backlog_that_outlasts_the_limit_is_a_gap(monkeypatch):
    kernel, _, paths = kernel_with(5, delay=10, tells_backlog=True)
    assert signal_at_once(kernel, monkeypatch) == (
        paths[:2],
        ["watching stopped before all queued events were read"],
    )


def test_what_happens_after_the_signal_does_not_keep_it_reading(monkeypatch):
    kernel, process, paths = kernel_with(5, delay=0.05, tells_backlog=True)
    kernel.log.wait(61)
    for _ in range(1000):
        kernel.queue(process, "/srv/app/later")
    assert signal_at_once(kernel, monkeypatch) == (paths, [])
    assert len(kernel.backlog) > 990


def test_a_log_from_elsewhere_is_not_waited_for(monkeypatch):
    kernel, _, _ = kernel_with(5, delay=0.05, tells_backlog=True)
    assert signal_at_once(kernel, monkeypatch, is_this_host=False) == ([], [])
