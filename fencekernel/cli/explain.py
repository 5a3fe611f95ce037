"""`fencekernel explain`: says whether a manifest allows one action."""

import json
import os
from typing import get_args

import click

from fencekernel.api import compile_manifest
from fencekernel.cli.options import format_option, manifest_options
from fencekernel.cli.output import exit_with, warn
from fencekernel.policy.decide import Action
from fencekernel.policy.options import ManifestOptions
from fencekernel.text.display import from_bytes, printable
from fencekernel.text.masking import mask

_ENFORCERS = {
    "profile": "the profile",
    "run": "only `fencekernel run`: the profile cannot tell one destination from another",
}


@click.command()
@click.argument("path", metavar="MANIFEST")
@click.argument("action", type=click.Choice(get_args(Action)))
@click.argument("target")
@manifest_options
@click.option("--as-tool", is_flag=True, help="Answer for the agent's shells, tools and MCP servers.")
@format_option()
def explain(
    path: str, action: Action, target: str, options: ManifestOptions, as_tool: bool, form: str
) -> None:
    """Say whether a manifest allows an action, why, and what enforces that. Exit 0 allowed, 1 denied.

    TARGET is a path (a relative one starts at the workspace), a program, or a host with an optional port.

    \b
    Example:
      fencekernel explain samples/manifest.yaml read ./CHANGES.md
    """
    policy = compile_manifest(path, **options._asdict())
    for warning in policy.resolved.warnings:
        warn(warning)
    for_tools = policy.decide(action, target, as_tool=True)
    decision = for_tools if as_tool else policy.decide(action, target)
    shown = mask(from_bytes(os.fsencode(decision.target)))
    if form == "json":
        answer = {"schema": 1, "allowed": decision.allowed, "action": action, "target": shown}
        answer |= {"reason": mask(decision.reason), "enforced_by": decision.enforced_by}
        print(json.dumps(answer | {"allowed_for_tools": for_tools.allowed}))
    else:
        lines = [
            f"{'allowed' if decision else 'denied'}: {action} {shown}",
            f"  because:     {decision.reason}",
            f"  enforced by: {_ENFORCERS[decision.enforced_by]}",
        ]
        if decision and not for_tools:
            lines.append(f"  its tools:   denied, by {for_tools.reason}")
        if decision.fix:
            lines.append(f"  to allow it: {decision.fix}")
        if (
            decision.fix
            and action != "connect"
            and decision.target.startswith(("/tmp/", "/var/tmp/", "/dev/shm/"))
        ):
            lines.append(
                "  note:        this is about the host's file. `run` has a /tmp of its own, with no grant"
            )
        print("\n".join(printable(mask(line)) for line in lines))
    exit_with(not decision)
