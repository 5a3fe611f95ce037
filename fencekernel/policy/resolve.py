"""Resolves a manifest, for one workspace and one user, to a `Policy`."""

import os
import re
from collections.abc import Mapping
from functools import cache

from fencekernel.model.errors import InputError
from fencekernel.model.paths import STATE_FOLDER, is_within
from fencekernel.policy import globs, grants, protections
from fencekernel.policy.agent_folders import moved_folders
from fencekernel.policy.decide import Action, decide
from fencekernel.policy.extends import with_bases
from fencekernel.policy.git_layout import NAMED_BY_SETTINGS, SHARED_REPOSITORY, GitLayout
from fencekernel.policy.globs import Matcher
from fencekernel.policy.manifest import Entry, Manifest
from fencekernel.policy.model import (
    EXECUTE,
    READ,
    WRITE,
    Diagnostic,
    DiagnosticCode,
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
    reading_links_once,
    real_path,
    resolve_links,
)
from fencekernel.policy.private_tmp import is_runtimes_scratch, private_globs, private_tmp_for
from fencekernel.policy.programs import Programs
from fencekernel.policy.protections import DenyRules
from fencekernel.policy.requests import Requests
from fencekernel.policy.runtimes import all_runtimes, nameable, runtimes_of
from fencekernel.policy.tool_label import separate_tools
from fencekernel.policy.workspace_cache import CACHES, cache_folder
from fencekernel.system.files import in_shared_folder
from fencekernel.system.yamlfile import did_you_mean
from fencekernel.text.display import shorten

_BRACKETS_OR_BRACES = re.compile(r"\[[^][]+\]|\{[^{},]*,[^{}]*\}")
_ACCESS: tuple[tuple[Action, str], ...] = (("read", READ), ("write", WRITE))
# Programs expect these in a home, and no grant should have to cover one whole.
_STANDARD_FOLDERS = (".cache", ".config", ".local/share", ".local/state")


def resolve(manifest: Manifest, options: ResolveOptions) -> Policy:
    manifest = with_bases(manifest, options.home).with_entries(grants.entries(options.grants))
    with reading_links_once():
        return _Resolver(manifest, options).resolve()


