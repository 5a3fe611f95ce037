"""Reads an untrusted skill into memory. No link is followed, and only regular files are opened."""

import codecs
import hashlib
import json
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from fencekernel.model.errors import InputError, unreadable
from fencekernel.model.paths import normalise
from fencekernel.system.files import read_regular

MAX_FILES = 20_000
MAX_BYTES = 256 << 20
MAX_DEPTH = 64
SKILL_FILES = ("SKILL.md", "skill.md")
PROSE_SUFFIXES = (".md", ".mdx", ".txt", ".yaml", ".yml")
_MANIFESTS = ("manifest.yaml", "skill/manifest.yaml", "manifest.yml", "skill/manifest.yml")
_BY_SUFFIX = {".py": "python3", ".sh": "bash", ".bash": "bash", ".js": "node", ".mjs": "node", ".cjs": "node"}
# Third-party code, which runs only if a script loads it.
_LIBRARIES = {"node_modules", "site-packages", "__pycache__", ".venv", "venv"}
_MAX_LINKS = 40
_Entry = tuple[str, int, os.stat_result]


class File(NamedTuple):
    """A regular file of a bundle."""

    data: bytes
    is_executable: bool


class Script(NamedTuple):
    """A file to run. `interpreter` is the words of its #! line, or the usual program for its suffix."""

    path: str
    interpreter: list[str]


@dataclass
class Bundle:
    """The contents of a skill's folder, by path relative to `root`."""

    root: str
    files: dict[str, File] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    # FIFOs, sockets and devices.
    specials: list[str] = field(default_factory=list)
    size: int = 0
    # For a skill that was fetched or unpacked: its name, and the commit or package that it came from.
    given_name: str | None = None
    revision: str | None = None

    @property
    def name(self) -> str:
        return self.given_name or os.path.basename(os.path.abspath(self.root))

    @property
    def digest(self) -> str:
        """The SHA-256 of every file's path, content and executable bit, and of every link."""
        files = [(path, hashlib.sha256(data).hexdigest(), runs) for path, (data, runs) in self.files.items()]
        return hashlib.sha256(json.dumps([sorted(files), sorted(self.links.items())]).encode()).hexdigest()

    @cached_property
    def instructions(self) -> str:
        """The path of its SKILL.md, which may be in lower case."""
        found = (path for path in (*self.files, *self.links) if os.path.basename(path) in SKILL_FILES)
        return min(found, key=lambda path: (path.count("/"), path), default=SKILL_FILES[0])

    def text(self, path: str) -> str:
        """Return a file as a model or an interpreter would read it. A binary or missing one is empty."""
        return as_text(path, self.content(path) or b"")

    @property
    def paths(self) -> list[str]:
        return [*self.files, *self.links, *self.folders]

    def located(self, path: str) -> str:
        return os.path.join(self.root, path)

    def content(self, path: str) -> bytes | None:
        """Return a file's bytes, following links within the bundle, or None if there is no such file."""
        file = self.files.get(self.follow(path) or "")
        return file.data if file else None

    @property
    def manifest(self) -> str | None:
        return next((path for path in _MANIFESTS if self.content(path) is not None), None)

    @property
    def scripts(self) -> list[Script]:
        """Return the files to run. A library's file counts only if SKILL.md names it."""
        found, instructions = [], self.content(self.instructions) or b""
        for path, file in self.files.items():
            line = file.data.removeprefix(codecs.BOM_UTF8)[:256].partition(b"\n")[0].replace(b"\0", b"")
            is_empty_init = path.endswith("/__init__.py") and not file.data.strip()
            is_library = is_empty_init or not _LIBRARIES.isdisjoint(path.split("/"))
            if is_library and os.fsencode(path) not in instructions:
                continue
            if line.startswith((b"#!/", b"#! /")):
                found.append(Script(path, os.fsdecode(line[2:]).split()))
            elif interpreter := _BY_SUFFIX.get(os.path.splitext(path)[1].lower()):
                found.append(Script(path, [interpreter]))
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


def as_text(path: str, data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    if path.lower().endswith(PROSE_SUFFIXES):
        # One invalid byte must not exempt the rest of the file from the check.
        return data.decode(errors="replace")
    try:
        return "" if b"\0" in data else data.decode()
    except UnicodeDecodeError:
        return ""


def walk(top: str, skipped: tuple[str, ...], parent: int | None = None, prefix: str = "") -> Iterator[_Entry]:
    """Yield each path under `top` in order, with its parent's descriptor and its status."""
    no_follow = 0 if parent is None else os.O_NOFOLLOW
    descriptor = os.open(top, os.O_RDONLY | os.O_DIRECTORY | no_follow, dir_fd=parent)
    try:
        if prefix.count("/") > MAX_DEPTH:
            raise RecursionError(prefix)
        for name in sorted(os.listdir(descriptor)):
            if prefix + name not in skipped:
                status = os.stat(name, dir_fd=descriptor, follow_symlinks=False)
                yield prefix + name, descriptor, status
                if stat.S_ISDIR(status.st_mode):
                    yield from walk(name, skipped, descriptor, f"{prefix}{name}/")
    finally:
        os.close(descriptor)


def read_bundle(root: str) -> Bundle:
    bundle, path, hint = Bundle(root), "", "name one skill's folder, or remove what it does not need"
    try:
        for count, (path, folder, status) in enumerate(walk(root, skipped=(".git",))):
            bundle.size += status.st_size
            if count >= MAX_FILES or bundle.size > MAX_BYTES:
                message = f"has more than {MAX_FILES:,} files or {MAX_BYTES >> 20} MB"
                raise InputError(message, source=root, hint=hint)
            if stat.S_ISREG(status.st_mode):
                data = read_regular(os.path.basename(path), status.st_size, folder)
                bundle.files[path] = File(data, bool(status.st_mode & 0o111))
            elif stat.S_ISLNK(status.st_mode):
                bundle.links[path] = os.readlink(os.path.basename(path), dir_fd=folder)
            else:
                (bundle.folders if stat.S_ISDIR(status.st_mode) else bundle.specials).append(path)
    except RecursionError:
        raise InputError(f"has folders more than {MAX_DEPTH} deep", source=root, hint=hint) from None
    except NotADirectoryError:
        raise InputError("is not a folder", source=root, hint="name the folder that holds SKILL.md") from None
    except OSError as error:
        raise unreadable(normalise(bundle.located(path)), error) from None
    return bundle


def find_skills(path: str) -> tuple[list[str], list[InputError]]:
    """Return the folders under `path` that hold a SKILL.md, and an error for each unreadable folder."""
    if os.path.basename(path) in SKILL_FILES and os.path.lexists(path):
        return [os.path.dirname(path) or "."], []
    found, errors, pending = [], [], [(path, 0)]
    while pending:
        folder, depth = pending.pop()
        try:
            with os.scandir(folder) as listing:
                children = sorted(listing, key=lambda child: child.name, reverse=True)
        except OSError as error:
            errors.append(unreadable(folder, error))
            continue
        if is_skill := any(child.name in SKILL_FILES for child in children):
            found.append(folder)
        for child in children:
            has_skill = any(os.path.lexists(f"{child.path}/{name}") for name in SKILL_FILES)
            if child.is_dir(follow_symlinks=False):
                is_searched = child.name not in (".git", *_LIBRARIES) or has_skill
                if is_searched and depth < MAX_DEPTH:
                    pending.append((child.path, depth + 1))
            # Installers link each skill into the agent's folder.
            elif child.is_symlink() and not is_skill and depth == 0 and has_skill:
                found.append(child.path)
    return sorted(found), errors
