"""Finds the runtime that would allow a refused path, so that advice and drafts can name a toolchain."""

from functools import lru_cache

from fencekernel.model.paths import is_within
from fencekernel.policy.decide import Action, decide
from fencekernel.policy.model import Policy
from fencekernel.policy.programs import Programs
from fencekernel.policy.runtimes import all_runtimes, with_included

# Each comes after those that it includes, so that the narrowest is found first.
BASIC = ("shell", "coreutils", "python", "node", "git", "ssh", "zsh")
TOOLCHAINS = ("build", "c", "go", "rust", "java", "ruby")


@lru_cache(maxsize=64)
def _grants_of(name: str, workspace: str, home: str | None) -> Policy:
    policy = Policy(name, name, workspace, home)
    programs = Programs(policy)
    programs.grant_runtime(all_runtimes()[name])
    programs.finish()
    return policy


def allows(name: str, policy: Policy, action: Action, path: str) -> bool:
    """Return whether a runtime grants an action, or spares its tools the need by moving their caches."""
    if decide(_grants_of(name, policy.workspace, policy.home), action, path).allowed:
        return True
    caches = (usual for runtime in with_included([name]) for usual in runtime.caches.values())
    return any(is_within(path, f"{policy.home}/{usual}") for usual in caches)


def toolchain_of(policy: Policy, program: str) -> str | None:
    """Return the narrowest toolchain that a program belongs to. Everyday commands belong to none."""
    found = next((name for name in (*BASIC, *TOOLCHAINS) if allows(name, policy, "exec", program)), None)
    return found if found in TOOLCHAINS else None


def runtime_that_allows(policy: Policy, action: Action, path: str, program: str | None) -> str | None:
    """Return the runtime to suggest for a refused action. The toolchain of `program` is preferred."""
    own = toolchain_of(policy, program) if program else None
    if own and own not in policy.runtimes:
        is_built = action == "exec" and (is_within(path, policy.workspace) or policy.private_tmp.holds(path))
        if is_built or allows(own, policy, action, path):
            return own
    if action == "exec" and policy.private_tmp.holds(path):
        return "build"
    in_home = is_within(path, policy.home or "/home")
    if action == "exec":
        names = (*BASIC, *TOOLCHAINS, *(["developer"] if in_home else []))
    else:
        names = TOOLCHAINS if action == "read" and not path.startswith(("/proc/", "/sys/")) else ()
    for name in names:
        grants = _grants_of(name, policy.workspace, policy.home)
        if decide(grants, action, path).allowed and (action == "exec" or name not in policy.runtimes):
            return name
    return None
