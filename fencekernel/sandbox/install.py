"""Installs a profile with its audit rules, so that both survive a reboot, and uninstalls them."""

import fcntl
import os
import re
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fencekernel.model.errors import FencekernelError, InputError
from fencekernel.model.json_values import JsonObject
from fencekernel.model.labels import NARROW_MARK
from fencekernel.policy.agent_folders import folder_variables
from fencekernel.policy.audit_rules import (
    can_be_narrow,
    key_for,
    overlaps_routine_folder,
    profile_rule_lines,
    render_rules,
)
from fencekernel.policy.compile import CompiledPolicy
from fencekernel.policy.extends import with_bases
from fencekernel.policy.model import Policy
from fencekernel.policy.storage import INSTALLED_FOLDER, read_policy, render_policy
from fencekernel.sandbox import host, registry
from fencekernel.sandbox.grant_book import log_change
from fencekernel.sandbox.registry import ProfileState
from fencekernel.sandbox.user_folders import fill_cache, make_folders
from fencekernel.system.files import MARKER, read_generated, read_head, replace_file, writing
from fencekernel.telemetry.audit import netlink
from fencekernel.telemetry.audit.rule_coverage import may_log_reads

PROFILES = Path("/etc/apparmor.d")
POLICIES = Path(INSTALLED_FOLDER)
AUDIT_RULES = Path("/etc/audit/rules.d")
# Debian 12 loads audit rules from the first unit, and Debian 13 from the second.
ORDERING_FILES = [
    Path(f"/etc/systemd/system/{unit}.service.d/fencekernel.conf") for unit in ("auditd", "audit-rules")
]
_ORDERING = f"""{MARKER}
# The kernel refuses an audit rule for a profile that is not loaded yet.
[Unit]
After=apparmor.service
"""


def profile_file(name: str) -> Path:
    # The suffix keeps a name like x.orig from being skipped as a backup.
    return PROFILES / f"fencekernel-{name}.profile"


def policy_file(name: str) -> Path:
    return POLICIES / f"{name}.policy"


def rules_file(name: str) -> Path:
    return AUDIT_RULES / f"90-fencekernel-{name}.rules"


def installed_names() -> list[str]:
    return [path.stem.removeprefix("fencekernel-") for path in sorted(PROFILES.glob(profile_file("*").name))]


def require_ready_host() -> None:
    if os.geteuid() != 0:
        raise InputError("only root can change the host's profiles", hint="run it with sudo")
    host.loaded_profiles()
    for tool in ("apparmor_parser", "auditctl"):
        host.require_tool(tool)


@contextmanager
def transaction() -> Iterator[ExitStack]:
    """Take the lock, block interrupts, and yield a stack of undo steps, which run if the block fails."""
    require_ready_host()
    interrupts = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    with ExitStack() as held:
        lock = os.open(PROFILES, os.O_RDONLY | os.O_DIRECTORY)
        held.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_EX)
        old_mask = signal.pthread_sigmask(signal.SIG_BLOCK, interrupts)
        held.callback(signal.pthread_sigmask, signal.SIG_SETMASK, old_mask)
        with ExitStack() as undo:
            yield undo
            undo.pop_all()


def _write_or_remove(path: Path, text: str | None, mode: int) -> None:
    if text is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with writing(path):
            replace_file(path, text, mode, sync=True)
        return
    path.unlink(missing_ok=True)
    with suppress(OSError):
        if path in ORDERING_FILES or path.parent == POLICIES:
            path.parent.rmdir()
        if path.parent == POLICIES:
            POLICIES.parent.rmdir()


def _change(undo: ExitStack, path: Path, text: str | None, mode: int = 0o644) -> None:
    before = read_generated(path)
    if before != text:
        _write_or_remove(path, text, mode)
        undo.callback(_write_or_remove, path, before, mode)


def _reload_systemd() -> None:
    if Path("/run/systemd/system").is_dir():
        host.run_tool("systemctl", "daemon-reload")


def _reload_service() -> None:
    """Reload the service. A failure means that it is absent or stopped, and needs no reload."""
    with suppress(FencekernelError):
        host.run_tool("systemctl", "reload", host.SERVICE)


def _defined_elsewhere(name: str) -> Path | None:
    declaration = re.compile(rb'(?m)^profile[ \t]+"?%s"?[ \t{]' % re.escape(name.encode()))
    others = (path for path in sorted(PROFILES.iterdir()) if path != profile_file(name))
    return next((path for path in others if declaration.search(read_head(os.fspath(path), 1 << 18))), None)


def prepare(policy: CompiledPolicy) -> CompiledPolicy:
    """Check the host, create the folders that the runtimes need, and compile the policy again with them."""
    require_ready_host()
    resolved = policy.resolved
    if not (resolved.home and os.path.isdir(resolved.home)):
        return policy
    owner = os.stat(resolved.home)
    # A manifest chooses these, so root creates none on its word.
    needed = [folder for folder in resolved.needed_folders if owner.st_uid]
    make_folders([*resolved.missing_folders, *needed, f"{resolved.cache}/tmp"], owner.st_uid, owner.st_gid)
    fill_cache(resolved, owner.st_uid, owner.st_gid)
    return CompiledPolicy(policy.manifest, policy.options)


