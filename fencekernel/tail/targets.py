"""Works out from `tail`'s settings which profiles and logs to watch, and by which rules and manifests."""

import os
from contextlib import suppress

from fencekernel.agents.logs.find import find_sessions, log_roots
from fencekernel.analysis.contexts import ContextFactory
from fencekernel.detect.config import read_detection_config
from fencekernel.detect.sigma.load import rule_files
from fencekernel.model.errors import InputError, Warn
from fencekernel.model.gap import Gap
from fencekernel.policy.manifest import read_manifest
from fencekernel.policy.storage import read_policy
from fencekernel.sandbox.install import installed_names, policy_file
from fencekernel.system.users import homes_to_search, local_home
from fencekernel.system.yamlfile import read_text
from fencekernel.tail.settings import TailSettings

# These change when a user is added.
_USER_FILES = ("/etc/passwd", "/home")


class WatchTargets:
    """Everything that `tail` reads at its start, and again at a reload."""

    def __init__(self, settings: TailSettings, warn: Warn) -> None:
        self._settings = settings
        self.detection = read_detection_config(settings.rules, settings.suppress, warn)
        self.rule_texts = [read_text(path) for name in settings.rules for path in rule_files(name)]
        self.gaps = list(self.detection.gaps)
        self.contexts = self._read_manifests(warn)
        installed = installed_names()
        self.profiles = {*self.contexts.manifests, *settings.profile, *(installed if settings.host else ())}
        for name in installed:
            try:
                self.contexts.installed[name] = read_policy(os.fspath(policy_file(name)))
            except InputError as error:
                # One bad file must not keep the other profiles from being watched.
                if name in self.profiles and name not in self.contexts.manifests:
                    message = f"the profile {name} is not compared with its manifest: {error}"
                    self.gaps.append(Gap("manifest", message))
        # Each log or folder, and whether the operator named it.
        self.logs: dict[str, bool] = {}
        for name in settings.session:
            if os.path.lexists(name) or os.sep in name or name.endswith((".json", ".jsonl")):
                self.logs[name] = True
            else:
                found = find_sessions(name, self._homes()).sessions
                self.logs |= {session.source: False for session in found}
        self.follows_logs = bool(self.logs or settings.host)
        self._users_changed: list[int] | None = None

    def _homes(self) -> list[str]:
        return homes_to_search(self._settings.options.home, self._settings.options.user)

    def _read_manifests(self, warn: Warn) -> ContextFactory:
        settings, options = self._settings, self._settings.options
        home = local_home(options.home, options.user) if options.names_home else None
        workspace = os.path.abspath(options.workspace) if options.workspace else None
        manifests = {}
        for manifest in map(read_manifest, settings.manifest):
            entry = manifest["name"][0]
            if entry.text in manifests:
                raise manifest.error(entry, f"another manifest is also named {entry.text}", "rename one")
            manifests[entry.text] = manifest
        if len(manifests) == len(settings.profile) == 1 and not settings.host:
            # The profile may have another name than its manifest, as after `compile-apparmor --name`.
            manifests = dict.fromkeys(settings.profile, *manifests.values())
        contexts = ContextFactory(manifests, {}, options._replace(workspace=workspace, home=home))
        contexts.holds_all = len(manifests) == 1 and not settings.host
        for name in manifests:
            for request in contexts.policy_for(name, workspace, home).untrusted_requests:
                warn(str(request))
        return contexts

    def new_log_roots(self) -> list[str]:
        """Return the agents' folders in each home, if a user may have been added since the last call."""
        changed = []
        for path in _USER_FILES:
            with suppress(OSError):
                changed.append(os.stat(path).st_mtime_ns)
        if changed == self._users_changed or not self._settings.host:
            return []
        self._users_changed = changed
        return log_roots([home for home in self._homes() if os.path.isdir(home)])

    def __str__(self) -> str:
        named = ["the agents' logs in each home"] if self._settings.host else []
        named += [*self.logs, *(f"the profile {name}" for name in sorted(self.profiles))]
        if self._settings.pid:
            named.append(f"pid {self._settings.pid}")
        return ", ".join(named)
