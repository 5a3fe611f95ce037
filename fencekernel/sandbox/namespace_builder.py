"""Builds a namespace in a child process, so that the launcher stays in its own."""

import json
import os
import socket
from collections.abc import Callable

from fencekernel.sandbox.launch import LaunchError

# The kernel passes at most this many descriptors in one message.
_MAX_DESCRIPTORS = 253
DescriptorGroups = list[list[int]]


def start_in_child(what: str, build: Callable[[], DescriptorGroups]) -> Callable[[], DescriptorGroups]:
    """Run `build` in a child. Return a function that waits for it, and returns the descriptors it made."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if (pid := os.fork()) == 0:
        try:
            groups = build()
            sizes = json.dumps(list(map(len, groups))).encode()
            socket.send_fds(theirs, [sizes], [descriptor for group in groups for descriptor in group])
        except BaseException as error:
            theirs.send(json.dumps(str(error)[:1000] or repr(error)).encode())
        finally:
            os._exit(0)
    theirs.close()

    def finish() -> DescriptorGroups:
        with ours:
            message, held, _, _ = socket.recv_fds(ours, 1 << 13, _MAX_DESCRIPTORS)
        os.waitpid(pid, 0)
        answer = json.loads(message or '"its process died"')
        if isinstance(answer, str):
            raise LaunchError(f"cannot make {what}: {answer}")
        for descriptor in held:
            os.set_inheritable(descriptor, False)
        return [[held.pop(0) for _ in range(size)] for size in answer]

    return finish
