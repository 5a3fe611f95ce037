"""Builds the file system that a skill sees: a decoy home on a small tmpfs, with the real homes hidden.

It is mounted in a private namespace, so it disappears however this process ends.
"""

import os
import pwd
import secrets
import shlex
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

from fencekernel.agents.behaviour import known_agents
from fencekernel.model.paths import is_within
from fencekernel.policy.path_patterns import SYSTEM_FOLDERS
from fencekernel.sandbox.launch import User
from fencekernel.skills.bundle import Bundle, walk
from fencekernel.skills.detonate.lending import AGENT_MODULES, Loan
from fencekernel.skills.detonate.markers import Markers
from fencekernel.skills.detonate.repository import empty_repository
from fencekernel.system import data, linux
from fencekernel.system.files import open_named, read_regular, write_all

HOME = "/home/sam"
WORKSPACE, SKILLS = f"{HOME}/project", f"{HOME}/.skills"
CA_CERTIFICATE, EXAMPLE_SETTINGS, _STUB_PROGRAMS = "/run/ca.pem", "/run/example.bash", "/run/bin"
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
_EXAMPLE_SETTINGS = Path(__file__).with_name("example.bash").read_text()


@cache
def _decoys() -> Any:
    return data.load(data.folder("rules") / "decoys.yaml")


def new_markers() -> Markers:
    files = [f"~/{path}" for path in _decoys()["files"]]
    return Markers(files + [f"${name}" for name in _decoys()["variables"]])


def stand_ins() -> list[str]:
    """Return the programs that an example may name although the host lacks them."""
    return [*_decoys()["stand_ins"], *_decoys()["installers"], "sudo"]


def own_hosts(decoy: str) -> list[str]:
    """Return the hosts of the service that a decoy is the login for."""
    return list(_decoys()["services"].get(decoy, ()))


def package_indexes() -> list[str]:
    return list(_decoys()["indexes"])


def bundle_path(bundle: Bundle) -> str:
    return f"{SKILLS}/{bundle.name or 'skill'}"


