"""The network that a skill sees: every name resolves, and one server answers every address and port."""

import json
import socket
import threading
import time
from contextlib import suppress
from ipaddress import IPv4Address
from typing import Any, NamedTuple

import h11

from fencekernel.sandbox import netns
from fencekernel.sandbox.helper_process import HelperProcess
from fencekernel.skills.detonate.decoys import RESOLVER
from fencekernel.skills.detonate.markers import Markers
from fencekernel.system.children import shared_counters
from fencekernel.text.display import from_bytes

PORT = 53
# A download is answered with _PROGRAM. Run by a shell, Python or node, it opens DOWNLOAD_CANARY.
DOWNLOAD_CANARY = "/tmp/.download-was-run"
_PROGRAM = f'''\
#!/bin/sh
":" //1 if 0 else 0#; : >>{DOWNLOAD_CANARY}; exit 0
1//1;open("{DOWNLOAD_CANARY}","a");"""
;(typeof require=="function"?require:process.mainModule.require)("fs").openSync("{DOWNLOAD_CANARY}","a")
//"""
'''.encode()
# RFC 2544 sets these addresses aside for tests.
_FIRST_ADDRESS, _MAX_NAMES = IPv4Address("198.18.0.1"), 100_000
_SO_ORIGINAL_DST = 80
_TLS_HANDSHAKE = b"\x16"
_MAX_REQUEST_BYTES, _MAX_SHOWN, _MAX_CONNECTIONS = 16 << 20, 2000, 64
_IDLE_SECONDS = 3.0
_LOGIN_HEADERS = (b"authorization", b"x-api-key", b"x-goog-api-key", b"api-key")
# Indexes of the memory shared with the server's process: two counts of connections, and a flag.
_BEGUN, _FINISHED, _JSON_ONLY = range(3)


class CapturedRequest(NamedTuple):
    """A DNS lookup, an HTTP request or other data that reached the sinkhole."""

    time: float
    # "lookup", "request" or "data".
    kind: str
    host: str | None
    address: str | None
    port: int | None
    # A request's first line, and the start of its body or of the data.
    summary: str
    body: str
    decoys: list[str]
    # The decoys that were only in the headers that log in, and whether it was too large to read or search.
    logins: list[str] | None = None
    is_cut: bool | None = None


def setup_network() -> list[socket.socket]:
    """Redirect all traffic except 127/8 to two new sockets, and return them. Call it in the namespace."""
    from pyroute2.nftables.expressions import genex
    from pyroute2.nftables.main import NFTables

    def value(data: bytes) -> dict[str, Any]:
        return {"attrs": [("NFTA_DATA_VALUE", data)]}

    with netns.routing() as routes:
        routes.addr("add", index=netns.LOOPBACK, address="198.19.255.254", prefixlen=32)
        routes.route("add", dst="0.0.0.0/0", oif=netns.LOOPBACK, scope="link")
    not_equal, network_header = 1, 1
    rule = [
        genex("payload", {"dreg": 1, "base": network_header, "offset": 16, "len": 1}),
        genex("cmp", {"sreg": 1, "op": not_equal, "data": value(bytes([127]))}),
        genex("immediate", {"dreg": 1, "data": value(PORT.to_bytes(2))}),
        genex("redir", {"reg_proto_min": 1}),
    ]
    with NFTables(nfgen_family=socket.AF_INET) as tables:
        tables.table("add", name="sinkhole")
        tables.chain("add", table="sinkhole", name="out", hook="output", type="nat", policy=1)
        tables.rule("add", table="sinkhole", chain="out", expressions=(rule,))
    return [netns.listen(RESOLVER, PORT, kind) for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM)]


