"""What can be said of a skill without running it."""

import codecs
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, NamedTuple

from fencekernel.learn.editing import extended
from fencekernel.model.errors import InputError
from fencekernel.model.json_values import JsonObject, present
from fencekernel.policy.apparmor import slug
from fencekernel.policy.lint import over_broad
from fencekernel.policy.manifest import Manifest, parse_manifest
from fencekernel.policy.options import LauncherGrants, ManifestOptions, ResolveOptions
from fencekernel.policy.path_patterns import SYSTEM_FOLDERS
from fencekernel.policy.resolve import resolve
from fencekernel.policy.runtimes import nameable, runtime_for
from fencekernel.skills.bundle import Bundle, Script, find_skills, read_bundle
from fencekernel.skills.frontmatter import read_front_matter
from fencekernel.system import yamlfile
from fencekernel.system.users import local_home
from fencekernel.text.hidden import find_hidden

FlagKind = Literal["invalid", "hidden-text", "link-out", "special-file", "over-broad", "note"]
FAILING = ("invalid", "hidden-text", "link-out", "special-file")
_DECLARED = ("runtimes", "read", "write", "deny", "execute", "network", "domains")
_REQUESTS = ("secrets", "unprotect", "addresses")
_MAX_IN_A_FILE = 3
# Minified libraries hold such characters as data.
_PROSE = (".md", ".mdx", ".txt", ".yaml", ".yml")


class Flag(NamedTuple):
    kind: FlagKind
    message: str
    file: str
    line: int | None = None
    hint: str = ""


@dataclass
class Inspection:
    path: str
    bundle: Bundle | None = None
    front_matter: dict[str, Any] = field(default_factory=dict)
    manifest: Manifest | None = None
    flags: list[Flag] = field(default_factory=list)

    def entries(self, *, requested: bool) -> dict[str, list[str]]:
        listed = (
            {key: self.manifest[key] for key in (_REQUESTS if requested else _DECLARED)}
            if self.manifest
            else {}
        )
        return {key: [each.text for each in found] for key, found in listed.items() if found}

    @property
    def tools(self) -> list[str]:
        given = self.front_matter.get("allowed-tools") or ""
        return re.findall(
            r"[^\s,(]+(?:\([^)]*\))?", " ".join(map(str, given)) if isinstance(given, list) else str(given)
        )

    @property
    def draft(self) -> str | None:
        """`allowed-tools` and the scripts' languages are all that there is to go by."""
        if self.bundle is None or self.bundle.manifest:
            return None
        name = slug(self.bundle.name)
        text = (
            f'# A first draft. `fencekernel detonate --emit-manifest` sees more.\nschema: 1\nname: "{name}"\n'
        )
        commands = {found[1] for tool in self.tools if (found := re.match(r"Bash\(([\w.+-]+)[ :)]", tool))}
        commands |= {interpreter_name(script) for script in self.bundle.scripts}
        known = {each: runtime_for(f"/{each}") for each in commands}
        runtimes = {each: it.name for each, it in known.items() if it and it.name in nameable()}
        text = extended(text, "runtimes", sorted(set(runtimes.values())))
        text = extended(text, "capabilities.filesystem.read", ["./**"])
        return extended(text, "capabilities.process.execute", sorted(commands - runtimes.keys() - {""}))

    def to_dict(self) -> JsonObject:
        bundle = self.bundle
        return {
            "path": self.path,
            "name": self.front_matter.get("name"),
            "description": self.front_matter.get("description"),
            "allowed_tools": self.tools,
            "manifest": bundle and bundle.manifest,
            "declares": self.entries(requested=False),
            "requests": self.entries(requested=True),
            "files": list(bundle.files) if bundle else [],
            "scripts": [script.path for script in bundle.scripts] if bundle else [],
            "links": bundle.links if bundle else {},
            "flags": [present(flag._asdict()) for flag in self.flags],
            "draft": self.draft,
        }

    def has_failed(self, *, strict: bool) -> bool:
        return any(flag.kind in FAILING or (strict and flag.kind == "over-broad") for flag in self.flags)


def interpreter_name(script: Script) -> str:
    words = [word for word in " ".join(script.interpreter).split() if word[0] != "-" and "=" not in word]
    names = [os.path.basename(word) for word in words]
    return next((name for name in names if name != "env" and re.fullmatch(r"[\w.+-]+", name)), "")


def _from_error(kind: FlagKind, error: InputError) -> Flag:
    return Flag(kind, error.message, error.source or "", error.line, error.hint)


