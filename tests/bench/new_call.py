"""Prints the seconds of CPU that `tail --record` spends on a new call, after 500 calls and after 5,000.

The loop is driven with a made-up clock, so that no time spent idle is counted.
"""

import json
import os
import random
import sys
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

from bench.workloads import FullLog, mixed_call
from fencekernel.agents.logs.follow import SessionFollower
from fencekernel.analysis.contexts import ContextFactory
from fencekernel.analysis.dispatch import WatchConfig
from fencekernel.detect.config import read_detection_config
from fencekernel.evidence.recorder import Recorder, Retention
from fencekernel.tail.loop import TailLoop
from fencekernel.telemetry.sources import PipeSource
from support.story import Story

MEASURED_CALLS = 300


def _ignore(*_):
    pass


class Watched:
    """A session that grows call by call, and the loop that follows it."""

    def __init__(self, folder):
        folder.mkdir()
        self.story, self._pick = Story(folder, FullLog(forks=True)), random.Random(1)
        self._path = folder / f"{self.story.session}.jsonl"
        self._path.touch()
        reading, self._pipe = os.pipe()
        recorder = Recorder(
            str(folder / "recorded"), None, Retention(1 << 30, 86400), _ignore, source="bench"
        )
        writer = SimpleNamespace(commit=_ignore)
        output = SimpleNamespace(save=_ignore, draw=_ignore, writer=writer)
        publisher = SimpleNamespace(output=output, sinks_for=lambda _: [recorder], flush=recorder.flush)
        vars(publisher).update(checkpoint=None, open=None, gap=_ignore, announce=_ignore)
        publisher.name_for = lambda name, _position: name
        logs = SessionFollower(since=0)
        logs.add(str(self._path), named=True)
        config = WatchConfig(read_detection_config((), (), print), ContextFactory(), follows_logs=True)
        self.loop = TailLoop(PipeSource(reading), config, logs, publisher)

    def call(self):
        """Make one call, and return the seconds of CPU that the loop spent on it."""
        story, log = self.story, self.story.log
        mixed_call(story, self._pick)
        with self._path.open("a") as file:
            file.writelines(json.dumps(record) + "\n" for record in story.records)
        os.write(self._pipe, log.text.encode())
        story.records.clear()
        log.lines.clear()
        began = time.process_time()
        for moment in (0, 1, 2):
            self.loop.poll(log.time + moment)
        return time.process_time() - began


def main(folder):
    sessions = {before: Watched(folder / f"after-{before}") for before in (500, 5000)}
    for before, watched in sessions.items():
        for _ in range(before):
            watched.call()
    seconds = Counter()
    # They take turns, so that a busy moment of the machine falls on both alike.
    for _ in range(MEASURED_CALLS):
        for before, watched in sessions.items():
            seconds[before] += watched.call()
    for before, watched in sessions.items():
        (live,) = watched.loop.dispatcher.sessions
        assert len(live.summary.events_by_call) > before
        print(seconds[before] / MEASURED_CALLS)


main(Path(sys.argv[1]))
