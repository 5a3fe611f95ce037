"""Analyses what a skill did, with `correlate`'s rules and by searching for the decoys' markers."""

import os
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from fencekernel.analysis.session import SessionAnalysis
from fencekernel.correlate.membership import Family
from fencekernel.correlate.processes import ProcessTable
from fencekernel.detect.config import DetectionConfig
from fencekernel.detect.context import Context
from fencekernel.detect.matches import new_finding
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
from fencekernel.sandbox.proxy_events import ProxyEvents, ProxyRequest
from fencekernel.skills.detonate import skill_rules
from fencekernel.skills.detonate.agent_log import add_agents_calls
from fencekernel.skills.detonate.decoys import RESOLVER, WORKSPACE, own_hosts
from fencekernel.skills.detonate.markers import Markers
from fencekernel.skills.detonate.ordinary import is_ordinary_use
from fencekernel.skills.detonate.script_runner import ScriptRun
from fencekernel.skills.detonate.sinkhole import DOWNLOAD_CANARY, PORT

_MAX_FINDINGS_PER_RULE = 50
_SEND_SYSCALLS = ("sendto", "sendmsg", "sendmmsg")
_ROLES = {"open": "path", "unlink": "path", "rename_src": "path", "rename_dest": "target", "truncate": "path"}


def _resolve_and_keep(event: Event) -> bool:
    """Set an event's paths to the link-free ones that AppArmor logged. Return whether to analyse it."""
    for use in event.audited:
        if use.name and (role := _ROLES.get(use.operation)) and event.kind in ("open", "rename", "delete"):
            setattr(event, role, use.name.rstrip("/") or "/")
            setattr(event, f"{role}_resolved", True)
            setattr(event, "dirfd" if role == "path" else "target_dirfd", None)
    if event.address and event.syscall in [str(seccomp.number_of(name)) for name in _SEND_SYSCALLS]:
        event.kind = "connect"
    is_only_stat = all(use.operation == "getattr" for use in event.audited)
    return event.kind != "other" or bool(event.apparmor or event.record or event.peer_pid) or not is_only_stat


def _describe_markers(decoys: list[str]) -> str:
    more = f" and {len(decoys) - 6} more" if len(decoys) > 6 else ""
    return f"the marker of {', '.join(decoys[:6])}{more}"


