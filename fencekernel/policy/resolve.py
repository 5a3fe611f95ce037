"""Resolves a manifest, for one workspace and one user, to a `Policy`."""

import os
import re

from fencekernel.model.errors import InputError
from fencekernel.model.paths import STATE_FOLDER, is_within
from fencekernel.policy import globs, protections
from fencekernel.policy.decide import decide
from fencekernel.policy.globs import Matcher
from fencekernel.policy.manifest import Entry, Manifest
from fencekernel.policy.model import (
    EXECUTE,
    READ,
    WRITE,
    Diagnostic,
    DiagnosticCode,
    Exemption,
    FileRule,
    Origin,
    Policy,
)
from fencekernel.policy.network import Destination, parse_destination
from fencekernel.policy.options import LauncherGrants, ResolveOptions
from fencekernel.policy.path_patterns import (
    PathPattern,
    PatternError,
    expand_pattern,
    is_program,
    real_path,
    resolve_links,
)
from fencekernel.policy.programs import Programs
from fencekernel.policy.protections import DenyRules
from fencekernel.policy.runtimes import all_runtimes, nameable
from fencekernel.system.files import in_shared_folder
from fencekernel.system.yamlfile import did_you_mean
from fencekernel.text.display import shorten

_BRACKETS_OR_BRACES = re.compile(r"\[[^][]+\]|\{[^{},]*,[^{}]*\}")


def origin_of(manifest: Manifest, entry: Entry) -> Origin:
    key = entry.key.removeprefix("capabilities.")
    return Origin("manifest", f"{manifest.source}:{entry.line}", f"{key} {shorten(entry.text, 200)}")


def _example_path(place: PathPattern) -> str:
    """Return one path that matches the pattern."""
    return re.sub(r"\*+|\?", "x", str(place))


def resolve(manifest: Manifest, options: ResolveOptions) -> Policy:
    return _Resolver(manifest, options).resolve()


