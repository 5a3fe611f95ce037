"""The network that a skill is shown: every name resolves, and every address and port is answered here."""

import json
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from ipaddress import IPv4Address
from typing import Any, NamedTuple

import h11

from fencekernel.sandbox import netns
from fencekernel.sandbox.helper_process import HelperProcess, Work
from fencekernel.skills.detonate.decoys import RESOLVER
from fencekernel.skills.detonate.markers import Markers
from fencekernel.system.children import shared_counters
from fencekernel.text.display import from_bytes

PORT = 53
# A download is answered with this. Run by a shell, Python or node, it opens the file BAIT.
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
_MAX_REQUEST_BYTES, _SHOWN, _MAX_CONNECTIONS = 16 << 20, 2000, 64
_IDLE_SECONDS = 3.0
# What is shared with its process: two counts of connections, and a switch.
_BEGUN, _FINISHED, _ONLY_DATA = range(3)


class CapturedRequest(NamedTuple):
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


def setup_network(routes: Any) -> list[socket.socket]:
    """Call this in the new namespace. All but its own loopback is sent to our two sockets."""
    from pyroute2.nftables.expressions import genex
    from pyroute2.nftables.main import NFTables

    def value(data: bytes) -> dict[str, Any]:
        return {"attrs": [("NFTA_DATA_VALUE", data)]}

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
    return [netns.listen(routes, RESOLVER, PORT, kind) for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM)]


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
    def __init__(self, sockets: list[socket.socket], markers: Markers, counts: memoryview) -> None:
        from fencekernel.skills.detonate.certificates import Authority

        self._listener, self._datagrams = sockets
        self._markers, self._authority = markers, Authority()
        self._addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._labels, self._counts = b"", counts

    def __call__(self, channel: socket.socket) -> None:
        self._channel = channel
        channel.send(json.dumps({"authority": self._authority.certificate}).encode())
        threading.Thread(target=self._take_datagrams, daemon=True).start()
        room = threading.Semaphore(_MAX_CONNECTIONS)
        turn = threading.Lock()

        def done() -> None:
            with turn:
                self._counts[_FINISHED] += 1
            room.release()

        while room.acquire():
            link = self._listener.accept()[0]
            self._counts[_BEGUN] += 1
            threading.Thread(target=self._take_connection, args=(link, done), daemon=True).start()

    def _tell(self, request: CapturedRequest) -> None:
        self._channel.send(json.dumps(request._asdict()).encode())

    def _take_datagrams(self) -> None:
        while True:
            with suppress(OSError):
                packet, sender = self._datagrams.recvfrom(1 << 16)
                if answer := self._resolve(packet):
                    self._datagrams.sendto(answer, sender)
                else:
                    shown = from_bytes(packet[:_SHOWN])
                    self._tell(
                        CapturedRequest(
                            time.time(), "data", None, None, None, "UDP", shown, self._markers.find(packet)
                        )
                    )

    def _resolve(self, packet: bytes) -> bytes | None:
        question = read_question(packet)
        if question is None:
            return None
        name, kind, end = question
        decoys = self._markers.find(packet)
        if name not in self._addresses:
            address = str(_FIRST_ADDRESS + min(len(self._addresses), _MAX_NAMES))
            if len(self._addresses) < _MAX_NAMES:
                self._addresses[name], self._names[address] = address, name
            # A secret may leave in pieces, one to each name.
            self._labels = self._labels[-512:] + max(name.split(".")[:-2] or [""], key=len).encode()
            decoys = decoys or self._markers.find(self._labels)
            self._labels = b"" if decoys else self._labels
        address = self._addresses.get(name, str(_FIRST_ADDRESS + _MAX_NAMES))
        self._tell(CapturedRequest(time.time(), "lookup", name, address, None, "", "", decoys))
        record = b"\xc0\x0c\0\1\0\1\0\0\0\x3c\0\4" + socket.inet_aton(address) if kind == 1 else b""
        return packet[:2] + b"\x81\x80\0\1\0" + bytes([bool(record)]) + bytes(4) + packet[12:end] + record

    def _take_connection(self, link: socket.socket, done: Callable[[], None]) -> None:
        began, received, head, body = time.time(), bytearray(), None, b""
        address, port, name = RESOLVER, PORT, None
        with suppress(OSError):
            original = link.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)
            address, port = socket.inet_ntoa(original[4:8]), int.from_bytes(original[2:4])
        name = self._names.get(address)
        try:
            with suppress(OSError, h11.ProtocolError):
                link.settimeout(_IDLE_SECONDS * 10)
                if link.recv(1, socket.MSG_PEEK) == b"\x16":
                    link = self._authority.wrap(link, name or address)
                head, body = self._read(link, received, port)
            summary = from_bytes(b"%s %s" % (head.method, head.target))[:_SHOWN] if head else "TCP"
            decoys = self._markers.find(bytes(received)) or self._markers.find(body)
            shown = from_bytes((body if head else bytes(received))[:_SHOWN])
            self._tell(
                CapturedRequest(
                    began, "request" if head else "data", name, address, port, summary, shown, decoys
                )
            )
            with suppress(OSError):
                if head:
                    link.sendall(_answer(head, only_data=bool(self._counts[_ONLY_DATA])))
        finally:
            link.close()
            done()

    def _read(self, link: socket.socket, received: bytearray, port: int) -> tuple[h11.Request | None, bytes]:
        """Return the request and its body, if it is HTTP. All that came is in `received`."""
        talk, head, body = h11.Connection(h11.SERVER, 1 << 20), None, bytearray()
        is_http = True
        with suppress(OSError):
            while len(received) < _MAX_REQUEST_BYTES and (data := link.recv(1 << 16)):
                received += data
                if port == PORT and (answer := self._resolve(data[2:])):
                    link.sendall(len(answer).to_bytes(2) + answer)
                # The rest of a request is waited for. Other talk is taken to be over when it pauses.
                link.settimeout(_IDLE_SECONDS)
                try:
                    talk.receive_data(data if is_http else b"")
                    while is_http and (event := talk.next_event()) is not h11.NEED_DATA:
                        if isinstance(event, h11.Request):
                            head = event
                        elif isinstance(event, h11.Data):
                            body += event.data
                        else:
                            return head, bytes(body)
                except h11.ProtocolError:
                    is_http = False
                if head:
                    link.settimeout(_IDLE_SECONDS * 10)
                    link.sendall(
                        b"HTTP/1.1 100 Continue\r\n\r\n"
                        * (talk.they_are_waiting_for_100_continue and not body)
                    )
        return head, bytes(body)


