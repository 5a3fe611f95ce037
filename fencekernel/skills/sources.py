"""Reads the skills in a target: a folder, a SKILL.md, an archive, a repository or a package."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from fencekernel.model.errors import InputError, unreadable
from fencekernel.model.json_values import JsonObject
from fencekernel.sandbox.environment import search_path
from fencekernel.sandbox.helper_process import NOBODY
from fencekernel.sandbox.launch import User
from fencekernel.sandbox.user_process import call_as
from fencekernel.skills.archives import unpack
from fencekernel.skills.bundle import SKILL_FILES, Bundle, find_skills, read_bundle
from fencekernel.skills.fetch import TIMEOUT_SECONDS, fetch, is_remote
from fencekernel.system.files import open_named
from fencekernel.system.privileges import can_load_our_code
from fencekernel.system.users import find_user, sudo_caller
from fencekernel.text.display import first_and_count
from fencekernel.text.masking import mask


class _Place(NamedTuple):
    """A folder with a target's files. `shown` stands for it in messages, if it is a temporary one."""

    folder: str
    shown: str | None = None
    revision: str | None = None

    def name_of(self, path: str) -> str:
        return path if self.shown is None else self.shown + path.removeprefix(self.folder)

    def skills(self) -> tuple[list[str], list[InputError]]:
        """A link to a skill's folder counts only on this host. A stranger's could lead to any folder."""
        found, errors = find_skills(self.folder)
        return [path for path in found if self.shown is None or not os.path.islink(path)], errors

    def read(self, path: str) -> Bundle:
        try:
            bundle = read_bundle(path)
        except InputError as error:
            raise InputError(
                error.message, source=self.name_of(error.source or path), hint=error.hint
            ) from None
        if self.shown is not None:
            bundle.root, bundle.revision = self.name_of(path), self.revision
            # npm puts every package in a folder named so.
            if path in (self.folder, f"{self.folder}/package"):
                stem = re.sub(
                    r"(?<=\w)[@#=].*|\.(?:zip|skill|git|tgz|tar.*|whl)$",
                    "",
                    re.split("[/:]", self.shown.rstrip("/"))[-1],
                )
                bundle.given_name = re.sub(r"[^\w-]", "-", stem)[:64] or "skill"
        return bundle


def _caller() -> User | None:
    """Return the user who ran sudo, if one did."""
    entry = find_user(name) if (name := sudo_caller()) else None
    if entry is None or entry.pw_uid == 0:
        return None
    groups = os.getgrouplist(entry.pw_name, entry.pw_gid)
    return User(entry.pw_name, entry.pw_uid, entry.pw_gid, groups, entry.pw_dir, entry.pw_shell)


def _as(
    user: User | None, folders: list[str], work: Callable[[], str | None], kept: tuple[int, ...] = ()
) -> str | None:
    """Do the work as a user, with their home and their programs, in folders that become theirs."""
    if user is None:
        return work()

    def as_user() -> JsonObject:
        path = ":".join(search_path(user.home, "/", os.environ))
        os.environ.update(HOME=user.home, USER=user.name, LOGNAME=user.name, PATH=path)
        return {"revision": work()}

    for folder in folders:
        os.chown(folder, user.uid, user.gid)
    revision = call_as(user, as_user, (0, 1, 2, *kept), "fetching the skill", 4 * TIMEOUT_SECONDS)["revision"]
    return None if revision is None else str(revision)


@contextmanager
def _opened(target: str) -> Iterator[_Place]:
    is_archive = os.path.isfile(target) and os.path.basename(target) not in SKILL_FILES
    if not (is_archive or is_remote(target)):
        yield _Place(target)
        return
    top = tempfile.mkdtemp(prefix="fencekernel-")
    try:
        # The two folders stay in one of ours, so that their user cannot put a link in place of either.
        os.chmod(top, 0o711)
        folder, downloads = folders = [f"{top}/files", f"{top}/downloads"]
        for path in folders:
            os.mkdir(path, 0o700)
        if not is_archive:
            yield _Place(
                folder, mask(target), _as(_caller(), folders, partial(fetch, target, folder, downloads))
            )
            return
        user = _caller() or (NOBODY if os.geteuid() == 0 and can_load_our_code(NOBODY.uid) else None)
        try:
            with open(target, "rb", opener=open_named) as file:
                _as(user, folders, partial(unpack, file, folder, target), (file.fileno(),))
        except OSError as error:
            raise unreadable(target, error) from None
        yield _Place(folder, target)
    finally:
        shutil.rmtree(top, ignore_errors=True)


def read_skills(target: str, errors: list[InputError]) -> Iterator[tuple[str, Bundle | InputError]]:
    """Yield each skill's name and its files, or why they cannot be read. `errors` gets unreadable folders."""
    with _opened(target) as place:
        folders, unsearched = place.skills()
        errors += unsearched
        for folder in folders:
            try:
                yield place.name_of(folder), place.read(folder)
            except InputError as error:
                yield place.name_of(folder), error


def read_one_skill(target: str, name: str | None) -> Bundle:
    """Return the target's only skill, or the one whose folder has this name or path."""
    with _opened(target) as place:
        found = place.skills()[0]
        if name:
            chosen = [folder for folder in found if f"/{folder}".endswith(f"/{name.strip('/')}")]
        else:
            # A local folder or a package with one skill in it is taken whole, with its other scripts.
            is_local = place.shown is None and len(found) == 1 and os.path.isdir(target)
            is_whole = is_local or place.folder in found or not found
            package = f"{place.folder}/package"
            if len(found) == 1 and os.path.isfile(f"{package}/package.json") and not os.path.islink(package):
                found = [package] if place.shown else found
            chosen = [place.folder] if is_whole else found
        if len(chosen) != 1:
            names = ", ".join(
                first_and_count([os.path.relpath(path, place.folder) for path in chosen or found], 20)
            )
            message = f"has {len(chosen)} skills" if chosen else f"has no skill named {name}"
            raise InputError(message, source=mask(target), hint=f"choose one with --skill: {names}")
        return place.read(chosen[0])
