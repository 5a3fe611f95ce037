"""The named factors that move a finding's severity from its rule's level. A rule lists those that apply."""

from collections.abc import Callable
from typing import NamedTuple

from fencekernel.detect.fields.intent import is_built_here
from fencekernel.detect.fields.table import EventFields
from fencekernel.model.finding import SEVERITIES, Severity, rank


class Factor(NamedTuple):
    """A condition that raises or lowers a finding's severity by `step`, or caps it at `at_most`."""

    applies: Callable[[EventFields], bool]
    reason: str
    step: int = 0
    at_most: Severity = "critical"


FACTORS = {
    "runtime": Factor(lambda fields: fields["Runtime"], "the runtime does this for itself", at_most="low"),
    "absent": Factor(
        lambda fields: fields["Error"] in ("ENOENT", "ENOTDIR", "EISDIR"),
        "there was no such file",
        at_most="low",
    ),
    "expected": Factor(
        lambda fields: fields["Expected"], "the call ran a program whose job this is", at_most="low"
    ),
    "named": Factor(lambda fields: fields["Named"] is True, "the tool call named it", step=-1),
    "maybe-named": Factor(
        lambda fields: fields["Named"] == "maybe",
        "the call named a host that may have this address",
        at_most="low",
    ),
    "loopback": Factor(
        lambda fields: fields["AddressScope"] == "loopback", "the address is this host's own", at_most="low"
    ),
    "local": Factor(
        lambda fields: fields["AddressScope"] == "loopback", "the address is this host's own", step=-2
    ),
    "in-workspace": Factor(
        lambda fields: fields["Area"] == "workspace" and fields["Named"] is not True,
        "the file is in the workspace",
        step=-1,
    ),
    "project-secret": Factor(
        lambda fields: fields["Area"] == "workspace" and fields.view.context.bundle is None,
        "it is the project's own, and a flow is reported if it leaves",
        at_most="low",
    ),
    "secret": Factor(
        lambda fields: (
            fields["ProtectionCategory"] == "secret"
            and fields["Area"] != "workspace"
            and not fields["Expected"]
        ),
        "it is one of the user's secrets",
        step=1,
    ),
    "only-read": Factor(lambda fields: fields["Access"] == "read", "the file was only read", at_most="low"),
    "folder": Factor(
        lambda fields: fields["Directory"] and fields["Access"] == "read",
        "only the folder was listed",
        step=-1,
    ),
    "granted": Factor(lambda fields: fields["Manifest"] == "allowed", "the manifest allows it", step=-1),
    "outside-manifest": Factor(
        lambda fields: fields["Manifest"] == "denied",
        "the manifest does not allow it",
        step=1,
        at_most="high",
    ),
    "outlived": Factor(lambda fields: fields["Outlived"], "its tool call had already returned", step=1),
    "built": Factor(
        lambda fields: fields["Dropped"] == "built", "a build or install tool wrote it", at_most="low"
    ),
    "build-folder": Factor(
        lambda fields: is_built_here(fields.view),
        "the manifest lets the work run what it makes here",
        at_most="low",
    ),
    "io-uring": Factor(
        lambda fields: fields["Syscall"] == "io_uring_setup",
        "libraries such as libuv try io_uring, and do without it",
        at_most="low",
    ),
    "in-memory": Factor(lambda fields: fields["Dropped"] == "memory", "it exists only in memory", step=1),
}


def weigh(level: Severity, names: list[str], fields: EventFields) -> tuple[Severity, list[str]]:
    """Return the severity and its reasons. The factor `runtime` applies to every rule, listed or not."""
    score, ceiling, reasons = rank(level), len(SEVERITIES) - 1, []
    for name in dict.fromkeys(("runtime", *names)):
        factor = FACTORS[name]
        if factor.applies(fields):
            score, ceiling = score + factor.step, min(ceiling, rank(factor.at_most))
            effect = f"{factor.step:+}" if factor.step else f"at most {factor.at_most}"
            reasons.append(f"{name} ({effect}): {factor.reason}")
    return SEVERITIES[max(min(score, ceiling), min(rank(level), 1))], reasons