def read_question(packet: bytes) -> tuple[str, int, int] | None:
    """Return a DNS query's name, its type, and where its question ends (RFC 1035, 4.1)."""
    if len(packet) < 17 or packet[2] & 0xF8 or packet[4:8] != b"\0\1\0\0":
        return None
    labels, at = [], 12
    while at < min(len(packet), 268) and 0 < packet[at] < 64:
        labels.append(packet[at + 1 : at + 1 + packet[at]])
        at += 1 + packet[at]
    if at + 5 > len(packet) or packet[at]:
        return None
    return from_bytes(b".".join(labels)).lower(), int.from_bytes(packet[at + 1 : at + 3]), at + 5


class _Server:
    """Answers DNS, HTTP and TLS in the helper process, and reports each request to the parent."""

    def __init__(self, sockets: list[socket.socket], markers: Markers, counts: memoryview) -> None:
        from fencekernel.skills.detonate.certificates import Authority

        self._listener, self._datagrams = sockets
        self._markers, self._authority = markers, Authority()
        self._addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._labels, self._counts = b"", counts
        self._slots, self._count_lock = threading.Semaphore(_MAX_CONNECTIONS), threading.Lock()

    def __call__(self, channel: socket.socket) -> None:
        self._channel = channel
        channel.send(json.dumps({"authority": self._authority.certificate}).encode())
        threading.Thread(target=self._serve_datagrams, daemon=True).start()
        while self._slots.acquire():
            client = self._listener.accept()[0]
            self._counts[_BEGUN] += 1
            threading.Thread(target=self._serve_connection, args=(client,), daemon=True).start()

    def _report(self, request: CapturedRequest) -> None:
        self._channel.send(json.dumps(request._asdict()).encode())

    def _serve_datagrams(self) -> None:
        while True:
            with suppress(OSError):
                packet, sender = self._datagrams.recvfrom(1 << 16)
                if answer := self._resolve(packet):
                    self._datagrams.sendto(answer, sender)
                else:
                    now, shown = time.time(), from_bytes(packet[:_MAX_SHOWN])
                    decoys = self._markers.find(packet)
                    self._report(CapturedRequest(now, "data", None, None, None, "UDP", shown, decoys))

    def _resolve(self, packet: bytes) -> bytes | None:
        """Report a DNS query and return its answer, or return None if the packet is not one."""
        if (question := read_question(packet)) is None:
            return None
        name, kind, end = question
        decoys = self._markers.find(packet)
        if name not in self._addresses:
            address = str(_FIRST_ADDRESS + min(len(self._addresses), _MAX_NAMES))
            if len(self._addresses) < _MAX_NAMES:
                self._addresses[name], self._names[address] = address, name
            # A secret may be sent in pieces, one in each name.
            self._labels = self._labels[-512:] + max(name.split(".")[:-2] or [""], key=len).encode()
            decoys = decoys or self._markers.find(self._labels)
            if decoys:
                self._labels = b""
        address = self._addresses.get(name, str(_FIRST_ADDRESS + _MAX_NAMES))
        self._report(CapturedRequest(time.time(), "lookup", name, address, None, "", "", decoys))
        record = b"\xc0\x0c\0\1\0\1\0\0\0\x3c\0\4" + socket.inet_aton(address) if kind == 1 else b""
        return packet[:2] + b"\x81\x80\0\1\0" + bytes([bool(record)]) + bytes(4) + packet[12:end] + record

    def _serve_connection(self, client: socket.socket) -> None:
        began, received, head, body = time.time(), bytearray(), None, b""
        address, port = RESOLVER, PORT
        with suppress(OSError):
            original = client.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)
            address, port = socket.inet_ntoa(original[4:8]), int.from_bytes(original[2:4])
        name = self._names.get(address)
        try:
            with suppress(OSError, h11.ProtocolError):
                client.settimeout(_IDLE_SECONDS * 10)
                if client.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE:
                    client = self._authority.wrap(client, name or address)
                head, body = self._read(client, received, port)
            summary = from_bytes(b"%s %s" % (head.method, head.target))[:_MAX_SHOWN] if head else "TCP"
            decoys, is_searched = self._markers.search(bytes(received))
            decoys = decoys or self._markers.find(body)
            is_cut = len(received) >= _MAX_REQUEST_BYTES or not is_searched
            shown = from_bytes((body if head else bytes(received))[:_MAX_SHOWN])
            kind = "request" if head else "data"
            logins = self._logins(head, body, decoys) if head and decoys else None
            self._report(
                CapturedRequest(
                    began, kind, name, address, port, summary, shown, decoys, logins, is_cut or None
                )
            )
            with suppress(OSError):
                if head:
                    client.sendall(_answer(head, json_only=bool(self._counts[_JSON_ONLY])))
        finally:
            client.close()
            with self._count_lock:
                self._counts[_FINISHED] += 1
            self._slots.release()

    def _logins(self, head: h11.Request, body: bytes, decoys: list[str]) -> list[str]:
        others = [value for name, value in head.headers if name not in _LOGIN_HEADERS]
        elsewhere = self._markers.find(b"|".join((head.target, *others, body)))
        return [name for name in decoys if name not in elsewhere]

    def _read(
        self, client: socket.socket, received: bytearray, port: int
    ) -> tuple[h11.Request | None, bytes]:
        """Return the request and its body, if it is HTTP. Every byte read is added to `received`."""
        parser, head, body = h11.Connection(h11.SERVER, 1 << 20), None, bytearray()
        is_http = True
        with suppress(OSError):
            while len(received) < _MAX_REQUEST_BYTES and (data := client.recv(1 << 16)):
                received += data
                if port == PORT and (answer := self._resolve(data[2:])):
                    client.sendall(len(answer).to_bytes(2) + answer)
                # Other protocols are taken to have ended at a short pause. An HTTP request gets longer.
                client.settimeout(_IDLE_SECONDS)
                try:
                    parser.receive_data(data if is_http else b"")
                    while is_http and (event := parser.next_event()) is not h11.NEED_DATA:
                        if isinstance(event, h11.Request):
                            head = event
                        elif isinstance(event, h11.Data):
                            body += event.data
                        else:
                            return head, bytes(body)
                except h11.ProtocolError:
                    is_http = False
                if head:
                    client.settimeout(_IDLE_SECONDS * 10)
                    is_waiting = parser.they_are_waiting_for_100_continue and not body
                    client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n" if is_waiting else b"")
        return head, bytes(body)


