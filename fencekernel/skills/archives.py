"""Unpacks a stranger's zip or tar archive within limits. Nothing is written through a link, or outside."""

import os
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from lzma import LZMAError
from typing import IO, NamedTuple

from fencekernel.model.errors import InputError, reason_for
from fencekernel.skills.bundle import MAX_DEPTH

MAX_SOURCE_FILES, MAX_SOURCE_BYTES = 100_000, 1 << 30
_MAX_LINK_BYTES = 4096


class _Member(NamedTuple):
    name: str
    size: int
    mode: int
    link: str | None
    open: Callable[[], IO[bytes] | None]


def check_size(files: int, size: int, source: str) -> None:
    if files > MAX_SOURCE_FILES or size > MAX_SOURCE_BYTES:
        message = f"has more than {MAX_SOURCE_FILES:,} files or {MAX_SOURCE_BYTES >> 30} GB"
        raise InputError(message, source=source, hint="fetch it yourself, and name the skill's folder")


def _zip_members(archive: zipfile.ZipFile) -> Iterator[_Member]:
    for entry in archive.infolist():
        mode, link = entry.external_attr >> 16, None
        if stat.S_ISLNK(mode):
            with archive.open(entry) as file:
                link = os.fsdecode(file.read(_MAX_LINK_BYTES))
        name = entry.filename.replace("\\", "/")
        # macOS adds a folder of resource forks.
        if not name.endswith("/") and not (name.startswith("__MACOSX/") and "/._" in name):
            yield _Member(name, entry.file_size, mode, link, partial(archive.open, entry))


def _tar_members(archive: tarfile.TarFile) -> Iterator[_Member]:
    for entry in archive:
        if entry.isfile() or entry.issym():
            link = entry.linkname if entry.issym() else None
            yield _Member(entry.name, entry.size, entry.mode, link, partial(archive.extractfile, entry))
        elif not entry.isdir():
            raise ValueError(f"{entry.name!r} is a hard link or a device")


def _write(members: Iterator[_Member], folder: str, source: str) -> None:
    links, size, folders = {}, 0, set[str]()
    for count, member in enumerate(members, 1):
        check_size(count + len(folders), size := size + member.size, source)
        names = [name for name in member.name.split("/") if name not in ("", ".")]
        if member.name.startswith("/") or ".." in names or not 0 < len(names) <= MAX_DEPTH:
            raise ValueError(f"the name {member.name[:200]!r} leads outside it, or is too deep")
        path = os.path.join(folder, *names)
        folders.update(accumulate(names[:-1], os.path.join))
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if member.link is not None:
            links[path] = member.link
        elif content := member.open():
            # Of two files with one name, each tool would keep another, so that is an error.
            with content, open(path, "xb") as file:
                while piece := content.read(1 << 20):
                    file.write(piece)
            os.chmod(path, 0o755 if member.mode & 0o111 else 0o644)
    # Last, when every folder exists, so that none is made or reached through a link.
    for path, target in links.items():
        os.symlink(target, path)


def unpack(file: IO[bytes], folder: str, source: str, *, is_tar: bool = False) -> None:
    hint = "name a skill's folder, its SKILL.md, or a zip, .skill or tar archive"
    try:
        # By its start, since `is_zipfile` also accepts a tar archive that ends in a zip.
        if not is_tar and file.read(2) == b"PK":
            with zipfile.ZipFile(file) as zipped:
                _write(_zip_members(zipped), folder, source)
            return
        file.seek(0)
        # The first header must be sound. npm reads on past a later one that is damaged, and so must we.
        tarfile.open(fileobj=file).close()
        file.seek(0)
        with tarfile.open(fileobj=file, ignore_zeros=True) as archive:
            _write(_tar_members(archive), folder, source)
    except FileExistsError:
        raise InputError("has two entries with one name", source=source, hint="pack it again") from None
    except OSError as error:
        raise InputError(f"cannot be unpacked: {reason_for(error)}", source=source, hint=hint) from None
    except tarfile.ReadError:
        raise InputError("is not an archive, or is damaged", source=source, hint=hint) from None
    except (
        ValueError,
        RuntimeError,
        EOFError,
        zlib.error,
        LZMAError,
        zipfile.BadZipFile,
        tarfile.TarError,
    ) as error:
        raise InputError(f"cannot be unpacked: {error}", source=source, hint=hint) from None
