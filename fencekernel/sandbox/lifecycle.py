"""Sets up a sandbox, starts commands in it, waits for them, and tears it down."""

import os
import signal
import termios
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fencekernel.model.errors import FencekernelError, Warn
from fencekernel.model.gap import Gap
from fencekernel.sandbox import cgroup, host
from fencekernel.sandbox.launch import Command, Launched, launch
from fencekernel.sandbox.resources import RunResources, clear_leftovers, require_ready_host
from fencekernel.system.requests import Handlers

_TERMINATING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_FORWARDED = {*_TERMINATING, signal.SIGUSR1, signal.SIGUSR2}
_AWAITED = {*_FORWARDED, signal.SIGCHLD}
_SI_KERNEL = 0x80
_POLL_SECONDS = 0.5


class Sandbox:
    """Starts commands under one run's resources, and holds the source of their audit events."""

    def __init__(self, resources: RunResources, cleanup: ExitStack) -> None:
        self.resources, self.cleanup = resources, cleanup

    def listen(self) -> None:
        """Start reading audit events. The import is slow, so call this while the profile compiles."""
        from fencekernel.sandbox.audit_source import RunSource
        from fencekernel.telemetry.audit.health import Health

        self._health = Health(needs_auditd=False)
        self.source = RunSource(self.resources)
        self.cleanup.callback(self.source.close)

    @property
    def handlers(self) -> Handlers:
        """What the source asks of root, when it is read in another process."""
        return {"remove_rules": self.resources.remove_rules, "mark": self._mark, "lost": self._lost}

    def _mark(self) -> str:
        """Log a record with a new text, and return that text."""
        text = f"{self.resources.key}-{time.monotonic_ns()}"
        host.run_tool("auditctl", "-m", text)
        return text

    def _lost(self) -> list[Gap]:
        return [gap for gap in self._health.losses() if gap.kind == "lost"]

    def start(self, command: Command) -> Launched:
        self.stop_if_asked()
        return launch(self.resources, command)

    def stop_if_asked(self) -> None:
        if signal.sigtimedwait(_TERMINATING, 0):
            raise KeyboardInterrupt

    def wait(self, pid: int, poll: Callable[[], None], suspend: Callable[[], None] | None = None) -> int:
        """Forward signals until the command ends. Return its status as a shell would.

        `suspend` is called when the command has stopped, and returns when it is to continue.
        """
        while (status := exit_status(pid)) is None:
            poll()
            if suspend and _is_stopped(pid):
                suspend()
                os.kill(pid, signal.SIGCONT)
            sent = signal.sigtimedwait(_AWAITED, _POLL_SECONDS)
            # Ctrl-C has reached the command already, if it shares our terminal. A hang-up may not have.
            is_typed = sent and sent.si_code == _SI_KERNEL and sent.si_signo != signal.SIGHUP
            if sent and sent.si_signo in _FORWARDED and not is_typed:
                os.kill(pid, sent.si_signo)
        return status


def _is_stopped(pid: int) -> bool:
    change = os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
    return change is not None and change.si_code == os.CLD_STOPPED


def exit_status(pid: int) -> int | None:
    ended, status = os.waitpid(pid, os.WNOHANG)
    if not ended:
        return None
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


@contextmanager
def terminal_restored() -> Iterator[None]:
    """Restore the terminal afterwards. A killed program leaves it raw, or with a dead foreground group."""
    modes = None
    with suppress(OSError, termios.error):
        modes = termios.tcgetattr(0) if os.tcgetpgrp(0) == os.getpgrp() else None
    try:
        yield
    finally:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTOU})
        with suppress(OSError, termios.error):
            if modes and not _group_exists(os.tcgetpgrp(0)):
                os.tcsetpgrp(0, os.getpgrp())
            if modes and os.tcgetpgrp(0) == os.getpgrp():
                termios.tcsetattr(0, termios.TCSANOW, modes)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _group_exists(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except ProcessLookupError:
        return False
    return True


@contextmanager
def open_sandbox(
    title: str, warn: Warn, uid: int | None = None, *, is_limited: bool = False, callers: Path | None = None
) -> Iterator[Sandbox]:
    """Yield a sandbox, then remove it. Signals are blocked meanwhile, so that none can skip a cleanup.

    `uid` is the user whose cgroup limits apply, and `is_limited` says that it will get limits of its own.
    `callers` is the cgroup of the process that asked for it, if that is not this one.
    """
    require_ready_host()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    for note in clear_leftovers():
        warn(note)
    resources = RunResources.claim(title, uid or 0)
    try:
        with ExitStack() as cleanup:
            callers = callers or cgroup.of("self")
            resources.create(cgroup.choose_parent(callers, uid, needs_controllers=is_limited), callers)
            yield Sandbox(resources, cleanup)
    finally:
        try:
            resources.remove()
        except (FencekernelError, OSError) as error:
            warn(f"cannot clean up, and the next run will try again: {error}")
        # Discard pending signals: they were meant for the command, and would stop us before its report.
        while signal.sigtimedwait(_AWAITED, 0):
            continue
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
