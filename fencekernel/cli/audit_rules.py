"""`fencekernel audit-rules`: prints the audit rules that attribution needs."""

import os
import sys

import click

from fencekernel.cli.options import full_option
from fencekernel.policy.apparmor import check_name
from fencekernel.policy.audit_rules import rules_for


@click.command("audit-rules")
@click.option("--profile", metavar="NAME", help="Only processes under this AppArmor profile.")
@click.option("--user", metavar="NAME", help="Only this user's processes, also after sudo.")
@click.option("--host", is_flag=True, help="Every process. This is the default.")
@click.option("--arch", default=os.uname().machine, metavar="MACHINE", help="As `uname -m` prints it.")
@full_option
def audit_rules(profile: str | None, user: str | None, host: bool, arch: str, full: bool) -> None:
    """Print the audit rules that correlate needs.

    Load them with `auditctl -R FILE`, or keep them in /etc/audit/rules.d/. Only a profile's rules
    leave out routine reads.

    \b
    Example:
      fencekernel audit-rules --user 1000
    """
    if (profile is not None) + (user is not None) + host > 1:
        raise click.UsageError("choose one of --profile, --user and --host")
    name = None if profile is None else check_name(profile, option="--profile ")
    sys.stdout.write(rules_for(arch, name, user, full=full))
