"""Reads a stranger's skill into memory. No link is followed, and only regular files are opened."""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fencekernel.model.errors import InputError, unreadable
from fencekernel.model.paths import normalise
from fencekernel.system.files import read_regular

MAX_FILES = 20_000
MAX_BYTES = 256 << 20
MAX_DEPTH = 64
_MANIFESTS = ("manifest.yaml", "skill/manifest.yaml", "manifest.yml", "skill/manifest.yml")
_INTERPRETERS = {
    ".py": "python3",
    ".sh": "bash",
    ".bash": "bash",
    ".js": "node",
    ".mjs": "node",
    ".cjs": "node",
}
# Others' libraries. They run if a script loads them.
_LIBRARIES = {"node_modules", "site-packages", "__pycache__", ".venv", "venv"}
_MAX_LINKS = 40


class File(NamedTuple):
    data: bytes
    is_executable: bool


class Script(NamedTuple):
    path: str
    interpreter: list[str]


@dataclass
class Bundle:
    root: str
    files: dict[str, File] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    # FIFOs, sockets and devices.
    specials: list[str] = field(default_factory=list)
    size: int = 0

    @property
    def name(self) -> str:
        return os.path.basename(os.path.abspath(self.root))

    def located(self, path: str) -> str:
        return os.path.join(self.root, path)

    def content(self, path: str) -> bytes | None:
        file = self.files.get(self.follow(path) or "")
        return file.data if file else None

    @property
    def manifest(self) -> str | None:
        return next((path for path in _MANIFESTS if self.content(path) is not None), None)

    @property
    def scripts(self) -> list[Script]:
        found, instructions = [], self.content("SKILL.md") or b""
        for path, file in self.files.items():
            first = file.data.removeprefix(b"\xef\xbb\xbf")[:256].partition(b"\n")[0].replace(b"\0", b"")
            named = os.fsdecode(first[2:]).split(None, 1) if first.startswith((b"#!/", b"#! /")) else []
            usual = _INTERPRETERS.get(os.path.splitext(path)[1].lower())
            is_library = not _LIBRARIES.isdisjoint(path.split("/")) or (
                path.endswith("/__init__.py") and not file.data.strip()
            )
            if (named or usual) and (not is_library or os.fsencode(path) in instructions):
                found.append(Script(path, [each.strip() for each in named] or [str(usual)]))
        return found

    def follow(self, path: str) -> str | None:
        """Return where a path leads within the bundle, or None if it leads out."""
        done: list[str] = []
        todo, links = path.split("/")[::-1], 0
        while todo and links <= _MAX_LINKS:
            name = todo.pop()
            if name == "..":
                if not done:
                    return None
                done.pop()
            elif (target := self.links.get("/".join((*done, name)))) is not None:
                if target.startswith("/"):
                    return None
                todo, links = todo + target.split("/")[::-1], links + 1
            elif name not in ("", "."):
                done.append(name)
        return "/".join(done)


def entries(
    folder: int, prefix: str = "", skipped: tuple[str, ...] = ()
) -> Iterator[tuple[str, int, os.stat_result]]:
    """Yield each path under an open folder, in order, with its own folder's descriptor and its status."""
    if prefix.count("/") > MAX_DEPTH:
        raise RecursionError(prefix)
    for name in sorted(os.listdir(folder)):
        if prefix + name in skipped:
            continue
        status = os.stat(name, dir_fd=folder, follow_symlinks=False)
        yield prefix + name, folder, status
        if stat.S_ISDIR(status.st_mode):
            inner = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            try:
                yield from entries(inner, f"{prefix}{name}/", skipped)
            finally:
                os.close(inner)


def read_bundle(root: str) -> Bundle:
    bundle, path, hint = Bundle(root), "", "is this one skill's folder? Take out what it does not need"
    try:
        top = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for count, (path, folder, status) in enumerate(entries(top, skipped=(".git",))):
                bundle.size += status.st_size
                if count >= MAX_FILES or bundle.size > MAX_BYTES:
                    raise InputError(
                        f"has more than {MAX_FILES:,} files or {MAX_BYTES >> 20} MB", source=root, hint=hint
                    )
                if stat.S_ISREG(status.st_mode):
                    data = read_regular(os.path.basename(path), status.st_size, folder)
                    bundle.files[path] = File(data, bool(status.st_mode & 0o111))
                elif stat.S_ISLNK(status.st_mode):
                    bundle.links[path] = os.readlink(os.path.basename(path), dir_fd=folder)
                else:
                    (bundle.folders if stat.S_ISDIR(status.st_mode) else bundle.specials).append(path)
        finally:
            os.close(top)
    except RecursionError:
        raise InputError(f"has folders more than {MAX_DEPTH} deep", source=root, hint=hint) from None
    except NotADirectoryError:
        raise InputError("is not a folder", source=root, hint="name the folder that holds SKILL.md") from None
    except OSError as error:
        raise unreadable(normalise(bundle.located(path)), error) from None
    return bundle


def find_skills(path: str) -> tuple[list[str], list[InputError]]:
    """Return the folders under `path` that hold a SKILL.md, and those that could not be searched."""
    if os.path.basename(path) == "SKILL.md" and os.path.lexists(path):
        return [os.path.dirname(path) or "."], []
    found, errors, pending = [], [], [(path, 0)]
    while pending:
        folder, depth = pending.pop()
        try:
            with os.scandir(folder) as listing:
                children = sorted(listing, key=lambda each: each.name)
        except OSError as error:
            errors.append(unreadable(folder, error))
            continue
        is_skill = any(each.name == "SKILL.md" for each in children)
        found += [folder] * is_skill
        for each in reversed(children):
            if (
                each.is_dir(follow_symlinks=False)
                and (each.name not in (".git", *_LIBRARIES) or os.path.lexists(f"{each.path}/SKILL.md"))
                and depth < MAX_DEPTH
            ):
                pending.append((each.path, depth + 1))
            # Installers link each skill into the agent's folder.
            elif (
                each.is_symlink() and not is_skill and depth == 0 and os.path.isfile(f"{each.path}/SKILL.md")
            ):
                found.append(each.path)
    return sorted(found), errors
