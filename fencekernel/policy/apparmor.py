"""Renders a policy as an AppArmor profile."""

import re
import shlex
from collections.abc import Iterator, Sequence
from functools import cache

import jinja2

from fencekernel.model.errors import InputError
from fencekernel.model.labels import AGENT, TOOLS
from fencekernel.policy import aare
from fencekernel.policy.globs import Either, Exclusion, Glob, literal, subtract
from fencekernel.policy.model import AgentPrograms, FileRule, Origin, Policy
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


def _is_exact(glob: Glob) -> bool:
    """Return whether a glob has no wildcard. For a program's label, such a rule overrides one that has."""
    return all(
        all(map(_is_exact, token.options)) if isinstance(token, Either) else isinstance(token, int)
        for token in glob
    )


def _stack(name: str, child: str) -> str:
    # The whole stack is named. With `-> &child`, a program that has a profile of its own would leave ours.
    return f'px -> "{name}//&{name}//{child}"'


def _agent_lines(agent: AgentPrograms, name: str) -> Iterator[str]:
    """Yield the rules for the programs that keep the agent's label.

    An agent that is a script reaches node by a second exec. The `agent` profile marks that this is over.
    """
    started = _stack(name, AGENT) if agent.interpreters else "ix"
    programs = [*map(literal, agent.native + agent.interpreters), *(glob for _, glob in agent.updated)]
    yield from (f"{aare.quoted(glob)} rm{started}," for glob in programs)
    yield from (f"{aare.quoted(literal(path))} rmix," for path in agent.scripts)
    yield from (f"{aare.quoted(glob)} rm{_stack(name, TOOLS)}," for glob in agent.helpers)


def _tool_lines(rule: FileRule, agent: AgentPrograms, name: str) -> Iterator[str]:
    """Yield the lines for a grant to execute, in a profile whose agent is kept apart from its tools."""
    # The parser refuses two rules of the same rank that give one program different labels.
    exclusions = [Exclusion(f"{folder}/", tree=True) for folder, _ in agent.updated]
    if _is_exact(rule.glob):
        exclusions += map(Exclusion, agent.native + agent.scripts + agent.interpreters)
    modes, rest = "".join(dict.fromkeys(rule.modes.replace("x", "") + "m")), subtract(rule.glob, exclusions)
    if rest and rest != [rule.glob]:
        yield f"{aare.quoted(rule.glob)} {modes},"
    yield from (f"{aare.quoted(glob)} {modes}{_stack(name, TOOLS)}," for glob in rest)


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


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(data.folder("profiles")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["comment"] = lambda text: shorten(printable(mask(str(text))), 400)
    environment.filters["whole_comment"] = printable
    return environment.get_template("profile.j2")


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
    agent = policy.agent_programs
    for rule in with_merged_trees(without_repeated_grants(policy.rules)):
        lines = _tool_lines(rule, agent, name) if agent and rule.allow and "x" in rule.modes else _lines(rule)
        groups.setdefault(rule.origin, {}).update(dict.fromkeys(lines))
    return _template().render(
        marker=MARKER,
        name=check_name(name),
        policy=policy,
        groups=groups,
        agent_lines=list(_agent_lines(agent, name)) if agent else [],
        tool_lines=[line for rule in policy.tool_rules for line in _lines(rule)],
        interpreters=[aare.quoted(literal(path)) for path in agent.interpreters] if agent else [],
        launch=shlex.join(launch_line(policy, name)),
        audits_sockets=audits_sockets,
        in_namespace=in_namespace,
        audited=[f"audit {next(_lines(rule))}" for rule in audited],
        notes=[*policy.warnings, UNIX_SOCKETS],
    )
