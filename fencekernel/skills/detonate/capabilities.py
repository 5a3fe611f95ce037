"""Compares what a skill used with what its manifest declares and what an earlier run used."""

from dataclasses import replace
from typing import NamedTuple, cast

from fencekernel.detect.context import Context
from fencekernel.evidence.capabilities import Capability, generalise, used
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.paths import is_within
from fencekernel.model.sink import Sink
from fencekernel.policy.decide import Action, decide
from fencekernel.policy.manifest import Entry, Manifest
from fencekernel.policy.model import EXECUTE, READ, WRITE, FileRule, Origin, Policy
from fencekernel.policy.network import parse_destination
from fencekernel.policy.options import LauncherGrants, ResolveOptions
from fencekernel.policy.path_patterns import PathPattern, resolve_links
from fencekernel.policy.resolve import resolve
from fencekernel.policy.suggest import network_entry
from fencekernel.skills.bundle import Bundle
from fencekernel.skills.detonate.decoys import HOME, WORKSPACE
from fencekernel.system.files import read_limited, stored_json
from fencekernel.text.masking import mask

FORMAT_VERSION = 1
MAX_USES = 5000
# Stored baselines have this text as a resource.
TEMPORARY_FILE = "a temporary file"
_MAX_BASELINE_BYTES = 64 << 20
_MAX_OWN_FILES = 200
_OWN = Origin("binary", "detonate", "the skill's own")
SCRATCH = (FileRule(True, WRITE, PathPattern("/tmp", "**").glob, _OWN),)
Baseline = set[tuple[str, str]]


class UsedCapability(NamedTuple):
    """An action on a resource, with the first event that showed it."""

    action: str
    resource: str
    # None where there is no manifest.
    declared: bool | None
    first: AttributedEvent


def declared_policy(manifest: Manifest, bundle: Bundle, place: str, interpreters: list[str]) -> Policy:
    """Return the manifest's policy, never trusted, plus the skill's own files, interpreters and /tmp."""
    own = [PathPattern(f"{WORKSPACE}/{path}") for path in (*bundle.files, *bundle.folders)]
    if len(own) > _MAX_OWN_FILES:
        tops = {path.partition("/")[0] for path in bundle.files}
        own = [
            PathPattern(f"{WORKSPACE}/{top}", "**" if top in bundle.folders else "")
            for top in sorted(tops)[:_MAX_OWN_FILES]
        ]
    grants = [FileRule(True, READ, pattern.glob, _OWN) for pattern in (PathPattern(WORKSPACE), *own)]
    grants += [FileRule(True, EXECUTE, PathPattern(place, "**").glob, _OWN), *SCRATCH]
    started = [Entry(name, 0, "interpreter") for name in interpreters]
    whole = replace(manifest, entries=manifest.entries | {"execute": manifest["execute"] + started})
    return resolve(whole, ResolveOptions(WORKSPACE, HOME, local=False, launch=LauncherGrants(tuple(grants))))


class CapabilityLog(Sink):
    """Collects the capabilities that a skill used, and checks each against its manifest."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.uses: dict[tuple[str, str], UsedCapability] = {}
        self._origins: set[Origin | None] = set()

    def event(self, attributed: AttributedEvent) -> None:
        for action, target, _ in used(attributed):
            if action not in ("read", "write", "exec", "connect") or len(self.uses) >= MAX_USES:
                continue
            if action == "exec" and not is_within(target, "/home"):
                target = resolve_links(target)[0]
            resource = self._resource(action, target, attributed)
            if resource and (action, resource) not in self.uses:
                path = f"{target}/" if attributed.event.directory else target
                declared = self._is_declared(cast(Action, action), path)
                self.uses[action, resource] = UsedCapability(action, resource, declared, attributed)

    def _resource(self, action: str, target: str, attributed: AttributedEvent) -> str | None:
        """Return the name to report for `target`, or None for something that every program does."""
        if action == "connect":
            destination = parse_destination(target)
            return network_entry(destination) if destination and not destination.is_loopback else None
        if target[0] != "/" or is_within(target, self._context.bundle or WORKSPACE):
            return None
        protection, _, area = self._context.traits(target)
        is_protected = protection and (protection.hides or action == "write")
        if action != "exec" and area == "system" and not is_protected:
            return None
        if action != "exec" and area == "temp":
            return TEMPORARY_FILE
        return mask(generalise(Capability(action, target), WORKSPACE, HOME).resource)

    def _is_declared(self, action: Action, target: str) -> bool | None:
        if self._context.policy is None:
            return None
        decision = decide(self._context.policy, action, target)
        self._origins.add(decision.origin)
        return decision.allowed

    def unused(self, manifest: Manifest) -> list[str]:
        """Return the hosts, programs and paths to write that the manifest declares, and that nothing used."""
        return [
            f"{entry.key.rpartition('.')[2]} {entry.text}"
            for key in ("write", "execute", "domains")
            for entry in manifest[key]
            if manifest.origin(entry) not in self._origins
        ]


def read_baseline(path: str) -> Baseline:
    """Return the (action, resource) pairs that an earlier detonation's JSON report lists."""
    data = read_limited(path, _MAX_BASELINE_BYTES)
    hint = "name the output of an earlier `detonate --format json`"
    with stored_json(path, data, FORMAT_VERSION, "a detonation's report", hint) as earlier:
        return {(str(use["action"]), str(use["resource"])) for use in earlier["capabilities"]}
