"""Connects to the launcher or to a run's control socket, as the process that they are to check."""

from fencekernel.model.errors import FencekernelError, error_from
from fencekernel.model.json_values import JsonObject
from fencekernel.system.channel import Channel

_MAX_REPLY_BYTES = 1 << 20


def checked(message: JsonObject) -> JsonObject:
    """Return a message from root, or raise the error that it holds."""
    if message.get("type") == "error":
        raise error_from(message)
    return message


def connect_to_root(path: str) -> Channel:
    """Raise OSError or EOFError if nothing serves `path`, and FencekernelError if we are refused."""
    channel = Channel.connect(path)
    try:
        if channel.peer()[1] != 0:
            raise FencekernelError("is not served by root", source=path, hint="remove it")
        channel.link.send(checked(channel.receive())["text"].encode())
    except BaseException:
        channel.close()
        raise
    return channel


def call(channel: Channel, request: JsonObject) -> JsonObject:
    channel.send(request)
    return checked(channel.receive(_MAX_REPLY_BYTES))
