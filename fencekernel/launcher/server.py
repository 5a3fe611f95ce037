"""Accepts the launcher's connections, and forks a supervisor for each, with everything already loaded."""

import gc
import os
import select
import signal
import socket
import sys
import traceback
from collections import Counter
from contextlib import suppress

from fencekernel.launcher.supervisor import Run, serve_client
from fencekernel.launcher.warm_up import warm_up
from fencekernel.model.errors import CANNOT_CONFINE, InputError, error_members
from fencekernel.policy.ceiling import MAX_RUNS_PER_USER
from fencekernel.sandbox.resources import clear_leftovers
from fencekernel.system import linux, systemd
from fencekernel.system.channel import Channel

_FIRST_PASSED_DESCRIPTOR = 3
# Anyone can connect, and each connection costs a process until it is refused.
_MAX_CONNECTIONS_PER_USER = MAX_RUNS_PER_USER + 8


def _listener() -> socket.socket:
    if os.geteuid() != 0 or os.environ.pop("LISTEN_PID", None) != str(os.getpid()):
        hint = "start it with: sudo systemctl start fencekernel-launcher.socket"
        raise InputError("the launcher is started by systemd, through its socket", hint=hint)
    return socket.socket(fileno=_FIRST_PASSED_DESCRIPTOR)


def _fork_supervisor(channel: Channel, run: Run) -> int:
    if pid := os.fork():
        return pid
    status = 1
    try:
        os.setsid()
        linux.close_all_but({channel.fileno()})
        serve_client(channel, run)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _clear_leftovers() -> None:
    for note in clear_leftovers():
        print(note, file=sys.stderr, flush=True)


def serve(run: Run) -> None:
    """Serve until a signal ends this process. The runs in progress go on without it."""
    listener = _listener()
    os.umask(0o022)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    warm_up()
    _clear_leftovers()
    # A collection in a child would otherwise write to every page that it shares with us.
    gc.freeze()
    systemd.notify_ready("waiting for users' runs")
    # By its pidfd: each supervisor's pid, and its user.
    supervisors: dict[int, tuple[int, int]] = {}
    while True:
        poller = select.poll()
        for source in (listener.fileno(), *supervisors):
            poller.register(source, select.POLLIN)
        ready = dict(poller.poll())
        for descriptor in ready.keys() & supervisors.keys():
            os.close(descriptor)
            # A supervisor that was killed leaves its run's processes, and their grants.
            if os.waitpid(supervisors.pop(descriptor)[0], 0)[1]:
                _clear_leftovers()
        if listener.fileno() not in ready:
            continue
        with suppress(OSError), listener.accept()[0] as link:
            channel = Channel(link)
            uid = channel.peer()[1]
            if Counter(owner for _, owner in supervisors.values())[uid] < _MAX_CONNECTIONS_PER_USER:
                pid = _fork_supervisor(channel, run)
                supervisors[os.pidfd_open(pid)] = pid, uid
            else:
                link.setblocking(False)
                refusal = error_members(InputError("you have too many connections to the launcher"))
                channel.send({"type": "error", **refusal, "exit_code": CANNOT_CONFINE})
