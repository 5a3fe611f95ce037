"""Parses globs into tokens, matches paths against them, and subtracts paths from them.

As in AppArmor, a glob works on bytes, and a directory's path ends in a slash.
"""

import os
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple, TypeAlias

SLASH = ord("/")


class Wildcard(Enum):
    """Any number of bytes."""

    NAME = "*"
    PATH = "**"
    # Globs are hashed at every step of a match, and Enum's own hash is slow.
    __hash__ = object.__hash__


class AnyBut(NamedTuple):
    """Any one byte that is not in `excluded`."""

    excluded: frozenset[int]


class Either(NamedTuple):
    """Any one of several globs."""

    options: tuple["Glob", ...]


Token: TypeAlias = int | Wildcard | AnyBut | Either
Glob: TypeAlias = tuple[Token, ...]

ONE = AnyBut(frozenset({SLASH}))
ANY_DIRECTORIES = Either(((), (Wildcard.PATH, SLASH)))
MAYBE_DIRECTORY = Either(((), (SLASH,)))
BELOW: Glob = (SLASH, ONE, Wildcard.PATH)
ITSELF_AND_BELOW = Either(((), (SLASH,), BELOW))


def literal(text: str) -> Glob:
    return tuple(os.fsencode(text))


def has_wildcard(text: str) -> bool:
    return "*" in text or "?" in text


@lru_cache(maxsize=4096)
def parse(text: str, *, braces: bool = False) -> Glob:
    """Parse `*`, `**` and `?`. Only our own data files may also use `{a,b}`, which does not nest."""
    tokens: list[Token] = []
    position = 0
    for match in re.finditer(r"\*{2,}/?|[*?]" + (r"|\{[^{}]*\}" if braces else ""), text):
        tokens += literal(text[position : match.start()])
        position, found = match.end(), match[0]
        starts_name = match.start() == 0 or text[match.start() - 1] == "/"
        if found[0] == "{":
            tokens += either(parse(option) for option in found[1:-1].split(","))
        elif found == "?":
            tokens.append(ONE)
        elif found[-1] == "/":
            tokens += [ANY_DIRECTORIES] if starts_name else [Wildcard.PATH, SLASH]
        else:
            # A whole name is never empty, so `dir/*` does not match `dir/`.
            if starts_name and text[position : position + 1] in ("", "/"):
                tokens.append(ONE)
            tokens.append(Wildcard.NAME if found == "*" else Wildcard.PATH)
    return (*tokens, *literal(text[position:]))


def either(options: Iterable[Glob]) -> Glob:
    unique = tuple(dict.fromkeys(options))
    return unique[0] if len(unique) == 1 else (Either(unique),)


def _fixed_bytes(glob: Glob) -> bytes:
    return bytes(takewhile(int.__instancecheck__, glob))  # type: ignore[arg-type]


def fixed_start(glob: Glob) -> str:
    """Return the text that every match begins with."""
    return os.fsdecode(_fixed_bytes(glob))


def starts(glob: Glob) -> list[str]:
    """Return prefixes, one of which begins every match. Choices before the first wildcard are expanded."""
    found: list[str] = []
    pending = [glob]
    while pending:
        current = pending.pop()
        end = len(os.fsencode(start := fixed_start(current)))
        choice = current[end] if end < len(current) else None
        if isinstance(choice, Either) and len(found) + len(pending) < 16:
            pending += [(*current[:end], *option, *current[end + 1 :]) for option in choice.options]
        else:
            found.append(start)
    return found


def _steps(glob: Glob) -> Iterator[tuple[int | AnyBut | None, Glob]]:
    """Yield each byte that can come first, with what must follow it. None stands for the end."""
    if not glob:
        yield None, ()
        return
    first, rest = glob[0], glob[1:]
    if isinstance(first, Either):
        for option in first.options:
            yield from _steps(option + rest)
    elif isinstance(first, Wildcard):
        yield ONE if first is Wildcard.NAME else AnyBut(frozenset()), glob
        yield from _steps(rest)
    else:
        yield first, rest


@lru_cache(maxsize=8192)
def _cached_steps(glob: Glob) -> tuple[tuple[int | AnyBut | None, Glob], ...]:
    """`_steps`, for matchers. A glob that starts with a wildcard is in nearly every state of each."""
    return tuple(_steps(glob))


def _accepts(step: int | AnyBut | None, byte: int) -> bool:
    return byte not in step.excluded if isinstance(step, AnyBut) else step == byte


