"""Reads the administrator's ceiling, and refuses a user's manifest or grant that goes beyond it."""

import os
import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import yaml

from fencekernel.model.clock import parse_duration
from fencekernel.model.errors import InputError
from fencekernel.policy import globs
from fencekernel.policy.git_layout import NAMED_BY_SETTINGS, SHARED_REPOSITORY
from fencekernel.policy.globs import Glob
from fencekernel.policy.manifest import TRUSTED_FOLDER, Entry, Manifest, only_root_can_write
from fencekernel.policy.model import Origin, Policy
from fencekernel.policy.network import Destination, parse_destination
from fencekernel.policy.path_patterns import PathPattern, PatternError, expand_pattern
from fencekernel.policy.requests import SSH_AGENT
from fencekernel.policy.runtimes import nameable
from fencekernel.policy.services import service_in
from fencekernel.system import data
from fencekernel.system.yamlfile import YamlFile, did_you_mean, is_null, items_of, line_of
from fencekernel.text.amounts import describe_seconds
from fencekernel.text.display import first_and_count

FORMAT_VERSION = 1
CEILING_FILE = f"{TRUSTED_FOLDER}/ceiling.yaml"
MAX_RUNS_PER_USER = 100
_SECTIONS = {
    "allow": ("runtimes", "read", "write", "execute", "domains"),
    "deny": ("paths", "hosts"),
    "trust": ("secrets", "unprotect", "addresses", "sockets", "services"),
}
_HOST_LISTS = ("domains", "hosts", "addresses", "services")
_FILE_LISTS = {"r": "allow.read", "w": "allow.write", "x": "allow.execute"}


class Bound(NamedTuple):
    """One key of the ceiling, with the place where it is written."""

    key: str
    source: str
    line: int
    entries: list[Entry]

    def refusal(self, what: str) -> InputError:
        hint = "ask for less, or ask the administrator to raise that line"
        message = f"{self.key} does not permit {what}"
        return InputError(message, source=self.source, line=self.line, hint=hint)


def _problem_with(name: str, text: str) -> str | None:
    """Return how an entry of the list `name` should be written, if it is not valid."""
    if name == "runtimes":
        return None if text in ("*", *nameable()) else did_you_mean(text, nameable())
    if name in _HOST_LISTS:
        is_valid = (text == "*" and name != "hosts") or ("://" not in text and parse_destination(text))
        return None if is_valid else "write a host, like example.com or 192.0.2.0/24"
    if (name, text) == ("sockets", SSH_AGENT):
        return None
    try:
        place = expand_pattern(text, "/", "/")
    except PatternError as error:
        return str(error.args[1])
    is_valid = text.startswith(("/", "~/")) and (name == "paths" or place.rest in ("", "**"))
    return None if is_valid else "write a file or a folder/**, starting with / or ~/"


def _read_bounds(file: YamlFile) -> Iterator[Bound]:
    def bound(key: str, key_node: yaml.Node, values: list[yaml.Node]) -> Bound:
        entries = [Entry(file.text(value, key), line_of(value), key, file.source) for value in values]
        return Bound(key, file.source, line_of(key_node), entries)

    root = file.root(FORMAT_VERSION, "ceilings")
    file.mapping(root, ("schema", "runs_per_user", "max_ttl", *_SECTIONS), "the ceiling")
    for key, (key_node, node) in file.pairs(root, "the ceiling").items():
        if key not in _SECTIONS:
            yield bound(key, key_node, [node])
            continue
        file.mapping(node, _SECTIONS[key], key)
        for name, (name_node, value) in file.pairs(node, key).items():
            found = bound(f"{key}.{name}", name_node, [] if is_null(value) else items_of(value))
            for entry in found.entries:
                if hint := _problem_with(name, entry.text):
                    message = f"{found.key} cannot have {entry.text[:80]!r}"
                    raise InputError(message, source=file.source, line=entry.line, hint=hint)
            yield found


@cache
def _default_bounds() -> dict[str, Bound]:
    file = YamlFile(os.fspath(data.folder("profiles") / "ceiling.yaml"))
    return {bound.key: bound for bound in _read_bounds(file)}


def read_ceiling() -> "Ceiling":
    if not os.path.lexists(CEILING_FILE):
        return Ceiling()
    if not only_root_can_write(CEILING_FILE):
        hint = "make it and its folders root's, and writable by nobody else"
        raise InputError("is a link, or another user can change it", source=CEILING_FILE, hint=hint)
    return Ceiling(YamlFile(CEILING_FILE))


