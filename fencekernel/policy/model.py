"""Defines a policy: file rules and network grants, each with its origin."""

from functools import cached_property
from typing import Literal, NamedTuple

from fencekernel.model.errors import location
from fencekernel.model.paths import is_within
from fencekernel.policy.globs import Glob, Matcher
from fencekernel.policy.network import Destination

# AppArmor's letters: read, write, lock, link, map as code, execute.
READ, WRITE, MAP, EXECUTE = "r", "rwkl", "m", "rx"
DENY_READ, DENY_WRITE = "rmx", "wl"


class Origin(NamedTuple):
    """Where a rule came from."""

    kind: Literal["manifest", "binary", "runtime", "protection", "grant"]
    # "skill.yaml:7", "--binary", a runtime's name, a protection's, or a grant's id.
    name: str
    detail: str = ""

    def diagnostic(self, code: "DiagnosticCode", message: str) -> "Diagnostic":
        if self.kind != "manifest":
            return Diagnostic(code, message, str(self._replace(detail="")))
        source, _, line = self.name.rpartition(":")
        return Diagnostic(code, message, source, int(line))

    def __str__(self) -> str:
        name = self.name if self.kind in ("manifest", "binary") else f"{self.kind} {self.name}"
        return f"{name}: {self.detail}" if self.detail else name


DiagnosticCode = Literal[
    "over-broad", "untrusted-request", "protected-grant", "ineffective-entry", "unenforced", "weak-denial",
    "untrusted-link", "writable-program", "missing-program", "missing-folder", "network-off", "root-home",
]  # fmt: skip


class Diagnostic(NamedTuple):
    """A warning about a manifest. Programs test `code`; `message` is for people, and may change."""

    code: DiagnosticCode
    message: str
    # The manifest's path with a line, or an option or a runtime without one.
    source: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        return f"{location(self.source, self.line)}: {self.message}" if self.source else self.message


class FileRule(NamedTuple):
    """A grant or a denial of some modes on the paths that match a glob."""

    allow: bool
    modes: str
    glob: Glob
    origin: Origin


class Exemption(NamedTuple):
    """A path that a runtime or a trusted request exempts from the protections."""

    path: str
    tree: bool
    writable: bool
    origin: Origin
    # False if it lifts only the protection of files that run later, and not that of secrets.
    secrets: bool = True
    # It covers every path that starts with `path`, such as a file's temporary copies.
    is_prefix: bool = False


class AgentPrograms(NamedTuple):
    """The programs that keep an agent's login and state when the agent starts them."""

    native: list[str]
    scripts: list[str]
    # Each keeps them only as the interpreter of one of `scripts`.
    interpreters: list[str]
    # The folders to which an installer adds versions, each with the glob for the programs in it.
    updated: list[tuple[str, Glob]]
    # The tools that come with it in those folders.
    helpers: list[Glob]


class PrivateTmp(NamedTuple):
    """The temporary folders that a run has to itself, and the host's entries that stay visible in them."""

    folders: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()

    def holds(self, path: str) -> bool:
        """Return whether `path` is the run's own, and not the host's."""
        is_inside = any(is_within(path, folder) for folder in self.folders)
        return is_inside and not any(is_within(path, entry) for entry in self.shared)


class Policy:
    """A resolved manifest. It is not a dataclass because that import would slow every call of the hook."""

    def __init__(self, name: str, source: str, workspace: str, home: str | None) -> None:
        self.name, self.source, self.workspace, self.home = name, source, workspace, home
        # `source` with links resolved, by which the hook knows its own manifest.
        self.manifest: str | None = None
        self.opens_secrets = False
        # The ids of the grants that end at their first use.
        self.once: list[str] = []
        self.binary: str | None = None
        self.version: str | None = None
        self.purpose: list[str] = []
        self.runtimes: list[str] = []
        self.rules: list[FileRule] = []
        self.exemptions: list[Exemption] = []
        # What is denied, besides, to the shells, tools and MCP servers that an agent starts.
        self.tool_rules: list[FileRule] = []
        self.agent_programs: AgentPrograms | None = None
        # What turned the network on, if anything did.
        self.network: Origin | None = None
        # None means any public host.
        self.domains: list[tuple[Destination, Origin]] | None = None
        self.denied_domains: list[tuple[Destination, Origin]] = []
        self.addresses: list[tuple[Destination, Origin]] = []
        # The host's Unix sockets that trusted requests name.
        self.sockets: list[FileRule] = []
        # The workspace's own folder for caches, and for temporary files under aa-exec.
        self.cache: str | None = None
        self.private_tmp = PrivateTmp()
        # For each agent's path that a variable has moved: its usual start in the home, and its start now.
        self.moved: dict[str, str] = {}
        # The git folders of this workspace that are not simply its .git.
        self.git_folders: list[str] = []
        # Folders that the command needs and may not create. The launcher creates them as the user.
        self.needed_folders: list[str] = []
        # Folders that a runtime needs and that do not exist yet.
        self.missing_folders: list[str] = []
        self.warnings: list[Diagnostic] = []

    def with_rules(self, rules: list[FileRule]) -> "Policy":
        other = Policy(self.name, self.source, self.workspace, self.home)
        vars(other).update(vars(self), rules=rules)
        for cached in ("matcher", "for_tools"):
            vars(other).pop(cached, None)
        return other

    @cached_property
    def for_tools(self) -> "Policy":
        """The policy that holds for an agent's shells, tools and MCP servers."""
        return self.with_rules(self.rules + self.tool_rules) if self.tool_rules else self

    def unmoved(self, path: str) -> str:
        """Return where a path in an agent's moved folder would usually be."""
        for usual, start in reversed(self.moved.items()):
            if f"{path}/".startswith(start):
                return f"{self.home}/{usual}{path[len(start) :]}".rstrip("/")
        return path

    @cached_property
    def matcher(self) -> Matcher:
        return Matcher([rule.glob for rule in self.rules])

    def warn(self, code: DiagnosticCode, origin: Origin, message: str) -> None:
        if (warning := origin.diagnostic(code, message)) not in self.warnings:
            self.warnings.append(warning)

    @property
    def runs_anything(self) -> bool:
        return any(rule.allow and "x" in rule.modes for rule in self.rules)

    @property
    def untrusted_requests(self) -> list[Diagnostic]:
        return [warning for warning in self.warnings if warning.code == "untrusted-request"]
