"""Builds the policy that `learn` runs under: it allows and logs all but what the protections deny."""

import json
import os
from collections.abc import Sequence

from fencekernel.policy import globs
from fencekernel.policy.globs import Exclusion
from fencekernel.policy.manifest import Manifest, parse_manifest
from fencekernel.policy.model import EXECUTE, MAP, WRITE, FileRule, Origin
from fencekernel.policy.path_patterns import PathPattern
from fencekernel.policy.runtimes import all_runtimes, runtime_for
from fencekernel.sandbox.sockets import hosts_ports

_MAX_PORTS = 100
# The broad manifest's source. A manifest's own file is protected, so this is a path that nothing writes.
_NO_FILE = "/proc/fencekernel-learn"
_ORIGIN = Origin("binary", "learn", "everything")
_EVERYTHING = PathPattern("/", "**").glob
GRANTS = (FileRule(True, WRITE + MAP, _EVERYTHING, _ORIGIN), FileRule(True, EXECUTE, _EVERYTHING, _ORIGIN))
# An audited read rule logs every stat() too, so the system's files are left to the audit rules.
_NOT_SYSTEM = globs.subtract(_EVERYTHING, [Exclusion("/usr/", tree=True), Exclusion("/etc/ld.so.cache")])
AUDITED = (
    FileRule(True, "wk", _EVERYTHING, _ORIGIN),
    *(FileRule(True, "r", glob, _ORIGIN) for glob in _NOT_SYSTEM),
)


def broad_manifest(argv: Sequence[str], base: Manifest | None, *, trust: bool) -> Manifest:
    """Return the manifest to learn under. It keeps the requests and denials of `base`, if there is one."""
    named = (runtime_for(f"/{os.path.basename(word)}") for word in argv[:8])
    # The host's listening ports are reachable from inside. Every other loopback port belongs to the run.
    local = [f"localhost:{port}" for port in sorted(hosts_ports() - {53})[:_MAX_PORTS]] if trust else []
    network = {"enabled": True, "addresses": ["0.0.0.0/0", "::/0", *local] if trust else []}
    agents = [runtime.name for runtime in named if runtime and runtime.agent]
    # With git's runtime, the supervisor lets the work create repositories.
    text = json.dumps({"name": "learn", "runtimes": [*agents, "git"], "capabilities": {"network": network}})
    manifest = parse_manifest(text, _NO_FILE)
    if base:
        manifest.source, manifest.bases = base.source, base.bases
        kept = (
            "read",
            "write",
            "deny",
            "deny_write",
            "unprotect",
            "secrets",
            "addresses",
            "sockets",
            "denied_domains",
        )
        manifest.entries |= {key: base[key] + manifest[key] for key in kept}
        known = [entry for entry in base["runtimes"] if entry.text in all_runtimes()]
        manifest.entries["runtimes"] = manifest["runtimes"] + known
    return manifest
