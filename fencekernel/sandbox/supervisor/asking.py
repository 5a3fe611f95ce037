"""Takes the requests of the hook, the MCP proxy and `Guard` inside a run, and passes them to the user.

Anything in the run can connect, so root is passed only a request's own fields, cut to size.
"""

import socket
import threading
from contextlib import closing, suppress

from fencekernel.sandbox.control_link import ControlLink
from fencekernel.system.channel import Channel

MAX_HOLD_SECONDS = 60
_MAX_CONNECTIONS = 16
_MAX_LENGTHS = {"action": 10, "target": 2000, "call": 300}


def serve_requests(listener: socket.socket, control: ControlLink) -> None:
    slots = threading.Semaphore(_MAX_CONNECTIONS)

    def answer(channel: Channel) -> None:
        with suppress(OSError, EOFError, ValueError, LookupError, TypeError), closing(channel):
            channel.link.settimeout(10)
            message = channel.receive()
            request = {key: str(message[key])[:length] for key, length in _MAX_LENGTHS.items()}
            seconds = max(0, min(MAX_HOLD_SECONDS, message["seconds"]))
            channel.send({"is_granted": control.ask(request, seconds)})
        slots.release()

    while slots.acquire():
        threading.Thread(target=answer, args=(Channel(listener.accept()[0]),), daemon=True).start()
