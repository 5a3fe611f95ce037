"""Expands a manifest's path patterns for this host, and follows only the links that can be trusted."""

import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from itertools import product
from typing import NamedTuple

from fencekernel.model.paths import normalise
from fencekernel.policy import globs
from fencekernel.policy.globs import Exclusion, Glob

SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
_MAX_LINKS = 40
MAX_WILDCARDS = 12


class PatternError(ValueError):
    """An unusable pattern. Its arguments are the problem and the fix."""


class PathPattern(NamedTuple):
    """An absolute pattern, split into a `base` without wildcards and the `rest` below it."""

    base: str
    rest: str = ""
    braces: bool = False

    def __str__(self) -> str:
        return f"{self.base.rstrip('/')}/{self.rest}" if self.rest else self.base

    @property
    def example(self) -> str:
        """One path that matches."""
        return re.sub(r"\*+|\?", "x", str(self))

    @property
    def is_tree(self) -> bool:
        return self.rest == "**" or self.rest.endswith("/**")

    @property
    def top(self) -> Glob:
        """The pattern without a final `/**`."""
        rest = f"/{self.rest}".removesuffix("/**") if self.rest else ""
        return globs.literal(self.base.rstrip("/")) + globs.parse(rest, braces=self.braces)

    @property
    def glob(self) -> Glob:
        """What a grant covers: the files and directories that match, and the directory of a `/**`."""
        if self.is_tree:
            return (*self.top, globs.SLASH, globs.Either(((), (globs.Wildcard.PATH,))))
        return (*self.top, globs.MAYBE_DIRECTORY) if self.top else (globs.SLASH,)

    @property
    def with_contents(self) -> Glob:
        """What a denial covers: whatever matches, and all below it."""
        return (*self.top, globs.ITSELF_AND_BELOW) if self.top else self._replace(rest="**").glob

    @property
    def files(self) -> Glob:
        """Like `glob`, but only a pattern that ends in `/**` matches a directory."""
        return self.glob if self.is_tree else self.top

    @property
    def exclusions(self) -> list[Exclusion]:
        return [Exclusion(self.base), Exclusion(self.base.rstrip("/") + "/", self.is_tree)]


def expand_pattern(pattern: str, workspace: str, home: str | None, *, braces: bool = False) -> PathPattern:
    """Make a pattern absolute. The workspace and the home are literal: a `*` in them is no wildcard."""
    head, _, tail = pattern.partition("/")
    if head == "~" or head in ("${home}", "${HOME}", "$HOME"):
        if home is None:
            raise PatternError("it starts at the home folder, which is not known", "pass --home")
        base = home
    elif head.startswith("~"):
        raise PatternError("another user's home cannot be written with ~", "write the whole path")
    elif head in ("", "${workspace}"):
        base = workspace if head else "/"
    else:
        base, tail = workspace, pattern
    fixed, rest = _split_pattern(tail, is_folder=pattern.endswith("/") and pattern != "/", braces=braces)
    return PathPattern(normalise("/".join((base, *fixed))), rest, braces)


@lru_cache(maxsize=2048)
def _split_pattern(tail: str, *, is_folder: bool, braces: bool) -> tuple[tuple[str, ...], str]:
    """Return the names before a relative pattern's first wildcard, and the rest of it."""
    if variable := re.search(r"\$\{[^}]{0,40}\}?", tail):
        raise PatternError(f"{variable[0]} is not supported", "a path may start with ${workspace}/ or ~/")
    if len(re.findall(r"\*+", tail)) > MAX_WILDCARDS:
        raise PatternError(f"it has more than {MAX_WILDCARDS} wildcards", "simplify it")
    names = [re.sub(r"\*{3,}", "**", name) for name in tail.split("/") if name not in ("", ".")]
    if is_folder and names[-1:] != ["**"]:
        names.append("**")
    wild = (index for index, name in enumerate(names) if globs.has_wildcard(name) or (braces and "{" in name))
    fixed = next(wild, len(names))
    if ".." in names[fixed:]:
        raise PatternError("it has .. after a wildcard", "write the path without it")
    # `**/**` means the same as `**`.
    rest = [names[index] for index in range(fixed, len(names)) if names[index : index + 2] != ["**", "**"]]
    return tuple(names[:fixed]), "/".join(rest)


@lru_cache(maxsize=1024)
def expand_braces(pattern: str) -> tuple[str, ...]:
    parts = (
        part[1:-1].split(",") if part[:1] == "{" else [part]
        for part in re.split(r"(?<!\$)(\{[^{}]*\})", pattern)
    )
    return tuple("".join(choice) for choice in product(*parts))


def moved_places(pattern: str, moved: Mapping[str, str]) -> list[PathPattern]:
    """Return where a built-in pattern's paths are, if they are in an agent's moved folder."""
    found = []
    for path in expand_braces(pattern) if moved else ():
        for usual, start in moved.items():
            if f"{path}/".startswith(f"~/{usual}"):
                folder, name = os.path.split(start)
                found.append(expand_pattern(f"./{name}{path[len(usual) + 2 :]}".rstrip("/"), folder, None))
    return found


def _read_link(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None


_link_reader = ContextVar[Callable[[str], str | None]]("link_reader", default=_read_link)


@contextmanager
def reading_links_once() -> Iterator[None]:
    """Remember each link for the length of the block. Resolving a manifest asks for the same ones often."""
    token = _link_reader.set(cache(_read_link))
    try:
        yield
    finally:
        _link_reader.reset(token)


def resolve_links(path: str, distrusted: Callable[[str], bool] = lambda _: False) -> tuple[str, str | None]:
    """Resolve the links in `path`. At a distrusted link, stop following, and return that link too."""
    done, todo, links, read_link = "", path.split("/")[::-1], 0, _link_reader.get()
    while todo:
        name = todo.pop()
        if name in ("", ".", ".."):
            done = done.rpartition("/")[0] if name == ".." else done
            continue
        here = f"{done}/{name}"
        # /proc/self would be this process, not the agent.
        if (target := None if done == "/proc" else read_link(here)) is None:
            done = here
            continue
        links += 1
        if links > _MAX_LINKS or distrusted(here):
            return normalise("/".join((here, *(name for name in reversed(todo) if name != "..")))), here
        done = "" if target.startswith("/") else done
        todo += target.split("/")[::-1]
    return done or "/", None


def links_on_the_way(path: str) -> list[str]:
    """Return the real location of each link that resolving `path` follows."""
    links: list[str] = []

    def note(link: str) -> bool:
        links.append(link)
        return False

    resolve_links(path, note)
    return links


class LinkedPaths:
    """Says which of many normalised paths have a link on the way. Each folder is looked at once."""

    def __init__(self) -> None:
        # None for a path that is missing, so that nothing inside it can be a link.
        self._known: dict[str, bool | None] = {"": False}

    def __contains__(self, path: str) -> bool:
        folder, unknown = path, []
        while folder not in self._known:
            unknown.append(folder)
            folder = folder.rpartition("/")[0]
        found = self._known[folder]
        for each in reversed(unknown):
            if found is False:
                try:
                    found = stat.S_ISLNK(os.lstat(each).st_mode)
                except OSError:
                    found = None
            self._known[each] = found
        return bool(found)


def real_path(path: str) -> str:
    """Resolve every link in `path`, except /proc/self."""
    return resolve_links(path)[0]


def is_program(path: str) -> bool:
    try:
        mode = os.stat(path).st_mode
    except (OSError, ValueError):
        return False
    return stat.S_ISREG(mode) and bool(mode & 0o111)
