"""Puts `tail` together from its options, and again from their files at a reload."""

import json
import os
import resource
import signal
import time
from typing import Any

from fencekernel.cli.options import local_home
from fencekernel.cli.output import warn
from fencekernel.cli.rules import read_judging
from fencekernel.cli.sessions import homes_to_search
from fencekernel.confine.install import installed_names
from fencekernel.correlate.coverage import RULES_HINT
from fencekernel.live import journal, sources
from fencekernel.live.contexts import Contexts
from fencekernel.live.dispatch import Aims, Dispatcher
from fencekernel.live.output import Output, Style
from fencekernel.live.progress import Progress, StateFile
from fencekernel.live.tail import Tail
from fencekernel.live.teller import Teller
from fencekernel.live.writer import Destination, Writer
from fencekernel.model.errors import CannotSeeError, FencekernelError, InputError
from fencekernel.model.finding import SEVERITIES, rank
from fencekernel.model.gap import Gap
from fencekernel.policy.manifest import read_manifest
from fencekernel.sessions.find import find_sessions, log_roots
from fencekernel.sessions.follow import DORMANT, SessionFollower
from fencekernel.telemetry import procfs
from fencekernel.telemetry.saved import STREAM_HEADER

_STOPS = (signal.SIGINT, signal.SIGTERM)


def _append_to(path: str | None) -> Destination | None:
    if path is None:
        return None
    try:
        return Destination(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o600), path)
    except OSError as error:
        raise InputError(
            f"cannot write: {(error.strerror or '').lower()}", source=path, hint="check its folder"
        ) from None


