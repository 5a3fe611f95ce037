"""`fencekernel init`: writes a starter manifest."""

import sys

import click

from fencekernel.cli.output import say
from fencekernel.policy.apparmor import check_name
from fencekernel.system import data
from fencekernel.system.files import create_file, writing


@click.command()
@click.argument("path", metavar="[FILE]", default="manifest.yaml")
@click.option("--name", default="my-agent", help="The manifest's name.")
@click.option("--schema", is_flag=True, help="Only print the manifest's JSON Schema, for editors.")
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
    with writing(path, "name a new file"):
        create_file(path, text.encode())
    say(f"wrote {path}. Edit it, then run: fencekernel check {path}")
