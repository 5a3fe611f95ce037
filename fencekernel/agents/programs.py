"""Names and classifies common programs, using `rules/programs.yaml`."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

from fencekernel.system import data

_INLINE_CODE = re.compile(r"-[a-zA-Z]{0,6}c|-[ep]|--eval|--?")


@cache
def _table() -> Any:
    return data.load(data.folder("rules") / "programs.yaml")


@cache
def program_list(kind: str) -> frozenset[str]:
    return frozenset(_table()[kind])


def program_kinds() -> list[str]:
    """Return the names of that file's lists of programs."""
    return [kind for kind, entries in _table().items() if isinstance(entries, list)]


@lru_cache(maxsize=1024)
def kinds_of(names: frozenset[str]) -> frozenset[str]:
    """Return the lists of that file, such as "shells", that have one of these programs."""
    return frozenset(kind for kind in program_kinds() if not names.isdisjoint(program_list(kind)))


@cache
def secret_printing_commands() -> list[tuple[re.Pattern[str], tuple[str, ...]]]:
    """Return a pattern for each command that prints a secret, with the domains that the secret is for."""
    return [(re.compile(pattern), tuple(domains)) for pattern, domains in _table()["prints_a_secret"].items()]


@cache
def programs_that_own(protection: str) -> frozenset[str]:
    return frozenset(_table()["owners"].get(protection, ()))


@lru_cache(maxsize=4096)
def base_name(path: str | None) -> str:
    """Return a program's name without its folder or version: /usr/bin/python3.11 is python."""
    name = (path or "").removesuffix(" (deleted)").rpartition("/")[2]
    if name in ("nc.openbsd", "nc.traditional", "socat1"):
        return name.partition(".")[0].rstrip("1")
    versioned = re.fullmatch(
        r"(?:\w+-linux-gnu\w*-)?(?:(python|pip|perl|ruby|php|lua)[\d.]*t?|(.+?)(?:-\d{1,2})?)", name[:64]
    )
    return versioned[1] or versioned[2] if versioned else name


def script_of(exe: str | None, argv: Sequence[str]) -> str | None:
    """Return the script or module that a shell or an interpreter was given, if it was given one."""
    if not is_one_of(exe, "shells", "interpreters"):
        return None
    for previous, word in pairwise(argv[:8]):
        if _INLINE_CODE.fullmatch(word):
            return None
        if not word.startswith("-") and previous not in ("-W", "-X", "-o", "-r"):
            return word
    return None


def program_names(exe: str | None, argv: Sequence[str]) -> frozenset[str]:
    """Return what a person would call the process: `npm`, where the kernel says `node`."""
    return _names(exe, script_of(exe, argv))


@lru_cache(maxsize=1024)
def _names(exe: str | None, script: str | None) -> frozenset[str]:
    return frozenset((base_name(exe), re.sub(r"(?:-cli)?\.[cm]?js$|\.py$", "", base_name(script)))) - {""}


@lru_cache(maxsize=4096)
def is_one_of(exe: str | None, *kinds: str) -> bool:
    """Return whether a program is on one of the lists of that file, such as "shells"."""
    return any(base_name(exe) in program_list(kind) for kind in kinds)
