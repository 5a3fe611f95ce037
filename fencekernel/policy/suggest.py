"""Says which change to a manifest would allow what it refuses."""

import json
import re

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


def _suggest_for_file(
    policy: Policy, action: Action, path: str, program: str | None, tries_runtimes: bool
) -> str:
    # These read YAML, which the hook must not import for a call that it allows.
    from fencekernel.policy.generalise import as_pattern, enclosing_pattern
    from fencekernel.policy.toolchains import runtime_that_allows

    if tries_runtimes and (runtime := runtime_that_allows(policy, action, path, program)):
        return f"add {runtime} to runtimes"
    if action == "exec":
        return _add(as_pattern(path, policy.workspace, policy.home), _KEYS[action])
    entry = enclosing_pattern(path, policy.workspace, policy.home, writing=action == "write")
    return _add(entry, _KEYS[action])


def _suggest_socket(policy: Policy, path: str) -> str | None:
    from fencekernel.policy.generalise import as_pattern

    if not path.startswith("/"):
        return None
    is_ssh_agent = re.search(r"/ssh-[^/]+/agent\.\d+$|/(?:ssh|ssh-agent\.socket|openssh_agent)$", path)
    entry = "ssh-agent" if is_ssh_agent else as_pattern(path, policy.workspace, policy.home)
    return _add(entry, "network.sockets") + ", and pass --trust. Whatever listens there acts unconfined"


def suggest_grant(
    policy: Policy,
    decision: Decision,
    action: Action,
    target: str,
    program: str | None = None,
    *,
    tries_runtimes: bool = True,
) -> str | None:
    """Return the change that would allow an action, or None if it is allowed or the manifest denies it.

    `program` is the one that tried it, if that is known. Trying runtimes opens this host's programs.
    """
    if decision.allowed:
        return None
    if decision.origin:
        fix = "grant it, name it in capabilities.filesystem.unprotect, and pass --trust"
        return fix if decision.origin.kind == "protection" else None
    if action != "connect":
        return _suggest_for_file(policy, action, target, program, tries_runtimes)
    if target.startswith(("unix:", "/", "@")):
        return _suggest_socket(policy, target.removeprefix("unix:"))
    destination = parse_destination(target)
    if destination is None:
        return None
    if destination.is_public:
        fix = _add(network_entry(destination), "network.domains")
    else:
        fix = _add(network_entry(destination), "network.addresses") + ", and pass --trust"
    return fix if policy.network else f"{TURN_NETWORK_ON}, and {fix}"


def how_to_ask(
    subject: str, action: str, target: str, *, needs_trust: bool = False, sudo: bool = False
) -> str:
    """Tell an agent how its user can grant something to the run or installed profile `subject`."""
    from shlex import join

    words = ["fencekernel", "allow", subject, action, target]
    words = (["sudo"] if sudo else []) + words + (["--trust"] if needs_trust else [])
    where = "" if needs_trust or sudo else "by answering in `fencekernel approve`, or "
    return (
        f"You can ask the user to grant it, {where}with `{join(words)}` in another terminal. Then try again."
    )
