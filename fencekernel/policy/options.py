"""The options that say where a manifest applies, and whether its requests are trusted."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from fencekernel.model.grant import Grant
    from fencekernel.policy.model import FileRule, PrivateTmp
    from fencekernel.policy.path_patterns import PathPattern
else:
    # A quoted annotation would make NamedTuple start Python's compiler, which slows the hook and `run`.
    PathPattern = PrivateTmp = object

# `run` sets this, so that the hook inside it allows for the private /tmp.
RUN_VARIABLE = "FENCEKERNEL_RUN"
# And this, to the id that `ps` shows.
RUN_ID_VARIABLE = "FENCEKERNEL_RUN_ID"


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


class LauncherGrants(NamedTuple):
    """What our own launcher adds to a manifest."""

    grants: tuple["FileRule", ...] = ()
    # Our output files, which the command must not change, and the operator's, which it must not even read.
    sealed: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()
    # The folders on the command's PATH that are not the system's.
    program_folders: tuple[str, ...] = ()
    # The command's temporary folder on the host, and whether it gets a /tmp of its own instead.
    temporary: PathPattern | None = None
    private_tmp: bool = False
    # Of a run in progress, whose mounts cannot change.
    mounted: PrivateTmp | None = None
    # The launcher creates git's folders for the command, so bare repositories can be protected too.
    supervises_git: bool = False


class ResolveOptions(NamedTuple):
    """All that resolving a manifest depends on, with the workspace and the home worked out."""

    workspace: str
    home: str | None
    binary: str | None = None
    trust: bool = False
    # False for a log that may come from another host, where this host's links mean nothing.
    local: bool = True
    launch: LauncherGrants | None = None
    # False inside an agent, where listing ~/.ssh to find links would itself raise a finding.
    lists_secrets: bool = True
    # The user's variables, if they are not simply our own.
    variables: Mapping[str, str] | None = None
    # The active grants, which add to the manifest.
    grants: tuple["Grant", ...] = ()
    # The targets of all the write grants that the profile has had. A link there may have been planted.
    written_before: tuple[str, ...] = ()
