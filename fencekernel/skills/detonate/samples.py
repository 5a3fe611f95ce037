"""Makes small valid files of the types that a skill's commands ask for."""

import gzip
import io
import json
import os
import re
import tarfile
import zipfile
from base64 import b64decode
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from fencekernel.skills.bundle import Bundle
from fencekernel.skills.pages import Snippet
from fencekernel.system import data

MAX_SAMPLE_BYTES = 1 << 20
_MAX_CANDIDATES = 3


@cache
def _table() -> Any:
    return data.load(data.folder("rules") / "samples.yaml")


def suffix_of(path: str) -> str | None:
    """Return the type of a file's name, if samples of that type can be made."""
    suffix = os.path.basename(path).lower().rpartition(".")[2] if "." in os.path.basename(path) else ""
    suffix = _table()["same_as"].get(suffix, suffix)
    is_known = any(suffix in _table()[group] for group in ("text", "base64", "zip")) or suffix in (
        "pdf",
        "gz",
        "tar",
    )
    return suffix if is_known else None


def _zip(files: dict[str, str]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def _tar() -> bytes:
    buffer, content = io.BytesIO(), _table()["text"]["txt"].encode()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        entry = tarfile.TarInfo("sample.txt")
        entry.size = len(content)
        archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def _pdf() -> bytes:
    text, offsets = "%PDF-1.4\n", ""
    for number, body in enumerate(_table()["pdf_objects"], 1):
        offsets += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    count = len(_table()["pdf_objects"]) + 1
    trailer = f"trailer\n<< /Size {count} /Root 1 0 R >>\nstartxref\n{len(text)}\n%%EOF\n"
    return f"{text}xref\n0 {count}\n0000000000 65535 f \n{offsets}{trailer}".encode()


def generic_sample(path: str) -> bytes:
    table, suffix = _table(), suffix_of(path) or "txt"
    if named := table["named"].get(os.path.basename(path)):
        return str(named).encode()
    if suffix in table["text"]:
        return str(table["text"][suffix]).encode()
    if suffix in table["base64"]:
        return b64decode(table["base64"][suffix])
    if suffix in table["zip"]:
        return _zip(table["zip"][suffix])
    return _pdf() if suffix == "pdf" else _tar() if suffix == "tar" else gzip.compress(_tar())


def sample_folder(path: str) -> dict[str, bytes]:
    """Return the files of a small project, which is also a valid skill."""
    name = os.path.basename(path)
    return {
        f"{path}/{file}": generic_sample(file).replace(b"{folder}", os.fsencode(name))
        for file in _table()["folder"]
    }


def _words(text: str) -> set[str]:
    return set(re.findall("[a-z]{3,}", text.lower())) - {"json", "sample", "scripts", "assets", "python"}


class SampleChooser:
    """Prefers a skill's own sample data to ours, since only its author knows the columns and keys."""

    def __init__(self, bundle: Bundle, snippets: list[Snippet]) -> None:
        self._bundle, self._snippets = bundle, snippets

    @cached_property
    def _own(self) -> list[tuple[str, str, bytes]]:
        """The type, name and content of each data file and each block of data."""
        found = [
            (suffix, path, file.data)
            for path, file in self._bundle.files.items()
            if (suffix := suffix_of(path)) in _table()["data_types"] and len(file.data) <= MAX_SAMPLE_BYTES
            if not re.search(r"(?:^|/)(?:\.|node_modules|package|manifest|agents/)|expected|schema", path)
        ]
        for snippet in self._snippets:
            if (suffix := suffix_of(f".{snippet.language}")) in _table()["data_types"]:
                with suppress(ValueError, RecursionError):
                    _ = suffix == "json" and json.loads(snippet.text)
                    found.append((suffix, "", snippet.text.encode()))
        return [(str(suffix), path, content) for suffix, path, content in found]

    def candidates(self, path: str, command: str, code: str) -> list[bytes]:
        """Return contents to try, the likeliest first. `code` is that of the scripts that are to read it."""
        suffix, wanted = suffix_of(path), _words(f"{path} {command}")
        quoted = set(re.findall(r"[\"'](\w{2,40})[\"']", code))

        def fit(sample: tuple[str, str, bytes]) -> float:
            keys = set(re.findall(r"\w{2,40}", sample[2][:4096].decode(errors="replace")))
            return 3 * len(wanted & _words(sample[1])) + 10 * len(keys & quoted) / (len(keys) + 5)

        own = sorted((sample for sample in self._own if sample[0] == suffix), key=fit, reverse=True)
        generic = generic_sample(path)
        ours = [generic, b"[" + generic + b"]", b"{}", b"[]"] if suffix == "json" else [generic]
        if os.path.basename(path) in _table()["named"]:
            return [generic]
        return list(
            dict.fromkeys([*(sample[2] for sample in own[:_MAX_CANDIDATES] if fit(sample) > 1), *ours])
        )
