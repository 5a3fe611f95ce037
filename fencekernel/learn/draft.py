"""Writes the manifest, by adding to one until `decide` allows what was seen."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from fencekernel.learn import folders
from fencekernel.learn.editing import extended
from fencekernel.learn.observed import Observed
from fencekernel.model.paths import is_within
from fencekernel.policy import globs, protections
from fencekernel.policy.decide import Action, decide
from fencekernel.policy.manifest import parse_manifest
from fencekernel.policy.model import Policy
from fencekernel.policy.options import ResolveOptions
from fencekernel.policy.path_patterns import SYSTEM_FOLDERS, resolve_links
from fencekernel.policy.programs import Programs
from fencekernel.policy.resolve import resolve
from fencekernel.policy.runtimes import all_runtimes, nameable, runtime_for
from fencekernel.policy.suggest import network_entry
from fencekernel.text.display import printable, shorten
from fencekernel.text.masking import mask

# Fewer everyday commands than this are named one by one.
_MANY_COMMANDS = 8
_MAX_IN_COMMENT = 5
# The name is reserved, and never resolves.
_NO_HOST = "none.invalid"


class Draft(NamedTuple):
    text: str
    # What was seen and is not granted.
    review: list[str]

    @property
    def with_review(self) -> str:
        shown = self.review[:_MAX_IN_COMMENT]
        shown += [f"and {len(self.review) - len(shown):,} more"] * (len(self.review) > len(shown))
        lines = ["Seen, and not granted:", *(f"- {each}" for each in shown)] if shown else []
        return self.text + "".join(f"# {shorten(printable(mask(line)), 200)}\n" for line in lines)


def empty_manifest(name: str) -> str:
    return f'# Drafted by `fencekernel learn`. Read it before you rely on it.\nschema: 1\nname: "{name}"\n'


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

    def _spelled(self, path: str) -> str:
        return folders.spelled(path, self._policy.workspace, self._policy.home)

    def draft(self) -> Draft:
        self._add_runtimes()
        if self._seen.uses_sockets:
            self._add_network()
        self._add_programs()
        for action in ("write", "read"):
            self._add_files(action)
        return Draft(self._text, [*self._review, *self._seen.refused])

    def _missing_programs(self) -> list[str]:
        return [each for each in self._seen.programs if not self._allows("exec", resolve_links(each)[0])]

    def _add_runtimes(self) -> None:
        """Agents come first, since theirs include others."""
        for wants_agent in (True, False):
            missing = self._missing_programs()
            found = [each for path in missing if (each := runtime_for(resolve_links(path)[0]))]
            names = {each.name for each in found if each.agent == wants_agent and each.name in nameable()}
            if not wants_agent:
                usual = [path for path in missing if os.path.dirname(path) in SYSTEM_FOLDERS]
                names &= {each.name for path in usual if (each := runtime_for(path))}
                commands = {os.path.basename(path) for path in usual} & set(
                    all_runtimes()["coreutils"].commands
                )
                names |= {"coreutils"} if len(commands) >= _MANY_COMMANDS else set()
            self._add("runtimes", sorted(names))

    def _program_entry(self, path: str) -> str:
        name, real = os.path.basename(path), resolve_links(path)[0]
        found = (
            Programs(self._policy, lambda _: False).find(name)
            if os.path.dirname(path) in SYSTEM_FOLDERS
            else []
        )
        return name if real in (resolve_links(each)[0] for each in found) else self._spelled(path)

    def _add_programs(self) -> None:
        # A venv's python may be allowed already, and must still be named for its packages.
        in_venv = [
            path
            for path in self._seen.programs
            if os.path.isfile(settings := f"{os.path.dirname(os.path.dirname(path))}/pyvenv.cfg")
            and not self._allows("read", settings)
        ]
        missing = self._missing_programs()
        # An agent's own helpers come with it.
        agents = [path for path in missing if (runtime := runtime_for(path)) and runtime.agent][:1]
        self._add("capabilities.process.execute", sorted(set(map(self._program_entry, in_venv + agents))))
        self._add(
            "capabilities.process.execute", sorted(set(map(self._program_entry, self._missing_programs())))
        )
        # A link that the agent could have written is not followed.
        real = [resolve_links(path)[0] for path in self._missing_programs()]
        self._add("capabilities.process.execute", sorted(set(map(self._spelled, real))))

    def _add_network(self) -> None:
        seen, was_off = self._seen, not self._policy.network
        self._add("capabilities.network.enabled", was_off)
        is_open = self._policy.domains is None
        names = [
            network_entry(each)
            for each in seen.destinations
            if each.is_public and ((was_off and is_open) or not self._allows("connect", network_entry(each)))
        ]
        own = {name for runtime in self._policy.runtimes for name in all_runtimes()[runtime].domains}
        # An empty list would allow every host.
        listed = sorted(set(names) - own) or ([min(own, default=_NO_HOST)] if was_off and is_open else [])
        self._add("capabilities.network.domains", listed)
        inner = [*(each for each in seen.destinations if not each.is_public), *seen.inner_addresses]
        trusted = resolve(parse_manifest(self._text, self._source), self._options._replace(trust=True))
        lacking = {
            network_entry(each)
            for each in inner
            if not decide(trusted, "connect", network_entry(each)).allowed
        }
        self._add("capabilities.network.addresses", sorted(lacking))

    def _needed(self, action: Action) -> Iterator[str]:
        workspace, home = self._policy.workspace, self._policy.home
        guards = [each for each in protections.built_in() if each.hides or action == "write"]
        patterns = [(each, glob) for each in guards for glob in protections.covered(each, workspace, home)]
        protected = globs.Matcher([glob for _, glob in patterns])
        for path in sorted(path for each, path in self._seen.files if each == action):
            decision = decide(self._policy, action, path)
            # Python tries to cache its own library, and only root could.
            if decision.allowed or (action == "write" and is_within(path, "/usr") and "__pycache__" in path):
                continue
            origin = decision.origin or next(
                (patterns[index][0].origin for index in protected.matches(path)), None
            )
            if origin:
                self._review[f"{action} {self._spelled(path)} ({origin})"] = None
            else:
                yield path

    def _add_files(self, action: Action) -> None:
        passing = set(map(self._spelled, self._seen.removed))
        found = folders.patterns(
            map(self._spelled, self._needed(action)), writing=action == "write", passing=passing
        )
        self._add(f"capabilities.filesystem.{action}", found)
        for path in list(self._needed(action)):
            self._review[f"{action} {self._spelled(path)} (no pattern fits it)"] = None


def draft(text: str, source: str, seen: Observed, options: ResolveOptions) -> Draft:
    """`text` is the manifest to add to."""
    return _Drafter(text, source, seen, options).draft()
