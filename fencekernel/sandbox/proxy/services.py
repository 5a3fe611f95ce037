"""Forwards a request to an API whose key the proxy holds, with the real key in place of the stand-in."""

import re
import socket
import ssl
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import NamedTuple
from urllib.parse import urlsplit

import h11

from fencekernel.model.errors import reason_for
from fencekernel.sandbox.proxy.dial import BlockedError, UnreachableError
from fencekernel.sandbox.proxy.http import HOP_BY_HOP, MAX_HEAD_BYTES, next_event

# The key goes nowhere else, since a server may echo another header or the body.
_KEY_HEADERS = (b"authorization", b"x-api-key", b"x-goog-api-key", b"api-key")
_NOT_FORWARDED = {b"host", b"accept-encoding", b"upgrade", b"te", b"range", *HOP_BY_HOP}


class KeyRoute(NamedTuple):
    """An API that the command reaches at the proxy's own port, under the path /`name`."""

    name: str
    url: str
    # The real key for each stand-in.
    keys: Mapping[str, str]
    header: str = ""
    # The certificates, in PEM, that the user trusts besides the system's.
    authorities: str = ""
    # If set, a request must be a POST to a path that matches, and have no key but a stand-in.
    only_paths: bytes = b""


@cache
def _tls_context(authorities: str) -> ssl.SSLContext:
    context = ssl.create_default_context()
    # Python 3.13 refuses certificates that the agents' own libraries accept, such as a company's older one.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if authorities:
        context.load_verify_locations(cadata=authorities)
    return context


def start_tls(link: socket.socket, route: KeyRoute) -> ssl.SSLSocket:
    try:
        return _tls_context(route.authorities).wrap_socket(link, server_hostname=urlsplit(route.url).hostname)
    except ssl.SSLCertVerificationError as error:
        raise UnreachableError(
            f"its certificate is not valid, so it got no key: {error.verify_message}"
        ) from None
    except OSError as error:
        raise UnreachableError(f"TLS failed: {reason_for(error)}") from None


class KeyScrubber:
    """Puts the stand-ins back in an answer that quotes a real key, even one that is split between pieces."""

    def __init__(self, keys: Mapping[str, str]) -> None:
        self._stand_ins = {real.encode(): stand_in.encode() for stand_in, real in keys.items()}
        self._pattern = re.compile(b"|".join(map(re.escape, sorted(self._stand_ins, key=len, reverse=True))))
        self.held = b""

    def whole(self, data: bytes) -> bytes:
        return self._pattern.sub(lambda found: self._stand_ins[found[0]], data)

    def piece(self, data: bytes) -> bytes:
        """Return all that cannot be the start of a key. The rest stays in `held`."""
        data = self.whole(self.held + data)
        longest = min(len(data), max(map(len, self._stand_ins)) - 1)
        starts = range(len(data) - longest, len(data))
        cut = next(
            (at for at in starts if any(key.startswith(data[at:]) for key in self._stand_ins)), len(data)
        )
        self.held = data[cut:]
        return data[:cut]


def request_for(route: KeyRoute, request: h11.Request, path: bytes) -> h11.Request:
    """Return the request as the API is to get it. `path` is what follows the route's name."""
    parts, given = urlsplit(route.url), dict(request.headers)
    if request.method in (b"TRACE", b"CONNECT") or re.search(
        rb"(?i)(?:^|/|%2f)(?:\.|%2e){2}", path.split(b"?")[0]
    ):
        raise BlockedError("a request with a key cannot be TRACE, or have .. in its path")
    if route.only_paths:
        tokens = {
            value.rpartition(b" ")[2].decode("latin-1")
            for name, value in request.headers
            if name in _KEY_HEADERS
        }
        is_listed = request.method == b"POST" and re.fullmatch(route.only_paths, path)
        if not (is_listed and tokens and tokens <= route.keys.keys()):
            raise BlockedError("only the agent's own requests to its model are served here")
    # With both lengths, the server might see a second request in the body.
    dropped = _NOT_FORWARDED | ({b"content-length"} if b"transfer-encoding" in given else set())
    # A compressed answer could not be searched for the key.
    headers = [
        (b"Host", parts.netloc.encode("idna")),
        (b"Connection", b"close"),
        (b"Accept-Encoding", b"identity"),
    ]
    for name, value in request.headers.raw_items():
        if name.lower() in (*_KEY_HEADERS, route.header.lower().encode()):
            scheme, _, token = value.rpartition(b" ")
            if real := route.keys.get(token.decode("latin-1")):
                value = (scheme + b" " + real.encode()).lstrip()
        if name.lower() not in dropped:
            headers.append((name, value))
    target = parts.path.rstrip("/").encode() + path
    return h11.Request(method=request.method, target=b"/" + target.lstrip(b"/"), headers=headers)


def exchange(
    inbound: h11.Connection,
    client: socket.socket,
    request: h11.Request,
    server: socket.socket,
    route: KeyRoute,
) -> None:
    """Send `request` with the client's body, and stream the answer back as it arrives."""
    outbound, scrubber = h11.Connection(h11.CLIENT, MAX_HEAD_BYTES), KeyScrubber(route.keys)
    for link in (client, server):
        link.settimeout(None)
    if inbound.they_are_waiting_for_100_continue:
        client.sendall(inbound.send(h11.InformationalResponse(status_code=100, headers=[])) or b"")
    # A server may answer, and stop reading, before the body is through.
    with suppress(BrokenPipeError, ConnectionResetError, ssl.SSLEOFError):
        server.sendall(outbound.send(request) or b"")
        while isinstance(event := next_event(inbound, client), h11.Data):
            server.sendall(outbound.send(event) or b"")
        server.sendall(outbound.send(h11.EndOfMessage()) or b"")
    try:
        while isinstance(answer := next_event(outbound, server), h11.InformationalResponse):
            continue
    except (h11.ProtocolError, OSError):
        answer = None
    if not isinstance(answer, h11.Response):
        raise UnreachableError("its answer is not HTTP")
    if dict(answer.headers).get(b"content-encoding", b"identity").lower() != b"identity":
        raise UnreachableError("its answer is compressed, which was not asked for, and could hide the key")
    # h11 frames the body anew, since a stand-in's length differs from its key's.
    dropped = (b"content-length", b"transfer-encoding", *HOP_BY_HOP)
    kept = (pair for pair in answer.headers.raw_items() if pair[0].lower() not in dropped)
    headers = [(scrubber.whole(name), scrubber.whole(value)) for name, value in kept]
    headers.append((b"Connection", b"close"))
    head = h11.Response(status_code=answer.status_code, reason=scrubber.whole(answer.reason), headers=headers)
    # From here a failure can only cut the answer short, which the client sees from its framing.
    with suppress(h11.ProtocolError):
        client.sendall(inbound.send(head) or b"")
        while isinstance(event := next_event(outbound, server), h11.Data):
            if data := scrubber.piece(bytes(event.data)):
                client.sendall(inbound.send(h11.Data(data=data)) or b"")
        if scrubber.held:
            client.sendall(inbound.send(h11.Data(data=scrubber.held)) or b"")
        client.sendall(inbound.send(h11.EndOfMessage()) or b"")
