"""Records a user's decisions about manifests, and adds to one what they allow for good."""

import difflib
import os
import pwd
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NamedTuple

from fencekernel.learn.editing import check_editable, extended
from fencekernel.model.errors import InputError
from fencekernel.model.paths import CONFIG_FOLDER
from fencekernel.model.run import RunRecord
from fencekernel.policy.choice import decision_path, default_file
from fencekernel.policy.decisions import Decisions, changing_decisions
from fencekernel.policy.extends import with_bases
from fencekernel.policy.manifest import Manifest, parse_manifest, read_manifest
from fencekernel.system.files import as_user, create_file, edit_file, owner_of, writing
from fencekernel.system.yamlfile import read_text

_KEYS = {
    "read": "filesystem.read",
    "write": "filesystem.write",
    "exec": "process.execute",
    "connect": "network.domains",
}


def rights_of(uid: int) -> AbstractContextManager[None]:
    """Under sudo, the user's files are still read and written as that user."""
    return as_user(uid) if uid and os.geteuid() == 0 else nullcontext()


def accept(user: pwd.struct_passwd, path: str, manifest: Manifest | None) -> bool:
    """Accept a manifest's present content, and lift its quarantine. Return whether it had one."""
    with rights_of(user.pw_uid), changing_decisions(user.pw_dir) as decisions:
        digest, before = manifest.digest if manifest else "", decisions.quarantined
        decisions.quarantined = {
            other: kept for other, kept in before.items() if other != path and (not kept or kept != digest)
        }
        if manifest:
            decisions.accepted[path] = manifest.digest
    return decisions.quarantined != before


class Addition(NamedTuple):
    """A manifest's text before and after an entry is added. `before` is None for a new file."""

    path: str
    before: str | None
    after: str

    def diff(self) -> list[str]:
        old, new = (self.before or "").splitlines(), self.after.splitlines()
        return list(difflib.unified_diff(old, new, self.path, self.path, lineterm=""))


class RunsManifest:
    """The manifest of one run, and the decisions of that run's user about it."""

    def __init__(self, run: RunRecord) -> None:
        self._run, self._user = run, pwd.getpwuid(run.uid)
        self._is_default = run.manifest == os.path.realpath(default_file())
        self.path = decision_path(default_file(), run.workspace) if self._is_default else run.manifest

    def is_never_asked(self, action: str, target: str) -> bool:
        with rights_of(self._run.uid):
            return [action, target] in Decisions(self._user.pw_dir).never.get(self.path, ())

    def never_ask(self, action: str, target: str) -> str:
        """Return the file in which that is kept."""
        with rights_of(self._run.uid), changing_decisions(self._user.pw_dir) as decisions:
            decisions.never.setdefault(self.path, []).append([action, target])
        return decisions.path

    def quarantine(self) -> None:
        with rights_of(self._run.uid), changing_decisions(self._user.pw_dir) as decisions:
            # The default's content is every project's, so only its place is quarantined.
            decisions.quarantined[self.path] = "" if self._is_default else self._run.manifest_digest
            decisions.accepted.pop(self.path, None)

    def _file_rights(self) -> AbstractContextManager[None]:
        return rights_of(self._run.uid if self._is_default else owner_of(self.path) or 0)

    def addition(self, action: str, target: str) -> Addition:
        with self._file_rights():
            if not self._is_default:
                before = text = read_text(self.path)
            elif os.path.lexists(self.path):
                hint = "read it, run `fencekernel accept`, and add the entry there"
                raise InputError("exists, and this run does not use it", source=self.path, hint=hint)
            else:
                before, text = None, read_text(default_file()).partition("\n")[2]
                base = "\nextends: user" * os.path.exists(
                    f"{self._user.pw_dir}/{CONFIG_FOLDER}/manifest.yaml"
                )
                text = text.replace("name: default", f'name: "{self._run.name}"{base}')
        check_editable(text, self.path)
        after = extended(text.replace("\r\n", "\n"), f"capabilities.{_KEYS[action]}", [target])
        parse_manifest(after, self.path)
        return Addition(self.path, before, after.replace("\n", "\r\n") if "\r\n" in text else after)

    def apply(self, addition: Addition) -> None:
        """Write the manifest. If it was accepted it stays so, since the user has seen the change."""
        home, was_accepted = self._user.pw_dir, addition.before is None
        with rights_of(self._run.uid):
            accepted = Decisions(home).accepted.get(self.path)
        with self._file_rights(), writing(self.path):
            if addition.before is None:
                create_file(self.path, addition.after.encode())
            elif read_text(self.path) != addition.before:
                raise InputError("has changed meanwhile", source=self.path, hint="add the entry yourself")
            else:
                with suppress(InputError):
                    was_accepted = with_bases(read_manifest(self.path), home).digest == accepted
                edit_file(self.path, addition.after)
            manifest = with_bases(parse_manifest(addition.after, self.path), home)
        if was_accepted:
            accept(self._user, self.path, manifest)
        # Further additions of this run go to the file that it has now.
        self._is_default = False
