"""Runs a run's control process, which changes its grants, ends them on time, and logs the proxy's requests.

It is root, and has a session of its own, so that a stopped terminal cannot hold up an expiry.
"""

import gc
import json
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from fencekernel.model.errors import FencekernelError, InputError, error_members, reason_for
from fencekernel.model.grant import Grant
from fencekernel.model.json_values import JsonObject, typed
from fencekernel.policy.ceiling import read_ceiling
from fencekernel.policy.model import Policy
from fencekernel.policy.storage import policy_from_json, policy_to_json
from fencekernel.run.approvals import Approvals, Waiter
from fencekernel.run.plan import RunPlan, probe
from fencekernel.run.resolution import options_for, resolve_with_grants
from fencekernel.sandbox import profile_cache
from fencekernel.sandbox.caller import identify
from fencekernel.sandbox.cgroup import Cgroup
from fencekernel.sandbox.grant_book import GrantBook, log_notice, new_grant
from fencekernel.sandbox.launch import User
from fencekernel.sandbox.registry import ProfileState
from fencekernel.sandbox.resources import RunResources
from fencekernel.system.channel import Channel
from fencekernel.system.children import start_child
from fencekernel.telemetry import procfs
from fencekernel.text.display import shorten
from fencekernel.text.masking import mask_argv

_MAX_CLIENTS = 16
_HANDSHAKE_SECONDS = 5.0
# A grant for one use lapses if that use never comes.
ONCE_SECONDS = 600


class RunGrants(GrantBook):
    """A run's grants. `render` turns a policy into its profile. `source` is the base's key in the cache."""

    def __init__(
        self,
        state: ProfileState,
        base: Policy,
        plan: RunPlan,
        folder: str,
        render: Callable[[Policy], str],
        source: str,
    ) -> None:
        super().__init__(state, base, base)
        self._plan, self._folder, self._render = plan, folder, render
        self._base_source = source

    def _resolve(self, grants: Sequence[Grant], new: Grant | None) -> Policy:
        ceiling = None if all(grant.by_root for grant in grants) else read_ceiling()

        def resolve() -> JsonObject:
            options = options_for(self._plan, self._folder, self.base.private_tmp)
            options = options._replace(grants=tuple(grants), written_before=tuple(self.state.written))
            return policy_to_json(resolve_with_grants(self._plan, options, new, ceiling))

        return policy_from_json(probe(self._plan.client, resolve))

    def _load(self, policy: Policy) -> None:
        # The launch compiled the base, so the last grant ends with no wait for the compiler.
        source = self._base_source if policy is self.base else self._render(policy)
        profile_cache.start_loading(source, lambda: self._render(policy))()


