"""What `run`, `learn` and `detonate` share: the command's user, and the files that root writes."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any

import click

from fencekernel.cli.options import Callback, find_user
from fencekernel.cli.output import warn
from fencekernel.model.errors import FencekernelError, InputError, reason_for, unwritable
from fencekernel.policy.manifest import Manifest
from fencekernel.policy.path_patterns import in_shared_folder
from fencekernel.run.runner import RunPlan
from fencekernel.sandbox.environment import chosen_variables
from fencekernel.sandbox.launch import LaunchError, User
from fencekernel.system.files import open_with_owners_rights
from fencekernel.text.masking import mask

if TYPE_CHECKING:
    from fencekernel.detect.config import DetectionConfig

_STREAMS = {"-": 1, "/dev/stdout": 1, "/dev/stderr": 2}


def variable_options(command: Callback) -> Callback:
    for option in (
        click.option(
            "--env-file",
            metavar="FILE",
            multiple=True,
            help="Pass the NAME=VALUE lines of this file, as for keys.",
        ),
        click.option(
            "--env", metavar="NAME", multiple=True, help="Pass this variable on, or set NAME=VALUE."
        ),
    ):
        command = option(command)
    return command


def _user(named: str | None) -> User:
    if os.geteuid() != 0:
        raise LaunchError("only root can confine a command", hint="run it with sudo")
    caller = os.environ.get("SUDO_USER")
    if not named and (not caller or find_user(caller).pw_uid == 0):
        raise LaunchError(
            "there is no user to run it as", hint="pass --user NAME; it is never root unless asked"
        )
    return User.of(find_user(named or str(caller)))


def make_plan(manifest: Manifest, argv: tuple[str, ...], options: dict[str, Any]) -> RunPlan:
    user = _user(options["user"])
    workspace = os.path.realpath(options["workspace"] or ".")
    if not os.path.isdir(workspace):
        raise InputError(
            "is not a folder", source=workspace, hint="give --workspace the command's working folder"
        )
    for given in (each for each in options["env"] if mask(each) != each):
        name = given.partition("=")[0]
        warn(f"every user can read a command line. Pass {name} with sudo --preserve-env and --env {name}")
    variables = chosen_variables(options["env"], options["env_file"], os.environ)
    home = os.path.abspath(options["home"] or user.home)
    return RunPlan(
        manifest, list(argv), user, workspace, home, options["binary"], options["trust"], variables
    )


def later_judging(options: dict[str, Any]) -> Callable[[], "DetectionConfig"]:
    def read() -> "DetectionConfig":
        from fencekernel.cli.rules import read_judging

        return read_judging(options)

    return read


@contextmanager
def failures_as_125() -> Iterator[None]:
    """A script must be able to tell our failures from the command's."""
    try:
        yield
    except LaunchError:
        raise
    except FencekernelError as error:
        error.exit_code = LaunchError.exit_code
        raise
    except OSError as error:
        raise LaunchError(reason_for(error), source=error.filename) from None


def open_result(path: str) -> IO[str]:
    """Open it before anything runs, following no link and emptying nothing. A new one is the caller's."""
    if path in _STREAMS:
        return open(os.dup(_STREAMS[path]), "w", encoding="utf-8")
    try:
        is_new = not os.path.lexists(path)
        descriptor = open_with_owners_rights(path, os.O_WRONLY | (os.O_CREAT | os.O_EXCL if is_new else 0))
        owners = (0, os.geteuid(), int(os.environ.get("SUDO_UID", 0)))
        # In a folder like /tmp, anyone could have put it there.
        if in_shared_folder(os.path.abspath(path)) and os.fstat(descriptor).st_uid not in owners:
            raise InputError("is another user's file", source=path, hint="name a new one")
        if is_new and os.geteuid() == 0 == os.fstat(descriptor).st_uid and "SUDO_UID" in os.environ:
            os.fchown(descriptor, int(os.environ["SUDO_UID"]), int(os.environ.get("SUDO_GID", -1)))
    except OSError as error:
        raise unwritable(path, error, "name a file that is no link, in a folder that exists") from None
    os.set_blocking(descriptor, True)
    return open(descriptor, "w", encoding="utf-8")


def write_result(file: IO[str], path: str, text: str) -> None:
    try:
        with file:
            if path not in _STREAMS and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                file.truncate(0)
            file.write(text)
    except OSError as error:
        raise unwritable(path, error) from None
