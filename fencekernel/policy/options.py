"""What the operator says about a manifest: where it applies, and with what trust."""

import os
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from fencekernel.policy.resolve import LauncherGrants


class ManifestOptions(NamedTuple):
    """The options that every command with a manifest takes, as they were given."""

    workspace: str | None = None
    home: str | None = None
    user: str | None = None
    binary: str | None = None
    trust: bool = False

    @property
    def names_home(self) -> bool:
        return bool(self.home or self.user)

    def at(self, workspace: str, home: str | None) -> "ResolveOptions":
        return ResolveOptions(workspace, home, self.binary, self.trust)

    def for_log(self, workspace: str | None, home: str | None) -> "ResolveOptions":
        """Return the options for a log, which may be another host's. With no home, no event is under one."""
        return self.at(workspace or os.getcwd(), home or "/nonexistent")._replace(local=False)


class ResolveOptions(NamedTuple):
    """All that resolving a manifest depends on, with the workspace and the home worked out."""

    workspace: str
    home: str | None
    binary: str | None = None
    trust: bool = False
    # False for a log that may come from another host, where this host's links mean nothing.
    local: bool = True
    launch: "LauncherGrants | None" = None
    # False inside an agent, where a look into ~/.ssh for links would itself be a finding.
    lists_secrets: bool = True
