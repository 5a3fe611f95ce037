"""Loads the built-in protections from `rules/protections.yaml`, and turns them into deny rules."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import chain
from typing import NamedTuple

from fencekernel.policy import globs
from fencekernel.policy.globs import Exclusion, Glob
from fencekernel.policy.model import DENY_READ, DENY_WRITE, Exemption, FileRule, Origin, PrivateTmp
from fencekernel.policy.path_patterns import (
    LinkedPaths,
    PathPattern,
    expand_braces,
    expand_pattern,
    links_on_the_way,
    moved_places,
    real_path,
)
from fencekernel.policy.private_tmp import outside_private
from fencekernel.system import data

_HOMES = ("/home/*", "/root")
_MAX_LINKS = 256
_NO_PRIVATE_TMP = PrivateTmp()


class Protection(NamedTuple):
    """A built-in denial of a group of paths."""

    name: str
    # `secret` and `process` can be neither read nor written; `runs-later` and `evidence` can be read.
    category: str
    summary: str
    paths: tuple[str, ...]
    but_not: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()
    supervised: tuple[str, ...] = ()
    unguarded: tuple[str, ...] = ()

    @property
    def hides(self) -> bool:
        return self.category in ("secret", "process")

    @property
    def origin(self) -> Origin:
        return Origin("protection", self.name, self.summary)

    def under_supervision(self) -> "Protection":
        """Return it with its `supervised` paths, if it has any, in place of those that hold at any depth."""
        if not self.supervised:
            return self
        anchored = (path for path in self.paths if not path.startswith("/**/"))
        return self._replace(paths=(*anchored, *self.supervised), folders=())


@cache
def built_in() -> list[Protection]:
    table = data.load(data.folder("rules") / "protections.yaml")["protections"]
    return [Protection(name, **data.with_tuples(entry)) for name, entry in table.items()]


def _in_every_home(pattern: str, workspace: str | None, home: str | None) -> Iterator[PathPattern]:
    """Expand a pattern, with `~` standing for every user's home."""
    head, _, rest = pattern.partition("/")
    if head == "~":
        if home:
            yield PathPattern(home, rest, braces=True)
        yield PathPattern("/", f"{{home/*,root}}/{rest}", braces=True)
    elif head != "${workspace}":
        yield PathPattern("/", rest, braces=True)
    elif workspace:
        yield PathPattern(workspace, rest, braces=True)


def covered(protection: Protection, workspace: str | None, home: str | None) -> Iterator[Glob]:
    """Yield the globs that a protection covers, without looking at the file system."""
    in_usual_place = re.fullmatch("/home/[^/]+|/root", home or "")
    for pattern in protection.paths:
        for place in _in_every_home(pattern, workspace, None if in_usual_place else home):
            if protection.but_not and pattern.endswith("*"):
                endings = globs.subtract((globs.Wildcard.NAME,), map(Exclusion, protection.but_not))
                yield place.top[:-1] + globs.either(endings)
            else:
                yield place.with_contents if place.is_tree else place.top


def _links_inside(place: PathPattern) -> list[str]:
    """Return the links in a protected folder of a home or a workspace."""
    in_system = place.base.startswith(("/etc", "/proc", "/var", "/usr", "/run", "/sys"))
    if place.rest != "**" or in_system:
        return []
    try:
        return sorted(entry.path for entry in os.scandir(place.base) if entry.is_symlink())[:_MAX_LINKS]
    except OSError:
        return []


def _link_targets(place: PathPattern, links: list[str]) -> Iterator[PathPattern]:
    """Yield where a path's links lead, as dotfile managers make them. The kernel checks the real path."""
    real = real_path(place.base)
    if real != place.base and not real.startswith("/dev/"):
        yield place._replace(base=real)
    for target in map(real_path, links):
        if not target.startswith(("/dev/", "/usr/", "/lib/", "/bin/", f"{real}/")) and os.path.isfile(target):
            yield PathPattern(target)


def _wildcard_folders_above(place: PathPattern) -> Iterator[Glob]:
    names = place.rest.removesuffix("/**").split("/")
    for end in range(1, len(names)):
        if names[end - 1] != "**":
            yield PathPattern(place.base, "/".join(names[:end])).glob


def folders_above(place: PathPattern) -> tuple[str, ...]:
    folder = place.base.rstrip("/")
    return _folders_down_to(folder.rpartition("/")[0] if place.rest in ("", "**") else folder)


@lru_cache(maxsize=512)
def _folders_down_to(folder: str) -> tuple[str, ...]:
    names = folder.split("/")
    return tuple("/".join(names[:end]) for end in range(2, len(names) + 1))


def _exempted(exemption: Exemption) -> list[Exclusion]:
    if exemption.is_prefix:
        return [Exclusion(exemption.path, tree=True)]
    return PathPattern(exemption.path, "**" if exemption.tree else "").exclusions


