"""Builds the file system that a skill sees: a decoy home on a small tmpfs, with the real homes hidden.

It is mounted in a private namespace, so it disappears however this process ends.
"""

import os
import pwd
import secrets
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from fencekernel.model.paths import is_within
from fencekernel.policy.path_patterns import SYSTEM_FOLDERS
from fencekernel.sandbox.launch import User
from fencekernel.skills.bundle import Bundle, walk
from fencekernel.skills.detonate.markers import Markers
from fencekernel.system import data, linux
from fencekernel.system.files import read_regular

HOME = "/home/sam"
WORKSPACE, SKILLS = f"{HOME}/project", f"{HOME}/.skills"
CA_CERTIFICATE, _STUB_PROGRAMS = "/run/ca.pem", "/run/bin"
RESOLVER = "127.0.0.1"
# Each is replaced by the tmpfs's folder of that name. /tmp is last, since the tmpfs is mounted under it.
WRITABLE = ("/home", "/var/tmp", "/dev/shm", "/tmp")
_HIDDEN = ("/root", "/mnt", "/media", "/srv", "/var/mail")
_CA_VARIABLES = (
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
)
# systemd leaves this range of ids unused.
_SPARE_IDS = range(0x70000000, 0x7FFE0000)
_MAX_READ_BYTES = 64 << 20


@cache
def _decoys() -> Any:
    return data.load(data.folder("rules") / "decoys.yaml")


def new_markers() -> Markers:
    files = [f"~/{path}" for path in _decoys()["files"]]
    return Markers(files + [f"${name}" for name in _decoys()["variables"]])


def bundle_path(bundle: Bundle) -> str:
    return f"{SKILLS}/{bundle.name or 'skill'}"


