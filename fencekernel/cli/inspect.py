"""`fencekernel inspect`: shows what skills declare and bundle."""

from collections.abc import Iterator

import click

from fencekernel.cli.options import fail_on_option, format_option, manifest_options
from fencekernel.cli.output import exit_with, fail, print_json
from fencekernel.model.errors import location
from fencekernel.model.finding import Severity
from fencekernel.policy.options import ManifestOptions
from fencekernel.skills.inspection import FAILING, Inspection, inspect_skills
from fencekernel.text.display import first_and_count, plural, printable, shorten
from fencekernel.text.masking import mask, masked_json

_MAX_LISTED = 12


@click.command()
@click.argument("path", metavar="TARGET")
@manifest_options
@format_option("sarif")
@fail_on_option
@click.option("--strict", is_flag=True, help="Also exit 1 if a grant is over-broad.")
def inspect(path: str, options: ManifestOptions, form: str, fail_on: Severity | None, strict: bool) -> None:
    """Show what the skills in TARGET declare, request and bundle, and what is wrong with them.

    TARGET is a folder, a SKILL.md, an archive, a git URL, github:OWNER/REPO[@REF], npm:NAME or pypi:NAME.
    Nothing of it is run. Exit 1 if a skill is flagged; with --fail-on, only at a flag of that severity.

    \b
    Example:
      fencekernel inspect samples/skills
    """
    skills, errors = inspect_skills(path, options)
    for error in errors:
        fail(error)
    flagged = sum(skill.has_failed(strict=strict) for skill in skills)
    if form == "sarif" or fail_on:
        from fencekernel.skills.flag_report import flag_report

        report, sarif = flag_report(skills)
    if form == "sarif":
        print_json(sarif)
    elif form == "json":
        print_json({"schema": 1, "skills": masked_json([skill.to_dict() for skill in skills])})
    else:
        for skill in skills:
            print("".join(f"{printable(mask(line))}\n" for line in _lines(skill)))
        print(f"{plural(len(skills), 'skill')}, {flagged} flagged")
    exit_with(bool((report.reaches(fail_on) if fail_on else flagged) or errors))


def _listed(things: list[str]) -> str:
    return ", ".join(first_and_count(things, _MAX_LISTED))


def _lines(skill: Inspection) -> Iterator[str]:
    yield skill.path
    facts = [("about", shorten(" ".join(str(skill.front_matter.get("description") or "").split()), 200))]
    facts.append(("tools", _listed(skill.tools)))
    for key, requested in (("declares", False), ("requests", True)):
        for name, entries in skill.entries(requested=requested).items():
            facts.append((key, f"{name} {_listed(entries)}"))
    scripts = _listed([script.path for script in skill.bundle.scripts]) if skill.bundle else ""
    files = plural(len(skill.bundle.files) if skill.bundle else 0, "file")
    facts.append(("bundles", f"{files}; scripts: {scripts}" if scripts else files))
    if skill.bundle:
        revision = f", from {skill.bundle.revision}" if skill.bundle.revision else ""
        facts.append(("digest", f"{skill.bundle.digest}{revision}"))
    yield from (f"  {key:9} {value}" for key, value in facts if value)
    for flag in skill.flags:
        kind = flag.kind.upper() if flag.kind in FAILING else flag.kind
        hint = f" ({flag.hint})" if flag.hint else ""
        yield f"  {kind}: {location(flag.file, flag.line)}: {flag.message}{hint}"
    if draft := skill.draft:
        yield "  It has no manifest. As manifest.yaml, this would be a start:"
        yield from (f"    {line}" for line in draft.splitlines())
