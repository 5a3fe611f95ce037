"""A resolved policy that answers quickly: it is kept between calls, and only rules near a path are read."""

import hashlib
import json
import os
import time
from contextlib import suppress
from typing import Any, NamedTuple

from fencekernel import __version__
from fencekernel.model.errors import unreadable, unwritable
from fencekernel.policy import globs
from fencekernel.policy.decide import Action, Decision, decide
from fencekernel.policy.model import FileRule, Policy
from fencekernel.policy.storage import policy_from_json, policy_to_json, rule_from_json

# A policy rests on the host's programs and links too, so it is made anew after this many seconds.
LIFETIME = 60.0
STATE_HINT = "name another --state-dir, or grant this one in the manifest"
_MAX_MANIFEST_BYTES = 1 << 20


class Where(NamedTuple):
    manifest: str
    workspace: str
    home: str
    binary: str | None = None
    trust: bool = False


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


def _resolve(where: Where) -> dict[str, Any]:
    from fencekernel.policy.manifest import read_manifest
    from fencekernel.policy.resolve import ResolveOptions, resolve

    manifest = read_manifest(where.manifest)
    policy = resolve(
        manifest, ResolveOptions(where.workspace, where.home, where.binary, where.trust, lists_secrets=False)
    )
    return members_for(
        policy, opens_secrets=bool(manifest["secrets"] and (where.trust or manifest.operators_own))
    )


def read_indexed_policy(where: Where) -> IndexedPolicy:
    return IndexedPolicy(_resolve(where))


def cached_policy(where: Where, state: str) -> IndexedPolicy:
    try:
        with open(where.manifest, "rb") as file:
            version = hashlib.sha256(file.read(_MAX_MANIFEST_BYTES + 1)).hexdigest()
    except OSError as error:
        raise unreadable(where.manifest, error) from None
    path = f"{state}/.cache/{hashlib.sha256(ascii((__version__, *where)).encode()).hexdigest()[:32]}"
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError), open(path, "rb") as file:
        members = json.load(file)
        if members["manifest"] == version and 0 <= time.time() - members["made"] < LIFETIME:
            return IndexedPolicy(members)
    members = _resolve(where) | {"manifest": version, "made": time.time()}
    try:
        replace_file(path, json.dumps(members))
    except OSError as error:
        raise unwritable(state, error, STATE_HINT) from None
    return IndexedPolicy(members)


def replace_file(path: str, text: str, mode: int = 0o600) -> None:
    """Others may be reading it, or writing it too."""
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    temporary = f"{path}.{os.urandom(4).hex()}"
    try:
        with open(
            os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w", encoding="utf-8", newline=""
        ) as file:
            file.write(text)
        os.replace(temporary, path)
    finally:
        with suppress(OSError):
            os.unlink(temporary)