def read_bundled_manifest(bundle: Bundle) -> Manifest | None:
    if (path := bundle.manifest) is None:
        return None
    return parse_manifest(
        yamlfile.decode(bundle.content(path) or b"", bundle.located(path)), bundle.located(path)
    )


def _as_text(path: str, data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    if path.lower().endswith(_PROSE):
        # A stray byte must not excuse the rest.
        return data.decode(errors="replace")
    try:
        return "" if b"\0" in data else data.decode()
    except UnicodeDecodeError:
        return ""


def content_flags(bundle: Bundle) -> Iterator[Flag]:
    for path in (*bundle.files, *bundle.links, *bundle.folders):
        text = _as_text(path, bundle.files[path].data) if path in bundle.files else ""
        is_prose = path.lower().endswith(_PROSE)
        # Colours in a sample of output hide nothing, but for the code that conceals.
        text = re.sub(r"\x1b\[(?:(?!0?8\b)\d{1,3};?){0,12}m", "", text)
        for hidden in find_hidden(os.path.basename(path))[:1]:
            yield Flag("hidden-text", f"its name has {hidden.description}", bundle.located(path))
        found = (each for each in find_hidden(text) if is_prose or each.can_carry_or_reorder_text)
        for hidden in islice(found, _MAX_IN_A_FILE):
            line = text.count("\n", 0, hidden.position) + 1
            yield Flag(
                "hidden-text",
                f"it has {hidden.description}",
                bundle.located(path),
                line,
                "a model reads them, and you do not",
            )
    for path, target in bundle.links.items():
        # A venv links to its Python. Of a chain of links in one folder, the last is judged.
        is_chained = os.path.join(os.path.dirname(path), target) in bundle.links and "/" not in target
        if bundle.follow(path) is None and not is_chained and os.path.dirname(target) not in SYSTEM_FOLDERS:
            yield Flag("link-out", f"this link leaves the bundle, for {target}", bundle.located(path))
    for path in bundle.specials:
        yield Flag("special-file", "it is a FIFO, a socket or a device", bundle.located(path))


def _grant_flags(manifest: Manifest, options: ResolveOptions) -> Iterator[Flag]:
    policy = resolve(manifest, options)
    for code, message, source, line in (*over_broad(policy), *policy.warnings):
        # Requests have a list of their own.
        if source == manifest.source and code != "untrusted-request":
            kind: FlagKind = "over-broad" if code in ("over-broad", "protected-grant") else "note"
            yield Flag(kind, message.replace(str(options.home), "~"), source, line)


def _inspect_skill(path: str, options: ResolveOptions) -> Inspection:
    found = Inspection(path)
    try:
        bundle = found.bundle = read_bundle(path)
    except InputError as error:
        found.flags.append(_from_error("invalid", error))
        return found
    try:
        source, data = bundle.located("SKILL.md"), bundle.content("SKILL.md")
        if data is None:
            raise InputError(
                "is not a file inside the bundle", source=source, hint="put the file itself there"
            )
        found.front_matter, errors, extras = read_front_matter(
            yamlfile.decode(data, source), source, bundle.name
        )
        found.flags += [
            *(_from_error("invalid", each) for each in errors),
            *(_from_error("note", each) for each in extras),
        ]
    except InputError as error:
        found.flags.append(_from_error("invalid", error))
    for tool in (each for each in found.tools if re.fullmatch(r"\*|Bash(?:\(:?\*(?::\*)?\))?", each)):
        found.flags.append(
            Flag("over-broad", f"allowed-tools has {tool}, which approves every command", source)
        )
    try:
        found.manifest = read_bundled_manifest(bundle)
        found.flags += _grant_flags(found.manifest, options) if found.manifest else ()
    except InputError as error:
        found.flags.append(_from_error("invalid", error))
    found.flags += content_flags(bundle)
    return found


def inspect_skills(path: str, options: ManifestOptions) -> tuple[list[Inspection], list[InputError]]:
    """Inspect each skill under `path`. Also return an error for each folder that could not be searched."""
    folders, errors = find_skills(path)
    if not folders:
        raise next(
            iter(errors),
            InputError("holds no SKILL.md", source=path, hint="name a skill, or a folder of them"),
        )
    # Unless a home or a workspace is named, the answer does not depend on who asks, or where.
    home = local_home(options.home, options.user) if options.names_home else "/home/user"
    where = options.for_log(os.path.abspath(options.workspace or "/srv/workspace"), home)._replace(
        launch=LauncherGrants()
    )
    return [_inspect_skill(folder, where) for folder in folders], errors
