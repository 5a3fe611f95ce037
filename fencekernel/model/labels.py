"""Reads AppArmor labels. A label is a stack of profiles, such as `web//&web//tools`."""

import re
from functools import lru_cache

# The child profiles that our profiles stack on what an agent starts.
TOOLS, AGENT = "tools", "agent"
# A run's profile, with the uid of its user. In the first release, a pid and its start time followed `run-`.
RUN_LABEL = r"[a-z0-9][a-z0-9._-]*\.run-(\d+)-(?:[0-9a-f]{8}|(\d+)-[0-9a-f]{4})"
# It ends the key of one of a profile's audit rules, if they leave out routine reads. No name has a colon.
NARROW_MARK = ":narrow"
_OUR_CHILD = re.compile(rf"//(?:{TOOLS}|{AGENT})$")


@lru_cache(maxsize=256)
def base_label(label: str | None) -> str:
    """Return the part of a label that an agent shares with all its descendants.

    This leaves out our child profiles, a stacked `unconfined`, and what complain mode adds at an exec.
    """
    names = (_OUR_CHILD.sub("", name.partition("//null-")[0]) for name in (label or "").split("//&"))
    return "//&".join(dict.fromkeys(name for name in names if name != "unconfined")) or label or ""


def is_tool(label: str | None) -> bool:
    """Return whether a label is that of an agent's shell, tool or MCP server."""
    return any(name.endswith(f"//{TOOLS}") for name in (label or "").split("//&"))


def is_enforced(attribute: str, profile: str) -> bool:
    """Return whether the text of a /proc/PID/attr file says that `profile` is enforced.

    With kernel.apparmor_restrict_unprivileged_unconfined, the kernel stacks it on `unconfined`, and the mode
    of such a stack is `mixed` whatever the profile's own.
    """
    stacks = (f"{profile}//&unconfined", f"unconfined//&{profile}")
    accepted = [f"{stack} ({mode})" for stack in stacks for mode in ("enforce", "mixed")]
    return attribute.strip() in (f"{profile} (enforce)", *accepted)
