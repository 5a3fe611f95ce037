"""Lists what a run was refused, with the manifest line that would allow it or the protection against it."""

import errno
import json
import os
import re
from collections.abc import Callable
from typing import NamedTuple

from fencekernel.detect.context import Context
from fencekernel.detect.fields.table import fields_of
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.event import USER_NAMESPACES, AppArmorRecord, Event, Refusal
from fencekernel.model.labels import is_tool
from fencekernel.model.report import Denial
from fencekernel.policy.decide import Action, decide
from fencekernel.policy.model import Policy
from fencekernel.policy.runtimes import runtime_for, runtimes_of
from fencekernel.policy.suggest import TURN_NETWORK_ON, suggest_grant

MAX_DENIALS = 2000
_PID = re.compile(r"(?<=/proc/)\d+|(?<=/task/)\d+")
_USE_THE_PROXY = "have the program use the proxy that HTTPS_PROXY names; for ssh, add ssh to runtimes"


class _Explanation(NamedTuple):
    action: str
    resource: str
    reason: str
    fix: str | None = None
    protection: str | None = None
    # The program was starting a sandbox of its own.
    is_inner_sandbox: bool = False


def _is_incidental(denial: Denial, context: Context, attributed: AttributedEvent) -> bool:
    """Return whether programs usually do without what was refused."""
    if attributed.event.syscall == "io_uring_setup":
        return True
    is_minor = bool(context.behaviour) or not (denial.protection or denial.action == "exec")
    return is_minor and any(fields["Runtime"] for fields in fields_of(attributed, context))


class DenialLog:
    """Collects a run's refusals, by the profile and by the launcher, and counts their repeats."""

    def __init__(
        self,
        policy: Policy,
        on_denial: Callable[[Denial, AttributedEvent], None] = lambda *_: None,
        *,
        tries_runtimes: bool = True,
    ) -> None:
        """`on_denial` is told of each refusal that is not incidental, as it is found."""
        self._policy, self._on_denial = policy, on_denial
        self._tries_runtimes = tries_runtimes
        self._runtimes = runtimes_of(policy)
        self._found: dict[tuple[str, str, str], Denial] = {}
        self.left_out = 0
        self.wants_own_sandbox = False

    def denials(self) -> list[Denial]:
        # A shell that cannot run a program then tries to read it.
        found = self._found.values()
        programs = {denial.resource for denial in found if denial.action == "exec"}
        return [denial for denial in found if denial.action != "read" or denial.resource not in programs]

    def add(self, context: Context, attributed: AttributedEvent) -> None:
        event, self._policy = attributed.event, context.policy or self._policy
        if event.refusal:
            explanations = [self._explain_launcher(event, event.refusal)]
        else:
            denied = (record for record in event.apparmor if record.outcome == "denied")
            explanations = [self._explain_profile(record, event.actor.exe) for record in denied]
            explanations += self._explain_hidden(event)
        for action, resource, reason, fix, protection, is_inner_sandbox in dict.fromkeys(explanations):
            self.wants_own_sandbox |= is_inner_sandbox
            known = self._found.get((action, resource, reason))
            if known:
                known.count += 1
                if not known.incidental:
                    self._on_denial(known, attributed)
                    continue
            elif len(self._found) >= MAX_DENIALS:
                self.left_out += 1
                continue
            program = os.path.basename(event.actor.exe or "") or event.actor.comm
            denial = Denial(action, resource, reason, fix, protection, program, attributed.call_id)
            denial.incidental = not is_inner_sandbox and _is_incidental(denial, context, attributed)
            # A refusal that one program does without must not hide the same one of a program that needs it.
            if not (known and denial.incidental):
                denial.count = known.count if known else 1
                self._found[action, resource, reason] = denial
                if not denial.incidental:
                    self._on_denial(denial, attributed)

    @property
    def sandbox_advice(self) -> str:
        ways = [runtime.own_sandbox for runtime in self._runtimes if runtime.own_sandbox]
        return f"this run is the sandbox, so {' or '.join(ways) or 'turn the inner one off'}"

    def _explain_launcher(self, event: Event, refusal: Refusal) -> _Explanation:
        kind, why = refusal
        if kind == "user-namespace":
            call = f"{event.syscall}(CLONE_NEWUSER)"
            return _Explanation("call", call, why, self.sandbox_advice, is_inner_sandbox=True)
        if kind == "git":
            return _Explanation(
                "write", str(event.target or event.path), why, "change it outside the run", "git-config"
            )
        if event.kind != "connect":
            return _Explanation("call", f"{event.syscall}{'(AF_UNIX)' if kind == 'unix-socket' else ''}", why)
        target, fix = str(event.destination), None
        if kind == "no-dns":
            fix = _USE_THE_PROXY
        elif kind == "no-route":
            fix = f'add "{target}" to capabilities.network.addresses, and pass --trust; or {_USE_THE_PROXY}'
        elif kind in ("manifest", "closed-port", "private-address", "unix-socket"):
            refused = str(event.address) if kind == "private-address" else target
            fix = suggest_grant(self._policy, decide(self._policy, "connect", refused), "connect", refused)
        return _Explanation("connect", target, why, fix)

    def _explain_hidden(self, event: Event) -> list[_Explanation]:
        """Explain a file that was not found only because the run's /tmp is its own."""
        path = event.path or ""
        if (
            event.result != -errno.ENOENT
            or not self._policy.private_tmp.holds(path)
            or not os.path.isfile(path)
        ):
            return []
        fix = f"add {json.dumps(path, ensure_ascii=False)} to capabilities.filesystem.read"
        return [_Explanation("read", path, "the run has a /tmp of its own, and this file is the host's", fix)]

    def _explain_profile(self, record: AppArmorRecord, program: str | None) -> _Explanation:
        name, letters = record.name or "", set(record.denied or "")
        if record.family in ("inet", "inet6") and not self._policy.network:
            advice = f"{TURN_NETWORK_ON}, and list its hosts in capabilities.network.domains"
            return _Explanation("connect", "the network", "the network is off", advice)
        if not name.startswith("/") or record.family or record.operation in ("mount", "umount", "pivotroot"):
            return _Explanation(record.operation or "use", record.subject, "no manifest allows this")
        action: Action = "write" if letters & set("wacdkl") else "read"
        if "x" in letters:
            action = "exec"
        sandbox_files = [r"/bwrap$", *filter(None, (runtime.own_sandbox_files for runtime in self._runtimes))]
        if any(re.search(pattern, name) for pattern in sandbox_files):
            why = f"it needs a user namespace, and {USER_NAMESPACES.message}"
            return _Explanation(action, name, why, self.sandbox_advice, is_inner_sandbox=True)
        policy = self._policy.for_tools if is_tool(record.profile) else self._policy
        decision, shown = decide(policy, action, name), _PID.sub("*", name)
        if decision.allowed and "m" in letters:
            return _Explanation("load", shown, "only a runtime's own libraries load", "add build to runtimes")
        if decision.allowed:
            return _Explanation(record.operation or action, shown, "the link would widen a grant")
        fix = suggest_grant(
            self._policy, decision, action, name, program, tries_runtimes=self._tries_runtimes
        )
        if is_tool(record.profile) and (runtime := runtime_for(program or "")) and runtime.agent:
            fix = "launch the agent's program itself: one that a shell or a tool starts has no login"
        origin = decision.origin
        protection = origin.name if origin and origin.kind == "protection" else None
        return _Explanation(action, shown, decision.reason, fix and _PID.sub("*", fix), protection)
