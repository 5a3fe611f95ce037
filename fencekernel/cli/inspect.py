"""`fencekernel inspect`"""

import json
import os
from collections.abc import Iterator
from typing import Any

import click

from fencekernel.cli.options import local_home, manifest_options
from fencekernel.cli.output import fail
from fencekernel.model.errors import InputError
from fencekernel.policy.resolve import LauncherGrants, ResolveOptions
from fencekernel.report.session_json import masked_json, present
from fencekernel.skills.bundle import find_skills
from fencekernel.skills.inspection import FAILING, Inspection, inspect_skill
from fencekernel.text.masking import mask, plural, printable, shorten

_MAX_LISTED = 12


def _object(found: Inspection) -> dict[str, Any]:
    bundle = found.bundle
    return {
        "path": found.path,
        "name": found.front_matter.get("name"),
        "description": found.front_matter.get("description"),
        "allowed_tools": found.tools,
        "manifest": bundle and bundle.manifest,
        "declares": found.entries(requested=False),
        "requests": found.entries(requested=True),
        "files": list(bundle.files) if bundle else [],
        "scripts": [script.path for script in bundle.scripts] if bundle else [],
        "links": bundle.links if bundle else {},
        "flags": [present(flag._asdict()) for flag in found.flags],
        "draft": found.draft,
    }


def _listed(things: list[str]) -> str:
    return ", ".join(things[:_MAX_LISTED]) + (
        f" and {len(things) - _MAX_LISTED:,} more" if things[_MAX_LISTED:] else ""
    )


def _lines(skill: dict[str, Any]) -> Iterator[str]:
    yield f"{skill['path']}"
    facts = [
        ("about", shorten(" ".join(str(skill["description"] or "").split()), 200)),
        ("tools", _listed(skill["allowed_tools"])),
    ]
    for key in ("declares", "requests"):
        facts += [(key, f"{name} {_listed(entries)}") for name, entries in skill[key].items()]
    facts.append(
        (
            "bundles",
            plural(len(skill["files"]), "file")
            + (f"; scripts: {_listed(skill['scripts'])}" if skill["scripts"] else ""),
        )
    )
    yield from (f"  {key:9} {value}" for key, value in facts if value)
    for flag in skill["flags"]:
        place = ":".join(str(flag[key]) for key in ("file", "line") if key in flag)
        kind = flag["kind"].upper() if flag["kind"] in FAILING else flag["kind"]
        yield f"  {kind}: {place}: {flag['message']}" + (f" ({flag['hint']})" if "hint" in flag else "")
    if skill["draft"]:
        yield "  It has no manifest. As manifest.yaml, this would be a start:"
        yield from (f"    {line}" for line in skill["draft"].splitlines())


@click.command()
@click.argument("path")
@manifest_options
@click.option("--format", "form", type=click.Choice(["text", "json"]), default="text")
@click.option("--strict", is_flag=True, help="Also exit 1 if a grant is over-broad.")
def inspect(path: str, form: str, strict: bool, **options: Any) -> None:
    """Show what the skills under PATH declare, request and bundle, and what is wrong with them.

    It runs nothing. Exit 1 if one is invalid, hides text, or has a link that leaves it.

    \b
    Example:
      fencekernel inspect samples/skills
    """
    folders, errors = find_skills(path)
    if not folders:
        raise (
            errors[0]
            if errors
            else InputError("holds no SKILL.md", source=path, hint="name a skill, or a folder of them")
        )
    for error in errors:
        fail(error)
    # Where none is named, the answer does not turn on who asks, or where.
    home = (
        local_home(options["home"], options["user"]) if options["home"] or options["user"] else "/home/user"
    )
    workspace = os.path.abspath(options["workspace"] or "/srv/workspace")
    setting = ResolveOptions(
        workspace, home, options["binary"], options["trust"], local=False, launch=LauncherGrants()
    )
    skills = [_object(inspect_skill(folder, setting)) for folder in folders]
    failing = (*FAILING, *["over-broad"] * strict)
    flagged = sum(any(flag["kind"] in failing for flag in skill["flags"]) for skill in skills)
    if form == "json":
        print(json.dumps({"schema": 1, "skills": masked_json(skills)}, indent=2))
    else:
        for skill in skills:
            print("".join(f"{printable(mask(line))}\n" for line in _lines(skill)))
        print(f"{plural(len(skills), 'skill')}, {flagged} flagged")
    click.get_current_context().exit(int(bool(flagged or errors)))
