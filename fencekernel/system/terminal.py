"""Relays between the user's terminal and a command's own pseudo-terminal."""

import fcntl
import os
import select
import signal
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from fencekernel.system.files import write_all

_RESIZE_POLL_SECONDS = 0.1
_DRAIN_SECONDS = 10.0
_CHUNK_BYTES = 1 << 14


def is_interactive() -> bool:
    """Return whether both input and output are our terminal, with us in its foreground."""
    with suppress(OSError):
        return os.isatty(1) and os.tcgetpgrp(0) == os.getpgrp() and os.fstat(0).st_rdev == os.fstat(1).st_rdev
    return False


class TerminalRelay:
    """Holds the master of a pseudo-terminal, which it gives the modes and the size of the user's."""

    def __init__(self, master: int) -> None:
        # A launch with no terminal does without this import.
        import threading

        self._master, self._thread = master, partial(threading.Thread, daemon=True)
        self._modes = termios.tcgetattr(0)
        self._has_ended = threading.Event()
        termios.tcsetattr(master, termios.TCSANOW, self._modes)
        self._copy_size()

    def _copy_size(self) -> None:
        with suppress(OSError):
            fcntl.ioctl(self._master, termios.TIOCSWINSZ, fcntl.ioctl(0, termios.TIOCGWINSZ, bytes(8)))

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
        tty.setraw(0, termios.TCSANOW)
        output = self._thread(target=self._copy_output)
        output.start()
        self._thread(target=self._copy_input).start()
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
