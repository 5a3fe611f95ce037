"""Runs the supervisor: a process with the user's ids, which answers a command's supervised system calls."""

import errno
import json
import os
import select
import socket
import threading
import time
from contextlib import suppress

from fencekernel.model.event import Event
from fencekernel.model.paths import ask_socket
from fencekernel.policy.model import Policy
from fencekernel.sandbox import seccomp
from fencekernel.sandbox.control_link import ControlLink
from fencekernel.sandbox.helper_process import HelperProcess, Work
from fencekernel.sandbox.launch import User
from fencekernel.sandbox.supervisor.asking import serve_requests
from fencekernel.sandbox.supervisor.connections import NETLINK_SOCK_DIAG, Connections
from fencekernel.sandbox.supervisor.git_files import GitFiles
from fencekernel.sandbox.supervisor.git_sweep import sweep
from fencekernel.sandbox.supervisor.notification import Notification
from fencekernel.system import linux
from fencekernel.system.channel import Channel
from fencekernel.telemetry.audit import netlink, supervised
from fencekernel.text.display import first_and_count, shorten

# Escaped for JSON, these still fit in one message.
_MAX_WARNINGS, _MAX_WARNING_LENGTH = 10, 400
_NOT_SWEPT = "the search for planted git folders did not finish"
_SWEEP_TIMEOUT_SECONDS = 60
# File times come from the kernel's coarse clock.
_CLOCK_MARGIN_SECONDS = 0.1


class _Server:
    def __init__(self, policy: Policy, control: Channel, asked: socket.socket, *, with_git: bool) -> None:
        self._policy, self._control, self._asked = policy, ControlLink(control), asked
        # Every policy that the run has had. The last is in force.
        self._policies = [policy]
        self._audit, self._began = netlink.new_socket(), time.time() - _CLOCK_MARGIN_SECONDS
        self._git = GitFiles(policy, self._log) if with_git else None
        self._names = seccomp.supervised_calls()

    def _log(self, event: Event) -> None:
        """Put a call in the audit log, which has no record of one that the kernel did not carry out."""
        with suppress(OSError):
            netlink.send_message(self._audit, supervised.encode(event))

    def serve(self, channel: socket.socket) -> None:
        # Each mode that it is asked for has had the caller's umask applied already.
        os.umask(0)
        listener, table = socket.recv_fds(channel, 1, 2)[1]
        for descriptor in (listener, table):
            os.set_inheritable(descriptor, False)
        connections = Connections(
            self._policy, socket.socket(fileno=table), self._log, self._asked.getsockname()
        )
        self._control.start(self._policies.append)
        threading.Thread(target=serve_requests, args=(self._asked, self._control), daemon=True).start()
        poller = select.poll()
        poller.register(listener, select.POLLIN)
        poller.register(channel, select.POLLIN)
        while dict(poller.poll()).get(listener) == select.POLLIN:
            if (latest := self._policies[-1]) is not self._policy:
                self._policy = latest
                connections.use(latest)
                if self._git:
                    self._git.use(latest)
            # The caller may have been interrupted meanwhile.
            with suppress(FileNotFoundError):
                self._answer(Notification(listener), connections)
        if channel.recv(1):
            # What was writable for a while, by a grant, may have been planted in too.
            granted = {rule: None for policy in self._policies for rule in policy.rules if rule.allow}
            widest = self._policy.with_rules(
                [*granted, *(rule for rule in self._policy.rules if not rule.allow)]
            )
            warnings = first_and_count(sweep(widest, self._began), _MAX_WARNINGS)
            channel.send(
                json.dumps({"warnings": [shorten(text, _MAX_WARNING_LENGTH) for text in warnings]}).encode()
            )

    def _answer(self, call: Notification, connections: Connections) -> None:
        syscall = self._names[call.number]
        try:
            if syscall == "connect":
                connections.connect(call)
            elif self._git and (result := self._git.answer(call, syscall)) is not None:
                call.answer(result)
            else:
                call.let_continue()
        except OSError as error:
            call.answer(-(error.errno or errno.EIO))
        except Exception:
            # A process that is exiting has no status to read, and threads can run out.
            call.answer(-errno.EAGAIN)


class Supervisor(HelperProcess):
    """The supervisor's process. If it dies, the calls that it would have answered fail."""

    def __init__(self, policy: Policy, label: str, user: User, mounts: int, control: Channel) -> None:
        with_git = "git" in policy.runtimes

        def prepare() -> Work:
            asked = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            os.umask(0o077)
            asked.bind(ask_socket(label))
            os.chown(ask_socket(label), user.uid, user.gid)
            asked.listen()
            server = _Server(policy, control, asked, with_git=with_git)
            linux.enter_mounts(mounts)
            return server.serve

        # It reads the memory of processes that forbid that to their own user, as Codex does.
        capabilities = (linux.CAP_SYS_PTRACE, linux.CAP_AUDIT_WRITE)
        super().__init__("supervisor", prepare, [mounts, control.fileno()], user, capabilities)
        self._with_git = with_git

    def attach(self) -> None:
        """Put the calling process under supervision. Call it in the run's network namespace."""
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_SOCK_DIAG) as table:
            listener = seccomp.load_supervision(with_git=self._with_git)
            socket.send_fds(self.channel, [b"."], [listener, table.fileno()])
            os.close(listener)

    def finish(self, *, changed_files: bool) -> list[str]:
        """Return warnings about what the command left. Call it once the command's processes are gone."""
        list(self.messages())
        if not (self._with_git and changed_files):
            return []
        if self.has_died:
            return [_NOT_SWEPT]
        self.channel.send(b".")
        select.select([self.channel], [], [], _SWEEP_TIMEOUT_SECONDS)
        answers = [message["warnings"] for message in self.messages() if "warnings" in message]
        self.has_died = False
        return list(map(str, answers[0])) if answers else [_NOT_SWEPT]
