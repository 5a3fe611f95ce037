"""Checks the service's `config.yaml`, the files that it names, and the launcher's ceiling."""

import os
from collections.abc import Iterator

from fencekernel.detect.config import read_detection_config
from fencekernel.doctor.check import Check
from fencekernel.model.errors import InputError, Warn
from fencekernel.model.paths import LAUNCHER_SOCKET
from fencekernel.policy.ceiling import CEILING_FILE, read_ceiling
from fencekernel.policy.manifest import read_manifest
from fencekernel.sandbox.caller import GROUP
from fencekernel.tail.settings import SERVICE_CONFIG, TailSettings


def settings_checks(warn: Warn) -> Iterator[Check]:
    if not os.access(SERVICE_CONFIG, os.R_OK):
        return
    try:
        settings = TailSettings(config=SERVICE_CONFIG).with_config()
        # The service can read files that the caller may not.
        if os.geteuid() == 0:
            read_detection_config(settings.rules, settings.suppress, warn)
            for path in settings.manifest:
                read_manifest(path)
    except InputError as error:
        yield Check("settings", "problem", f"{error}; {error.hint}", f"sudoedit {SERVICE_CONFIG}")
    else:
        yield Check("settings", "ok", f"{SERVICE_CONFIG} is valid")


def launcher_checks() -> Iterator[Check]:
    """Check what a run without sudo depends on, if the package has installed that."""
    if not os.path.lexists(CEILING_FILE):
        return
    try:
        read_ceiling()
    except InputError as error:
        yield Check("ceiling", "problem", f"{error}; {error.hint}", f"sudoedit {CEILING_FILE}")
    else:
        yield Check("ceiling", "ok", f"{CEILING_FILE} is valid")
    # Connecting would start the launcher, and `doctor` changes nothing.
    with open("/proc/net/unix", "rb") as sockets:
        is_listening = any(line.endswith(f" {LAUNCHER_SOCKET}\n".encode()) for line in sockets)
    if not is_listening:
        fix = "sudo systemctl enable --now fencekernel-launcher.socket"
        yield Check("launcher", "warning", "the launcher is not listening, so `run` needs sudo", fix)
    else:
        yield Check("launcher", "ok", f"members of {GROUP} can use `run` without sudo")
