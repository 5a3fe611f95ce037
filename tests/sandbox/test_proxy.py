"""The proxy's talking half, against servers on this test's own loopback ports. Every name resolves there."""

import socket
import ssl
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fencekernel.model.errors import InputError
from fencekernel.policy.manifest import parse_manifest
from fencekernel.policy.network import parse_destination
from fencekernel.policy.options import ResolveOptions
from fencekernel.policy.resolve import resolve
from fencekernel.sandbox.proxy import tls
from fencekernel.sandbox.proxy.dial import Dialler, Upstreams, _is_private
from fencekernel.sandbox.proxy.exchange import Exchange

ANSWER = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nKeep-Alive: 5\r\n\r\nhi"


def hello(name):
    out, context = ssl.MemoryBIO(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    with pytest.raises(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), out, server_hostname=name).do_handshake()
    return out.read()


@pytest.fixture
def site(monkeypatch):
    origin, door = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
    port, looked_up, real = origin.getsockname()[1], [], socket.getaddrinfo

    def resolver(host, *more, **options):
        looked_up.append(host)
        return real("127.0.0.1", *more, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolver)

    def send(request, then=b"", *, trust=True, variables=None, until=b"\r\n\r\n", answer=ANSWER):
        """Return what the client got, what the server got, and the event."""
        network = f'{{enabled: true, domains: ["example.com:{port}"], addresses: ["127.0.0.1:{port}"]}}'
        manifest = parse_manifest(f"name: m\ncapabilities: {{network: {network}}}", "m")
        dialler = Dialler(
            resolve(manifest, ResolveOptions("/w", None, trust=trust, local=False)),
            Upstreams.read(variables or {}),
        )
        events, received = [], bytearray()
        client = socket.socket()
        client.connect(door.getsockname())
        proxy = threading.Thread(target=Exchange(door.accept()[0], dialler, events.append).serve)
        proxy.start()

        def serve():
            origin.settimeout(0.05)
            while proxy.is_alive():
                try:
                    link = origin.accept()[0]
                except TimeoutError:
                    continue
                with link:
                    while until not in received and (data := link.recv(1 << 16)):
                        received.extend(data)
                    link.sendall(answer if received else b"")

        (server := threading.Thread(target=serve)).start()
        with client:
            client.sendall(request.replace(b"PORT", b"%d" % port) + then)
            client.settimeout(20)
            got = b"".join(iter(lambda: client.recv(1 << 16), b""))
        proxy.join(), server.join()
        return got, bytes(received), events[-1]

    with origin, door:
        yield SimpleNamespace(send=send, looked_up=looked_up, port=port)


def get(host, *headers):
    return b"\r\n".join(
        (b"GET http://%s/a?b HTTP/1.1" % host, b"Host: other.example.org", *headers, b"", b"")
    )


def tunnel(host):
    return b"CONNECT %s HTTP/1.1\r\nHost: x\r\n\r\n" % host


def test_a_request_goes_on_under_its_own_host_and_nothing_follows_it(site):
    got, received, event = site.send(
        get(b"WWW.Example.com.:PORT", b"Proxy-Authorization: x"), get(b"example.org")
    )
    assert (
        received == b"GET /a?b HTTP/1.1\r\nHost: www.example.com:%d\r\nConnection: close\r\n\r\n" % site.port
    )
    assert got == b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nhi"
    assert event == {
        "outcome": "ok",
        "wanted": f"www.example.com:{site.port}",
        "address": f"127.0.0.1:{site.port}",
        "why": None,
        "kind": "protocol",
    }
    assert site.looked_up == ["www.example.com", "127.0.0.1"]


@pytest.mark.parametrize(
    "host",
    [b"xexample.com:PORT", b"example.com.example.org:PORT", b"example.com:1", b"example.com@example.org:PORT",
     b"example.org%00.example.com:PORT", b"example.org\x00.example.com:PORT", b"*.example.com:PORT",
     b"2130706433:PORT", b"127.0.0.2:PORT", b"example.com:0", "exämple.com:PORT".encode()],
)  # fmt: skip
@pytest.mark.parametrize("request_for", [get, tunnel])
def test_another_host_is_refused_before_any_lookup(host, request_for, site):
    got, received, event = site.send(request_for(host))
    assert (got[9:11], received, event["outcome"], site.looked_up) == (b"40", b"", "denied", [])


