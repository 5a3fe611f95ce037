"""Creates a run's mount namespace, with temporary folders and terminals of its own."""

import os
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from fencekernel.policy.model import PrivateTmp
from fencekernel.policy.private_tmp import TEMPORARY_FOLDERS
from fencekernel.sandbox.launch import LaunchError
from fencekernel.sandbox.namespace_builder import DescriptorGroups, start_in_child
from fencekernel.system import linux
from fencekernel.system.files import as_user


class Mounts(NamedTuple):
    """An open mount namespace, and both ends of a terminal in it if one was asked for."""

    descriptor: int
    terminal: list[int]


def _build(layout: PrivateTmp, uid: int, *, with_terminal: bool) -> DescriptorGroups:
    linux.unshare(linux.CLONE_NEWNS)
    # The host's later mounts still arrive, and ours do not leave.
    linux.mount("", "/", flags=linux.MS_REC | linux.MS_SLAVE)
    # Each is right inside a folder that anyone can search, so showing it again gives no new access.
    with as_user(uid):
        shared = {path: os.open(path, os.O_PATH | os.O_NOFOLLOW) for path in layout.shared}
        modes = {path: os.fstat(descriptor).st_mode for path, descriptor in shared.items()}
    for folder in layout.folders:
        linux.mount("tmpfs", folder, "tmpfs", linux.MS_NOSUID | linux.MS_NODEV, "mode=1777")
    for path, descriptor in shared.items():
        mode = modes[path]
        if stat.S_ISLNK(mode):
            raise LaunchError(f"{path} has become a link")
        if stat.S_ISDIR(mode):
            os.mkdir(path)
        else:
            os.mknod(path)
        linux.mount(f"/proc/self/fd/{descriptor}", path, flags=linux.MS_BIND | linux.MS_REC)
    linux.mount("devpts", "/dev/pts", "devpts", linux.MS_NOSUID, "newinstance,ptmxmode=0666,mode=0600")
    return [[os.open("/proc/self/ns/mnt", os.O_RDONLY)], list(os.openpty()) if with_terminal else []]


def refuse_folders(streams: Sequence[int]) -> None:
    """Paths that start at such a stream would be the host's, under the names of the run's own."""
    for stream in streams:
        with suppress(OSError):
            if stat.S_ISDIR(os.fstat(stream).st_mode):
                raise LaunchError("a standard stream is a folder", hint="redirect it from a file")


def start_building(layout: PrivateTmp, uid: int, *, with_terminal: bool) -> Callable[[], Mounts]:
    """Build the namespace in a child process, and return a function that waits for it."""
    is_shared_well = all(os.path.split(path)[0] in layout.folders for path in layout.shared)
    if not (set(layout.folders) <= set(TEMPORARY_FOLDERS) and is_shared_well):
        raise LaunchError("only the temporary folders can be a run's own")
    wait = start_in_child("a private /tmp", lambda: _build(layout, uid, with_terminal=with_terminal))

    def finish() -> Mounts:
        (descriptor,), terminal = wait()
        return Mounts(descriptor, terminal)

    return finish
