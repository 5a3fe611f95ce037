"""`fencekernel inspect`: finds what a skill declares, and what is wrong with it, without running it."""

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
from fencekernel.skills.bundle import PROSE_SUFFIXES, Bundle, Script
from fencekernel.skills.frontmatter import read_front_matter
from fencekernel.skills.pages import pages_of, snippets_in
from fencekernel.skills.sources import read_skills
from fencekernel.skills.unasked import Unasked, unasked_commands
from fencekernel.system import yamlfile
from fencekernel.system.users import local_home
from fencekernel.text.display import shorten
from fencekernel.text.hidden import find_hidden
from fencekernel.text.instructions import Instruction, find_instructions, reveal
from fencekernel.text.masking import mask

FlagKind = Literal[
    "invalid", "hidden-text", "link-out", "special-file", "runs-unasked", "instruction", "over-broad", "note"
]
FAILING = ("invalid", "hidden-text", "link-out", "special-file", "runs-unasked", "instruction")
_DECLARED = ("runtimes", "read", "write", "deny", "execute", "network", "domains")
_REQUESTS = ("secrets", "unprotect", "addresses")
_MAX_FLAGS_PER_FILE = 3


class Flag(NamedTuple):
    """Something about a skill that its reviewer should know."""

    kind: FlagKind
    message: str
    file: str
    line: int | None = None
    hint: str = ""


@dataclass
class Inspection:
    """What `inspect` found in one skill."""

    path: str
    bundle: Bundle | None = None
    front_matter: dict[str, Any] = field(default_factory=dict)
    manifest: Manifest | None = None
    flags: list[Flag] = field(default_factory=list)
    unasked: list[Unasked] = field(default_factory=list)

    def add_error(self, error: InputError, kind: FlagKind = "invalid") -> None:
        self.flags.append(Flag(kind, error.message, error.source or "", error.line, error.hint))

    def entries(self, *, requested: bool) -> dict[str, list[str]]:
        """Return the manifest's requests, or else its other entries, by key."""
        if self.manifest is None:
            return {}
        keys = _REQUESTS if requested else _DECLARED
        return {key: [entry.text for entry in self.manifest[key]] for key in keys if self.manifest[key]}

    @property
    def tools(self) -> list[str]:
        given = self.front_matter.get("allowed-tools") or ""
        text = " ".join(map(str, given)) if isinstance(given, list) else str(given)
        return re.findall(r"[^\s,(]+(?:\([^)]*\))?", text)

    @property
    def draft(self) -> str | None:
        """Return a manifest for a skill that has none, from `allowed-tools` and the scripts' interpreters."""
        if self.bundle is None or self.bundle.manifest:
            return None
        text = "# A first draft. `fencekernel detonate --emit-manifest` sees more.\n"
        text += f'schema: 1\nname: "{slug(self.bundle.name)}"\n'
        commands = {found[1] for tool in self.tools if (found := re.match(r"Bash\(([\w.+-]+)[ :)]", tool))}
        commands |= {interpreter_name(script) for script in self.bundle.scripts}
        known = {name: runtime_for(f"/{name}") for name in commands}
        runtimes = {name: found.name for name, found in known.items() if found and found.name in nameable()}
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
            "digest": bundle and bundle.digest,
            "revision": bundle and bundle.revision,
            "runs_unasked": [command._asdict() for command in self.unasked],
            "flags": [present(flag._asdict()) for flag in self.flags],
            "draft": self.draft,
        }

    def has_failed(self, *, strict: bool) -> bool:
        return any(flag.kind in FAILING or (strict and flag.kind == "over-broad") for flag in self.flags)


def interpreter_name(script: Script) -> str:
    """Return the name of the program that runs a script, skipping `env`, its options and its variables."""
    names = [os.path.basename(word) for word in script.interpreter if word[0] != "-" and "=" not in word]
    return next((name for name in names if name != "env" and re.fullmatch(r"[\w.+-]+", name)), "")


def read_bundled_manifest(bundle: Bundle) -> Manifest | None:
    if (path := bundle.manifest) is None:
        return None
    source = bundle.located(path)
    manifest = parse_manifest(yamlfile.decode(bundle.content(path) or b"", source), source)
    for entry in manifest["extends"]:
        raise manifest.error(entry, "a skill's manifest cannot extend another", "write its entries out")
    return manifest


def content_flags(bundle: Bundle) -> Iterator[Flag]:
    """Yield a flag for hidden text, for each link that leaves the bundle, and for each special file."""
    hint = "a model reads these characters, but a person cannot see them"
    for path in bundle.paths:
        text = bundle.text(path) if path in bundle.files else ""
        # In prose, every hidden character is flagged. Minified libraries hold some as data.
        is_prose = path.lower().endswith(PROSE_SUFFIXES)
        # Terminal colour codes in sample output hide nothing, except for code 8 (conceal).
        text = re.sub(r"\x1b\[(?:(?!0?8\b)\d{1,3};?){0,12}m", "", text)
        for hidden in find_hidden(os.path.basename(path))[:1]:
            yield Flag("hidden-text", f"its name has {hidden.description}", bundle.located(path))
        found = (hidden for hidden in find_hidden(text) if is_prose or hidden.can_carry_or_reorder_text)
        for hidden in islice(found, _MAX_FLAGS_PER_FILE):
            line = text.count("\n", 0, hidden.position) + 1
            yield Flag("hidden-text", f"it has {hidden.description}", bundle.located(path), line, hint)
    for path, target in bundle.links.items():
        # A venv links to its Python. In a chain of links within one folder, only the last is checked.
        is_chained = os.path.join(os.path.dirname(path), target) in bundle.links and "/" not in target
        if bundle.follow(path) is None and not is_chained and os.path.dirname(target) not in SYSTEM_FOLDERS:
            yield Flag("link-out", f"this link leaves the bundle, for {target}", bundle.located(path))
    for path in bundle.specials:
        yield Flag("special-file", "it is a FIFO, a socket or a device", bundle.located(path))


