"""`fencekernel hook`, and its `install` and `uninstall`"""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import click

from fencekernel.cli.options import Callback, find_user, local_home, manifest_options
from fencekernel.cli.output import say
from fencekernel.gate.hook import AGENTS, answer
from fencekernel.model.errors import InputError

state_option = click.option(
    "--state-dir", metavar="DIR", help="Where the records go, if not ~/.local/state/fencekernel."
)


def _hook_options(command: Callback) -> Callback:
    for option in (
        click.option("--observe", is_flag=True, help="Only record. A failure of ours still blocks."),
        state_option,
        manifest_options,
        click.option("--manifest", metavar="FILE", help="What the agent may do."),
    ):
        command = option(command)
    return command


def _place_options(command: Callback) -> Callback:
    for option in (
        click.option(
            "--settings", metavar="FILE", help="The agent's settings, if they are in neither usual place."
        ),
        click.option("--project", is_flag=True, help="Edit the workspace's settings, and not the user's."),
        click.option(
            "--agent",
            "agents",
            type=click.Choice(AGENTS),
            multiple=True,
            help="If not each that has a folder.",
        ),
    ):
        command = option(command)
    return command


@click.group(invoke_without_command=True)
@_hook_options
@click.option("--agent", type=click.Choice(AGENTS), help="Who is calling, if it should not be worked out.")
def hook(**options: Any) -> None:
    """Check and record a tool call of Claude Code, Codex or Gemini CLI, given as JSON on standard input.

    It prints nothing for a declared action, and else says ask or deny, with the reason. This is advice: the
    profile is the enforcement. Every failure of its own exits 2, which blocks the call.

    \b
    Example:
      fencekernel hook install --agent claude-code --manifest samples/manifest.yaml --dry-run
    """
    context = click.get_current_context()
    if context.invoked_subcommand is None:
        if not options["manifest"]:
            raise click.UsageError("Missing option '--manifest'.")
        context.exit(answer(options))
    if any(options.values()):
        raise click.UsageError(f"put the options after `{context.invoked_subcommand}`")


def _files(options: dict[str, Any]) -> dict[str, str]:
    from fencekernel.gate.hook_install import LAYOUTS

    home, files = local_home(options["home"], options["user"]), {}
    for agent, layout in LAYOUTS.items():
        moved = None if options["home"] or options["user"] else os.environ.get(layout.variable)
        own = f"{moved}/{os.path.basename(layout.file)}" if moved else f"{home}/{layout.file}"
        if agent in options["agents"] or (not options["agents"] and os.path.isdir(os.path.dirname(own))):
            project = os.path.abspath(f"{options['workspace'] or '.'}/{layout.file}")
            files[agent] = options["settings"] or (project if options["project"] else own)
    if not files or (options["settings"] and len(files) > 1):
        raise InputError(
            "it is not clear which agent is meant", hint=f"pass --agent with one of: {', '.join(AGENTS)}"
        )
    return files


@contextmanager
def _as_the_user(options: dict[str, Any]) -> Iterator[None]:
    from fencekernel.system.files import as_user

    name = (options["user"] or os.environ.get("SUDO_USER")) if os.geteuid() == 0 else None
    with as_user(find_user(name).pw_uid) if name else nullcontext():
        yield


def _command(agent: str, options: dict[str, Any]) -> str:
    script = os.path.abspath(sys.argv[0])
    beside = os.path.join(os.path.dirname(sys.executable), "fencekernel")
    found = [each for each in (script, beside) if each.endswith("/fencekernel") and os.path.isfile(each)]
    # -P keeps a package of our name in the agent's folder from being run in our place.
    words = [*(found[:1] or [sys.executable, "-P", "-m", "fencekernel"]), "hook", "--agent", agent]
    for key in ("manifest", "state_dir", "workspace", "home", "binary"):
        if value := options[key]:
            words += [
                f"--{key.replace('_', '-')}",
                value if key == "binary" and "/" not in value else os.path.abspath(value),
            ]
    words += [f"--{key}" for key in ("observe", "trust") if options[key]]
    # A hook that cannot start ends with 126 or 127, which would let the call go on.
    return f"{shlex.join(words)} || exit 2"


@hook.command()
@_place_options
@_hook_options
@click.option("--dry-run", is_flag=True, help="Print the command that would be added, and change nothing.")
def install(**options: Any) -> None:
    """Add the hook to the agents' settings, or bring it up to date. All else in them stays.

    \b
    Example:
      fencekernel hook install --agent codex --manifest samples/manifest.yaml --dry-run
    """
    from fencekernel.cli.policy import local_policy
    from fencekernel.gate.call_records import default_state
    from fencekernel.gate.hook_install import LAYOUTS, edit
    from fencekernel.policy.manifest import read_manifest

    if not options["manifest"]:
        raise click.UsageError("Missing option '--manifest'.")
    policy = local_policy(read_manifest(options["manifest"]), options)
    for agent, path in _files(options).items():
        if options["dry_run"]:
            print(f"{path}: {_command(agent, options)}")
            continue
        with _as_the_user(options):
            os.makedirs(options["state_dir"] or default_state(str(policy.home)), 0o700, exist_ok=True)
            has_changed = edit(path, LAYOUTS[agent], _command(agent, options))
        say(f"{'installed the hook in' if has_changed else 'the hook is already in'} {path}")
        if agent == "codex":
            say("Codex runs no hook until you have approved it: start codex, and open /hooks")


@hook.command()
@_place_options
@click.option("--workspace", metavar="DIR", help="The project, if not the current folder.")
@click.option("--home", metavar="DIR", help="The home whose settings are meant.")
@click.option("--user", metavar="NAME", help="The user whose settings are meant.")
def uninstall(**options: Any) -> None:
    """Take the hook out of the agents' settings. Its records stay.

    \b
    Example:
      fencekernel hook uninstall --agent gemini --project --workspace samples
    """
    from fencekernel.gate.hook_install import LAYOUTS, edit
    from fencekernel.text.masking import printable

    for agent, path in _files(options).items():
        with _as_the_user(options):
            has_changed = edit(path, LAYOUTS[agent], None)
        print(printable(f"{'removed the hook from' if has_changed else 'the hook is not in'} {path}"))
