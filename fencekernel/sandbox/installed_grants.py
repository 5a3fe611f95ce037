"""Gives and ends the grants of installed profiles. A systemd timer ends each one at its expiry."""

import math
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fencekernel.model.errors import InputError
from fencekernel.model.grant import Grant
from fencekernel.policy.apparmor import render_profile
from fencekernel.policy.grants import check_form
from fencekernel.policy.manifest import Manifest
from fencekernel.policy.model import Policy
from fencekernel.policy.options import ResolveOptions
from fencekernel.policy.resolve import resolve
from fencekernel.policy.storage import policy_from_json, stored_members
from fencekernel.sandbox import host, install, registry
from fencekernel.sandbox.grant_book import GrantBook
from fencekernel.sandbox.registry import ProfileState
from fencekernel.sandbox.user_folders import make_folders


class InstalledGrants(GrantBook):
    """The grants of one installed profile. Its file in /etc never has them, so a reboot ends them all."""

    def __init__(self, name: str) -> None:
        with stored_members(os.fspath(install.policy_file(name))) as members:
            base, self._inputs = policy_from_json(members), members.get("inputs")
        state = ProfileState(name)
        state = registry.read_state(state.path) if state.path.exists() else state
        super().__init__(state, base, registry.published_policy(state.policy) if state.policy else base)

    def give(self, grant: Grant) -> Grant:
        check_form(grant)
        if not self._inputs:
            message = f"{self.state.label} was installed by an earlier fencekernel, which kept too little"
            raise InputError(message, hint="run `compile-apparmor --install` on its manifest again")
        if not os.path.isdir("/run/systemd/system"):
            raise InputError("without systemd, nothing would end this grant", hint="use `fencekernel run`")
        # First, so that no failure can leave a grant that never ends.
        self._set_timer(grant)
        return super().give(grant)

    def _set_timer(self, grant: Grant) -> None:
        expire = shlex.join([sys.executable, "-P", "-m", "fencekernel", "grants", "--expire"])
        # fencekernel may have been removed by then.
        file = os.fspath(install.profile_file(self.state.label))
        restore = shlex.join([host.require_tool("apparmor_parser"), "--replace", "--skip-cache", file])
        options = [
            f"--unit=fencekernel-grant-{grant.id}",
            f"--on-calendar=@{math.ceil(grant.expires or 0) + 1}",
        ]
        # The second trigger is for a time that has passed by the time that the timer is set.
        options += [f"--on-active={math.ceil((grant.expires or 0) - grant.given) + 1}"]
        options += ["--timer-property=AccuracySec=1s", "--collect", "--quiet"]
        host.run_tool("systemd-run", *options, "/bin/sh", "-c", f"{expire} || {restore}")

    def _resolve(self, grants: Sequence[Grant], new: Grant | None) -> Policy:
        base, inputs = self.base, self._inputs or {}
        options = ResolveOptions(base.workspace, base.home, base.binary, inputs["trust"])
        options = options._replace(grants=tuple(grants), variables=inputs["variables"])
        options = options._replace(written_before=tuple(self.state.written))
        policy = resolve(Manifest.from_json(inputs["manifest"]), options)
        if new and policy.needed_folders and base.home and (owner := os.stat(base.home)).st_uid:
            make_folders(policy.needed_folders, owner.st_uid, owner.st_gid)
        return policy

    def _load(self, policy: Policy) -> None:
        name = self.state.label
        is_base = policy is self.base
        host.load_profile(install.profile_file(name).read_text() if is_base else render_profile(policy, name))


@contextmanager
def open_grants(name: str) -> Iterator[InstalledGrants]:
    with install.transaction():
        yield InstalledGrants(name)


def expire_all() -> None:
    for state in registry.installed_states():
        if state.active:
            with open_grants(state.label) as book:
                book.expire()