class _Resolver:
    def __init__(self, manifest: Manifest, options: ResolveOptions) -> None:
        self.manifest, self.options, self.launch = manifest, options, options.launch or LauncherGrants()
        real = os.path.realpath if options.local else os.path.normpath
        home = real(options.home) if options.home else None
        self.policy = Policy(manifest["name"][0].text, manifest.source, real(options.workspace), home)
        self.policy.manifest = os.path.realpath(manifest.source)
        self.policy.version = next((entry.text for entry in manifest["version"]), None)
        self.policy.purpose = [entry.text for entry in manifest["purpose"]]
        own_variables: Mapping[str, str] = os.environ if options.local else {}
        self._variables = own_variables if options.variables is None else options.variables
        self._git = GitLayout(self.policy.workspace, home)
        self.policy.git_folders = self._git.unusual_folders
        written = [self.place(entry) for entry in manifest["write"]]
        written += [expand_pattern(old, self.policy.workspace, home) for old in options.written_before]
        written += [place._replace(base=real_path(place.base)) for place in written]
        # Every agent can write its own state folders, whether in this run or in another.
        written += [
            expand_pattern(pattern, self.policy.workspace, home, braces=True)
            for runtime in all_runtimes().values()
            for pattern in (*runtime.write, *runtime.own, *(f"{folder}/**" for folder in runtime.state))
            if home and pattern.startswith("~") and pattern.endswith("/**")
        ]
        if home:
            self.policy.moved = moved_folders(self._variables, self.policy.workspace, home)
            self.policy.cache = cache_folder(self.policy.workspace, home)
            caches = f"{home}/{CACHES}"
            if options.local:
                caches = real_path(caches)
                self.policy.cache = f"{caches}/{os.path.basename(self.policy.cache)}"
            written.append(PathPattern(caches, "**"))
            written += [PathPattern(start, "**") for start in self.policy.moved.values()]
        self._written = Matcher([place.glob for place in written])
        self._in_shared_folder = cache(lambda folder: in_shared_folder(f"{folder}/x"))

    def resolve(self) -> Policy:
        self.policy.rules += self.launch.grants
        self.grant_files()
        self.grant_network()
        programs = self.grant_programs()
        self.grant_requests()
        grants.apply(self.policy, self.options.grants)
        if "git" in self.policy.runtimes:
            self.grant_git()
        self.grant_temporary()
        self.grant_terminals()
        denials = self.deny(programs)
        self.policy.rules = list(dict.fromkeys(self.policy.rules))
        separate_tools(self.policy, programs)
        runs_built = any(runtime.runs_built for runtime in runtimes_of(self.policy))
        for path, origin in () if runs_built else programs.granted.items():
            # The first check is cheap, and saves matching most paths against the whole policy.
            if denials.is_writable(path) and decide(self.policy, "write", path).allowed:
                self.warn_of_writable_program(path, origin)
        self.warn_of_overruled_grants()
        if self.options.local:
            self.note_needed_folders()
        if tools := self.manifest["tools"]:
            message = "permissions.tools names an agent's tools, which the kernel cannot see"
            self.warn("unenforced", tools[0], message)
        return self.policy

    @property
    def _own_files(self) -> tuple[str, ...]:
        return os.path.realpath(self.manifest.source), *self.manifest.bases

    def warn(self, code: DiagnosticCode, entry: Entry, message: str) -> None:
        self.policy.warn(code, self.origin(entry), message)

    def origin(self, entry: Entry) -> Origin:
        return self.manifest.origin(entry)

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
        return (
            in_workspace
            or bool(self._written.matches(path))
            or self._in_shared_folder(path.rpartition("/")[0])
        )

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
        for name, modes in _ACCESS:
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
        programs.skips_missing = self.launch.private_tmp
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
            origin = Origin("runtime", "hook", "the manifest")
            policy.rules += (FileRule(True, READ, PathPattern(path).top, origin) for path in self._own_files)
        for runtime in runtimes_of(policy):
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
            if self._written.matches(place.example):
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
        enabling = {entry.source for entry in manifest["network"]}
        if enabling and (off := [entry for entry in manifest["not_network"] if entry.source not in enabling]):
            message = f"the network stays off, because of {self.origin(off[0])}"
            self.warn("network-off", manifest["network"][0], message)
        elif manifest["network"]:
            policy.network = self.origin(manifest["network"][0])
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
        requests = Requests(
            self.manifest, self.policy, self.place, self.granted_place, trust=self.options.trust
        )
        requests.lift_protections()
        self.policy.addresses = self.destinations(requests.trusted("addresses"))
        requests.open_sockets(self._variables)
        requests.open_services()

    def grant_git(self) -> None:
        """Grant what git needs from outside the workspace: included settings, and a worktree's repository."""
        policy = self.policy
        origin = NAMED_BY_SETTINGS
        for path in self._git.readable:
            place = PathPattern(resolve_links(path, self.could_be_planted)[0])
            policy.rules.append(FileRule(True, READ, place.top, origin))
        if (folder := self._git.shared_folder) and not is_within(folder, policy.workspace):
            origin = SHARED_REPOSITORY
            # The repository gets the access that it would have if it were in the workspace.
            granted = policy.with_rules(policy.rules)
            for action, modes in _ACCESS:
                if decide(granted, action, f"{policy.workspace}/.git/index").allowed:
                    policy.rules.append(FileRule(True, modes, PathPattern(folder, "**").glob, origin))

    def grant_temporary(self) -> None:
        """Grant the temporary folders, and let a build run what it makes."""
        policy, temporary = self.policy, self.launch.temporary
        origin = Origin("binary", "run", "its private folder")
        if self.options.launch is None and policy.cache:
            temporary = PathPattern(f"{policy.cache}/tmp", "**")
            origin = Origin("runtime", "base", "this workspace's temporary folder")
        folders = [temporary.glob] if temporary else []
        policy.rules += (FileRule(True, WRITE, glob, origin) for glob in folders)
        if self.launch.private_tmp:
            policy.private_tmp = self.launch.mounted or private_tmp_for(policy)
            private = private_globs(policy.private_tmp)
            # These are covered now, and each would add to the time that the profile takes to compile.
            policy.rules = [
                rule for rule in policy.rules if not is_runtimes_scratch(rule, policy.private_tmp)
            ]
            policy.rules += (FileRule(True, WRITE, glob, origin) for glob in private)
            folders += private
        for runtime in runtimes_of(policy):
            if runtime.runs_built:
                roots = [PathPattern(root, "**").glob for root in (policy.workspace, policy.cache) if root]
                origin = Origin("runtime", runtime.name, runtime.summary)
                # Without `r`: a workspace that may not be read stays so.
                policy.rules += (FileRule(True, "mx", glob, origin) for glob in roots + folders)

    def grant_terminals(self) -> None:
        """Grant pseudo-terminals. No rule can tell a program's own from the user's other terminals."""
        opens_own = [entry for entry in self.manifest["write"] if entry.text == "/dev/ptmx"]
        if self.options.launch is None and not opens_own:
            # A terminal that is open already needs no rule. This lets `echo > /dev/stderr` reopen it.
            modes, origin = "w", Origin("runtime", "base", "writing to the terminal")
        elif opens_own:
            modes, origin = "rw", self.origin(opens_own[0])
        else:
            modes, origin = "rw", Origin("binary", "run", "its own terminals")
        self.policy.rules.append(FileRule(True, modes, PathPattern("/dev/pts", "*").top, origin))

    def note_needed_folders(self) -> None:
        """List the missing folders above a write grant, which the grant itself does not let anyone create."""
        policy = self.policy
        above = [os.path.dirname(self.place(entry).base) for entry in self.manifest["write"]]
        above += [
            self.place(entry).base
            for entry in self.manifest["write"]
            if self.place(entry).rest not in ("", "**")
        ]
        if policy.home and os.path.isdir(policy.home):
            above += [f"{policy.home}/{name}" for name in _STANDARD_FOLDERS]
        for folder in dict.fromkeys(above):
            if os.path.lexists(folder) or resolve_links(folder, self.could_be_planted)[1]:
                continue
            # The command can create what it may write, as long as the folder above that exists.
            while (decision := decide(policy, "write", f"{folder}/")).allowed and folder != "/":
                folder = os.path.dirname(folder)
            if not os.path.lexists(folder) and not self._is_protected(folder, decision.origin):
                policy.needed_folders.append(folder)

    def _is_protected(self, folder: str, denial: Origin | None) -> bool:
        # A folder above a protected path is denied too, but an empty one does no harm.
        return denial is not None and decide(self.policy, "write", f"{folder}/x/").origin == denial

    def deny(self, programs: Programs) -> DenyRules:
        policy = self.policy
        denials = DenyRules(policy.rules, policy.exemptions, policy.missing_folders, policy.private_tmp)
        for name in ("deny", "deny_write"):
            for entry in self.manifest[name]:
                place = self.place(entry)
                for denied in dict.fromkeys((place, place._replace(base=real_path(place.base)))):
                    denials.deny_place(denied, self.origin(entry), hides=name == "deny")
                self.warn_of_weak_denial(denials, entry, place)
        listing = self.options.lists_secrets
        supervised = self.launch.supervises_git and "git" in policy.runtimes
        for protection in protections.built_in():
            denials.protect(
                protection, policy.workspace, policy.home, listing=listing, is_supervised=supervised
            )
            denials.protect_moved(protection, policy.moved)
        origin = Origin("protection", "git-settings", "this repository's own hooks and settings")
        for place in self._git.protected():
            denials.deny_place(place, origin, hides=False)
        origin = Origin("protection", "manifest", "the manifest itself")
        for path in filter(denials.is_writable, self._own_files):
            denials.deny_place(PathPattern(path), origin, hides=False)
        denials.guard_links(os.path.join(os.getcwd(), self.manifest.source), origin)
        origin = Origin("protection", "user-programs", "the agent's program")
        for real, path in programs.agents.items():
            # The project's own packages are for the work to update.
            if not is_within(real, policy.workspace):
                denials.guard_links(path, origin)
                if denials.is_writable(real):
                    denials.deny_place(PathPattern(real), origin, hides=False)
        self.deny_operators_files(denials)
        policy.rules += denials.rules
        for folder in policy.missing_folders:
            if not folder.endswith(STATE_FOLDER):
                message = (
                    f"{folder} does not exist, so the agent may create it, and may replace it to bypass the "
                    "protection of its settings. Create it and compile again"
                )
                policy.warnings.append(Diagnostic("missing-folder", message))
        return denials

    def deny_operators_files(self, denials: DenyRules) -> None:
        origin = Origin("protection", "report", "this run's report or recording")
        for path in self.launch.sealed:
            denials.guard_links(path, origin)
            if denials.is_writable(real := real_path(path)):
                denials.deny_place(PathPattern(real), origin, hides=False)
        origin = Origin("protection", "operator-files", "a file that this run's options name")
        for path in self.launch.hidden:
            denials.guard_links(path, origin)
            denials.deny_place(PathPattern(real_path(path)), origin, hides=True)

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
                decision = decide(self.policy, action, self.granted_place(entry).example)
                if not decision.allowed and decision.origin and decision.origin.kind == "protection":
                    self.warn("protected-grant", entry, f"this is still denied, by {decision.origin}")
