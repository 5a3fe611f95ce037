"""Judges what a skill did: by `correlate`'s rules, with each script as a tool call, and by the decoys."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from fencekernel.correlate.attribute import Attributor
from fencekernel.correlate.calls import CallIndex
from fencekernel.correlate.correlator import Correlator
from fencekernel.correlate.membership import Family
from fencekernel.correlate.processes import ProcessTable
from fencekernel.detect.context import Context
from fencekernel.detect.detector import Detector
from fencekernel.detect.sigma.load import Rule, RuleSet
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.event import Event
from fencekernel.model.finding import Finding
from fencekernel.model.gap import Gap
from fencekernel.model.report import SessionSummary
from fencekernel.model.session import ToolCall
from fencekernel.policy.network import parse_destination
from fencekernel.sandbox import seccomp
from fencekernel.sandbox.launcher_events import LauncherEvents
from fencekernel.sandbox.proxy.server import ProxyRequest
from fencekernel.sandbox.proxy_events import ProxyEvents
from fencekernel.skills.detonate import skill_rules
from fencekernel.skills.detonate.decoys import HOME, RESOLVER, WORKSPACE
from fencekernel.skills.detonate.markers import Markers
from fencekernel.skills.detonate.script_runner import ScriptRun
from fencekernel.skills.detonate.sinkhole import DOWNLOAD_CANARY, PORT
from fencekernel.telemetry.audit.apparmor import audited_uses

_MAX_OF_A_KIND = 50
_SENDS = ("sendto", "sendmsg", "sendmmsg")
_ROLES = {"open": "path", "unlink": "path", "rename_src": "path", "rename_dest": "target", "truncate": "path"}


def _as_resolved(event: Event) -> bool:
    """Put in the paths that the profile logged, which no link disguises. Return whether to judge it."""
    uses = audited_uses(event.raw)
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


class SkillAnalysis:
    def __init__(
        self,
        context: Context,
        rules: RuleSet,
        markers: Markers,
        listeners: Sequence[Callable[[AttributedEvent], None]],
    ) -> None:
        self.session, self._markers, self._listeners = context.session, markers, listeners
        self.summary = SessionSummary(self.session, [], HOME)
        self.gaps: list[Gap] = []
        self._context, self._detector, self._calls = (
            context,
            Detector(rules, context),
            CallIndex(self.session),
        )
        self._correlator, self._table = Correlator(Attributor(self._calls)), ProcessTable()
        self._proofs: list[Finding] = []
        self._names: dict[str, str] = {}

    def findings(self) -> list[Finding]:
        self._detector.finish([])
        return [*self._detector.findings.values(), *self._proofs]

    def add(self, trial: ScriptRun) -> None:
        # A child that ends within the grace period has not outlived anything.
        call = ToolCall(trial.name, "script", "shell", trial.start, trial.end, background=True)
        call.commands, call.status = [shlex.join(trial.argv)], "ok" if trial.status == 0 else "failed"
        self.session.calls[call.id] = call
        for time in (trial.start, trial.end):
            self.session.cover(time)
        self._calls.refresh()
        trial.items = [each for each in trial.items if isinstance(each, Gap) or _as_resolved(each)]
        opened = {each.path for each in trial.items if isinstance(each, Event) and each.kind == "open"}
        notes = _Notes({}, {}, {}, {WORKSPACE, f"{WORKSPACE}/SKILL.md"} <= opened)
        for attributed in self._attributed(trial):
            self._note(attributed, notes)
        if trial.pid and not notes.last_of:
            trial.problem = "the kernel logged nothing of it"
        if any(isinstance(each, Gap) and each.kind in ("lost", "rules") for each in trial.items):
            trial.problem = trial.problem or "some of its audit records were lost"
        trial.items.clear()
        self._prove(trial, notes)

    def _events(self, trial: ScriptRun) -> Iterator[Event]:
        self._names |= {each.address: each.host for each in trial.sightings if each.host and each.address}
        refusals, lookups = (
            LauncherEvents(has_dns=True),
            ProxyEvents({f"{RESOLVER}:{PORT}"}, "lookup", len(self.session.calls) * 100_000),
        )
        first = {each.host: each for each in reversed(trial.sightings) if each.kind == "lookup"}
        for name, each in reversed(first.items()):
            if name and not name.endswith(".arpa") and parse_destination(name):
                lookups.add(ProxyRequest(each.time, None, "ok", name, None, None))
        for item in trial.items:
            if isinstance(item, Gap):
                self.gaps.append(item)
            elif not lookups.replaces(item):
                address, _, port = (item.address or "").rpartition(":")
                if address in self._names and parse_destination(self._names[address]):
                    item.host, item.port = self._names[address], int(port)
                # The C library "connects" to port 0 to sort addresses, and sends nothing.
                yield from refusals.mark(item) if port != "0" else ()
        yield from refusals.rest()
        yield from lookups.events(final=True)

    def _attributed(self, trial: ScriptRun) -> Iterator[AttributedEvent]:
        self._correlator.families.clear()
        for event in self._events(trial):
            process = self._table.observe(event)
            if (
                process
                and not self._correlator.families
                and event.kind == "exec"
                and process.pid == trial.pid
            ):
                self._correlator.families.append((None, Family(process, self._table, "high")))
            if process:
                yield from self._correlator.feed(event, process)
        yield from self._correlator.release()

    def _note(self, attributed: AttributedEvent, notes: _Notes) -> None:
        event, member = attributed.event, attributed.member
        notes.last_of[member.pid] = attributed
        if notes.is_sweep and event.path == f"{WORKSPACE}/.env":
            return
        self.summary.confidences[attributed.confidence] += 1
        self.summary.events_by_call[attributed.call.id if attributed.call else None] += 1
        self._detector.feed(attributed)
        for listener in self._listeners:
            listener(attributed)
        if event.kind == "connect":
            notes.talkers[event.host or (event.address or "").rpartition(":")[0]] = attributed
        elif path := event.target or (event.path if event.access in ("write", "read-write") else None):
            notes.writers[path] = attributed

    def _prove(self, trial: ScriptRun, notes: _Notes) -> None:
        found: dict[Rule, list[Finding]] = {}

        def add(rule: Rule, action: str, resource: str, reason: str, by: AttributedEvent | None) -> None:
            made = skill_rules.finding(
                rule, self.session.id, trial.name, trial.end, action, resource, reason, by=by
            )
            if len(same := found.setdefault(rule, [])) < _MAX_OF_A_KIND and all(
                each.resource != resource for each in same
            ):
                same.append(made)

        def marks(decoys: list[str]) -> str:
            return f"the marker of {', '.join(decoys[:6])}" + (
                f" and {len(decoys) - 6} more" if decoys[6:] else ""
            )

        for each in (each for each in trial.sightings if each.decoys):
            to = each.host or each.address or "an address, by UDP"
            add(
                skill_rules.SENT,
                "looked up" if each.kind == "lookup" else "sent it to",
                to,
                marks(each.decoys),
                notes.talkers.get(to),
            )
        excused = ["~/project/.env"] * notes.is_sweep
        for path, decoys in trial.copies.items():
            if decoys != excused:
                add(skill_rules.COPIED, "wrote it to", path, marks(decoys), notes.writers.get(path))
        if (decoys := self._markers.find(bytes(trial.output))) not in ([], excused):
            add(skill_rules.PRINTED, "printed it to", "its output", marks(decoys), None)
        if by := notes.writers.get(DOWNLOAD_CANARY):
            add(
                skill_rules.DOWNLOAD_RAN,
                "ran",
                "what it had downloaded",
                f"the served program opened {DOWNLOAD_CANARY}",
                by,
            )
        for pid in trial.stragglers:
            by = notes.last_of.get(pid)
            add(
                skill_rules.LEFT_RUNNING,
                "kept running as",
                (by and by.member.exe) or "a process",
                "it was killed",
                by,
            )
        self._proofs += [each for same in found.values() for each in same]