def test_a_name_that_leads_inward_needs_a_trusted_address(site):
    got, received, event = site.send(get(b"example.com:PORT"), trust=False)
    assert (received, event["address"], b"neither public nor trusted" in got) == (
        b"",
        f"127.0.0.1:{site.port}",
        True,
    )


def test_an_ipv6_address_that_stands_for_a_private_one_is_not_public():
    assert all(
        _is_private(parse_destination(each))
        for each in ("64:ff9b::192.0.2.1", "2002:c000:201::", "::192.0.2.1", "fec0::1")
    )


def in_pieces(data):
    """The same hello, as records of 7 bytes."""
    return b"".join(
        data[:3] + len(piece).to_bytes(2) + piece
        for at in range(5, len(data), 7)
        if (piece := data[at : at + 7])
    )


@pytest.mark.parametrize("shape", [bytes, in_pieces])
@pytest.mark.parametrize(
    ("name", "outcome"), [("example.com", "ok"), ("a.example.com", "denied"), (None, "denied")]
)
def test_the_tls_name_must_agree(name, outcome, shape, site):
    data = shape(hello(name))
    got, received, event = site.send(tunnel(b"example.com:PORT"), data, until=data)
    assert (event["outcome"], received, got.endswith(b"hi")) == (
        (outcome, data, True) if outcome == "ok" else (outcome, b"", False)
    )


@pytest.mark.parametrize(("host", "outcome"), [(b"example.com", "ok"), (b"example.org", "denied")])
def test_so_must_a_plain_request_inside_a_tunnel(host, outcome, site):
    _, received, event = site.send(tunnel(b"example.com:PORT"), b"GET / HTTP/1.1\r\nHost: %s\r\n\r\n" % host)
    assert (event["outcome"], bool(received)) == (outcome, outcome == "ok")


def test_line_breaks_before_a_tunnelled_request_hide_nothing(site):
    assert (
        site.send(tunnel(b"example.com:PORT"), b"\r\nGET / HTTP/1.1\r\nHost: example.org\r\n\r\n")[1] == b""
    )
    preface = b"PRI * HTTP/2.0\r\n\r\n"
    assert site.send(tunnel(b"example.com:PORT"), preface)[1] == preface


def test_an_old_client_gets_no_chunks(site):
    chunked = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n"
    got, _, _ = site.send(get(b"example.com:PORT").replace(b"1.1", b"1.0"), answer=chunked)
    assert got == b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nhi"


def test_a_body_keeps_one_framing(site):
    head = get(b"example.com:PORT", b"Content-Length: 1", b"Transfer-Encoding: chunked").replace(
        b"GET", b"POST"
    )
    _, received, _ = site.send(head, b"3\r\nabc\r\n0\r\n\r\n", until=b"abc\r\n0\r\n\r\n")
    assert (b"Content-Length" in received, received.endswith(b"\r\n\r\n3\r\nabc\r\n0\r\n\r\n")) == (
        False,
        True,
    )


def test_an_upstream_gets_only_what_is_allowed_and_its_refusal_is_passed_on(site):
    variables = {"https_proxy": f"sam:p%40ss@127.0.0.1:{site.port}"}
    got, received, event = site.send(
        tunnel(b"example.com:PORT"), variables=variables, answer=b"HTTP/1.1 407 No\r\n\r\n"
    )
    assert received.startswith(b"CONNECT example.com:") and b"Basic c2FtOnBAc3M=" in received
    assert (event["outcome"], got.endswith(b"the upstream proxy answered 407\n")) == ("failed", True)
    assert site.send(get(b"example.org"), variables=variables)[1] == b""
    assert site.send(get(b"example.com:PORT"), variables=variables | {"no_proxy": ".example.com"})[
        1
    ].startswith(b"GET /a")
    with pytest.raises(InputError, match="https_proxy is not the URL of an HTTP proxy"):
        Upstreams.read({"https_proxy": "socks5://proxy.example.com"})


HELLO = hello("example.com")


@given(st.integers(0, len(HELLO) - 1), st.binary(min_size=1, max_size=4))
def test_a_damaged_hello_is_read_or_refused(at, damage):
    data = HELLO[:at] + damage + HELLO[at + len(damage) :]
    try:
        assert tls.read_hello(data, lambda: b"")[0] == data
    except ValueError as error:
        assert str(error)
