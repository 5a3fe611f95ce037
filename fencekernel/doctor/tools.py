"""Whether the eBPF source could start, and whether the service runs."""

import os
from collections.abc import Iterator

from fencekernel.doctor.check import Check, CheckStatus
from fencekernel.model.errors import FencekernelError
from fencekernel.sandbox import host
from fencekernel.telemetry.ebpf import probe


def ebpf() -> Iterator[Check]:
    missing = probe.missing_packages()
    for name, package in (
        ("bcc", "python3-bpfcc"),
        ("kernel-headers", f"linux-headers-{os.uname().release}"),
    ):
        if package in missing:
            yield Check(name, "warning", f"--source ebpf needs {package}", f"sudo apt install {package}")
        else:
            yield Check(
                name, "ok", "BCC is installed" if name == "bcc" else "this kernel's headers are installed"
            )


def service() -> Check:
    absent = Check(
        "service",
        "warning",
        "the service is not installed",
        "make deb && sudo apt install ./fencekernel_*.deb",
    )
    if not os.path.isdir("/run/systemd/system"):
        return Check(
            "service", "warning", "systemd is not running, so there is no service", "sudo fencekernel tail"
        )
    try:
        shown = host.run_tool(
            "systemctl", "show", "--property=LoadState,ActiveState,UnitFileState", host.SERVICE
        )
    except FencekernelError as error:
        return Check("service", "unknown", error.message, "systemctl status fencekernel")
    state = dict(line.partition("=")[::2] for line in shown.splitlines())
    start = "sudo systemctl enable --now fencekernel"
    if state.get("LoadState") == "not-found":
        return absent
    if state.get("ActiveState") in ("active", "reloading"):
        if state.get("UnitFileState") == "enabled":
            return Check("service", "ok", "fencekernel.service is running")
        return Check(
            "service", "warning", "fencekernel.service is running, but will not start at boot", start
        )
    if state.get("LoadState") == "masked":
        return Check(
            "service",
            "warning",
            "fencekernel.service is masked",
            f"sudo systemctl unmask fencekernel && {start}",
        )
    if state.get("ActiveState") == "inactive":
        # Whoever disabled it may be using the auditd plugin instead.
        status: CheckStatus = "problem" if state.get("UnitFileState") == "enabled" else "warning"
        return Check("service", status, "fencekernel.service is not running", start)
    message = f"fencekernel.service is {state.get('ActiveState')}; `journalctl -u fencekernel` says why"
    return Check(
        "service",
        "problem",
        message,
        "sudo systemctl reset-failed fencekernel && sudo systemctl restart fencekernel",
    )
