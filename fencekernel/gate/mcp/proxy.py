"""The modes of `mcp-proxy`: serve a client, draft a tool map, and review tools against their pins."""

import difflib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

from fencekernel.evidence.writer import SharedRecording
from fencekernel.gate.authorise import Authoriser
from fencekernel.gate.in_force import PolicySource
from fencekernel.gate.live_checker import LiveChecker
from fencekernel.gate.mcp import server as servers
from fencekernel.gate.mcp.messages import MessageFilter
from fencekernel.gate.mcp.pins import Pins, Tool, hidden_in, instruction_in, meaning_of, pinned_part
from fencekernel.gate.toolmap import draft_tool_map, read_tool_map
from fencekernel.model.errors import InputError, Warn
from fencekernel.model.paths import default_state
from fencekernel.model.session import MCP_SERVER
from fencekernel.policy.options import ManifestOptions
from fencekernel.system.files import create_file, writing
from fencekernel.system.users import local_home
from fencekernel.text.display import plural


@dataclass(frozen=True)
class ProxySettings:
    """The server's command, and the options of `fencekernel mcp-proxy` that every mode shares."""

    argv: tuple[str, ...]
    options: ManifestOptions
    state_dir: str | None = None
    profile: str | None = None

    @property
    def home(self) -> str:
        return local_home(self.options.home, self.options.user)

    @property
    def state(self) -> str:
        return os.path.abspath(self.state_dir or default_state(self.home))

    def list_tools(self) -> list[Tool]:
        return servers.list_tools(servers.start(self.argv, self.profile))


def serve(settings: ProxySettings, manifest: str, map_path: str, warn: Warn) -> int:
    """Relay between standard input and output and the server, and return the server's exit status."""
    home, state, workspace = settings.home, settings.state, os.path.abspath(settings.options.workspace or ".")
    tool_map, pins = read_tool_map(map_path), Pins(state, map_path, settings.argv)
    source = PolicySource(
        os.path.abspath(manifest), settings.options.at(workspace, home), profile=settings.profile
    )
    # A mistake in the manifest is reported before the server starts.
    source.current()
    authoriser = Authoriser(LiveChecker(source, home, state), tool_map, settings.argv)
    server = servers.start(settings.argv, settings.profile)
    description = {"agent": MCP_SERVER, "pid": server.pid, "cwd": workspace, "home": home}
    recording = SharedRecording(state, f"mcp-{int(time.time())}-{server.pid}", "mcp-proxy", description)
    try:
        recording.append()
        status = servers.relay(server, MessageFilter(authoriser, pins, recording, warn))
    finally:
        server.kill()
    recording.append(is_last=True)
    return status


def write_tool_map(settings: ProxySettings, path: str) -> int:
    """Draft a tool map in a new file, and return the number of tools."""
    if os.path.lexists(path):
        raise InputError("exists already", source=path, hint="name a new file, or leave --tool-map out")
    tools = settings.list_tools()
    with writing(path):
        create_file(path, draft_tool_map(tools).encode())
    return len(tools)


def review_tools(settings: ProxySettings, map_path: str, accepted: Sequence[str]) -> tuple[list[str], bool]:
    """Pin the `accepted` tools. Return lines that show each change, and whether any tool is withheld."""
    read_tool_map(map_path)
    pins = Pins(settings.state, map_path, settings.argv)
    tools, before = settings.list_tools(), dict(pins.tools)
    if unknown := set(accepted) - {tool["name"] for tool in tools}:
        raise InputError(f"the server has no tool {unknown.pop()!r}", hint="check --accept")
    pins.review(tools, accepted=accepted)
    lines: list[str] = []
    for tool in tools:
        name, now = tool["name"], pinned_part(tool)
        old, new = (meaning_of(part).splitlines() for part in (before.get(name, now), now))
        lines += difflib.unified_diff(old, new, f"{name}, as pinned", f"{name}, now", lineterm="")
        if hidden := hidden_in(tool):
            lines.append(f"{name} hides {hidden.description}, and cannot be accepted")
        elif name in pins.withheld and (instruction := instruction_in(tool)):
            lines.append(f"{name} is withheld: its text {instruction}. To accept it, add --accept {name}")
        elif name in pins.withheld:
            lines.append(f"{name} is withheld. To accept the change, add --accept {name}")
    withheld = sum(tool["name"] in pins.withheld for tool in tools)
    return [*lines, f"{plural(len(tools), 'tool')}, {withheld} withheld"], withheld > 0
