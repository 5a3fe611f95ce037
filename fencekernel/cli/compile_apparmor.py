"""`fencekernel compile-apparmor`: prints, writes or installs a profile."""

import os
import shlex
import sys

import click

from fencekernel.api import compile_manifest
from fencekernel.cli.options import full_option, manifest_options, name_option
from fencekernel.cli.output import say, warn
from fencekernel.policy.apparmor import UNIX_SOCKETS
from fencekernel.policy.options import ManifestOptions
from fencekernel.policy.workspace_cache import launch_line
from fencekernel.system.files import read_generated, replace_file, writing
from fencekernel.text.display import printable


@click.command("compile-apparmor")
@click.argument("path", metavar="MANIFEST")
@manifest_options
@name_option
@click.option("-o", "--output", metavar="FILE", help="Write the profile here, not to standard output.")
@click.option("--install", "installing", is_flag=True, help="Load it and its audit rules, now and at boot.")
@click.option("--replace", is_flag=True, help="Install over another workspace's profile while it is in use.")
@full_option
def compile_apparmor(
    path: str,
    options: ManifestOptions,
    name: str | None,
    output: str | None,
    installing: bool,
    replace: bool,
    full: bool,
) -> None:
    """Compile a manifest into an AppArmor profile, for use with aa-exec.

    The workspace is the current folder unless --workspace is given.

    \b
    Example:
      fencekernel compile-apparmor samples/manifest.yaml --binary /usr/bin/python3
    """
    if (replace or full) and not installing:
        raise click.UsageError(f"--{'replace' if replace else 'full'} goes with --install")
    policy = compile_manifest(path, **options._asdict())
    name = policy.profile_name(name)
    if not policy.resolved.runs_anything:
        for warning in policy.resolved.warnings:
            warn(warning)
        raise click.UsageError("nothing could run under this profile: name the program with --binary")
    to_stdout = output in (None, "-", "/dev/stdout")
    file = None if to_stdout or output == os.devnull else output
    if file:
        read_generated(file)
    if installing:
        from fencekernel.sandbox import install

        policy = install.prepare(policy)
    profile = policy.to_apparmor(name)
    for text in (*policy.resolved.warnings, UNIX_SOCKETS):
        warn(text)
    if file:
        with writing(file):
            replace_file(file, profile, 0o644, sync=True)
    if installing:
        if replaced := install.install(name, profile, policy, replace=replace, full=full):
            say(f"replaced the profile {name}, which was for {replaced}")
        say(f"installed {install.profile_file(name)} and {install.rules_file(name)}. Launch with:")
        print(printable(shlex.join(launch_line(policy.resolved, name))))
    elif to_stdout:
        sys.stdout.write(profile)
