"""Decides where a request may go, and connects there. A name is checked before it is looked up."""

import base64
import socket
from collections.abc import Mapping
from ipaddress import IPv6Network, ip_address, ip_network
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import h11

from fencekernel.model.errors import InputError, reason_for
from fencekernel.model.event import RefusalKind
from fencekernel.policy.decide import decide
from fencekernel.policy.model import Policy
from fencekernel.policy.network import Destination, join_host_port, parse_destination
from fencekernel.policy.suggest import network_entry

TIMEOUT_SECONDS = 30.0
_NAT64 = ip_network("64:ff9b::/96")


class BlockedError(Exception):
    """The proxy refuses a request. `address` is what was refused, where the name itself was allowed."""

    def __init__(self, why: str, kind: RefusalKind = "protocol", address: str | None = None) -> None:
        super().__init__(why)
        self.kind, self.address = kind, address


class UnreachableError(Exception):
    """The destination is allowed, but did not answer."""


class Upstream(NamedTuple):
    """An upstream HTTP proxy, with the headers that log in to it."""

    host: str
    port: int
    headers: list[tuple[bytes, bytes]]


class Upstreams(NamedTuple):
    """The operator's own proxies, from http_proxy, https_proxy and no_proxy."""

    plain: Upstream | None = None
    tunnels: Upstream | None = None
    bypassed: tuple[str, ...] = ()

    @classmethod
    def read(cls, variables: Mapping[str, str]) -> "Upstreams":
        plain, tunnels = _parse_upstream(variables, "http_proxy"), _parse_upstream(variables, "https_proxy")
        bypassed = tuple(variables.get("no_proxy", "").replace(",", " ").split())
        return cls(plain or tunnels, tunnels or plain, bypassed)

    def choose(self, wanted: Destination, *, is_tunnel: bool) -> Upstream | None:
        listed = filter(None, (parse_destination(entry.lstrip("*.")) for entry in self.bypassed))
        is_bypassed = any(entry._replace(port=entry.port or wanted.port).covers(wanted) for entry in listed)
        if is_bypassed or "*" in self.bypassed or wanted.is_loopback or wanted.host == "localhost":
            return None
        return self.tunnels if is_tunnel else self.plain


def _parse_upstream(variables: Mapping[str, str], name: str) -> Upstream | None:
    if not (url := variables.get(name)):
        return None
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme != "http" or not parts.hostname:
            raise ValueError(name)
        login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}".encode()
        headers = [(b"Proxy-Authorization", b"Basic " + base64.b64encode(login))] if parts.username else []
        return Upstream(parts.hostname, parts.port or 80, headers)
    except ValueError:
        hint = "write it like http://proxy.example.com:3128, or unset it"
        raise InputError(f"{name} is not the URL of an HTTP proxy", hint=hint) from None


def read_authority(authority: bytes, default_port: int | None) -> Destination:
    """Parse `host:port` once for the decision, the lookup and the upstream, so that they cannot disagree."""
    is_plain = authority.isascii() and not set(authority) & set(b"/*%@\\")
    wanted = parse_destination(authority.decode()) if is_plain else None
    port = wanted and (default_port if wanted.port is None else wanted.port)
    if wanted is None or not port:
        raise BlockedError("the request names no valid host and port")
    return wanted._replace(port=port)


def host_of(destination: Destination) -> str:
    return destination.host if isinstance(destination.host, str) else str(destination.host.network_address)


def authority_of(destination: Destination) -> str:
    return join_host_port(host_of(destination), destination.port)


def _is_private(address: Destination) -> bool:
    """Return whether an address is not public, or is an IPv6 form of an IPv4 address that is not."""
    if not isinstance(address.host, IPv6Network):
        return not address.is_public
    full = address.host.network_address
    ends_in_ipv4 = full in _NAT64 or full.packed[:12] == bytes(12)
    inner = ip_address(full.packed[12:]) if ends_in_ipv4 else full.sixtofour
    return not address.is_public or full.is_site_local or bool(inner and not inner.is_global)


class Route(NamedTuple):
    """An open connection to a server, or to an upstream proxy."""

    link: socket.socket
    # What was dialled. None if an upstream proxy chose it.
    address: str | None
    # Set if the link is to an upstream proxy, and is no tunnel: requests must then name the whole URL.
    upstream: Upstream | None = None
    # The id of the grant that allowed it, if one did. A connection that was allowed once is left to finish.
    grant: str | None = None
    is_once: bool = False


