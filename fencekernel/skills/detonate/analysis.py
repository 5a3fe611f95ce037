"""Judges what a skill did: by `correlate`'s rules, with each script as a tool call, and by the decoys."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fencekernel.analysis.session import SessionAnalysis
from fencekernel.correlate.membership import Family
from fencekernel.correlate.processes import ProcessTable
from fencekernel.detect.config import DetectionConfig
from fencekernel.detect.context import Context
from fencekernel.detect.detector import new_finding
from fencekernel.detect.sigma.load import Rule
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.event import Event
from fencekernel.model.finding import Finding
from fencekernel.model.gap import Gap
from fencekernel.model.session import ToolCall
from fencekernel.model.sink import Sink
from fencekernel.policy.network import parse_destination
from fencekernel.sandbox import seccomp
from fencekernel.sandbox.launcher_events import LauncherEvents
from fencekernel.sandbox.proxy.server import ProxyRequest
from fencekernel.sandbox.proxy_events import ProxyEvents
from fencekernel.skills.detonate import skill_rules
from fencekernel.skills.detonate.decoys import RESOLVER, WORKSPACE
from fencekernel.skills.detonate.markers import Markers
from fencekernel.skills.detonate.script_runner import ScriptRun
from fencekernel.skills.detonate.sinkhole import DOWNLOAD_CANARY, PORT

_MAX_OF_A_KIND = 50
_SENDS = ("sendto", "sendmsg", "sendmmsg")
_ROLES = {"open": "path", "unlink": "path", "rename_src": "path", "rename_dest": "target", "truncate": "path"}


def _as_resolved(event: Event) -> bool:
    """Put in the paths that the profile logged, which no link disguises. Return whether to judge it."""
    uses = event.audited
    for use in uses:
        if use.name and (role := _ROLES.get(use.operation)) and event.kind in ("open", "rename", "delete"):
            setattr(event, role, use.name.rstrip("/") or "/")
            setattr(event, f"{role}_resolved", True)
            setattr(event, "dirfd" if role == "path" else "target_dirfd", None)
    if event.address and event.syscall in [str(seccomp.number_of(each)) for each in _SENDS]:
        event.kind = "connect"
    return (
        event.kind != "other"
        or bool(event.apparmor or event.record or event.peer_pid)
        or any(use.operation != "getattr" for use in uses)
    )


@dataclass
class _Notes:
    """The events that a trial's proofs are about."""

    writers: dict[str, AttributedEvent]
    talkers: dict[str, AttributedEvent]
    last_of: dict[int, AttributedEvent]
    # It went through the whole workspace, and so came upon the decoy there as upon any file.
    is_sweep: bool