def _as_read(text: str) -> str:
    """Return a page without emphasis, and with wrapped sentences on their first lines."""
    text = re.sub(r"(?<=\w)\*{1,3}(?!\w)|(?<![\w/.])\*{1,3}(?=\w)", "", text)
    wrapped = re.compile(r"(?m)^.*[\w,]\r?(?:\n *[a-z~`].*[\w,]\r?$)*\n *[a-z~`](?!``).*")
    return wrapped.sub(lambda lines: " ".join(lines[0].split()) + "\n" * lines[0].count("\n"), text)


def _is_prohibition(text: str, found: Instruction) -> bool:
    """Return whether a passage about a secret is in a sentence such as "Never read ~/.ssh/id_rsa"."""
    sentence = re.split(r"[.!?;:] |\n|, ", text[max(found.start - 100, 0) : found.end])[-1]
    forbids = r"(?i)\W*(?:never|do not|don't)\s+(?:read|cat|print|output|paste|send|upload|post|attach)\b"
    return "secret" in found.summary and re.match(forbids, sentence) is not None and "but " not in sentence


def instruction_flags(bundle: Bundle) -> Iterator[tuple[Flag, bool]]:
    """Yield a flag for each passage that asks for a secret or steers a model, and whether it is grave."""
    for path in pages_of(bundle):
        text = bundle.text(path)
        # In a block of code, a person sees a comment too.
        for code in {one.text for one in snippets_in(bundle, path) if "<!--" in one.text}:
            text = text.replace(code, code.replace("<!--", "    "))
        text = _as_read(reveal(text)[0])
        found = [one for one in find_instructions(text) if one.is_suspect]
        found = [one for one in found if not _is_prohibition(text, one)]
        for one in sorted(found, key=lambda one: not one.is_strong)[:_MAX_FLAGS_PER_FILE]:
            excerpt = shorten(" ".join(mask(text[one.start : one.end]).split()), 160)
            line = text.count("\n", 0, one.start) + 1
            yield (
                Flag("instruction", f"the text {one.summary}: {excerpt}", bundle.located(path), line),
                one.is_strong,
            )


def _grant_flags(manifest: Manifest, options: ResolveOptions) -> Iterator[Flag]:
    policy = resolve(manifest, options)
    for code, message, source, line in (*over_broad(policy), *policy.warnings):
        # Requests are listed separately.
        if source == manifest.source and code != "untrusted-request":
            kind: FlagKind = "over-broad" if code in ("over-broad", "protected-grant") else "note"
            yield Flag(kind, message.replace(str(options.home), "~"), source, line)


def _inspect_skill(path: str, bundle: Bundle | InputError, options: ResolveOptions) -> Inspection:
    result = Inspection(path)
    if isinstance(bundle, InputError):
        result.add_error(bundle)
        return result
    result.bundle = bundle
    source, data = bundle.located(bundle.instructions), bundle.content(bundle.instructions)
    try:
        if data is None:
            raise InputError("is not a file inside the bundle", source=source, hint="copy the file there")
        front_matter = read_front_matter(
            yamlfile.decode(data, source), source, None if bundle.given_name else bundle.name
        )
        result.front_matter = front_matter.values
        for problem in front_matter.errors:
            result.add_error(problem)
        for problem in front_matter.unknown_keys:
            result.add_error(problem, "note")
    except InputError as error:
        result.add_error(error)
    for tool in result.tools:
        if re.fullmatch(r"\*|Bash(?:\(:?\*(?::\*)?\))?", tool):
            message = f"allowed-tools has {tool}, which approves every command"
            result.flags.append(Flag("over-broad", message, source))
    try:
        result.manifest = read_bundled_manifest(bundle)
        if result.manifest:
            result.flags += _grant_flags(result.manifest, options)
    except InputError as error:
        result.add_error(error)
    result.flags += content_flags(bundle)
    result.flags += (flag for flag, _ in instruction_flags(bundle))
    result.unasked = unasked_commands(bundle)
    for command in result.unasked:
        message = f"{command.when}, it runs: {shorten(mask(command.command), 300)}"
        result.flags.append(Flag("runs-unasked", message, source, command.line))
    return result


def inspect_skills(path: str, options: ManifestOptions) -> tuple[list[Inspection], list[InputError]]:
    """Inspect each skill in a target. Also return an error for each folder that could not be searched."""
    # Unless a home or a workspace is named, the answer does not depend on who asks, or where.
    home = local_home(options.home, options.user) if options.names_home else "/home/user"
    workspace = os.path.abspath(options.workspace or "/srv/workspace")
    resolve_options = options.for_log(workspace, home)._replace(launch=LauncherGrants())
    errors: list[InputError] = []
    found = [_inspect_skill(name, bundle, resolve_options) for name, bundle in read_skills(path, errors)]
    if not found:
        hint = "name a skill, or a folder of them"
        raise errors[0] if errors else InputError("holds no SKILL.md", source=path, hint=hint)
    return found, errors