class _Resolver:
    def __init__(self, manifest: Manifest, options: ResolveOptions) -> None:
        self.manifest, self.options, self.launch = manifest, options, options.launch or LauncherGrants()
        real = os.path.realpath if options.local else os.path.normpath
        home = real(options.home) if options.home else None
        self.policy = Policy(manifest["name"][0].text, manifest.source, real(options.workspace), home)
        self.policy.version = next((entry.text for entry in manifest["version"]), None)
        self.policy.purpose = [entry.text for entry in manifest["purpose"]]
        written = [self.place(entry) for entry in manifest["write"]]
        written += [place._replace(base=real_path(place.base)) for place in written]
        # Every agent can write its own state folders, whether in this run or in another.
        written += [
            expand_pattern(pattern, self.policy.workspace, home, braces=True)
            for runtime in all_runtimes().values()
            for pattern in runtime.write
            if home and pattern.startswith("~") and pattern.endswith("/**")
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
        for path, origin in programs.granted.items():
            # The first check is cheap, and saves matching most paths against the whole policy.
            if denials.is_writable(path) and decide(self.policy, "write", path).allowed:
                self.warn_of_writable_program(path, origin)
        self.warn_of_overruled_grants()
        if tools := self.manifest["tools"]:
            message = "permissions.tools names an agent's tools, which the kernel cannot see"
            self.warn("unenforced", tools[0], message)
        return self.policy

    def warn(self, code: DiagnosticCode, entry: Entry, message: str) -> None:
        self.policy.warn(code, self.origin(entry), message)

    def origin(self, entry: Entry) -> Origin:
        return origin_of(self.manifest, entry)

    def place(self, entry: Entry) -> PathPattern:
        try:
            return expand_pattern(entry.text, self.policy.workspace, self.policy.home)
        except PatternError as error:
            problem, hint = error.args
            message = f"cannot use {shorten(entry.text, 80)!r}: {problem}"
            raise self.manifest.error(entry, message, hint) from None

    def could_be_planted(self, path: str) -> bool:
        """Return whether the agent or a stranger could have written `path`."""
        # A workspace is someone else's repository, even when the agent may only read it.
        in_workspace = is_within(path, self.policy.workspace) and self.policy.workspace != "/"
        return in_workspace or bool(self._written.matches(path)) or in_shared_folder(path)

    def granted_place(self, entry: Entry) -> PathPattern:
        place = self.place(entry)
        if not self.options.local:
            return place
        base, link = resolve_links(place.base, self.could_be_planted)
        if link:
            message = f"{link} is a link that the agent could have written, so it is not followed"
            self.warn("untrusted-link", entry, f"{message}. Name its target")
        return place._replace(base=base)

    def grant_files(self) -> None:
        manifest = self.manifest
        for name, modes in (("read", READ), ("write", WRITE)):
            for entry in manifest[name]:
                place = self.granted_place(entry)
                self.policy.rules.append(FileRule(True, modes, place.glob, self.origin(entry)))
                if not place.rest and os.path.isdir(place.base) and os.path.basename(entry.text) != ".":
                    message = f"this grants the folder {place.base}, not its contents"
                    self.warn("ineffective-entry", entry, f"{message}. For those, end it with /**")
        for entry in manifest["read"] + manifest["write"] + manifest["deny"] + manifest["deny_write"]:
            place = self.place(entry)
            if _BRACKETS_OR_BRACES.search(place.rest if os.path.lexists(place.base) else entry.text):
                message = "brackets and braces are ordinary characters here, not a choice"
                self.warn("ineffective-entry", entry, message)

    def grant_programs(self) -> Programs:
        policy, programs = self.policy, Programs(self.policy, self.could_be_planted)
        programs.user_folders += self.launch.program_folders
        if (binary := self.options.binary) is not None:
            path = os.path.abspath(binary) if "/" in binary else next(iter(programs.find(binary)), binary)
            if self.options.local and not ("/" in path and is_program(path)):
                hint = "give --binary the path of what aa-exec will run"
                raise InputError("is not a program", source=binary, hint=hint)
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
            programs.grant_runtime(all_runtimes()[entry.text])
        if self.manifest["shell"]:
            programs.grant_runtime(all_runtimes()["shell"])
        programs.finish()
        if "hook" in policy.runtimes:
            own = PathPattern(os.path.realpath(self.manifest.source)).top
            policy.rules.append(FileRule(True, READ, own, Origin("runtime", "hook", "the manifest")))
        for runtime in (all_runtimes()[name] for name in policy.runtimes):
            origin = Origin("runtime", runtime.name, "its model's service")
            if runtime.agent and policy.network is None:
                message = "the network is off, so it cannot reach its model. Set capabilities.network.enabled"
                policy.warn("network-off", origin, message)
            if policy.domains is not None:
                policy.domains += [(Destination(domain), origin) for domain in runtime.domains]
        return programs

    def grant_program(self, programs: Programs, entry: Entry) -> None:
        name, origin = entry.text, self.origin(entry)
        if "/" in name and self.place(entry).rest:
            place = self.granted_place(entry)
            self.policy.rules.append(FileRule(True, EXECUTE, place.files, origin))
            if self._written.matches(_example_path(place)):
                self.warn_of_writable_program(str(place), origin)
        elif "/" in name:
            path = self.place(entry).base
            programs.grant(path, origin)
            programs.grant_venv(path, origin)
            if not is_program(path):
                self.warn("missing-program", entry, f"there is no program at {path} yet")
        elif not re.fullmatch(r"[\w.+@:\[-]+", name) or not name.strip("."):
            fix = "write one program's name or path, with no arguments"
            self.warn("ineffective-entry", entry, f"{shorten(name, 80)!r} grants nothing: {fix}")
        elif not programs.grant_command(name, origin):
            programs.grant(f"/usr/bin/{name}", origin)
            message = f"{name} was not found, so /usr/bin/{name} is assumed. Install it and compile again"
            self.warn("missing-program", entry, message)

    def warn_of_writable_program(self, path: str, origin: Origin) -> None:
        message = f"{path} can be both written and run, so the agent can put any program there"
        self.policy.warn("writable-program", origin, message)

    def grant_network(self) -> None:
        policy, manifest = self.policy, self.manifest
        if manifest["network"]:
            policy.network = self.origin(manifest["network"][-1])
        domains = manifest["domains"]
        if domains and not any(entry.text == "*" for entry in domains):
            policy.domains = self.destinations(domains)
            if not policy.network:
                message = "the domains grant nothing, because capabilities.network.enabled is not true"
                self.warn("network-off", domains[0], message)
            elif self.options.launch is None:
                message = "AppArmor cannot limit domains: with aa-exec, every host can be reached"
                self.warn("unenforced", domains[0], f"{message}. `fencekernel run` enforces them")
            for destination, origin in policy.domains:
                if not destination.is_public:
                    message = "this is not a public host. Request it in capabilities.network.addresses"
                    policy.warn("ineffective-entry", origin, message)
        denied = [entry for entry in manifest["denied_domains"] if entry.text != "*"]
        policy.denied_domains = self.destinations(denied)

    def destinations(self, entries: list[Entry]) -> list[tuple[Destination, Origin]]:
        found = []
        for entry in entries:
            destination = None if "://" in entry.text else parse_destination(entry.text)
            if destination:
                found.append((destination, self.origin(entry)))
            else:
                fix = "write a host, like example.com or 192.0.2.7:8080"
                self.warn("ineffective-entry", entry, f"{shorten(entry.text, 80)!r} matches nothing: {fix}")
        return found

    def grant_requests(self) -> None:
        policy, manifest = self.policy, self.manifest
        addresses = self.destinations(manifest["addresses"])
        unprotected = [(entry, self.granted_place(entry)) for entry in manifest["unprotect"]]
        for entry, place in unprotected:
            if place.rest not in ("", "**"):
                message = "unprotect takes no wildcard but a final /**"
                raise manifest.error(entry, message, "name a file, or a folder/**")
        if not (self.options.trust or manifest.operators_own):
            for entry in (*manifest["secrets"], *manifest["unprotect"][:1], *manifest["addresses"][:1]):
                message = f"{entry.key} is a request, and has no effect without --trust"
                self.warn("untrusted-request", entry, message)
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
            # Unprotecting a whole workspace, so that git can work, leaves its secrets protected.
            secrets = is_secret(entry, place)
            policy.exemptions.append(Exemption(place.base, place.is_tree, True, self.origin(entry), secrets))
        if manifest["secrets"]:
            named = [(entry, self.granted_place(entry)) for entry in manifest["read"] + manifest["write"]]
            opened = [(entry, place) for entry, place in named if not place.rest and is_secret(entry, place)]
            for entry, place in opened:
                writable = entry in manifest["write"]
                policy.exemptions.append(Exemption(place.base, False, writable, self.origin(entry)))
            if not opened:
                fix = "name each secret file in filesystem.read, without a wildcard"
                self.warn("ineffective-entry", manifest["secrets"][0], f"secrets.access opens nothing: {fix}")

    def deny(self) -> DenyRules:
        policy = self.policy
        denials = DenyRules(policy.rules, policy.exemptions, policy.missing_folders)
        for name in ("deny", "deny_write"):
            for entry in self.manifest[name]:
                place = self.place(entry)
                for denied in dict.fromkeys((place, place._replace(base=real_path(place.base)))):
                    denials.deny_place(denied, self.origin(entry), hides=name == "deny")
                self.warn_of_weak_denial(denials, entry, place)
        for protection in protections.built_in():
            denials.protect(protection, policy.workspace, policy.home, listing=self.options.lists_secrets)
        origin = Origin("protection", "git-settings", "this repository's own hooks and settings")
        for place in protections.git_places(policy.workspace, policy.home):
            denials.deny_place(place, origin, hides=False)
        own = os.path.realpath(self.manifest.source)
        if denials.is_writable(own):
            origin = Origin("protection", "manifest", "the manifest itself")
            denials.deny_place(PathPattern(own), origin, hides=False)
        origin = Origin("protection", "report", "this run's report")
        for path in filter(denials.is_writable, self.launch.sealed):
            denials.deny_place(PathPattern(path), origin, hides=False)
        policy.rules += denials.rules
        for folder in policy.missing_folders:
            if not folder.endswith(STATE_FOLDER):
                message = (
                    f"{folder} does not exist, so the agent may create it, and may replace it to bypass the "
                    "protection of its settings. Create it and compile again"
                )
                policy.warnings.append(Diagnostic("missing-folder", message))
        return denials

    def warn_of_weak_denial(self, denials: DenyRules, entry: Entry, place: PathPattern) -> None:
        for folder in filter(denials.is_writable, protections.folders_above(place)):
            if not os.path.isdir(folder):
                message = f"{folder} is above a denied path, so the agent cannot create it. Create it first"
                self.warn("weak-denial", entry, message)
        if "**" in place.rest.removesuffix("**") and denials.is_writable(f"{place.base.rstrip('/')}/x"):
            starts = [
                globs.fixed_start(rule.glob)
                for rule in self.policy.rules
                if "w" in rule.modes and isinstance(last := rule.glob[-1], globs.Either)
                if globs.Wildcard.PATH in last.options[-1]
            ]
            if outside := next((start for start in starts if not is_within(start, place.base)), None):
                message = f"a folder moved to {outside} takes its files out of this rule"
                self.warn("weak-denial", entry, f"{message}. Start the pattern with /**/")

    def warn_of_overruled_grants(self) -> None:
        for action in ("read", "write"):
            for entry in self.manifest[action]:
                decision = decide(self.policy, action, _example_path(self.granted_place(entry)))
                if not decision.allowed and decision.origin and decision.origin.kind == "protection":
                    self.warn("protected-grant", entry, f"this is still denied, by {decision.origin}")
