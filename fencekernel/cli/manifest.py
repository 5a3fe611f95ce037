"""`fencekernel init`, `check` and `explain`"""

import json
import os
import sys
from typing import Any, get_args

import click

from fencekernel.cli.options import manifest_options
from fencekernel.cli.output import say, warn
from fencekernel.cli.policy import local_policy, profile_name
from fencekernel.model.errors import unwritable
from fencekernel.policy.apparmor import check_name, render_profile
from fencekernel.policy.decide import Action, decide
from fencekernel.policy.lint import over_broad
from fencekernel.policy.manifest import read_manifest
from fencekernel.policy.suggest import suggest_grant
from fencekernel.policy.targets import resolve_target
from fencekernel.system import data
from fencekernel.text.masking import mask, plural, printable

_ENFORCERS = {
    "profile": "the profile",
    "run": "only `fencekernel run`: the profile cannot tell one destination from another",
}


@click.command()
@click.argument("path", metavar="[FILE]", default="manifest.yaml")
@click.option("--name", default="my-agent", help="The manifest's name.")
@click.option(
    "--schema", is_flag=True, help="Print the manifest's JSON Schema, for editors, and write nothing."
)
def init(path: str, name: str, schema: bool) -> None:
    """Write a commented starter manifest to FILE (manifest.yaml, or - for standard output).

    \b
    Example:
      fencekernel init - --name release-notes
    """
    text = (data.folder("profiles") / ("manifest.schema.json" if schema else "starter.yaml")).read_text()
    text = text.replace("name: my-agent", f'name: "{check_name(name)}"')
    if schema or path == "-":
        sys.stdout.write(text)
        return
    try:
        with open(path, "x") as file:
            file.write(text)
    except OSError as error:
        raise unwritable(path, error, "name a new file") from None
    say(f"wrote {path}. Edit it, then run: fencekernel check {path}")


@click.command()
@click.argument("path", metavar="MANIFEST")
@manifest_options
@click.option("--name", help="The profile's name, if not the manifest's.")
@click.option("--strict", is_flag=True, help="Exit 1 if a grant is over-broad.")
def check(path: str, name: str | None, strict: bool, **options: Any) -> None:
    """Validate a manifest, flag over-broad grants, and try the profile on apparmor_parser.

    Nothing is loaded.

    \b
    Example:
      fencekernel check samples/manifest.yaml
    """
    from fencekernel.sandbox import host

    manifest = read_manifest(path)
    policy = local_policy(manifest, options)
    profile = render_profile(policy, profile_name(manifest, name))
    for warning in policy.warnings:
        warn(warning)
    broad = list(dict.fromkeys(over_broad(policy)))
    for line in broad:
        print(printable(mask(f"over-broad: {line}")))
    parser = "apparmor_parser is not installed, so it was not asked"
    if host.find_tool("apparmor_parser"):
        host.check_profile(profile)
        parser = "apparmor_parser accepts its profile"
    print(printable(f"{path} is valid, with {plural(len(broad), 'over-broad grant')}; {parser}"))
    click.get_current_context().exit(1 if strict and broad else 0)


@click.command()
@click.argument("path", metavar="MANIFEST")
@click.argument("action", type=click.Choice(get_args(Action)))
@click.argument("target")
@manifest_options
@click.option("--format", "form", type=click.Choice(["text", "json"]), default="text")
def explain(path: str, action: Action, target: str, form: str, **options: Any) -> None:
    """Say whether a manifest allows an action, why, and what enforces that. Exit 0 allowed, 1 denied.

    TARGET is a path (a relative one starts at the workspace), a program, or a host with an optional port.

    \b
    Example:
      fencekernel explain samples/manifest.yaml read ./CHANGES.md
    """
    policy = local_policy(read_manifest(path), options)
    for warning in policy.warnings:
        warn(warning)
    seen = resolve_target(policy, action, target)
    decision = decide(policy, action, seen)
    mend = suggest_grant(policy, decision, action, seen)
    shown = mask(os.fsencode(seen).decode("utf-8", "backslashreplace"))
    if form == "json":
        answer = {
            "allowed": decision.allowed,
            "action": action,
            "target": shown,
            "reason": mask(decision.reason),
        }
        print(json.dumps({"schema": 1, **answer, "enforced_by": decision.enforced_by}))
    else:
        lines = [
            f"{'allowed' if decision.allowed else 'denied'}: {action} {shown}",
            f"  because:     {decision.reason}",
        ]
        lines.append(f"  enforced by: {_ENFORCERS[decision.enforced_by]}")
        lines += [f"  to allow it: {mend}"] if mend else []
        print("\n".join(printable(mask(line)) for line in lines))
    click.get_current_context().exit(0 if decision.allowed else 1)
