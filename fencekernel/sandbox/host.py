"""Runs the host's AppArmor and audit tools."""

import os
import resource
import shutil
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fencekernel.model.errors import FencekernelError
from fencekernel.model.labels import NARROW_MARK
from fencekernel.telemetry.audit import netlink

LOADED_PROFILES = Path("/sys/kernel/security/apparmor/profiles")
SERVICE = "fencekernel.service"
_PACKAGES = {"apparmor_parser": "apparmor", "auditctl": "auditd", "rm": "coreutils"}
_PACKAGES |= dict.fromkeys(("systemctl", "systemd-run"), "systemd")
_TIMEOUT_SECONDS = 300
_MAX_MEMORY_BYTES = 2 << 30
# With no jobs the parser forks no worker, which would outlive it when it is killed.
_PARSER_OPTIONS = ("--skip-cache", "--quiet", "--jobs=0")
# Not the caller's PATH: root must not run a program from the workspace.
_SEARCH_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


def find_tool(name: str) -> str | None:
    return shutil.which(name, path=_SEARCH_PATH)


def require_tool(name: str) -> str:
    path = find_tool(name)
    if path is None:
        hint = f"install it with: apt install {_PACKAGES[name]}"
        raise FencekernelError(f"{name} is not installed", hint=hint)
    return path


def start_tool(name: str, *arguments: str, text: str = "") -> Callable[[], str]:
    """Start a tool with `text` as its input. Return a function that waits for it and returns its output."""
    with open(os.memfd_create("input"), "w+", encoding="utf-8", errors="backslashreplace") as stdin:
        stdin.write(text)
        stdin.seek(0)
        process = subprocess.Popen(
            [require_tool(name), *arguments],
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="backslashreplace",
            env={"PATH": _SEARCH_PATH, "LC_ALL": "C"},
            cwd="/",
        )

    # A user's manifest decides how much memory the parser wants.
    with suppress(ProcessLookupError, PermissionError):
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))

    def finish() -> str:
        try:
            output, errors = process.communicate(timeout=_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.communicate()
            hint = "for apparmor_parser, use fewer patterns that have ** in the middle"
            raise FencekernelError(
                f"{name} did not finish in {_TIMEOUT_SECONDS} seconds", hint=hint
            ) from None
        # Some versions of the parser report an error and still exit 0.
        if process.returncode or "parser error" in errors:
            detail = " ".join((errors or output).split())
            raise FencekernelError(f"{name} failed: {detail or f'exit status {process.returncode}'}")
        return output

    return finish


def run_tool(name: str, *arguments: str, text: str = "") -> str:
    return start_tool(name, *arguments, text=text)()


def check_profile(text: str) -> None:
    """Compile a profile without loading it."""
    run_tool("apparmor_parser", "--skip-kernel-load", *_PARSER_OPTIONS, text=text)


def start_compiling(text: str, output: Path) -> Callable[[], str]:
    return start_tool(
        "apparmor_parser", f"--ofile={output}", "--skip-kernel-load", *_PARSER_OPTIONS, text=text
    )


def load_compiled(compiled: bytes) -> None:
    """Load or replace a profile with its children. The kernel takes them in one write, all or none."""
    with open(LOADED_PROFILES.with_name(".replace"), "wb", buffering=0) as file:
        file.write(compiled)


def load_profile(text: str) -> None:
    run_tool("apparmor_parser", "--replace", *_PARSER_OPTIONS, text=text)


def unload_profile(name: str) -> None:
    LOADED_PROFILES.with_name(".remove").write_text(name)


def loaded_profiles() -> set[str]:
    try:
        return {line.rpartition(" (")[0] for line in LOADED_PROFILES.read_text(errors="replace").splitlines()}
    except OSError:
        hint = "check with aa-enabled"
        raise FencekernelError("AppArmor is not enabled on this kernel", hint=hint) from None


def processes_under(name: str) -> list[int]:
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            label = Path(f"/proc/{pid}/attr/apparmor/current").read_text(errors="replace").rpartition(" (")[0]
            if name in label.split("//&"):
                found.append(int(pid))
    return found


def has_audit_rules(key: str) -> bool:
    return any(line.endswith((f"key={key}", f"-k {key}")) for line in run_tool("auditctl", "-l").splitlines())


def add_audit_rules(lines: list[str]) -> None:
    for line in lines:
        try:
            run_tool("auditctl", *line.split())
        except FencekernelError as error:
            if "Rule exists" not in error.message:
                raise


def load_audit_rules(lines: list[str], scratch: Path) -> None:
    """Add rules that are not loaded yet, all with one auditctl. It reads them only from a regular file."""
    try:
        scratch.write_text("".join(f"{line}\n" for line in lines))
        scratch.chmod(0o600)
        run_tool("auditctl", "-R", os.fspath(scratch))
    finally:
        scratch.unlink(missing_ok=True)


def remove_audit_rules(key: str) -> None:
    """Remove a profile's rules. `auditctl -D -k` would also take those whose key only contains this one."""
    netlink.remove_rules((key, key + NARROW_MARK))


def audit_rules_are_locked() -> bool:
    return "enabled 2" in run_tool("auditctl", "-s").splitlines()
