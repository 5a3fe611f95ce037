"""Resolves a manifest, for one workspace and one user, to a `Policy`."""

import os
import re

from fencekernel.model.errors import InputError
from fencekernel.model.paths import STATE_FOLDER, is_within
from fencekernel.policy import globs, protections
from fencekernel.policy.decide import decide
from fencekernel.policy.globs import Matcher
from fencekernel.policy.manifest import Entry, Manifest
from fencekernel.policy.model import EXECUTE, READ, WRITE, Diagnostic, Exemption, FileRule, Origin, Policy
from fencekernel.policy.network import Destination, parse_destination
from fencekernel.policy.options import LauncherGrants, ResolveOptions
from fencekernel.policy.path_patterns import (
    PathPattern,
    PatternError,
    expand_pattern,
    is_program,
    resolve_links,
)
from fencekernel.policy.programs import Programs
from fencekernel.policy.protections import DenyRules
from fencekernel.policy.runtimes import all_runtimes, nameable
from fencekernel.system.files import in_shared_folder
from fencekernel.system.yamlfile import did_you_mean
from fencekernel.text.display import shorten

_LOOKS_LIKE_A_CHOICE = re.compile(r"\[[^][]+\]|\{[^{},]*,[^{}]*\}")


def origin_of(manifest: Manifest, entry: Entry) -> Origin:
    key = entry.key.removeprefix("capabilities.")
    return Origin("manifest", f"{manifest.source}:{entry.line}", f"{key} {shorten(entry.text, 200)}")


def resolve(manifest: Manifest, options: ResolveOptions) -> Policy:
    return _Resolver(manifest, options).resolve()


