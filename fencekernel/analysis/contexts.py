"""Works out a new session's workspace, its home and the policy that it is held to."""

import os
import pwd
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from fencekernel.detect.context import Context
from fencekernel.model.errors import InputError
from fencekernel.model.event import Event
from fencekernel.model.gap import Gap
from fencekernel.model.paths import home_containing
from fencekernel.model.session import Session
from fencekernel.policy.manifest import Manifest
from fencekernel.policy.model import Policy
from fencekernel.policy.options import ManifestOptions
from fencekernel.policy.resolve import resolve
from fencekernel.system.users import name_of_user
from fencekernel.telemetry.audit.fields import profiles_in


@dataclass
class ContextFactory:
    """Makes the `Context` of each live session."""

    # By the profile's name.
    manifests: dict[str, Manifest] = field(default_factory=dict)
    installed: dict[str, Policy] = field(default_factory=dict)
    # A workspace or a home in these is absolute, and holds for every session.
    options: ManifestOptions = field(default_factory=ManifestOptions)
    # The only manifest applies to every session, confined or not, as it does in `correlate`.
    holds_all: bool = False
    is_this_host: bool = False
    on_gap: Callable[[Gap], None] = lambda _: None

    def __post_init__(self) -> None:
        self.policy_for = lru_cache(maxsize=32)(self._resolve)

    def _resolve(self, name: str, workspace: str | None, home: str | None) -> Policy:
        return resolve(self.manifests[name], self.options.for_log(workspace, home))

    def _home_of(self, session: Session, event: Event) -> str | None:
        actor = event.actor
        if self.is_this_host and actor.uid is not None:
            with suppress(KeyError):
                return pwd.getpwuid(actor.uid).pw_dir
        if actor.uid == 0:
            return "/root"
        return home_containing(session.cwd or event.cwd) or (f"/home/{actor.user}" if actor.user else None)

    def __call__(self, session: Session, event: Event, log_home: str | None) -> Context:
        context = self._context(session, event, log_home)
        if self.is_this_host:
            context.user, context.host = name_of_user(event.actor.uid), os.uname().nodename
        return context

    def _context(self, session: Session, event: Event, log_home: str | None) -> Context:
        home = self.options.home or log_home or self._home_of(session, event)
        workspace = self.options.workspace or session.cwd or event.cwd
        labels = profiles_in(event.actor.label)
        name = min(labels & self.manifests.keys(), default=None)
        if name is None and (installed := min(labels & self.installed.keys(), default=None)):
            policy = self.installed[installed]
            return Context(session, workspace if session.has_log else policy.workspace, home, policy)
        name = name or (next(iter(self.manifests)) if self.holds_all else None)
        try:
            return Context(session, workspace, home, self.policy_for(name, workspace, home) if name else None)
        except InputError as error:
            message = f"the session is not held to its manifest: {error}"
            self.on_gap(Gap("manifest", message, session=session.id))
            return Context(session, workspace, home, None)