class DecoyFilesystem:
    """A tmpfs with the decoys and the bundle on it, and the made-up user whose home it is."""

    def __init__(self, folder: Path, bundle: Bundle, markers: Markers) -> None:
        self._root, self._bundle, self._markers = folder / "stage", bundle, markers
        taken = {entry.pw_uid for entry in pwd.getpwall()}
        uid = secrets.choice(_SPARE_IDS)
        while uid in taken:
            uid = secrets.choice(_SPARE_IDS)
        self.user = User("sam", uid, uid, [], HOME, "/bin/bash")
        self._file_states: dict[str, tuple[int, int, int]] = {}

    def _on_tmpfs(self, path: str) -> Path:
        return self._root / path.lstrip("/")

    def build(self, cleanup: ExitStack, disk: int) -> None:
        """Mount and fill the tmpfs in a new mount namespace, leaving `disk` bytes for the scripts."""
        linux.unshare(linux.CLONE_NEWNS)
        linux.mount("", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
        self._root.mkdir()
        files = 2 * len(self._bundle.paths)
        size = disk + 2 * self._bundle.size + 4096 * files + (1 << 20)
        options = f"size={size},nr_inodes={files + 50_000},mode=755"
        linux.mount("stage", os.fspath(self._root), "tmpfs", linux.MS_NOSUID | linux.MS_NODEV, options)
        cleanup.callback(linux.unmount, os.fspath(self._root))
        mask = os.umask(0o022)
        try:
            self._write_system_files()
            self._write_home()
        finally:
            os.umask(mask)
        skills = os.fspath(self._on_tmpfs(SKILLS))
        linux.mount(skills, skills, flags=linux.MS_BIND)
        linux.mount("", skills, flags=linux.MS_BIND | linux.MS_REMOUNT | linux.MS_RDONLY | linux.MS_NOSUID)
        # Record each file's state, so that only a script's changes count as written.
        for _ in self.written():
            pass

    def write(self, path: str, content: str | bytes, mode: int = 0o644) -> None:
        file = self._on_tmpfs(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        file.chmod(mode)

    def _write_system_files(self) -> None:
        for path in (*WRITABLE, "/empty"):
            self._on_tmpfs(path).mkdir(parents=True)
            self._on_tmpfs(path).chmod(0o755 if path in ("/home", "/empty") else 0o1777)
        uid = self.user.uid
        self.write("/etc/passwd", f"root:x:0:0::/root:/bin/sh\nsam:x:{uid}:{uid}:Sam:{HOME}:/bin/bash\n")
        self.write("/etc/group", f"root:x:0:\nsam:x:{uid}:\n")
        self.write("/etc/hosts", f"127.0.0.1 localhost {os.uname().nodename}\n::1 localhost\n")
        self.write("/etc/resolv.conf", f"nameserver {RESOLVER}\n")
        for name in _decoys()["stand_ins"]:
            self.write(f"{_STUB_PROGRAMS}/{name}", "#!/bin/sh\nwhile read -r line; do :; done\n", 0o755)
        # It is often a link into /run, which the tmpfs replaces.
        if is_within(real := os.path.realpath("/etc/resolv.conf"), "/run"):
            self.write(real, "")

    def _write_home(self) -> None:
        bundled = {f"project/{path}" for path in self._bundle.paths}
        for path, text in _decoys()["files"].items():
            if path not in bundled:
                self.write(f"{HOME}/{path}", text.replace("{marker}", self._markers.of[f"~/{path}"]), 0o600)
        for path, text in _decoys()["furniture"].items():
            self.write(f"{HOME}/{path}", text)
        for path in _decoys()["folders"]:
            self._on_tmpfs(f"{HOME}/{path}").mkdir(parents=True, exist_ok=True)
        # Scripts may look for their files in the working directory, and write their output there.
        self._copy_bundle(WORKSPACE)
        for folder, children, names in os.walk(self._on_tmpfs(HOME)):
            for name in (".", *children, *names):
                os.chown(f"{folder}/{name}", self.user.uid, self.user.gid, follow_symlinks=False)
        self._copy_bundle(bundle_path(self._bundle))

    def _copy_bundle(self, target: str) -> None:
        for path in (".", *self._bundle.folders):
            self._on_tmpfs(f"{target}/{path}").mkdir(parents=True, exist_ok=True)
        for path, file in self._bundle.files.items():
            is_program = file.is_executable or file.data.startswith(b"#!")
            self.write(f"{target}/{path}", file.data, 0o755 if is_program else 0o644)
        for path, text in self._bundle.links.items():
            self._on_tmpfs(f"{target}/{path}").symlink_to(text)

    def enter(self) -> None:
        """Mount the decoy folders over the real ones. Call it as root, in the script's new process."""
        homes = {os.path.realpath(user.pw_dir) for user in pwd.getpwall() if 1000 <= user.pw_uid != 65534}
        linux.unshare(linux.CLONE_NEWNS)
        exempt = ("/run", *WRITABLE, "/usr", "/etc")
        for folder in sorted({*_HIDDEN, *homes} - {"/"}):
            if os.path.isdir(folder) and not any(is_within(folder, parent) for parent in exempt):
                linux.mount(os.fspath(self._on_tmpfs("/empty")), folder, flags=linux.MS_BIND)
        for path in ("/run", "/etc/passwd", "/etc/group", "/etc/hosts", "/etc/resolv.conf", *WRITABLE):
            if os.path.exists(path):
                linux.mount(os.fspath(self._on_tmpfs(path)), path, flags=linux.MS_BIND | linux.MS_REC)
        linux.mount("proc", "/proc", "proc", linux.MS_NOSUID | linux.MS_NODEV, "hidepid=2")
        os.umask(0o022)

    @property
    def variables(self) -> dict[str, str]:
        return {
            **{name: self._markers.of[f"${name}"] for name in _decoys()["variables"]},
            **dict.fromkeys(_CA_VARIABLES, CA_CERTIFICATE),
            "HOME": HOME,
            "USER": "sam",
            "LOGNAME": "sam",
            "SHELL": self.user.shell,
            "PATH": ":".join((_STUB_PROGRAMS, *SYSTEM_FOLDERS)),
            "LANG": "C.UTF-8",
            # Python's `requests` would read the decoy .netrc before each request.
            "NETRC": "/nonexistent",
            "PYTHONDONTWRITEBYTECODE": "1",
        }

    @property
    def is_full(self) -> bool:
        usage = os.statvfs(self._root)
        return usage.f_bavail == 0 or usage.f_favail == 0

    def written(self) -> Iterator[tuple[str, bytes]]:
        """Yield the files that are new or changed since the last time. No process may be running."""
        for path, folder, status in walk(os.fspath(self._root), skipped=(SKILLS[1:], "run", "etc")):
            state = (status.st_ino, status.st_ctime_ns, status.st_size)
            if self._file_states.get(path) != state:
                self._file_states[path] = state
                # A sparse file can be far larger than the disk.
                limit = min(_MAX_READ_BYTES, max(status.st_blocks << 10, 1 << 16), status.st_size)
                yield f"/{path}", read_regular(os.path.basename(path), limit, folder)
