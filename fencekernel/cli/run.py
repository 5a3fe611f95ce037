"""`fencekernel run`: runs a command confined, and reports on it. Without sudo, it imports little."""

import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from fencekernel.cli.options import (
    collect,
    detection_options,
    full_option,
    manifest_options,
    variable_options,
)
from fencekernel.cli.output import exit_with, warn
from fencekernel.cli.plain_run import MANIFEST_ENDINGS, may_ask_to_accept
from fencekernel.launcher.client import run_through_launcher
from fencekernel.run.settings import CommandSettings, ReportStyle, RunSettings
from fencekernel.text.amounts import parse_size

if TYPE_CHECKING:
    from fencekernel.run.confined import RunResult
    from fencekernel.run.plan import LauncherClient


def _memory(text: str) -> int:
    # A bare number is in MB, as it is for `detonate`.
    return parse_size(f"{text}M" if text.isdecimal() else text)


class _RunCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Move the first word to the command if it is no manifest. click does not say where `--` was."""
        after = len(args) - args.index("--") - 1 if "--" in args else None
        try:
            rest = super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if after is not None:
                raise
            hint = "If the option is your command's, put -- before the command."
            raise click.UsageError(f"{error.format_message()}\n{hint}", ctx) from None
        first, others = ctx.params.get("manifest") or "", ctx.params.get("argv") or ()
        has_manifest = bool(others) if after is None else len(others) >= after
        # The first release also took a manifest after the `--`.
        has_manifest |= first.endswith(MANIFEST_ENDINGS) and not os.access(first, os.X_OK)
        if not (ctx.resilient_parsing or (first and (others or not has_manifest))):
            raise click.UsageError("Missing argument '-- COMMAND...'.", ctx)
        if not has_manifest:
            ctx.params.update(manifest=None, argv=(first, *others))
        return rest


@click.command(cls=_RunCommand)
@click.argument("manifest", metavar="[MANIFEST]", required=False)
@click.argument("argv", metavar="-- COMMAND...", nargs=-1)
@manifest_options
@variable_options
@click.option("--real-keys", is_flag=True, help="Give the command the real API keys, and not stand-ins.")
@click.option("--report", metavar="FILE", help="Also write the report here, as JSON.")
@click.option("--record", metavar="DIR", help="Store the session's events here, for report, diff and learn.")
@click.option("--key", metavar="FILE", help="Sign what is recorded with this private key.")
@click.option("--session", metavar="PATH", multiple=True, help="The log or log folder of an unknown agent.")
@click.option(
    "--publish", metavar="PORT", multiple=True, help="Let this host reach a server on that port inside."
)
@click.option("--memory", metavar="SIZE", type=_memory, help="Limit its memory, as in 4G, or 512 for MB.")
@click.option(
    "--processes", metavar="N", type=click.IntRange(1, 1 << 22), help="Limit processes and threads."
)
@full_option
@detection_options
@click.option("--timeline", is_flag=True, help="Also show each call with what it caused.")
@click.option("--all", "everything", is_flag=True, help="Show every finding and denial in full.")
@click.option("-q", "--quiet", is_flag=True, help="Print no report.")
@collect("style", ReportStyle)
@collect("command", CommandSettings)
@collect("settings", RunSettings)
def run(settings: RunSettings, style: ReportStyle) -> None:
    """Run a command under a manifest, with its domains enforced, and report what it did.

    Members of fencekernel-users need no sudo. With sudo it runs as --user, or else as the caller of sudo.

    With no MANIFEST it uses ./manifest.yaml once you have accepted it; else
    ~/.config/fencekernel/manifest.yaml; else the developer runtime in this folder.

    The report goes to standard error. The exit status is the command's; or 125 if it could not be confined,
    126 if it could not be run, 127 if it was not found.

    \b
    Example:
      fencekernel run -- claude
      sudo fencekernel run samples/manifest.yaml -- python3 -c 'print("confined")'
    """
    if may_ask_to_accept(settings):
        from fencekernel.cli.accept import offer_project_manifest

        offer_project_manifest(settings.command.options)
    if os.geteuid() == 0:
        exit_with(run_as_root(settings, style))
    exit_with(run_through_launcher(settings, style, warn))


def run_as_root(settings: RunSettings, style: ReportStyle, client: "LauncherClient | None" = None) -> int:
    from fencekernel.cli.reporting import Reporter
    from fencekernel.run.runner import run_confined

    reporter = Reporter(timeline=style.timeline, everything=style.everything)

    def show(result: "RunResult") -> None:
        if not style.quiet:
            # The terminal may have hung up.
            with suppress(OSError):
                print(file=sys.stderr)
                reporter.print(result.report, file=sys.stderr)

    return run_confined(settings, [reporter], warn, show, client)
