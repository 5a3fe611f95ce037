"""`fencekernel mcp-server`: lets an agent ask what its manifest allows."""

import sys

import click

from fencekernel.cli.options import manifest_options
from fencekernel.gate.mcp.adviser import Adviser
from fencekernel.policy.options import ManifestOptions


@click.command("mcp-server")
@click.option("--manifest", metavar="FILE", required=True, help="What the agent may do.")
@click.option("--tool-map", metavar="FILE", help="What each tool does. Default: judged as the hook does.")
@manifest_options
def mcp_server(manifest: str, tool_map: str | None, options: ManifestOptions) -> None:
    """Serve the MCP tool evaluate_tool_request on stdio. It answers allow, ask or block, with the reason.

    It only advises: nothing is run, stopped or recorded.

    \b
    Example:
      fencekernel mcp-server --manifest samples/manifest.yaml
    """
    Adviser(manifest, options, tool_map).serve(sys.stdin.buffer, sys.stdout.buffer)
