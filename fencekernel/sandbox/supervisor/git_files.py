"""Creates git's folders, settings and pointer files for a command, which AppArmor forbids to do so itself.

Every other call continues. That is safe whatever another thread changes, because AppArmor still judges it.
"""

import errno
import os
import re
import stat
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote

from fencekernel.model.event import Event, EventKind, Refusal
from fencekernel.model.paths import normalise
from fencekernel.policy.decide import decide
from fencekernel.policy.git_layout import CHECKED_CONFIG, GIT_PROTECTIONS, GitLayout
from fencekernel.policy.model import Policy
from fencekernel.sandbox.seccomp import POINTER_DESCRIPTOR
from fencekernel.sandbox.supervisor.connections import Log
from fencekernel.sandbox.supervisor.git_config import SettingsCheck, UnsafeSettingsError
from fencekernel.sandbox.supervisor.notification import Notification, as_int, path_of
from fencekernel.system.files import read_regular, write_all
from fencekernel.system.linux import AT_FDCWD

_MAX_CONFIG_BYTES, _MAX_POINTER_BYTES = 1 << 20, 4096
_AT_REMOVEDIR = 0x200
_CONFIGS = ("config", "config.worktree")
_PROTECTED_NAMES = {*_CONFIGS, CHECKED_CONFIG, "commondir", "hooks"}
# A git folder whose hooks and settings are protected wherever it is, and that cannot be swapped for a link.
FIXED_GIT_FOLDER = re.compile(r"(?s).*\.git(?:/(?:modules|worktrees)/(?!\.\.?$)[^/]+)?")
_IN_MODULES = re.compile(r"(?s)(.*?\.git)/((?:worktrees/[^/]+/)?modules/.+)")
_STRUCTURE = re.compile(r"(?s).*\.git(?:/(?:modules|worktrees)(?:/.+)?|/hooks|/branches)?")
_WORKTREE = re.compile(r"(?s).*\.git/worktrees/[^/]+")


class _Entry(NamedTuple):
    """A name in a folder that we hold open."""

    folder: int
    folder_path: str
    name: str

    @property
    def path(self) -> str:
        return os.path.join(self.folder_path, self.name)

    def create(self, name: str, content: bytes, flags: int, mode: int) -> None:
        flags |= os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        descriptor = os.open(name, flags, mode, dir_fd=self.folder)
        try:
            write_all(descriptor, content)
        finally:
            os.close(descriptor)


