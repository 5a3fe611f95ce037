"""Caches a resolved policy between hook calls, and indexes its file rules by path."""

import hashlib
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from fencekernel import __version__
from fencekernel.model.json_values import JsonObject
from fencekernel.model.paths import STATE_HINT
from fencekernel.policy import globs
from fencekernel.policy.decide import Action, Decision, decide
from fencekernel.policy.model import Policy
from fencekernel.policy.options import RUN_VARIABLE, LauncherGrants, ResolveOptions
from fencekernel.policy.storage import policy_from_json, policy_to_json, rule_from_json
from fencekernel.system.files import read_limited, replace_file, writing

# A policy also depends on the host's programs and symlinks, so even an unchanged manifest is resolved again.
MAX_AGE_SECONDS = 60.0
_MAX_MANIFEST_BYTES = 1 << 20


class IndexedPolicy:
    """A stored policy that parses a file rule only when the rule could match the path in question."""

    def __init__(self, members: JsonObject) -> None:
        # Everything but the file rules.
        self.policy = policy_from_json(members | {"rules": []})
        self.opens_secrets = bool(members["opens_secrets"])
        self._rules = [(tuple(rule["starts"]), rule) for rule in members["rules"]]
        self._parse_rule = cache(lambda index: rule_from_json(members["rules"][index]))
        self._tool_starts = [globs.fixed_start(rule.glob) for rule in self.policy.tool_rules]
        self._subsets: dict[tuple[int, ...], Policy] = {}

    def decide(self, action: Action, target: str, *, as_tool: bool = False) -> Decision:
        candidates = tuple(
            index
            for index, (starts, rule) in enumerate(self._rules)
            if target.startswith(starts) and all(text in target for text in rule["texts"])
        )
        if candidates not in self._subsets:
            self._subsets[candidates] = self.policy.with_rules(list(map(self._parse_rule, candidates)))
        policy = self._subsets[candidates]
        is_agents = as_tool and any(target.startswith(start) for start in self._tool_starts)
        return decide(policy.for_tools if is_agents else policy, action, target)


def members_for(policy: Policy) -> JsonObject:
    """Return a policy as JSON, with the prefixes and substrings that a path needs to match each rule."""
    members: JsonObject = policy_to_json(policy)
    for rule, stored in zip(policy.rules, members["rules"], strict=True):
        # A prefix may end in the middle of a UTF-8 character.
        stored["starts"] = [
            os.fsencode(start).decode(errors="replace").partition("\ufffd")[0]
            for start in globs.starts(rule.glob)
        ]
        stored["texts"] = [part for part in stored["glob"] if isinstance(part, str) and part.isascii()]
    return members


def resolve_members(path: str, options: ResolveOptions) -> JsonObject:
    """Resolve a manifest to what `IndexedPolicy` takes."""
    from fencekernel.policy.extends import with_bases
    from fencekernel.policy.manifest import read_manifest
    from fencekernel.policy.resolve import resolve

    manifest = with_bases(read_manifest(path), options.home)
    if options.launch is None and RUN_VARIABLE in os.environ:
        options = options._replace(launch=LauncherGrants(private_tmp=True))
    return members_for(resolve(manifest, options._replace(lists_secrets=False)))


def cached_policy(manifest: str, options: ResolveOptions, state: str) -> IndexedPolicy:
    version = hashlib.sha256(read_limited(manifest, _MAX_MANIFEST_BYTES + 1)).hexdigest()
    key = ascii((manifest, os.environ.get(RUN_VARIABLE), *options))
    return cached(state, key, version, lambda: resolve_members(manifest, options))


def cached(state: str, key: str, version: str, make: Callable[[], JsonObject]) -> IndexedPolicy:
    """Return the policy that `make` gives, from the cache if that has this `version` of it."""
    path = f"{state}/.cache/{hashlib.sha256(ascii((__version__, key)).encode()).hexdigest()[:32]}"
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError), open(path, "rb") as file:
        members = json.load(file)
        if members["cached_version"] == version and 0 <= time.time() - members["made"] < MAX_AGE_SECONDS:
            return IndexedPolicy(members)
    members = make() | {"cached_version": version, "made": time.time()}
    save_state(path, members)
    return IndexedPolicy(members)


def save_state(path: str, members: JsonObject) -> None:
    """Replace a JSON file under the state folder, which other processes may be reading."""
    with writing(path, STATE_HINT):
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        replace_file(path, json.dumps(members))
