"""Ties a run to the terminal and the standard streams of the person who started it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from fencekernel.sandbox.launch import Launched, User
from fencekernel.sandbox.lifecycle import terminal_restored
from fencekernel.sandbox.terminal import Job
from fencekernel.system.terminal import TerminalRelay, is_interactive


class Console:
    """This process's own terminal and streams, as under sudo. The launcher has a subclass for its clients."""

    def __init__(self) -> None:
        self.streams: Sequence[int] = (0, 1, 2)
        self.wants_terminal = is_interactive()
        self._relay: TerminalRelay | None = None

    @property
    def is_gone(self) -> bool:
        return False

    def job(self, user: User, terminal: Sequence[int]) -> Job | None:
        """Say how the command is to start. `terminal` is a master and a slave, if one was wanted."""
        if not terminal:
            return None
        master, slave = terminal
        self._relay = TerminalRelay(master)
        return Job(user.uid, user.gid, [slave if os.isatty(one) else one for one in self.streams], slave)

    def restoring(self) -> AbstractContextManager[None]:
        """Return a block after which the terminal is as it was."""
        return terminal_restored()

    @contextmanager
    def attached(self, launched: Launched) -> Iterator[None]:
        """Relay until the block ends, which it should once the command's processes are gone."""
        with self._relay.relayed() if self._relay else nullcontext():
            yield

    def suspend(self) -> None:
        """Stop the user's job, as the command has stopped. Return once their shell continues it."""
        if self._relay:
            self._relay.suspend()
