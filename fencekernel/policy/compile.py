"""Compiles a manifest for this host, and answers whether it allows a path, program or host."""

import os
from dataclasses import dataclass
from typing import Literal, get_args

from fencekernel.model.errors import InputError
from fencekernel.policy.apparmor import check_name, render_profile
from fencekernel.policy.decide import Action, decide
from fencekernel.policy.lint import over_broad
from fencekernel.policy.manifest import Manifest
from fencekernel.policy.model import Diagnostic
from fencekernel.policy.options import ManifestOptions
from fencekernel.policy.path_patterns import real_path
from fencekernel.policy.programs import Programs
from fencekernel.policy.requests import SSH_AGENT
from fencekernel.policy.resolve import resolve
from fencekernel.policy.suggest import suggest_grant
from fencekernel.system.users import local_home


@dataclass(frozen=True)
class AccessDecision:
    """Whether a manifest allows an action. As a boolean, it equals `allowed`."""

    allowed: bool
    action: Action
    # A file's absolute path with links resolved, or the host as it was given.
    target: str
    reason: str
    # "run" where only `fencekernel run` can enforce it, and a profile alone cannot.
    enforced_by: Literal["profile", "run"]
    # The change to the manifest that would allow it, if one would.
    fix: str | None

    def __bool__(self) -> bool:
        return self.allowed


class CompiledPolicy:
    """A manifest, resolved for one workspace and one home on this host."""

    def __init__(self, manifest: Manifest, options: ManifestOptions) -> None:
        workspace = os.path.abspath(options.workspace or ".")
        if os.path.exists(workspace) and not os.path.isdir(workspace):
            hint = "give --workspace the agent's working folder"
            raise InputError("is not a folder", source=workspace, hint=hint)
        home = local_home(options.home, options.user)
        self.manifest, self.options = manifest, options
        self.resolved = resolve(manifest, options.at(workspace, home))
        warnings = self.resolved.warnings
        if not os.path.exists(workspace):
            warnings.append(Diagnostic("missing-folder", f"the workspace {workspace} does not exist"))
        uses_home = any(entry.text[0] == "~" for entry in manifest["read"] + manifest["write"])
        if uses_home and home == "/root" and not options.names_home:
            message = "~ is assumed to be root's home. If the agent runs as someone else, pass --user"
            warnings.append(Diagnostic("root-home", message))

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """The warnings about the manifest, and then its over-broad grants."""
        return [*self.resolved.warnings, *over_broad(self.resolved)]

    def decide(
        self, action: Action, target: str | os.PathLike[str], *, as_tool: bool = False
    ) -> AccessDecision:
        """Say whether an action is allowed. `target` is a path, a program's name, or a host or URL.

        The answer is for the launched program, or with `as_tool` for an agent's shells and MCP servers.
        """
        if action not in get_args(Action):
            raise ValueError(f"{action!r} is not an action; use one of: {', '.join(get_args(Action))}")
        resolved = self._resolve_target(action, os.fspath(target))
        decision = decide(self.resolved.for_tools if as_tool else self.resolved, action, resolved)
        fix = suggest_grant(self.resolved, decision, action, resolved)
        return AccessDecision(decision.allowed, action, resolved, decision.reason, decision.enforced_by, fix)

    def profile_name(self, chosen: str | None = None) -> str:
        if chosen is not None:
            return check_name(chosen)
        entry = self.manifest["name"][0]
        return check_name(entry.text, source=self.manifest.source, line=entry.line)

    def to_apparmor(self, name: str | None = None) -> str:
        """Return the AppArmor profile. It has the manifest's name unless `name` is given."""
        return render_profile(self.resolved, self.profile_name(name))

    def _resolve_target(self, action: Action, target: str) -> str:
        policy = self.resolved
        if action == "connect":
            if target == SSH_AGENT:
                target = os.environ.get("SSH_AUTH_SOCK") or f"unix:{SSH_AGENT}"
            elif target.startswith(("./", "~/")):
                return self._resolve_target("read", target)
            path = target.removeprefix("unix:")
            return target.removesuffix(path) + real_path(path) if path[:1] == "/" else target
        if action == "exec" and "/" not in target:
            target = next(iter(Programs(policy).find(target)), f"/usr/bin/{target}")
        first, _, rest = target.partition("/")
        roots = {"${workspace}": policy.workspace, "~": policy.home, "": "/" if target else policy.workspace}
        # Not normalised: links are followed before `..`, as the kernel does it.
        joined = f"{roots[first]}/{rest}" if first in roots else f"{policy.workspace}/{target}"
        path = real_path(joined)
        return path.rstrip("/") + "/" if os.path.isdir(path) or target.endswith("/") else path