class _Resolver:
    def __init__(self, manifest: Manifest, options: ResolveOptions) -> None:
        self.manifest, self.options, self.launch = manifest, options, options.launch or LauncherGrants()
        real = os.path.realpath if options.local else os.path.normpath
        self.policy = Policy(
            name=manifest["name"][0].text,
            source=manifest.source,
            workspace=real(options.workspace),
            home=real(options.home) if options.home else None,
        )
        self.policy.version = next((entry.text for entry in manifest["version"]), None)
        self.policy.purpose = [entry.text for entry in manifest["purpose"]]
        written = [self.place(entry) for entry in manifest["write"]]
        written += [place._replace(base=resolve_links(place.base)[0]) for place in written]
        # Whichever agent runs, now or another day, can write its own state.
        written += [
            expand_pattern(pattern, self.policy.workspace, self.policy.home, braces=True)
            for runtime in all_runtimes().values()
            for pattern in runtime.write
            if self.policy.home and pattern.startswith("~") and pattern.endswith("/**")
        ]
        self._written = Matcher([place.glob for place in written])

    def resolve(self) -> Policy:
        self.policy.rules += self.launch.grants
        self.grant_files()
        self.grant_network()
        programs = self.grant_programs()
        self.grant_requests()
        denials = self.deny()
        self.policy.rules = list(dict.fromkeys(self.policy.rules))
        # The first matcher is small, and spares most paths the whole policy's.
        programs.warn_of_writable(
            lambda path: denials.is_writable(path) and decide(self.policy, "write", path).allowed
        )
        self.warn_of_overruled_grants()
        for entry in self.manifest["tools"][:1]:
            self.policy.warn(
                "unenforced",
                self.origin(entry),
                "permissions.tools names an agent's tools, which the kernel cannot see",
            )
        return self.policy

    def origin(self, entry: Entry) -> Origin:
        return origin_of(self.manifest, entry)

    def place(self, entry: Entry) -> PathPattern:
        try:
            return expand_pattern(entry.text, self.policy.workspace, self.policy.home)
        except PatternError as error:
            problem, hint = error.args
            raise self.manifest.error(
                entry, f"cannot use {shorten(entry.text, 80)!r}: {problem}", hint
            ) from None

    def could_be_planted(self, path: str) -> bool:
        """A workspace is someone else's repository, even when the agent may only read it."""
        workspace = self.policy.workspace
        in_workspace = is_within(path, workspace) and workspace != "/"
        return in_workspace or bool(self._written.matches(path)) or in_shared_folder(path)

    def granted_place(self, entry: Entry) -> PathPattern:
        place = self.place(entry)
        if not self.options.local:
            return place
        base, link = resolve_links(place.base, self.could_be_planted)
        if link:
            message = (
                f"{link} is a link that the agent could have written, so it is not followed. Name its target"
            )
            self.policy.warn("untrusted-link", self.origin(entry), message)
        return place._replace(base=base)

    def grant_files(self) -> None:
        for name, modes in (("read", READ), ("write", WRITE)):
            for entry in self.manifest[name]:
                place, origin = self.granted_place(entry), self.origin(entry)
                self.policy.rules.append(FileRule(True, modes, place.glob, origin))
                if not place.rest and os.path.isdir(place.base) and os.path.basename(entry.text) != ".":
                    message = (
                        f"this grants the folder {place.base}, not its contents. For those, end it with /**"
                    )
                    self.policy.warn("ineffective-entry", origin, message)
        for entry in (
            entry for name in ("read", "write", "deny", "deny_write") for entry in self.manifest[name]
        ):
            place = self.place(entry)
            if _LOOKS_LIKE_A_CHOICE.search(place.rest if os.path.lexists(place.base) else entry.text):
                self.policy.warn(
                    "ineffective-entry",
                    self.origin(entry),
                    "brackets and braces are ordinary characters here, not a choice",
                )

    def grant_programs(self) -> Programs:
        policy, programs = self.policy, Programs(self.policy, self.could_be_planted)
        programs.user_folders += self.launch.program_folders
        if (binary := self.options.binary) is not None:
            path = os.path.abspath(binary) if "/" in binary else next(iter(programs.find(binary)), binary)
            if self.options.local and not ("/" in path and is_program(path)):
                raise InputError(
                    "is not a program", source=binary, hint="give --binary the path of what aa-exec will run"
                )
            policy.binary = path
            origin = Origin("binary", "--binary", path)
            programs.grant(path, origin)
            programs.grant_venv(path, origin)
        for entry in self.manifest["execute"]:
            self.grant_program(programs, entry)
        for entry in self.manifest["runtimes"]:
            if entry.text not in nameable():
                message = f"there is no runtime {shorten(entry.text, 40)!r}"
                raise self.manifest.error(entry, message, did_you_mean(entry.text, nameable()))
            programs.name(all_runtimes()[entry.text])
        if self.manifest["shell"]:
            programs.name(all_runtimes()["shell"])
        programs.finish()
        if "hook" in policy.runtimes:
            own = PathPattern(os.path.realpath(self.manifest.source)).top
            policy.rules.append(FileRule(True, READ, own, Origin("runtime", "hook", "the manifest")))
        for runtime in (all_runtimes()[name] for name in policy.runtimes):
            origin = Origin("runtime", runtime.name, "its model's service")
            if runtime.agent and policy.network is None:
                policy.warn(
                    "network-off",
                    origin,
                    "the network is off, so it cannot reach its model. Set capabilities.network.enabled",
                )
            if policy.domains is not None:
                policy.domains += [(Destination(domain), origin) for domain in runtime.domains]
        return programs

    def grant_program(self, programs: Programs, entry: Entry) -> None:
        policy, origin = self.policy, self.origin(entry)
        if "/" in entry.text:
            place = self.place(entry)
            if place.rest:
                place = self.granted_place(entry)
                glob = place.glob if place.is_tree else place.top
                policy.rules.append(FileRule(True, EXECUTE, glob, origin))
                if self._written.matches(re.sub(r"\*+|\?", "x", str(place))):
                    policy.warn(
                        "writable-program",
                        origin,
                        f"{place} can be both written and run, so the agent can put any program there",
                    )
                return
            programs.grant(place.base, origin)
            programs.grant_venv(place.base, origin)
            if not is_program(place.base):
                policy.warn("missing-program", origin, f"there is no program at {place.base} yet")
        elif not re.fullmatch(r"[\w.+@:\[-]+", entry.text) or not entry.text.strip("."):
            policy.warn(
                "ineffective-entry",
                origin,
                f"{shorten(entry.text, 80)!r} grants nothing: write one program's name or path, with "
                "no arguments",
            )
        elif not programs.grant_command(entry.text, origin):
            programs.grant(f"/usr/bin/{entry.text}", origin)
            policy.warn(
                "missing-program",
                origin,
                f"{entry.text} was not found, so /usr/bin/{entry.text} is assumed. Install it and "
                "compile again",
            )

    def grant_network(self) -> None:
        policy, manifest = self.policy, self.manifest
        for entry in manifest["network"]:
            policy.network = self.origin(entry)
        if manifest["domains"] and not any(entry.text == "*" for entry in manifest["domains"]):
            policy.domains = self.destinations(manifest["domains"])
            origin = self.origin(manifest["domains"][0])
            if not policy.network:
                policy.warn(
                    "network-off",
                    origin,
                    "the domains grant nothing, because capabilities.network.enabled is not true",
                )
            elif self.options.launch is None:
                message = "AppArmor cannot limit domains: with aa-exec, every host can be reached"
                policy.warn("unenforced", origin, f"{message}. `fencekernel run` enforces them")
            for destination, origin in policy.domains:
                if not destination.is_public:
                    policy.warn(
                        "ineffective-entry",
                        origin,
                        "this is not a public host. Request it in capabilities.network.addresses",
                    )
        policy.denied_domains = self.destinations(
            [entry for entry in manifest["denied_domains"] if entry.text != "*"]
        )

    def destinations(self, entries: list[Entry]) -> list[tuple[Destination, Origin]]:
        found = []
        for entry in entries:
            destination = None if "://" in entry.text else parse_destination(entry.text)
            if destination:
                found.append((destination, self.origin(entry)))
            else:
                message = (
                    f"{shorten(entry.text, 80)!r} matches nothing: write a host, like example.com or "
                    "192.0.2.7:8080"
                )
                self.policy.warn("ineffective-entry", self.origin(entry), message)
        return found

    def grant_requests(self) -> None:
        policy, manifest = self.policy, self.manifest
        addresses = self.destinations(manifest["addresses"])
        unprotected = [(entry, self.granted_place(entry)) for entry in manifest["unprotect"]]
        for entry, place in unprotected:
            if place.rest not in ("", "**"):
                raise manifest.error(
                    entry, "unprotect takes no wildcard but a final /**", "name a file, or a folder/**"
                )
        if not (self.options.trust or manifest.operators_own):
            for entry in (*manifest["secrets"], *manifest["unprotect"][:1], *manifest["addresses"][:1]):
                policy.warn(
                    "untrusted-request",
                    self.origin(entry),
                    f"{entry.key} is a request, and has no effect without --trust",
                )
            return
        policy.addresses = addresses
        hidden = Matcher([
            glob
            for protection in protections.built_in()
            if protection.hides
            for glob in protections.covered(protection, policy.workspace, policy.home)
        ])  # fmt: skip

        def is_secret(entry: Entry, place: PathPattern) -> bool:
            return bool(hidden.matches(place.base) or hidden.matches(self.place(entry).base))

        for entry, place in unprotected:
            # Unprotecting a whole workspace, for git's sake, leaves its secrets closed.
            policy.exemptions.append(
                Exemption(place.base, place.is_tree, True, self.origin(entry), is_secret(entry, place))
            )
        if manifest["secrets"]:
            named = [(entry, self.granted_place(entry)) for entry in manifest["read"] + manifest["write"]]
            opened = [(entry, place) for entry, place in named if not place.rest and is_secret(entry, place)]
            for entry, place in opened:
                policy.exemptions.append(
                    Exemption(place.base, False, entry in manifest["write"], self.origin(entry))
                )
            if not opened:
                message = (
                    "secrets.access opens nothing: name each secret file in filesystem.read, without a "
                    "wildcard"
                )
                policy.warn("ineffective-entry", self.origin(manifest["secrets"][0]), message)

    def deny(self) -> DenyRules:
        policy = self.policy
        denials = DenyRules(policy.rules, policy.exemptions, policy.missing_folders)
        for name in ("deny", "deny_write"):
            for entry in self.manifest[name]:
                place = self.place(entry)
                for each in dict.fromkeys((place, place._replace(base=resolve_links(place.base)[0]))):
                    denials.deny_place(each, self.origin(entry), hides=name == "deny")
                self.warn_of_weak_denial(denials, entry, place)
        for protection in protections.built_in():
            denials.protect(protection, policy.workspace, policy.home, listing=self.options.lists_secrets)
        origin = Origin("protection", "git-settings", "this repository's own hooks and settings")
        for place in protections.git_places(policy.workspace, policy.home):
            denials.deny_place(place, origin, hides=False)
        own = os.path.realpath(self.manifest.source)
        if denials.is_writable(own):
            denials.deny_place(
                PathPattern(own), Origin("protection", "manifest", "the manifest itself"), hides=False
            )
        for path in filter(denials.is_writable, self.launch.sealed):
            denials.deny_place(
                PathPattern(path), Origin("protection", "report", "this run's report"), hides=False
            )
        policy.rules += denials.rules
        for folder in (each for each in policy.missing_folders if not each.endswith(STATE_FOLDER)):
            message = (
                f"{folder} does not exist, so the agent may create it, and may swap it to get round the "
                "protection of its settings. Create it and compile again"
            )
            policy.warnings.append(Diagnostic("missing-folder", message))
        return denials

    def warn_of_weak_denial(self, denials: DenyRules, entry: Entry, place: PathPattern) -> None:
        origin = self.origin(entry)
        for folder in filter(denials.is_writable, protections.folders_above(place)):
            if not os.path.isdir(folder):
                self.policy.warn(
                    "weak-denial",
                    origin,
                    f"{folder} is above a denied path, so the agent cannot create it. Create it first",
                )
        if "**" in place.rest.removesuffix("**") and denials.is_writable(f"{place.base.rstrip('/')}/x"):
            starts = [
                globs.fixed_start(rule.glob)
                for rule in self.policy.rules
                if "w" in rule.modes and isinstance(last := rule.glob[-1], globs.Either)
                if globs.Wildcard.PATH in last.options[-1]
            ]
            if outside := next((start for start in starts if not is_within(start, place.base)), None):
                message = (
                    f"a folder moved to {outside} takes its files out of this rule. Start the pattern "
                    "with /**/"
                )
                self.policy.warn("weak-denial", origin, message)

    def warn_of_overruled_grants(self) -> None:
        for action in ("read", "write"):
            for entry in self.manifest[action]:
                place = self.granted_place(entry)
                decision = decide(self.policy, action, re.sub(r"\*+|\?", "x", str(place)))
                if not decision.allowed and decision.origin and decision.origin.kind == "protection":
                    self.policy.warn(
                        "protected-grant", self.origin(entry), f"this stays closed, by {decision.origin}"
                    )
