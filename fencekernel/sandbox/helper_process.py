"""Runs code that parses untrusted bytes in a child process that is not root."""

import gc
import json
import os
import resource
import signal
import socket
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

from fencekernel.sandbox.launch import LaunchError, User
from fencekernel.system import linux

MAX_MESSAGE_BYTES = 1 << 16
NOBODY = User("nobody", 65534, 65534, [], "/", "")
_READY = b"ready"
Work = Callable[[socket.socket], None]


def _in_child(
    channel: socket.socket, prepare: Callable[[], Work], kept: Collection[int], become: Callable[[], None]
) -> None:
    # Collecting an inherited object would close its descriptor, whose number may have been reused.
    gc.freeze()
    os.setsid()
    os.chdir("/")
    linux.close_all_but({channel.fileno(), *kept})
    for descriptor in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    work = prepare()
    become()
    # The launcher also refuses such a process, so nothing can be granted by way of a helper.
    linux.forbid_new_privileges()
    linux.die_with_parent()
    channel.send(_READY)
    work(channel)


class HelperProcess:
    """An unprivileged child process that reports to its parent in JSON messages."""

    def __init__(
        self,
        name: str,
        prepare: Callable[[], Work],
        kept: Collection[int] = (),
        user: User = NOBODY,
        capabilities: Collection[int] = (),
    ) -> None:
        """`prepare` runs as root, and must import all that is needed: the user may not read our files."""
        self.channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._pid = os.fork()
        if self._pid == 0:
            try:
                _in_child(
                    theirs, prepare, kept, lambda: linux.become(user.uid, user.gid, user.groups, capabilities)
                )
            except Exception as error:
                theirs.send(json.dumps(repr(error)[:1000]).encode())
            finally:
                os._exit(1)
        theirs.close()
        self.has_died = False
        if (data := self.channel.recv(MAX_MESSAGE_BYTES)) != _READY:
            raise LaunchError(f"the {name} did not start: {data.decode() or 'its process died'}")

    def messages(self) -> Iterator[dict[str, Any]]:
        with suppress(BlockingIOError):
            with suppress(ConnectionResetError):
                while data := self.channel.recv(MAX_MESSAGE_BYTES, socket.MSG_DONTWAIT):
                    if isinstance(message := json.loads(data), dict):
                        yield message
            self.has_died = True

    def close(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
