"""`fencekernel hook`: checks a tool call for an agent, and installs itself."""

import click

from fencekernel.agents.hook_dialects import DIALECTS
from fencekernel.api import compile_manifest
from fencekernel.cli.options import collect, manifest_options, option_group, state_option
from fencekernel.cli.output import exit_with, say
from fencekernel.gate import hook_install
from fencekernel.gate.hook import KEEP_DAYS, HookSettings, answer
from fencekernel.gate.hook_install import HookPlaces, settings_files
from fencekernel.policy.options import ManifestOptions
from fencekernel.text.display import printable

_AGENTS = click.Choice(list(DIALECTS))
_hook_options = option_group(
    click.option("--manifest", metavar="FILE", help="What the agent may do."),
    manifest_options,
    state_option,
    click.option("--observe", is_flag=True, help="Only record. An internal error still blocks."),
    click.option(
        "--keep-days",
        type=click.IntRange(0),
        default=KEEP_DAYS,
        show_default=True,
        help="Remove older unsigned records of the hook. 0 keeps all.",
    ),
)
_place_options = option_group(
    click.option("--agent", "agents", type=_AGENTS, multiple=True, help="Default: each that has a folder."),
    click.option("--project", is_flag=True, help="Edit the workspace's settings, and not the user's."),
    click.option("--settings", metavar="FILE", help="The agent's settings file, if not in a usual place."),
    collect("places", HookPlaces),
)


@click.group(invoke_without_command=True)
@_hook_options
@click.option("--agent", type=_AGENTS, help="The calling agent. Default: detected.")
@collect("settings", HookSettings)
def hook(settings: HookSettings) -> None:
    """Check and record a tool call of Claude Code, Codex or Gemini CLI, given as JSON on standard input.

    It prints nothing for a declared action, and otherwise ask or deny, with the reason. This is advice: the
    profile is the enforcement. Any internal error exits 2, which blocks the call.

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
    """Add the hook to the agents' settings, or update it. Other settings are kept.

    \b
    Example:
      fencekernel hook install --agent codex --manifest samples/manifest.yaml --dry-run
    """
    if not settings.manifest:
        raise click.UsageError("Missing option '--manifest'.")
    policy = compile_manifest(settings.manifest, **settings.options._asdict())
    for agent, path in settings_files(places, settings.options).items():
        if dry_run:
            print(f"{path}: {hook_install.hook_command(agent, settings)}")
            continue
        has_changed = hook_install.install_hook(agent, path, settings, str(policy.resolved.home))
        say(f"{'installed the hook in' if has_changed else 'the hook is already in'} {path}")
        if note := DIALECTS[agent].install_note:
            say(note)


@hook.command()
@_place_options
@click.option("--workspace", metavar="DIR", help="The project, if not the current folder.")
@click.option("--home", metavar="DIR", help="Edit the settings in this home.")
@click.option("--user", metavar="NAME", help="Edit this user's settings.")
@collect("options", ManifestOptions)
def uninstall(places: HookPlaces, options: ManifestOptions) -> None:
    """Remove the hook from the agents' settings. Its records are kept.

    \b
    Example:
      fencekernel hook uninstall --agent gemini --project --workspace samples
    """
    for agent, path in settings_files(places, options).items():
        has_changed = hook_install.uninstall_hook(agent, path, options.user)
        print(printable(f"{'removed the hook from' if has_changed else 'the hook is not in'} {path}"))
