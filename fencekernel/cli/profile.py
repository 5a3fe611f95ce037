"""`fencekernel compile-apparmor`, `uninstall` and `audit-rules`"""

import os
import shlex
import sys
from pathlib import Path
from typing import Any

import click

from fencekernel.cli.options import find_user, manifest_options
from fencekernel.cli.output import say, warn
from fencekernel.cli.policy import local_policy, profile_name
from fencekernel.policy.apparmor import UNIX_SOCKETS, check_name, render_profile
from fencekernel.policy.audit_rules import profile_rule_lines, render_rules, rule_lines
from fencekernel.policy.manifest import read_manifest
from fencekernel.sandbox.ourfiles import read_ours, write_whole
from fencekernel.text.masking import printable


@click.command("compile-apparmor")
@click.argument("path", metavar="MANIFEST")
@manifest_options
@click.option("--name", help="The profile's name, if not the manifest's.")
@click.option("-o", "--output", metavar="FILE", help="Write the profile here, not to standard output.")
@click.option(
    "--install", "installing", is_flag=True, help="Load it with its audit rules, now and at each boot."
)
def compile_apparmor(
    path: str, name: str | None, output: str | None, installing: bool, **options: Any
) -> None:
    """Compile a manifest into an AppArmor profile, for use with aa-exec.

    The workspace is the current folder unless --workspace is given.

    \b
    Example:
      fencekernel compile-apparmor samples/manifest.yaml --binary /usr/bin/python3
    """
    manifest = read_manifest(path)
    name = profile_name(manifest, name)
    policy = local_policy(manifest, options)
    if not any(rule.allow and "x" in rule.modes for rule in policy.rules):
        for warning in policy.warnings:
            warn(warning)
        raise click.UsageError(
            "nothing could run under this profile: pass --binary with the program to launch"
        )
    to_file = output not in (None, "-", "/dev/stdout")
    if output and to_file and output != os.devnull:
        read_ours(Path(output))
    if installing:
        from fencekernel.policy.storage import render_policy
        from fencekernel.sandbox import install

        install.require_ready_host()
        if policy.missing_folders and policy.home:
            install.make_user_folders(policy.missing_folders, policy.home)
            policy = local_policy(manifest, options)
    profile = render_profile(policy, name)
    for warning in (*policy.warnings, UNIX_SOCKETS):
        warn(warning)
    if output and to_file and output != os.devnull:
        write_whole(Path(output), profile)
    if installing:
        install.install(name, profile, render_policy(policy))
        say(f"installed {install.profile_file(name)} and {install.rules_file(name)}. Launch with:")
        print(printable(shlex.join(["aa-exec", "-p", name, "--", policy.binary or "PROGRAM"])))
    elif not to_file:
        sys.stdout.write(profile)


@click.command()
@click.argument("name")
@click.option("--force", is_flag=True, help="Even if that unconfines running processes.")
def uninstall(name: str, force: bool) -> None:
    """Remove a profile and its audit rules, as put there by compile-apparmor --install.

    \b
    Example:
      sudo fencekernel uninstall release-notes
    """
    from fencekernel.sandbox import install

    install.uninstall(check_name(name, option=""), force=force)
    say(f"removed {name}")


@click.command("audit-rules")
@click.option("--profile", metavar="NAME", help="Only processes under this AppArmor profile.")
@click.option("--user", metavar="NAME", help="Only this user's processes, also after sudo.")
@click.option("--host", is_flag=True, help="Every process. This is the default.")
@click.option("--arch", default=os.uname().machine, metavar="MACHINE", help="As `uname -m` prints it.")
def audit_rules(profile: str | None, user: str | None, host: bool, arch: str) -> None:
    """Print the audit rules that correlate needs.

    Load them with `auditctl -R FILE`, or keep them in /etc/audit/rules.d/.

    \b
    Example:
      fencekernel audit-rules --user 1000
    """
    if (profile is not None) + (user is not None) + host > 1:
        raise click.UsageError("choose one of --profile, --user and --host")
    arch = {"amd64": "x86_64", "arm64": "aarch64", "i386": "i686", "arm": "armv7l"}.get(arch, arch)
    if profile is not None:
        lines, note = (
            profile_rule_lines(arch, check_name(profile, option="--profile ")),
            f"The profile {profile} must be loaded first.",
        )
    elif user is not None:
        uid = int(user) if user.isdecimal() and len(user) < 10 else find_user(user).pw_uid
        lines = rule_lines(arch, [f"-F uid={uid}", f"-F auid={uid}"], "fencekernel")
        note = "uid covers the user's services, and auid what the user does through sudo."
    else:
        lines = rule_lines(arch, [""], "fencekernel")
        note = "Every process is logged, at about 1 kB an event: raise max_log_file in auditd.conf."
    sys.stdout.write(render_rules(lines, note))
