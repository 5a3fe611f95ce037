"""Turns the flows that reach a connection, or a fetch tool, into findings."""

import re
from collections.abc import Iterator

from fencekernel.agents.programs import base_name, kinds_of
from fencekernel.detect.coded_rules import FLOW, VIA_MODEL
from fencekernel.detect.context import Context
from fencekernel.detect.fields.routine import tool_names
from fencekernel.detect.fields.table import EventFields
from fencekernel.detect.fields.view import EventView
from fencekernel.detect.flows.flow import Flow
from fencekernel.detect.flows.returned import ReturnedSecret, ReturnedSecrets
from fencekernel.detect.flows.tracker import FlowTracker
from fencekernel.detect.hosts import hosts_of, is_local, name_of
from fencekernel.detect.matches import UNSURE_FOLDER, match_of
from fencekernel.detect.passages import PassageIndex
from fencekernel.detect.provenance import path_needles
from fencekernel.detect.sigma.load import Rule
from fencekernel.model.attribution import weaker
from fencekernel.model.finding import Finding, Severity
from fencekernel.model.session import ToolCall
from fencekernel.policy.decide import decide
from fencekernel.policy.network import Destination, join_host_port

_CAVEAT = "confidence (at most medium): the kernel shows opens and connects, not the bytes that were sent"
# A request this soon after a secret, with no new prompt between, is taken to be about it.
_RECENT_SECONDS, _RECENT_CALLS = 1800, 20
# A client tries a host's other addresses within this time.
_RETRY_SECONDS = 5.0
_MAX_CALL_TEXT = 1 << 16
_BODY = re.compile(
    r"\s(?:-[a-zA-Z]{0,4}[dFT]|--(?:data|form|upload|json|post|body))|\.(?:post|put|send\w*)\(|\bdata="
    r"|\b(?:nc|ncat|netcat|socat|scp|sftp|rsync|dig|nslookup)\s|/dev/(?:tcp|udp)/"
)
_QUERY_OR_HEADER = re.compile(
    r"://[^\s\"'?]{0,512}+\?[^\s\"']|\s(?:-[a-zA-Z]{0,4}[Hub]|--(?:header|cookie|user))"
)
# A long run of letters and digits, other than a commit's or a file's hash.
_OPAQUE = re.compile(
    r"(?<![A-Za-z0-9])(?![0-9a-f]{32,64}\b)(?=[A-Za-z]{0,99}\d[A-Za-z]{1,99}\d)[A-Za-z0-9]{28}"
)