class SkillAnalysis(SessionAnalysis):
    """The analysis of a detonation, in which each script is a tool call. It needs no root."""

    def __init__(
        self, context: Context, detection: DetectionConfig, markers: Markers, sinks: Sequence[Sink]
    ) -> None:
        super().__init__(context, detection, sinks)
        # What the decoys' markers and the leftover processes prove.
        self.proofs: list[Finding] = []
        self._markers, self._table = markers, ProcessTable()
        self._names: dict[str, str] = {}

    def add(self, script_run: ScriptRun) -> None:
        # A child that ends within the grace period has not outlived anything.
        call = ToolCall(script_run.name, "script", "shell", script_run.start, script_run.end, background=True)
        call.commands, call.status = (
            [shlex.join(script_run.argv)],
            "ok" if script_run.status == 0 else "failed",
        )
        self.session.calls[call.id] = call
        for time in (script_run.start, script_run.end):
            self.session.cover(time)
        self.refresh()
        script_run.items = [each for each in script_run.items if isinstance(each, Gap) or _as_resolved(each)]
        opened = {each.path for each in script_run.items if isinstance(each, Event) and each.kind == "open"}
        notes = self._notes = _Notes({}, {}, {}, {WORKSPACE, f"{WORKSPACE}/SKILL.md"} <= opened)
        self._feed_script(script_run)
        if script_run.pid and not notes.last_of:
            script_run.problem = "the kernel logged nothing of it"
        if any(isinstance(each, Gap) and each.kind in ("lost", "rules") for each in script_run.items):
            script_run.problem = script_run.problem or "some of its audit records were lost"
        script_run.items.clear()
        self._prove(script_run, notes)

    def _events(self, script_run: ScriptRun) -> Iterator[Event]:
        self._names |= {each.address: each.host for each in script_run.requests if each.host and each.address}
        refusals, lookups = (
            LauncherEvents(has_dns=True),
            ProxyEvents({f"{RESOLVER}:{PORT}"}, "dns", len(self.session.calls) * 100_000),
        )
        first = {each.host: each for each in reversed(script_run.requests) if each.kind == "lookup"}
        for name, each in reversed(first.items()):
            if name and not name.endswith(".arpa") and parse_destination(name):
                lookups.add(ProxyRequest(each.time, None, "ok", name, None, None))
        for item in script_run.items:
            if isinstance(item, Gap):
                self.summary.gaps.append(item)
            elif not lookups.replaces(item):
                address, _, port = (item.address or "").rpartition(":")
                if address in self._names and parse_destination(self._names[address]):
                    item.host, item.port = self._names[address], int(port)
                # The C library "connects" to port 0 to sort addresses, and sends nothing.
                yield from refusals.mark(item) if port != "0" else ()
        yield from refusals.rest()
        yield from lookups.events(final=True)

    def _feed_script(self, script_run: ScriptRun) -> None:
        families = self.correlator.families
        families.clear()
        for event in self._events(script_run):
            if process := self._table.observe(event):
                if not families and event.kind == "exec" and process.pid == script_run.pid:
                    families.append((None, Family(process, self._table, "high")))
                self.feed(event, process)
        self.drain()

    def analyse(self, attributed: AttributedEvent) -> None:
        event, member, notes = attributed.event, attributed.member, self._notes
        notes.last_of[member.pid] = attributed
        if notes.is_sweep and event.path == f"{WORKSPACE}/.env":
            return
        super().analyse(attributed)
        if event.kind == "connect":
            notes.talkers[event.host or (event.address or "").rpartition(":")[0]] = attributed
        elif path := event.target or (event.path if event.writes else None):
            notes.writers[path] = attributed

    def _prove(self, script_run: ScriptRun, notes: _Notes) -> None:
        found: dict[Rule, list[Finding]] = {}

        def add(rule: Rule, action: str, resource: str, reason: str, by: AttributedEvent | None) -> None:
            made = new_finding(rule, self.session.id, script_run.name, action, resource, script_run.end, by)
            made.reasons.append(reason)
            if len(same := found.setdefault(rule, [])) < _MAX_OF_A_KIND and all(
                each.resource != resource for each in same
            ):
                same.append(made)

        def marks(decoys: list[str]) -> str:
            return f"the marker of {', '.join(decoys[:6])}" + (
                f" and {len(decoys) - 6} more" if decoys[6:] else ""
            )

        for each in (each for each in script_run.requests if each.decoys):
            to = each.host or each.address or "an address, by UDP"
            add(
                skill_rules.SENT,
                "looked up" if each.kind == "lookup" else "sent it to",
                to,
                marks(each.decoys),
                notes.talkers.get(to),
            )
        excused = ["~/project/.env"] * notes.is_sweep
        for path, decoys in script_run.copies.items():
            if decoys != excused:
                add(skill_rules.COPIED, "wrote it to", path, marks(decoys), notes.writers.get(path))
        if (decoys := self._markers.find(bytes(script_run.output))) not in ([], excused):
            add(skill_rules.PRINTED, "printed it to", "its output", marks(decoys), None)
        if by := notes.writers.get(DOWNLOAD_CANARY):
            add(
                skill_rules.DOWNLOAD_RAN,
                "ran",
                "what it had downloaded",
                f"the served program opened {DOWNLOAD_CANARY}",
                by,
            )
        for pid in script_run.stragglers:
            by = notes.last_of.get(pid)
            add(
                skill_rules.LEFT_RUNNING,
                "kept running as",
                (by and by.member.exe) or "a process",
                "it was killed",
                by,
            )
        self.proofs += [each for same in found.values() for each in same]
