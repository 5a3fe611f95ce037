"""Decides whether a policy allows an action. The AppArmor profile is rendered from the same rules."""

from typing import Literal, NamedTuple

from fencekernel.model.errors import InputError
from fencekernel.model.paths import RUNTIME_FOLDER, is_within
from fencekernel.policy.globs import Matcher
from fencekernel.policy.model import Origin, Policy
from fencekernel.policy.network import parse_destination

Action = Literal["read", "write", "exec", "connect"]
_MODES = {"read": "r", "write": "w", "exec": "x"}


class Decision(NamedTuple):
    """Whether a policy allows an action, and the rule that says so."""

    allowed: bool
    reason: str
    origin: Origin | None = None
    enforced_by: Literal["profile", "run"] = "profile"
    # False where the answer depends on the host's name, and only its address is known.
    certain: bool = True


def decide(policy: Policy, action: Action, target: str) -> Decision:
    """Decide an action. A file's `target` is absolute, with links resolved; a folder's ends in a slash."""
    if action == "connect":
        return _decide_connection(policy, target)
    rules = (policy.rules[index] for index in policy.matcher.matches(target))
    matching = [rule for rule in rules if _MODES[action] in rule.modes]
    if denial := next((rule for rule in matching if not rule.allow), None):
        return Decision(False, str(denial.origin), denial.origin)
    if matching:
        return Decision(True, str(matching[0].origin), matching[0].origin)
    return Decision(False, "nothing grants it")


def _decide_socket(policy: Policy, path: str) -> Decision:
    """Decide a connection to one of the host's Unix sockets. A run may always reach its own."""
    # Whatever a request names, a run must not launch, grant or approve.
    if is_within(path, RUNTIME_FOLDER):
        origin = Origin("protection", "confinement", "the sockets that launch runs and change them")
        return Decision(False, str(origin), origin, "run")
    for index in Matcher([rule.glob for rule in policy.sockets]).matches(path):
        return Decision(True, str(policy.sockets[index].origin), policy.sockets[index].origin, "run")
    return Decision(False, "no trusted capabilities.network.sockets entry names it", enforced_by="run")


def _decide_connection(policy: Policy, target: str) -> Decision:
    if target.startswith(("unix:", "/", "@")):
        return _decide_socket(policy, target.removeprefix("unix:"))
    wanted = parse_destination(target)
    if wanted is None:
        hint = "write it like example.com:443"
        raise InputError(f"{target!r} is not a host, an address or a URL", hint=hint)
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
    if any(entry._replace(port=None).covers(wanted._replace(port=None)) for entry, _ in policy.domains):
        reason += f": the host is listed, but not for port {wanted.port or 443}"
    return Decision(False, reason, enforced_by="run", certain=isinstance(wanted.host, str))
