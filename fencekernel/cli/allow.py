"""`fencekernel allow`: gives a grant to a run or an installed profile."""

import os
import re
from typing import get_args

import click

from fencekernel.cli.options import format_option
from fencekernel.cli.output import print_json, say, warn
from fencekernel.grants import store
from fencekernel.model.clock import parse_duration
from fencekernel.policy.decide import Action
from fencekernel.text.amounts import describe_seconds
from fencekernel.text.masking import masked_json


def _duration(text: str) -> int:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _is_missing(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError) and "*" not in path
    return False


@click.command()
@click.argument("subject", metavar="RUN|NAME")
@click.argument("action", type=click.Choice(get_args(Action)))
@click.argument("target")
@click.option("--ttl", metavar="TIME", type=_duration, default="2h", help="How long it lasts. Default: 2h.")
@click.option("--reason", metavar="TEXT", default="", help="Why, for the record.")
@click.option("--trust", is_flag=True, help="Allow a private address; or, for root, one protected file.")
@format_option()
def allow(subject: str, action: str, target: str, ttl: int, reason: str, trust: bool, form: str) -> None:
    """Let a run or an installed profile use one more file, folder, program or host, with no restart.

    RUN is an id from `ps`, and NAME is a manifest's name. A folder stands for all that is in it. It prints
    the grant's id. Only root can change an installed profile.

    \b
    Example:
      fencekernel allow widget read ../libparser --ttl 30m --reason "needs its headers"
      fencekernel allow widget connect docs.example.com
    """
    state = store.find_subject(subject)
    grant = store.give(
        state, store.GrantRequest(action, store.target_from(action, target), ttl, reason, trust)
    )
    if form == "json":
        print_json(masked_json(store.grant_object(state, grant)))
        return
    whom = f"run {state.run.id} ({state.run.name})" if state.run else f"the profile {state.label}"
    say(f"granted {action} {grant.target} to {whom}, for {describe_seconds(ttl)}")
    if action != "connect" and grant.target[0] == "/" and _is_missing(grant.target.removesuffix("/**")):
        warn(f"{target} does not exist. For a folder that is yet to be made, end its name with a slash")
    if action == "connect" and re.search("://[^/]*/.", target):
        warn("a grant covers the whole host, whatever the URL's path")
    if action == "connect" and not state.run:
        say("a profile cannot limit hosts, so this changes only what the hook allows and what is reported")
    print(grant.id)
