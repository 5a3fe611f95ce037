"""The life of an enclosure: set up, commands started and waited for, and everything taken away again."""

import os
import signal
import termios
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from fencekernel.model.errors import FencekernelError
from fencekernel.sandbox.launch import Command, launch
from fencekernel.sandbox.resources import RunResources, clear_leftovers, require_ready_host

if TYPE_CHECKING:
    from fencekernel.sandbox.audit_source import RunSource

_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_FORWARDED = {*_ENDING, signal.SIGUSR1, signal.SIGUSR2}
_AWAITED = {*_FORWARDED, signal.SIGCHLD}
_SENT_BY_KERNEL = 0x80
_IDLE = 0.05


class Sandbox:
    def __init__(self, resources: RunResources, cleanup: ExitStack) -> None:
        self.resources, self.cleanup = resources, cleanup

    def listen(self) -> "RunSource":
        """Call this once the profile is on its way, since these imports are slow too."""
        from fencekernel.sandbox.audit_source import RunSource

        self.source = RunSource(self.resources)
        self.cleanup.callback(self.source.close)
        return self.source

    def start(self, command: Command) -> int:
        self.stop_if_asked()
        pid = launch(self.resources, command)
        self.source.launched.add(pid)
        return pid

    def stop_if_asked(self) -> None:
        if signal.sigtimedwait(_ENDING, 0):
            raise KeyboardInterrupt

    def pause(self) -> None:
        signal.sigtimedwait({signal.SIGCHLD}, _IDLE if self.source.is_idle else 0)

    def wait(self, pid: int, poll: Callable[[], None]) -> int:
        """Pass on our signals until the command ends. Return its status as a shell would."""
        while (status := exit_status(pid)) is None:
            poll()
            sent = signal.sigtimedwait(_AWAITED, _IDLE if self.source.is_idle else 0)
            # Ctrl-C has reached the command already, since it shares our terminal. A hang-up may not have.
            is_typed = sent and sent.si_code == _SENT_BY_KERNEL and sent.si_signo != signal.SIGHUP
            if sent and sent.si_signo in _FORWARDED and not is_typed:
                os.kill(pid, sent.si_signo)
        return status


def exit_status(pid: int) -> int | None:
    ended, status = os.waitpid(pid, os.WNOHANG)
    code = os.waitstatus_to_exitcode(status)
    return None if not ended else code if code >= 0 else 128 - code


@contextmanager
def terminal_restored() -> Iterator[None]:
    """A program that is killed leaves the terminal raw, or in the hands of a process group that is gone."""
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
def open_sandbox(title: str, tell: Callable[[str], None]) -> Iterator[Sandbox]:
    """Signals wait from here on, so that none comes between making a thing and undertaking to remove it."""
    require_ready_host()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    for note in clear_leftovers():
        tell(note)
    resources = RunResources.new(title)
    try:
        with ExitStack() as cleanup:
            resources.create()
            yield Sandbox(resources, cleanup)
    finally:
        try:
            resources.remove()
        except (FencekernelError, OSError) as error:
            tell(f"cannot clear up, and the next run will try again: {error}")
        # These were meant for the command, and must not cost its report.
        while signal.sigtimedwait(_AWAITED, 0):
            continue
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
