"""`fencekernel tail`"""

import re
from typing import Any

import click
from click.core import ParameterSource

from fencekernel.cli.options import judging_options, manifest_options
from fencekernel.cli.reporting import fail_on_option
from fencekernel.tail.settings import read_config


class _Amount(click.types.StringParamType):
    def __init__(self, name: str, units: dict[str, int], least: int, example: str) -> None:
        self.name, self._units, self._least, self._example = name, units, least, example

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        found = re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?) ?([a-z]?)(?:i?b)?", str(value).lower())
        amount = int(float(found[1]) * self._units.get(found[2], 0)) if found else 0
        if amount < self._least:
            self.fail(f"{value!r} is not {self._example}", param, ctx)
        return amount


_SIZE = _Amount(
    "size",
    {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40},
    1 << 16,
    "a size of 64K or more, like 500M or 2G",
)
_AGE = _Amount("age", {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}, 1, "an age like 12h or 90d")


@click.command()
@click.argument("log", required=False)
@click.option("--source", type=click.Choice(["file", "netlink", "ebpf"]), default="file", show_default=True)
@click.option(
    "--session", metavar="PATH", multiple=True, help="An agent's log, or a folder in which logs appear."
)
@click.option(
    "--manifest", metavar="FILE", multiple=True, help="Watch what runs under its profile, and hold it to it."
)
@click.option("--profile", metavar="NAME", multiple=True, help="Watch what runs under this AppArmor profile.")
@click.option("--pid", type=click.IntRange(1, 1 << 22), help="Watch this process and its descendants.")
@click.option("--host", is_flag=True, help="Watch every user's agents, and every installed profile.")
@click.option("--config", metavar="FILE", help="Take further options from this file, as the service does.")
@manifest_options
@judging_options
@click.option(
    "--hold",
    type=click.FloatRange(0, 300),
    default=10,
    metavar="SECONDS",
    show_default=True,
    help="The longest wait for the call that may explain an event.",
)
@click.option("--from-start", is_flag=True, help="Read LOG from its first line, not from its end.")
@click.option("--state", metavar="DIR", help="Keep the place in LOG here, and go on from it.")
@click.option("--format", "form", type=click.Choice(["text", "json", "events", "ocsf"]), default="text")
@click.option("--all", "everything", is_flag=True, help="In text, show every finding in full.")
@fail_on_option
@click.option("--no-mask", is_flag=True, help="Show tokens and passwords.")
@click.option("--journal", is_flag=True, help="Also send findings and gaps to the journal.")
@click.option("--ocsf-file", metavar="FILE", help="Also append findings to this file, as OCSF.")
@click.option(
    "--save", metavar="FILE", help="Append the eBPF stream, unmasked, for `events` and `correlate`."
)
@click.option("--record", metavar="DIR", help="Store each session here, as evidence.")
@click.option("--key", metavar="FILE", help="Sign what is recorded with this private key.")
@click.option("--record-max-size", type=_SIZE, default="1G", show_default=True)
@click.option("--record-max-age", type=_AGE, default="90d", show_default=True)
def tail(**options: Any) -> None:
    """Report, as it happens, what agents' processes do that their logs do not explain.

    LOG is auditd's own log unless another is named; - is standard input. With no --session,
    --manifest, --profile or --pid, --host is assumed. It runs until it is stopped, or its input ends.
    SIGHUP reads manifests, rules and suppressions again.

    \b
    Example:
      sudo fencekernel tail --session ~/.claude/projects
    """
    from fencekernel.tail.service import TailService

    context = click.get_current_context()
    context.exit(TailService(lambda: _with_config(options, context)).run())


def _with_config(given: dict[str, Any], context: click.Context) -> dict[str, Any]:
    """The command line wins over the file."""
    settings = read_config(given["config"], context.command) if given["config"] else {}
    if given["log"] is not None:
        settings.pop("source", None)
    options = given | {
        key: value
        for key, value in settings.items()
        if context.get_parameter_source(key) is ParameterSource.DEFAULT
    }
    if options["log"] == "-" or options["source"] != "file":
        options["state"] = given["state"]
    if not options["record"]:
        options["key"] = given["key"]
    options["host"] |= not any(options[name] for name in ("session", "manifest", "profile", "pid"))
    _check_combination(options)
    return options


def _check_combination(options: dict[str, Any]) -> None:
    source = "standard input" if options["log"] == "-" else f"--source {options['source']}"
    if options["log"] is not None and options["source"] != "file":
        raise click.UsageError(f"--source {options['source']} reads no LOG; leave one of them out")
    for name in ("state", "from_start"):
        if options[name] and source != "--source file":
            raise click.UsageError(
                f"--{name.replace('_', '-')} is for a log file: {source} cannot be read again"
            )
    if options["save"] and options["source"] != "ebpf":
        raise click.UsageError("--save is for --source ebpf; auditd keeps its own log")
    if options["key"] and not options["record"]:
        raise click.UsageError("--key signs what --record stores; add --record DIR")
