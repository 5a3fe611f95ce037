"""Creates, as the user, the folders and the tool settings that a policy counts on."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from subprocess import DEVNULL

from fencekernel.policy.decide import decide
from fencekernel.policy.model import Policy
from fencekernel.policy.path_patterns import expand_braces, real_path
from fencekernel.policy.runtimes import runtimes_of
from fencekernel.policy.workspace_cache import may_hold_secret
from fencekernel.system import linux
from fencekernel.system.files import as_user, read_head, write_all

# The lines of ~/.npmrc that say where packages come from. The file itself stays closed, for its tokens.
_NPM_SETTING = re.compile(
    rb"\s*(?:(?:@[\w.-]+:)?registry|cafile|strict-ssl|ignore-scripts|save-exact|fund|audit|legacy-peer-deps)\s*=.*"
)


def make_folders(folders: list[str], uid: int, gid: int) -> None:
    """Create folders with a user's rights alone, so that a planted link gains no privilege."""
    for umask in (0o077, 0o022):
        if chosen := [folder for folder in folders if ("/." in folder) == (umask == 0o077)]:
            command = ["/bin/mkdir", "-p", "--", *chosen]
            groups: list[str] | None = [] if os.geteuid() == 0 else None
            subprocess.run(
                command,
                user=uid,
                group=gid,
                extra_groups=groups,
                umask=umask,
                env={},
                stdin=DEVNULL,
                stdout=DEVNULL,
                stderr=DEVNULL,
            )


def fill_cache(policy: Policy, uid: int, gid: int) -> None:
    """Create the workspace's cache folder, and show its tools the user's settings there."""
    runtimes = runtimes_of(policy)
    moved = tuple(f"~/{usual}/" for runtime in runtimes for usual in runtime.caches.values())
    if not (policy.cache and moved):
        return
    files = (name for runtime in runtimes for many in runtime.settings for name in expand_braces(many))
    links = {
        f"{policy.cache}{name[1:]}": path
        for name in files
        if name.startswith(moved) and os.path.isfile(path := real_path(f"{policy.home}{name[1:]}"))
        if decide(policy, "read", path).allowed
    }
    folders = {policy.cache, *map(os.path.dirname, links)}
    make_folders([folder for folder in sorted(folders) if not os.path.lexists(folder)], uid, gid)
    with as_user(uid):
        for link, target in links.items():
            with suppress(OSError), _replacing(link) as (folder, name):
                os.symlink(target, name, dir_fd=folder)
        lines = read_head(real_path(f"{policy.home}/.npmrc"), 1 << 16).splitlines()
        if kept := [line for line in lines if _NPM_SETTING.fullmatch(line) and not may_hold_secret(line)]:
            with suppress(OSError), _replacing(f"{policy.cache}/.npmrc") as (folder, name):
                descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
                write_all(descriptor, b"\n".join((*kept, b"")))
                os.close(descriptor)


@contextmanager
def _replacing(path: str) -> Iterator[tuple[int, str]]:
    """Remove `path`, and yield its folder and its name. An earlier run may have planted links on the way."""
    parent, name = os.path.split(path)
    folder = linux.open_at(linux.AT_FDCWD, parent, os.O_PATH | os.O_DIRECTORY, linux.RESOLVE_NO_SYMLINKS)
    try:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)
        yield folder, name
    finally:
        os.close(folder)
