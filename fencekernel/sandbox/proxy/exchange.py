"""Serves one connection to the proxy: one HTTP request, or one tunnel."""

import re
import select
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import h11

from fencekernel.model.event import Outcome, RefusalKind
from fencekernel.policy.decide import decide
from fencekernel.policy.network import Destination, parse_destination
from fencekernel.policy.suggest import how_to_ask, network_entry
from fencekernel.sandbox.proxy import services, tls
from fencekernel.sandbox.proxy.dial import (
    TIMEOUT_SECONDS,
    BlockedError,
    Dialler,
    Route,
    UnreachableError,
    authority_of,
    host_of,
    read_authority,
)
from fencekernel.sandbox.proxy.http import HOP_BY_HOP, MAX_HEAD_BYTES, RECV_BYTES, next_event
from fencekernel.sandbox.proxy.relay import hang_up, pump, relay
from fencekernel.sandbox.proxy.services import KeyRoute
from fencekernel.text.display import from_bytes, printable, shorten

_URL = re.compile(rb"(?i)(?:http|ws)://([^/?#]*)(.*)")
_ROUTE = re.compile(rb"/([^/?#]+)(.*)")
# PRI begins HTTP/2 without TLS, whose headers we do not read.
_BEGINS_AS_HTTP = re.compile(rb"[\r\n]*(?!PRI )[A-Z]{3,16} +[/*h]")
_MAY_BECOME_HTTP = re.compile(rb"[\r\n]{0,4096}(?:[A-Z]{1,16} {0,64})?")

ReportCallback = Callable[[dict[str, Any]], None]


