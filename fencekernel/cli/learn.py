"""`fencekernel learn`"""

import difflib
import os
import sys
from typing import Any

import click

from fencekernel.cli.launching import (
    failures_as_125,
    later_judging,
    make_plan,
    open_result,
    variable_options,
    write_result,
)
from fencekernel.cli.options import local_home, manifest_options
from fencekernel.cli.output import say, show_gaps, warn
from fencekernel.evidence.layout import find_recordings
from fencekernel.evidence.reader import StoredSession
from fencekernel.learn import learning_policy
from fencekernel.learn.draft import draft, empty_manifest
from fencekernel.learn.editing import check_editable
from fencekernel.learn.observed import Observed
from fencekernel.model.errors import CannotSeeError, InputError
from fencekernel.policy.apparmor import check_name, slug
from fencekernel.policy.manifest import Manifest, parse_manifest, read_manifest
from fencekernel.policy.resolve import LauncherGrants, ResolveOptions
from fencekernel.run.runner import ConfinedRun, private_grants
from fencekernel.system import yamlfile
from fencekernel.text.masking import mask, printable

_MAX_REVIEWED = 50


@click.command()
@click.argument("argv", metavar="-- COMMAND...", nargs=-1)
@click.option(
    "--from", "recording", metavar="RECORDING", help="Learn from a stored session, and run nothing."
)
@click.option("--update", metavar="MANIFEST", help="Show what this manifest lacks, as a diff.")
@click.option(
    "-o", "--output", metavar="FILE", help="Write the manifest here; with --update, the whole new one."
)
@click.option("--name", help="The manifest's name, if not the workspace's.")
@manifest_options
@variable_options
def learn(argv: tuple[str, ...], recording: str | None, update: str | None, **options: Any) -> None:
    """Draft a manifest from work that you trust.

    The command runs as for `run`, but may use everything that is not protected, and any public host; with
    --trust, any address. Its output goes to standard error, and its exit status is passed on.

    \b
    Example:
      sudo fencekernel learn -o manifest.yaml -- make test
      fencekernel learn --from samples/recorded/harmless
    """
    if bool(argv) == bool(recording):
        raise click.UsageError("give either -- COMMAND or --from RECORDING")
    base, output = read_manifest(update) if update else None, options["output"]
    is_taken = output and os.path.isfile(output) and os.path.getsize(output)
    if is_taken and not (update and os.path.samefile(update, output)):
        raise InputError("exists already", source=output, hint=f"name a new file, or add --update {output}")
    name = options["name"] and check_name(options["name"])
    before = yamlfile.read_text(update) if update else None
    if before:
        check_editable(before, str(update))
    file = open_result(output) if output else None
    seen = Observed()
    setting, status = _read(recording, seen, options) if recording else _run(argv, base, seen, options)
    plain = (
        before.replace("\r\n", "\n")
        if before
        else empty_manifest(name or slug(os.path.basename(setting.workspace)))
    )
    result = draft(plain, update or output or "manifest.yaml", seen, setting)
    for line in result.review[:_MAX_REVIEWED]:
        say(f"review, not granted: {line}")
    if parse_manifest(result.text, "draft")["addresses"] and not (base and base["addresses"]):
        say("it asks for addresses that are not public, so it needs --trust")
    after = result.text if before else result.with_review
    if before:
        for line in difflib.unified_diff(
            plain.splitlines(), after.splitlines(), str(update), str(update), lineterm=""
        ):
            print(printable(mask(line)))
        if after == plain:
            say(f"{update} allows all that may be granted of what was seen")
    if file:
        write_result(file, output, after.replace("\n", "\r\n") if before and "\r\n" in before else after)
        say(f"wrote {output}")
    elif not before:
        sys.stdout.write(after)
    click.get_current_context().exit(status)


def _run(
    argv: tuple[str, ...], base: Manifest | None, seen: Observed, options: dict[str, Any]
) -> tuple[ResolveOptions, int]:
    with failures_as_125():
        plan = make_plan(
            learning_policy.broad_manifest("learn", argv, base, trust=options["trust"]), argv, options
        )
        sealed = (os.path.realpath(options["output"]),) if options["output"] else ()
        plan.launch, plan.audited = LauncherGrants(learning_policy.GRANTS, sealed), learning_policy.AUDITED
        plan.prepare, plan.shows_policy_warnings = _output_to_errors, False
        judging = later_judging({"rules": (), "suppress": ()})
        ending = ConfinedRun(plan, warn)(judging, [lambda attributed, _: seen.add(attributed)])
    show_gaps(ending.report.gaps)
    if ending.status:
        warn(f"the command ended with status {ending.status}, so it may need more than it showed")
    launch = LauncherGrants(private_grants())
    return ResolveOptions(
        plan.workspace, plan.home, options["binary"], options["trust"], launch=launch
    ), ending.status


def _output_to_errors() -> None:
    os.dup2(2, 1)


def _read(name: str, seen: Observed, options: dict[str, Any]) -> tuple[ResolveOptions, int]:
    sessions = list(map(StoredSession, find_recordings(name)))
    for stored in sessions:
        for attributed in stored.events():
            seen.add(attributed)
        show_gaps(stored.gaps)
    if not seen.programs and not seen.files:
        raise CannotSeeError("holds no program and no file", source=name, hint="name another recording")
    if any(not isinstance(each.host, str) for each in seen.destinations):
        warn("the recording has addresses without their names; put the names in capabilities.network.domains")
    summary = sessions[-1].summary
    is_named = options["home"] or options["user"] or not summary.home
    home = local_home(options["home"], options["user"]) if is_named else summary.home
    workspace = os.path.abspath(options["workspace"] or summary.session.cwd or ".")
    return ResolveOptions(
        workspace, home, options["binary"], options["trust"], launch=LauncherGrants(private_grants())
    ), 0
