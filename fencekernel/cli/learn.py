"""`fencekernel learn`: drafts a manifest from observed work."""

import difflib
import sys

import click

from fencekernel.cli.options import collect, manifest_options, variable_options
from fencekernel.cli.output import exit_with, say, show_gaps, warn
from fencekernel.cli.recordings import key_option, tell_alterations
from fencekernel.evidence.layout import find_recordings
from fencekernel.learn.draft import Draft
from fencekernel.learn.learner import Learner, LearnSettings
from fencekernel.run.settings import CommandSettings
from fencekernel.text.display import printable
from fencekernel.text.masking import mask

_MAX_REVIEWED = 50


@click.command()
@click.argument("argv", metavar="-- COMMAND...", nargs=-1)
@click.option("--from", "recording", metavar="RECORDING", help="Learn from a recording, and run nothing.")
@click.option("--update", metavar="MANIFEST", help="Show what this manifest lacks, as a diff.")
@click.option("-o", "--output", metavar="FILE", help="Write the whole manifest here, also with --update.")
@click.option("--name", help="The manifest's name, if not the workspace's.")
@key_option
@manifest_options
@variable_options
@collect("command", CommandSettings)
@collect("settings", LearnSettings)
def learn(settings: LearnSettings, key: str | None) -> None:
    """Draft a manifest from work that you trust.

    The command runs as for `run`, but may use everything that is not protected, and any public host; with
    --trust, any address. Its output goes to standard error, and its exit status is passed on.

    \b
    Example:
      sudo fencekernel learn -o manifest.yaml -- make test
      fencekernel learn --from samples/recorded/harmless
    """
    if bool(settings.command.argv) == bool(settings.recording):
        raise click.UsageError("give either -- COMMAND or --from RECORDING")
    if key and not settings.recording:
        raise click.UsageError("--key is for --from")
    if settings.recording and tell_alterations(find_recordings(settings.recording), key):
        exit_with(1)
    learner = Learner(settings, warn, show_gaps)
    exit_with(learner.observe(lambda where: _show(learner, settings, learner.draft(where))))


def _show(learner: Learner, settings: LearnSettings, result: Draft) -> None:
    update = settings.update
    for line in result.review[:_MAX_REVIEWED]:
        say(f"review, not granted: {line}")
    if learner.newly_needs_trust(result.text):
        say("it asks for addresses that are not public, so it needs --trust")
    text = result.text if update else result.with_review
    if update:
        before, after = learner.before.splitlines(), text.splitlines()
        for line in difflib.unified_diff(before, after, update, update, lineterm=""):
            print(printable(mask(line)))
        if text == learner.before:
            say(f"{update} already allows everything seen that can be granted")
    if learner.save(text):
        say(f"wrote {settings.output}")
    elif not update:
        sys.stdout.write(text)
