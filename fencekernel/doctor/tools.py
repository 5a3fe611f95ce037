"""Checks that the eBPF source has its packages, and that the service is running."""

import os
from collections.abc import Iterator

from fencekernel.doctor.check import Check, CheckStatus
from fencekernel.model.errors import FencekernelError
from fencekernel.sandbox import host
from fencekernel.telemetry.ebpf import probe


def ebpf() -> Iterator[Check]:
    missing = probe.missing_packages()
    for name, package, installed in (
        ("bcc", "python3-bpfcc", "BCC is installed"),
        ("kernel-headers", f"linux-headers-{os.uname().release}", "this kernel's headers are installed"),
    ):
        if package in missing:
            yield Check(name, "warning", f"--source ebpf needs {package}", f"sudo apt install {package}")
        else:
            yield Check(name, "ok", installed)


def service() -> Check:
    if not os.path.isdir("/run/systemd/system"):
        message = "systemd is not running, so there is no service"
        return Check("service", "warning", message, "sudo fencekernel tail")
    properties = "--property=LoadState,ActiveState,UnitFileState"
    try:
        shown = host.run_tool("systemctl", "show", properties, host.SERVICE)
    except FencekernelError as error:
        return Check("service", "unknown", error.message, "systemctl status fencekernel")
    state = dict(line.partition("=")[::2] for line in shown.splitlines())
    load_state, active_state = state.get("LoadState"), state.get("ActiveState")
    is_enabled = state.get("UnitFileState") == "enabled"
    start = "sudo systemctl enable --now fencekernel"
    if load_state == "not-found":
        fix = "make deb && sudo apt install ./fencekernel_*.deb"
        return Check("service", "warning", "the service is not installed", fix)
    if active_state in ("active", "reloading"):
        message = "fencekernel.service is running"
        if is_enabled:
            return Check("service", "ok", message)
        return Check("service", "warning", f"{message}, but will not start at boot", start)
    if load_state == "masked":
        fix = f"sudo systemctl unmask fencekernel && {start}"
        return Check("service", "warning", "fencekernel.service is masked", fix)
    if active_state == "inactive":
        # Whoever disabled it may be using the auditd plugin instead.
        status: CheckStatus = "problem" if is_enabled else "warning"
        return Check("service", status, "fencekernel.service is not running", start)
    message = f"fencekernel.service is {active_state}; `journalctl -u fencekernel` says why"
    fix = "sudo systemctl reset-failed fencekernel && sudo systemctl restart fencekernel"
    return Check("service", "problem", message, fix)
