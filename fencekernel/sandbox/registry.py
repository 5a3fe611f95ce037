"""Publishes each run's state and each policy in force, for `ps`, `grants`, the hook and the service.

Only root writes these files. A run's can be read by its user alone.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from fencekernel.model.errors import InputError
from fencekernel.model.grant import Grant
from fencekernel.model.paths import RUNTIME_FOLDER
from fencekernel.model.run import RunRecord
from fencekernel.policy.model import Policy
from fencekernel.policy.storage import IN_FORCE_FOLDER, read_policy
from fencekernel.system.files import read_limited, replace_file, share_with, stored_json

FORMAT_VERSION = 1
RUNS, INSTALLED, POLICIES = (Path(RUNTIME_FOLDER, name) for name in ("runs", "installed", "policies"))
IN_FORCE = Path(IN_FORCE_FOLDER)
_MAX_KEPT_BYTES = 32 << 20


@dataclass
class ProfileState:
    """A run, or an installed profile, with its grants."""

    label: str
    run: RunRecord | None = None
    # The digests of its policy with no grant, and of the one in force if that differs.
    base: str = ""
    policy: str = ""
    grants: list[Grant] = field(default_factory=list)
    # The target of every write grant that it has had.
    written: list[str] = field(default_factory=list)

    @property
    def active(self) -> list[Grant]:
        return [grant for grant in self.grants if grant.is_active]

    @property
    def path(self) -> Path:
        return (RUNS / str(self.run.uid) if self.run else INSTALLED) / f"{self.label}.json"

    @property
    def socket(self) -> str:
        return os.fspath(self.path.with_suffix(".sock"))

    def save(self) -> None:
        make_root_folder(RUNS if self.run else INSTALLED, 0o755)
        if self.run:
            self.path.parent.mkdir(0o700, exist_ok=True)
            share_with(self.path.parent, self.run.uid)
        members = (
            {"schema": FORMAT_VERSION} | asdict(self) | {"grants": [one._asdict() for one in self.grants]}
        )
        replace_file(self.path, json.dumps(members), 0o644)
        self.path.chmod(0o644)


def make_root_folder(folder: Path, mode: int) -> None:
    """Create a folder in the runtime folder, whatever the umask."""
    for path, wanted in ((folder.parent, 0o755), (folder, mode)):
        with suppress(FileExistsError):
            path.mkdir(0o700)
            path.chmod(wanted)


def read_state(path: Path) -> ProfileState:
    name, hint = os.fspath(path), "remove it"
    with stored_json(name, read_limited(name), FORMAT_VERSION, "a profile's state", hint) as members:
        run = members["run"] and RunRecord(**members["run"])
        grants = [Grant(**grant) for grant in members["grants"]]
        return ProfileState(
            members["label"], run, members["base"], members["policy"], grants, members["written"]
        )


def _states_in(paths: list[Path]) -> Iterator[ProfileState]:
    for path in paths:
        # A run may end meanwhile.
        with suppress(InputError):
            yield read_state(path)


def run_states() -> list[ProfileState]:
    """Return the runs that we may see, the oldest first."""
    found = _states_in(list(RUNS.glob("*/*.json")))
    return sorted(found, key=lambda state: state.run.started if state.run else 0)


def installed_states() -> list[ProfileState]:
    return list(_states_in(sorted(INSTALLED.glob("*.json"))))


def forget(label: str, uid: int | None = None) -> None:
    """Remove what was published of a run of `uid`, or of an installed profile."""
    folder = INSTALLED if uid is None else RUNS / str(uid)
    for path in (folder / f"{label}.json", folder / f"{label}.sock", IN_FORCE / label):
        path.unlink(missing_ok=True)


def publish(label: str, text: str, uid: int | None) -> str:
    """Make a stored policy the one in force for `label`, and return its digest.

    It stays under that digest for a while afterwards, since events are analysed later than they happen.
    """
    make_root_folder(POLICIES, 0o711)
    make_root_folder(IN_FORCE, 0o711)
    path, pending = POLICIES / hashlib.sha256(text.encode()).hexdigest(), IN_FORCE / f".{label}"
    pending.unlink(missing_ok=True)
    try:
        os.link(path, pending)
        os.utime(pending)
    except FileNotFoundError:
        delete_oldest(POLICIES)
        replace_file(pending, text)
        with suppress(FileExistsError):
            os.link(pending, path)
    if uid is None:
        pending.chmod(0o644)
    else:
        share_with(pending, uid)
    pending.replace(IN_FORCE / label)
    # A rename does nothing if both names are of one file.
    pending.unlink(missing_ok=True)
    return path.name


def published_policy(digest: str) -> Policy:
    return read_policy(os.fspath(POLICIES / os.path.basename(digest)))


def delete_oldest(folder: Path) -> None:
    """Keep a cache small, since /run is memory. A file with a second name is in use."""
    found = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            if (status := path.stat()).st_nlink == 1:
                found.append((status.st_mtime, max(status.st_size, 1 << 14), path))
    kept = 0
    for _, size, path in sorted(found, reverse=True):
        if (kept := kept + size) > _MAX_KEPT_BYTES:
            path.unlink(missing_ok=True)
