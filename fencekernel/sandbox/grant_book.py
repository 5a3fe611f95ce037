"""Gives and ends the grants of one profile, and keeps the kernel, the store and the audit log in step."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import suppress

from fencekernel.model.errors import InputError
from fencekernel.model.grant import Grant
from fencekernel.model.json_values import JsonObject
from fencekernel.policy.grants import check_effect, check_form
from fencekernel.policy.model import Policy
from fencekernel.policy.storage import render_policy
from fencekernel.sandbox import registry
from fencekernel.sandbox.registry import ProfileState
from fencekernel.telemetry.audit import netlink, notices
from fencekernel.text.display import printable, shorten
from fencekernel.text.masking import mask

MAX_ACTIVE, _MAX_ENDED, _MAX_REASON = 100, 200, 200


def log_notice(notice: JsonObject) -> None:
    with suppress(OSError), netlink.new_socket() as link:
        netlink.send_message(link, notices.encode(notice))


def log_change(state: ProfileState, grant: Grant) -> None:
    about = {"kind": "grant", "label": state.label, "run": state.run and state.run.id}
    log_notice(about | grant._asdict() | {"target": mask(grant.target), "policy": state.policy or None})


def new_grant(action: str, target: str, reason: str, by: str, ttl: float | None) -> Grant:
    now, reason = time.time(), shorten(printable(mask(reason[:2000])), _MAX_REASON) or "no reason given"
    return Grant(os.urandom(4).hex(), action, target, reason, by, now, None if ttl is None else now + ttl)


class GrantBook(ABC):
    """One profile's grants. Each change resolves the manifest anew, as it was when the profile was made."""

    def __init__(self, state: ProfileState, base: Policy, in_force: Policy) -> None:
        self.state, self.base, self.policy = state, base, in_force

    @abstractmethod
    def _resolve(self, grants: Sequence[Grant], new: Grant | None) -> Policy:
        """Return the policy with `grants`. `new` is the one among them that is being given."""

    @abstractmethod
    def _load(self, policy: Policy) -> None:
        """Replace the profile in the kernel."""

    def give(self, grant: Grant) -> Grant:
        """Return the grant as it is stored. For a run, its time counts from when the kernel has it."""
        check_form(grant)
        if len(self.state.active) >= MAX_ACTIVE:
            raise InputError(f"there are {MAX_ACTIVE} grants already", hint="revoke some, and grant a folder")
        before, state = self.policy, self.state
        self._enforce(self._with([*state.active, grant], grant))
        # An installed profile's timer is set already.
        if grant.expires and state.run:
            grant = grant._replace(expires=grant.expires + max(time.time() - grant.given, 0))
        if grant.action == "write" and grant.target not in state.written:
            state.written.append(grant.target)
        try:
            self._record([grant])
        except OSError:
            # A grant that is not in the store would never be ended.
            self._enforce(before)
            self._record([grant._replace(status="dropped")])
            raise
        return grant

    def end(self, ids: Collection[str], status: str) -> None:
        """End these grants. If the others cannot be resolved any more, they are dropped too."""
        ended = [grant._replace(status=status) for grant in self.state.active if grant.id in ids]
        if not ended:
            return
        kept = [grant for grant in self.state.active if grant.id not in ids]
        try:
            self._enforce(self._with(kept, None) if kept else self.base)
        except Exception:
            # The agent has a hand in what is resolved, and no failure may keep a grant alive.
            self._enforce(self.base)
            ended += (grant._replace(status="dropped") for grant in kept)
        self._record(ended)

    def expire(self) -> None:
        now = time.time()
        self.end([grant.id for grant in self.state.active if (grant.expires or now + 1) <= now], "expired")

    def _with(self, grants: Sequence[Grant], new: Grant | None) -> Policy:
        policy, base = self._resolve(grants, new), self.base
        if (policy.workspace, policy.home, policy.cache) != (base.workspace, base.home, base.cache):
            message = "the workspace, the home or the cache now leads somewhere else"
            raise InputError(message, source=base.workspace, hint="look for a planted link, and start again")
        if new:
            check_effect(policy, new)
        return policy

    def _enforce(self, policy: Policy) -> None:
        before = self.policy
        if (policy.rules, policy.tool_rules) != (before.rules, before.tool_rules):
            self._load(policy)
        self.policy = policy

    def _record(self, changed: list[Grant]) -> None:
        state = self.state
        grants = list({grant.id: grant for grant in (*state.grants, *changed)}.values())
        forgotten = [grant for grant in grants if not grant.is_active][:-_MAX_ENDED]
        state.grants = [grant for grant in grants if grant not in forgotten]
        try:
            digest = registry.publish(
                state.label, render_policy(self.policy), state.run.uid if state.run else None
            )
            state.policy = digest if state.active else ""
            state.save()
        finally:
            for grant in changed:
                log_change(state, grant)
