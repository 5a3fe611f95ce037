"""Options that several commands share, and their collection into typed settings."""

import functools
import inspect
from collections.abc import Callable

import click

from fencekernel.policy.options import ManifestOptions

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def option_group(*decorators: Decorator) -> Decorator:
    """Combine decorators into one. They are listed in the order in which they would be written."""
    return lambda command: functools.reduce(lambda inner, outer: outer(inner), reversed(decorators), command)


def collect(name: str, settings: Callable[..., object]) -> Decorator:
    """Pass a command the parameters that `settings` takes as one object, under `name`."""
    fields = inspect.signature(settings).parameters

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def collecting(**values: object) -> None:
            collected = settings(**{field: values.pop(field) for field in fields if field in values})
            command(**values, **{name: collected})

        return collecting

    return decorate


def format_option(*more: str) -> Decorator:
    return click.option("--format", "form", type=click.Choice(["text", "json", *more]), default="text")


manifest_options = option_group(
    click.option("--binary", metavar="PATH", help="The program that is launched under the profile."),
    click.option("--workspace", metavar="DIR", help="Where relative paths start."),
    click.option("--home", metavar="DIR", help="What ~ means."),
    click.option("--user", metavar="NAME", help="Whose home ~ means, if not the caller's."),
    click.option(
        "--trust", is_flag=True, help="Grant the requests: secrets, unprotect, addresses, sockets, services."
    ),
    collect("options", ManifestOptions),
)
detection_options = option_group(
    click.option("--rules", metavar="DIR", multiple=True, help="Add the Sigma rules in this folder."),
    click.option("--suppress", metavar="FILE", multiple=True, help="Suppress the findings listed here."),
)
variable_options = option_group(
    click.option("--env", metavar="NAME", multiple=True, help="Pass this variable on, or set NAME=VALUE."),
    click.option("--env-file", metavar="FILE", multiple=True, help="Read NAME=VALUE lines, e.g. for keys."),
)
fail_on_option = click.option(
    "--fail-on", type=click.Choice(["low", "medium", "high", "critical"]), help="Exit 1 at such a finding."
)
full_option = click.option("--full", is_flag=True, help="Also log routine reads of the system's libraries.")
no_mask_option = click.option("--no-mask", is_flag=True, help="Show tokens and passwords.")
name_option = click.option("--name", help="The profile's name, if not the manifest's.")
state_option = click.option("--state-dir", metavar="DIR", help="Record here, not ~/.local/state/fencekernel.")
syslog_tag_option = click.option(
    "--syslog-tag",
    "syslog_tags",
    metavar="NAME",
    multiple=True,
    help="Also read records with this syslog tag.",
)