class _State:
    """A state of the automaton: what remains of each glob that can still match."""

    __slots__ = ("after_any", "after_byte", "matches", "next", "read")

    def __init__(self, read: bytes | None, members: frozenset[tuple[int, Glob]]) -> None:
        # The path so far, for as long as it is within the fixed start of some glob.
        self.read = read
        # What remains after one particular byte, and after any byte but some.
        self.after_byte: dict[int, list[tuple[int, Glob]]] = defaultdict(list)
        self.after_any: dict[frozenset[int], list[tuple[int, Glob]]] = defaultdict(list)
        self.next: dict[int, _State] = {}
        ended = set()
        for index, glob in members:
            # Most steps are a plain byte, which is worth the short cut.
            if glob and type(first := glob[0]) is int:
                self.after_byte[first].append((index, glob[1:]))
                continue
            for step, rest in _cached_steps(glob):
                if step is None:
                    ended.add(index)
                elif isinstance(step, int):
                    self.after_byte[step].append((index, rest))
                else:
                    self.after_any[step.excluded].append((index, rest))
        self.matches = tuple(sorted(ended))


class Matcher:
    """Matches a path against many globs at once, in time linear in the path, whatever the globs.

    A glob joins the automaton only when a path has got through its fixed start, which most never do.
    """

    _MAX_STATES, _MAX_FOLDERS = 20_000, 1024

    def __init__(self, globs: Sequence[Glob]) -> None:
        self._waiting: dict[bytes, list[tuple[int, Glob]]] = defaultdict(list)
        for index, glob in enumerate(globs):
            start = _fixed_bytes(glob)
            self._waiting[start].append((index, glob[len(start) :]))
        self._starts = sorted(self._waiting)
        self._reset()

    def _reset(self) -> None:
        self._states: dict[tuple[bytes | None, frozenset[tuple[int, Glob]]], _State] = {}
        self._start = _State(b"", frozenset(self._waiting.get(b"", ())))
        self._after_folder: dict[str, _State] = {}

    def matches(self, path: str) -> tuple[int, ...]:
        """Return the indices of the globs that match."""
        if len(self._states) > self._MAX_STATES:
            self._reset()
        folder, slash, name = path.rpartition("/")
        if (state := self._after_folder.get(folder + slash)) is None:
            if len(self._after_folder) >= self._MAX_FOLDERS:
                self._after_folder.clear()
            state = self._after_folder[folder + slash] = self._read(self._start, folder + slash)
        return self._read(state, name).matches

    def _read(self, state: _State, text: str) -> _State:
        for byte in text.encode("utf-8", "surrogateescape"):
            state = state.next.get(byte) or self._advance(state, byte)
        return state

    def _advance(self, state: _State, byte: int) -> _State:
        more = [rests for excluded, rests in state.after_any.items() if byte not in excluded]
        read = None
        if state.read is not None:
            longer = state.read + bytes([byte])
            more.append(self._waiting.get(longer, []))
            later = bisect_right(self._starts, longer)
            read = longer if later < len(self._starts) and self._starts[later].startswith(longer) else None
        key = read, frozenset(state.after_byte.get(byte, ())).union(*more)
        if (following := self._states.get(key)) is None:
            following = self._states[key] = _State(*key)
        state.next[byte] = following
        return following


class Exclusion(NamedTuple):
    """What to subtract from a glob: one path or, with `tree`, every path that starts with it."""

    path: str
    tree: bool = False


def reaches(glob: Glob, exclusion: Exclusion) -> bool:
    """Return whether `glob` matches anything in `exclusion`."""
    remainders, path = {glob}, os.fsencode(exclusion.path)
    # Most globs differ from the path within their fixed start.
    start = _fixed_bytes(glob)
    if not (path.startswith(start) or start.startswith(path)):
        return False
    for byte in path:
        remainders = {rest for tail in remainders for step, rest in _steps(tail) if _accepts(step, byte)}
        if not remainders:
            return False
    return exclusion.tree or any(step is None for tail in remainders for step, _ in _steps(tail))


def subtract(glob: Glob, exclusions: Iterable[Exclusion]) -> list[Glob]:
    """Return globs that together match what `glob` does, except `exclusions`.

    In AppArmor a deny rule beats every allow rule, so an exception has to be cut out of the pattern itself.
    This follows each excluded path byte by byte, and at each byte keeps the branches that leave it.
    """
    reached = [(os.fsencode(part.path), part.tree) for part in exclusions if reaches(glob, part)]
    if not reached:
        return [glob]
    kept: list[Glob] = []
    pending = [(b"", [glob], reached)]
    while pending:
        prefix, remainders, ahead = pending.pop()
        if (prefix, True) in ahead:
            continue
        steps = list(dict.fromkeys(step for tail in remainders for step in _steps(tail)))
        next_bytes = frozenset(path[len(prefix)] for path, _ in ahead if path != prefix)
        branches: list[Glob] = []
        for step, rest in steps:
            if isinstance(step, AnyBut):
                branches.append((AnyBut(step.excluded | next_bytes), *rest))
            elif step is None:
                if (prefix, False) not in ahead:
                    branches.append(())
            elif step not in next_bytes:
                branches.append((step, *rest))
        if branches:
            kept.append((*prefix, *either(branches)))
        for byte in sorted(next_bytes, reverse=True):
            longer = prefix + bytes([byte])
            rests = list(dict.fromkeys(rest for step, rest in steps if _accepts(step, byte)))
            pending.append((longer, rests, [pair for pair in ahead if pair[0].startswith(longer)]))
    return kept
