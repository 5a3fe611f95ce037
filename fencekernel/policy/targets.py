"""Turns a path or a program's name, as a person writes it, into what `decide` takes."""

import os
import re

from fencekernel.model.paths import absolute
from fencekernel.policy.decide import Action
from fencekernel.policy.model import Policy
from fencekernel.policy.path_patterns import resolve_links
from fencekernel.policy.programs import Programs


def resolve_target(policy: Policy, action: Action, target: str) -> str:
    if action == "connect":
        return target
    if action == "exec" and "/" not in target:
        target = next(iter(Programs(policy, lambda _: False).find(target)), f"/usr/bin/{target}")
    start, rest = re.match(r"(\$\{workspace\}(?=/|$)|~(?=/|$)|/|)(.*)", target, re.DOTALL).groups()  # type: ignore[union-attr]
    # Links come before `..`, as they do for the kernel.
    path = resolve_links(
        f"{absolute(start if start in ('~', '/') else '.', policy.workspace, policy.home)}/{rest}"
    )[0]
    return path.rstrip("/") + "/" if os.path.isdir(path) or target.endswith("/") else path
