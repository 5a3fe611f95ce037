"""Stores a policy as JSON, so that `tail` checks a session against exactly what its profile was made from."""

import json
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import lru_cache
from ipaddress import ip_network
from itertools import groupby
from typing import Any, cast

from fencekernel.model.paths import RUNTIME_FOLDER
from fencekernel.policy.globs import AnyBut, Either, Glob, Token, Wildcard
from fencekernel.policy.model import AgentPrograms, Exemption, FileRule, Origin, Policy, PrivateTmp
from fencekernel.policy.network import Destination
from fencekernel.system.files import MARKER, read_limited, stored_json

FORMAT_VERSION = 1
INSTALLED_FOLDER = "/etc/fencekernel/installed"
# By the name of a profile: the policy that the kernel enforces now, with its grants.
IN_FORCE_FOLDER = f"{RUNTIME_FOLDER}/in-force"
_WILDCARDS = {wildcard.value: wildcard for wildcard in Wildcard}
_PLAIN_KEYS = ("name", "source", "workspace", "home", "binary", "version", "purpose", "runtimes")
# The first release stored none of these.
_LATER_KEYS = ("moved", "cache", "manifest", "opens_secrets", "git_folders", "once")
_DESTINATION_KEYS = ("domains", "denied_domains", "addresses")


def _glob_to_json(glob: Glob) -> list[Any]:
    """Return a glob as JSON values. Literal bytes are joined into text, one character per byte."""
    parts: list[Any] = []
    for kind, tokens in groupby(glob, type):
        if kind is int:
            parts.append(bytes(cast("Iterable[int]", tokens)).decode("latin-1"))
        else:
            parts += map(_token_to_json, tokens)
    return parts


@lru_cache(maxsize=4096)
def _token_to_json(token: Wildcard | AnyBut | Either) -> dict[str, Any]:
    if isinstance(token, Wildcard):
        return {"run": token.value}
    if isinstance(token, AnyBut):
        return {"but": sorted(token.excluded)}
    return {"either": [_glob_to_json(option) for option in token.options]}


def _glob_from_json(parts: list[Any]) -> Glob:
    tokens: list[Token] = []
    if len(parts) == 1 and isinstance(parts[0], str):
        return tuple(parts[0].encode("latin-1"))
    for part in parts:
        if isinstance(part, str):
            tokens += part.encode("latin-1")
        elif "either" in part:
            tokens.append(Either(tuple(map(_glob_from_json, part["either"]))))
        else:
            tokens.append(_WILDCARDS[part["run"]] if "run" in part else AnyBut(frozenset(part["but"])))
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
    members |= {key: getattr(policy, key) for key in (*_LATER_KEYS, "private_tmp")}
    if programs := policy.agent_programs:
        updated = [(folder, _glob_to_json(glob)) for folder, glob in programs.updated]
        members["agent_programs"] = [*programs[:3], updated, list(map(_glob_to_json, programs.helpers))]
    members["exemptions"] = [exemption._asdict() for exemption in policy.exemptions]
    for key in _DESTINATION_KEYS:
        listed = getattr(policy, key)
        members[key] = listed and [_destination_to_json(*pair) for pair in listed]
    return members


def rule_from_json(item: dict[str, Any]) -> FileRule:
    # Modes are the only part of a rule that enters a profile unescaped.
    if item["modes"].strip("rwklmx"):
        raise ValueError("modes")
    return FileRule(item["allow"], item["modes"], _glob_from_json(item["glob"]), Origin(*item["origin"]))


def policy_from_json(members: dict[str, Any]) -> Policy:
    policy = Policy(*(members[key] for key in _PLAIN_KEYS[:4]))
    vars(policy).update({key: members[key] for key in _PLAIN_KEYS[4:]})
    policy.network = Origin(*members["network"]) if members["network"] else None
    policy.rules = list(map(rule_from_json, members["rules"]))
    # The first release stored none of the next ones.
    policy.tool_rules = list(map(rule_from_json, members.get("tool_rules", [])))
    policy.sockets = list(map(rule_from_json, members.get("sockets", [])))
    vars(policy).update({key: members[key] for key in _LATER_KEYS if key in members})
    policy.private_tmp = PrivateTmp(*map(tuple, members.get("private_tmp", ())))
    if programs := members.get("agent_programs"):
        native, scripts, interpreters, updated, helpers = programs
        updated = [(folder, _glob_from_json(glob)) for folder, glob in updated]
        helpers = list(map(_glob_from_json, helpers))
        policy.agent_programs = AgentPrograms(native, scripts, interpreters, updated, helpers)
    policy.exemptions = [
        Exemption(**item | {"origin": Origin(*item["origin"])}) for item in members["exemptions"]
    ]
    for key in _DESTINATION_KEYS:
        setattr(policy, key, members[key] and list(map(_destination_from_json, members[key])))
    return policy


def render_policy(policy: Policy, **more: object) -> str:
    return render_members(policy_to_json(policy) | more)


def render_members(members: dict[str, Any]) -> str:
    text = json.dumps(members, check_circular=False)
    return f"{MARKER} To change it, compile and install the manifest again.\n{text}\n"


def stored_members(path: str) -> AbstractContextManager[dict[str, Any]]:
    """Read a stored policy as JSON. A key that the block finds missing or malformed is an InputError."""
    data = read_limited(path).partition(b"\n")[2]
    hint = "run `compile-apparmor --install` on its manifest again"
    return stored_json(path, data, FORMAT_VERSION, "an installed policy", hint, line=2)


def read_policy(path: str) -> Policy:
    with stored_members(path) as members:
        return policy_from_json(members)