class _Server:
    def __init__(
        self, book: RunGrants, cgroup: Cgroup, links: dict[str, Channel], listener: socket.socket
    ) -> None:
        self._book, self._cgroup, self._links, self._listener = book, cgroup, links, listener
        self._approvals, self._policy = Approvals(book.base), book.base
        self._clients: dict[Channel, User] = {}
        self._approvers: set[Channel] = set()
        # The tool calls in progress, and the proxy's requests that have no outcome yet.
        self._calls = ""
        self._dialling: dict[float, JsonObject] = {}

    def serve(self) -> None:
        for link in self._links.values():
            link.link.setblocking(False)
        while True:
            # The clock may jump, so the time to the next expiry is no use as a timeout.
            timeout = 0.5 if self._book.state.active else None
            poller = select.poll()
            poller.register(self._listener, select.POLLIN)
            for source in (*self._links.values(), *self._clients):
                poller.register(source, select.POLLIN)
            ready = dict(poller.poll(timeout and timeout * 1000))
            self._book.expire()
            self._spread()
            if self._links["launcher"].fileno() in ready:
                self._finish()
                return
            for name in [name for name, link in self._links.items() if link.fileno() in ready]:
                self._read_link(name)
            for client in [client for client in self._clients if client.fileno() in ready]:
                self._read_client(client)
            if self._listener.fileno() in ready:
                self._accept()

    def _finish(self) -> None:
        while "proxy" in self._links and self._read_link("proxy"):
            continue
        for message in self._dialling.values():
            self._log_request(message)

    def _spread(self) -> None:
        """Pass a new policy to the proxy and the supervisor. A failure ends this process, and so the run."""
        if self._book.policy is self._policy:
            return
        self._policy = self._book.policy
        data = json.dumps(policy_to_json(self._policy)).encode()
        for name in self._links.keys() & {"proxy", "supervisor"}:
            # It can be larger than a socket's buffer, and this process must not wait for a reader.
            with open(os.memfd_create("policy"), "w+b") as file, suppress(ConnectionError):
                file.write(data)
                file.seek(0)
                self._links[name].send({}, [file.fileno()])
        self._approvals.use(self._policy)

    def _read_link(self, name: str) -> bool:
        """Handle a message from one of the run's unprivileged processes. Return whether there was one."""
        link = self._links[name]
        try:
            message = link.receive()
        except BlockingIOError:
            return False
        except (EOFError, ValueError):
            self._links.pop(name).close()
            return False
        match name, message["type"]:
            case "proxy", "request":
                self._note_request(message)
            case "proxy" | "supervisor", "ask":
                self._hold(link, message, is_claimed=name == "supervisor")
            case "analyser", "denial" if message["action"] == "connect":
                # The proxy has made this request already, before its tool call was known.
                self._approvals.describe(message["target"], message["about"])
            case "analyser", "denial":
                self._approvals.add(message["action"], message["target"], message["about"])
            case "analyser", "calls":
                self._calls = str(message["text"])
            case "analyser", "used":
                self._used(message["grant"])
        return True

    def _used(self, grant: str) -> None:
        if grant in self._policy.once:
            self._book.end([grant], "used")
            self._spread()

    def _note_request(self, message: JsonObject) -> None:
        self._dialling[message["time"]] = message
        if message["outcome"] != "pending":
            self._log_request(self._dialling.pop(message["time"]))
        self._used(message.get("grant", ""))

    def _log_request(self, message: JsonObject) -> None:
        notice = {"kind": "request", "label": self._book.state.label, "asked": message["time"]}
        notice |= {key: message.get(key) for key in ("outcome", "wanted", "address", "why", "grant")}
        log_notice(
            notice | {"client": message["pid"], "refusal": message.get("kind") if message["why"] else None}
        )

    def _hold(self, link: Channel, message: JsonObject, *, is_claimed: bool) -> None:
        def answer(is_granted: bool) -> None:
            with suppress(OSError):
                link.send({"number": message["number"], "is_granted": is_granted})

        about = {"call": message["call"], "is_claimed": True} if is_claimed else {}
        if (
            not is_claimed
            and message["pid"] in self._cgroup.pids()
            and (argv := procfs.argv_of(message["pid"]))
        ):
            about["process"] = shorten(f"pid {message['pid']} {' '.join(mask_argv(argv))}", 300)
        waiter = Waiter(message["target"], time.monotonic() + message["seconds"], answer)
        is_granted = self._approvals.add(
            message["action"], message["target"], about, waiter if self._approvers else None
        )
        if is_granted is not None:
            answer(is_granted)

    def _accept(self) -> None:
        client = Channel(self._listener.accept()[0])
        client.link.settimeout(_HANDSHAKE_SECONDS)
        try:
            user, run = identify(client).user, self._book.state.run
            if user.uid not in (0, run and run.uid):
                raise FencekernelError("this is another user's run")
            if len(self._clients) >= _MAX_CLIENTS:
                raise FencekernelError(
                    f"{_MAX_CLIENTS} commands are connected to this run", hint="close some"
                )
        except (FencekernelError, OSError) as error:
            with suppress(OSError):
                client.send(_as_reply(error))
            client.close()
            return
        client.link.setblocking(False)
        self._clients[client] = user

    def _read_client(self, client: Channel) -> None:
        try:
            request = client.receive()
            try:
                reply = self._carry_out(client, request)
            except (FencekernelError, OSError) as error:
                reply = _as_reply(error)
            self._spread()
            client.send(reply)
        except (EOFError, ValueError, ConnectionError, BlockingIOError):
            del self._clients[client]
            self._approvers.discard(client)
            client.close()
            if not self._approvers:
                self._approvals.refuse_waiters()

    def _carry_out(self, client: Channel, request: JsonObject) -> JsonObject:
        match request.get("type"):
            case "allow":
                grant = self._book.give(_requested_grant(request, self._clients[client]))
                return {"grant": grant._asdict()}
            case "revoke":
                self._book.end([typed(request, "id", str, "")], "revoked")
            case "watch":
                self._approvers.add(client)
            case "next":
                shown = self._approvals.next()
                # Only the proxy's requests are held before their process is attributed.
                return (
                    shown | {"call": self._calls}
                    if shown.get("held") and not shown.get("is_claimed")
                    else shown
                )
            case "reject":
                self._approvals.reject(typed(request, "id", int, 0))
            case "stop":
                self._cgroup.kill()
            case _:
                raise InputError(
                    "the run does not know this request", hint="it was started by another version"
                )
        return {}