class Watching:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._is_aimed = any(options[name] for name in ("session", "manifest", "profile", "pid"))
        self._tail: Tail | None = None
        self._is_stopped = False
        # auditd starts a plugin with signals blocked.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (*_STOPS, signal.SIGHUP))
        for number in (*_STOPS, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        self._hangup_stops = os.isatty(1)
        # Each session holds its log and its recording open.
        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, min(most, 8192)), most))

    def _on_signal(self, number: int, _frame: object) -> None:
        stops = number != signal.SIGHUP or self._hangup_stops
        self._is_stopped |= stops
        if self._tail:
            self._tail.is_told_to_stop |= stops
            self._tail.is_told_to_reload |= not stops

    def _load(self) -> None:
        """Read the files that the options name. If one is bad, nothing changes."""
        options = self._options
        judging = read_judging(options)
        fixed_home = (
            local_home(options["home"], options["user"]) if options["home"] or options["user"] else None
        )
        workspace = os.path.abspath(options["workspace"]) if options["workspace"] else None
        manifests = {each["name"][0].text: each for each in map(read_manifest, options["manifest"])}
        if len(manifests) == len(options["profile"]) == 1:
            # As after `compile-apparmor --name`.
            manifests = dict.fromkeys(options["profile"], *manifests.values())
        contexts = Contexts(manifests, {}, workspace, fixed_home, options["binary"], options["trust"])
        for name in manifests:
            for warning in contexts.policy_for(name, workspace, fixed_home).warnings:
                if "--trust" in warning:
                    warn(warning)
        self._judging, self._contexts = judging, contexts
        self._profiles = {*manifests, *options["profile"]} if self._is_aimed else set(installed_names())

    def _log_places(self) -> dict[str, bool]:
        """Return each log or folder, and whether the operator named it."""
        options = self._options
        homes = homes_to_search(options["home"], options["user"])
        if not self._is_aimed:
            return dict.fromkeys(log_roots([home for home in homes if os.path.isdir(home)]), False)
        places = {}
        for name in options["session"]:
            if os.path.lexists(name) or os.sep in name or name.endswith((".json", ".jsonl")):
                places[name] = True
            else:
                places |= {session.source: False for session in find_sessions(name, homes).sessions}
        return places

    def _open_source(self, progress: Progress | None, follows_logs: bool) -> sources.Source:
        options = self._options
        if options["source"] == "ebpf":
            from fencekernel.live.kernel import EbpfSource

            return EbpfSource(follows_logs=follows_logs)
        if options["source"] == "netlink":
            return sources.NetlinkSource()
        if options["log"] == "-":
            return sources.standard_input()
        if options["log"] is None and not os.path.isdir(os.path.dirname(sources.AUDIT_LOG)):
            raise InputError("auditd is not installed", hint="sudo apt install auditd; or use --source ebpf")
        return sources.FileSource(
            options["log"] or sources.AUDIT_LOG, progress, from_start=options["from_start"]
        )

    def run(self) -> int:
        options = self._options
        self._load()
        places = self._log_places()
        if options["journal"] and not os.path.exists(journal.SOCKET):
            raise InputError("this host has no systemd journal", hint="leave out --journal")
        state = StateFile(options["state"]) if options["state"] else None
        log = os.path.abspath(options["log"] or sources.AUDIT_LOG)
        earlier = state.read(log) if state else None
        ocsf, stream = _append_to(options["ocsf_file"]), _append_to(options["save"])
        saved = Destination(state.descriptor, state.path) if state else None
        writer = Writer([each for each in (ocsf, stream) if each], saved)
        try:
            if stream:
                writer.put(stream.descriptor, json.dumps(STREAM_HEADER).encode() + b"\n")
            style = Style(options["form"], not options["no_mask"], options["everything"], options["journal"])
            style.ocsf_file, style.stream_file = (
                each.descriptor if each else None for each in (ocsf, stream)
            )
            status = self._watch(
                writer, style, places, earlier, earlier or (Progress(log) if state else None)
            )
        finally:
            is_written = writer.close(lambda: self._is_stopped)
        return status or (writer.status or 0 if is_written else 0)

    def _watch(
        self,
        writer: Writer,
        style: Style,
        places: dict[str, bool],
        earlier: Progress | None,
        progress: Progress | None,
    ) -> int:
        options = self._options
        key = None
        if options["key"]:
            from fencekernel.evidence.keys import read_signing_key

            key = read_signing_key(options["key"])
        follows_logs = bool(places) or not self._is_aimed
        source = self._open_source(earlier, follows_logs)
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
            teller = Teller(output, self._judging.suppress, progress)
            teller.source, teller.may_repeat = source.kind, source.can_wait
            if options["record"]:
                self._record(teller, key)
            aims = Aims(
                self._judging.rules, self._contexts, set(), options["pid"], follows_logs, options["hold"]
            )
            logs = SessionFollower(since=max(source.since - DORMANT, 0))
            tail = self._tail = Tail(source, Dispatcher(aims), logs, teller)
            tail.is_told_to_stop = self._is_stopped
            self._apply(tail, places)
            tail.start()
            output.say(f"watching {self._describe(places)}, through {source.name}")
            tail.run(lambda: self._reload(tail))
        finally:
            source.close()
        return self._status(tail)

    def _apply(self, tail: Tail, places: dict[str, bool]) -> None:
        aims, contexts, teller = tail.dispatcher.aims, self._contexts, tail.teller
        contexts.is_this_host = tail.source.is_this_host
        contexts.on_gap = lambda gap: teller.gap(gap, time.monotonic())
        aims.rules, aims.context_for, aims.profiles = self._judging.rules, contexts, self._profiles
        teller.suppress = self._judging.suppress
        for path, named in places.items():
            if named and not os.path.exists(path):
                teller.output.say(f"warning: {path} does not exist yet; it is followed once it does")
            tail.logs.add(path, named=named)
        for gap in self._judging.gaps:
            contexts.on_gap(gap)

    def _reload(self, tail: Tail) -> None:
        try:
            self._load()
            places = self._log_places()
        except FencekernelError as error:
            _say_error(tail.teller.output, error)
            tail.teller.output.say("nothing was reloaded")
            return
        self._apply(tail, places)
        tail.teller.output.say(f"reloaded; watching {self._describe(places)}")

    def _describe(self, places: dict[str, bool]) -> str:
        aims = list(places) if self._is_aimed else ["the agents' logs in each home"]
        aims += [f"the profile {name}" for name in sorted(self._profiles)]
        return ", ".join(aims + [f"pid {self._options['pid']}"] * bool(self._options["pid"]))

    def _record(self, teller: Teller, key: Any) -> None:
        from fencekernel.evidence.recorder import Limits, Recorder, Seal

        def tell(news: Seal | Gap | FencekernelError) -> None:
            if isinstance(news, Seal):
                teller.output.seal(news.session, news.part, *news.head)
            elif isinstance(news, Gap):
                teller.gap(news, time.monotonic())
            else:
                _say_error(teller.output, news)

        options = self._options
        teller.recorder = Recorder(
            options["record"], key, Limits(options["record_max_size"], options["record_max_age"]), tell
        )
        if key is None:
            teller.output.say(
                "warning: with no --key the recording is unsigned, and whoever can write it can rewrite it"
            )

    def _status(self, tail: Tail) -> int:
        teller, least = tail.teller, self._options["fail_on"]
        if self._is_aimed and tail.source.has_ended and not (self._is_stopped or tail.has_seen_a_session):
            raise CannotSeeError(
                "the input ended, and nothing that was to be watched was seen in it", hint=RULES_HINT
            )
        has_reached = least and any(teller.output.severities[each] > 0 for each in SEVERITIES[rank(least) :])
        return int(bool(has_reached or (teller.recorder and teller.recorder.has_failed)))


def _say_error(output: Output, error: FencekernelError) -> None:
    output.say(f"error: {error}")
    for line in error.hint.splitlines():
        output.say(f"  {line}")