class GitFiles:
    """Answers the calls that change files. Each method returns a result, or None to let the call continue."""

    def __init__(self, policy: Policy, log: Log) -> None:
        self._log = log
        self.use(policy)
        self._settings = SettingsCheck(self._could_hold_hooks)
        # The workspace's own repository may be added to, and not taken apart.
        own = filter(os.path.lexists, (f"{policy.workspace}/.git", *policy.git_folders))
        self._permanent = {path for folder in own for path in (folder, f"{folder}/config", f"{folder}/hooks")}
        # The pointer file that each thread has opened, and has yet to write.
        self._pending: dict[int, _Entry] = {}

    def use(self, policy: Policy) -> None:
        others = (
            rule
            for rule in policy.rules
            if rule.origin.kind != "protection" or rule.origin.name not in GIT_PROTECTIONS
        )
        self._policy, self._unprotected = policy, policy.with_rules(list(others))

    def answer(self, call: Notification, syscall: str) -> int | None:
        arguments = call.arguments
        if syscall == "write":
            return self._write_pointer(call)
        if syscall.startswith("rename"):
            return self._rename(call, syscall)
        folder = AT_FDCWD
        if syscall.endswith("at"):
            folder, arguments = as_int(arguments[0]), arguments[1:]
        if not (entry := self._locate(call, folder, arguments[0])):
            return None
        if syscall.startswith("mkdir"):
            return self._make_folder(entry, arguments[1] & 0o777 & ~call.umask | 0o700)
        if "chmod" in syscall:
            return self._change_mode(entry, arguments[1] & 0o7777)
        if syscall.startswith("open"):
            return (self._open_pointer if arguments[1] & os.O_TRUNC else self._create_empty)(call, entry)
        is_folder = syscall == "rmdir" or (syscall == "unlinkat" and as_int(arguments[1]) == _AT_REMOVEDIR)
        return self._remove(call, entry, syscall, is_folder=is_folder)

    def _locate(self, call: Notification, start: int, address: int) -> _Entry | None:
        """Return what a path argument names, or None if the kernel can report what is wrong with it."""
        try:
            folder, name = os.path.split(call.read_path(address).rstrip("/"))
            descriptor = call.locate(folder or ".", start, os.O_DIRECTORY)
            entry = _Entry(descriptor, path_of(descriptor), name)
        except OSError:
            return None
        return entry if name not in ("", ".", "..") and ".git" in self._as_usual(entry.path) else None

    def _as_usual(self, path: str) -> str:
        """Rewrite a path in a git folder with another name, such as .bare, so that the patterns match it."""
        for folder in self._policy.git_folders:
            if ".git" not in folder and f"{path}/".startswith(f"{folder}/"):
                return f"{folder}.git{path[len(folder) :]}"
        return path

    def _is_ours_to_write(self, path: str) -> bool:
        """Return whether the manifest grants `path`, and only git's protections deny it."""
        is_denied = not decide(self._policy, "write", path).allowed
        return is_denied and decide(self._unprotected, "write", path).allowed

    def _is_git_folder(self, path: str) -> bool:
        usual = self._as_usual(path)
        return bool(FIXED_GIT_FOLDER.fullmatch(usual) or _IN_MODULES.fullmatch(usual))

    def _is_structure(self, entry: _Entry) -> bool:
        is_named_as_file = entry.name in (*_CONFIGS, CHECKED_CONFIG, "commondir")
        is_structure = _STRUCTURE.fullmatch(self._as_usual(entry.path)) and not is_named_as_file
        return bool(is_structure) and self._is_ours_to_write(f"{entry.path}/")

    def _could_hold_hooks(self, folder: str) -> bool:
        paths = []
        for path in {normalise(folder), os.path.realpath(folder)}:
            # These lead elsewhere for the user's own git than they do here.
            if self._policy.private_tmp.holds(path) or path.startswith(("/proc/", "/dev/")):
                return True
            paths += [f"{path}/config", f"{path}/hooks/x"]
            while path.strip("/"):
                paths.append(path)
                path = os.path.dirname(path)
        return any(decide(self._policy, "write", path).allowed for path in paths)

    def _make_folder(self, entry: _Entry, mode: int) -> int | None:
        if not self._is_structure(entry):
            return None
        os.mkdir(entry.name, mode, dir_fd=entry.folder)
        return 0

    def _change_mode(self, entry: _Entry, mode: int) -> int | None:
        """Let `git init` find out whether the file system keeps the executable bit."""
        if entry.name != "config" or not (
            self._is_git_folder(entry.folder_path) and self._is_ours_to_write(entry.path)
        ):
            return None
        descriptor = os.open(entry.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=entry.folder)
        try:
            if stat.S_IMODE(os.fstat(descriptor).st_mode ^ mode) & ~stat.S_IXUSR:
                return None
            os.fchmod(descriptor, stat.S_IMODE(mode))
        finally:
            os.close(descriptor)
        return 0

    def _remove(self, call: Notification, entry: _Entry, syscall: str, *, is_folder: bool) -> int | None:
        if entry.path in self._permanent:
            return None
        if is_folder and self._is_structure(entry):
            os.rmdir(entry.name, dir_fd=entry.folder)
        elif not is_folder and self._is_removable(entry) and self._is_ours_to_write(entry.path):
            os.unlink(entry.name, dir_fd=entry.folder)
        else:
            return None
        return self._logged(self._event(call, "delete", syscall, entry.path), 0)

    def _is_removable(self, entry: _Entry) -> bool:
        if entry.name.endswith(".sample") and entry.folder_path not in self._permanent:
            return entry.folder_path.endswith("/hooks")
        if entry.name in (*_CONFIGS, "commondir"):
            return self._is_git_folder(entry.folder_path) and entry.folder_path not in self._permanent
        return entry.name == ".git"

    def _rename(self, call: Notification, syscall: str) -> int | None:
        first, second, third, fourth, flags, _ = call.arguments
        if syscall == "rename":
            first, second, third, fourth = AT_FDCWD, first, AT_FDCWD, second
        target = None if syscall == "renameat2" and flags else self._locate(call, as_int(third), fourth)
        if target is None or target.name not in _CONFIGS or not self._is_git_folder(target.folder_path):
            return None
        source = self._locate(call, as_int(first), second)
        if source is None or source.path != f"{target.path}.lock" or not self._is_ours_to_write(target.path):
            return None
        event = self._event(call, "rename", syscall, source.path)
        event.target = target.path
        try:
            self._store_settings(source, target)
        except UnsafeSettingsError as error:
            event.refusal = Refusal("git", str(error))
        return self._logged(event, -errno.EACCES if event.refusal else 0)

    def _store_settings(self, source: _Entry, target: _Entry) -> None:
        status, old = os.lstat(source.name, dir_fd=target.folder), b""
        new = read_regular(source.name, _MAX_CONFIG_BYTES + 1, target.folder)
        if len(new) > _MAX_CONFIG_BYTES or not stat.S_ISREG(status.st_mode):
            raise UnsafeSettingsError("git's settings must be a regular file of at most 1 MB")
        with suppress(FileNotFoundError):
            old = read_regular(target.name, _MAX_CONFIG_BYTES, target.folder)
        is_submodule = _IN_MODULES.fullmatch(self._as_usual(target.folder_path))
        text = self._settings.checked(old, new, is_submodule=bool(is_submodule))
        # The command may still hold the lock file open, so the checked bytes go into a file of their own.
        with suppress(FileNotFoundError):
            os.unlink(CHECKED_CONFIG, dir_fd=target.folder)
        target.create(CHECKED_CONFIG, text, os.O_EXCL, status.st_mode & 0o664)
        os.rename(CHECKED_CONFIG, target.name, src_dir_fd=target.folder, dst_dir_fd=target.folder)
        os.unlink(source.name, dir_fd=target.folder)

    def _create_empty(self, call: Notification, entry: _Entry) -> int | None:
        """Create the empty .git file with which uv keeps git from looking above its cache."""
        if entry.name != ".git" or not self._is_ours_to_write(entry.path):
            return None
        entry.create(entry.name, b"", 0, 0o644)
        return call.give_null()

    def _open_pointer(self, call: Notification, entry: _Entry) -> int | None:
        """Give git a stand-in descriptor. The filter reports the write to it, which brings the content."""
        is_common = entry.name == "commondir" and _WORKTREE.fullmatch(self._as_usual(entry.folder_path))
        if not (is_common or entry.name == ".git") or os.path.basename(call.exe) != "git":
            return None
        if entry.path in self._permanent or not self._is_ours_to_write(entry.path):
            return None
        with suppress(OSError):
            call.copy_descriptor(POINTER_DESCRIPTOR)
            return None
        call.give_null(POINTER_DESCRIPTOR)
        if abandoned := self._pending.get(call.thread):
            os.close(abandoned.folder)
        self._pending[call.thread] = entry._replace(folder=os.dup(entry.folder))
        return POINTER_DESCRIPTOR

    def _write_pointer(self, call: Notification) -> int | None:
        if not (entry := self._pending.pop(call.thread, None)):
            return None
        entry = entry._replace(folder_path=path_of(call.keep(entry.folder)))
        size = call.arguments[2]
        text = os.fsdecode(call.read(call.arguments[1], min(size, _MAX_POINTER_BYTES)))
        safe = self._safe_pointer(entry, text) if size <= _MAX_POINTER_BYTES else None
        event = self._event(call, "open", "openat", entry.path)
        if safe is None or entry.path in self._permanent:
            event.refusal = Refusal("git", "git would then look for hooks where they can be planted")
        else:
            entry.create(entry.name, os.fsencode(safe), os.O_TRUNC, 0o664 & ~call.umask)
        return self._logged(event, -errno.EACCES if event.refusal else size)

    def _safe_pointer(self, entry: _Entry, text: str) -> str | None:
        """Return the text to store in a .git or commondir file, or None if there is no safe one."""
        if entry.name == "commondir":
            return text if text == "../..\n" else None
        given = text.removeprefix("gitdir: ").removesuffix("\n")
        if text != f"gitdir: {given}\n" or not given.isprintable():
            return None
        folder = os.path.realpath(os.path.join(entry.folder_path, given))
        if not self._is_ours_to_write(f"{folder}/config") or self._takes_hooks_from_worktree(folder):
            return None
        # The ending alone makes it safe: wherever links lead it later, such a folder is protected there.
        if FIXED_GIT_FOLDER.fullmatch(given) and FIXED_GIT_FOLDER.fullmatch(folder):
            return text
        if folder in self._policy.git_folders or FIXED_GIT_FOLDER.fullmatch(self._as_usual(folder)):
            return f"gitdir: {folder}\n"
        nested = _IN_MODULES.fullmatch(folder)
        # Our link must not take the place of another submodule's hooks or settings.
        if nested and not os.path.lexists(folder) and _PROTECTED_NAMES.isdisjoint(nested[2].split("/")):
            return f"gitdir: {self._make_flat_module(nested[1], nested[2])}\n"
        return None

    def _takes_hooks_from_worktree(self, folder: str) -> bool:
        """Return whether core.hooksPath is relative there, so that a new worktree has its own hooks."""
        common = re.sub(r"/worktrees/[^/]+$", "", folder)
        settings = [f"{common}/config", f"{folder}/config.worktree"]
        return GitLayout(self._policy.workspace, self._policy.home, settings).has_relative_hooks

    def _make_flat_module(self, git_folder: str, inside: str) -> str:
        """Create a submodule like lib/x right in `modules`, and a link where git expects it."""
        name = quote(os.fsencode(inside.removeprefix("modules/")), safe="")
        flat, expected = f"{git_folder}/modules/{name}", f"{git_folder}/{inside}"
        for path in (os.path.dirname(flat), flat, expected):
            parent = os.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)
            try:
                if path_of(parent) != os.path.dirname(path):
                    raise OSError(errno.EACCES, "the folder was moved")
                if path == expected:
                    os.symlink(
                        os.path.relpath(flat, os.path.dirname(path)), os.path.basename(path), dir_fd=parent
                    )
                elif not os.path.isdir(path):
                    os.mkdir(os.path.basename(path), 0o755, dir_fd=parent)
            finally:
                os.close(parent)
        return flat

    def _event(self, call: Notification, kind: EventKind, syscall: str, path: str) -> Event:
        return Event("", 0, kind, call.actor(), syscall=syscall, cwd=call.cwd, path=path)

    def _logged(self, event: Event, result: int) -> int:
        event.result = result
        self._log(event)
        return result
