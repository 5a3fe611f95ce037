"""Parses and compares network destinations, from a manifest or from a connection."""

import re
from functools import lru_cache
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import NamedTuple

# These are compiled on first use: the hook imports this module on every call, and seldom needs them.
_LABEL = r"(?!-)[a-z0-9_-]{1,63}(?<!-)"
_HOST_AND_PORT = (
    r"\[([^\]%]*)(?:%[^\]]*)?\](/\d{1,3})?(?::(\d{1,5}))?|([^:]*)(?::(\d{1,5}))?|([0-9a-fA-F:./]+)"
)
_URL = r"(?i)([a-z][a-z0-9+.-]{0,15})://(?:[^/?#\\]*@)?([^/?#\\]*)"
_SCHEME_PORTS = {"http": 80, "ws": 80, "https": 443, "wss": 443, "ssh": 22, "git": 9418, "ftp": 21}
WEB_PORTS = (80, 443)
_LOOPBACK = (ip_network("127.0.0.1"), ip_network("::1"))


class Destination(NamedTuple):
    """A domain or an IP network, with an optional port."""

    host: str | IPv4Network | IPv6Network
    port: int | None = None

    @property
    def is_public(self) -> bool:
        if isinstance(self.host, str):
            return self.host != "localhost" and not self.host.endswith(".localhost")
        return self.host.is_global and not self.host.is_multicast

    @property
    def is_loopback(self) -> bool:
        return not isinstance(self.host, str) and (self.host.is_loopback or self.host.is_unspecified)

    def covers(self, other: "Destination") -> bool:
        """Return whether this entry includes `other`, which may be a subdomain."""
        mine, theirs = self.host, other.host
        # A destination without a port is taken to use a web port.
        is_same_port = other.port == self.port or (other.port is None and self.port in WEB_PORTS)
        if self.port is not None and not is_same_port:
            return False
        if "localhost" in (mine, theirs):
            names = ("localhost", *_LOOPBACK)
            return theirs in names and any(mine == name or _is_subnet(name, mine) for name in names)
        if isinstance(mine, str) and isinstance(theirs, str):
            # Without a port, a domain covers only the web ports, while an address covers every port.
            named = theirs == mine or theirs.endswith("." + mine.removeprefix("*."))
            return named and (self.port is not None or other.port in (None, *WEB_PORTS))
        return _is_subnet(theirs, mine)


def _is_subnet(inner: object, outer: object) -> bool:
    if isinstance(inner, IPv4Network) and isinstance(outer, IPv4Network):
        return inner.subnet_of(outer)
    return isinstance(inner, IPv6Network) and isinstance(outer, IPv6Network) and inner.subnet_of(outer)


@lru_cache(maxsize=512)
def parse_destination(text: str) -> Destination | None:
    """Parse `host`, `host:port`, `[v6]:port`, a network like `10.0.0.0/8`, or a URL."""
    default_port = None
    if url := re.match(_URL, text):
        default_port, text = _SCHEME_PORTS.get(url[1].lower()), url[2]
    parts = re.fullmatch(_HOST_AND_PORT, text)
    if parts is None:
        return None
    host = (parts[1] or parts[4] or parts[6] or "") + (parts[2] or "")
    port = int(digits) if (digits := parts[3] or parts[5]) else default_port
    if port is not None and port > 65535:
        return None
    try:
        network = ip_network(host, strict=False)
    except ValueError:
        name = _domain(host)
        return Destination(name, port) if name else None
    if isinstance(network, IPv6Network) and network.prefixlen == 128 and network.network_address.ipv4_mapped:
        network = ip_network(network.network_address.ipv4_mapped)
    return Destination(network, port)


def _domain(host: str) -> str | None:
    try:
        name = (host if host.isascii() else host.encode("idna").decode()).lower().removesuffix(".")
    except UnicodeError:
        return None
    labels = name.removeprefix("*.").split(".")
    # A resolver reads 2130706433 and 0x7f.1 as addresses.
    numeric = re.fullmatch(r"\d+|0x[0-9a-f]*", labels[-1])
    is_valid = len(name) <= 253 and all(map(re.compile(_LABEL).fullmatch, labels))
    return name if is_valid and not numeric else None


def join_host_port(host: str, port: int | None) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
