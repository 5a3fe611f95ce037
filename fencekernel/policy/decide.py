"""The one place that answers "may it?". The profile is a rendering of the same rules."""

from typing import Literal, NamedTuple

from fencekernel.model.errors import InputError
from fencekernel.policy.model import Origin, Policy
from fencekernel.policy.network import parse_destination

Action = Literal["read", "write", "exec", "connect"]
_MODES = {"read": "r", "write": "w", "exec": "x"}


class Decision(NamedTuple):
    allowed: bool
    reason: str
    origin: Origin | None = None
    enforced_by: Literal["profile", "run"] = "profile"
    # False where the answer turns on the host's name, and only its address is known.
    certain: bool = True


def decide(policy: Policy, action: Action, target: str) -> Decision:
    """A file's `target` is absolute, with links resolved, and ends in a slash if it is a directory."""
    if action == "connect":
        return _decide_connection(policy, target)
    matching = [
        rule
        for index in policy.matcher.matches(target)
        if _MODES[action] in (rule := policy.rules[index]).modes
    ]
    if denial := next((rule for rule in matching if not rule.allow), None):
        return Decision(False, str(denial.origin), denial.origin)
    if matching:
        return Decision(True, str(matching[0].origin), matching[0].origin)
    return Decision(False, "nothing grants it")


def _decide_connection(policy: Policy, target: str) -> Decision:
    if target.startswith(("unix:", "/", "@")):
        return Decision(False, "a manifest grants no Unix socket", enforced_by="run")
    wanted = parse_destination(target)
    if wanted is None:
        raise InputError(
            f"{target!r} is not a host, an address or a URL", hint="write it like example.com:443"
        )
    if policy.network is None:
        return Decision(False, "capabilities.network.enabled is not true")
    for destination, origin in policy.denied_domains:
        if destination.covers(wanted._replace(port=destination.port)):
            return Decision(False, str(origin), origin, "run")
    for destination, origin in policy.addresses + (policy.domains or [] if wanted.is_public else []):
        if destination.covers(wanted):
            return Decision(True, str(origin), origin, "run")
    if not wanted.is_public:
        reason = "it is not a public address, and no trusted capabilities.network.addresses entry covers it"
        return Decision(False, reason, enforced_by="run")
    if policy.domains is None:
        return Decision(True, str(policy.network), policy.network)
    reason = "no entry in capabilities.network.domains covers it"
    return Decision(False, reason, enforced_by="run", certain=isinstance(wanted.host, str))
