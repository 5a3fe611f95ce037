"""Puts `tail` together from its options, and runs it."""

import json
import os
import resource
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

from fencekernel.agents.logs.follow import DORMANT, SessionFollower
from fencekernel.analysis.dispatch import Dispatcher, WatchConfig
from fencekernel.correlate.coverage import RULES_HINT
from fencekernel.model.errors import CannotSeeError, FencekernelError, InputError, unwritable
from fencekernel.model.finding import SEVERITIES, rank
from fencekernel.model.gap import Gap
from fencekernel.system import systemd
from fencekernel.system.notify import notify_ready
from fencekernel.tail.checkpoint import Checkpoint, StateFile
from fencekernel.tail.loop import TailLoop
from fencekernel.tail.output import Output, OutputStyle
from fencekernel.tail.publisher import Publisher
from fencekernel.tail.targets import WatchTargets
from fencekernel.tail.writer import OutputFile, OutputProcess
from fencekernel.telemetry import procfs, sources
from fencekernel.telemetry.audit import auditd
from fencekernel.telemetry.audit.reader import no_records
from fencekernel.telemetry.ebpf.saved import STREAM_HEADER
from fencekernel.text.masking import printable

_STOPS = (signal.SIGINT, signal.SIGTERM)


def _append_to(path: str | None) -> OutputFile | None:
    if path is None:
        return None
    try:
        return OutputFile(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o600), path)
    except OSError as error:
        raise unwritable(path, error) from None


