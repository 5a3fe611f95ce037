"""What `tail`'s options ask it to watch, and by what to judge it. A reload reads this anew."""

import os
from contextlib import suppress
from typing import Any

from fencekernel.agents.logs.find import find_sessions, log_roots
from fencekernel.analysis.contexts import ContextFactory
from fencekernel.cli.options import local_home
from fencekernel.cli.output import warn
from fencekernel.cli.rules import read_judging
from fencekernel.cli.sessions import homes_to_search
from fencekernel.detect.sigma.load import rule_files
from fencekernel.model.errors import InputError
from fencekernel.model.gap import Gap
from fencekernel.policy.manifest import read_manifest
from fencekernel.policy.storage import read_policy
from fencekernel.sandbox.install import installed_names, policy_file
from fencekernel.system.yamlfile import read_text

_USERS = ("/etc/passwd", "/home")


class WatchTargets:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self.judging = read_judging(options)
        self.rule_texts = [read_text(path) for name in options["rules"] for path in rule_files(name)]
        self.gaps = list(self.judging.gaps)
        self.contexts = self._read_manifests()
        installed = installed_names()
        self.profiles = {*self.contexts.manifests, *options["profile"], *installed * options["host"]}
        for name in installed:
            try:
                self.contexts.installed[name] = read_policy(os.fspath(policy_file(name)))
            except InputError as error:
                # One bad file must not keep the other profiles from being watched.
                message = f"the profile {name} is not compared with its manifest: {error}"
                self.gaps += [Gap("manifest", message)] * (
                    name in self.profiles - self.contexts.manifests.keys()
                )
        # Each log or folder, and whether the operator named it.
        self.logs: dict[str, bool] = {}
        for name in options["session"]:
            if os.path.lexists(name) or os.sep in name or name.endswith((".json", ".jsonl")):
                self.logs[name] = True
            else:
                self.logs |= {
                    session.source: False for session in find_sessions(name, self._homes()).sessions
                }
        self.follows_logs = bool(self.logs or options["host"])
        self._users_changed: list[int] | None = None

    def _homes(self) -> list[str]:
        return homes_to_search(self._options["home"], self._options["user"])

    def _read_manifests(self) -> ContextFactory:
        options = self._options
        home = local_home(options["home"], options["user"]) if options["home"] or options["user"] else None
        workspace = os.path.abspath(options["workspace"]) if options["workspace"] else None
        manifests = {}
        for manifest in map(read_manifest, options["manifest"]):
            entry = manifest["name"][0]
            if entry.text in manifests:
                raise manifest.error(
                    entry, f"another manifest is also named {entry.text}", "rename one of them"
                )
            manifests[entry.text] = manifest
        if len(manifests) == len(options["profile"]) == 1 and not options["host"]:
            # As after `compile-apparmor --name`.
            manifests = dict.fromkeys(options["profile"], *manifests.values())
        contexts = ContextFactory(manifests, {}, workspace, home, options["binary"], options["trust"])
        contexts.holds_all = len(manifests) == 1 and not options["host"]
        for name in manifests:
            for warning in contexts.policy_for(name, workspace, home).warnings:
                if "--trust" in warning:
                    warn(warning)
        return contexts

    def new_log_roots(self) -> list[str]:
        """Return the agents' folders in each home, if there may be a user that there was not before."""
        changed = []
        for path in _USERS:
            with suppress(OSError):
                changed.append(os.stat(path).st_mtime_ns)
        if changed == self._users_changed or not self._options["host"]:
            return []
        self._users_changed = changed
        return log_roots([home for home in self._homes() if os.path.isdir(home)])

    def __str__(self) -> str:
        named = ["the agents' logs in each home"] * self._options["host"] + list(self.logs)
        named += [f"the profile {name}" for name in sorted(self.profiles)]
        return ", ".join(named + [f"pid {self._options['pid']}"] * bool(self._options["pid"]))
