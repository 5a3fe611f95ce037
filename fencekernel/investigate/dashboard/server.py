"""Serves the dashboard on loopback, from a process that is never root."""

import errno
import logging
import os
import socket
import threading
import time
import webbrowser
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from tempfile import NamedTemporaryFile

from waitress.server import create_server

from fencekernel.evidence.keys import PublicKey
from fencekernel.investigate.dashboard.access import Secrets
from fencekernel.investigate.dashboard.pages import Ask, Pages
from fencekernel.investigate.dashboard.queries import StoreQueries
from fencekernel.investigate.store import become_owner
from fencekernel.model.errors import InputError, reason_for
from fencekernel.system import privileges
from fencekernel.system.children import start_child
from fencekernel.system.requests import Server, connected_pair

DEFAULT_PORT = 8765
_BROWSER_START_SECONDS = 60
# Python loads these when they are first used, and by then it may be unable to read its own files.
_LATE_IMPORTS = ("encodings.idna", "encodings.unicode_escape", "encodings.ascii", "jinja2.debug", "_strptime")


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return _listen(0)
        reason = os.strerror(error.errno).lower() if error.errno else reason_for(error)
        raise InputError(f"cannot listen on port {port}: {reason}", hint="choose another --port") from None


def _answer_questions(server: Server, folder: str, key: PublicKey | None) -> int:
    become_owner(folder)
    handlers = StoreQueries(folder, key).handlers()
    with suppress(EOFError, ConnectionError):
        while True:
            server.answer(handlers, *server.next_request())
    return 0


def _start_reader(folder: str, key: PublicKey | None) -> Ask:
    """Read the store in a process that has no listener, as the service's user if it is the service's."""
    server, client = connected_pair()
    start_child(lambda: _answer_questions(server, folder, key), [server.fileno()])
    server.close()
    return client.call


def _one_at_a_time(ask: Ask) -> Ask:
    lock = threading.Lock()

    def locked(*question: object) -> object:
        with lock:
            return ask(*question)

    return locked


def _open_browser(address: str) -> None:
    """Open the address through a private file, since every user can read a browser's command line."""
    with (
        suppress(OSError),
        NamedTemporaryFile("w", suffix=".html", dir=os.environ.get("XDG_RUNTIME_DIR")) as file,
    ):
        print(f'<meta http-equiv="refresh" content="0; url={address}">', file=file, flush=True)
        webbrowser.open(f"file://{file.name}")
        time.sleep(_BROWSER_START_SECONDS)


def serve(
    folder: str,
    key: PublicKey | None,
    port: int | None,
    announce: Callable[[str], None],
    *,
    opens_browser: bool,
) -> None:
    """Serve until interrupted. `announce` is given the address to open, once the store has been indexed."""
    is_root, handlers = os.geteuid() == 0, StoreQueries(folder, key).handlers()
    ask = _start_reader(folder, key) if is_root else lambda name, *arguments: handlers[name](*arguments)
    secrets, listener = Secrets(), _listen(port)
    pages = Pages(_one_at_a_time(ask), secrets, folder)
    for name in _LATE_IMPORTS:
        import_module(name)
    if is_root:
        privileges.become_for_good(privileges.NOBODY_ID)
    ask("version", "")
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    server = create_server(
        pages.application, sockets=[listener], ident="fencekernel", max_request_body_size=1024
    )
    address = f"http://127.0.0.1:{listener.getsockname()[1]}/?token="
    announce(address + secrets.token)
    has_display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if opens_browser and not is_root and (has_display or os.environ.get("BROWSER")):
        threading.Thread(target=_open_browser, args=(f"{address}{secrets.single_use}",), daemon=True).start()
    server.run()