class TailService:
    def __init__(self, read_options: Callable[[], dict[str, Any]]) -> None:
        self._tail: TailLoop | None = None
        self._is_stopped, self._stopped_at = False, 0.0
        # auditd starts a plugin with signals blocked.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (*_STOPS, signal.SIGHUP))
        for number in (*_STOPS, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        self._hangup_stops = os.isatty(1)
        # Each session holds its log and its recording open.
        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, min(most, 8192)), most))
        self._read_options, self._options = read_options, read_options()
        self._targets = WatchTargets(self._options)

    def _on_signal(self, number: int, _frame: object) -> None:
        stops = number != signal.SIGHUP or self._hangup_stops
        is_second, self._is_stopped = stops and self._is_stopped, stops or self._is_stopped
        if self._tail:
            # `timeout` and sudo can pass one signal on twice, so a second counts only after a moment.
            self._tail.is_told_to_hurry |= is_second and time.monotonic() > self._stopped_at + 0.3
            self._stopped_at = self._stopped_at if is_second else time.monotonic()
            self._tail.is_told_to_stop |= stops
            self._tail.is_told_to_reload |= not stops

    def _open_source(self, progress: Checkpoint | None) -> sources.Source:
        options = self._options
        if options["source"] == "ebpf":
            from fencekernel.telemetry.ebpf.source import EbpfSource

            return EbpfSource(follows_logs=self._targets.follows_logs)
        if options["source"] == "netlink":
            return sources.NetlinkSource()
        if options["log"] == "-":
            return sources.standard_input()
        if options["log"] is None and not os.path.isdir(os.path.dirname(auditd.log_file())):
            raise InputError("auditd is not installed", hint="sudo apt install auditd; or use --source ebpf")
        return sources.FileSource(
            options["log"] or auditd.log_file(), progress, from_start=options["from_start"]
        )

    def run(self) -> int:
        options = self._options
        if options["journal"] and not os.path.exists(systemd.JOURNAL_SOCKET):
            raise InputError("this host has no systemd journal", hint="leave out --journal")
        state = StateFile(options["state"]) if options["state"] else None
        log = os.path.abspath(options["log"] or auditd.log_file()) if state else ""
        earlier = state.read(log) if state else None
        ocsf, stream = _append_to(options["ocsf_file"]), _append_to(options["save"])
        saved = OutputFile(state.descriptor, state.path) if state else None
        writer = OutputProcess([each for each in (ocsf, stream) if each], saved)
        try:
            if stream:
                writer.put(stream.descriptor, json.dumps(STREAM_HEADER).encode() + b"\n")
            style = OutputStyle(
                options["form"], not options["no_mask"], options["everything"], options["journal"]
            )
            style.ocsf_file, style.stream_file = (
                each.descriptor if each else None for each in (ocsf, stream)
            )
            status = self._watch(writer, style, earlier, earlier or (Checkpoint(log) if state else None))
        finally:
            is_written = writer.close(lambda: self._is_stopped)
        return status or (writer.status or 0 if is_written else 0)

    def _watch(
        self,
        writer: OutputProcess,
        style: OutputStyle,
        earlier: Checkpoint | None,
        progress: Checkpoint | None,
    ) -> int:
        options = self._options
        key = None
        if options["key"]:
            from fencekernel.evidence.keys import read_signing_key

            key = read_signing_key(options["key"])
        targets = self._targets
        source = self._open_source(earlier)
        try:
            if (
                options["pid"]
                and source.is_this_host
                and source.since
                and not earlier
                and not procfs.is_alive(options["pid"])
            ):
                raise CannotSeeError(f"there is no process {options['pid']}", hint="check --pid")
            output = Output(writer, style, source.name, may_drop=not source.can_wait)
            teller = Publisher(output, targets.judging.suppress, progress)
            teller.source, teller.may_repeat = source.kind, source.can_wait
            if options["record"]:
                self._record(teller, key)
            aims = WatchConfig(
                targets.judging.rules,
                targets.contexts,
                set(),
                options["pid"],
                targets.follows_logs,
                options["hold"],
            )
            logs = SessionFollower(since=max(source.since - DORMANT, 0))
            tail = self._tail = TailLoop(source, Dispatcher(aims), logs, teller)
            tail.is_told_to_stop = self._is_stopped
            self._apply(tail)
            tail.start()
            self._announce(tail)
            tail.run(lambda: self._reload(tail))
        finally:
            source.close()
        return self._status(tail)

    def _apply(self, tail: TailLoop) -> None:
        targets, aims, teller = self._targets, tail.dispatcher.aims, tail.teller
        targets.contexts.is_this_host = tail.source.is_this_host
        targets.contexts.on_gap = lambda gap: teller.gap(gap, time.monotonic())
        aims.rules, aims.context_for, aims.profiles = (
            targets.judging.rules,
            targets.contexts,
            targets.profiles,
        )
        teller.suppress, tail.new_log_roots = targets.judging.suppress, targets.new_log_roots
        for path, named in targets.logs.items():
            if named and not os.path.exists(path):
                teller.output.say(f"warning: {path} does not exist yet; it is followed once it does")
            tail.logs.add(path, named=named)
        for gap in targets.gaps:
            targets.contexts.on_gap(gap)

    def _reload(self, tail: TailLoop) -> None:
        try:
            targets = WatchTargets(self._read_options())
        except (FencekernelError, click.UsageError) as error:
            _say_error(
                tail.teller.output,
                error if isinstance(error, FencekernelError) else InputError(error.message),
            )
            tail.teller.output.say("nothing was reloaded")
            return
        before, self._targets = self._targets, targets
        for path in before.logs.keys() - targets.logs.keys():
            tail.logs.remove(path)
        # Only then, since a correlation that is half way is forgotten.
        for watch in tail.dispatcher.watches if targets.rule_texts != before.rule_texts else ():
            watch.detector.use(targets.judging.rules)
        self._apply(tail)
        self._announce(tail, "reloaded; ")

    def _announce(self, tail: TailLoop, start: str = "") -> None:
        text = f"watching {self._targets}, through {tail.source.name}"
        tail.teller.output.say(start + text)
        notify_ready(printable(text))

    def _record(self, teller: Publisher, key: Any) -> None:
        from fencekernel.evidence.recorder import Recorder, Retention, Seal

        def tell(news: Seal | Gap | FencekernelError) -> None:
            if isinstance(news, Seal):
                teller.output.seal(news.session, news.chain, news.part, *news.head)
            elif isinstance(news, Gap):
                teller.gap(news, time.monotonic())
            else:
                _say_error(teller.output, news)

        options = self._options
        teller.recorder = Recorder(
            options["record"], key, Retention(options["record_max_size"], options["record_max_age"]), tell
        )
        if key is None:
            teller.output.say(
                "warning: with no --key the recording is unsigned, and whoever can write it can rewrite it"
            )

    def _status(self, tail: TailLoop) -> int:
        teller, least = tail.teller, self._options["fail_on"]
        has_run_out = tail.source.has_ended and tail.source.can_wait and not self._is_stopped
        if has_run_out and tail.dispatcher.first_time is None:
            raise no_records(tail.source.name, empty=not tail.source.unfinished)
        if has_run_out and not tail.has_seen_a_session:
            raise CannotSeeError(
                "the input ended, and nothing that was to be watched was seen in it", hint=RULES_HINT
            )
        has_reached = least and any(teller.output.severities[each] > 0 for each in SEVERITIES[rank(least) :])
        return int(bool(has_reached or (teller.recorder and teller.recorder.has_failed)))


def _say_error(output: Output, error: FencekernelError) -> None:
    output.say(f"error: {error}")
    for line in error.hint.splitlines():
        output.say(f"  {line}")
