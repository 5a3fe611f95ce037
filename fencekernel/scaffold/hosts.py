"""Finds the hosts of a project's git remotes, and of the package indexes that the user's tools use."""

import os
import re
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fencekernel.policy.model import Origin, Policy
from fencekernel.policy.network import Destination, join_host_port, parse_destination
from fencekernel.policy.workspace_cache import CACHES
from fencekernel.sandbox.environment import upstream_variables
from fencekernel.sandbox.proxy.dial import Dialler, Upstreams, host_of
from fencekernel.sandbox.proxy.exchange import Exchange
from fencekernel.scaffold.user_tools import UserTools
from fencekernel.system import data
from fencekernel.system.files import as_user, read_head, writing

_SCP_LIKE = re.compile(r"(?:[^/@:]+@)?([^/:]+):(?!:|//).*")
_SSH_URL = re.compile(r"(?:git\+)?ssh(?:\+git)?://(?:[^/@]+@)?([^/:]+)(?::(\d+))?(?:/.*)?")


class FoundHost(NamedTuple):
    """A host that the work will need, and what it is for."""

    destination: Destination
    purpose: str
    uses_ssh: bool = False


class _Tool(NamedTuple):
    programs: Sequence[str]
    ask: Sequence[Sequence[str]] = ()
    pattern: str = ""
    fetch: Sequence[str] = ()
    variables: Mapping[str, str] = {}
    copies: Sequence[str] = ()
    files: Mapping[str, str] = {}


def remote_hosts(tools: UserTools, workspace: str) -> Iterator[FoundHost]:
    git, ssh = tools.find("git"), tools.find("ssh")
    # This reads the repository's settings, and runs nothing that they name.
    lines = tools.run([git, "-C", workspace, "remote", "--verbose"], "/") if git else ""
    for name, url in dict.fromkeys(re.findall(r"(?m)^(\S+)\t(\S+)", lines)):
        over_ssh = _SSH_URL.fullmatch(url) or _SCP_LIKE.fullmatch(url)
        if over_ssh:
            url = _behind_alias(tools, ssh, over_ssh[1], over_ssh[2] if over_ssh.re is _SSH_URL else None)
        if (over_ssh or "://" in url) and (destination := parse_destination(url)):
            yield FoundHost(destination, f"git remote {name}", uses_ssh=bool(over_ssh))


def _behind_alias(tools: UserTools, ssh: str | None, name: str, port: str | None) -> str:
    """Return the host and port that ssh would use, since the user's settings may make `name` an alias."""
    is_plain = re.fullmatch(r"\w[\w.-]*", name)
    text = tools.run([ssh, "-G", name], "/") if ssh and is_plain else ""
    settings = dict(re.findall(r"(?m)^(hostname|port) (\S+)$", text))
    return join_host_port(settings.get("hostname", name), int(port or settings.get("port", 22)))


def index_hosts(tools: UserTools, *, download: bool) -> Iterator[FoundHost]:
    table = data.load(data.folder("profiles") / "package-tools.yaml")
    known = {name: _Tool(**entry) for name, entry in table.items()}
    installed = {name: program for name, tool in known.items() if (program := tools.find(*tool.programs))}
    with ExitStack() as cleanup:
        as_caller = partial(as_user, tools.user.pw_uid) if tools.user else nullcontext
        # Not under /tmp: cargo obeys settings in the folders above, and a run may have written there.
        parent = f"{tools.home}/{CACHES}"
        with as_caller(), writing(parent):
            os.makedirs(parent, 0o700, exist_ok=True)
            scratch = tempfile.mkdtemp(prefix=".init-", dir=parent)
            for name in installed:
                _fill(Path(scratch, name), known[name], tools.home)
        cleanup.callback(tools.run, ["/bin/rm", "-rf", "--", scratch], "/")

        def ask(name: str) -> list[str]:
            return _ask(tools, known[name], installed[name], f"{scratch}/{name}", download=download)

        with ThreadPoolExecutor() as pool:
            answers = dict(zip(installed, pool.map(ask, installed), strict=True))
    for name, urls in answers.items():
        for destination in filter(None, map(parse_destination, urls)):
            yield FoundHost(destination, f"packages for {name}")


def _fill(folder: Path, tool: _Tool, home: str) -> None:
    folder.mkdir()
    files = {name: text.encode() for name, text in tool.files.items()}
    files |= {
        name: text for name in tool.copies if (text := read_head(os.path.realpath(f"{home}/{name}"), 1 << 20))
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def _ask(tools: UserTools, tool: _Tool, program: str, folder: str, *, download: bool) -> list[str]:
    urls: list[str] = []
    for arguments in tool.ask:
        for found in re.finditer(tool.pattern, tools.run([program, *arguments], folder), re.MULTILINE):
            # pip shows a list of several as one quoted text.
            words = found[found.lastindex or 0].replace("\\n", " ").split()
            urls += [word for word in words if re.match(r"https?://|[\w-]+\.[\w.-]+$", word)]
    if download and tool.fetch:
        with _watching_proxy(urls) as proxy:
            variables = {name: f"{folder}/{inside}" for name, inside in tool.variables.items()}
            for name, value in {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": ""}.items():
                variables |= {name: value, name.upper(): value}
            tools.run([program, *tool.fetch], folder, variables)
    return urls


@contextmanager
def _watching_proxy(wanted: list[str]) -> Iterator[str]:
    """Yield the URL of a proxy that adds each destination to `wanted`, and connects as the tool would."""
    policy, origin = Policy("init", "init", "/", None), Origin("binary", "init")
    policy.network = origin
    everywhere = filter(None, map(parse_destination, ("0.0.0.0/0", "::/0")))
    policy.addresses = [(addresses, origin) for addresses in everywhere]
    dialler = Dialler(policy, Upstreams.read(upstream_variables({}, os.environ)))

    def note(result: dict[str, Any]) -> None:
        wanted.append(result["wanted"] or "")

    def serve(listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(
                    target=Exchange(listener.accept()[0], dialler, note).serve, daemon=True
                ).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, args=(listener,), daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


def is_private(destination: Destination, *, look_up: bool) -> bool:
    """Return whether a host is on a private network, where `run` reaches only what is trusted."""
    if not destination.is_public or not look_up:
        return not destination.is_public
    with suppress(OSError):
        answers = socket.getaddrinfo(host_of(destination), None, type=socket.SOCK_STREAM)
        addresses = filter(None, (parse_destination(str(answer[4][0])) for answer in answers))
        return not any(address.is_public for address in addresses)
    return False