class Dialler:
    """Connects to the destinations that a policy allows."""

    def __init__(self, policy: Policy, upstreams: Upstreams) -> None:
        self.policy, self._upstreams = policy, upstreams
        # The grants for one use that a connection has taken.
        self._spent: dict[str | None, object] = {}

    def _is_listed(self, address: Destination, name: Destination) -> bool:
        # A trusted name must not lead to an address that is denied.
        if any(entry.covers(address._replace(port=entry.port)) for entry, _ in self.policy.denied_domains):
            return False
        return any(entry.covers(address) or entry.covers(name) for entry, _ in self.policy.addresses)

    def still_allows(self, wanted: Destination, route: Route) -> bool:
        address = parse_destination(route.address or "")
        if address and _is_private(address) and not self._is_listed(address, wanted):
            return False
        return route.is_once or decide(self.policy, "connect", authority_of(wanted)).allowed

    def check(self, wanted: Destination) -> None:
        decision = decide(self.policy, "connect", authority_of(wanted))
        if not decision.allowed:
            raise BlockedError(decision.reason, "manifest")

    def _allowed_addresses(self, wanted: Destination, *, all_or_none: bool) -> list[Destination]:
        """Return the addresses that may be dialled; none if the name is unknown here."""
        self.check(wanted)
        try:
            answers = socket.getaddrinfo(host_of(wanted), wanted.port, type=socket.SOCK_STREAM)
        except socket.gaierror:
            return []
        parsed = (parse_destination(str(sockaddr[0])) for *_, sockaddr in answers)
        found = [ip._replace(port=wanted.port) for ip in parsed if ip]
        refused = [ip for ip in found if _is_private(ip) and not self._is_listed(ip, wanted)]
        allowed = [ip for ip in found if ip not in refused]
        if refused and (all_or_none or not allowed):
            why = f"it leads to {network_entry(refused[0])}, which is neither public nor trusted"
            raise BlockedError(why, "private-address", authority_of(refused[0]))
        return allowed

    def check_addresses(self, wanted: Destination) -> None:
        """Raise BlockedError if a connection would be refused, by its name or by where that leads."""
        self._allowed_addresses(wanted, all_or_none=False)

    def dial(self, wanted: Destination, *, is_tunnel: bool, is_direct: bool = False) -> Route:
        origin, once = decide(self.policy, "connect", authority_of(wanted)).origin, self.policy.once
        grant = origin.name if origin and origin.kind == "grant" else None
        # setdefault is atomic, so only one of several threads has the grant.
        if grant in once and self._spent.setdefault(grant, token := object()) is not token:
            raise BlockedError("it was allowed once, and that has been used", "manifest")
        route = self._dial(wanted, is_tunnel=is_tunnel, is_direct=is_direct)
        return route._replace(grant=grant, is_once=grant in once)

    def _dial(self, wanted: Destination, *, is_tunnel: bool, is_direct: bool) -> Route:
        upstream = None if is_direct else self._upstreams.choose(wanted, is_tunnel=is_tunnel)
        # An upstream chooses among the addresses itself.
        addresses = self._allowed_addresses(wanted, all_or_none=upstream is not None)
        if upstream:
            return _dial_upstream(upstream, wanted, is_tunnel=is_tunnel)
        problem = "the name is not known"
        for address in addresses:
            try:
                return Route(_connect(host_of(address), address.port or 0), authority_of(address))
            except OSError as error:
                problem = reason_for(error)
        raise UnreachableError(problem)


def _connect(host: str, port: int) -> socket.socket:
    link = socket.create_connection((host, port), TIMEOUT_SECONDS)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return link


def _dial_upstream(upstream: Upstream, wanted: Destination, *, is_tunnel: bool) -> Route:
    link = None
    try:
        link = _connect(upstream.host, upstream.port)
        if not is_tunnel:
            return Route(link, None, upstream)
        http, target = h11.Connection(h11.CLIENT), authority_of(wanted).encode()
        headers = [(b"Host", target), *upstream.headers]
        request = h11.Request(method=b"CONNECT", target=target, headers=headers)
        link.sendall(http.send(request) + (http.send(h11.EndOfMessage()) or b""))
        # Byte by byte, since what follows the answer is the server's.
        while (answer := http.next_event()) is h11.NEED_DATA:
            http.receive_data(link.recv(1))
        if isinstance(answer, h11.Response) and answer.status_code < 300:
            return Route(link, None)
        problem = f"answered {getattr(answer, 'status_code', 'nothing')}"
    except (OSError, h11.ProtocolError) as error:
        problem = f"failed: {reason_for(error) if isinstance(error, OSError) else 'it does not speak HTTP'}"
    if link:
        link.close()
    raise UnreachableError(f"the upstream proxy {problem}")
