"""Drafts a manifest by adding entries until `decide` allows everything that was observed."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fencekernel.learn.editing import extended
from fencekernel.learn.observed import Observed
from fencekernel.model.paths import is_within
from fencekernel.policy import generalise, globs, protections, toolchains
from fencekernel.policy.decide import Action, decide
from fencekernel.policy.manifest import parse_manifest
from fencekernel.policy.model import Policy
from fencekernel.policy.options import ResolveOptions
from fencekernel.policy.path_patterns import SYSTEM_FOLDERS, real_path
from fencekernel.policy.programs import Programs
from fencekernel.policy.resolve import resolve
from fencekernel.policy.runtimes import all_runtimes, runtime_for, runtimes_of, with_included
from fencekernel.policy.suggest import network_entry
from fencekernel.text.display import first_and_count, printable, shorten
from fencekernel.text.masking import mask

# With this many everyday commands, the coreutils runtime replaces their names.
_MANY_COMMANDS = 8
_MAX_IN_COMMENT = 5
_SOURCE_FILE = re.compile(r"\.(?:py|[cm]?[jt]s|[jt]sx|rb|pl|php|lua)$")
_OBJECT_FILE = re.compile(r"^\./(?!build/|target/|out/).*\.(?:o|class)$")
# A reserved name that never resolves.
_NO_HOST = "none.invalid"


class Draft(NamedTuple):
    """A drafted manifest's text, and what was observed but not granted."""

    text: str
    review: list[str]

    @property
    def with_review(self) -> str:
        shown = first_and_count(self.review, _MAX_IN_COMMENT)
        lines = ["Seen, and not granted:", *(f"- {item}" for item in shown)] if shown else []
        return self.text + "".join(f"# {shorten(printable(mask(line)), 200)}\n" for line in lines)


def empty_manifest(name: str) -> str:
    return f'# Drafted by `fencekernel learn`. Read it before you rely on it.\nschema: 1\nname: "{name}"\n'


def _runtimes_of(programs: Iterable[str]) -> set[str]:
    """Return the runtimes that these programs select and that a manifest may list."""
    return {runtime.name for runtime in map(runtime_for, programs) if runtime and runtime.commands}


