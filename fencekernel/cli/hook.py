"""`fencekernel hook`: checks a tool call for an agent, and installs itself."""

import click

from fencekernel.agents.hook_dialects import DIALECTS
from fencekernel.api import compile_manifest
from fencekernel.cli.options import collect, manifest_options, option_group, state_option
from fencekernel.cli.output import exit_with, say
from fencekernel.gate.hook import HookSettings, answer
from fencekernel.gate.hook_install import (
    HookPlaces,
    hook_command,
    install_hook,
    settings_files,
    uninstall_hook,
)
from fencekernel.policy.options import ManifestOptions
from fencekernel.text.display import printable

_hook_options = option_group(
    click.option("--manifest", metavar="FILE", help="What the agent may do."),
    manifest_options,
    state_option,
    click.option("--observe", is_flag=True, help="Only record. A failure of ours still blocks."),
)
_place_options = option_group(
    click.option(
        "--agent",
        "agents",
        type=click.Choice(list(DIALECTS)),
        multiple=True,
        help="If not each that has a folder.",
    ),
    click.option("--project", is_flag=True, help="Edit the workspace's settings, and not the user's."),
    click.option(
        "--settings", metavar="FILE", help="The agent's settings, if they are in neither usual place."
    ),
    collect("places", HookPlaces),
)


@click.group(invoke_without_command=True)
@_hook_options
@click.option(
    "--agent", type=click.Choice(list(DIALECTS)), help="Who is calling, if it should not be worked out."
)
@collect("settings", HookSettings)
def hook(settings: HookSettings) -> None:
    """Check and record a tool call of Claude Code, Codex or Gemini CLI, given as JSON on standard input.

    It prints nothing for a declared action, and else says ask or deny, with the reason. This is advice: the
    profile is the enforcement. Every failure of its own exits 2, which blocks the call.

    \b
    Example:
      fencekernel hook install --agent claude-code --manifest samples/manifest.yaml --dry-run
    """
    if subcommand := click.get_current_context().invoked_subcommand:
        if settings != HookSettings(ManifestOptions()):
            raise click.UsageError(f"put the options after `{subcommand}`")
    elif settings.manifest:
        exit_with(answer(settings))
    else:
        raise click.UsageError("Missing option '--manifest'.")


@hook.command()
@_place_options
@_hook_options
@click.option("--dry-run", is_flag=True, help="Print the command that would be added, and change nothing.")
@collect("settings", HookSettings)
def install(places: HookPlaces, settings: HookSettings, dry_run: bool) -> None:
    """Add the hook to the agents' settings, or bring it up to date. All else in them stays.

    \b
    Example:
      fencekernel hook install --agent codex --manifest samples/manifest.yaml --dry-run
    """
    if not settings.manifest:
        raise click.UsageError("Missing option '--manifest'.")
    policy = compile_manifest(settings.manifest, **settings.options._asdict())
    for agent, path in settings_files(places, settings.options).items():
        if dry_run:
            print(f"{path}: {hook_command(agent, settings)}")
            continue
        has_changed = install_hook(agent, path, settings, str(policy.resolved.home))
        say(f"{'installed the hook in' if has_changed else 'the hook is already in'} {path}")
        if note := DIALECTS[agent].install_note:
            say(note)


@hook.command()
@_place_options
@click.option("--workspace", metavar="DIR", help="The project, if not the current folder.")
@click.option("--home", metavar="DIR", help="The home whose settings are meant.")
@click.option("--user", metavar="NAME", help="The user whose settings are meant.")
@collect("options", ManifestOptions)
def uninstall(places: HookPlaces, options: ManifestOptions) -> None:
    """Take the hook out of the agents' settings. Its records stay.

    \b
    Example:
      fencekernel hook uninstall --agent gemini --project --workspace samples
    """
    for agent, path in settings_files(places, options).items():
        has_changed = uninstall_hook(agent, path, options.user)
        print(printable(f"{'removed the hook from' if has_changed else 'the hook is not in'} {path}"))
