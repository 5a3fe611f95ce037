"""Starts a command as a job in a session of its own, with a terminal of its own if it is to have one."""

import fcntl
import os
import signal
import termios
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

from fencekernel.system import linux


class Job(NamedTuple):
    """How a command is tied to its user's terminal or streams, when it does not simply inherit them."""

    uid: int
    gid: int
    # The descriptors that become its standard input, output and error.
    streams: Sequence[int]
    # The slave of a pseudo-terminal, which becomes its controlling terminal.
    terminal: int | None = None

    def start_session(self, report_pid: Callable[[int], None]) -> None:
        """Make the calling process a session leader, and return in a child that has its own process group.

        The command cannot lead the session itself: the kernel would then ignore its Ctrl-Z.
        """
        os.setsid()
        if self.terminal is not None:
            os.fchown(self.terminal, self.uid, -1)
            fcntl.ioctl(self.terminal, termios.TIOCSCTTY, 0)
        for number, descriptor in enumerate(self.streams):
            os.dup2(descriptor, number)
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if pid := os.fork():
            report_pid(pid)
            self._lead(pid)
        os.setpgid(0, 0)
        if self.terminal is not None:
            os.tcsetpgrp(self.terminal, os.getpid())

    def _lead(self, pid: int) -> NoReturn:
        """Pass signals on to the command, stop when it stops on its terminal, and exit with its status."""
        linux.close_all_but(set())
        linux.become(self.uid, self.gid, [])
        linux.die_with_parent()
        while True:
            number = signal.sigwait(signal.valid_signals())
            with suppress(OSError):
                if number == signal.SIGCONT:
                    os.killpg(pid, number)
                elif number != signal.SIGCHLD:
                    os.kill(pid, number)
            changed, status = os.waitpid(pid, os.WNOHANG | (0 if self.terminal is None else os.WUNTRACED))
            if changed and os.WIFSTOPPED(status):
                os.kill(os.getpid(), signal.SIGSTOP)
            elif changed:
                code = os.waitstatus_to_exitcode(status)
                os._exit(code if code >= 0 else 128 - code)
