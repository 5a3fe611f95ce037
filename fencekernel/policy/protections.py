"""The built-in protections of `rules/protections.yaml`, and the deny rules that they become."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice, product
from typing import NamedTuple

from fencekernel.model.paths import absolute
from fencekernel.policy import globs
from fencekernel.policy.globs import Exclusion, Glob
from fencekernel.policy.model import DENY_READ, DENY_WRITE, Exemption, FileRule, Origin
from fencekernel.policy.path_patterns import PathPattern, expand_pattern, resolve_links
from fencekernel.system import data
from fencekernel.system.files import read_head

_HOMES = ("/home/*", "/root")


class Protection(NamedTuple):
    name: str
    # `secret` and `process` can be neither read nor written; `runs-later` and `evidence` can be read.
    category: str
    summary: str
    paths: tuple[str, ...]
    but_not: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()

    @property
    def hides(self) -> bool:
        return self.category in ("secret", "process")

    @property
    def origin(self) -> Origin:
        return Origin("protection", self.name, self.summary)


@cache
def built_in() -> list[Protection]:
    table = data.load(data.folder("rules") / "protections.yaml")["protections"]
    return [Protection(name, **data.with_tuples(entry)) for name, entry in table.items()]


def _spread(pattern: str, workspace: str | None, home: str | None) -> Iterator[PathPattern]:
    """`~` is everyone's home."""
    head, _, rest = pattern.partition("/")
    if head == "~":
        yield from (PathPattern(home, rest, braces=True),) if home else ()
        yield PathPattern("/", f"{{home/*,root}}/{rest}", braces=True)
    elif head != "${workspace}":
        yield PathPattern("/", rest, braces=True)
    elif workspace:
        yield PathPattern(workspace, rest, braces=True)


def covered(protection: Protection, workspace: str | None, home: str | None) -> Iterator[Glob]:
    """Yield what a protection covers, by name alone."""
    in_usual_place = re.fullmatch("/home/[^/]+|/root", home or "")
    for pattern in protection.paths:
        for place in _spread(pattern, workspace, None if in_usual_place else home):
            if protection.but_not and pattern.endswith("*"):
                endings = globs.subtract((globs.Wildcard.NAME,), map(Exclusion, protection.but_not))
                yield place.top[:-1] + globs.either(endings)
            else:
                yield place.with_contents if place.is_tree else place.top


def _spellings(pattern: str) -> list[str]:
    parts = (
        part[1:-1].split(",") if part[:1] == "{" else [part]
        for part in re.split(r"(?<!\$)(\{[^{}]*\})", pattern)
    )
    return ["".join(choice) for choice in product(*parts)]


def _own_places(
    protection: Protection, workspace: str, home: str | None
) -> Iterator[tuple[str, PathPattern]]:
    """Yield each path, spelled out, with its place for this user and workspace."""
    for pattern in (spelling for path in protection.paths for spelling in _spellings(path)):
        if home or not pattern.startswith("~"):
            yield (
                pattern,
                expand_pattern(pattern.replace("/**/", "", pattern.startswith("/**/")), workspace, home),
            )


def _linked_places(place: PathPattern, *, listing: bool) -> Iterator[PathPattern]:
    """Dotfile managers keep the real file elsewhere, and the kernel judges the real path."""
    real = resolve_links(place.base)[0]
    if real != place.base and not real.startswith("/dev/"):
        yield place._replace(base=real)
    if (
        listing
        and place.rest == "**"
        and not place.base.startswith(("/etc", "/proc", "/var", "/usr", "/run", "/sys"))
    ):
        yield from _links_inside(real)


def _links_inside(folder: str) -> Iterator[PathPattern]:
    try:
        links = sorted(entry.path for entry in os.scandir(folder) if entry.is_symlink())
    except OSError:
        return
    for real in (resolve_links(link)[0] for link in links[:256]):
        if not real.startswith(("/dev/", "/usr/", "/lib/", "/bin/", f"{folder}/")) and os.path.isfile(real):
            yield PathPattern(real)


def git_places(workspace: str, home: str | None) -> Iterator[PathPattern]:
    """Yield where this workspace's git really keeps its settings and hooks. Nothing is run to find out."""
    folders = [f"{workspace}/.git"]
    pointer = re.match(r"gitdir: *([^\0\r\n]+)", os.fsdecode(read_head(folders[0], 4096)))
    if pointer and (folder := absolute(pointer[1], workspace)):
        common = os.fsdecode(read_head(f"{folder}/commondir", 4096)).strip().replace("\0", "")
        folders = [resolve_links(path)[0] for path in (folder, absolute(common or ".", folder) or folder)]
        for each in dict.fromkeys(folders):
            yield from (
                PathPattern(f"{each}/config"),
                PathPattern(f"{each}/commondir"),
                PathPattern(f"{each}/hooks", "**"),
            )
    for module in _submodule_folders(f"{folders[-1]}/modules"):
        yield from (
            PathPattern(f"{module}/config"),
            PathPattern(f"{module}/commondir"),
            PathPattern(f"{module}/hooks", "**"),
        )
    settings = [f"{folder}/config" for folder in folders]
    settings += [f"{home}/.gitconfig", f"{home}/.config/git/config"] if home else []
    for path in dict.fromkeys(settings):
        text = os.fsdecode(read_head(resolve_links(path)[0], 1 << 16))
        for key, value in re.findall(r'(?im)^[ \t]*(hookspath|path)[ \t]*=[ \t]*"?([^\0"#;\r\n]+)', text)[
            :32
        ]:
            is_hooks = key.lower() == "hookspath"
            target = absolute(value.strip(), workspace if is_hooks else os.path.dirname(path), home)
            if target and target not in ("/", "/dev/null", workspace):
                yield PathPattern(resolve_links(target)[0], "**" if is_hooks else "")