def _as_reply(error: FencekernelError | OSError) -> JsonObject:
    if isinstance(error, OSError):
        error = FencekernelError(reason_for(error), source=error.filename)
    return {"type": "error", **error_members(error)}


def _requested_grant(request: JsonObject, user: User) -> Grant:
    is_once, ttl = typed(request, "once", bool, False), typed(request, "ttl", int)
    if ttl is not None and not 0 < ttl < 1 << 32:
        raise InputError("the time is out of range", hint="give --ttl a time like 2h")
    if user.uid:
        ceiling = read_ceiling()
        ceiling.check_ttl(ttl or 0)
        ttl = ttl or ceiling.max_ttl
    action, target, reason = (typed(request, key, str, "") for key in ("action", "target", "reason"))
    grant = new_grant(
        action, target, reason, user.name, min(ttl or ONCE_SECONDS, ONCE_SECONDS) if is_once else ttl
    )
    return grant._replace(once=is_once, trusted=typed(request, "trust", bool, False), by_root=user.uid == 0)


def log_end(label: str, status: int) -> None:
    log_notice({"kind": "end", "label": label, "exit_status": status})


class RunControl:
    """The launcher's handle on the control process, and the other ends of that process's links."""

    def __init__(self) -> None:
        pairs = {name: Channel.pair() for name in ("launcher", "proxy", "supervisor", "analyser")}
        self._theirs = {name: pair[0] for name, pair in pairs.items()}
        self._launcher, self.proxy, self.supervisor, self.analyser = (pair[1] for pair in pairs.values())
        self._pid: int | None = None

    def start(self, book: RunGrants, resources: RunResources) -> None:
        """Call this once the processes at the other ends have started."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            # A socket's path has 107 bytes at most, and the longest of these is 90.
            listener.bind(book.state.socket)
            os.chmod(book.state.socket, 0o666)
            listener.listen()

            def serve() -> int:
                gc.freeze()
                try:
                    _Server(book, resources.cgroup, dict(self._theirs), listener).serve()
                finally:
                    # Nothing may run on with grants that nobody will end.
                    resources.cgroup.kill()
                try:
                    self._theirs["launcher"].receive()
                except EOFError:
                    # The launcher's process was killed, so this one clears up.
                    log_end(book.state.label, 128 + signal.SIGKILL)
                    resources.remove()
                return 0

            self._pid = start_child(
                serve, [listener.fileno(), resources.lock, *(link.fileno() for link in self._theirs.values())]
            )
        for link in (*self._theirs.values(), self.proxy, self.supervisor, self.analyser):
            link.close()

    @property
    def has_died(self) -> bool:
        poller = select.poll()
        poller.register(self._launcher, select.POLLIN)
        return bool(poller.poll(0))

    def finish(self) -> None:
        """Wait until it has logged everything. It must be gone before the profile is removed."""
        pid, self._pid = self._pid, None
        if pid:
            with suppress(OSError):
                self._launcher.send({})
            os.kill(pid, signal.SIGCONT)
            os.waitpid(pid, 0)
