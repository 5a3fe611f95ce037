"""Calls a function in a child process that is a user, so that root opens no path of theirs."""

import gc
import os
import resource
import signal
from collections.abc import Callable, Collection, Mapping

from fencekernel.model.errors import FencekernelError, error_members, reason_for
from fencekernel.model.json_values import JsonObject
from fencekernel.sandbox.launch import User
from fencekernel.system import linux
from fencekernel.system.channel import Channel
from fencekernel.system.root_client import checked

TIMEOUT_SECONDS = 60
_MAX_MEMORY_BYTES, _MAX_RESULT_BYTES = 1 << 30, 16 << 20


def take_variables(environ: Mapping[str, str]) -> None:
    """Make a caller's variables our own. Root must never call this."""
    os.environ.clear()
    os.environ.update(environ)
    # Only Python is to see them. The loader and the C library would run code that some of them name.
    for name in environ.keys() - {"TZ"}:
        os.unsetenv(name)


def _result(user: User, work: Callable[[], JsonObject]) -> JsonObject:
    try:
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
        # After this change of ids, the user can signal the process but cannot trace it.
        linux.become(user.uid, user.gid, user.groups)
        linux.forbid_new_privileges()
        linux.die_with_parent()
        return work()
    except FencekernelError as error:
        return {"type": "error", **error_members(error)}
    except OSError as error:
        return {"type": "error", **error_members(FencekernelError(reason_for(error), source=error.filename))}
    except Exception as error:
        return {"type": "error", **error_members(FencekernelError(f"internal error: {error!r}"))}


def call_as(
    user: User,
    work: Callable[[], JsonObject],
    kept: Collection[int] = (),
    purpose: str = "reading the manifest",
    seconds: float = TIMEOUT_SECONDS,
) -> JsonObject:
    """Return what `work` returns, or raise what it raises. It has only the descriptors `kept`."""
    ours, theirs = Channel.pair()
    if (pid := os.fork()) == 0:
        try:
            # Collecting an inherited object would close its descriptor, whose number may be reused.
            gc.freeze()
            linux.close_all_but({theirs.fileno(), *kept})
            theirs.send(_result(user, work))
        finally:
            os._exit(0)
    theirs.close()
    ours.link.settimeout(seconds)
    try:
        return checked(ours.receive(_MAX_RESULT_BYTES))
    except (EOFError, TimeoutError, ValueError):
        hint = "check for a file system that hangs, or a file that is a pipe or is very large"
        raise FencekernelError(f"{purpose} as {user.name} did not finish", hint=hint) from None
    finally:
        ours.close()
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
