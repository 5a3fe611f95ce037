"""Stores a policy as JSON, so that `tail` checks a session against exactly what its profile was made from."""

import json
from ipaddress import ip_network
from typing import Any

from fencekernel.policy.globs import AnyBut, Either, Glob, Token, Wildcard
from fencekernel.policy.model import Exemption, FileRule, Origin, Policy
from fencekernel.policy.network import Destination
from fencekernel.system.files import MARKER, read_limited, stored_json

FORMAT_VERSION = 1
_PLAIN_KEYS = ("name", "source", "workspace", "home", "binary", "version", "purpose", "runtimes")
_DESTINATION_KEYS = ("domains", "denied_domains", "addresses")


def _glob_to_json(glob: Glob) -> list[Any]:
    """Return a glob as JSON values. Literal bytes are joined into text, one character per byte."""
    parts: list[Any] = []
    for token in glob:
        if isinstance(token, int):
            parts.append((parts.pop() if parts and isinstance(parts[-1], str) else "") + chr(token))
        elif isinstance(token, Wildcard):
            parts.append({"run": token.value})
        elif isinstance(token, AnyBut):
            parts.append({"but": sorted(token.excluded)})
        else:
            parts.append({"either": [_glob_to_json(option) for option in token.options]})
    return parts


def _glob_from_json(parts: list[Any]) -> Glob:
    tokens: list[Token] = []
    for part in parts:
        if isinstance(part, str):
            tokens += part.encode("latin-1")
        elif "either" in part:
            tokens.append(Either(tuple(map(_glob_from_json, part["either"]))))
        else:
            tokens.append(Wildcard(part["run"]) if "run" in part else AnyBut(frozenset(part["but"])))
    return tuple(tokens)


def _destination_to_json(destination: Destination, origin: Origin) -> dict[str, Any]:
    kind = "name" if isinstance(destination.host, str) else "network"
    return {kind: str(destination.host), "port": destination.port, "origin": origin}


def _destination_from_json(item: dict[str, Any]) -> tuple[Destination, Origin]:
    host = item["name"] if "name" in item else ip_network(item["network"])
    return Destination(host, item["port"]), Origin(*item["origin"])


def policy_to_json(policy: Policy) -> dict[str, Any]:
    members = {"schema": FORMAT_VERSION} | {key: getattr(policy, key) for key in (*_PLAIN_KEYS, "network")}
    for key in ("rules", "tool_rules", "sockets"):
        members[key] = [rule._asdict() | {"glob": _glob_to_json(rule.glob)} for rule in getattr(policy, key)]
    members |= {"moved": policy.moved, "cache": policy.cache}
    members["exemptions"] = [exemption._asdict() for exemption in policy.exemptions]
    for key in _DESTINATION_KEYS:
        listed = getattr(policy, key)
        members[key] = listed and [_destination_to_json(*pair) for pair in listed]
    return members


def rule_from_json(item: dict[str, Any]) -> FileRule:
    return FileRule(item["allow"], item["modes"], _glob_from_json(item["glob"]), Origin(*item["origin"]))


def policy_from_json(members: dict[str, Any]) -> Policy:
    policy = Policy(*(members[key] for key in _PLAIN_KEYS[:4]))
    vars(policy).update({key: members[key] for key in _PLAIN_KEYS[4:]})
    policy.network = Origin(*members["network"]) if members["network"] else None
    policy.rules = list(map(rule_from_json, members["rules"]))
    # The first release stored none of these.
    policy.tool_rules = list(map(rule_from_json, members.get("tool_rules", [])))
    policy.sockets = list(map(rule_from_json, members.get("sockets", [])))
    policy.moved, policy.cache = dict(members.get("moved", {})), members.get("cache")
    policy.exemptions = [
        Exemption(**item | {"origin": Origin(*item["origin"])}) for item in members["exemptions"]
    ]
    for key in _DESTINATION_KEYS:
        setattr(policy, key, members[key] and list(map(_destination_from_json, members[key])))
    return policy


def render_policy(policy: Policy) -> str:
    members = json.dumps(policy_to_json(policy))
    return f"{MARKER} To change it, compile and install the manifest again.\n{members}\n"


def read_policy(path: str) -> Policy:
    data = read_limited(path).partition(b"\n")[2]
    hint = "run `compile-apparmor --install` on its manifest again"
    with stored_json(path, data, FORMAT_VERSION, "an installed policy", hint, line=2) as members:
        return policy_from_json(members)
