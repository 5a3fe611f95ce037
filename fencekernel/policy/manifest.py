"""Reads a capability manifest: ours, which extends SkillFence's, or the OWASP Universal Skill Format."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import yaml

from fencekernel.model.errors import InputError, unreadable
from fencekernel.model.json_values import JsonObject
from fencekernel.policy.model import Origin
from fencekernel.policy.services import read_service
from fencekernel.system import yamlfile
from fencekernel.system.files import open_named
from fencekernel.system.yamlfile import YamlFile, describe, is_null, line_of
from fencekernel.text.display import shorten

FORMAT_VERSION = 1
MAX_ENTRIES = 2000
MAX_ENTRY_LENGTH = 4096
TRUSTED_FOLDER = "/etc/fencekernel"


class Entry(NamedTuple):
    """One value in a manifest, with its line and its dotted key."""

    text: str
    # 0 for an entry that a grant adds, whose `source` is the grant's id.
    line: int
    key: str
    source: str | None = None
    # Its file is in TRUSTED_FOLDER and only root can write it. A request there needs no --trust.
    operators_own: bool = False


# Every key that holds a value: (its type, the Manifest field that takes it).
KEYS = {
    "schema": ("text", "schema"),
    "name": ("text", "name"),
    "extends": ("list", "extends"),
    "version": ("text", "version"),
    "description": ("text", "purpose"),
    "purpose": ("prose", "purpose"),
    "runtimes": ("list", "runtimes"),
    "capabilities.runtimes": ("list", "runtimes"),
    "capabilities.filesystem.read": ("list", "read"),
    "capabilities.filesystem.write": ("list", "write"),
    "capabilities.filesystem.deny": ("list", "deny"),
    "capabilities.filesystem.unprotect": ("list", "unprotect"),
    "capabilities.process.execute": ("list", "execute"),
    "capabilities.network.enabled": ("flag", "network"),
    "capabilities.network.domains": ("list", "domains"),
    "capabilities.network.addresses": ("list", "addresses"),
    "capabilities.network.sockets": ("list", "sockets"),
    "capabilities.network.services": ("services", "services"),
    "capabilities.secrets.access": ("flag", "secrets"),
    "permissions.files.read": ("list", "read"),
    "permissions.files.write": ("list", "write"),
    "permissions.files.deny_write": ("list", "deny_write"),
    "permissions.network.allow": ("list", "domains"),
    "permissions.network.deny": ("list", "denied_domains"),
    "permissions.shell": ("flag", "shell"),
    "permissions.tools": ("list", "tools"),
    "requires.binaries": ("list", "execute"),
}
# The Universal Skill Format's notes about a skill, which grant nothing.
NOTES = (
    "platforms", "author", "requires.min_runtime_version", "risk_tier", "scan_status", "signature",
    "content_hash", "changelog",
)  # fmt: skip
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


@dataclass
class Manifest:
    """A parsed manifest, whose entries are grouped by the fields that `KEYS` names."""

    source: str
    # Each field's entries. A flag has one entry when it is true, and one under `not_FIELD` when it is false.
    entries: dict[str, list[Entry]] = field(default_factory=dict)
    # The files that it extends, once their entries have been merged in.
    bases: tuple[str, ...] = ()
    # The SHA-256 of its text, and then of its bases' too.
    digest: str = ""

    def to_json(self) -> JsonObject:
        return dict(vars(self))

    @classmethod
    def from_json(cls, members: JsonObject) -> "Manifest":
        entries = {name: [Entry(*entry) for entry in listed] for name, listed in members["entries"].items()}
        return cls(members["source"], entries, tuple(members["bases"]), members["digest"])

    def with_entries(self, more: Iterable[tuple[str, Entry]]) -> "Manifest":
        """Return a copy that has these entries too, each ahead of the others in its field."""
        entries = dict(self.entries)
        for name, entry in more:
            entries[name] = [entry, *entries.get(name, ())]
        return replace(self, entries=entries)

    def __getitem__(self, name: str) -> list[Entry]:
        return self.entries.get(name, [])

    def error(self, entry: Entry, message: str, hint: str = "") -> InputError:
        if not entry.line:
            return InputError(message, hint=hint)
        return InputError(message, source=entry.source or self.source, line=entry.line, hint=hint)

    def origin(self, entry: Entry) -> Origin:
        detail = f"{entry.key.removeprefix('capabilities.')} {shorten(entry.text, 200)}"
        if not entry.line:
            return Origin("grant", str(entry.source), detail)
        return Origin("manifest", f"{entry.source or self.source}:{entry.line}", detail)


def read_manifest(path: str) -> Manifest:
    try:
        with open(path, "rb", opener=open_named) as file:
            data, is_trusted = file.read(yamlfile.MAX_FILE_BYTES + 1), is_operators_own(file.fileno(), path)
    except OSError as error:
        raise unreadable(path, error) from None
    return parse_manifest(yamlfile.decode(data, path), path, operators_own=is_trusted)


def parse_manifest(text: str, source: str, *, is_base: bool = False, operators_own: bool = False) -> Manifest:
    file = YamlFile(source, text)
    root = file.root(FORMAT_VERSION, "manifests")
    if root is None:
        raise InputError("is empty", source=source, hint="start from `fencekernel init`")
    if not isinstance(root, yaml.MappingNode):
        hint = "a manifest is YAML with `name:` and `capabilities:`; start from `fencekernel init`"
        raise file.error(root, "is not a manifest", hint)
    manifest = Manifest(source, digest=hashlib.sha256(text.encode()).hexdigest())
    for name, entry in _walk(file, root, ""):
        entry = entry._replace(source=source, operators_own=operators_own)
        manifest.entries.setdefault(name, []).append(entry)
    if not is_base and not (manifest["name"] and manifest["name"][0].text.strip()):
        raise file.error(None, "the manifest has no name", "add a line like `name: my-skill`")
    if sum(map(len, manifest.entries.values())) > MAX_ENTRIES:
        raise InputError(f"has more than {MAX_ENTRIES:,} entries", source=source, hint="use wildcards")
    if allowed := [entry for entry in manifest["domains"] if entry.key.startswith("permissions.")]:
        manifest.entries.setdefault("network", allowed[:1])
    return manifest


def _walk(file: YamlFile, node: yaml.Node, prefix: str) -> Iterator[tuple[str, Entry]]:
    below = [key.removeprefix(prefix) for key in (*KEYS, *NOTES) if key.startswith(prefix)]
    known = list(dict.fromkeys(key.partition(".")[0] for key in below))
    for word, (key_node, value) in file.pairs(node, prefix[:-1]).items():
        key = prefix + word
        if word not in known:
            message = f"unknown key {describe(key_node)}{f' in {prefix[:-1]}' if prefix else ''}"
            raise file.error(key_node, message, _hint_for_unknown_key(word, known))
        if key in KEYS:
            kind, name = KEYS[key]
            for entry in _entries(file, kind, value, key):
                yield f"not_{name}" if (kind, entry.text) == ("flag", "false") else name, entry
        elif key not in NOTES and not (key == "permissions.network" and str(value.value).lower() in _FALSE):
            yield from _walk(file, value, f"{key}.")


def _hint_for_unknown_key(word: str, known: list[str]) -> str:
    for parts in (key.split(".") for key in KEYS):
        if word in parts:
            return f"did you mean '{'.'.join(parts[: parts.index(word) + 1])}'? Check the indentation"
    return yamlfile.did_you_mean(word, known)


def _entries(file: YamlFile, kind: str, node: yaml.Node, key: str) -> Iterator[Entry]:
    if is_null(node) and node.value != "~":
        return
    if kind == "flag":
        word = node.value.lower() if isinstance(node, yaml.ScalarNode) else None
        if word not in _TRUE + _FALSE:
            message = f"{key} must be true or false, not {describe(node)}"
            raise file.error(node, message, "write true or false")
        yield Entry("true" if word in _TRUE else "false", line_of(node), key)
        return
    if kind == "services":
        for item in yamlfile.items_of(node):
            yield Entry(json.dumps(read_service(file, item)._asdict()), line_of(item), key)
        return
    items = node.value if kind != "text" and isinstance(node, yaml.SequenceNode) else [node]
    for item in items:
        tag = item.tag.removeprefix("tag:yaml.org,2002:")
        # `true` and `yes` are programs too, and 1.0 is a version.
        is_text = tag == "str" or (tag == "bool" and key.endswith("execute") and item is not node)
        is_text = is_text or (kind != "list" and tag in ("int", "float", "bool", "timestamp"))
        if not isinstance(item, yaml.ScalarNode) or not is_text:
            expected = "text" if kind == "text" else "a list of text"
            message = f"{key} must be {expected}, but has {describe(item)}"
            raise file.error(item, message, 'put quotes round each value, as in "~" or "./logs/**"')
        if kind == "list":
            _check_entry(file, item, key)
        yield Entry(item.value, line_of(item), key)


def _check_entry(file: YamlFile, node: yaml.Node, key: str) -> None:
    if not node.value.strip():
        raise file.error(node, f"{key} has an empty entry", "remove it")
    if len(node.value) > MAX_ENTRY_LENGTH:
        message = f"{key} has an entry of more than {MAX_ENTRY_LENGTH:,} characters"
        raise file.error(node, message, "shorten it")
    if re.search("[\0-\x1f\x7f\ud800-\udfff]", node.value):
        message = f"{key} has an entry with a line break or another control character"
        raise file.error(node, message, "write one entry a line; ? matches any one byte")


def is_operators_own(descriptor: int, path: str) -> bool:
    """Return whether the open file is the one that `path` spells out, and only root can have written it."""
    path = os.path.abspath(path)
    return only_root_can_write(path) and os.path.samestat(os.fstat(descriptor), os.lstat(path))


def only_root_can_write(path: str) -> bool:
    """Return whether `path` is in TRUSTED_FOLDER, where no other user could have written it."""
    if (
        not path.startswith(TRUSTED_FOLDER + "/")
        or os.path.realpath(path) != path
        or not os.path.exists(path)
    ):
        return False
    while path != "/":
        status = os.lstat(path)
        if status.st_uid != 0 or status.st_mode & 0o022:
            return False
        path = os.path.dirname(path)
    return True
