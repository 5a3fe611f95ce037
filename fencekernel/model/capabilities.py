"""The hosts, programs and secrets that a session used. Later sessions are compared with them."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field

from fencekernel.model.json_values import JsonObject, strings, typed

KINDS = ("host", "program", "secret")
MAX_OF_A_KIND = 500
MAX_NAME_LENGTH = 200


@dataclass
class CapabilitySet:
    """What one session used, and the manifest, workspace and home that it used it under."""

    manifest: str | None
    workspace: str | None
    home: str | None
    # When the session began.
    time: float
    used: dict[str, set[str]] = field(default_factory=lambda: {kind: set() for kind in KINDS})

    @property
    def fingerprint(self) -> str:
        """A digest that is the same for two sessions that used the same."""
        return hashlib.sha256(ascii([sorted(self.used[kind]) for kind in KINDS]).encode()).hexdigest()[:24]

    @property
    def scope(self) -> tuple[str | None, str | None, str | None]:
        return self.manifest, self.workspace, self.home

    def baseline_among(self, stored: Iterable["CapabilitySet"]) -> "CapabilitySet | None":
        """Return all that the earlier sessions of the same work used, or None if there are none."""
        earlier = [other for other in stored if other.scope == self.scope and other.time < self.time]
        used = {kind: {name for other in earlier for name in other.used[kind]} for kind in KINDS}
        return CapabilitySet(*self.scope, max(other.time for other in earlier), used) if earlier else None

    def to_dict(self) -> JsonObject:
        scope = {"manifest": self.manifest, "workspace": self.workspace, "home": self.home}
        lists = {f"{kind}s": sorted(self.used[kind]) for kind in KINDS}
        return {"fingerprint": self.fingerprint, **scope, "since_ms": round(self.time * 1000), **lists}

    @classmethod
    def from_dict(cls, members: JsonObject) -> "CapabilitySet":
        manifest, workspace, home = (typed(members, key, str) for key in ("manifest", "workspace", "home"))
        used = {kind: set(strings(members, f"{kind}s")) for kind in KINDS}
        return cls(manifest, workspace, home, typed(members, "since_ms", int, 0) / 1000, used)