class DenyRules:
    """Collects deny rules, with exemptions cut out, and rules against moving the folders above them."""

    def __init__(
        self,
        grants: Sequence[FileRule],
        exemptions: Sequence[Exemption],
        creatable: Sequence[str],
        private_tmp: PrivateTmp = _NO_PRIVATE_TMP,
    ) -> None:
        self._private_tmp = private_tmp
        self._writable = [rule.glob for rule in grants if "w" in rule.modes]
        self._writable_matcher = globs.Matcher(self._writable)
        self._is_writable: dict[str, bool] = {}
        self._exemptions = exemptions
        self._creatable = [exclusion for folder in creatable for exclusion in PathPattern(folder).exclusions]
        self._linked = LinkedPaths()
        self._guarded: set[Glob] = set()
        # Where other users' homes are, if anything there is writable. It is worked out once.
        self._other_homes: list[str] | None = None
        self.rules: list[FileRule] = []

    def _exclusions(self, glob: Glob, origin: Origin, *, writing: bool, hiding: bool) -> list[Exclusion]:
        # A runtime's exemption does not lift what is protected at any depth, like .env files and git hooks.
        at_any_depth = glob[1:2] == (globs.ANY_DIRECTORIES,)
        return [
            exclusion
            for exemption in self._exemptions
            if origin.kind == "protection" and not (at_any_depth and exemption.origin.kind == "runtime")
            if (exemption.writable or not writing) and (exemption.secrets or not hiding)
            for exclusion in _exempted(exemption)
        ]

    def deny(self, glob: Glob, origin: Origin, *, hides: bool) -> None:
        denied = self._on_host(glob, origin)
        writes = globs.subtract(denied, self._exclusions(glob, origin, writing=True, hiding=hides))
        reads = []
        if hides:
            reads = globs.subtract(denied, self._exclusions(glob, origin, writing=False, hiding=True))
        if reads == writes:
            self._add(DENY_READ + DENY_WRITE, writes, origin)
        else:
            self._add(DENY_READ, reads, origin)
            self._add(DENY_WRITE, writes, origin)

    def _on_host(self, glob: Glob, origin: Origin) -> Glob:
        return outside_private(self._private_tmp, glob) if origin.kind == "protection" else glob

    def _add(self, modes: str, denied: list[Glob], origin: Origin) -> None:
        self.rules += (FileRule(False, modes, glob, origin) for glob in denied)

    def guard(self, folder: Glob, origin: Origin, *, hides: bool) -> None:
        if folder not in self._guarded:
            self._guarded.add(folder)
            exclusions = self._exclusions(folder, origin, writing=True, hiding=hides) + self._creatable
            origin = origin._replace(detail=f"a folder above {origin.detail}")
            self._add(DENY_WRITE, globs.subtract(self._on_host(folder, origin), exclusions), origin)

    def is_writable(self, folder: str) -> bool:
        if folder not in self._is_writable:
            matches = self._writable_matcher.matches
            self._is_writable[folder] = bool(matches(folder) or matches(folder + "/"))
        return self._is_writable[folder]

    def guard_above(self, place: PathPattern, origin: Origin, *, hides: bool) -> None:
        """Deny writing to the folders above `place`: moving one would take its files out of the rule."""
        for folder in filter(self.is_writable, folders_above(place)):
            self.guard(PathPattern(folder).glob, origin, hides=hides)
        if not (above := list(_wildcard_folders_above(place))):
            return
        inside = Exclusion(place.base.rstrip("/") + "/", tree=True)
        if any(globs.reaches(writable, inside) for writable in self._writable):
            for glob in above:
                self.guard(glob, origin, hides=hides)

    def guard_links(self, path: str, origin: Origin) -> None:
        """Deny replacing any link on the way to `path`, which would make it lead somewhere else."""
        for link in filter(self.is_writable, links_on_the_way(path)):
            self.deny(globs.literal(link), origin, hides=False)
            self.guard_above(PathPattern(link), origin, hides=False)

    def deny_place(self, place: PathPattern, origin: Origin, *, hides: bool) -> None:
        self.deny(place.with_contents, origin, hides=hides)
        self.guard_above(place, origin, hides=hides)

    def protect(
        self, protection: Protection, workspace: str, home: str | None, *, listing: bool, is_supervised: bool
    ) -> None:
        origin, hides = protection.origin, protection.hides
        everywhere = protection.under_supervision() if is_supervised else protection
        for glob in covered(everywhere, workspace, home):
            self.deny(glob, origin, hides=hides)
        for pattern in everywhere.folders:
            self.guard(PathPattern("/", pattern[1:], braces=True).glob, origin, hides=hides)
        if self._other_homes is None:
            self._other_homes = [
                other for other in _HOMES if self._can_write_in(other.rstrip("/*"), but=home)
            ]
        for pattern in chain.from_iterable(map(expand_braces, protection.paths)):
            if pattern.startswith("~") and not home:
                continue
            place = expand_pattern(pattern.removeprefix("/**/"), workspace, home)
            if protection.but_not and place.rest:
                continue
            if pattern.startswith(protection.unguarded):
                continue
            links = _links_inside(place) if listing else []
            # Few paths have a link, and there are hundreds of them at each launch.
            if links or place.base in self._linked:
                self._protect_through_links(place, links, origin, hides=hides)
            # A path that is protected at any depth stays so wherever it is moved.
            if not pattern.startswith("/**/"):
                self.guard_above(place, origin, hides=hides)
            if pattern.startswith("~"):
                for other in self._other_homes:
                    in_other = expand_pattern(other + pattern[1:], workspace, None)
                    self.guard_above(in_other, origin, hides=hides)

    def _protect_through_links(
        self, place: PathPattern, links: list[str], origin: Origin, *, hides: bool
    ) -> None:
        for path in (place.base, *links):
            self.guard_links(path, origin)
        for target in _link_targets(place, links):
            self.deny(target.with_contents if target.is_tree else target.top, origin, hides=hides)
            self.guard_above(target, origin, hides=hides)

    def protect_moved(self, protection: Protection, moved: Mapping[str, str]) -> None:
        for pattern in protection.paths:
            for place in moved_places(pattern, moved):
                self.deny_place(place, protection.origin, hides=protection.hides)

    def _can_write_in(self, folder: str, *, but: str | None) -> bool:
        others = (
            glob for glob in self._writable if not (but and globs.fixed_start(glob).startswith(f"{but}/"))
        )
        return any(globs.reaches(glob, Exclusion(f"{folder}/", tree=True)) for glob in others)
