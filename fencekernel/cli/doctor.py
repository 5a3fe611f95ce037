"""`fencekernel doctor`"""

import json
import os
from collections import Counter
from collections.abc import Iterator

import click

from fencekernel.cli.rules import read_judging
from fencekernel.cli.tail import tail
from fencekernel.doctor import apparmor, audit, tools
from fencekernel.doctor.check import Check
from fencekernel.model.errors import InputError
from fencekernel.policy.manifest import read_manifest
from fencekernel.tail.settings import SERVICE_CONFIG, read_config
from fencekernel.text.masking import plural, printable

_COLOURS = {"ok": "green", "unknown": "cyan", "warning": "yellow", "problem": "red"}


def _settings() -> Iterator[Check]:
    if os.access(SERVICE_CONFIG, os.R_OK):
        try:
            settings = read_config(SERVICE_CONFIG, tail)
            # The service can read files that the caller may not.
            if os.geteuid() == 0:
                read_judging({"rules": (), "suppress": ()} | settings)
                for path in settings.get("manifest", ()):
                    read_manifest(path)
        except InputError as error:
            yield Check("settings", "problem", f"{error}; {error.hint}", f"sudoedit {SERVICE_CONFIG}")
        else:
            yield Check("settings", "ok", f"{SERVICE_CONFIG} is valid")


@click.command()
@click.option("--format", "form", type=click.Choice(["text", "json"]), default="text")
def doctor(form: str) -> None:
    """Check that this host can confine and watch agents, and say how to mend what it cannot.

    It changes nothing. Without root, some answers are unknown. Exit 1 at a problem, but not at a warning.

    \b
    Example:
      sudo fencekernel doctor
    """
    checks = [*apparmor.checks(), *audit.checks(), *tools.ebpf(), *_settings(), tools.service()]
    counts = Counter(check.status for check in checks)
    if form == "json":
        print(
            json.dumps(
                {"schema": 1, "ok": not counts["problem"], "checks": [each._asdict() for each in checks]},
                indent=2,
            )
        )
    else:
        for check in checks:
            status = f"{check.status:8}"
            status = status if os.environ.get("NO_COLOR") else click.style(status, fg=_COLOURS[check.status])
            click.echo(f"{status} {check.name:18} {printable(check.message)}")
            if check.mend and not (check.status == "unknown" and check.mend.endswith(" doctor")):
                click.echo(f"{'':8} $ {printable(check.mend)}")
        unknown = (
            f", {counts['unknown']} unknown (try `sudo fencekernel doctor`)" if counts["unknown"] else ""
        )
        print(f"{plural(counts['problem'], 'problem')}, {plural(counts['warning'], 'warning')}{unknown}")
    click.get_current_context().exit(int(bool(counts["problem"])))
