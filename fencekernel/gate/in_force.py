"""Finds the policy that the kernel enforces for this process, grants included, for the gate to check by."""

import os
import re
from contextlib import suppress

from fencekernel.gate.policy_cache import IndexedPolicy, cached, cached_policy, members_for, resolve_members
from fencekernel.model.errors import InputError
from fencekernel.model.json_values import JsonObject
from fencekernel.model.labels import RUN_LABEL, base_label
from fencekernel.policy import storage
from fencekernel.policy.decide import Action, Decision
from fencekernel.policy.options import RUN_ID_VARIABLE, ResolveOptions

LABEL_FILE = "/proc/self/attr/apparmor/current"


def _own_profile() -> str | None:
    with suppress(OSError), open(LABEL_FILE, "rb") as file:
        label = base_label(os.fsdecode(file.read()).strip().partition(" (")[0])
        return None if label == "unconfined" else label
    return None


class CombinedPolicy(IndexedPolicy):
    """The gate's own manifest, widened by another policy's grants and, if that `binds`, narrowed by it."""

    def __init__(self, own: IndexedPolicy, other: IndexedPolicy, *, binds: bool) -> None:
        self.policy, self.opens_secrets = own.policy, own.opens_secrets
        self._own, self._other, self._binds = own, other, binds

    def decide(self, action: Action, target: str, *, as_tool: bool = False) -> Decision:
        own, other = (policy.decide(action, target, as_tool=as_tool) for policy in (self._own, self._other))
        is_denied_by_own = not own.allowed and own.origin and own.origin.kind == "manifest"
        if other.allowed and other.origin and other.origin.kind == "grant" and not is_denied_by_own:
            return other
        return other if self._binds and own.allowed and not other.allowed else own


class PolicySource:
    """Returns the policy to check a call against. `cache` is a folder to keep it in between processes."""

    def __init__(
        self, manifest: str, options: ResolveOptions, *, cache: str | None = None, profile: str | None = None
    ) -> None:
        """`profile` is the one that the tools run under, if that is not this process's own."""
        self._manifest, self._options, self._cache = manifest, options, cache
        self._profile = profile or _own_profile()
        self._own: IndexedPolicy | None = None
        self._stored: tuple[str, IndexedPolicy] | None = None
        # What to name in `fencekernel allow`, once a policy in force has been found.
        self.subject: str | None = None

    @property
    def run(self) -> str | None:
        """The label of the run that this process is in."""
        return self._profile if self._profile and re.fullmatch(RUN_LABEL, self._profile) else None

    @property
    def is_confined(self) -> bool:
        return self._profile is not None

    def _own_policy(self) -> IndexedPolicy:
        if self._own is None and self._cache:
            self._own = cached_policy(self._manifest, self._options, self._cache)
        self._own = self._own or IndexedPolicy(resolve_members(self._manifest, self._options))
        return self._own

    def _read(self, *paths: str) -> IndexedPolicy | None:
        """Return the first of these stored policies that exists and that we may read."""
        for path in paths:
            with suppress(OSError, InputError):
                status = os.stat(path)
                version = f"{path} {status.st_ino} {status.st_ctime_ns}"
                if self._stored is None or self._stored[0] != version:

                    def index(path: str = path) -> JsonObject:
                        return members_for(storage.read_policy(path))

                    self._stored = (
                        version,
                        cached(self._cache, path, version, index) if self._cache else IndexedPolicy(index()),
                    )
                return self._stored[1]
        return None

    def current(self) -> IndexedPolicy:
        name, manifest = self._profile, os.path.realpath(self._manifest)
        if name and "/" not in name:
            enforced = self._read(
                f"{storage.IN_FORCE_FOLDER}/{name}", f"{storage.INSTALLED_FOLDER}/{name}.policy"
            )
            if enforced:
                self.subject = (self.run and os.environ.get(RUN_ID_VARIABLE)) or name
                if enforced.policy.manifest == manifest:
                    return enforced
                return CombinedPolicy(self._own_policy(), enforced, binds=True)
        own = self._own_policy()
        # Outside any profile, the grants of the manifest's installed profile still count.
        granted = self._read(f"{storage.IN_FORCE_FOLDER}/{os.path.basename(own.policy.name)}")
        if granted and granted.policy.manifest == manifest:
            return CombinedPolicy(own, granted, binds=False)
        return own
