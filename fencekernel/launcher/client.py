"""Asks the launcher for a run, and stands for the command in the user's shell until it ends."""

import json
import os
import pwd
import signal
from contextlib import ExitStack, suppress

from fencekernel.launcher.request import MAX_REQUEST_BYTES, LaunchRequest
from fencekernel.model.errors import CANNOT_CONFINE, FencekernelError, InputError, Warn, reason_for
from fencekernel.model.paths import LAUNCHER_SOCKET
from fencekernel.run.settings import ReportStyle, RunSettings
from fencekernel.system.channel import Channel
from fencekernel.system.files import ResultFile
from fencekernel.system.root_client import checked, connect_to_root
from fencekernel.system.terminal import TerminalRelay, is_interactive
from fencekernel.system.variables import chosen_variables

# A terminal sends the first ones to a whole job. The others are usually sent to one process.
_TO_GROUP = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGWINCH)
_TO_PROCESS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_MAX_MESSAGE_BYTES = 1 << 20


def _refuse_others(settings: RunSettings) -> None:
    options, own = settings.command.options, pwd.getpwuid(os.getuid())
    if options.user not in (None, own.pw_name, str(own.pw_uid)):
        raise InputError("without sudo, a command runs only as you", hint="leave out --user")
    if options.home and os.path.realpath(options.home) != os.path.realpath(own.pw_dir):
        raise InputError("without sudo, ~ is your own home", hint="leave out --home")


def _connect() -> Channel:
    try:
        return connect_to_root(LAUNCHER_SOCKET)
    except (FileNotFoundError, ConnectionRefusedError):
        hint = "run it with sudo. For runs without sudo, install the Debian package: it has the launcher"
        if os.path.exists("/lib/systemd/system/fencekernel-launcher.socket"):
            hint = "run it with sudo; or start the launcher: sudo systemctl start fencekernel-launcher.socket"
        raise FencekernelError(
            "only root can confine a command, and no launcher is running", hint=hint
        ) from None


def _streams() -> list[int]:
    """Return the standard streams, after opening /dev/null for any that is closed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) < 3:
        continue
    os.close(descriptor)
    return [0, 1, 2]


class _Run:
    def __init__(self, launcher: Channel, warn: Warn) -> None:
        self._launcher, self._warn = launcher, warn
        self._relay: TerminalRelay | None = None
        self._pid: int | None = None
        self.has_started = False

    def follow(self) -> int:
        with ExitStack() as relaying:
            while True:
                message, descriptors = self._launcher.receive_with(1, _MAX_MESSAGE_BYTES)
                match checked(message)["type"]:
                    case "exit":
                        return int(message["status"])
                    case "warning":
                        self._warn(message["text"])
                        # Root waits for no answer to this one.
                        continue
                    case "terminal":
                        self._relay = TerminalRelay(descriptors[0])
                    case "starting":
                        self._hold_signals()
                    case "started":
                        self._pid, self.has_started = message["pid"], True
                        if self._relay:
                            relaying.enter_context(self._relay.relayed())
                        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
                        continue
                    case "stopped" if self._relay:
                        self._relay.suspend()
                    case "ended":
                        self._pid = None
                        relaying.close()
                self._launcher.send({})

    def _hold_signals(self) -> None:
        """From now on signals are the command's. They wait until its pid is known."""
        handlers = dict.fromkeys((*_TO_GROUP, *_TO_PROCESS), self._forward)
        if self._relay:
            del handlers[signal.SIGWINCH]
        else:
            handlers[signal.SIGTSTP] = self._suspend
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, handlers)
        for number, handler in handlers.items():
            # As under nohup.
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, handler)

    def _forward(self, number: int, frame: object) -> None:
        with suppress(OSError):
            if self._pid:
                (os.kill if number in _TO_PROCESS else os.killpg)(self._pid, number)

    def _suspend(self, number: int, frame: object) -> None:
        self._forward(number, frame)
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        signal.signal(number, self._suspend)
        self._forward(signal.SIGCONT, frame)


def run_through_launcher(settings: RunSettings, style: ReportStyle, warn: Warn) -> int:
    """Return the command's exit status."""
    run = None
    try:
        _refuse_others(settings)
        descriptors = _streams()
        variables = chosen_variables(settings.command.env, settings.command.env_file, warn)
        on_terminal = list(filter(os.isatty, descriptors)) if is_interactive() else []
        if settings.report:
            descriptors.append(ResultFile(settings.report).descriptor)
        environ = {name: value for name, value in os.environ.items() if name}
        request = LaunchRequest(settings, style, os.getcwd(), environ, variables, on_terminal)
        if len(json.dumps(message := request.to_message())) > MAX_REQUEST_BYTES:
            hint = "pass a long text in a file, or on standard input"
            raise InputError(f"the arguments and variables take over {MAX_REQUEST_BYTES >> 20} MB", hint=hint)
        launcher = _connect()
        checked(launcher.receive())
        launcher.send(message, descriptors)
        run = _Run(launcher, warn)
        return run.follow()
    except (EOFError, ConnectionError):
        failure = FencekernelError(
            "the launcher ended the connection", hint="see: journalctl -u fencekernel-launcher"
        )
        # The command is killed with the launcher's process.
        failure.exit_code = 128 + signal.SIGKILL if run and run.has_started else CANNOT_CONFINE
        raise failure from None
    except (FencekernelError, OSError) as error:
        if isinstance(error, FencekernelError) and run:
            raise
        failure = (
            error
            if isinstance(error, FencekernelError)
            else FencekernelError(reason_for(error), source=error.filename)
        )
        failure.exit_code = CANNOT_CONFINE
        raise failure from None
