"""Grants programs, with the interpreters and runtime fragments that they need."""

import os
import re
import sys
from collections.abc import Callable

from fencekernel.model.paths import is_within
from fencekernel.policy import globs
from fencekernel.policy.model import EXECUTE, MAP, READ, WRITE, Exemption, FileRule, Origin, Policy
from fencekernel.policy.path_patterns import (
    SYSTEM_FOLDERS,
    PathPattern,
    expand_pattern,
    is_program,
    resolve_links,
)
from fencekernel.policy.runtimes import Runtime, all_runtimes, runtime_for
from fencekernel.system import data
from fencekernel.system.files import read_head

# A prefix that many programs share is no one program's own.
_SHARED_PREFIXES = ("/", "/usr", "/usr/local", "/opt", "/home", "/var", "/srv", "/tmp")


def _our_program(command: str) -> list[str]:
    """The hook may be installed from this very copy, which need not be on any search path."""
    path = f"{sys.prefix}/bin/{command}"
    return [path] if command == "fencekernel" and is_program(path) else []


class Programs:
    def __init__(self, policy: Policy, could_be_planted: Callable[[str], bool]) -> None:
        self._policy = policy
        self._could_be_planted = could_be_planted
        self._granted: dict[str, Origin] = {}
        # Each selected runtime, with the programs that selected it.
        self._selected: dict[str, list[str]] = {"base": []}
        self._named: set[str] = set()
        self.user_folders = [f"{policy.home}/.local/bin"] if policy.home else []

    def find(self, name: str) -> list[str]:
        """Look in the usual places, all of them: the agent's PATH is not known yet."""
        inherited = [folder for folder in os.environ.get("PATH", "").split(":") if folder.startswith("/")]
        usual = [f"{folder}/{name}" for folder in (*self.user_folders, *SYSTEM_FOLDERS)]
        found = [path for path in usual if is_program(path)]
        others = [path for folder in inherited if is_program(path := f"{folder}/{name}")]
        for candidates in (found, others[:1]):
            if safe := [path for path in candidates if not self._could_be_planted(path)]:
                return safe
        return found[:1]

    def grant_command(self, name: str, origin: Origin) -> bool:
        found = self.find(name)
        for path in found:
            self.grant(path, origin)
        return bool(found)

    def grant(self, path: str, origin: Origin, *, modes: str = EXECUTE) -> None:
        real, link = resolve_links(path, self._could_be_planted)
        if link:
            real = resolve_links(path)[0]
            if not self._is_same_program(path, real):
                self._policy.warn(
                    "untrusted-link",
                    origin,
                    f"{link} is a link that the agent could have written, so it is not followed. Name "
                    "the program itself",
                )
                return
        if real in self._granted:
            return
        if modes == EXECUTE:
            self._granted[real] = origin
        # The link's own name lets a log from another host, where it leads elsewhere, be judged too.
        alias = os.path.dirname(path) in ("/usr/bin", "/usr/sbin") and path != real
        for name in (real, path) if alias else (real,):
            self._policy.rules.append(FileRule(True, modes, globs.literal(name), origin))
        runtime = runtime_for(real) or runtime_for(path)
        if runtime and not (runtime.agent and modes != EXECUTE):
            self.select(runtime, real)
        self._grant_interpreter(real, origin)

    def _is_same_program(self, link: str, real: str) -> bool:
        """A venv's `python` is a link, and leads to a Python. One that leads to `curl` is a trap."""
        if not is_program(real):
            return False
        named, found = runtime_for(link), runtime_for(real)
        # npm links each package's commands into node_modules/.bin.
        modules = link.rpartition("/node_modules/.bin/")[0]
        if modules and is_within(real, f"{modules}/node_modules"):
            return found in (None, named)
        return (
            named is not None
            and named is found
            and (named.name in ("python", "node") or self._could_be_planted(real))
        )

    def _grant_interpreter(self, script: str, origin: Origin) -> None:
        head = read_head(script, 256)
        words = os.fsdecode(head[2:].partition(b"\n")[0]).split() if head.startswith(b"#!") else []
        if not words or not words[0].startswith("/") or "\0" in "".join(words):
            return
        through_env = os.path.basename(words[0]) == "env"
        command = (
            next((word for word in words[1:] if word[0] != "-" and "=" not in word), "")
            if through_env
            else ""
        )
        runtime = runtime_for(f"/{command}" if through_env else words[0])
        interpreter = resolve_links(words[0])[0]
        is_binary = read_head(interpreter, 4) == b"\x7fELF" and is_program(interpreter)
        if not is_binary or (self._could_be_planted(script) and (runtime is None or runtime.agent)):
            self._policy.warn(
                "missing-program",
                origin,
                f"the interpreter of {script} is not granted. Add it to process.execute",
            )
            return
        # The kernel maps a script's interpreter without executing it, so it need not become a command.
        self.grant(words[0], origin, modes=READ + MAP)
        if command and "/" not in command:
            self.grant_command(command, origin)

    def grant_venv(self, program: str, origin: Origin) -> None:
        """A venv is known by its pyvenv.cfg, whose text is not trusted and so not read."""
        root = resolve_links(os.path.dirname(os.path.dirname(program)), self._could_be_planted)[0]
        if os.path.isfile(f"{root}/pyvenv.cfg"):
            self.user_folders.insert(0, f"{root}/bin")
            for place, modes in (
                (PathPattern(root), READ),
                (PathPattern(f"{root}/pyvenv.cfg"), READ),
                (PathPattern(root, "{bin,lib,lib64}/**", braces=True), READ),
                (PathPattern(root, "{lib,lib64}/**", braces=True), MAP),
            ):
                self._policy.rules.append(FileRule(True, modes, place.glob, origin))

    def select(self, runtime: Runtime, program: str | None = None) -> None:
        self._selected.setdefault(runtime.name, []).extend([program] if program else [])
        if runtime.agent:
            self.name(runtime)

    def name(self, runtime: Runtime) -> None:
        """Grant a runtime with its commands."""
        if runtime.name in self._named:
            return
        self._named.add(runtime.name)
        self._selected.setdefault(runtime.name, [])
        origin = Origin("runtime", runtime.name, "its commands")
        for included in runtime.includes:
            self.name(all_runtimes()[included])
        for command in runtime.commands:
            # An agent that --binary has placed needs no second copy from the search path.
            if not (self._selected[runtime.name] and runtime.agent and runtime_for(f"/{command}") is runtime):
                for path in self.find(command) + _our_program(command):
                    if not self._could_be_planted(path):
                        self.grant(path, origin)

    def finish(self) -> None:
        """Add the fragments of the selected runtimes."""
        policy = self._policy
        if policy.network:
            self._selected["network"] = []
        for name, programs in sorted(self._selected.items()):
            runtime = all_runtimes()[name]
            origin = Origin("runtime", name, runtime.summary)
            policy.runtimes.append(name)
            kinds = (
                (runtime.read, READ),
                (runtime.write, WRITE),
                (runtime.map, MAP),
                (runtime.execute, EXECUTE),
            )
            for patterns, modes in kinds:
                for place in (place for pattern in patterns for place in self._places(pattern, programs)):
                    glob = place.glob if place.is_tree else place.top
                    is_device = place.base.startswith("/dev") and place.base != "/dev/shm"
                    policy.rules.append(
                        FileRule(True, "rw" if is_device and modes == WRITE else modes, glob, origin)
                    )
            for place in (place for pattern in runtime.exempt for place in self._places(pattern, programs)):
                policy.exemptions.append(Exemption(place.base, place.is_tree, True, Origin("runtime", name)))
            for place in (place for pattern in runtime.state for place in self._places(pattern, programs)):
                if not os.path.lexists(place.base):
                    policy.missing_folders.append(place.base)
            if name in self._named and runtime.selected_by and not programs and name != "hook":
                policy.warn(
                    "missing-program",
                    origin,
                    "its program was not found. Pass it as --binary, or add its path to process.execute",
                )

    def _places(self, pattern: str, programs: list[str]) -> list[PathPattern]:
        policy = self._policy
        anchor = re.match(r"\$\{(prefix|package)\}/", pattern)
        if anchor:
            roots = [root for program in programs if (root := self._root(anchor[1], program))]
            found = [
                expand_pattern(pattern[anchor.end() :], root, None, braces=True)
                for root in dict.fromkeys(roots)
            ]
        elif pattern == "${fencekernel}/**":
            found = [PathPattern(os.fspath(folder), "**") for folder in data.own_folders()]
        elif pattern.startswith("~") and policy.home is None:
            found = []
        else:
            found = [expand_pattern(pattern, policy.workspace, policy.home, braces=True)]
        return [place._replace(base=resolve_links(place.base, self._could_be_planted)[0]) for place in found]

    def _root(self, anchor: str, program: str) -> str | None:
        if anchor == "package":
            package = re.match(r".*?/node_modules/(?:@[^/]+/)?[^/]+(?=/)", program)
            return package[0] if package else None
        prefix = os.path.dirname(os.path.dirname(program))
        return None if prefix in (*_SHARED_PREFIXES, self._policy.home, self._policy.workspace) else prefix

    def warn_of_writable(self, is_writable: Callable[[str], bool]) -> None:
        for path, origin in self._granted.items():
            if is_writable(path):
                self._policy.warn(
                    "writable-program",
                    origin,
                    f"{path} can be both written and run, so the agent can put any program there",
                )
