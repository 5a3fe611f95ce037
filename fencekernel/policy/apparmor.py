"""Renders a policy as an AppArmor profile."""

import re
import shlex
from collections.abc import Iterator, Sequence

import jinja2

from fencekernel.model.errors import InputError
from fencekernel.policy import aare
from fencekernel.policy.model import FileRule, Origin, Policy
from fencekernel.policy.prune import with_merged_trees, without_repeated_grants
from fencekernel.policy.workspace_cache import launch_line
from fencekernel.system import data
from fencekernel.system.files import MARKER
from fencekernel.text.display import printable, shorten
from fencekernel.text.masking import mask

UNIX_SOCKETS = (
    "a profile cannot close Unix sockets on Debian 12 or 13: D-Bus, Docker, ssh-agent and tmux stay "
    "reachable as far as their own permissions allow. `fencekernel run` closes them"
)


def slug(text: str) -> str:
    """Return the valid profile name that is closest to `text`."""
    name = re.sub(r"[^a-z0-9._]+", "-", text[:200].lower()).strip("._-")[:64]
    return name if name not in ("", "unconfined") else "my-agent"


def check_name(
    name: str, *, source: str | None = None, line: int | None = None, option: str = "--name "
) -> str:
    if re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,63}", name) and name != "unconfined":
        return name
    raise InputError(
        f"{shorten(name, 80)!r} cannot name a profile: use up to 64 of a-z 0-9 . _ - and not 'unconfined'",
        source=source,
        line=line,
        hint=f"try {option}{slug(name)}",
    )


def _lines(rule: FileRule) -> Iterator[str]:
    path = aare.quoted(rule.glob)
    if not rule.allow:
        # A plain `deny` would not log the denial.
        yield f"audit deny {path} {rule.modes},"
        return
    yield f"{path} {rule.modes.replace('l', '').replace('x', 'ix')},"
    if "l" in rule.modes:
        # `subset` refuses a link that would have more rights than the file it is made to.
        yield f"link subset {path} -> {path},"


def render_profile(
    policy: Policy,
    name: str,
    audited: Sequence[FileRule] = (),
    *,
    audits_sockets: bool = False,
    in_namespace: bool = False,
) -> str:
    """Return the profile's text. The kernel logs each use of an `audited` grant, with links resolved."""
    groups: dict[Origin, dict[str, None]] = {}
    for rule in with_merged_trees(without_repeated_grants(policy.rules)):
        groups.setdefault(rule.origin, {}).update(dict.fromkeys(_lines(rule)))
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(data.folder("profiles")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["comment"] = lambda text: shorten(printable(mask(str(text))), 400)
    environment.filters["whole_comment"] = printable
    return environment.get_template("profile.j2").render(
        marker=MARKER,
        name=check_name(name),
        policy=policy,
        groups=groups,
        launch=shlex.join(launch_line(policy, name)),
        audits_sockets=audits_sockets,
        in_namespace=in_namespace,
        audited=[f"audit {next(_lines(rule))}" for rule in audited],
        notes=[*policy.warnings, UNIX_SOCKETS],
    )