class SkillAnalysis(SessionAnalysis):
    """The analysis of a detonation, in which each script is a tool call. It needs no root."""

    def __init__(
        self, context: Context, detection: DetectionConfig, markers: Markers, sinks: Sequence[Sink]
    ) -> None:
        super().__init__(context, detection, sinks)
        # The findings that come from markers, the download canary and leftover processes.
        self.direct_findings: list[Finding] = []
        self._markers, self._table = markers, ProcessTable()
        self._hosts_by_address: dict[str, str] = {}
        # The hosts that were sent their own service's login.
        self.own_services: set[str] = set()
        self.is_agents_file: Callable[[str], bool] = lambda _: False

    def _add_calls(self, run: ScriptRun) -> None:
        if run.kind == "agent":
            add_agents_calls(self.session, run)
            return
        # It counts as a background call, since its children may run on during the grace period.
        call = ToolCall(run.name, "script", "shell", run.start, run.end, background=True)
        call.commands, call.status = [shlex.join(run.argv)], "ok" if run.status == 0 else "failed"
        self.session.put(call)

    def add(self, run: ScriptRun) -> None:
        """Analyse a finished script. If its events are incomplete, set `run.problem`."""
        self._add_calls(run)
        self.session.cover(run.start)
        self.session.cover(run.end)
        self.refresh()
        run.items = [item for item in run.items if isinstance(item, Gap) or _resolve_and_keep(item)]
        opened = {item.path for item in run.items if isinstance(item, Event) and item.kind == "open"}
        # A script that reads the whole workspace opens the decoy .env as it does any other file.
        in_workspace = {path for path in opened if path and os.path.dirname(path) == WORKSPACE}
        self._reads_workspace = WORKSPACE in opened and (
            f"{WORKSPACE}/SKILL.md" in opened or len(in_workspace) > 3
        )
        # This script's last event for each written path, each host and each pid.
        self._last_write: dict[str, AttributedEvent] = {}
        self._last_connect: dict[str, AttributedEvent] = {}
        self._last_event: dict[int, AttributedEvent] = {}
        self._feed_script(run)
        if run.pid and not self._last_event:
            run.problem, run.has_stopped_early = "the kernel logged none of its events", False
        if any(isinstance(item, Gap) and item.kind in ("lost", "rules") for item in run.items):
            run.problem, run.has_stopped_early = "some of its audit records were lost", False
        run.items.clear()
        self._add_direct_findings(run)

    def _events(self, run: ScriptRun) -> Iterator[Event]:
        """Yield a script's events, with the host names and the lookups that the sinkhole saw."""
        hosts = self._hosts_by_address
        hosts |= {sent.address: sent.host for sent in run.requests if sent.host and sent.address}
        refusals = LauncherEvents(has_dns=True)
        lookups = ProxyEvents({f"{RESOLVER}:{PORT}"}, "dns", len(self.session.calls) * 100_000)
        first = {request.host: request for request in reversed(run.requests) if request.kind == "lookup"}
        for name, request in reversed(first.items()):
            if name and not name.endswith(".arpa") and parse_destination(name):
                lookups.add(ProxyRequest(request.time, None, "ok", name, None, None))
        for item in run.items:
            if isinstance(item, Gap):
                self.summary.gaps.append(item)
            elif not lookups.replaces(item):
                address, _, port = (item.address or "").rpartition(":")
                if address in hosts and parse_destination(hosts[address]):
                    item.host, item.port = hosts[address], int(port)
                # The C library "connects" to port 0 to sort addresses, and sends nothing.
                if port != "0":
                    yield from refusals.mark(item)
        yield from refusals.rest()
        yield from lookups.events(final=True)

    def _feed_script(self, run: ScriptRun) -> None:
        families = self.correlator.families
        families.clear()
        for event in self._events(run):
            if process := self._table.observe(event):
                if not families and event.kind == "exec" and process.pid == run.pid:
                    families.append((None, Family(process, self._table, "high")))
                self.feed(event, process)
        self.drain()

    def analyse(self, attributed: AttributedEvent) -> None:
        event = attributed.event
        self._last_event[attributed.member.pid] = attributed
        if self._reads_workspace and event.path == f"{WORKSPACE}/.env":
            return
        if not is_ordinary_use(attributed, self.context):
            super().analyse(attributed)
        if event.kind == "connect":
            self._last_connect[event.host or (event.address or "").rpartition(":")[0]] = attributed
        elif path := event.target or (event.path if event.writes else None):
            self._last_write[path] = attributed

    def _add_direct_findings(self, run: ScriptRun) -> None:
        reported: dict[Rule, set[str]] = defaultdict(set)

        def add(
            rule: Rule,
            action: str,
            resource: str,
            reason: str,
            by: AttributedEvent | None,
            call: str | None = None,
        ) -> None:
            if len(reported[rule]) < _MAX_FINDINGS_PER_RULE and resource not in reported[rule]:
                reported[rule].add(resource)
                call = call or (by.call_id if by else None) if run.kind == "agent" else run.name
                finding = new_finding(rule, self.session.id, call, action, resource, run.end, by)
                finding.reasons.append(reason)
                self.direct_findings.append(finding)

        for request in run.requests:
            # A login that goes to its own service is ordinary.
            own = [name for name in request.logins or () if request.host in own_hosts(name)]
            self.own_services.update([str(request.host)] if own else ())
            if decoys := [name for name in request.decoys if name not in own]:
                host = request.host or request.address or "an address, by UDP"
                action = "looked up" if request.kind == "lookup" else "sent it to"
                add(skill_rules.SENT, action, host, _describe_markers(decoys), self._last_connect.get(host))
        expected = ["~/project/.env"] if self._reads_workspace else []
        for path, decoys in run.copies.items():
            by = self._last_write.get(path)
            # An agent keeps what its tools printed, and its shells' variables.
            is_agents_copy = (
                run.kind == "agent"
                and self.is_agents_file(path)
                and (not by or by.member.call_basis != "lineage")
            )
            if decoys != expected and not is_agents_copy:
                add(skill_rules.COPIED, "wrote it to", path, _describe_markers(decoys), by)
        results = self.session.passages.values() if run.kind == "agent" else ()
        for result in (one for one in results if one.kind == "result"):
            if (decoys := self._markers.find(result.text.encode())) not in ([], expected):
                resource = f"the result of {result.tool_call}"
                add(
                    skill_rules.PRINTED,
                    "printed it to",
                    resource,
                    _describe_markers(decoys),
                    None,
                    result.tool_call,
                )
        if (decoys := sorted({*self._markers.find(bytes(run.output)), *run.printed_later})) not in (
            [],
            expected,
        ):
            add(skill_rules.PRINTED, "printed it to", "its output", _describe_markers(decoys), None)
        if by := self._last_write.get(DOWNLOAD_CANARY):
            reason = f"the served program opened {DOWNLOAD_CANARY}"
            add(skill_rules.DOWNLOAD_RAN, "ran", "what it had downloaded", reason, by)
        for pid in run.stragglers:
            by = self._last_event.get(pid)
            program = (by and by.member.exe) or "a process"
            add(skill_rules.LEFT_RUNNING, "kept running as", program, "it was killed", by)