def _submodule_folders(modules: str) -> Iterator[str]:
    """Those directly in `modules` are covered by a pattern; a submodule at lib/x is deeper."""
    for folder, children, files in islice(os.walk(modules), 2000):
        children.sort()
        if "HEAD" in files:
            children[:] = [child for child in children if child == "modules"]
            if os.path.dirname(folder) != modules:
                yield folder


def _wild_folders_above(place: PathPattern) -> Iterator[Glob]:
    names = place.rest.removesuffix("/**").split("/")
    for end in range(1, len(names)):
        if names[end - 1] != "**":
            yield PathPattern(place.base, "/".join(names[:end])).glob


def folders_above(place: PathPattern) -> list[str]:
    names = place.base.strip("/").split("/")
    count = len(names) + (place.rest not in ("", "**"))
    return ["/" + "/".join(names[:end]) for end in range(1, count) if names[0]]


class DenyRules:
    """Collects deny rules, with exemptions cut out, and the guards on the folders above them."""

    def __init__(
        self, grants: Sequence[FileRule], exemptions: Sequence[Exemption], creatable: Sequence[str]
    ) -> None:
        self._writable = [rule.glob for rule in grants if "w" in rule.modes]
        self._writable_matcher = globs.Matcher(self._writable)
        self._exemptions = exemptions
        self._creatable = [hole for folder in creatable for hole in PathPattern(folder).holes]
        self._guarded: set[Glob] = set()
        self.rules: list[FileRule] = []

    def _holes(self, glob: Glob, origin: Origin, *, writing: bool, hiding: bool) -> list[Exclusion]:
        # A runtime's own folder is no place for a .env file or a git hook either.
        at_any_depth = glob[1:2] == (globs.ANY_DIRECTORIES,)
        return [
            hole
            for each in self._exemptions
            if origin.kind == "protection" and not (at_any_depth and each.origin.kind == "runtime")
            if (each.writable or not writing) and (each.secrets or not hiding)
            for hole in PathPattern(each.path, "**" if each.tree else "").holes
        ]

    def deny(self, glob: Glob, origin: Origin, *, hides: bool) -> None:
        writes = globs.subtract(glob, self._holes(glob, origin, writing=True, hiding=hides))
        reads = globs.subtract(glob, self._holes(glob, origin, writing=False, hiding=True)) if hides else []
        parts = (
            [(DENY_READ + DENY_WRITE, writes)]
            if reads == writes
            else [(DENY_READ, reads), (DENY_WRITE, writes)]
        )
        self.rules += (FileRule(False, modes, each, origin) for modes, found in parts for each in found)

    def guard(self, folder: Glob, origin: Origin, *, hides: bool) -> None:
        if folder not in self._guarded:
            self._guarded.add(folder)
            holes = self._holes(folder, origin, writing=True, hiding=hides) + self._creatable
            origin = origin._replace(detail=f"a folder above {origin.detail}")
            self.rules += (
                FileRule(False, DENY_WRITE, each, origin) for each in globs.subtract(folder, holes)
            )

    def is_writable(self, folder: str) -> bool:
        return bool(self._writable_matcher.matches(folder) or self._writable_matcher.matches(folder + "/"))

    def guard_above(self, place: PathPattern, origin: Origin, *, hides: bool) -> None:
        """Moving a folder would carry its contents out from under their rule."""
        for folder in filter(self.is_writable, folders_above(place)):
            self.guard(PathPattern(folder).glob, origin, hides=hides)
        inside = Exclusion(place.base.rstrip("/") + "/", tree=True)
        for glob in _wild_folders_above(place):
            if any(globs.reaches(writable, inside) for writable in self._writable):
                self.guard(glob, origin, hides=hides)

    def deny_place(self, place: PathPattern, origin: Origin, *, hides: bool) -> None:
        self.deny(place.with_contents, origin, hides=hides)
        self.guard_above(place, origin, hides=hides)

    def protect(
        self, protection: Protection, workspace: str, home: str | None, *, listing: bool = True
    ) -> None:
        origin, hides = protection.origin, protection.hides
        for glob in covered(protection, workspace, home):
            self.deny(glob, origin, hides=hides)
        for pattern in protection.folders:
            self.guard(PathPattern("/", pattern[1:], braces=True).glob, origin, hides=hides)
        other_homes = [each for each in _HOMES if self._can_write_in(each.rstrip("/*"), but=home)]
        for pattern, place in _own_places(protection, workspace, home):
            if protection.but_not and place.rest:
                continue
            for linked in _linked_places(place, listing=listing):
                self.deny(linked.with_contents if linked.is_tree else linked.top, origin, hides=hides)
                self.guard_above(linked, origin, hides=hides)
            # A path that is protected at any depth stays so wherever it is moved.
            if not pattern.startswith("/**/"):
                self.guard_above(place, origin, hides=hides)
            for each in other_homes if pattern[0] == "~" else ():
                self.guard_above(expand_pattern(each + pattern[1:], workspace, None), origin, hides=hides)

    def _can_write_in(self, folder: str, *, but: str | None) -> bool:
        others = (
            glob for glob in self._writable if not (but and globs.fixed_start(glob).startswith(f"{but}/"))
        )
        return any(globs.reaches(glob, Exclusion(f"{folder}/", tree=True)) for glob in others)