class _Drafter:
    def __init__(self, text: str, source: str, seen: Observed, options: ResolveOptions) -> None:
        self._text, self._source, self._seen, self._options = text, source, seen, options
        self._review: dict[str, None] = {}
        self._resolve()

    def _resolve(self) -> None:
        self._policy: Policy = resolve(parse_manifest(self._text, self._source), self._options)

    def _add(self, key: str, entries: list[str] | bool) -> None:
        if entries:
            self._text = extended(self._text, key, entries)
            self._resolve()

    def _allows(self, action: Action, target: str) -> bool:
        return decide(self._policy, action, target).allowed

    def _as_pattern(self, path: str) -> str:
        return generalise.as_pattern(path, self._policy.workspace, self._policy.home)

    def draft(self) -> Draft:
        self._add_runtimes()
        if self._seen.uses_sockets:
            self._add_network()
        self._add_programs()
        for action in ("write", "read"):
            self._add_files(action)
        return Draft(self._text, [*self._review, *self._seen.refused])

    def _missing_programs(self) -> list[str]:
        return [path for path in self._seen.programs if not self._allows("exec", real_path(path))]

    def _add_runtimes(self) -> None:
        # Agents come first, since their runtimes include others.
        found = _runtimes_of(map(real_path, self._missing_programs()))
        self._add("runtimes", sorted(name for name in found if all_runtimes()[name].agent))
        self._add("runtimes", self._toolchains())
        missing = self._missing_programs()
        usual = [path for path in missing if os.path.dirname(path) in SYSTEM_FOLDERS]
        found = _runtimes_of(map(real_path, missing)) & _runtimes_of(usual)
        names = {name for name in found if not all_runtimes()[name].agent}
        commands = set(map(os.path.basename, usual)).intersection(all_runtimes()["coreutils"].commands)
        if len(commands) >= _MANY_COMMANDS:
            names.add("coreutils")
        self._add("runtimes", sorted(names))

    def _toolchains(self) -> list[str]:
        """Return the toolchains that were used, without those that another one includes."""
        found = {toolchains.toolchain_of(self._policy, real_path(path)) for path in self._missing_programs()}
        names = sorted(filter(None, found))
        included = {runtime.name for name in names for runtime in with_included([name])[1:]}
        return [name for name in names if name not in included]

    def _program_entry(self, path: str) -> str:
        """Return a program's bare name if a search would find it, or else its path."""
        folder, name = os.path.split(path)
        found = Programs(self._policy).find(name) if folder in SYSTEM_FOLDERS else []
        return name if real_path(path) in map(real_path, found) else self._as_pattern(path)

    def _add_programs(self) -> None:
        # A venv's python may be allowed already, and must still be named for its packages.
        in_venv = [
            path
            for path in self._seen.programs
            if os.path.isfile(settings := f"{os.path.dirname(os.path.dirname(path))}/pyvenv.cfg")
            and not self._allows("read", settings)
        ]
        missing = self._missing_programs()
        # Add the agent before the rest, since its runtime grants its helpers.
        agents = [path for path in missing if (runtime := runtime_for(path)) and runtime.agent][:1]
        key = "capabilities.process.execute"
        self._add(key, sorted(set(map(self._program_entry, in_venv + agents))))
        self._add(key, sorted(set(map(self._program_entry, self._missing_programs()))))
        # A link that the agent could have written is not followed, so name its target.
        self._add(key, sorted({self._as_pattern(real_path(path)) for path in self._missing_programs()}))

    def _add_network(self) -> None:
        was_off = not self._policy.network
        self._add("capabilities.network.enabled", was_off)
        # Without domains, turning the network on allows every host, so at least one must be listed.
        must_list = was_off and self._policy.domains is None
        public = {network_entry(host) for host in self._seen.destinations if host.is_public}
        names = {name for name in public if must_list or not self._allows("connect", name)}
        built_in = {name for runtime in self._policy.runtimes for name in all_runtimes()[runtime].domains}
        listed = sorted(names - built_in)
        if must_list and not listed:
            listed = [min(built_in, default=_NO_HOST)]
        self._add("capabilities.network.domains", listed)
        private = [host for host in self._seen.destinations if not host.is_public]
        entries = sorted(set(map(network_entry, [*private, *self._seen.private_addresses])))
        trusted = resolve(parse_manifest(self._text, self._source), self._options._replace(trust=True))
        missing = [entry for entry in entries if not decide(trusted, "connect", entry).allowed]
        self._add("capabilities.network.addresses", missing)

    def _ungranted(self, action: Action) -> Iterator[str]:
        """Yield the observed paths that need a grant. Those that are denied or protected go to review."""
        patterns = [
            (protection.origin, glob)
            for protection in protections.built_in()
            if protection.hides or action == "write"
            for glob in protections.covered(protection, self._policy.workspace, self._policy.home)
        ]
        protected = globs.Matcher([glob for _, glob in patterns])
        # A toolchain's runtime gives these a new place, in the workspace's cache.
        runtimes = runtimes_of(self._policy)
        moved = [f"{self._policy.home}/{usual}" for runtime in runtimes for usual in runtime.caches.values()]
        for path in sorted(path for seen_action, path in self._seen.files if seen_action == action):
            decision = decide(self._policy, action, path)
            # Python tries to write bytecode beside its own library, which only root can do.
            if decision.allowed or (action == "write" and is_within(path, "/usr") and "__pycache__" in path):
                continue
            if any(is_within(path, folder) for folder in moved):
                continue
            origin = decision.origin or next((patterns[index][0] for index in protected.matches(path)), None)
            if origin:
                self._review[f"{action} {self._as_pattern(path)} ({origin})"] = None
            else:
                yield path

    def _will_vary(self, action: Action, in_workspace: list[str]) -> bool:
        """Return whether an ordinary edit, such as one more source file, would need other files."""
        builds = any(runtime.runs_built for runtime in runtimes_of(self._policy))
        if action == "read":
            return any(builds or _SOURCE_FILE.search(path) for path in in_workspace)
        return builds and any(_OBJECT_FILE.search(path) or path.count("/") == 1 for path in in_workspace)

    def _add_files(self, action: Action) -> None:
        removed = set(map(self._as_pattern, self._seen.removed))
        paths = list(map(self._as_pattern, self._ungranted(action)))
        found = generalise.patterns(paths, writing=action == "write", removed=removed)
        if self._will_vary(action, [path for path in paths if path.startswith("./")]):
            found = ["./**", *(pattern for pattern in found if not pattern.startswith("."))]
        self._add(f"capabilities.filesystem.{action}", found)
        for path in list(self._ungranted(action)):
            self._review[f"{action} {self._as_pattern(path)} (no pattern fits it)"] = None


def draft(text: str, source: str, seen: Observed, options: ResolveOptions) -> Draft:
    """Return the manifest `text`, extended to allow what was `seen`."""
    return _Drafter(text, source, seen, options).draft()
