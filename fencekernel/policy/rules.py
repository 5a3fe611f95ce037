"""A policy: file rules and network grants, each with its origin."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from fencekernel.policy.globs import Glob, Matcher
from fencekernel.policy.network import Destination

# AppArmor's letters: read, write, lock, link, map as code, execute.
READ, WRITE, MAP, EXECUTE = "r", "rwkl", "m", "rx"
DENY_READ, DENY_WRITE = "rmx", "wl"


class Origin(NamedTuple):
    kind: Literal["manifest", "binary", "runtime", "protection"]
    # "skill.yaml:7", "--binary", a runtime's name or a protection's.
    name: str
    detail: str = ""

    def __str__(self) -> str:
        name = self.name if self.kind in ("manifest", "binary") else f"{self.kind} {self.name}"
        return f"{name}: {self.detail}" if self.detail else name


class FileRule(NamedTuple):
    allow: bool
    modes: str
    glob: Glob
    origin: Origin


class Exemption(NamedTuple):
    """A path that a protection would cover, had a runtime or a trusted request not opened it."""

    path: str
    tree: bool
    writable: bool
    origin: Origin
    # Whether it opens secrets, and not only files that run later.
    secrets: bool = True


@dataclass
class Policy:
    name: str
    source: str
    workspace: str
    home: str | None
    binary: str | None = None
    version: str | None = None
    purpose: list[str] = field(default_factory=list)
    runtimes: list[str] = field(default_factory=list)
    rules: list[FileRule] = field(default_factory=list)
    exemptions: list[Exemption] = field(default_factory=list)
    # What turned the network on, if anything did.
    network: Origin | None = None
    # None means any public host.
    domains: list[tuple[Destination, Origin]] | None = None
    denied_domains: list[tuple[Destination, Origin]] = field(default_factory=list)
    addresses: list[tuple[Destination, Origin]] = field(default_factory=list)
    # Folders that a runtime needs and that do not exist yet.
    missing_folders: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def matcher(self) -> Matcher:
        return Matcher([rule.glob for rule in self.rules])

    def warn(self, origin: Origin, message: str) -> None:
        where = origin.name if origin.kind in ("manifest", "binary") else f"{origin.kind} {origin.name}"
        if (warning := f"{where}: {message}") not in self.warnings:
            self.warnings.append(warning)
