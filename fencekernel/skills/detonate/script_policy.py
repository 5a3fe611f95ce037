"""The policy of a detonation: a skill may use the decoy files freely, but only read and run the host's."""

from fencekernel.policy import protections
from fencekernel.policy.model import EXECUTE, MAP, READ, WRITE, Exemption, FileRule, Origin, Policy
from fencekernel.policy.path_patterns import PathPattern
from fencekernel.skills.detonate.decoys import HOME, WORKSPACE, WRITABLE

_ORIGIN = Origin("binary", "detonate", "its own policy")


def _rule(modes: str, pattern: str) -> FileRule:
    return FileRule(True, modes, PathPattern("/", pattern, braces=True).glob, _ORIGIN)


_DECOY_FILES = "{" + ",".join(path[1:] for path in WRITABLE) + "}/**"
AUDITED = (_rule("rw", _DECOY_FILES),)


def detonation_policy() -> Policy:
    policy = Policy("detonation", "detonate", WORKSPACE, HOME)
    policy.network = _ORIGIN
    policy.rules = [
        _rule(WRITE + MAP, _DECOY_FILES),
        _rule(EXECUTE, _DECOY_FILES),
        _rule(EXECUTE + MAP, "{usr,bin,sbin,lib,lib32,lib64,opt,run}/**"),
        _rule(READ, "{etc,proc,sys,var/lib/dpkg,var/cache/fontconfig}/**"),
        _rule("rw", "dev/{null,zero,full,random,urandom,tty}"),
        _rule(READ, "{dev,var,root,srv,mnt,media}"),
        FileRule(True, READ, PathPattern("/").glob, _ORIGIN),
    ]
    # The host's own secrets are denied, even those that are world-readable.
    denials = protections.DenyRules([], [Exemption(path, True, True, _ORIGIN) for path in WRITABLE], [])
    for protection in protections.built_in():
        if protection.category == "secret":
            for glob in protections.covered(protection, None, None):
                denials.deny(glob, protection.origin, hides=True)
    policy.rules += denials.rules
    return policy
