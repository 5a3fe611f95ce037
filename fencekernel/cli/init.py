"""`fencekernel init`: writes a first manifest."""

import os
import shlex
import sys

import click
from click.core import ParameterSource

from fencekernel.cli.output import say
from fencekernel.model.errors import InputError
from fencekernel.model.paths import LAUNCHER_SOCKET
from fencekernel.policy.apparmor import check_name
from fencekernel.policy.runtimes import all_runtimes
from fencekernel.system import data
from fencekernel.system.files import create_file, writing

_AGENTS = [name for name, runtime in all_runtimes().items() if runtime.agent]


@click.command()
@click.argument("path", metavar="[FILE]", default="manifest.yaml")
@click.option("--agent", type=click.Choice(_AGENTS), help="Write one for this agent's everyday work here.")
@click.option(
    "--name", default="my-agent", help="The manifest's name. With --agent, the folder's name is the default."
)
@click.option(
    "--offline", is_flag=True, help="With --agent: only read the tools' settings; download nothing."
)
@click.option("--schema", is_flag=True, help="Only print the manifest's JSON Schema, for editors.")
def init(path: str, agent: str | None, name: str, offline: bool, schema: bool) -> None:
    """Write a commented manifest to FILE (manifest.yaml, or - for standard output).

    With --agent it has the developer runtime, a writable workspace, and the hosts of the agent, of the git
    remotes and of your package indexes. To find those, each package tool downloads one small package into a
    temporary folder. Without --agent it is a narrow template.

    \b
    Example:
      fencekernel init - --name release-notes
    """
    if agent and not schema:
        is_named = click.get_current_context().get_parameter_source("name") is not ParameterSource.DEFAULT
        _init_for_agent(path, agent, name if is_named else None, offline=offline)
        return
    text = (data.folder("profiles") / ("manifest.schema.json" if schema else "starter.yaml")).read_text()
    text = text.replace("name: my-agent", f'name: "{check_name(name)}"')
    if _write("-" if schema else path, text):
        say(f"wrote {path}. Edit it, then run: fencekernel check {path}")


def _write(path: str, text: str) -> bool:
    if path == "-":
        sys.stdout.write(text)
        return False
    with writing(path, "name a new file"):
        create_file(path, text.encode())
    return True


def _init_for_agent(path: str, agent: str, name: str | None, *, offline: bool) -> None:
    from fencekernel.scaffold.agent_manifest import draft_for_agent

    if path != "-" and os.path.lexists(path):
        raise InputError("cannot write: file exists", source=path, hint="name a new file")
    manifest = draft_for_agent(agent, name, os.getcwd(), offline=offline)
    if not _write(path, manifest.text):
        return
    for entry, purpose in manifest.offered.items():
        say(f"added {entry} ({purpose})")
    for note in manifest.notes:
        say(note)
    sudo = ["sudo", f"--preserve-env={','.join(manifest.variables)}"] if manifest.variables else ["sudo"]
    sudo = [] if os.path.exists(LAUNCHER_SOCKET) else sudo
    trust = ["--trust"] if manifest.needs_trust else []
    command = [*sudo, "fencekernel", "run", path, *trust, "--", all_runtimes()[agent].commands[0]]
    say(f"wrote {path}. Read it, then run: {shlex.join(command)}")
