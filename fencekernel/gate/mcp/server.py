"""Starts an MCP server, relays messages to and from it, and shuts it down as the protocol specifies."""

import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any, cast

from fencekernel import __version__
from fencekernel.gate.mcp.framing import read_lines
from fencekernel.gate.mcp.messages import MessageFilter
from fencekernel.gate.mcp.pins import Tool, named_tools
from fencekernel.model.errors import FencekernelError, InputError, reason_for
from fencekernel.model.labels import is_enforced

_GRACE_SECONDS = 5.0
_PENDING_ANSWERS_SECONDS = 120.0
_LISTING_TIMEOUT_SECONDS = 300.0
_MAX_PAGES = 1000
_EXEC_LABEL = "/proc/self/attr/apparmor/exec"
Server = subprocess.Popen[bytes]


def _confine(profile: str) -> None:
    with open(_EXEC_LABEL, "r+b", buffering=0) as label:
        label.write(f"exec {profile}".encode())
        if not is_enforced(os.pread(label.fileno(), 256, 0).decode(), profile):
            raise PermissionError(profile)


def start(argv: Sequence[str], profile: str | None) -> Server:
    try:
        confine = (lambda: _confine(profile)) if profile else None
        return subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, preexec_fn=confine)
    except OSError as error:
        hint = "check the server's command"
        raise InputError(f"cannot start: {reason_for(error)}", source=argv[0], hint=hint) from None
    except subprocess.SubprocessError:
        hint = "load it with `compile-apparmor --install`; a proxy that is itself confined cannot change"
        raise InputError(f"cannot start the server under the profile {profile}", hint=hint) from None


def stop(server: Server) -> int:
    """Close its input, then terminate it, then kill it. Return its status as a shell would."""
    with suppress(OSError):
        cast(IO[bytes], server.stdin).close()
    for escalate in (server.terminate, server.kill):
        try:
            server.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            escalate()
    status = server.wait()
    return status if status >= 0 else 128 - status


def relay(server: Server, message_filter: MessageFilter) -> int:
    """Relay messages in both directions until the server exits, and return its exit status."""
    # Duplicates, since a thread that waits on sys.stdin would hold its lock at exit.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    output_lock, input_lock = threading.Lock(), threading.Lock()
    to_server, from_server = cast(IO[bytes], server.stdin), cast(IO[bytes], server.stdout)

    def send_to_client(data: bytes) -> None:
        with output_lock:
            answers.write(data)
            answers.flush()

    def send_to_server(data: bytes) -> None:
        with input_lock, suppress(OSError, ValueError):
            to_server.write(data)
            to_server.flush()

    def relay_requests() -> None:
        try:
            with suppress(OSError, ValueError):
                for line in read_lines(requests):
                    passed, answer = message_filter.from_client(line)
                    send_to_client(answer)
                    send_to_server(passed)
        finally:
            with suppress(OSError):
                to_server.close()
            deadline = time.monotonic() + _PENDING_ANSWERS_SECONDS
            while message_filter.awaits_answers and time.monotonic() < deadline:
                time.sleep(0.1)
            stop(server)

    def relay_answers() -> None:
        try:
            with suppress(OSError):
                for line in read_lines(from_server):
                    passed, answer = message_filter.from_server(line)
                    send_to_client(passed)
                    if answer:
                        # Not on this thread: the server may not read until we have read more from it.
                        threading.Thread(target=send_to_server, args=(answer,), daemon=True).start()
        finally:
            stop(server)

    def on_signal(*_: object) -> None:
        server.terminate()
        threading.Thread(target=stop, args=(server,), daemon=True).start()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, on_signal)
    threading.Thread(target=relay_requests, daemon=True).start()
    (reader := threading.Thread(target=relay_answers, daemon=True)).start()
    status = server.wait()
    # A child of the server's may keep its output open.
    reader.join(_GRACE_SECONDS)
    return status if status >= 0 else 128 - status


def list_tools(server: Server) -> list[Tool]:
    """Return the server's tools, and stop it. A server that refuses `initialize` is asked without it."""
    to_server = cast(IO[bytes], server.stdin)
    lines = (line for line in read_lines(cast(IO[bytes], server.stdout)) if isinstance(line, bytes))
    client = {"name": "fencekernel", "version": __version__}

    def send(**message: Any) -> None:
        with suppress(BrokenPipeError):
            to_server.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
            to_server.flush()

    def ask(number: int, method: str, params: dict[str, Any]) -> dict[str, Any] | None:
        send(id=number, method=method, params=params)
        for line in lines:
            with suppress(ValueError, AttributeError, RecursionError):
                if (message := json.loads(line)).get("id") == number and "method" not in message:
                    return result if isinstance(result := message.get("result"), dict) else None
        raise FencekernelError(f"the server ended without answering {method}", hint="run it alone to see why")

    (timer := threading.Timer(_LISTING_TIMEOUT_SECONDS, server.kill)).start()
    try:
        params: dict[str, Any] = {}
        handshake = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
        if ask(0, "initialize", handshake) is None:
            meta = {"protocolVersion": "2026-07-28", "clientCapabilities": {}, "clientInfo": client}
            params["_meta"] = {f"io.modelcontextprotocol/{key}": value for key, value in meta.items()}
        else:
            send(method="notifications/initialized")
        tools = []
        for number in range(1, _MAX_PAGES):
            page = ask(number, "tools/list", params)
            if page is None or not isinstance(page.get("tools"), list):
                raise FencekernelError("the server would not list its tools", hint="check that it has any")
            tools += named_tools(page["tools"])
            # An empty cursor is a valid one. A server that means "no more" by it then repeats itself.
            if page.get("nextCursor") in (None, params.get("cursor")):
                break
            params["cursor"] = page["nextCursor"]
        return list({json.dumps(tool): tool for tool in tools}.values())
    finally:
        timer.cancel()
        stop(server)
