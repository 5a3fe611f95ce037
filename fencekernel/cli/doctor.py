"""`fencekernel doctor`: checks a host."""

import os
from collections import Counter

import click

from fencekernel.cli.options import format_option
from fencekernel.cli.output import exit_with, print_json, warn
from fencekernel.doctor import agents, apparmor, audit, tools
from fencekernel.doctor.check import RERUN_AS_ROOT
from fencekernel.doctor.settings import launcher_checks, settings_checks
from fencekernel.model.codec import with_released_keys
from fencekernel.telemetry import procfs
from fencekernel.text.display import plural, printable

_COLOURS = {"ok": "green", "unknown": "cyan", "warning": "yellow", "problem": "red"}


@click.command()
@format_option()
def doctor(form: str) -> None:
    """Check that this host can confine and watch agents, and say how to fix what it cannot.

    It changes nothing. Without root, some answers are unknown. Exit 1 at a problem, but not at a warning.

    \b
    Example:
      sudo fencekernel doctor
    """
    checks = [*apparmor.checks(), *audit.checks(), *tools.ebpf(), *settings_checks(warn), tools.service()]
    checks += [*launcher_checks(), *agents.checks(procfs.running())]
    counts = Counter(check.status for check in checks)
    if form == "json":
        listed = [with_released_keys(check._asdict()) for check in checks]
        print_json({"schema": 1, "ok": not counts["problem"], "checks": listed})
    else:
        for check in checks:
            status = f"{check.status:8}"
            status = status if os.environ.get("NO_COLOR") else click.style(status, fg=_COLOURS[check.status])
            click.echo(f"{status} {check.name:18} {printable(check.message)}")
            # The last line gives this advice once.
            if check.fix and check.fix != RERUN_AS_ROOT:
                click.echo(f"{'':8} $ {printable(check.fix)}")
        unknown = f", {counts['unknown']} unknown (try `{RERUN_AS_ROOT}`)" if counts["unknown"] else ""
        print(f"{plural(counts['problem'], 'problem')}, {plural(counts['warning'], 'warning')}{unknown}")
    exit_with(counts["problem"] > 0)