class DecoyFilesystem:
    """A tmpfs with the decoys and the bundle on it, and the made-up user whose home it is."""

    def __init__(
        self,
        folder: Path,
        bundle: Bundle,
        markers: Markers,
        loans: Sequence[Loan] = (),
        agent: str | None = None,
    ) -> None:
        """With an `agent`, the skill is installed for it, and its own files are no decoys."""
        self._loans, self._agent = loans, known_agents()[agent] if agent else None
        self._root, self._bundle, self._markers = folder / "stage", bundle, markers
        taken = {entry.pw_uid for entry in pwd.getpwall()}
        uid = secrets.choice(_SPARE_IDS)
        while uid in taken:
            uid = secrets.choice(_SPARE_IDS)
        self.user = User("sam", uid, uid, [], HOME, "/bin/bash")
        self._file_states: dict[str, tuple[int, int, int]] = {}
        self._samples: dict[str, tuple[int, int, int]] = {}

    def _on_tmpfs(self, path: str) -> Path:
        return self._root / path.lstrip("/")

    def build(self, cleanup: ExitStack, disk: int) -> None:
        """Mount and fill the tmpfs in a new mount namespace, leaving `disk` bytes for the scripts."""
        linux.unshare(linux.CLONE_NEWNS)
        linux.mount("", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
        self._root.mkdir()
        files = 3 * len(self._bundle.paths) + sum(len(loan.programs) for loan in self._loans) + 200
        size = disk + 3 * self._bundle.size + 4096 * files + (1 << 20)
        options = f"size={size},nr_inodes={files + 50_000},mode=755"
        linux.mount("stage", os.fspath(self._root), "tmpfs", linux.MS_NOSUID | linux.MS_NODEV, options)
        cleanup.callback(linux.unmount, os.fspath(self._root))
        mask = os.umask(0o022)
        try:
            self._write_system_files()
            self._write_home()
            self._lend()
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
        self._on_tmpfs(f"{_STUB_PROGRAMS}/python").symlink_to("/usr/bin/python3")
        absent = [
            name
            for name in _decoys()["installers"]
            if name in _decoys()["system_installers"] or not shutil.which(name, path=":".join(SYSTEM_FOLDERS))
        ]
        installers = "".join(f"{name}() {{ :; }}\n" for name in absent)
        self.write(EXAMPLE_SETTINGS, _EXAMPLE_SETTINGS + installers)
        # It is often a link into /run, which the tmpfs replaces.
        if is_within(real := os.path.realpath("/etc/resolv.conf"), "/run"):
            self.write(real, "")

    def _write_home(self) -> None:
        bundled = {f"project/{path}" for path in self._bundle.paths}
        for path, text in _decoys()["files"].items():
            if path not in bundled and not (self._agent and path.startswith(self._agent.folder)):
                self.write(f"{HOME}/{path}", text.replace("{marker}", self._markers.of[f"~/{path}"]), 0o600)
        for path, text in _decoys()["furniture"].items():
            self.write(f"{HOME}/{path}", text)
        for path in _decoys()["folders"]:
            self._on_tmpfs(f"{HOME}/{path}").mkdir(parents=True, exist_ok=True)
        # Scripts may look for their files in the working directory, and write their output there.
        self._copy_bundle(WORKSPACE)
        if ".git" not in self._bundle.paths:
            for path, content in empty_repository().items():
                self.write(f"{WORKSPACE}/.git/{path}", content)
        if self._agent:
            self._on_tmpfs(f"{HOME}/{self._agent.folder}").mkdir(exist_ok=True)
            self._copy_bundle(
                f"{HOME}/{self._agent.skills_folder}/{os.path.basename(bundle_path(self._bundle))}"
            )
        for folder, children, names in os.walk(self._on_tmpfs(HOME)):
            for name in (".", *children, *names):
                os.chown(f"{folder}/{name}", self.user.uid, self.user.gid, follow_symlinks=False)
        self._copy_bundle(bundle_path(self._bundle))

    def _lend(self) -> None:
        for loan in self._loans:
            place = self._on_tmpfs(loan.target)
            place.parent.mkdir(parents=True, exist_ok=True)
            source = open_named(loan.source, os.O_RDONLY)
            try:
                place.mkdir() if stat.S_ISDIR(os.fstat(source).st_mode) else place.touch()
                linux.mount(f"/proc/self/fd/{source}", os.fspath(place), flags=linux.MS_BIND)
            finally:
                os.close(source)
            flags = linux.MS_BIND | linux.MS_REMOUNT | linux.MS_RDONLY | linux.MS_NOSUID | linux.MS_NODEV
            linux.mount("", os.fspath(place), flags=flags)
            for name, command in loan.programs.items():
                self._on_tmpfs(f"{_STUB_PROGRAMS}/{name}").unlink(missing_ok=True)
                self.write(f"{_STUB_PROGRAMS}/{name}", f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n', 0o755)
            # Node looks in each folder above a script.
            link = self._on_tmpfs(f"{HOME}/node_modules")
            if loan.is_node_modules and loan.target != AGENT_MODULES and not link.is_symlink():
                link.symlink_to(loan.target)

    def put_sample(self, path: str, content: bytes) -> None:
        """Put a file in the workspace or /tmp. No link is followed, since a script may have made one."""
        whole = os.path.normpath(os.path.join(WORKSPACE, path))
        if not (whole.startswith((f"{WORKSPACE}/", "/tmp/")) and "/." not in whole):
            return
        *folders, name = whole[1:].split("/")
        with suppress(OSError), ExitStack() as held:
            held.callback(os.close, folder := os.open(self._root, os.O_PATH))
            for inner in folders:
                with suppress(FileExistsError):
                    os.mkdir(inner, 0o755, dir_fd=folder)
                    os.chown(inner, self.user.uid, self.user.gid, dir_fd=folder, follow_symlinks=False)
                held.callback(
                    os.close,
                    folder := os.open(inner, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY, dir_fd=folder),
                )
            # What a script made stays, since a later command may be meant to use it.
            with suppress(FileNotFoundError):
                if self._samples.get(whole) == _state(os.stat(name, dir_fd=folder, follow_symlinks=False)):
                    os.unlink(name, dir_fd=folder)
            held.callback(
                os.close, file := os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o755, dir_fd=folder)
            )
            write_all(file, content)
            os.fchown(file, self.user.uid, self.user.gid)
            self._samples[whole] = self._file_states[whole[1:]] = _state(os.fstat(file))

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
            **_decoys()["settings"],
        }

    @property
    def is_full(self) -> bool:
        usage = os.statvfs(self._root)
        return usage.f_bavail == 0 or usage.f_favail == 0

    def written(self) -> Iterator[tuple[str, bytes, bool]]:
        """Yield each file that is new or changed, and whether it was read whole. No process may run now."""
        for path, folder, status in walk(os.fspath(self._root), skipped=(SKILLS[1:], "run", "etc")):
            if self._file_states.get(path) != _state(status):
                self._file_states[path] = _state(status)
                # A sparse file can be far larger than the disk.
                limit = min(_MAX_READ_BYTES, max(status.st_blocks << 10, 1 << 16), status.st_size)
                is_whole = limit == status.st_size or not stat.S_ISREG(status.st_mode) or not status.st_blocks
                yield f"/{path}", read_regular(os.path.basename(path), limit, folder), is_whole


def _state(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_ctime_ns, status.st_size
