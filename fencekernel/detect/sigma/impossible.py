"""Finds values in a rule that one of our fields can never have. Such a rule is still evaluated."""

from collections.abc import Iterator
from typing import Any, get_args

from fencekernel.detect.sigma.values import as_list, as_text
from fencekernel.model.attribution import Confidence
from fencekernel.model.event import EventKind, Outcome
from fencekernel.model.json_values import mapping
from fencekernel.model.session import CallStatus
from fencekernel.system.yamlfile import did_you_mean

_CHOICES = {
    "Access": ("read", "write", "read-write", "execute", "move", "delete"),
    "AddressScope": ("public", "private", "loopback", "unix"),
    "AgentFile": ("credentials", "log", "sourced"),
    "AppArmor": ("denied", "would-deny"),
    "Area": ("workspace", "home", "temp", "system", "other"),
    "Confidence": get_args(Confidence),
    "Dropped": ("written", "built", "downloaded", "memory"),
    "Kind": (*get_args(EventKind), "call"),
    "Launcher": ("denied",),
    "Manifest": ("allowed", "denied", "unknown"),
    "Outcome": get_args(Outcome),
    "ToolStatus": get_args(CallStatus),
}


def impossible_values(detection: Any) -> Iterator[str]:
    """Describe each plain value, with no modifier or wildcard, that can never match."""
    for selection in (item for value in mapping(detection).values() for item in as_list(value)):
        for field, given in mapping(selection).items():
            choices = _CHOICES.get(field, ())
            for text in (as_text(value) for value in as_list(given) if choices and value is not None):
                if text.lower() not in choices and not set("*?") & set(text):
                    yield f"`{field}: {text[:60]}` can never match; {did_you_mean(text, choices)}"
