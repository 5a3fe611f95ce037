"""Grants programs, with the interpreters and runtime fragments that they need."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from itertools import islice

from fencekernel.model.paths import is_within
from fencekernel.policy import globs
from fencekernel.policy.model import EXECUTE, MAP, READ, WRITE, Exemption, FileRule, Origin, Policy
from fencekernel.policy.path_patterns import (
    SYSTEM_FOLDERS,
    PathPattern,
    expand_braces,
    expand_pattern,
    is_program,
    moved_places,
    real_path,
    resolve_links,
)
from fencekernel.policy.runtimes import Runtime, all_runtimes, runtime_for
from fencekernel.policy.workspace_cache import is_harmless_settings_file
from fencekernel.system import data
from fencekernel.system.files import read_head

# Many programs share these prefixes, so ${prefix} never stands for one of them.
_SHARED_PREFIXES = ("/", "/usr", "/usr/local", "/opt", "/home", "/var", "/srv", "/tmp")


class Programs:
    """Adds programs to a policy. `could_be_planted` says whether the agent could have written a path."""

    def __init__(self, policy: Policy, could_be_planted: Callable[[str], bool] = lambda _: False) -> None:
        self._policy = policy
        self._could_be_planted = could_be_planted
        self.granted: dict[str, Origin] = {}
        # Each agent's program, with the path by which it was found.
        self.agents: dict[str, str] = {}
        # Each selected runtime, with the programs that selected it.
        self._selected: dict[str, list[str]] = {"base": []}
        self._named: set[str] = set()
        # A profile that lasts for one run need not wait for toolchains that are installed later.
        self.skips_missing = False
        # Where /bin is a link to /usr/bin, it has nothing more.
        self._system_folders = [path for path in SYSTEM_FOLDERS if real_path(path) != f"/usr{path}"]
        self._search_path = os.environ.get("PATH", "").split(":")
        self.user_folders = [f"{policy.home}/.local/bin"] if policy.home else []

    def find(self, name: str) -> list[str]:
        """Return a command's paths in all the usual folders, since the agent's PATH is not known yet."""
        usual = [f"{folder}/{name}" for folder in (*self.user_folders, *self._system_folders)]
        found = [path for path in usual if is_program(path)]
        inherited = (f"{folder}/{name}" for folder in self._search_path if folder.startswith("/"))
        for candidates in (found, islice(filter(is_program, inherited), 1)):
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
            real = real_path(path)
            if not self._is_same_program(path, real):
                message = f"{link} is a link that the agent could have written, so it is not followed"
                self._policy.warn("untrusted-link", origin, f"{message}. Name the program itself")
                return
        if real in self.granted:
            return
        if modes == EXECUTE:
            self.granted[real] = origin
        self._allow(modes, globs.literal(real), origin)
        # Grant the link's name too, for a log from another host, where it may lead elsewhere.
        if os.path.dirname(path) in ("/usr/bin", "/usr/sbin") and path != real:
            self._allow(modes, globs.literal(path), origin)
        runtime = runtime_for(real) or runtime_for(path)
        if runtime and not (runtime.agent and modes != EXECUTE):
            self._selected.setdefault(runtime.name, []).append(real)
            if runtime.agent:
                self.agents[real] = path
                self.grant_runtime(runtime)
        self._grant_interpreter(real, origin)

    def _allow(self, modes: str, glob: globs.Glob, origin: Origin) -> None:
        self._policy.rules.append(FileRule(True, modes, glob, origin))

    def _is_same_program(self, link: str, real: str) -> bool:
        """Return whether a link leads to what its name says: a venv's `python` to Python, not to `curl`."""
        if not is_program(real):
            return False
        named, found = runtime_for(link), runtime_for(real)
        # npm links each package's commands into node_modules/.bin.
        modules = link.rpartition("/node_modules/.bin/")[0]
        if modules and is_within(real, f"{modules}/node_modules"):
            return found in (None, named)
        if named is None or named is not found:
            return False
        return named.name in ("python", "node") or self._could_be_planted(real)

    def _grant_interpreter(self, script: str, origin: Origin) -> None:
        head = read_head(script, 256)
        words = os.fsdecode(head[2:].partition(b"\n")[0]).split() if head.startswith(b"#!") else []
        if not words or not words[0].startswith("/") or "\0" in "".join(words):
            return
        command, runtime = "", runtime_for(words[0])
        if os.path.basename(words[0]) == "env":
            command = next((word for word in words[1:] if word[0] != "-" and "=" not in word), "")
            runtime = runtime_for(f"/{command}")
        interpreter = real_path(words[0])
        is_binary = read_head(interpreter, 4) == b"\x7fELF" and is_program(interpreter)
        if not is_binary or (self._could_be_planted(script) and (runtime is None or runtime.agent)):
            message = f"the interpreter of {script} is not granted. Add it to process.execute"
            self._policy.warn("missing-program", origin, message)
            return
        # The kernel maps a script's interpreter without executing it, so it need not become a command.
        self.grant(words[0], origin, modes=READ + MAP)
        if command and "/" not in command:
            self.grant_command(command, origin)

    def grant_venv(self, program: str, origin: Origin) -> None:
        """Grant the venv that `program` is in, if any. Its pyvenv.cfg is untrusted, so it is not read."""
        root = resolve_links(os.path.dirname(os.path.dirname(program)), self._could_be_planted)[0]
        if os.path.isfile(f"{root}/pyvenv.cfg"):
            self.user_folders.insert(0, f"{root}/bin")
            self._allow(READ, PathPattern(root).glob, origin)
            self._allow(READ, PathPattern(f"{root}/pyvenv.cfg").glob, origin)
            self._allow(READ, PathPattern(root, "{bin,lib,lib64}/**", braces=True).glob, origin)
            self._allow(MAP, PathPattern(root, "{lib,lib64}/**", braces=True).glob, origin)

    def grant_runtime(self, runtime: Runtime) -> None:
        """Grant a runtime with its commands."""
        if runtime.name in self._named:
            return
        self._named.add(runtime.name)
        self._selected.setdefault(runtime.name, [])
        origin = Origin("runtime", runtime.name, "its commands")
        for included in runtime.includes:
            self.grant_runtime(all_runtimes()[included])
        for command in runtime.commands:
            # If --binary has located the agent, no second copy is granted from the search path.
            if self._selected[runtime.name] and runtime.agent and runtime_for(f"/{command}") is runtime:
                continue
            paths = self.find(command)
            # The hook may be installed from this copy of fencekernel, which need not be on a search path.
            if command == "fencekernel" and is_program(own := f"{sys.prefix}/bin/{command}"):
                paths.append(own)
            for path in paths:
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
            by_modes = {
                READ: runtime.read,
                WRITE: runtime.write + runtime.own + runtime.own_readable,
                MAP: runtime.map,
                EXECUTE: runtime.execute + runtime.own_programs,
            }
            for modes, patterns in by_modes.items():
                for place in self._places(patterns, programs):
                    is_device = place.base.startswith("/dev") and place.base != "/dev/shm"
                    granted = modes
                    if modes == WRITE and (is_device or (runtime.agent and not place.is_tree)):
                        # A rule for hard links is slow to compile, and only a folder has a use for one.
                        granted = "rw" if is_device else "rwk"
                    self._allow(granted, place.files, origin)
            self._grant_toolchain(runtime, origin)
            for place in self._places(
                [one for many in runtime.exempt for one in expand_braces(many)], programs
            ):
                is_prefix = bool(place.rest) and not place.is_tree
                path = str(place).removesuffix("*") if is_prefix else place.base
                exemption = Exemption(path, place.is_tree, True, Origin("runtime", name), is_prefix=is_prefix)
                policy.exemptions.append(exemption)
            for place in self._places(runtime.state, programs):
                if not os.path.lexists(place.base):
                    policy.missing_folders.append(place.base)
                    self._allow(WRITE, (*place.top, globs.SLASH), origin)
            if name in self._named and runtime.selected_by and not programs and name != "hook":
                message = "its program was not found. Pass it as --binary, or add its path to process.execute"
                policy.warn("missing-program", origin, message)

    def _grant_toolchain(self, runtime: Runtime, origin: Origin) -> None:
        # The patterns are taken one by one, since a version manager's folder is often a link.
        for place in self._places([one for many in runtime.programs for one in expand_braces(many)], []):
            if not self.skips_missing or os.path.lexists(place.base):
                self._allow(EXECUTE + MAP, place.glob, origin)
        for place in self._places([one for many in runtime.settings for one in expand_braces(many)], []):
            glob = place.glob
            if any(rule.allow and rule.glob == glob for rule in self._policy.rules):
                continue
            if not is_harmless_settings_file(place.base):
                message = f"{place.base} seems to hold a password or a token, so it is closed"
                self._policy.warn(
                    "protected-grant", origin, f"{message}. To open it, add it to filesystem.read"
                )
            elif os.path.isfile(place.base):
                self._allow(READ, place.top, origin)

    def places(self, patterns: Sequence[str], runtime: Runtime) -> list[PathPattern]:
        """Expand some of a selected runtime's patterns."""
        return self._places(patterns, self._selected[runtime.name])

    def _places(self, patterns: Sequence[str], programs: list[str]) -> list[PathPattern]:
        """Expand a runtime's patterns for the programs that selected it."""
        policy = self._policy
        found: list[PathPattern] = []
        for pattern in patterns:
            if anchor := re.match(r"\$\{(prefix|package)\}/", pattern):
                roots = dict.fromkeys(self._root(anchor[1], program) for program in programs)
                rest = pattern[anchor.end() :]
                found += (expand_pattern(rest, root, None, braces=True) for root in roots if root)
            elif pattern == "${cache}/**":
                found += [PathPattern(policy.cache, "**")] if policy.cache else []
            elif pattern == "${fencekernel}/**":
                found += (PathPattern(os.fspath(folder), "**") for folder in data.own_folders())
            elif policy.home is not None or not pattern.startswith("~"):
                usual = expand_pattern(pattern, policy.workspace, policy.home, braces=True)
                found += moved_places(pattern, policy.moved) or [usual]
        return [place._replace(base=resolve_links(place.base, self._could_be_planted)[0]) for place in found]

    def _root(self, anchor: str, program: str) -> str | None:
        if anchor == "package":
            package = re.match(r".*?/node_modules/(?:@[^/]+/)?[^/]+(?=/)", program)
            return package[0] if package else None
        prefix = os.path.dirname(os.path.dirname(program))
        return None if prefix in (*_SHARED_PREFIXES, self._policy.home, self._policy.workspace) else prefix
