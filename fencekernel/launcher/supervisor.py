"""Serves one client of the launcher, in a process of its own: checks the caller, and makes the run."""

import select
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from fencekernel.launcher.request import MAX_REQUEST_BYTES, LaunchRequest, parse_request
from fencekernel.model.errors import FencekernelError, InputError, error_members
from fencekernel.model.json_values import JsonObject
from fencekernel.policy.ceiling import Ceiling, read_ceiling
from fencekernel.run.console import Console
from fencekernel.run.plan import LauncherClient, failures_as_125
from fencekernel.run.settings import ReportStyle, RunSettings
from fencekernel.sandbox.caller import identify
from fencekernel.sandbox.launch import Launched, LaunchError, User
from fencekernel.sandbox.resources import try_lock
from fencekernel.sandbox.terminal import Job
from fencekernel.system.channel import Channel

# Runs a command, has its report printed, and returns its status.
Run = Callable[[RunSettings, ReportStyle, LauncherClient], int]
_TIMEOUT_SECONDS = 30.0


class ClientConsole(Console):
    """The client's streams, which root only passes on. The client relays its own terminal and signals."""

    def __init__(self, channel: Channel, streams: Sequence[int], on_terminal: Sequence[int]) -> None:
        self._channel, self._on_terminal = channel, on_terminal
        self.streams, self.wants_terminal = streams, bool(on_terminal)
        self._has_failed = False

    def tell(self, message: JsonObject, descriptors: Sequence[int] = ()) -> None:
        try:
            self._channel.send(message, descriptors)
        except OSError:
            self._has_failed = True

    def _wait_for(
        self, kind: str, descriptors: Sequence[int] = (), seconds: float | None = _TIMEOUT_SECONDS
    ) -> None:
        """Tell the client of a step, and wait until it has done its part."""
        self.tell({"type": kind}, descriptors)
        try:
            self._channel.link.settimeout(seconds)
            self._channel.receive()
        except (EOFError, OSError, ValueError):
            self._has_failed = True
        self._channel.link.settimeout(_TIMEOUT_SECONDS)

    @property
    def is_gone(self) -> bool:
        # A client sends nothing unasked, so anything to read is the end of its connection.
        return self._has_failed or bool(select.select([self._channel], [], [], 0)[0])

    def job(self, user: User, terminal: Sequence[int]) -> Job:
        if not terminal:
            return Job(user.uid, user.gid, self.streams)
        master, slave = terminal
        self._wait_for("terminal", [master])
        streams = [slave if number in self._on_terminal else own for number, own in enumerate(self.streams)]
        return Job(user.uid, user.gid, streams, slave)

    def restoring(self) -> AbstractContextManager[None]:
        self._wait_for("starting")
        if self.is_gone:
            raise LaunchError("the client went away before the command started")
        return nullcontext()

    @contextmanager
    def attached(self, launched: Launched) -> Iterator[None]:
        self.tell({"type": "started", "pid": launched.command})
        try:
            yield
        finally:
            # The report must follow the command's last output, on a terminal that is no longer raw.
            self._wait_for("ended")

    def suspend(self) -> None:
        self._wait_for("stopped", seconds=None)


def _take_slot(user: User, ceiling: Ceiling) -> None:
    """Count this run against its user's limit, until this process ends."""
    if not any(try_lock(f"slot-{user.uid}-{number}") is not None for number in range(ceiling.runs_per_user)):
        error = ceiling.bounds["runs_per_user"].refusal(f"more than {ceiling.runs_per_user} at once")
        error.hint = (
            "end one of the runs that `fencekernel ps` lists, or ask the administrator to raise that line"
        )
        raise error


def _read_request(channel: Channel) -> tuple[LaunchRequest, list[int]]:
    try:
        message, descriptors = channel.receive_with(4, MAX_REQUEST_BYTES)
    except ValueError as error:
        raise InputError(f"the request cannot be read: {error}") from None
    return parse_request(message, len(descriptors)), descriptors


def _launch(channel: Channel, run: Run) -> int:
    with failures_as_125():
        caller = identify(channel)
        if caller.user.uid == 0:
            raise InputError("root does not need the launcher", hint="run it with sudo, and pass --user")
        ceiling = read_ceiling()
        # First, so that the ceiling also limits the requests that are being parsed.
        _take_slot(caller.user, ceiling)
        channel.send({"type": "ready"})
        request, descriptors = _read_request(channel)
    console = ClientConsole(channel, descriptors[:3], request.on_terminal)

    def warn(text: str) -> None:
        console.tell({"type": "warning", "text": text})

    report = descriptors[3] if request.settings.report else None
    client = LauncherClient(
        caller, ceiling, console, warn, request.folder, request.environ, request.variables, report
    )
    return run(request.settings, request.style, client)


def serve_client(channel: Channel, run: Run) -> None:
    channel.link.settimeout(_TIMEOUT_SECONDS)
    with suppress(EOFError, ConnectionError, TimeoutError):
        try:
            channel.send({"type": "exit", "status": _launch(channel, run)})
        except FencekernelError as error:
            channel.send({"type": "error", **error_members(error)})
