"""The profile to learn under: nearly everything is allowed and logged, and the protections are enforced."""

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
# A manifest's own file is protected, so this must be one that no work writes.
_NO_FILE = "/proc/fencekernel-learn"
_ORIGIN = Origin("binary", "learn", "everything")
_EVERYTHING = PathPattern("/", "**").glob
GRANTS = (FileRule(True, WRITE + MAP, _EVERYTHING, _ORIGIN), FileRule(True, EXECUTE, _EVERYTHING, _ORIGIN))
# Each look at a file is logged too, so the system's own are left to the audit rules.
AUDITED = (
    FileRule(True, "wk", _EVERYTHING, _ORIGIN),
    *(
        FileRule(True, "r", glob, _ORIGIN)
        for glob in globs.subtract(
            _EVERYTHING, [Exclusion("/usr/", tree=True), Exclusion("/etc/ld.so.cache")]
        )
    ),
)


def broad_manifest(name: str, argv: Sequence[str], base: Manifest | None, *, trust: bool) -> Manifest:
    """The requests and denials of the manifest that is being updated still hold."""
    named = (runtime_for(f"/{os.path.basename(word)}") for word in argv[:8])
    # The host's own services answer inside too. Any other port of the loopback is the run's.
    local = [f"localhost:{port}" for port in sorted(hosts_ports() - {53})[:_MAX_PORTS]] if trust else []
    network = {"enabled": True, "addresses": ["0.0.0.0/0", "::/0", *local] if trust else []}
    agents = [runtime.name for runtime in named if runtime and runtime.agent]
    manifest = parse_manifest(
        json.dumps({"name": name, "runtimes": agents, "capabilities": {"network": network}}), _NO_FILE
    )
    if base:
        manifest.source, manifest.operators_own = base.source, base.operators_own
        kept = ("read", "write", "deny", "deny_write", "unprotect", "secrets", "addresses", "denied_domains")
        manifest.entries |= {key: base[key] + manifest[key] for key in kept}
        known = [each for each in base["runtimes"] if each.text in all_runtimes()]
        manifest.entries["runtimes"] = manifest["runtimes"] + known
    return manifest
