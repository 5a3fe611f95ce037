"""Points out grants that are valid, but wider than an agent is likely to need."""

import os

from fencekernel.model.paths import is_within
from fencekernel.policy import globs
from fencekernel.policy.model import Diagnostic, FileRule, Policy

_SYSTEM = ("/etc", "/usr", "/bin", "/sbin", "/lib", "/boot", "/dev", "/proc", "/sys", "/run")
_BROAD = (*_SYSTEM, "/", "/home", "/root", "/var", "/opt", "/srv", "/mnt", "/media")
_LAUNCHERS = {
    "sudo", "su", "pkexec", "doas", "docker", "podman", "systemd-run", "systemctl", "busctl", "tmux", "at",
}  # fmt: skip


def over_broad(policy: Policy) -> list[Diagnostic]:
    problems = [
        (rule.origin, _problem(rule, policy))
        for rule in policy.rules
        if rule.allow and rule.origin.kind == "manifest"
    ]
    if policy.network and policy.domains is None:
        problems.append((policy.network, "with no domains, every public host is allowed"))
    return [
        origin.diagnostic("over-broad", f"{origin.detail}: {text}")
        for origin, text in dict.fromkeys(problems)
        if text
    ]


def _problem(rule: FileRule, policy: Policy) -> str | None:
    start = globs.fixed_start(rule.glob)
    is_fixed = globs.literal(start) in (rule.glob, rule.glob[:-1]) and not start.endswith("/")
    folder = os.path.dirname(start)
    if "x" in rule.modes:
        if not is_fixed:
            return "this lets it run every program that matches"
        is_launcher = os.path.basename(start) in _LAUNCHERS
        return "this program can start others outside the profile" if is_launcher else None
    if start.startswith(("/dev/pts/", "/dev/ptmx")):
        return (
            "under aa-exec, this lets it read what is typed into your other terminals. `run` needs no grant"
        )
    verb = "write" if "w" in rule.modes else "read"
    if not is_fixed and folder in (*_BROAD, policy.home):
        return f"this lets it {verb} across {'the whole host' if folder == '/' else folder}"
    in_system = any(is_within(start, system_folder) for system_folder in _SYSTEM)
    if verb == "write" and in_system and not is_within(start, "/dev/shm"):
        return "this lets it change the system"
    return None
