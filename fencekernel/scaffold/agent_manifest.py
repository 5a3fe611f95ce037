"""Drafts the manifest for an agent's everyday work in one project."""

import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fencekernel.model.errors import InputError
from fencekernel.model.paths import is_within
from fencekernel.policy.apparmor import check_name, slug
from fencekernel.policy.network import join_host_port, parse_destination
from fencekernel.policy.providers import model_url, provider_of
from fencekernel.policy.requests import SSH_AGENT
from fencekernel.policy.runtimes import all_runtimes
from fencekernel.policy.suggest import network_entry
from fencekernel.sandbox.proxy.dial import host_of
from fencekernel.scaffold.hosts import FoundHost, index_hosts, is_private, remote_hosts
from fencekernel.scaffold.user_tools import UserTools
from fencekernel.text.display import printable, shorten

_HEAD = """\
# What {agent} may do in this project. Everything else is refused.
schema: 1
name: "{name}"
# developer: every system program and installed toolchain, and whatever the work builds.
runtimes: [developer, {agent}]
capabilities:
  filesystem:
    # Keys, .env files and git hooks stay protected.
    write: ["./**"]
  network:
    enabled: true
    # Data can leave through any of these, so delete those that the work does not need.
    # The agent's own stay open regardless: its runtime adds them.
"""


class AgentManifest(NamedTuple):
    """A drafted manifest, and the hosts that it offers besides the agent's own."""

    text: str
    offered: dict[str, str]
    needs_trust: bool
    # The variables that sudo must keep.
    variables: list[str]
    notes: list[str]


def _entries(key: str, purposes: dict[str, str]) -> str:
    lines = [
        f"      - {json.dumps(entry)}  # {shorten(printable(why), 80)}\n" for entry, why in purposes.items()
    ]
    return f"    {key}:\n{''.join(lines)}" if lines else ""


def draft_for_agent(agent: str, name: str | None, workspace: str, *, offline: bool) -> AgentManifest:
    """With `offline`, the tools are only asked for their settings, and nothing is downloaded or looked up."""
    tools, runtime = UserTools(workspace), all_runtimes()[agent]
    if is_within(os.path.realpath(tools.home), workspace):
        hint = "change to the project's folder first"
        raise InputError("the agent could write your whole home from here", source=workspace, hint=hint)
    name = check_name(name) if name is not None else slug(os.path.basename(workspace))
    found = [*remote_hosts(tools, workspace), *index_hosts(tools, download=not offline)]
    model = parse_destination(model_url(runtime, os.environ) or "")
    if model and model.host not in runtime.domains:
        found.insert(0, FoundHost(model, f"the model of {agent}"))
    hosts = list(dict.fromkeys(host.destination for host in found))
    with ThreadPoolExecutor() as pool:
        private = dict(zip(hosts, pool.map(partial(is_private, look_up=not offline), hosts), strict=True))
    domains: dict[str, str] = {}
    addresses: dict[str, str] = {}
    for destination, purpose, uses_ssh in found:
        # ssh's host keys are looked up by port, so that one is written even if it is a web port.
        entry = (
            join_host_port(host_of(destination), destination.port) if uses_ssh else network_entry(destination)
        )
        (addresses if private[destination] else domains).setdefault(entry, purpose)
    sockets = (
        {SSH_AGENT: "signs in to ssh remotes; the keys stay closed"}
        if any(host.uses_ssh for host in found)
        else {}
    )
    text = _HEAD.format(agent=agent, name=name) + _entries(
        "domains", dict.fromkeys(runtime.domains, agent) | domains
    )
    if addresses or sockets:
        text += "    # These take effect only with --trust.\n"
        text += _entries("addresses", addresses) + _entries("sockets", sockets)
    provider = provider_of(runtime, os.environ)
    wanted = (
        *runtime.variables,
        *(provider.variables if provider else ()),
        *(["SSH_AUTH_SOCK"] if sockets else ()),
    )
    variables = sorted(name for name in os.environ if any(fnmatchcase(name, pattern) for pattern in wanted))
    notes = list(_notes(workspace, offline=offline))
    return AgentManifest(text, domains | addresses, bool(addresses or sockets), variables, notes)


def _notes(workspace: str, *, offline: bool) -> Iterator[str]:
    if offline:
        yield "an index may keep its files on another host. If so, the first run's report names it"
    if os.path.exists(f"{workspace}/.npmrc"):
        yield "the project's own .npmrc was not read. If it names another registry, add that host"
    top = next((folder for folder in Path(workspace).parents if (folder / ".git").exists()), None)
    if top and not os.path.lexists(f"{workspace}/.git"):
        yield f"this folder is inside the repository {top}, which stays closed. For git, run init there"
