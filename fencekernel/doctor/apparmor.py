"""Checks that AppArmor works, and that the installed profiles are enforced."""

import os
from collections.abc import Iterator

from fencekernel.doctor.check import Check, needs_root, read_text
from fencekernel.sandbox import host, install

_ENABLED = "/sys/module/apparmor/parameters/enabled"
_FEATURES = host.LOADED_PROFILES.with_name("features")
# What our profiles rely on, and the names under which kernels offer it.
_REQUIRED_FEATURES = {
    "files": ("file",),
    "capabilities": ("caps",),
    "network": ("network", "network_v8"),
    "signals": ("signal",),
    "ptrace": ("ptrace",),
    "mounts": ("mount",),
}


def checks() -> Iterator[Check]:
    is_enabled = (read_text(_ENABLED) or "").startswith("Y")
    if not is_enabled:
        line = 'GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX apparmor=1 security=apparmor"'
        fix = f"echo '{line}' | sudo tee -a /etc/default/grub && sudo update-grub && sudo reboot"
        yield Check("apparmor", "problem", "AppArmor is not enabled in this kernel", fix)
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
    if missing := [what for what, names in _REQUIRED_FEATURES.items() if offered.isdisjoint(names)]:
        fix = "sudo apt install linux-image-$(dpkg --print-architecture) && sudo reboot"
        message = f"this kernel does not mediate {', '.join(missing)}"
        return Check("apparmor-features", "problem", message, fix)
    return Check("apparmor-features", "ok", f"it mediates {', '.join(_REQUIRED_FEATURES)}")


def _profiles() -> Iterator[Check]:
    names, loaded = install.installed_names(), read_text(host.LOADED_PROFILES)
    if not names:
        fix = "sudo fencekernel compile-apparmor MANIFEST --binary PROGRAM --install"
        yield Check("profiles", "warning", "no profile is installed, so no agent is confined", fix)
    elif loaded is None:
        yield needs_root("profiles", "which profiles are loaded")
    else:
        for name in names:
            if f"{name} (enforce)" in loaded.splitlines():
                yield Check("profiles", "ok", f"{name} is enforced")
            else:
                fix = f"sudo apparmor_parser --replace --skip-cache {install.profile_file(name)}"
                yield Check("profiles", "problem", f"{name} is installed, but not enforced", fix)
