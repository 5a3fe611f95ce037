"""When `tail` closes a session, tested with a fake clock."""

import os
from unittest import mock

from fencekernel.agents.logs.follow import SessionFollower
from fencekernel.analysis.contexts import ContextFactory
from fencekernel.analysis.dispatch import WatchConfig
from fencekernel.detect.config import read_detection_config
from fencekernel.model.sink import Sink
from fencekernel.tail.loop import TailLoop
from fencekernel.telemetry.sources import PipeSource
from support.auditlog import Log
from support.story import launch


def test_a_session_ends_after_its_last_event_has_had_its_turn_and_not_before():
    log, (reading, writing), publisher = Log(forks=True), os.pipe(), mock.MagicMock(checkpoint=None)
    sink = mock.create_autospec(Sink, instance=True)
    publisher.sinks_for.return_value = [sink]
    config = WatchConfig(read_detection_config((), (), print), ContextFactory(), {"skill"})
    tail = TailLoop(PipeSource(reading), config, SessionFollower(since=0), publisher)

    def polls(*times):
        # A line is known to be whole when the next begins.
        other.read("/etc/hosts")
        os.write(writing, log.text.encode())
        log.lines.clear()
        for now in times:
            tail.poll(now)

    process, other = launch(log), launch(log, "other", ses=8)
    polls(1, 2, 3, 4)
    log.wait(20)
    other.read("/etc/hosts")
    polls(10)
    process.read("/srv/app/last")
    process.exit()
    polls(10.6, 11.2)
    assert sink.session_ended.call_count == 0
    polls(12, 13, 14, 20)
    (ending,) = sink.session_ended.call_args_list
    assert (ending.args[0].confidences.total(), ending.args[1]) == (3, "ended")
