"""Finds values in a rule that one of our fields can never have. Such a rule is still evaluated."""

import errno
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, get_args

from fencekernel.agents.programs import program_kinds
from fencekernel.detect.sigma.values import as_list, as_text
from fencekernel.model.attribution import Confidence
from fencekernel.model.event import EventKind, Outcome
from fencekernel.model.json_values import mapping
from fencekernel.model.session import CallStatus
from fencekernel.policy import protections
from fencekernel.system.yamlfile import did_you_mean

_TRUE_OR_FALSE = (
    "DeclaredHost", "Directory", "Expected", "HasLog", "OtherProcess", "Outlived", "ReadsStandardInput",
    "Refused", "Runtime", "ShellOnConnection", "Trusted",
)  # fmt: skip
_FIXED_CHOICES: dict[str, Sequence[str]] = {
    **dict.fromkeys(_TRUE_OR_FALSE, ("true", "false")),
    "Access": ("read", "write", "read-write", "execute", "move", "delete"),
    "AddressScope": ("public", "private", "loopback", "unix"),
    "AgentFile": ("credentials", "log", "sourced"),
    "AppArmor": ("denied", "would-deny"),
    "Area": ("workspace", "home", "temp", "system", "other"),
    "Confidence": get_args(Confidence),
    "Dropped": ("written", "built", "downloaded", "memory"),
    "Error": tuple(errno.errorcode.values()),
    "Kind": (*get_args(EventKind), "call"),
    "Launcher": ("denied",),
    "Manifest": ("allowed", "denied", "unknown"),
    "Named": ("true", "false", "maybe"),
    "Outcome": get_args(Outcome),
    "ToolStatus": get_args(CallStatus),
}


@cache
def _choices() -> dict[str, Sequence[str]]:
    """Return the values of each field that has only a few."""
    return _FIXED_CHOICES | {
        "ProgramKind": program_kinds(),
        "Protection": [protection.name for protection in protections.built_in()],
        "ProtectionCategory": sorted({protection.category for protection in protections.built_in()}),
    }


def impossible_values(detection: Any) -> Iterator[str]:
    """Describe each plain value, with no modifier or wildcard, that can never match."""
    for selection in (item for value in mapping(detection).values() for item in as_list(value)):
        for field, given in mapping(selection).items():
            choices = _choices().get(field, ())
            for text in (as_text(value) for value in as_list(given) if choices and value is not None):
                if text.lower() not in map(str.lower, choices) and not set("*?") & set(text):
                    yield f"`{field}: {text[:60]}` can never match; {did_you_mean(text, choices)}"