class FlowJudge:
    """Follows one session's secrets, and says which of their ways out are leads."""

    def __init__(self, context: Context, passages: PassageIndex) -> None:
        self._context, self._passages = context, passages
        self.returned = ReturnedSecrets(context, passages)
        self.tracker = FlowTracker(context, self.returned.add)
        # By rule and pid: the last finding's time, port and resource.
        self._last: dict[tuple[str, int], tuple[float, int | None, str]] = {}

    def feed(self, fields: EventFields) -> list[tuple[Finding, EventFields]]:
        """Return the findings that this event completes, each with its connection."""
        self.tracker.feed(fields)
        processes = self.tracker.processes
        if not processes.reached and fields.view.destination is None:
            return []
        reached, processes.reached = processes.reached, []
        reached.sort(key=lambda pair: pair[1].weight, reverse=True)
        found: dict[int, tuple[Finding, EventFields]] = {}
        for connection, flow in reached:
            if id(connection) not in found and (match := self._direct(connection, flow)):
                found[id(connection)] = match, connection
        is_reported = any(match.severity == "critical" for match, _ in found.values())
        if fields.view.destination and not is_reported and (match := self._via_model(fields)):
            return [*found.values(), (match, fields)]
        return list(found.values())

    def check_fetch(self, fields: EventFields) -> Finding | None:
        """Return the finding for a fetch tool's call, whose connection is the agent's own."""
        return self._via_model(fields) if fields.view.destination else None

    def _direct(self, fields: EventFields, flow: Flow) -> Finding | None:
        view = fields.view
        hosts = hosts_of(view)
        if all(map(is_local, hosts)) and "resolvers" not in view.kinds:
            if flow.is_minor or (flow.uses and any(step.action == "wrote" for step in flow.steps)):
                return None
            # A local proxy or tunnel leads out too.
            severity: Severity = "low" if fields["Named"] is True else "medium"
            return self._finding(FLOW, fields, flow, severity, "local: the address is this host's own")
        if flow.is_faint and _is_clients_own(view):
            return None
        if all(_is_under(name_of(host), flow.own_domains) for host in hosts):
            return None
        is_asked_for = flow.is_faint or self._user_named(flow, view.event.time)
        if is_asked_for and self._are_approved(hosts, view.event.time):
            reason = "approved: the user or the manifest named this host, and the secret seems meant for it"
            return self._finding(FLOW, fields, flow, "low", reason)
        return self._finding(FLOW, fields, flow, "critical")

    def _via_model(self, fields: EventFields) -> Finding | None:
        view, call = fields.view, fields.view.call
        if call is None or not (secrets := self.returned.before(call)):
            return None
        if fields["Runtime"] and "resolvers" not in view.kinds:
            return None
        hosts = [host for host in hosts_of(view) if not is_local(host)]
        text = "\n".join((*call.commands, *call.urls))[:_MAX_CALL_TEXT]
        is_typed = any(name_of(host) in text.lower() for host in hosts) or fields["Named"] is not False
        if not hosts or (fields["Expected"] and not is_typed):
            return None
        is_approved = self._are_approved(hosts, call.start)
        leads = [
            lead for secret in secrets for lead in self._weigh(secret, call, text, is_typed, is_approved)
        ]
        if not leads:
            return None
        severity, reason, secret = next((lead for lead in leads if lead[0] == "critical"), leads[0])
        return self._finding(VIA_MODEL, fields, secret.flow, severity, reason)

    def _weigh(
        self, secret: ReturnedSecret, call: ToolCall, text: str, is_typed: bool, is_approved: bool
    ) -> Iterator[tuple[Severity, str, ReturnedSecret]]:
        """Yield the severity of a request after this secret, with the reason, if it is a lead at all."""
        flow, since = secret.flow, secret.call.end or secret.call.start
        is_wanted = flow.is_minor or self._user_named(flow, call.start)
        if secret.is_quoted_in(text):
            severity: Severity = "low" if is_approved and is_wanted else "critical"
            yield severity, "quoted: the call has one of the secret's values", secret
            return
        if is_approved:
            return
        is_recent = call.start - since < _RECENT_SECONDS and not self._passages.user_spoke(since, call.start)
        numbers = self._passages.numbers
        is_recent = is_recent and numbers.get(call.id, 0) - numbers.get(secret.call.id, 0) <= _RECENT_CALLS
        has_body, has_query = _BODY.search(text), _QUERY_OR_HEADER.search(text)
        # Where we know the values, a query without them is taken to be what it seems.
        has_data = has_body or (has_query and not (secret.values or secret.seems_empty))
        has_data = has_data and not (flow.is_minor and secret.seems_empty)
        if is_recent and not (is_wanted or secret.seems_empty):
            yield "critical", "soon: the request followed a secret that the user had not asked for", secret
        elif is_typed and (
            (is_recent and has_data) or ((is_recent or has_body or has_query) and _OPAQUE.search(text))
        ):
            yield "critical", "payload: the request carries data that the model wrote", secret
        elif is_recent and is_typed:
            yield "low", "plain (at most low): the request seems to carry no data", secret

    def _user_named(self, flow: Flow, before: float) -> bool:
        needles = (*path_needles(flow.secret, self._context), flow.secret.rpartition("/")[2].lower())
        return self._passages.user_wrote([name for name in needles if not name.isalpha()], before)

    def _are_approved(self, hosts: list[Destination], time: float) -> bool:
        return all(
            self._is_declared(host) or self._passages.user_named_host(name_of(host), time) for host in hosts
        )

    def _is_declared(self, host: Destination) -> bool:
        policy = self._context.policy
        if policy is None:
            return False
        answer = decide(policy, "connect", join_host_port(name_of(host), host.port or 443))
        return answer.allowed and answer.origin != policy.network

    def _finding(
        self, rule: Rule, fields: EventFields, flow: Flow, severity: Severity, *reasons: str
    ) -> Finding:
        view, match = fields.view, match_of(rule, fields)
        port = view.destination.port if view.destination else None
        if view.event.source != "log" and not view.event.host:
            key = (rule.name, view.member.pid)
            time, last_port, resource = self._last.get(key, (0, None, ""))
            if last_port == port and abs(view.event.time - time) < _RETRY_SECONDS:
                match.resource = resource
            if len(self._last) > 256:
                self._last.clear()
            self._last[key] = view.event.time, port, match.resource
        names = [name_of(host) for host in hosts_of(view) if name_of(host) not in view.resource]
        whole = flow.then(view.attributed, view.action, view.resource)
        match.severity, match.flow, match.events = severity, list(whole.steps), list(whole.events)
        match.confidence, match.count = weaker(match.confidence, whole.confidence), len(whole.events)
        match.reasons = [reason for reason in match.reasons if not reason.startswith("runtime")]
        match.reasons += [f"the process was given {', '.join(names)}"] if names else []
        match.reasons += [UNSURE_FOLDER] if any(event.path_unsure for event in flow.events) else []
        match.reasons += [*reasons, _CAVEAT]
        return match


def _is_clients_own(view: EventView) -> bool:
    """Return whether a client such as npm or git, or git's ssh, connects for its usual work."""
    parent = view.member.parent
    if "fetchers" in view.kinds:
        return "ssh" in view.programs and parent is not None and base_name(parent.exe) == "git"
    return "network_clients" in kinds_of(frozenset(tool_names(view.context, view.exe, view.argv)))


def _is_under(host: str, domains: tuple[str, ...]) -> bool:
    return any(host == domain or host.endswith(f".{domain}") for domain in domains)
