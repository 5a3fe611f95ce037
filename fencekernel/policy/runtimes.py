"""Loads the runtimes from `profiles/runtimes/`."""

import re
from functools import cache
from typing import NamedTuple

from fencekernel.system import data


class Runtime(NamedTuple):
    """The grants that a program needs before it does any work."""

    name: str
    summary: str
    # A regular expression for the paths of the programs that select this runtime.
    selected_by: str = ""
    # Granted only when `runtimes` names it, or another runtime includes it.
    commands: tuple[str, ...] = ()
    includes: tuple[str, ...] = ()
    # Patterns. ${prefix} is the folder above the program's own, ${package} its npm package, and
    # ${fencekernel} our own code and data.
    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    map: tuple[str, ...] = ()
    execute: tuple[str, ...] = ()
    # Protected paths that it cannot work without.
    exempt: tuple[str, ...] = ()
    # Folders that it makes on its first run.
    state: tuple[str, ...] = ()
    domains: tuple[str, ...] = ()
    # Variables that `run` passes on to it; a final * stands for any ending.
    variables: tuple[str, ...] = ()
    # It cannot sign in without one of these variables or files. The first is the one to suggest.
    needs_one_of: tuple[str, ...] = ()
    # How to turn off its own sandbox, which needs a user namespace.
    own_sandbox: str = ""
    # A regular expression for the files whose denial reveals that sandbox, besides bwrap.
    own_sandbox_files: str = ""
    agent: bool = False


@cache
def all_runtimes() -> dict[str, Runtime]:
    paths = sorted((data.folder("profiles") / "runtimes").glob("*.yaml"))
    return {path.stem: Runtime(path.stem, **data.with_tuples(data.load(path))) for path in paths}


def nameable() -> list[str]:
    """Return the runtimes that a manifest may list."""
    return [name for name, runtime in all_runtimes().items() if runtime.commands]


def runtime_for(program: str) -> Runtime | None:
    selectable = (runtime for runtime in all_runtimes().values() if runtime.selected_by)
    return next((runtime for runtime in selectable if re.search(runtime.selected_by, program)), None)
