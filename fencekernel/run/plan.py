"""Turns the settings of `run` or `learn` into a plan: its user, manifest, program and variables."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from fencekernel.model.errors import CANNOT_EXECUTE, NOT_FOUND, FencekernelError, InputError, Warn, reason_for
from fencekernel.model.json_values import JsonObject
from fencekernel.policy.ceiling import Ceiling
from fencekernel.policy.extends import with_bases
from fencekernel.policy.manifest import Manifest
from fencekernel.policy.model import FileRule
from fencekernel.policy.options import ManifestOptions
from fencekernel.policy.runtimes import with_included
from fencekernel.run.console import Console
from fencekernel.run.settings import CommandSettings
from fencekernel.sandbox import environment, mountns
from fencekernel.sandbox.caller import Caller
from fencekernel.sandbox.launch import LaunchError, User
from fencekernel.sandbox.publish import PublishedPort
from fencekernel.sandbox.user_process import call_as, take_variables
from fencekernel.system.users import find_user
from fencekernel.system.variables import chosen_variables

# Given the user, the workspace, the home and a way to warn, it returns the manifest.
LoadManifest = Callable[[User, str, str, Warn], Manifest]


class LauncherClient(NamedTuple):
    """The user's process for which the launcher makes a run. All but `caller` is that process's own claim."""

    caller: Caller
    ceiling: Ceiling
    console: Console
    warn: Warn
    folder: str
    environ: Mapping[str, str]
    # What --env and --env-file chose, and the open file of --report.
    variables: dict[str, str]
    report: int | None

    def settle_in(self) -> None:
        """Give the calling process, which is the user's by now, the client's variables, umask and folder."""
        take_variables(self.environ)
        os.umask(self.caller.umask)
        os.chdir(self.folder)


def probe(
    client: LauncherClient | None, work: Callable[[], JsonObject], kept: Sequence[int] = ()
) -> JsonObject:
    """Call `work`, which opens paths that the user has named. For a client, it runs as that user."""
    if client is None:
        return work()

    def as_client() -> JsonObject:
        client.settle_in()
        return work()

    return call_as(client.caller.user, as_client, kept)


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
    # The command's search path, and its program there.
    path: list[str]
    program: str
    console: Console
    # None under sudo.
    client: LauncherClient | None = None
    real_keys: bool = False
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
    # Whether routine reads are logged too.
    full: bool = True
    # For `learn`: grants whose every use is logged. The command's output then goes to standard error.
    audited: Sequence[FileRule] = ()

    @property
    def environ(self) -> Mapping[str, str]:
        """The variables of whoever asked for the run."""
        return self.client.environ if self.client else os.environ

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


def make_plan(
    load: LoadManifest, command: CommandSettings, warn: Warn, client: LauncherClient | None = None
) -> RunPlan:
    options, console = command.options, client.console if client else Console()
    user = client.caller.user if client else _user(options.user)
    variables = client.variables if client else chosen_variables(command.env, command.env_file, warn)
    home = os.path.abspath(options.home or user.home)

    def locate() -> JsonObject:
        warnings: list[str] = []
        workspace = os.path.realpath(options.workspace or ".")
        if not os.path.isdir(workspace):
            hint = "give --workspace the command's working folder"
            raise InputError("is not a folder", source=workspace, hint=hint)
        mountns.refuse_folders(console.streams)
        manifest = with_bases(load(user, workspace, home, warnings.append), home)
        runtimes = with_included([entry.text for entry in manifest["runtimes"]])
        path = environment.search_path(home, workspace, os.environ, runtimes, keeps_order=client is not None)
        path = variables["PATH"].split(":") if "PATH" in variables else path
        program = environment.find_command(command.argv[0], path, workspace, warnings.append)
        places = {"workspace": workspace, "path": path, "program": program}
        return {"manifest": manifest.to_json(), "warnings": warnings, **places}

    found = probe(client, locate, console.streams)
    for warning in found["warnings"]:
        warn(warning)
    manifest, argv = Manifest.from_json(found["manifest"]), list(command.argv)
    plan = RunPlan(
        manifest,
        argv,
        user,
        found["workspace"],
        home,
        options,
        variables,
        found["path"],
        found["program"],
        console,
    )
    plan.client, plan.real_keys, plan.hidden = client, command.real_keys, list(command.env_file)
    return plan


@contextmanager
def failures_as_125() -> Iterator[None]:
    """Give each failure in the block exit status 125, so that a script can tell it from the command's."""
    try:
        yield
    except FencekernelError as error:
        if not isinstance(error, AfterLaunchError) and error.exit_code not in (CANNOT_EXECUTE, NOT_FOUND):
            error.exit_code = LaunchError.exit_code
        raise
    except OSError as error:
        raise LaunchError(reason_for(error), source=error.filename) from None
