"""Starts a command inside a sandbox. If any step of confinement fails, the command does not run."""

import errno
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

from fencekernel.model.errors import CANNOT_CONFINE, CANNOT_EXECUTE, NOT_FOUND, FencekernelError, reason_for
from fencekernel.model.labels import is_enforced
from fencekernel.sandbox import seccomp
from fencekernel.sandbox.resources import RunResources
from fencekernel.sandbox.terminal import Job
from fencekernel.system import linux
from fencekernel.system.children import shared_counters


class LaunchError(FencekernelError):
    """The command cannot be confined or started."""

    exit_code = CANNOT_CONFINE


class NotExecutableError(LaunchError):
    """The command's program exists, but cannot be executed."""

    exit_code = CANNOT_EXECUTE


class NotFoundError(LaunchError):
    """The command's program, or its interpreter, does not exist."""

    exit_code = NOT_FOUND


class User(NamedTuple):
    """The account that a command runs as."""

    name: str
    uid: int
    gid: int
    groups: list[int]
    home: str
    shell: str


@dataclass
class Command:
    """A program to launch, with its arguments, environment, working folder and user."""

    program: str
    argv: list[str]
    environment: dict[str, str]
    folder: str
    user: User
    # A network namespace's descriptor. With None, the command gets an empty namespace.
    network: int | None = None
    # Runs in the child process, while it is still root.
    prepare: Callable[[], object] = lambda: None
    # Likewise, to hand the process to a supervisor. Without one, it can make no Unix socket.
    supervise: Callable[[], None] | None = None
    # Likewise and last, to give it the limits of the process that asked for it.
    inherit: Callable[[], None] | None = None
    # With None it stays in our session, and inherits our standard streams.
    job: Job | None = None
    # Enter the profile at the exec, as aa-exec does, so that the program is not taken for an agent's tool.
    enters_at_exec: bool = False


class Launched(NamedTuple):
    """A started command. For a `Job`, our child is the leader of its session."""

    child: int
    command: int


def launch(resources: RunResources, command: Command) -> Launched:
    """Fork, confine and exec the command. Return once the program is running under the profile."""
    seccomp.logged_bans()
    reader, writer = os.pipe()
    pids = shared_counters(1)
    if (pid := os.fork()) == 0:
        _in_child(resources, command, writer, partial(pids.__setitem__, 0))
    os.close(writer)
    with open(reader, "rb") as failures:
        failure = failures.read().decode(errors="backslashreplace")
    if not failure:
        return Launched(pid, pids[0] or pid)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    raise {CANNOT_EXECUTE: NotExecutableError, NOT_FOUND: NotFoundError}.get(status, LaunchError)(failure)


@contextmanager
def _step(purpose: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LaunchError(f"cannot {purpose}: {reason_for(error)}") from None


def _in_child(
    resources: RunResources, command: Command, failures: int, report_pid: Callable[[int], None]
) -> NoReturn:
    status = CANNOT_CONFINE
    try:
        if command.job:
            with _step("give the command a session"):
                command.job.start_session(report_pid)
        _confine(resources, command, failures)
        try:
            os.execve(command.program, command.argv, command.environment)
        except OSError as error:
            status = NOT_FOUND if error.errno == errno.ENOENT else CANNOT_EXECUTE
            remark = " (its #! line names a missing program)" if status == NOT_FOUND else ""
            raise LaunchError(f"cannot run {command.program}: {reason_for(error)}{remark}") from None
    except BaseException as error:
        os.write(failures, (str(error) or repr(error)).encode(errors="backslashreplace"))
    finally:
        os._exit(status)


def _confine(resources: RunResources, command: Command, failures: int) -> None:
    user, parent = command.user, os.getppid()
    with _step("join the cgroup"):
        resources.cgroup.join()
    with _step("enter a network namespace"):
        if command.network is None:
            linux.unshare(linux.CLONE_NEWNET)
        else:
            linux.enter_network(command.network)
        # AppArmor does not govern System V's shared memory and queues.
        linux.unshare(linux.CLONE_NEWIPC)
    with _step("prepare the command's process"):
        command.prepare()
    with _step("start an audit session (is the login uid immutable?)"):
        Path("/proc/self/loginuid").write_text(str(user.uid))
    if command.supervise:
        with _step("start supervising system calls"):
            command.supervise()
    linux.close_all_but({failures})
    with _step("reach AppArmor"):
        attribute, request = ("exec", "exec") if command.enters_at_exec else ("current", "changeprofile")
        label = os.open(f"/proc/self/attr/apparmor/{attribute}", os.O_RDWR)
    with _step(f"become {user.name}"):
        if command.inherit:
            command.inherit()
        linux.become(user.uid, user.gid, user.groups)
        linux.die_with_parent()
    if os.getppid() != parent:
        raise LaunchError("the launcher exited before the command started")
    with _step(f"enter {command.folder} as {user.name}"):
        os.chdir(command.folder)
    seccomp.load_filters(is_supervised=command.supervise is not None)
    with _step("change to the profile"):
        os.write(label, f"{request} {resources.name}".encode())
        in_force = os.pread(label, 256, 0).decode().strip()
    if not is_enforced(in_force, resources.name):
        raise LaunchError(f"the label in force is {in_force!r}, not the enforced profile {resources.name}")
    # Python ignores the first two, and that would be inherited.
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
