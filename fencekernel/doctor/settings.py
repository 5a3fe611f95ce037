"""Checks the service's `config.yaml`, and the files that it names."""

import os
from collections.abc import Iterator

from fencekernel.detect.config import read_detection_config
from fencekernel.doctor.check import Check
from fencekernel.model.errors import InputError, Warn
from fencekernel.policy.manifest import read_manifest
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
