"""Resolves a manifest for this host from the shared options."""

import os
from typing import Any

from fencekernel.cli.options import local_home
from fencekernel.model.errors import InputError
from fencekernel.policy.apparmor import check_name
from fencekernel.policy.manifest import Manifest
from fencekernel.policy.model import Policy
from fencekernel.policy.resolve import ResolveOptions, resolve


def local_policy(manifest: Manifest, options: dict[str, Any]) -> Policy:
    workspace = os.path.abspath(options["workspace"] or ".")
    if os.path.exists(workspace) and not os.path.isdir(workspace):
        raise InputError(
            "is not a folder", source=workspace, hint="give --workspace the agent's working folder"
        )
    home = local_home(options["home"], options["user"])
    policy = resolve(manifest, ResolveOptions(workspace, home, options["binary"], options["trust"]))
    if not os.path.exists(workspace):
        policy.warnings.append(f"the workspace {workspace} does not exist")
    by_default = not (options["home"] or options["user"])
    if (
        by_default
        and home == "/root"
        and any(entry.text[0] == "~" for entry in manifest["read"] + manifest["write"])
    ):
        policy.warnings.append("~ is taken to be root's home. If the agent runs as someone else, pass --user")
    return policy


def profile_name(manifest: Manifest, chosen: str | None) -> str:
    if chosen is not None:
        return check_name(chosen)
    entry = manifest["name"][0]
    return check_name(entry.text, source=manifest.source, line=entry.line)
