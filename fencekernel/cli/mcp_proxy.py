"""`fencekernel mcp-proxy`"""

import difflib
import json
import os
import sys
import time
from contextlib import suppress
from typing import Any

import click

from fencekernel.cli.hook import state_option
from fencekernel.cli.options import local_home, manifest_options
from fencekernel.cli.output import say
from fencekernel.gate.call_records import SharedRecording, default_state
from fencekernel.gate.checker import Checker
from fencekernel.gate.mcp import server as servers
from fencekernel.gate.mcp.authorise import Authoriser
from fencekernel.gate.mcp.messages import MessageFilter
from fencekernel.gate.mcp.pins import Pins, hidden_in, pinned_part
from fencekernel.gate.mcp.toolmap import draft_tool_map, read_tool_map
from fencekernel.gate.policy_cache import Where, read_indexed_policy
from fencekernel.model.errors import InputError, unwritable
from fencekernel.model.session import MCP_SERVER
from fencekernel.text.masking import plural, printable


@click.command("mcp-proxy")
@click.argument("argv", metavar="-- SERVER...", nargs=-1, required=True)
@click.option("--manifest", metavar="FILE", help="What the server's tools may do.")
@click.option("--tool-map", metavar="FILE", help="What each tool does, and with which argument.")
@manifest_options
@state_option
@click.option("--profile", metavar="NAME", help="Start the server under this loaded profile.")
@click.option(
    "--draft-map", is_flag=True, help="Write a first tool map to --tool-map or standard output, and end."
)
@click.option(
    "--review", is_flag=True, help="Show how the tools differ from their pins, and end. Exit 1 if any does."
)
@click.option("--accept", metavar="NAME", multiple=True, help="Pin this tool as it now is, and end.")
def mcp_proxy(argv: tuple[str, ...], **options: Any) -> None:
    """Stand between an MCP client and a server on stdio: authorise, pin, mask and record its tool calls.

    A refused call is answered here, and never reaches the server. The exit status is the server's.

    \b
    Example:
      fencekernel mcp-proxy --draft-map -- python3 samples/mcp_server.py
    """
    if options["draft_map"]:
        _draft(argv, options)
        return
    is_review = options["review"] or options["accept"]
    for key in ("tool_map",) if is_review else ("manifest", "tool_map"):
        if not options[key]:
            raise click.UsageError(f"Missing option '--{key.replace('_', '-')}'.")
    home = local_home(options["home"], options["user"])
    state = os.path.abspath(options["state_dir"] or default_state(home))
    tool_map, pins = read_tool_map(options["tool_map"]), Pins(state, options["tool_map"], argv)
    if is_review:
        click.get_current_context().exit(_review(argv, pins, options))
    workspace = os.path.abspath(options["workspace"] or ".")
    where = Where(os.path.abspath(options["manifest"]), workspace, home, options["binary"], options["trust"])
    authoriser = Authoriser(Checker(read_indexed_policy(where), state), tool_map, argv)
    server = servers.start(argv, options["profile"])
    described = {"agent": MCP_SERVER, "pid": server.pid, "cwd": workspace, "home": home}
    journal = SharedRecording(state, f"mcp-{int(time.time())}-{server.pid}", "mcp-proxy", described)
    try:
        journal.append()
        status = servers.relay(server, MessageFilter(authoriser, pins, journal, _tell), _tell)
    finally:
        server.kill()
    journal.append(is_last=True)
    click.get_current_context().exit(status)


def _tell(text: str) -> None:
    with suppress(OSError):
        say(f"fencekernel: {text}")


def _draft(argv: tuple[str, ...], options: dict[str, Any]) -> None:
    path = options["tool_map"]
    if path and os.path.lexists(path):
        raise InputError("exists already", source=path, hint="name a new file, or leave --tool-map out")
    tools = servers.list_tools(servers.start(argv, options["profile"]))
    if not path:
        sys.stdout.write(draft_tool_map(tools))
        return
    try:
        with open(path, "x", encoding="utf-8") as file:
            file.write(draft_tool_map(tools))
    except OSError as error:
        raise unwritable(path, error) from None
    say(f"wrote {path}, for {plural(len(tools), 'tool')}. Check each line")


def _review(argv: tuple[str, ...], pins: Pins, options: dict[str, Any]) -> int:
    tools, before = servers.list_tools(servers.start(argv, options["profile"])), dict(pins.tools)
    for name in set(options["accept"]) - {each["name"] for each in tools}:
        raise InputError(f"the server has no tool {name!r}", hint="check --accept")
    pins.review(tools, accepted=options["accept"])
    withheld = [each["name"] for each in tools if each["name"] in pins.withheld]
    for tool in tools:
        name = tool["name"]
        old, new = (
            json.dumps(each, indent=1, sort_keys=True).splitlines()
            for each in (before.get(name, pinned_part(tool)), pinned_part(tool))
        )
        for line in difflib.unified_diff(old, new, f"{name}, as pinned", f"{name}, now", lineterm=""):
            print(printable(line))
        if hidden := hidden_in(tool):
            print(printable(f"{name} hides {hidden}, and cannot be accepted"))
        elif name in withheld:
            print(printable(f"{name} is withheld. To accept the change, add --accept {name}"))
    print(f"{plural(len(tools), 'tool')}, {len(withheld)} withheld")
    return int(bool(withheld))
