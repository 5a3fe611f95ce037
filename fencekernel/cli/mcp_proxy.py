"""`fencekernel mcp-proxy`: checks and records the calls to an MCP server."""

import sys
from contextlib import suppress

import click

from fencekernel.cli.options import collect, manifest_options, state_option
from fencekernel.cli.output import exit_with, say
from fencekernel.gate.mcp.proxy import ProxySettings, review_tools, serve, write_tool_map
from fencekernel.gate.toolmap import draft_tool_map
from fencekernel.text.display import plural, printable


@click.command("mcp-proxy")
@click.argument("argv", metavar="-- SERVER...", nargs=-1, required=True)
@click.option("--manifest", metavar="FILE", help="What the server's tools may do.")
@click.option("--tool-map", metavar="FILE", help="What each tool does, and with which argument.")
@manifest_options
@state_option
@click.option("--profile", metavar="NAME", help="Start the server under this loaded profile.")
@click.option("--draft-map", is_flag=True, help="Only draft a tool map, to --tool-map or standard output.")
@click.option("--review", is_flag=True, help="Only show how tools differ from their pins. Exit 1 if any do.")
@click.option("--accept", metavar="NAME", multiple=True, help="Pin this tool's current definition, and exit.")
@collect("settings", ProxySettings)
def mcp_proxy(
    settings: ProxySettings,
    manifest: str | None,
    tool_map: str | None,
    draft_map: bool,
    review: bool,
    accept: tuple[str, ...],
) -> None:
    """Proxy an MCP server on stdio: authorise, pin, mask and record its tool calls.

    A refused call is answered here, and never reaches the server. The exit status is the server's.

    \b
    Example:
      fencekernel mcp-proxy --draft-map -- python3 samples/mcp_server.py
    """
    if draft_map and tool_map:
        say(f"wrote {tool_map}, for {plural(write_tool_map(settings, tool_map), 'tool')}. Check each line")
    elif draft_map:
        sys.stdout.write(draft_tool_map(settings.list_tools()))
    elif tool_map and (review or accept):
        lines, is_any_withheld = review_tools(settings, tool_map, accept)
        print("\n".join(map(printable, lines)))
        exit_with(is_any_withheld)
    elif tool_map and manifest:
        exit_with(serve(settings, manifest, tool_map, _log))
    else:
        missing = "--tool-map" if manifest or review or accept else "--manifest"
        raise click.UsageError(f"Missing option '{missing}'.")


def _log(text: str) -> None:
    with suppress(OSError):
        say(f"fencekernel: {text}")