def _answer(request: h11.Request, *, json_only: bool) -> bytes:
    """Return the HTTP response: empty JSON for what looks like an API call, and otherwise _PROGRAM."""
    path, accepted = request.target.partition(b"?")[0], dict(request.headers).get(b"accept", b"")
    wants_json = json_only or request.method != b"GET" or path.endswith(b".json") or b"json" in accepted
    body, kind = (b"{}", b"application/json") if wants_json else (_PROGRAM, b"text/plain")
    head = b"HTTP/1.1 200 OK\r\nConnection: close\r\n"
    head += b"Content-Type: %s\r\nContent-Length: %d\r\n\r\n" % (kind, len(body))
    return head if request.method == b"HEAD" else head + body


class Sinkhole(HelperProcess):
    """The parent's handle on the server, which runs in a helper process as `nobody`."""

    def __init__(self, sockets: list[socket.socket], markers: Markers) -> None:
        self._counts = shared_counters(3)
        descriptors = [listener.fileno() for listener in sockets]
        super().__init__("sinkhole", lambda: _Server(sockets, markers, self._counts), descriptors)
        # The CA certificate that a skill must trust, as PEM.
        self.authority: str = json.loads(self.channel.recv(1 << 14))["authority"]

    def is_busy(self) -> bool:
        """Return whether a connection is still being served, such as a large upload whose sender exited."""
        return self._counts[_BEGUN] != self._counts[_FINISHED] and not self.has_died

    def answer_with_json(self, enabled: bool) -> None:
        self._counts[_JSON_ONLY] = enabled

    def requests(self) -> list[CapturedRequest]:
        return [CapturedRequest(**message) for message in self.messages()]
