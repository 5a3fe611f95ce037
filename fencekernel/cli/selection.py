"""The options that select events and times."""

from typing import get_args

import click

from fencekernel.cli.options import Decorator, option_group
from fencekernel.model.clock import WHEN_HINT, parse_when
from fencekernel.model.event import EventKind, Outcome

_KINDS, _OUTCOMES = click.Choice(get_args(EventKind)), click.Choice(get_args(Outcome))


def _parse_when(_context: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    moment = None if text is None else parse_when(text)
    if text is not None and moment is None:
        raise click.BadParameter(WHEN_HINT)
    return moment


def time_option(name: str, help_text: str, default: str | None = None) -> Decorator:
    return click.option(name, metavar="TIME", callback=_parse_when, default=default, help=help_text)


event_options = option_group(
    time_option("--since", "From this time (default UTC) or age, or since yesterday or today."),
    time_option("--until", "Up to this time or age."),
    click.option(
        "--path", "paths", metavar="GLOB", multiple=True, help="Only this file, or what is in this folder."
    ),
    click.option(
        "--address",
        "--host",
        "addresses",
        metavar="HOST",
        multiple=True,
        help="Only this address, network or host.",
    ),
    click.option("--pid", "pids", type=int, multiple=True, help="Only this process."),
    click.option("--kind", "kinds", type=_KINDS, multiple=True, help="Only this kind."),
    click.option("--outcome", "outcomes", type=_OUTCOMES, multiple=True, help="Only this outcome."),
    click.option(
        "--label", "labels", metavar="PROFILE", multiple=True, help="Only under this AppArmor profile."
    ),
)