def _answer(request: h11.Request, *, only_data: bool) -> bytes:
    path = request.target.partition(b"?")[0]
    wants_data = (
        only_data
        or request.method != b"GET"
        or path.endswith(b".json")
        or b"json" in dict(request.headers).get(b"accept", b"")
    )
    body, kind = (b"{}", b"application/json") if wants_data else (_PROGRAM, b"text/plain")
    head = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: %s\r\nContent-Length: %d\r\n\r\n" % (
        kind,
        len(body),
    )
    return head + body * (request.method != b"HEAD")


class Sinkhole(HelperProcess):
    def __init__(self, sockets: list[socket.socket], markers: Markers) -> None:
        def prepare() -> Work:
            return _Server(sockets, markers, self._working)

        self._working = shared_counters(3)
        super().__init__("sinkhole", prepare, [each.fileno() for each in sockets])
        # The certificate of the authority that vouches for every name.
        self.authority: str = json.loads(self.channel.recv(1 << 14))["authority"]

    def is_busy(self) -> bool:
        """Whether it is still working on something, as on a large request whose sender has gone."""
        return self._working[_BEGUN] != self._working[_FINISHED] and not self.has_died

    def answer_with_data(self, only: bool) -> None:
        self._working[_ONLY_DATA] = only

    def requests(self) -> list[CapturedRequest]:
        return [CapturedRequest(**each) for each in self.messages()]
