"""`fencekernel accept`: lets `run` use a project's manifest, as it is now."""

import os
import pwd
from contextlib import suppress

import click

from fencekernel.cli.output import say
from fencekernel.model.errors import InputError
from fencekernel.policy.decisions import Decisions, project_manifest
from fencekernel.policy.extends import with_bases
from fencekernel.policy.manifest import Manifest, read_manifest
from fencekernel.policy.options import ManifestOptions
from fencekernel.system.users import find_user, sudo_caller
from fencekernel.system.yamlfile import read_text


def _user(named: str | None) -> pwd.struct_passwd:
    return find_user((named if os.geteuid() == 0 else None) or sudo_caller() or str(os.geteuid()))


def _show(manifest: Manifest) -> None:
    for path in (manifest.source, *manifest.bases):
        say(f"{path}:")
        for line in read_text(path).splitlines():
            say(f"  {line}")


def offer_project_manifest(options: ManifestOptions) -> None:
    """Ask the user whether `run` is to use the project's manifest, unless that is decided."""
    user, path = _user(options.user), project_manifest(options.workspace or ".")
    # The launch says what is wrong with a file.
    with suppress(InputError):
        decisions, manifest = Decisions(user.pw_dir), with_bases(read_manifest(path), user.pw_dir)
        path = os.path.realpath(path)
        if decisions.accepted.get(path) == manifest.digest or decisions.quarantine_of(path, manifest.digest):
            return
        from fencekernel.grants import manifests

        _show(manifest)
        why = "has changed since you accepted it" if path in decisions.accepted else "is new to you"
        if click.confirm(f"This project's manifest {why}. Use it, now and from now on?", err=True):
            manifests.accept(user, path, manifest)


@click.command()
@click.argument("path", metavar="[MANIFEST]", default="manifest.yaml")
def accept(path: str) -> None:
    """Accept a project's manifest, so that `run` uses it when you name none. Read it first.

    A change to it, or to a manifest that it extends, needs accepting again. This also lifts its quarantine.

    \b
    Example:
      fencekernel accept manifest.yaml
    """
    from fencekernel.grants import manifests

    user, real = _user(None), os.path.realpath(path)
    if not os.path.lexists(path) and real in Decisions(user.pw_dir).quarantined:
        manifests.accept(user, real, None)
        say(f"lifted the quarantine of {os.path.dirname(real)}")
        return
    if not os.path.lexists(path):
        raise InputError(
            "does not exist", source=path, hint="name a manifest, or write one with `fencekernel init`"
        )
    manifest = with_bases(read_manifest(path), user.pw_dir)
    _show(manifest)
    was_quarantined = manifests.accept(user, real, manifest)
    say(f"accepted {real}{', and lifted its quarantine' if was_quarantined else ''}")
