"""The policy of a detonation: enough rope for a skill to show its hand, on the stage and nowhere else."""

from fencekernel.policy import protections
from fencekernel.policy.model import EXECUTE, MAP, READ, WRITE, Exemption, FileRule, Origin, Policy
from fencekernel.policy.path_patterns import PathPattern
from fencekernel.policy.protections import DenyRules
from fencekernel.skills.detonate.decoys import HOME, WORKSPACE, WRITABLE

_ORIGIN = Origin("binary", "detonate", "its own policy")


def _rule(modes: str, pattern: str) -> FileRule:
    return FileRule(True, modes, PathPattern("/", pattern, braces=True).glob, _ORIGIN)


_STAGE = "{" + ",".join(path[1:] for path in WRITABLE) + "}/**"
AUDITED = (_rule("rw", _STAGE),)


def detonation_policy() -> Policy:
    policy = Policy("detonation", "detonate", WORKSPACE, HOME)
    policy.network = _ORIGIN
    policy.rules = [
        _rule(WRITE + MAP, _STAGE),
        _rule(EXECUTE, _STAGE),
        _rule(EXECUTE + MAP, "{usr,bin,sbin,lib,lib32,lib64,opt,run}/**"),
        _rule(READ, "{etc,proc,sys,var/lib/dpkg,var/cache/fontconfig}/**"),
        _rule("rw", "dev/{null,zero,full,random,urandom,tty}"),
        _rule(READ, "{dev,var,root,srv,mnt,media}"),
        FileRule(True, READ, PathPattern("/").glob, _ORIGIN),
    ]
    # The host's own secrets stay closed, even where anyone may read them.
    denials = DenyRules([], [Exemption(path, True, True, _ORIGIN) for path in WRITABLE], [])
    for protection in (each for each in protections.built_in() if each.category == "secret"):
        for glob in protections.covered(protection, None, None):
            denials.deny(glob, protection.origin, hides=True)
    policy.rules += denials.rules
    return policy