def _other_place(name: str, policy: Policy) -> str | None:
    """Describe what the installed profile is for, unless that is the policy's own workspace and home."""
    try:
        old = read_policy(os.fspath(policy_file(name)))
    except InputError:
        return "a workspace that is not known"
    if old.workspace != policy.workspace:
        return f"the workspace {old.workspace}"
    return None if old.home == policy.home else f"the home {old.home}"


def _inputs(compiled: CompiledPolicy) -> JsonObject:
    """Return what a grant needs to resolve the manifest again, whatever has become of its file."""
    manifest = with_bases(compiled.manifest, compiled.resolved.home)
    manifest.source = os.path.abspath(manifest.source)
    names = (*folder_variables(), "SSH_AUTH_SOCK")
    variables = {name: os.environ[name] for name in names if name in os.environ}
    return {"manifest": manifest.to_json(), "trust": compiled.options.trust, "variables": variables}


def _drop_grants(name: str) -> None:
    """Record that the grants went with the profile that had them."""
    for state in registry.installed_states():
        for grant in state.active if state.label == name else ():
            log_change(ProfileState(name), grant._replace(status="dropped"))
    registry.forget(name)


def install(
    name: str, profile: str, compiled: CompiledPolicy, *, replace: bool = False, full: bool = False
) -> str | None:
    """Install a profile. If it replaces one for another workspace or home, return what that one was for."""
    policy = compiled.resolved
    with transaction() as undo:
        before, was_loaded = read_generated(profile_file(name)), name in host.loaded_profiles()
        if (other := _defined_elsewhere(name)) or (was_loaded and not before):
            where = f"in {other}" if other else "loaded, and `--install` did not put it there"
            raise InputError(f"a profile named {name} is already {where}", hint="choose another with --name")
        replaced = _other_place(name, policy) if before else None
        if replaced and not replace and (running := host.processes_under(name)):
            pids = ", ".join(map(str, running[:10]))
            hint = "choose another name with --name; or pass --replace, which gives them this workspace"
            raise InputError(
                f"{name} is installed for {replaced}, and processes run under it: {pids}", hint=hint
            )
        key, old_lines = key_for(name), _stored_rules(name)
        is_narrow = not full and can_be_narrow(policy) and not _host_logs_routine_reads()
        lines = profile_rule_lines(os.uname().machine, name, is_narrow=is_narrow)
        had_rules = host.has_audit_rules(key)
        stays_narrow = full and any(NARROW_MARK in line for line in old_lines)
        if (not had_rules or stays_narrow) and host.audit_rules_are_locked():
            hint = "take `-e 2` out of /etc/audit/rules.d, reboot, install, and put it back"
            raise FencekernelError("the audit rules are locked until the next boot", hint=hint)
        host.check_profile(profile)
        note = "-c goes on past an error, so that a missing profile cannot keep the host's later rules out."
        _change(undo, profile_file(name), profile)
        _change(undo, policy_file(name), render_policy(policy, inputs=_inputs(compiled)))
        _change(undo, rules_file(name), render_rules(["-c", *lines], note), 0o640)
        for path in ORDERING_FILES:
            _change(undo, path, _ORDERING)
        host.load_profile(profile)
        if before and was_loaded:
            undo.callback(host.load_profile, before)
        else:
            undo.callback(host.unload_profile, name)
        if not host.audit_rules_are_locked():
            # The first rule that matches decides, so new ones cannot just follow the old.
            if had_rules and lines == old_lines:
                host.add_audit_rules(lines)
            else:
                undo.callback(_restore_rules, key, old_lines if had_rules else [])
                host.remove_audit_rules(key)
                host.load_audit_rules(lines, rules_file(name).with_suffix(".loading"))
        _reload_systemd()
        _drop_grants(name)
    _reload_service()
    return replaced


def _stored_rules(name: str) -> list[str]:
    return [line for line in (read_generated(rules_file(name)) or "").splitlines() if line.startswith("-a ")]


def _host_logs_routine_reads() -> bool:
    """Return whether a rule of the host's may want what we leave out. After a boot, ours may come first."""
    loaded = netlink.rules()
    return loaded is None or any(may_log_reads(rule, overlaps_routine_folder) for rule in loaded)


def _restore_rules(key: str, lines: list[str]) -> None:
    with suppress(FencekernelError):
        host.remove_audit_rules(key)
    host.add_audit_rules(lines)


def uninstall(name: str, *, force: bool) -> None:
    with transaction() as undo:
        if read_generated(profile_file(name)) is None:
            hint = f"installed: {', '.join(installed_names()) or 'none'}"
            raise InputError(f"fencekernel has installed no profile named {name}", hint=hint)
        if not force and (running := host.processes_under(name)):
            raise FencekernelError(
                f"removing {name} would unconfine running processes: {', '.join(map(str, running[:10]))}",
                hint="stop them first, or pass --force",
            )
        lines = _stored_rules(name)
        _change(undo, profile_file(name), None)
        _change(undo, policy_file(name), None)
        _change(undo, rules_file(name), None, 0o640)
        if not any(AUDIT_RULES.glob(rules_file("*").name)):
            for path in ORDERING_FILES:
                _change(undo, path, None)
        _reload_systemd()
        if host.has_audit_rules(key_for(name)):
            undo.callback(_restore_rules, key_for(name), lines)
            host.remove_audit_rules(key_for(name))
        if name in host.loaded_profiles():
            host.unload_profile(name)
        _drop_grants(name)
    _reload_service()
