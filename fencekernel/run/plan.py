"""Turns the settings of `run` or `learn` into a plan: the user, the folders and the variables."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from fencekernel.model.errors import FencekernelError, InputError, Warn, reason_for
from fencekernel.policy.extends import with_bases
from fencekernel.policy.manifest import Manifest
from fencekernel.policy.model import FileRule
from fencekernel.policy.options import ManifestOptions
from fencekernel.sandbox.environment import chosen_variables
from fencekernel.sandbox.launch import LaunchError, User
from fencekernel.sandbox.publish import PublishedPort
from fencekernel.system.users import find_user
from fencekernel.text.masking import mask


@dataclass(frozen=True)
class CommandSettings:
    """The command to confine, and the options that `run` and `learn` share."""

    argv: tuple[str, ...]
    options: ManifestOptions
    env: tuple[str, ...] = ()
    env_file: tuple[str, ...] = ()


@dataclass
class RunPlan:
    """Everything that is needed to start a run."""

    manifest: Manifest
    argv: list[str]
    user: User
    workspace: str
    home: str
    options: ManifestOptions
    # The variables that the operator has chosen to pass.
    variables: dict[str, str]
    # The agents' logs, the folders of rules and the suppression files that the operator has named.
    logs: Sequence[str] = ()
    rules: Sequence[str] = ()
    suppress: Sequence[str] = ()
    grants: Sequence[FileRule] = ()
    # The paths that the command may not change, and those that it may not read either.
    sealed: list[str] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)
    # What the analysing process needs to write the outputs.
    descriptors: list[int] = field(default_factory=list)
    published: Sequence[PublishedPort] = ()
    # Limits, in bytes and in processes or threads.
    memory: int | None = None
    processes: int | None = None
    # For `learn`: grants whose every use is logged. The command's output then goes to standard error.
    audited: Sequence[FileRule] = ()

    def add_output(self, path: str, descriptor: int) -> None:
        self.sealed.append(path)
        self.descriptors.append(descriptor)


class AfterLaunchError(FencekernelError):
    """A failure once the command has started. It keeps the command's exit status."""

    def __init__(self, cause: FencekernelError | OSError, status: int) -> None:
        if isinstance(cause, OSError):
            cause = FencekernelError(reason_for(cause), source=cause.filename)
        super().__init__(cause.message, source=cause.source, line=cause.line, hint=cause.hint)
        self.exit_code = status


def _user(named: str | None) -> User:
    if os.geteuid() != 0:
        raise LaunchError("only root can confine a command", hint="run it with sudo")
    caller = os.environ.get("SUDO_USER")
    if not named and (not caller or find_user(caller).pw_uid == 0):
        raise LaunchError("there is no user to run it as", hint="pass --user NAME; root is never the default")
    entry = find_user(named or str(caller))
    groups = os.getgrouplist(entry.pw_name, entry.pw_gid)
    return User(entry.pw_name, entry.pw_uid, entry.pw_gid, groups, entry.pw_dir, entry.pw_shell)


def make_plan(manifest: Manifest, command: CommandSettings, warn: Warn) -> RunPlan:
    options = command.options
    user, workspace = _user(options.user), os.path.realpath(options.workspace or ".")
    if not os.path.isdir(workspace):
        hint = "give --workspace the command's working folder"
        raise InputError("is not a folder", source=workspace, hint=hint)
    for name in (given.partition("=")[0] for given in command.env if mask(given) != given):
        warn(f"every user can read a command line. Pass {name} with sudo --preserve-env and --env {name}")
    variables = chosen_variables(command.env, command.env_file, os.environ)
    home = os.path.abspath(options.home or user.home)
    plan = RunPlan(with_bases(manifest, home), list(command.argv), user, workspace, home, options, variables)
    plan.hidden += command.env_file
    return plan


@contextmanager
def failures_as_125() -> Iterator[None]:
    """Give each failure in the block exit status 125, so that a script can tell it from the command's."""
    try:
        yield
    except FencekernelError as error:
        if not isinstance(error, LaunchError | AfterLaunchError):
            error.exit_code = LaunchError.exit_code
        raise
    except OSError as error:
        raise LaunchError(reason_for(error), source=error.filename) from None
