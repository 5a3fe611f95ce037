"""`fencekernel ps`: lists the runs in progress."""

import time

import click

from fencekernel.cli.options import format_option
from fencekernel.cli.output import print_json, print_table
from fencekernel.grants.store import live_runs
from fencekernel.text.amounts import describe_seconds


@click.command()
@format_option()
def ps(form: str) -> None:
    """List your runs in progress. Root sees everyone's.

    \b
    Example:
      fencekernel ps
    """
    runs = [(state.run, len(state.active)) for state in live_runs() if state.run]
    if form == "json":
        print_json({"runs": [run.to_dict() | {"grants": count} for run, count in runs]})
        return
    rows = [
        (
            run.id,
            run.name,
            run.user,
            describe_seconds(time.time() - run.started),
            count,
            run.workspace,
            run.command,
        )
        for run, count in runs
    ]
    print_table(
        ("RUN", "NAME", "USER", "AGE", "GRANTS", "WORKSPACE", "COMMAND"), rows, "no run is in progress"
    )
