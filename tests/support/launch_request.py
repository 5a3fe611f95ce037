"""A valid request to the launcher, and the check that the tests and the fuzzer make of any other."""

import os

from fencekernel.launcher.request import LaunchRequest, parse_request
from fencekernel.model.errors import InputError
from fencekernel.policy.options import ManifestOptions
from fencekernel.run.settings import CommandSettings, ReportStyle, RunSettings

COMMAND = CommandSettings(("sh", "-c", "echo \udcff"), ManifestOptions("w", trust=True), (), ("e",))
SETTINGS = RunSettings("m.yaml", COMMAND, None, "kept", None, ("log",), (), (), ("3000",), 1 << 30, 64)
REQUEST = LaunchRequest(SETTINGS, ReportStyle(quiet=True), "/srv/w", {"A": "1"}, {"B": ""}, [0, 1])


def is_accepted(message, descriptors=3):
    """Return whether a message is accepted. One that is must name no other user, and must fit an exec."""
    try:
        request = parse_request(message, descriptors)
    except InputError:
        return False
    command = request.settings.command
    assert (command.options.user, command.options.home, command.env) == (None, None, ())
    assert descriptors == (4 if request.settings.report else 3) and set(request.on_terminal) <= {0, 1, 2}
    pairs = (*request.environ.items(), *request.variables.items())
    assert all(
        b"\0" not in os.fsencode(word) for word in (*command.argv, request.folder, *map("=".join, pairs))
    )
    assert command.argv and all(name and "=" not in name for name, _ in pairs)
    return True
