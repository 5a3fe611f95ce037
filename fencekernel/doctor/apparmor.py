"""Whether AppArmor can confine, and whether the installed profiles are in force."""

import os
from collections.abc import Iterator

from fencekernel.doctor.check import Check, boot_with, needs_root, text_of
from fencekernel.sandbox import host, install

_ENABLED = "/sys/module/apparmor/parameters/enabled"
_FEATURES = host.LOADED_PROFILES.with_name("features")
# What our profiles rely on, and the names under which kernels offer it.
_NEEDED = {
    "files": ("file",),
    "capabilities": ("caps",),
    "network": ("network", "network_v8"),
    "signals": ("signal",),
    "ptrace": ("ptrace",),
    "mounts": ("mount",),
}


def checks() -> Iterator[Check]:
    is_enabled = (text_of(_ENABLED) or "").startswith("Y")
    if not is_enabled:
        yield Check(
            "apparmor",
            "problem",
            "AppArmor is not enabled in this kernel",
            boot_with("apparmor=1 security=apparmor"),
        )
    elif not host.find_tool("apparmor_parser"):
        yield Check("apparmor", "problem", "apparmor_parser is not installed", "sudo apt install apparmor")
    else:
        yield Check("apparmor", "ok", "AppArmor is enabled")
    if is_enabled:
        yield _features()
        yield from _profiles()


def _features() -> Check:
    try:
        offered = set(os.listdir(_FEATURES))
    except OSError:
        return needs_root("apparmor-features", "AppArmor's features")
    if missing := [what for what, names in _NEEDED.items() if offered.isdisjoint(names)]:
        fix = "sudo apt install linux-image-$(dpkg --print-architecture) && sudo reboot"
        return Check(
            "apparmor-features", "problem", f"this kernel does not mediate {', '.join(missing)}", fix
        )
    return Check("apparmor-features", "ok", f"it mediates {', '.join(_NEEDED)}")


def _profiles() -> Iterator[Check]:
    names, loaded = install.installed_names(), text_of(host.LOADED_PROFILES)
    if not names:
        fix = "sudo fencekernel compile-apparmor MANIFEST --binary PROGRAM --install"
        yield Check("profiles", "warning", "no profile is installed, so no agent is confined", fix)
    elif loaded is None:
        yield needs_root("profiles", "which profiles are loaded")
    for name in names if loaded is not None else ():
        if f"{name} (enforce)" in (loaded or "").splitlines():
            yield Check("profiles", "ok", f"{name} is enforced")
        else:
            fix = f"sudo apparmor_parser --replace --skip-cache {install.profile_file(name)}"
            yield Check("profiles", "problem", f"{name} is installed, but not enforced", fix)
