"""Resolves a run's policy, at its launch and for each grant. Call these through `probe`."""

import os
from collections.abc import Iterable

from fencekernel.model.grant import Grant
from fencekernel.policy.ceiling import Ceiling
from fencekernel.policy.grants import check_effect, origin_of
from fencekernel.policy.manifest import Manifest
from fencekernel.policy.model import EXECUTE, READ, FileRule, Origin, Policy, PrivateTmp
from fencekernel.policy.options import LauncherGrants, ResolveOptions
from fencekernel.policy.path_patterns import PathPattern
from fencekernel.policy.resolve import resolve
from fencekernel.run.plan import RunPlan
from fencekernel.sandbox import environment
from fencekernel.sandbox.user_folders import fill_cache, make_folders


def launcher_grants(folder: str | None = None) -> LauncherGrants:
    """Return the grants for a run's private folder, or with no `folder` for that of any run."""
    origin = Origin("binary", "run", "its private folder")
    base, inside = (folder, "") if folder else ("/tmp", "fencekernel-*/")
    grants = (
        FileRule(True, READ, PathPattern(base, f"{inside}node-proxy.cjs").top, origin),
        FileRule(True, READ, PathPattern(base, f"{inside}git-template/**").glob, origin),
        # The folder is on PATH, and programs such as uv list each folder that is.
        FileRule(True, READ, PathPattern(base, f"{inside}ssh/**").glob, origin),
        FileRule(True, EXECUTE, PathPattern(base, f"{inside}ssh/*").top, origin),
    )
    return LauncherGrants(grants, temporary=PathPattern(base, f"{inside}tmp/**"), supervises_git=True)


def _on_disk(paths: Iterable[str]) -> tuple[str, ...]:
    """Return the absolute paths of those that are files or folders, and not streams. Links are kept."""
    found = (path for path in paths if os.path.isfile(path) or os.path.isdir(path))
    return tuple(os.path.join(os.getcwd(), path) for path in found if path != "-")


def options_for(plan: RunPlan, folder: str, mounted: PrivateTmp | None = None) -> ResolveOptions:
    ours = launcher_grants(folder)
    launch = ours._replace(
        grants=(*ours.grants, *plan.grants),
        sealed=_on_disk(plan.sealed),
        hidden=_on_disk(plan.hidden),
        program_folders=tuple(environment.users_folders(plan.home, os.environ)),
        # `learn` sees the host's /tmp, since it cannot know beforehand what the work needs there.
        private_tmp=not plan.audited,
        mounted=mounted,
    )
    binary, variables = plan.options.binary or plan.program, {**os.environ, **plan.variables}
    return ResolveOptions(
        plan.workspace, plan.home, binary, plan.options.trust, launch=launch, variables=variables
    )


def _with_folders(plan: RunPlan, policy: Policy, manifest: Manifest, options: ResolveOptions) -> Policy:
    if missing := policy.missing_folders + policy.needed_folders:
        make_folders(missing, plan.user.uid, plan.user.gid)
        return resolve(manifest, options)
    return policy


def resolve_at_launch(plan: RunPlan, folder: str) -> Policy:
    options, ceiling = options_for(plan, folder), plan.client.ceiling if plan.client else None
    manifest = ceiling.with_denials(plan.manifest) if ceiling else plan.manifest
    policy = resolve(manifest, options)
    if ceiling:
        ceiling.check_manifest(manifest, policy, trust=plan.options.trust)
    policy = _with_folders(plan, policy, manifest, options)
    fill_cache(policy, plan.user.uid, plan.user.gid)
    return policy


def resolve_with_grants(
    plan: RunPlan, options: ResolveOptions, new: Grant | None, ceiling: Ceiling | None
) -> Policy:
    """`ceiling` is the one in force now, and is needed if a user gave any of the grants in `options`."""
    manifest, at_launch = plan.manifest, plan.client.ceiling if plan.client else None
    for bound in filter(None, (at_launch, ceiling)):
        manifest = bound.with_denials(manifest)
    policy = resolve(manifest, options)
    # The manifest's links may lead somewhere else by now.
    if at_launch:
        at_launch.check_manifest(manifest, policy, trust=plan.options.trust)
    if ceiling:
        ceiling.check_origins(policy, {origin_of(grant) for grant in options.grants if not grant.by_root})
    if new is None:
        return policy
    check_effect(policy, new)
    return _with_folders(plan, policy, manifest, options)