class Ceiling:
    """The bounds in force. Those that `file` leaves out have their default."""

    def __init__(self, file: YamlFile | None = None) -> None:
        self.bounds = _default_bounds() | {bound.key: bound for bound in (_read_bounds(file) if file else ())}
        (runs,), (ttl,) = (self.bounds[key].entries for key in ("runs_per_user", "max_ttl"))
        if not re.fullmatch("[0-9]{1,3}", runs.text) or int(runs.text) > MAX_RUNS_PER_USER:
            hint = f"write a number from 0 to {MAX_RUNS_PER_USER}"
            raise InputError("runs_per_user is not valid", source=runs.source, line=runs.line, hint=hint)
        self.runs_per_user = int(runs.text)
        try:
            self.max_ttl = parse_duration(ttl.text)
        except ValueError as error:
            raise InputError(f"max_ttl: {error}", source=ttl.source, line=ttl.line) from None

    def check_ttl(self, seconds: float) -> None:
        if seconds > self.max_ttl:
            raise self.bounds["max_ttl"].refusal(f"a grant of {describe_seconds(seconds)}")

    def with_denials(self, manifest: Manifest) -> Manifest:
        fields = {"deny.paths": "deny", "deny.hosts": "denied_domains"}
        denied = [(name, entry) for key, name in fields.items() for entry in self.bounds[key].entries]
        return manifest.with_entries(pair for pair in denied if pair[1] not in manifest[pair[0]])

    def check_manifest(self, manifest: Manifest, policy: Policy, *, trust: bool) -> None:
        """Raise InputError if the manifest, which resolved to `policy`, asks for too much."""
        entries = [entry for listed in manifest.entries.values() for entry in listed]
        exempt = {manifest.origin(entry) for entry in entries if entry.operators_own}
        runtimes = self.bounds["allow.runtimes"]
        for entry in manifest["runtimes"] + [flag._replace(text="shell") for flag in manifest["shell"]]:
            if not entry.operators_own and all(one.text not in ("*", entry.text) for one in runtimes.entries):
                raise runtimes.refusal(str(manifest.origin(entry)))
        domains = self.bounds["allow.domains"]
        if policy.network and policy.domains is None and all(entry.text != "*" for entry in domains.entries):
            stars = [manifest.origin(entry) for entry in manifest["domains"] if entry.text == "*"]
            if exempt.isdisjoint(openers := stars or [policy.network]):
                raise domains.refusal(f"every public host, which is what {openers[0]} allows")
        for entry in manifest["services"] if trust else ():
            if not entry.operators_own:
                self._check_host("trust.services", service_in(entry.text).destination, manifest.origin(entry))
        for start in policy.moved.values():
            self._check_path(
                "allow.write", policy, PathPattern(start, "**").glob, f"an agent's folder, {start}"
            )
        granted = [rule.origin for rule in policy.rules + policy.sockets if rule.allow]
        granted += (exemption.origin for exemption in policy.exemptions)
        chosen = {origin for origin in granted if origin.kind == "manifest" or origin.name == "--binary"}
        chosen |= {origin for _, origin in policy.addresses + (policy.domains or [])}
        chosen |= {NAMED_BY_SETTINGS, SHARED_REPOSITORY}
        self.check_origins(policy, {origin for origin in chosen - exempt if origin.kind != "grant"})

    def check_origins(self, policy: Policy, origins: set[Origin]) -> None:
        """Raise InputError if anything in `policy` that comes from one of `origins` is beyond the ceiling."""
        for rule in policy.rules:
            if rule.allow and rule.origin in origins:
                for letter in "x" if set(rule.modes) & set("mx") else sorted(set(rule.modes) & set("rw")):
                    self._check_path(_FILE_LISTS[letter], policy, rule.glob, rule.origin)
        for exemption in (found for found in policy.exemptions if found.origin in origins):
            glob = PathPattern(exemption.path, "**" if exemption.tree else "").files
            if exemption.origin.detail.startswith("filesystem.unprotect"):
                self._check_path("trust.unprotect", policy, glob, exemption.origin)
            if exemption.secrets:
                self._check_path("trust.secrets", policy, glob, exemption.origin)
        has_agent = any(entry.text == SSH_AGENT for entry in self.bounds["trust.sockets"].entries)
        for rule in (found for found in policy.sockets if found.origin in origins):
            if not (has_agent and rule.origin.detail == f"network.sockets {SSH_AGENT}"):
                self._check_path("trust.sockets", policy, rule.glob, rule.origin)
        for key, listed in (("allow.domains", policy.domains or []), ("trust.addresses", policy.addresses)):
            for destination, origin in listed:
                if origin in origins and not str(destination.host).endswith(".invalid"):
                    self._check_host(key, destination, origin)
                    # Otherwise, calling a public host an address would get round the list of domains.
                    if destination.is_public and not self._names(key, destination):
                        self._check_host("allow.domains", destination, origin)

    def _check_path(self, key: str, policy: Policy, glob: Glob, origin: object) -> None:
        texts = [entry.text for entry in self.bounds[key].entries if entry.text != SSH_AGENT]
        if "/**" not in texts:
            places = [expand_pattern(text, "/", policy.home) for text in texts]
            if globs.subtract(glob, [exclusion for place in places for exclusion in place.exclusions]):
                error = self.bounds[key].refusal(str(origin))
                permitted = ", ".join(first_and_count(texts, 8)) or "nothing"
                error.hint = f"it permits {permitted}, and the workspace is {policy.workspace}\n{error.hint}"
                raise error

    def _names(self, key: str, destination: Destination) -> bool:
        listed = filter(None, (parse_destination(entry.text) for entry in self.bounds[key].entries))
        return any(entry.covers(destination) for entry in listed)

    def _check_host(self, key: str, destination: Destination, origin: Origin) -> None:
        bound = self.bounds[key]
        if all(entry.text != "*" for entry in bound.entries) and not self._names(key, destination):
            raise bound.refusal(str(origin))
