"""Lists what a run was refused, with the manifest line that would allow each or the protection against it."""

import os
import re

from fencekernel.detect.context import Context
from fencekernel.detect.fields.table import fields_of
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.event import AppArmorRecord, Event
from fencekernel.model.report import Denial
from fencekernel.policy.decide import Action, decide
from fencekernel.policy.model import Policy
from fencekernel.policy.runtimes import all_runtimes
from fencekernel.policy.suggest import LEADS_INWARD, TURN_NETWORK_ON, suggest_grant
from fencekernel.sandbox import seccomp
from fencekernel.sandbox.launcher_events import NO_DNS, NO_ROUTE, NOT_OPENED

MAX_DENIALS = 2000
_PID = re.compile(r"(?<=/proc/)\d+|(?<=/task/)\d+")
_USE_THE_PROXY = "have the program use the proxy that HTTPS_PROXY names; for git, use an https:// remote"
# action, resource, reason, mend, protection
Account = tuple[str, str, str, str | None, str | None]


class DenialLog:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._found: dict[tuple[str, str, str], Denial] = {}
        self.left_out = 0
        self.wants_own_sandbox = False

    def __call__(self) -> list[Denial]:
        # A shell that cannot run a program then tries to read it.
        programs = {each.resource for each in self._found.values() if each.action == "exec"}
        return [
            each for each in self._found.values() if each.action != "read" or each.resource not in programs
        ]

    def add(self, attributed: AttributedEvent, context: Context) -> None:
        event = attributed.event
        verdicts = [each for each in event.apparmor if each.outcome == "denied"]
        accounts = [self._of_launcher(event)] if event.refusal else list(map(self._of_profile, verdicts))
        for action, resource, reason, mend, protection in dict.fromkeys(accounts):
            if known := self._found.get((action, resource, reason)):
                known.count += 1
            elif len(self._found) >= MAX_DENIALS:
                self.left_out += 1
            else:
                is_routine = any(facts["Runtime"] for facts in fields_of(attributed, context))
                self._found[action, resource, reason] = Denial(
                    action,
                    resource,
                    reason,
                    mend,
                    protection,
                    os.path.basename(event.actor.exe or "") or event.actor.comm,
                    attributed.call.id if attributed.call else None,
                    is_routine
                    and mend != self.sandbox_advice
                    and bool(context.habits or not (protection or action == "exec")),
                )

    @property
    def sandbox_advice(self) -> str:
        ways = [way for name in self._policy.runtimes if (way := all_runtimes()[name].own_sandbox)]
        return f"this run is the sandbox, so {' or '.join(ways) or 'turn the inner one off'}"

    def _of_launcher(self, event: Event) -> Account:
        why = str(event.refusal)
        if why == seccomp.USER_NAMESPACES:
            self.wants_own_sandbox = True
            return "call", f"{event.syscall}(CLONE_NEWUSER)", why, self.sandbox_advice, None
        if event.kind != "connect":
            return "call", f"{event.syscall}{'(AF_UNIX)' * (why == seccomp.UNIX_SOCKETS)}", why, None, None
        target = str(event.destination)
        mend: str | None = None
        if why == NO_DNS:
            mend = _USE_THE_PROXY
        elif why == NO_ROUTE:
            mend = f'add "{target}" to capabilities.network.addresses, and pass --trust; or {_USE_THE_PROXY}'
        else:
            # The name may have been allowed, and the address that it led to refused.
            refused = str(event.address) if why.startswith(LEADS_INWARD) else target
            decision = decide(self._policy, "connect", refused)
            if why in (decision.reason, NOT_OPENED) or refused != target:
                mend = suggest_grant(self._policy, decision, "connect", refused)
        return "connect", target, why, mend, None

    def _of_profile(self, verdict: AppArmorRecord) -> Account:
        name, letters = verdict.name or "", set(verdict.denied or "")
        if verdict.family in ("inet", "inet6") and not self._policy.network:
            advice = f"{TURN_NETWORK_ON}, and list its hosts in capabilities.network.domains"
            return "connect", "the network", "the network is off", advice, None
        if (
            not name.startswith("/")
            or verdict.family
            or verdict.operation in ("mount", "umount", "pivotroot")
        ):
            words = (
                name,
                verdict.family,
                verdict.sock_type,
                verdict.capability,
                verdict.signal,
                verdict.peer,
            )
            return (
                verdict.operation or "use",
                " ".join(filter(None, words)),
                "no manifest allows this",
                None,
                None,
            )
        action: Action = "exec" if "x" in letters else "write" if letters & set("wacdkl") else "read"
        signs = filter(None, (all_runtimes()[each].own_sandbox_files for each in self._policy.runtimes))
        if any(re.search(each, name) for each in (r"/bwrap$", *signs)):
            self.wants_own_sandbox = True
            return (
                action,
                name,
                f"it needs a user namespace, and {seccomp.USER_NAMESPACES}",
                self.sandbox_advice,
                None,
            )
        decision, shown = decide(self._policy, action, name), _PID.sub("*", name)
        if decision.allowed:
            why = "only a runtime's own libraries load" if "m" in letters else "the link would widen a grant"
            return "load" if "m" in letters else verdict.operation or action, shown, why, None, None
        is_listing = action == "read" and name.endswith("/")
        mend: str | None = suggest_grant(self._policy, decision, action, name + "." * is_listing)
        is_protected = decision.origin and decision.origin.kind == "protection"
        protection = decision.origin.name if decision.origin and is_protected else None
        return action, shown, decision.reason, _PID.sub("*", mend) if mend else None, protection
