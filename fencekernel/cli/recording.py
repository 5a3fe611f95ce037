"""The options with which `correlate` and `scan` store their results."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from fencekernel.cli.options import collect, option_group
from fencekernel.cli.output import fail, say, show_gaps, warn
from fencekernel.model.errors import FencekernelError, InputError
from fencekernel.model.gap import Gap
from fencekernel.model.sink import Sink
from fencekernel.text.display import plural


def _notify(notice: object) -> None:
    if isinstance(notice, FencekernelError):
        fail(notice)
    elif isinstance(notice, Gap):
        show_gaps([notice])


class RecordOptions:
    """Where to record, if anywhere, and with which key."""

    def __init__(self, record: str | None, key: str | None) -> None:
        if key and not record:
            raise InputError("--key signs what --record stores", hint="add --record DIR")
        self._folder, self._key = record, key
        self.has_failed = False

    @contextmanager
    def sinks(self, source: str) -> Iterator[list[Sink]]:
        if self._folder is None:
            yield []
            return
        from fencekernel.evidence.keys import read_signing_key
        from fencekernel.evidence.recorder import UNLIMITED, Recorder

        key = read_signing_key(self._key) if self._key else None
        recorder = Recorder(
            self._folder, key, UNLIMITED, _notify, source=source, may_repeat=True, is_live=False
        )
        yield [recorder]
        recorder.finish()
        self.has_failed = recorder.has_failed
        repeats = (
            f"; {recorder.repeated_count:,} had been recorded before (remove a folder to record it anew)"
            if recorder.repeated_count
            else ""
        )
        say(f"recorded {plural(recorder.stored_count, 'session')} in {self._folder}{repeats}")
        if key is None:
            warn("with no --key the recording is unsigned, and whoever can write it can rewrite it")


record_options = option_group(
    click.option("--record", metavar="DIR", help="Store each session here, for `search` and `dashboard`."),
    click.option("--key", metavar="FILE", help="Sign what is recorded with this private key."),
    collect("recording", RecordOptions),
)