class Exchange:
    """Checks one client's request against the policy, forwards it, and reports the outcome."""

    def __init__(
        self,
        client: socket.socket,
        dialler: Dialler,
        report: ReportCallback,
        key_routes: Sequence[KeyRoute] = (),
        ask: Callable[[str], bool] = lambda _: False,
        run: str = "RUN",
        *,
        only_keyed: bool = False,
    ) -> None:
        """`ask` waits for the user to grant a host. `run` is the id that a refusal's advice names.

        With `only_keyed`, nothing but `key_routes` is served.
        """
        self._only_keyed = only_keyed
        self._client, self._dialler, self._report = client, dialler, report
        self._key_routes, self._ask, self._run = (
            {route.name.encode(): route for route in key_routes},
            ask,
            run,
        )
        self._advice = ""
        self._wanted: Destination | None = None
        self._route: Route | None = None
        self._is_reported = False
        self._speaks_http = True

    def serve(self, forwarded: Destination | None = None) -> None:
        """Serve the connection and close it. With `forwarded`, relay it there unread (an opened port)."""
        try:
            self._client.settimeout(TIMEOUT_SECONDS * 4)
            self._client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if forwarded:
                self._speaks_http = False
                server = self._dial(forwarded, is_tunnel=True, is_direct=True).link
                self._report_once("ok")
                relay(self._client, server)
            else:
                self._serve_request()
        except BlockedError as refusal:
            self._report_once("denied", str(refusal), refusal.kind, refusal.address)
            if refusal.address and self._wanted:
                self._advice = how_to_ask(self._run, "connect", network_entry(self._wanted), needs_trust=True)
            self._fail("denied", HTTPStatus.FORBIDDEN, str(refusal))
        except UnreachableError as error:
            self._fail("failed", HTTPStatus.BAD_GATEWAY, str(error))
        except h11.ProtocolError:
            self._fail("denied", HTTPStatus.BAD_REQUEST, "it is not valid HTTP")
        except OSError:
            if self._wanted:
                self._report_once("failed")
        finally:
            self._client.close()
            if self._route:
                self._route.link.close()

    def end_if_refused(self) -> None:
        """Cut the connection if the policy, which has just changed, no longer allows it."""
        route, wanted = self._route, self._wanted
        if route and wanted and not self._dialler.still_allows(wanted, route):
            hang_up(self._client, route.link)

    def _report_once(
        self, outcome: Outcome, why: str | None = None, kind: RefusalKind = "protocol", ip: str | None = None
    ) -> None:
        """Report the request's outcome. Only the first call counts."""
        if not self._is_reported:
            self._is_reported = True
            dialled = ip or (self._route.address if self._route else None)
            wanted = authority_of(self._wanted) if self._wanted else None
            result = {"outcome": outcome, "wanted": wanted, "address": dialled, "why": why, "kind": kind}
            self._report(result | ({"grant": self._route.grant} if self._route and self._route.grant else {}))

    def _fail(self, outcome: Outcome, status: HTTPStatus, why: str) -> None:
        self._report_once(outcome, why)
        verb = "refused" if outcome == "denied" else "cannot reach"
        target = authority_of(self._wanted) if self._wanted else "this"
        body = f"fencekernel {verb} {target}: {why}\n{self._advice}".rstrip().encode() + b"\n"
        # Most clients show nothing of a refused CONNECT but its status line.
        phrase = (
            f"{status.phrase} by fencekernel; the user can grant {target}" if self._advice else status.phrase
        )
        head = f"HTTP/1.1 {status.value} {phrase}\r\nContent-Type: text/plain\r\nConnection: close\r\n"
        with suppress(OSError):
            if self._speaks_http:
                self._client.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
                # Closing on unread input would reset the connection, and lose the answer.
                self._client.shutdown(socket.SHUT_WR)
                self._client.settimeout(1)
                for _ in range(16):
                    if not self._client.recv(RECV_BYTES):
                        break

    def _dial(self, wanted: Destination, *, is_tunnel: bool, is_direct: bool = False) -> Route:
        self._wanted = wanted
        decision = decide(self._dialler.policy, "connect", authority_of(wanted))
        # The user is asked only about a public host that nothing denies.
        if not (
            decision.allowed or decision.origin or (wanted.is_public and self._ask(authority_of(wanted)))
        ):
            self._advice = how_to_ask(
                self._run, "connect", network_entry(wanted), needs_trust=not wanted.is_public
            )
        self._dialler.check(wanted)
        # The run may end before there is an outcome.
        pending = {"outcome": "pending", "wanted": authority_of(wanted), "address": None, "why": None}
        self._report(pending)
        self._route = self._dialler.dial(wanted, is_tunnel=is_tunnel, is_direct=is_direct)
        if self._route.grant:
            self._report(pending | {"grant": self._route.grant})
        # The policy may have changed while it dialled.
        self.end_if_refused()
        return self._route

    def _serve_request(self) -> None:
        inbound = h11.Connection(h11.SERVER, MAX_HEAD_BYTES)
        request = next_event(inbound, self._client)
        if not isinstance(request, h11.Request):
            return
        # With no_proxy empty, a client names the proxy's own address in full.
        own = request.target.removeprefix(b"http://127.0.0.1:%d" % self._client.getsockname()[1])
        if (named := _ROUTE.fullmatch(own)) and named[1] in self._key_routes:
            self._serve_with_key(inbound, request, self._key_routes[named[1]], named[2])
        elif self._only_keyed:
            raise BlockedError("only the model's API is served here")
        elif request.method == b"CONNECT":
            wanted = read_authority(request.target, None)
            server = self._dial(wanted, is_tunnel=True).link
            self._client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
            self._speaks_http = False
            self._tunnel(wanted, server, inbound.trailing_data[0])
        elif url := _URL.fullmatch(request.target):
            wanted = read_authority(url[1], 80)
            route = self._dial(wanted, is_tunnel=False)
            self._forward(inbound, request, url[2] if url[2][:1] == b"/" else b"/" + url[2], wanted, route)
        else:
            if secure := re.match(rb"(?i)https://([^/?#]*)", request.target):
                self._wanted = read_authority(secure[1], 443)
            raise BlockedError("the proxy takes an http:// URL, and CONNECT for anything else")

    def _serve_with_key(
        self, inbound: h11.Connection, request: h11.Request, to: KeyRoute, path: bytes
    ) -> None:
        self._wanted = wanted = parse_destination(to.url) or Destination("none.invalid")
        if b"upgrade" in dict(request.headers):
            # At this status, Codex goes on with plain HTTP.
            self._fail("failed", HTTPStatus.UPGRADE_REQUIRED, "the proxy adds a key to plain requests only")
            return
        forwarded = services.request_for(to, request, path)
        link = self._dial(wanted, is_tunnel=True).link.dup()
        # Only a model on the host's own loopback is given without TLS.
        is_local = to.url.startswith("http://") and (wanted.is_loopback or wanted.host == "localhost")
        with link if is_local else services.start_tls(link, to) as server:
            self._report_once("ok")
            services.exchange(inbound, self._client, forwarded, server, to)

    def _tunnel(self, wanted: Destination, server: socket.socket, first: bytes) -> None:
        """Relay a tunnel if the name inside is the allowed one, since one address can serve many sites."""
        is_web = isinstance(wanted.host, str) and wanted.port in (80, 443)
        poller = select.poll()
        poller.register(self._client, select.POLLIN)
        # In SSH and some other protocols, the server speaks first.
        if not is_web:
            poller.register(server, select.POLLIN)
        if not first and self._client.fileno() in dict(poller.poll()):
            first = self._client.recv(RECV_BYTES)
        while first and _MAY_BECOME_HTTP.fullmatch(first) and (more := self._client.recv(RECV_BYTES)):
            first += more
        if first[:1] == bytes([tls.HANDSHAKE]):
            try:
                first, name = tls.read_hello(first, lambda: self._client.recv(RECV_BYTES))
            except ValueError:
                raise BlockedError("its TLS handshake cannot be read") from None
            self._check_name("TLS server name", name, wanted)
        elif first and (is_web or _BEGINS_AS_HTTP.match(first)):
            self._forward_from_tunnel(wanted, server, first.lstrip(b"\r\n") or first)
            return
        self._report_once("ok")
        if first or not is_web:
            server.sendall(first)
            relay(self._client, server)

    def _check_name(self, what: str, name: str | None, wanted: Destination) -> None:
        named = parse_destination(name) if name and "/" not in name else None
        if named and named.host == wanted.host:
            return
        if not isinstance(wanted.host, str) and (name is None or (named and self._may_reach(named, wanted))):
            return
        if name is None:
            raise BlockedError(f"it has no {what}")
        raise BlockedError(f"its {what} is {shorten(printable(name), 253)}, not {host_of(wanted)}")

    def _may_reach(self, named: Destination, wanted: Destination) -> bool:
        return decide(self._dialler.policy, "connect", authority_of(named._replace(port=wanted.port))).allowed

    def _forward_from_tunnel(self, wanted: Destination, server: socket.socket, first: bytes) -> None:
        inbound = h11.Connection(h11.SERVER, MAX_HEAD_BYTES)
        inbound.receive_data(first)
        self._speaks_http = True
        request = next_event(inbound, self._client)
        if not isinstance(request, h11.Request) or request.target[:1] != b"/":
            raise BlockedError("a tunnel to a web port carries TLS, or a plain request for a path")
        host = dict(request.headers).get(b"host")
        self._check_name("Host header", from_bytes(host) if host else None, wanted)
        self._forward(inbound, request, request.target, wanted, Route(server, None))

    def _forward(
        self, inbound: h11.Connection, request: h11.Request, path: bytes, wanted: Destination, route: Route
    ) -> None:
        """Forward this one request. Whatever the client sends after it is discarded."""
        given, server = dict(request.headers), route.link
        authority = authority_of(wanted).removesuffix(":80").encode()
        dropped = {b"host", *HOP_BY_HOP}
        # With both lengths, the server might see a second request in the body.
        if b"transfer-encoding" in given:
            dropped.add(b"content-length")
        is_websocket = given.get(b"upgrade", b"").lower() == b"websocket"
        if not is_websocket:
            dropped.add(b"upgrade")
        headers = [(b"Host", authority), (b"Connection", b"upgrade" if is_websocket else b"close")]
        headers += [pair for pair in request.headers.raw_items() if pair[0].lower() not in dropped]
        if route.upstream:
            path, headers = b"http://" + authority + path, headers + route.upstream.headers
        outbound = h11.Connection(h11.CLIENT, MAX_HEAD_BYTES)
        head = outbound.send(h11.Request(method=request.method, target=path, headers=headers))
        self._report_once("ok")
        for link in (self._client, server):
            link.settimeout(None)
        if inbound.they_are_waiting_for_100_continue:
            self._client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        # A server may answer, and stop reading, before the body is through.
        with suppress(BrokenPipeError, ConnectionResetError):
            server.sendall(head)
            while isinstance(event := next_event(inbound, self._client), h11.Data):
                server.sendall(outbound.send(event) or b"")
            server.sendall(outbound.send(h11.EndOfMessage()) or b"")
        if not is_websocket:
            copies = (self._client.dup(), server.dup())
            threading.Thread(target=_hang_up_after_client, args=copies, daemon=True).start()
        self._respond(outbound, server, inbound)

    def _respond(self, outbound: h11.Connection, server: socket.socket, inbound: h11.Connection) -> None:
        try:
            answer = next_event(outbound, server)
            while isinstance(answer, h11.InformationalResponse) and answer.status_code != 101:
                answer = next_event(outbound, server)
            if not isinstance(answer, h11.Response | h11.InformationalResponse):
                raise h11.RemoteProtocolError("no answer")
        except (h11.ProtocolError, OSError):
            self._fail("failed", HTTPStatus.BAD_GATEWAY, "its answer is not HTTP")
            hang_up(self._client)
            return
        is_switch = answer.status_code == 101
        headers = [pair for pair in answer.headers.raw_items() if pair[0].lower() not in HOP_BY_HOP]
        headers.append((b"Connection", b"upgrade" if is_switch else b"close"))
        lines = [b"HTTP/1.1 %d %s" % (answer.status_code, answer.reason), *map(b": ".join, headers), b""]
        try:
            if inbound.their_http_version == b"1.0":
                self._send_unchunked(lines, outbound, server)
                return
            # The body keeps its own framing, so it can pass as it is.
            self._client.sendall(b"\r\n".join((*lines, outbound.trailing_data[0])))
            if is_switch:
                server.sendall(inbound.trailing_data[0])
                relay(self._client, server)
            else:
                pump(server, self._client)
        finally:
            hang_up(self._client)

    def _send_unchunked(self, head: list[bytes], outbound: h11.Connection, server: socket.socket) -> None:
        self._speaks_http = False
        kept = (line for line in head if not line.lower().startswith(b"transfer-encoding:"))
        self._client.sendall(b"\r\n".join((*kept, b"")))
        while isinstance(event := next_event(outbound, server), h11.Data):
            self._client.sendall(event.data)


def _hang_up_after_client(client: socket.socket, server: socket.socket) -> None:
    """Shut down the server's socket once the client has gone, so that nothing waits on it for ever."""
    with client, server:
        with suppress(OSError):
            while client.recv(RECV_BYTES):
                continue
        # A client that has only finished sending may still be reading.
        gone = select.poll()
        gone.register(client, 0)
        gone.poll(TIMEOUT_SECONDS * 1000)
        hang_up(server)
