"""Leads ssh through the proxy, with what the user's closed ~/.ssh says about the declared hosts."""

import os
import re
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

from fencekernel.model.errors import InputError
from fencekernel.policy.decide import decide
from fencekernel.policy.model import Policy
from fencekernel.policy.network import WEB_PORTS, join_host_port, parse_destination
from fencekernel.policy.path_patterns import real_path
from fencekernel.sandbox import host
from fencekernel.sandbox.launch import User
from fencekernel.system.files import as_user, read_head

CLIENTS = ("ssh", "scp", "sftp")
_MAX_BYTES, _MAX_HOSTS = 4 << 20, 64
_SETTING = re.compile(r"(?im)^[ \t]*(host|match|hostname|user|port)(?:[ \t]*=|[ \t])[ \t]*(\S.*?)[ \t\r]*$")
_PLAIN_WORD = re.compile(r"\w[\w.@:+-]*")


def _is_declared(policy: Policy, name: str, port: str) -> bool:
    with suppress(InputError, ValueError):
        return decide(policy, "connect", join_host_port(name, int(port))).allowed
    return False


def declared_aliases(policy: Policy, text: str) -> dict[str, dict[str, str]]:
    """Return the HostName, User and Port of each plain `Host` in an ssh config that is a declared host."""
    aliases: dict[str, dict[str, str]] = {}
    current: list[str] = []
    for key, value in ((key.lower(), value.replace('"', "")) for key, value in _SETTING.findall(text)):
        if key in ("host", "match"):
            current = list(filter(_PLAIN_WORD.fullmatch, value.split())) if key == "host" else []
        elif _PLAIN_WORD.fullmatch(value):
            for alias in current:
                aliases.setdefault(alias, {}).setdefault(key, value)
    return {
        alias: settings
        for alias, settings in aliases.items()
        if _is_declared(policy, settings.get("hostname", alias), settings.get("port", "22"))
    }


def _known_hosts(policy: Policy, aliases: dict[str, dict[str, str]], everything: bytes, user: User) -> bytes:
    """Return the keys of the declared hosts. The other lines would tell where else the user logs in."""
    keygen = host.find_tool("ssh-keygen")
    if policy.domains is None or not (everything and keygen):
        return everything
    declared = [
        entry for entry, _ in policy.domains + policy.addresses if entry.port not in (None, *WEB_PORTS)
    ]
    for alias, settings in aliases.items():
        named = parse_destination(
            join_host_port(settings.get("hostname", alias), int(settings.get("port", 22)))
        )
        declared += [named] if named else []
    found = b""
    for entry in list(dict.fromkeys(declared))[:_MAX_HOSTS]:
        name = str(entry.host).partition("/")[0]
        command = [keygen, "-F", name if entry.port == 22 else f"[{name}]:{entry.port}", "-f", "/dev/stdin"]
        with open(os.memfd_create("known_hosts"), "w+b") as file:
            file.write(everything)
            file.flush()
            rights = {"user": user.uid, "group": user.gid, "extra_groups": []}
            found += subprocess.run(command, stdin=file, capture_output=True, env={}, **rights).stdout  # type: ignore[call-overload]
    return found


def write_clients(folder: Path, policy: Policy, user: User, proxy_port: int, temporary: str) -> None:
    """Fill a new folder with commands that start the system's ssh clients with the run's settings."""
    with as_user(user.uid):
        config, known = (
            read_head(real_path(f"{policy.home}/.ssh/{name}"), _MAX_BYTES)
            for name in ("config", "known_hosts")
        )
    aliases = declared_aliases(policy, config.decode(errors="replace"))
    lines = []
    for alias, settings in aliases.items():
        lines += [f"Host {alias}", *(f"  {key} {value}" for key, value in settings.items())]
    lines += [
        "Host *",
        f"  ProxyCommand {folder}/ssh-proxy {proxy_port} '%h' %p",
        f"  UserKnownHostsFile {temporary}/ssh_known_hosts {folder}/known_hosts",
        "  IdentityFile none",
        "  UpdateHostKeys no",
    ]
    files = {
        "config": "\n".join((*lines, "")).encode(),
        "known_hosts": _known_hosts(policy, aliases, known, user),
        "ssh-proxy": b"#!/bin/bash\n" + Path(host.__file__).with_name("ssh-proxy.bash").read_bytes(),
    }
    for name in CLIENTS:
        if program := host.find_tool(name):
            # ssh starts its ProxyCommand with the login shell, which may not be granted.
            command = shlex.join([program, "-F", f"{folder}/config"])
            files[name] = f'#!/bin/sh\nSHELL=/bin/sh exec {command} "$@"\n'.encode()
    folder.mkdir()
    folder.chmod(0o755)
    for name, content in files.items():
        (folder / name).touch(0o600)
        (folder / name).write_bytes(content)
        (folder / name).chmod(0o500 if content.startswith(b"#!/") else 0o400)
        os.chown(folder / name, user.uid, user.gid)
