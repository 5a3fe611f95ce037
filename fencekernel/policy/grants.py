"""Adds grants to a policy while it is resolved, and checks that a new one can take effect."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import cast, get_args

from fencekernel.model.errors import InputError
from fencekernel.model.grant import Grant
from fencekernel.policy.decide import Action, decide
from fencekernel.policy.manifest import MAX_ENTRY_LENGTH, Entry
from fencekernel.policy.model import Exemption, Origin, Policy
from fencekernel.policy.network import parse_destination
from fencekernel.policy.path_patterns import expand_pattern, real_path
from fencekernel.policy.suggest import TURN_NETWORK_ON
from fencekernel.text.display import shorten

_FIELDS = {"read": "read", "write": "write", "exec": "execute"}
# These warnings about a grant mean that it would do nothing.
_FATAL = ("untrusted-link", "ineffective-entry", "missing-program")
_HOW_TO_LIFT = "only root can lift a protection, with --trust, for one named file"


def origin_of(grant: Grant) -> Origin:
    return Origin("grant", grant.id, f"{grant.action} {shorten(grant.target, 200)}")


def entries(grants: Sequence[Grant]) -> Iterator[tuple[str, Entry]]:
    """Yield the manifest entries that the grants of files and programs stand for."""
    for grant in grants:
        if grant.action in _FIELDS:
            yield _FIELDS[grant.action], Entry(grant.target, 0, grant.action, grant.id)


def apply(policy: Policy, grants: Sequence[Grant]) -> None:
    """Add what no entry can express: hosts, without narrowing a policy that allows all, and exemptions."""
    policy.once = [grant.id for grant in grants if grant.once]
    for grant in grants:
        if grant.action == "connect" and (destination := parse_destination(grant.target)):
            listed = policy.addresses if grant.trusted else policy.domains
            if listed is not None:
                listed.append((destination, origin_of(grant)))
        elif grant.trusted and grant.by_root:
            path = expand_pattern(grant.target, policy.workspace, policy.home).base
            policy.exemptions.append(Exemption(path, False, grant.action == "write", origin_of(grant)))


def check_form(grant: Grant) -> None:
    """Raise InputError unless a grant is well formed, and its giver may give that kind. It opens no file."""
    action, target = grant.action, grant.target
    if action not in get_args(Action):
        raise InputError(f"{shorten(action, 40)!r} is not an action", hint="use read, write, exec or connect")
    if not 0 < len(target) <= MAX_ENTRY_LENGTH or re.search("[\0-\x1f\x7f\ud800-\udfff]", target):
        raise InputError("the target is empty, too long or not text", hint="? matches any one byte")
    if action == "connect":
        if "/" in target.partition(":")[0][:1] or not (destination := parse_destination(target)):
            hint = "write it like example.com, or example.com:22. A Unix socket needs network.sockets"
            raise InputError(f"{shorten(target, 80)!r} is not a host", hint=hint)
        if not (destination.is_public or grant.trusted):
            raise InputError(f"{target} is not a public host", hint="add --trust")
    elif grant.trusted and not (
        grant.by_root and action != "exec" and re.fullmatch(r"/[^*?]*[^*?/]", target)
    ):
        raise InputError(f"--trust cannot be used for {shorten(target, 200)}", hint=_HOW_TO_LIFT)


def check_effect(policy: Policy, grant: Grant) -> None:
    """Raise InputError if `policy`, which has the grant, still refuses what it names."""
    if grant.action == "connect":
        if not policy.network:
            hint = f"{TURN_NETWORK_ON} in the manifest, and launch again"
            raise InputError("the network is off, and a grant cannot turn it on", hint=hint)
        target = grant.target.removeprefix("*")
        target = f"x{target}" if target[0] == "." else target
    else:
        for warning in policy.warnings:
            if warning.source == f"grant {grant.id}" and warning.code in _FATAL:
                raise InputError(warning.message.partition(", so /usr/bin/")[0], hint="check the target")
        if grant.action == "exec" and "/" not in grant.target:
            return
        place = expand_pattern(grant.target, policy.workspace, policy.home)
        if grant.trusted and (real_path(place.base) != place.base or os.path.isdir(place.base)):
            raise InputError(f"{place.base} is a folder, or is reached through a link", hint=_HOW_TO_LIFT)
        target = place._replace(base=real_path(place.base)).example
        if policy.private_tmp.holds(target):
            hint = "copy it into the workspace; or list it in the manifest, and launch again"
            raise InputError(f"the run has a /tmp of its own, and cannot see the host's {place}", hint=hint)
    decision = decide(policy, cast(Action, grant.action), target)
    if not decision.allowed:
        is_protected = decision.origin and decision.origin.kind == "protection"
        hint = _HOW_TO_LIFT if is_protected else "a grant does not override a denial"
        raise InputError(f"{grant.target} stays refused, by {decision.reason}", hint=hint)
