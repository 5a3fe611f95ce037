"""A resolved policy that answers quickly: it is kept between calls, and only rules near a path are read."""

import hashlib
import json
import os
import time
from contextlib import suppress
from typing import Any

from fencekernel import __version__
from fencekernel.model.json_values import JsonObject
from fencekernel.model.paths import STATE_HINT
from fencekernel.policy import globs
from fencekernel.policy.decide import Action, Decision, decide
from fencekernel.policy.model import FileRule, Policy
from fencekernel.policy.options import ResolveOptions
from fencekernel.policy.storage import policy_from_json, policy_to_json, rule_from_json
from fencekernel.system.files import read_limited, replace_file, writing

# A policy rests on the host's programs and links too, so it is made anew after this many seconds.
LIFETIME = 60.0
_MAX_MANIFEST_BYTES = 1 << 20


class IndexedPolicy:
    def __init__(self, members: dict[str, Any]) -> None:
        # It has no file rules.
        self.policy = policy_from_json(members | {"rules": []})
        self.opens_secrets = bool(members["opens_secrets"])
        self._rules = [(tuple(each["starts"]), each) for each in members["rules"]]
        self._read: dict[int, FileRule] = {}
        self._narrowed: dict[tuple[int, ...], Policy] = {}

    def decide(self, action: Action, target: str) -> Decision:
        near = tuple(
            index
            for index, (starts, each) in enumerate(self._rules)
            if target.startswith(starts) and all(text in target for text in each["texts"])
        )
        if near not in self._narrowed:
            self._read |= {
                index: rule_from_json(self._rules[index][1]) for index in near if index not in self._read
            }
            self._narrowed[near] = self.policy.with_rules([self._read[index] for index in near])
        return decide(self._narrowed[near], action, target)


def members_for(policy: Policy, *, opens_secrets: bool = False) -> dict[str, Any]:
    members = policy_to_json(policy)
    members["opens_secrets"] = opens_secrets
    for rule, each in zip(policy.rules, members["rules"], strict=True):
        # A start may end inside a character.
        each["starts"] = [
            os.fsencode(start).decode(errors="replace").partition("\ufffd")[0]
            for start in globs.starts(rule.glob)
        ]
        each["texts"] = [part for part in each["glob"] if isinstance(part, str) and part.isascii()]
    return members


def resolve_members(path: str, options: ResolveOptions) -> JsonObject:
    """Resolve a manifest to what `IndexedPolicy` takes."""
    from fencekernel.policy.manifest import read_manifest
    from fencekernel.policy.resolve import resolve

    manifest = read_manifest(path)
    policy = resolve(manifest, options._replace(lists_secrets=False))
    return members_for(
        policy, opens_secrets=bool(manifest["secrets"] and (options.trust or manifest.operators_own))
    )


def cached_policy(manifest: str, options: ResolveOptions, state: str) -> IndexedPolicy:
    version = hashlib.sha256(read_limited(manifest, _MAX_MANIFEST_BYTES + 1)).hexdigest()
    path = (
        f"{state}/.cache/{hashlib.sha256(ascii((__version__, manifest, *options)).encode()).hexdigest()[:32]}"
    )
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError), open(path, "rb") as file:
        members = json.load(file)
        if members["manifest"] == version and 0 <= time.time() - members["made"] < LIFETIME:
            return IndexedPolicy(members)
    members = resolve_members(manifest, options) | {"manifest": version, "made": time.time()}
    save_state(path, members)
    return IndexedPolicy(members)


def save_state(path: str, members: dict[str, Any]) -> None:
    """Replace a JSON file under the state folder, which other processes may be reading."""
    with writing(path, STATE_HINT):
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        replace_file(path, json.dumps(members))
