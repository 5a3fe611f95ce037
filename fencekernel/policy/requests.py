"""Applies a manifest's requests: the entries that take effect only when they are trusted."""

import os
from collections.abc import Callable, Mapping

from fencekernel.policy import protections
from fencekernel.policy.globs import Matcher
from fencekernel.policy.manifest import Entry, Manifest
from fencekernel.policy.model import Exemption, FileRule, Policy
from fencekernel.policy.path_patterns import PathPattern
from fencekernel.policy.services import service_in

SSH_AGENT = "ssh-agent"
_PlaceOf = Callable[[Entry], PathPattern]


class Requests:
    """Grants the trusted requests. `place` expands an entry, and `granted_place` resolves its links too."""

    def __init__(
        self, manifest: Manifest, policy: Policy, place: _PlaceOf, granted_place: _PlaceOf, *, trust: bool
    ) -> None:
        self._manifest, self._policy, self._trust = manifest, policy, trust
        self._place, self._granted_place = place, granted_place

    def _is_trusted(self, entry: Entry) -> bool:
        return self._trust or entry.operators_own

    def trusted(self, name: str) -> list[Entry]:
        """Return a field's trusted entries, and warn if it has others."""
        for entry in [entry for entry in self._manifest[name] if not self._is_trusted(entry)][:1]:
            message = f"{entry.key} is a request, and has no effect without --trust"
            self._policy.warn("untrusted-request", self._manifest.origin(entry), message)
        return list(filter(self._is_trusted, self._manifest[name]))

    def lift_protections(self) -> None:
        manifest, policy = self._manifest, self._policy
        for entry in manifest["unprotect"]:
            if self._granted_place(entry).rest not in ("", "**"):
                message = "unprotect takes no wildcard but a final /**"
                raise manifest.error(entry, message, "name a file, or a folder/**")
        secrets, unprotected = self.trusted("secrets"), self.trusted("unprotect")
        policy.opens_secrets = bool(secrets)
        if not (secrets or unprotected):
            return
        hidden = Matcher([
            glob
            for protection in protections.built_in()
            if protection.hides
            for glob in protections.covered(protection, policy.workspace, policy.home)
        ])  # fmt: skip

        def is_secret(entry: Entry) -> bool:
            return any(hidden.matches(place(entry).base) for place in (self._granted_place, self._place))

        for entry in unprotected:
            # Unprotecting a whole workspace, so that git can work, leaves its secrets protected.
            place, origin = self._granted_place(entry), manifest.origin(entry)
            lifts_secrets = is_secret(entry) or not place.is_tree
            policy.exemptions.append(Exemption(place.base, place.is_tree, True, origin, lifts_secrets))
        if not secrets:
            return
        # A trusted base's `secrets.access` does not open what an untrusted manifest names.
        # Nor does it open what a grant names.
        named = [entry for entry in manifest["read"] + manifest["write"] if entry.line]
        named = list(filter(self._is_trusted, named))
        opened = [entry for entry in named if not self._granted_place(entry).rest and is_secret(entry)]
        for entry in opened:
            path, writable = self._granted_place(entry).base, entry in manifest["write"]
            policy.exemptions.append(Exemption(path, False, writable, manifest.origin(entry)))
        if not opened:
            fix = "name each secret file in filesystem.read, without a wildcard"
            message = f"secrets.access opens nothing: {fix}"
            policy.warn("ineffective-entry", manifest.origin(secrets[0]), message)

    def open_services(self) -> None:
        """Allow the host of each service whose key the proxy holds."""
        for entry in self.trusted("services"):
            if self._policy.domains is not None:
                self._policy.domains.append(
                    (service_in(entry.text).destination, self._manifest.origin(entry))
                )

    def open_sockets(self, variables: Mapping[str, str]) -> None:
        for entry in self.trusted("sockets"):
            origin, path = self._manifest.origin(entry), entry.text.removeprefix("unix:")
            if path == SSH_AGENT:
                path = variables.get("SSH_AUTH_SOCK", "")
                if not os.path.isabs(path):
                    message = "SSH_AUTH_SOCK is not set. Keep it with sudo --preserve-env=SSH_AUTH_SOCK"
                    self._policy.warn("ineffective-entry", origin, message)
                    continue
            elif "/" not in path or path[0] == "@":
                message = f"this names no socket: write a socket file's path, or {SSH_AGENT}"
                self._policy.warn("ineffective-entry", origin, message)
                continue
            glob = self._granted_place(entry._replace(text=path)).files
            self._policy.sockets.append(FileRule(True, "", glob, origin))
