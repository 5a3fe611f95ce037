"""What `tail` still reads after a signal to stop, tested with a fake clock."""

from unittest import mock

import pytest

from fencekernel.agents.logs.follow import SessionFollower
from fencekernel.analysis.contexts import ContextFactory
from fencekernel.analysis.dispatch import WatchConfig
from fencekernel.detect.config import read_detection_config
from fencekernel.tail import loop
from fencekernel.telemetry import sources
from fencekernel.telemetry.audit import netlink
from fencekernel.telemetry.audit.follow import LogFollower
from support.auditlog import Log
from support.story import launch


class SlowKernel:
    """A clock that starts after the log's last event. Records in `backlog` reach the file as it advances."""

    def __init__(self, folder, *, delay, tells_backlog=True):
        self.log, self.path = Log(forks=True), folder / "audit.log"
        self.delay, self.tells_backlog = delay, tells_backlog
        self.start, self.elapsed, self.due, self.backlog = self.log.time + 60, 0.0, delay, []
        self.process, self.paths = launch(self.log), [f"/srv/late/{number}" for number in range(5)]
        self.path.touch()
        for path in self.paths:
            self.backlog.append(self.record_of(path))

    def record_of(self, path):
        self.process.read(path)
        text, self.log.lines = self.log.text, []
        return text

    def write(self, text):
        with self.path.open("a") as file:
            file.write(text)

    def monotonic(self):
        return 100 + self.elapsed

    def time(self):
        return self.start + self.elapsed

    def sleep(self, seconds):
        self.elapsed += seconds
        if self.backlog and self.elapsed >= self.due:
            self.write(self.backlog.pop(0))
            self.due = self.elapsed + self.delay

    def status(self):
        return netlink.AuditStatus(1, 1, 1, 0, 8192, 0, len(self.backlog)) if self.tells_backlog else None


def signal_at_once(kernel, monkeypatch, *, is_this_host=True):
    """Return the paths that `tail` reads, and its gaps, if it is told to stop before it has read anything."""
    publisher = mock.MagicMock(checkpoint=None)
    publisher.output.writer.status, publisher.output.is_backed_up = None, False
    config = WatchConfig(read_detection_config((), (), print), ContextFactory(), {"skill"})
    source = sources.FileSource(str(kernel.path), LogFollower(str(kernel.path)), 0.0)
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


@pytest.mark.parametrize(("delay", "tells_backlog"), [(0.05, False), (3, True)])
def test_records_that_were_in_the_kernels_backlog_are_read(tmp_path, monkeypatch, delay, tells_backlog):
    kernel = SlowKernel(tmp_path, delay=delay, tells_backlog=tells_backlog)
    assert signal_at_once(kernel, monkeypatch) == (kernel.paths, [])


def test_a_backlog_that_outlasts_the_limit_is_a_gap(tmp_path, monkeypatch):
    kernel = SlowKernel(tmp_path, delay=10)
    gap = "watching stopped before all queued events were read"
    assert signal_at_once(kernel, monkeypatch) == (kernel.paths[:2], [gap])


def test_what_happens_after_the_signal_does_not_keep_it_reading(tmp_path, monkeypatch):
    kernel = SlowKernel(tmp_path, delay=0.05)
    kernel.log.wait(60)
    kernel.backlog.append(kernel.record_of("/srv/app/later"))
    kernel.backlog.append("".join(kernel.record_of("/srv/app/" + "x" * 4000) for _ in range(2000)))
    kernel.backlog.append(kernel.record_of("/srv/late/never-read"))
    assert signal_at_once(kernel, monkeypatch) == (kernel.paths, [])


@pytest.mark.parametrize(
    "record",
    [
        "type=DAEMON_ROTATE msg=audit({soon:.3f}:9): op=rotate-logs auid=0 pid=1 res=success\n",
        "node=b type=USER_END msg=audit({ahead:.3f}:9): pid=1 uid=0 auid=0 ses=1 msg='res=success'\n",
    ],
    ids=["auditd's own", "from a clock that is ahead"],
)
def test_a_later_record_that_skipped_the_backlog_does_not_end_the_wait(tmp_path, monkeypatch, record):
    kernel = SlowKernel(tmp_path, delay=1)
    kernel.backlog.insert(0, record.format(soon=kernel.start + 0.1, ahead=kernel.start + 60))
    assert signal_at_once(kernel, monkeypatch) == (kernel.paths, [])


def test_a_log_from_elsewhere_is_not_waited_for(tmp_path, monkeypatch):
    assert signal_at_once(SlowKernel(tmp_path, delay=0.05), monkeypatch, is_this_host=False) == ([], [])
