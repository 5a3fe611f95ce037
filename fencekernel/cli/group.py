"""The top-level command group. A command's module is imported only when it runs, to keep start-up fast."""

import gc
import os
import sys
from importlib import import_module
from typing import cast

import click

from fencekernel import __version__
from fencekernel.model.errors import FencekernelError, reason_for

# Each is a function in the module of the same name.
_COMMANDS = (
    "init", "check", "explain", "accept", "run", "ps", "approve", "allow", "grants", "revoke", "learn",
    "compile-apparmor", "uninstall", "audit-rules", "events", "sessions", "correlate", "hook", "mcp-proxy",
    "mcp-server", "scan", "search", "tail", "report", "digest", "dashboard", "diff", "evidence", "inspect",
    "detonate", "test", "doctor", "rules",
)  # fmt: skip
COMPLETION_VARIABLE = "_FENCEKERNEL_COMPLETE"
# Set in the context's `meta` once a command has said that a recording was altered.
ALTERED_KEY = "fencekernel.altered"
# Only systemd starts this one.
_UNLISTED = ("launcher",)
# These stop when their output is closed. Any other command goes on quietly, to reach its verdict.
_END_WITH_THEIR_READER = (
    "events", "tail", "approve", "dashboard", "launcher", "hook", "mcp-server",
)  # fmt: skip
# SkillFence's spellings: each group, with our command for each name in it.
_ALIASES = {
    "policy": {
        "compile-apparmor": "compile-apparmor",
        "allow": "allow",
        "list": "grants",
        "revoke": "revoke",
    },
    "telemetry": {"correlate": "correlate"},
}


def _complete_paths(command: click.Command) -> None:
    """Make the shell complete file names. Paths are declared as text so that our own errors name them."""
    for parameter in command.params:
        if parameter.type is click.STRING and parameter.metavar not in ("NAME", "HOST"):
            parameter.type = click.Path()
    if isinstance(command, click.Group):
        for child in command.commands.values():
            _complete_paths(child)


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _ALIASES:
            named = _ALIASES[cmd_name].items()
            commands = {alias: cast(click.Command, self.get_command(ctx, ours)) for alias, ours in named}
            return click.Group(cmd_name, commands, help="For scripts written for SkillFence.")
        if cmd_name not in _COMMANDS + _UNLISTED:
            return None
        name = cmd_name.replace("-", "_")
        command = cast(click.Command, getattr(import_module(f"fencekernel.cli.{name}"), name))
        if os.environ.get(COMPLETION_VARIABLE):
            _complete_paths(command)
        return command


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__, prog_name="fencekernel")
def fencekernel() -> None:
    """Confine an AI agent with AppArmor, and tie what the kernel saw to the tool call that caused it.

    \b
    Example:
      fencekernel compile-apparmor samples/manifest.yaml --binary /usr/bin/python3
      fencekernel correlate samples/theft/claude.jsonl samples/theft/audit.log.gz

    Exit status: 0 done, 1 a check failed, 2 bad input, 3 the log does not cover the session.
    """


def run_command() -> None:
    from fencekernel.cli.output import fail, outlast_closed_pipes

    # Millions of short-lived objects with no cycles: looking for cycles every 700 of them is wasted.
    gc.set_threshold(50_000)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    if sys.argv[1:2] and sys.argv[1] not in _END_WITH_THEIR_READER:
        outlast_closed_pipes()
    try:
        sys.exit(_run())
    except FencekernelError as error:
        sys.exit(fail(error))
    except OSError as error:
        # Without this, Python would try the failed stream again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            sys.exit(0)
        sys.exit(fail(FencekernelError(reason_for(error), source=error.filename)))


def _invoke(context: click.Context) -> None:
    try:
        fencekernel.invoke(context)
    except FencekernelError as error:
        # An alteration can leave too little to read. That is still a failed check, and not bad input.
        if context.meta.get(ALTERED_KEY):
            error.exit_code = 1
        raise


def _run() -> int:
    """Run click without its own error handling, which turns a closed pipe into a failure."""
    if os.environ.get(COMPLETION_VARIABLE):
        fencekernel.main(prog_name="fencekernel")
    try:
        with fencekernel.make_context("fencekernel", sys.argv[1:]) as context:
            _invoke(context)
        status = 0
    except click.exceptions.Exit as request:
        status = request.exit_code
    except click.ClickException as error:
        error.show()
        status = error.exit_code
    except (KeyboardInterrupt, click.Abort):
        status = 130
    sys.stdout.flush()
    # Skips the garbage collection at exit.
    gc.freeze()
    return status
