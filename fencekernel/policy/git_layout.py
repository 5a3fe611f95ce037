"""Finds where a workspace's git keeps its folders, settings and hooks, without running git."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from fencekernel.model.errors import InputError
from fencekernel.model.paths import absolute, is_within
from fencekernel.policy.model import Origin
from fencekernel.policy.path_patterns import PathPattern, real_path
from fencekernel.system.files import read_head

# The protections that keep git from running a planted program.
GIT_PROTECTIONS = ("git-hooks", "git-config", "git-settings")
# `run` writes checked settings under this name, which the command cannot touch, and then renames the file.
CHECKED_CONFIG = "config.checked"
_SETTINGS_FILES = ("config", "config.worktree", CHECKED_CONFIG, "commondir")
_MAX_DEPTH = 200
_MAX_FILES = 64
_PATH_SETTING = re.compile(
    r"(?im)^[ \t]*(?:\[[^\n]{0,500}\][ \t]*)?(hookspath|path|worktree|excludesfile|attributesfile|template)"
    r'[ \t]*=[ \t]*"?([^\0"#;\r\n]+)'
)
_SECTIONS = {
    "add", "advice", "alias", "apply", "blame", "branch", "checkout", "color", "column", "commit", "core",
    "credential", "delta", "diff", "difftool", "fetch", "filter", "format", "gc", "gpg", "grep", "help",
    "http", "include", "includeif", "init", "interactive", "lfs", "log", "merge", "mergetool", "pager",
    "pretty", "pull", "push", "rebase", "remote", "rerere", "safe", "stash", "status", "submodule", "tag",
    "url", "user",
}  # fmt: skip
# The origins of what git is granted outside the workspace.
NAMED_BY_SETTINGS = Origin("runtime", "git", "the files that its settings name")
SHARED_REPOSITORY = Origin("runtime", "git", "the repository that this workspace belongs to")


def _text(path: str) -> str:
    return os.fsdecode(read_head(real_path(path), 1 << 16))


def _path_settings(file: str) -> list[tuple[str, str]]:
    return [(key.lower(), value.strip()) for key, value in _PATH_SETTING.findall(_text(file))[:32]]


def _holds_git_settings(path: str) -> bool:
    sections = {name.lower() for name in re.findall(r"(?m)^[ \t]*\[([\w-]+)", _text(path))}
    return bool(sections) and sections <= _SECTIONS


class GitLayout:
    """The git folders and settings files of one workspace."""

    def __init__(self, workspace: str, home: str | None, settings: Sequence[str] = ()) -> None:
        """`settings` are the repository's settings files, if it is not the workspace's own."""
        self._workspace, self._home = workspace, home
        # The folders that a .git file leads to: the workspace's own, and last the one that it shares.
        self.linked: list[str] = []
        pointer = re.match(r"gitdir: *([^\0\r\n]+)", os.fsdecode(read_head(f"{workspace}/.git", 4096)))
        if pointer and (folder := absolute(pointer[1], workspace)):
            common = os.fsdecode(read_head(f"{folder}/commondir", 4096)).strip().replace("\0", "")
            both = (folder, absolute(common or ".", folder) or folder)
            self.linked = list(dict.fromkeys(map(real_path, both)))
        # The files and folders that git runs or obeys, and the files that git must be able to read.
        self.obeyed: list[PathPattern] = []
        self.readable: list[str] = []
        self.has_relative_hooks = False
        own = list(settings) or [f"{folder}/config" for folder in self.linked or [f"{workspace}/.git"]]
        self._follow(own, is_users=False)
        self._follow([f"{home}/.gitconfig", f"{home}/.config/git/config"] if home else [], is_users=True)

    def _follow(self, files: list[str], *, is_users: bool) -> None:
        """Note what some settings files name, and what the files that they include name."""
        for file in islice(files, _MAX_FILES):
            for key, value in _path_settings(file):
                self.has_relative_hooks |= key == "hookspath" and not value.startswith(("/", "~"))
                start = os.path.dirname(file) if key == "path" else self._workspace
                target = absolute(value, start, self._home)
                if key == "worktree" or not target or target in ("/", "/dev/null", self._workspace):
                    continue
                if key in ("path", "hookspath"):
                    self.obeyed.append(PathPattern(real_path(target), "" if key == "path" else "**"))
                # A repository may have come in an archive, so its settings cannot open just any file.
                if key != "hookspath" and (is_users or (key == "path" and _holds_git_settings(target))):
                    self.readable.append(target)
                if key == "path" and target not in files:
                    files.append(target)

    @property
    def shared_folder(self) -> str | None:
        """The git folder of a linked worktree or a submodule, if that folder points back at the workspace."""
        if not self.linked:
            return None
        own, common = self.linked[0], self.linked[-1]
        # Files that came with the workspace prove nothing.
        if is_within(own, self._workspace) or not os.path.isdir(f"{common}/objects"):
            return None
        if own == common:
            back = [value for key, value in _path_settings(f"{own}/config") if key == "worktree"]
        elif os.path.dirname(own) == f"{common}/worktrees":
            back = [_text(f"{own}/gitdir").strip().removesuffix("/.git")]
        else:
            return None
        targets = (absolute(path, own) for path in back if "\0" not in path)
        return common if self._workspace in (real_path(path) for path in targets if path) else None

    @property
    def unusual_folders(self) -> list[str]:
        """The git folders that the built-in patterns may not match."""
        common = self.linked[-1] if self.linked else f"{self._workspace}/.git"
        return [*self.linked, *_submodule_folders(f"{common}/modules")]

    def protected(self) -> Iterator[PathPattern]:
        """Yield the settings and hooks that the built-in patterns may not match."""
        starts = [(folder, "") for folder in self.unusual_folders]
        for common in self.linked[-1:]:
            if not common.endswith("/.git"):
                starts += [(f"{common}/worktrees", "*/"), (f"{common}/modules", "*/")]
        for folder, wildcard in starts:
            for name in _SETTINGS_FILES:
                yield PathPattern(folder, wildcard + name) if wildcard else PathPattern(f"{folder}/{name}")
            yield PathPattern(folder, "*/hooks/**") if wildcard else PathPattern(f"{folder}/hooks", "**")
        yield from self.obeyed
        # With a HEAD file in it, git could take the workspace itself for a bare repository.
        if not os.path.lexists(f"{self._workspace}/HEAD"):
            yield PathPattern(f"{self._workspace}/HEAD")


def _submodule_folders(modules: str) -> Iterator[str]:
    """Yield the git folders of deeper submodules, like lib/x. A pattern covers those right in `modules`."""
    for folder, children, files in islice(os.walk(modules), 2000):
        # Python 3.11's walk is recursive, and an agent can make folders of any depth here.
        if folder.count("/") - modules.count("/") > _MAX_DEPTH:
            raise InputError(f"has folders nested over {_MAX_DEPTH} deep", source=modules, hint="remove them")
        children.sort()
        if "HEAD" in files:
            children[:] = [child for child in children if child == "modules"]
            if os.path.dirname(folder) != modules:
                yield folder
