"""Merges a manifest with the manifests that its `extends` names."""

import hashlib
import os
from contextlib import nullcontext
from dataclasses import replace

from fencekernel.model.errors import reason_for
from fencekernel.model.paths import CONFIG_FOLDER, absolute
from fencekernel.policy.manifest import (
    MAX_ENTRIES,
    TRUSTED_FOLDER,
    Entry,
    Manifest,
    only_root_can_write,
    parse_manifest,
)
from fencekernel.system import yamlfile
from fencekernel.system.files import as_user, open_stored, owner_of

MAX_FILES = 16
_WELL_KNOWN = {"user": f"~/{CONFIG_FOLDER}/manifest.yaml", "host": f"{TRUSTED_FOLDER}/manifest.yaml"}
_NOT_INHERITED = ("name", "version", "purpose", "schema", "extends")


def with_bases(manifest: Manifest, home: str | None) -> Manifest:
    """Return the manifest with its bases' entries. Each entry keeps its own file, and that file's trust."""
    if not manifest["extends"]:
        return manifest
    bases: dict[str, Manifest] = {}
    _collect(manifest, home, [os.path.realpath(manifest.source)], bases)
    entries = {name: list(listed) for name, listed in manifest.entries.items() if name != "extends"}
    for base in bases.values():
        for name in base.entries.keys() - _NOT_INHERITED:
            entries.setdefault(name, []).extend(base[name])
    if sum(map(len, entries.values())) > MAX_ENTRIES:
        message = f"with its bases, it has more than {MAX_ENTRIES:,} entries"
        raise manifest.error(manifest["extends"][0], message, "use wildcards")
    digests = " ".join(part.digest for part in (manifest, *bases.values()))
    digest = hashlib.sha256(digests.encode()).hexdigest()
    return replace(manifest, entries=entries, bases=tuple(bases), digest=digest)


def _collect(manifest: Manifest, home: str | None, chain: list[str], bases: dict[str, Manifest]) -> None:
    for entry in manifest["extends"]:
        folder = os.path.dirname(os.path.abspath(manifest.source))
        path = absolute(_WELL_KNOWN.get(entry.text, entry.text), folder, home)
        if path is None:
            raise manifest.error(entry, "the home folder is not known", "pass --home")
        real = os.path.realpath(path)
        if real in chain:
            raise manifest.error(entry, f"{path} ends up extending itself", "remove one `extends`")
        if real in bases:
            continue
        if len(bases) == MAX_FILES:
            raise manifest.error(entry, f"a manifest can build on at most {MAX_FILES} others", "merge some")
        text = yamlfile.decode(_read(manifest, entry, real, home), path)
        # Both are the same text only where no link was followed, so this judges the file that was read.
        is_trusted = path == real and only_root_can_write(real)
        bases[real] = parse_manifest(text, path, is_base=True, operators_own=is_trusted)
        _collect(bases[real], home, [*chain, real], bases)


def _read(manifest: Manifest, entry: Entry, path: str, home: str | None) -> bytes:
    # The manifest's author chooses the path, and an error may quote the file, so root reads it as the user.
    user = None
    if os.geteuid() == 0 and not (only_root_can_write(path) and path.endswith((".yaml", ".yml"))):
        user = owner_of(os.path.realpath(manifest.source)) or owner_of(f"{home or ''}/.")
    if os.path.isdir(path):
        raise manifest.error(entry, f"{path} is a folder", "name a manifest in it")
    try:
        with as_user(user) if user else nullcontext(), open(path, "rb", opener=open_stored) as file:
            return file.read(yamlfile.MAX_FILE_BYTES + 1)
    except OSError as error:
        hint = "create it, or correct `extends`, which takes `user`, `host` or a path"
        raise manifest.error(entry, f"cannot read {path}: {reason_for(error)}", hint) from None
