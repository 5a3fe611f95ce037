"""Sets up a run's network: a namespace, the proxy behind it, and the variables that lead programs there."""

import math
import shutil
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from fencekernel.policy.model import Policy
from fencekernel.policy.network import join_host_port
from fencekernel.run.keys import KeptKey
from fencekernel.sandbox import netns, sockets
from fencekernel.sandbox.launch import LaunchError
from fencekernel.sandbox.lifecycle import Sandbox
from fencekernel.sandbox.publish import PortForwarder, PublishedPort
from fencekernel.system.channel import Channel

_LOCAL_NAMES = "localhost,127.0.0.1,::1"


def opened_ports(policy: Policy) -> dict[tuple[str, int], str]:
    """Map each trusted address that listens inside, for programs that use no proxy, to its destination."""
    ports: dict[tuple[str, int], str] = {}
    for (host, port), _ in policy.addresses:
        if port and host == "localhost":
            ports["127.0.0.1", port] = f"localhost:{port}"
        elif port and not isinstance(host, str) and host.num_addresses == 1:
            name = str(host.network_address)
            ports[name, port] = join_host_port(name, port)
    if len(ports) >= netns.MAX_SOCKETS:
        hint = "list an address without a port, which programs then reach through the proxy"
        raise LaunchError(f"opens {netns.MAX_SOCKETS} ports or more", source=policy.source, hint=hint)
    return ports


class RunNetwork:
    """A run's network namespace and proxy."""

    def __init__(self, policy: Policy, published: Sequence[PublishedPort] = ()) -> None:
        self._policy, self._ports, self._published = policy, opened_ports(policy), published
        self._host_ports, self._ports_read_at = set[int](), -math.inf
        self._wait_for_namespace = netns.start_building(self._setup_network)

    def _setup_network(self) -> list[socket.socket]:
        return [netns.listen(*address) for address in (*self._ports, ("127.0.0.1", 0))]

    def start(
        self,
        sandbox: Sandbox,
        variables: Mapping[str, str],
        keys: Sequence[KeptKey],
        authorities: str,
        control: Channel,
        run: str,
    ) -> None:
        """Start the proxy, and wait for the namespace. `variables` may name an upstream proxy."""
        from fencekernel.sandbox.proxy.dial import Dialler, Upstreams
        from fencekernel.sandbox.proxy.server import Proxy
        from fencekernel.sandbox.proxy.services import KeyRoute

        routes = {}
        for kept in keys:
            pairs = {other.stand_in: other.key for other in keys if other.route == kept.route}
            routes[kept.route] = KeyRoute(
                kept.route, kept.service.url, pairs, kept.service.header, authorities
            )
        self.proxy = Proxy(
            Dialler(self._policy, Upstreams.read(variables)), list(routes.values()), control, run
        )
        sandbox.cleanup.callback(self.proxy.close)
        self.namespace, self._sandbox = self._wait_for_namespace(), sandbox
        addresses = [link.getsockname()[:2] for link in self.namespace.sockets]
        self.proxy_port: int = addresses[-1][1]
        self.proxy_url = f"http://127.0.0.1:{self.proxy_port}"
        if self._published:
            sandbox.cleanup.callback(PortForwarder(self._published, self.namespace.descriptor).close)
        self.listeners = [join_host_port(host, port) for host, port in addresses]

    def is_host_port(self, port: int) -> bool:
        if any(port == published.outside for published in self._published):
            return False
        # A program may try a port many times a second, and the tables are slow to read.
        if time.monotonic() - self._ports_read_at > 1:
            self._host_ports, self._ports_read_at = sockets.hosts_ports(), time.monotonic()
        return port in self._host_ports and port not in sockets.listening_ports(self.namespace.tables)

    def start_accepting(self) -> None:
        """Start the thread that accepts connections. Call this after the last fork."""
        forwards = [*self._ports.values(), None]
        self.proxy.start_accepting(self.namespace, forwards, self._sandbox.resources.cgroup)

    def variables(self, given: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that lead programs to the proxy, on top of the `given` ones."""
        any_port = (entry for entry, _ in self._policy.addresses if entry.port is None)
        opens_all_loopback = any(entry.is_loopback or entry.host == "localhost" for entry in any_port)
        # Servers that the command starts are on its own loopback, which the proxy cannot see.
        bypass = "" if opens_all_loopback else _LOCAL_NAMES
        settings = {"http_proxy": self.proxy_url, "https_proxy": self.proxy_url, "no_proxy": bypass}
        shim = self._sandbox.resources.folder / "node-proxy.cjs"
        shutil.copyfile(Path(netns.__file__).with_name(shim.name), shim)
        shim.chmod(0o644)
        # Java reads none of the usual variables, and Maven needs telling to use Java's settings.
        java = [
            f"-D{scheme}.proxyHost=127.0.0.1 -D{scheme}.proxyPort={self.proxy_port}"
            for scheme in ("http", "https")
        ]
        java.append("-Daether.connector.http.useSystemProperties=true")
        if opens_all_loopback:
            java.append("-Dhttp.nonProxyHosts=")
        options = {"NODE_OPTIONS": f"--require={shim}", "JAVA_TOOL_OPTIONS": " ".join(java)}
        options = {name: f"{ours} {given.get(name, '')}".strip() for name, ours in options.items()}
        upper = {name.upper(): value for name, value in settings.items()}
        return settings | upper | options | {"NODE_USE_ENV_PROXY": "1"}
