"""Gives a command a terminal of its own, and relays it to the user's."""

import fcntl
import os
import select
import signal
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from fencekernel.system import linux
from fencekernel.system.files import write_all

_RESIZE_POLL_SECONDS = 0.1
_DRAIN_SECONDS = 10.0
_CHUNK_BYTES = 1 << 14


def is_interactive() -> bool:
    """Return whether both input and output are our terminal, with us in its foreground."""
    with suppress(OSError):
        return os.isatty(1) and os.tcgetpgrp(0) == os.getpgrp() and os.fstat(0).st_rdev == os.fstat(1).st_rdev
    return False


class Terminal:
    """A pseudo-terminal that starts with the modes and the size of the user's."""

    def __init__(self, master: int, slave: int, uid: int) -> None:
        self._master, self._slave, self._uid = master, slave, uid
        self._modes = termios.tcgetattr(0)
        self._has_ended = threading.Event()
        os.fchown(slave, uid, -1)
        termios.tcsetattr(slave, termios.TCSANOW, self._modes)
        self._copy_size()

    def _copy_size(self) -> None:
        with suppress(OSError):
            fcntl.ioctl(self._master, termios.TIOCSWINSZ, fcntl.ioctl(0, termios.TIOCGWINSZ, bytes(8)))

    def start_session(self, report_pid: Callable[[int], None]) -> None:
        """Make the calling process the terminal's session leader, and return in a foreground child of it.

        The command cannot lead the session itself: the kernel would then ignore its Ctrl-Z.
        """
        os.setsid()
        fcntl.ioctl(self._slave, termios.TIOCSCTTY, 0)
        for stream in filter(os.isatty, range(3)):
            os.dup2(self._slave, stream)
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if pid := os.fork():
            report_pid(pid)
            self._lead(pid)
        os.setpgid(0, 0)
        os.tcsetpgrp(0, os.getpid())

    def _lead(self, pid: int) -> NoReturn:
        """Pass signals on to the command, stop when it stops, and exit with its status."""
        linux.close_all_but(set())
        os.setresuid(self._uid, self._uid, self._uid)
        linux.die_with_parent()
        while True:
            number = signal.sigwait(signal.valid_signals())
            with suppress(OSError):
                if number == signal.SIGCONT:
                    os.killpg(pid, number)
                elif number != signal.SIGCHLD:
                    os.kill(pid, number)
            changed, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED)
            if changed and os.WIFSTOPPED(status):
                os.kill(os.getpid(), signal.SIGSTOP)
            elif changed:
                code = os.waitstatus_to_exitcode(status)
                os._exit(code if code >= 0 else 128 - code)

    def suspend(self) -> None:
        """Stop our own job, as the command has stopped. Return once the user's shell continues it."""
        self._restore()
        os.kill(0, signal.SIGTSTP)
        with suppress(termios.error):
            tty.setraw(0, termios.TCSANOW)

    def _restore(self) -> None:
        with suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, self._modes)

    @contextmanager
    def relayed(self) -> Iterator[None]:
        """Relay until the block ends, which it should once the command's processes are gone."""
        os.close(self._slave)
        tty.setraw(0, termios.TCSANOW)
        output = threading.Thread(target=self._copy_output, daemon=True)
        output.start()
        threading.Thread(target=self._copy_input, daemon=True).start()
        try:
            yield
            output.join(_DRAIN_SECONDS)
        finally:
            self._has_ended.set()
            self._restore()

    def _copy_output(self) -> None:
        with suppress(OSError):
            while data := os.read(self._master, _CHUNK_BYTES):
                # After a hang-up the output is still read, so that the command does not block on it.
                with suppress(OSError):
                    write_all(1, data)

    def _copy_input(self) -> None:
        with suppress(OSError):
            while not self._has_ended.is_set():
                is_ready = select.select([0], [], [], _RESIZE_POLL_SECONDS)[0]
                self._copy_size()
                if is_ready and not self._has_ended.is_set():
                    if not (data := os.read(0, _CHUNK_BYTES)):
                        return
                    write_all(self._master, data)
