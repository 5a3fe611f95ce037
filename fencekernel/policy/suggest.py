"""Says which change to a manifest would allow what it refuses."""

import json

from fencekernel.policy.decide import Action, Decision
from fencekernel.policy.model import Policy
from fencekernel.policy.network import WEB_PORTS, Destination, join_host_port, parse_destination

_KEYS = {"read": "filesystem.read", "write": "filesystem.write", "exec": "process.execute"}
TURN_NETWORK_ON = "set capabilities.network.enabled to true"


def _add(entry: str, key: str) -> str:
    return f"add {json.dumps(entry, ensure_ascii=False)} to capabilities.{key}"


def network_entry(destination: Destination) -> str:
    """Return a destination as a manifest would list it."""
    host, port = destination
    name = host if isinstance(host, str) else str(host.network_address)
    if port is None or (port in WEB_PORTS and isinstance(host, str) and destination.is_public):
        return name
    return join_host_port(name, port)


def suggest_grant(policy: Policy, decision: Decision, action: Action, target: str) -> str | None:
    """Return the change that would allow an action, or None if it is allowed or the manifest denies it."""
    if decision.allowed:
        return None
    if decision.origin:
        fix = "grant it, name it in capabilities.filesystem.unprotect, and pass --trust"
        return fix if decision.origin.kind == "protection" else None
    if action != "connect":
        # A pattern cannot escape * or ?, but ? matches both.
        entry = target.replace("*", "?")
        return _add(entry + "**" if entry.endswith("/") else entry, _KEYS[action])
    destination = None if target.startswith(("unix:", "/", "@")) else parse_destination(target)
    if destination is None:
        return None
    if destination.is_public:
        fix = _add(network_entry(destination), "network.domains")
    else:
        fix = _add(network_entry(destination), "network.addresses") + ", and pass --trust"
    return fix if policy.network else f"{TURN_NETWORK_ON}, and {fix}"
