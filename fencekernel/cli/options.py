"""The options of every command that reads a manifest, so that they all resolve it alike."""

import os
import pwd
from collections.abc import Callable
from typing import Any, TypeVar

import click

from fencekernel.model.errors import InputError

Callback = TypeVar("Callback", bound=Callable[..., Any])


def manifest_options(command: Callback) -> Callback:
    for option in reversed(
        (
            click.option("--binary", metavar="PATH", help="The program that is launched under the profile."),
            click.option("--workspace", metavar="DIR", help="Where relative paths start."),
            click.option("--home", metavar="DIR", help="What ~ means."),
            click.option("--user", metavar="NAME", help="Whose home ~ means, if not the caller's."),
            click.option(
                "--trust", is_flag=True, help="Grant the manifest's requests: secrets, unprotect, addresses."
            ),
        )
    ):
        command = option(command)
    return command


def find_user(name: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except (KeyError, OverflowError, ValueError):
        raise InputError(f"there is no user {name!r} on this host", hint="check --user") from None


def local_home(home: str | None, user: str | None) -> str:
    """Under sudo, HOME is root's, which is not the home that the caller means."""
    if home:
        return os.path.abspath(home)
    caller = os.environ.get("SUDO_USER") if os.geteuid() == 0 else None
    if name := user or caller:
        return find_user(name).pw_dir
    return os.path.abspath(os.path.expanduser("~"))


def judging_options(command: Callback) -> Callback:
    for option in (
        click.option("--suppress", metavar="FILE", multiple=True, help="Set aside the findings listed here."),
        click.option("--rules", metavar="DIR", multiple=True, help="Add the Sigma rules in this folder."),
    ):
        command = option(command)
    return command
