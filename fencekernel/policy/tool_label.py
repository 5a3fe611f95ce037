"""Separates an agent from its tools: which programs keep the agent's label, and what the others lose.

Each other program that the agent starts gets the child profile `tools` stacked on its label. It can then do
only what both profiles allow, and no exec takes a profile off a stack.
"""

import os
from collections.abc import Iterator
from glob import escape, iglob

from fencekernel.model.paths import is_within
from fencekernel.policy.decide import decide
from fencekernel.policy.model import AgentPrograms, Origin, Policy
from fencekernel.policy.path_patterns import PathPattern, expand_braces, real_path
from fencekernel.policy.programs import Programs
from fencekernel.policy.protections import DenyRules, built_in
from fencekernel.policy.runtimes import runtime_for, runtimes_of
from fencekernel.system.files import read_head

_ORIGIN = Origin("protection", "agent-state", "the agent's login and state, which its tools may not use")
_CODE_ORIGIN = Origin(
    "protection", "agent-program", "the agent's own program, which its tools may not change"
)


def separate_tools(policy: Policy, programs: Programs) -> None:
    """Fill in the policy's `tool_rules` and `agent_programs`, if it has an agent."""
    agents = [runtime for runtime in runtimes_of(policy) if runtime.agent]
    # A runtime's exemptions are for the agent alone. A trusted request holds for its tools too.
    trusted = [exemption for exemption in policy.exemptions if exemption.origin.kind != "runtime"]
    lifted = [exemption._replace(secrets=True) for exemption in trusted]
    denials = DenyRules(policy.rules, lifted, policy.missing_folders, policy.private_tmp)
    for runtime in agents:
        for patterns, hides in ((runtime.own, True), (runtime.own_readable, False)):
            for place in programs.places(patterns, runtime):
                denials.deny(place.files, _ORIGIN, hides=hides)
                denials.guard_above(place, _ORIGIN, hides=hides)
    if not denials.rules:
        return
    policy.agent_programs = own = _agent_programs(policy, programs)
    # Whoever can change the agent's code has its login, at the latest when it next starts.
    code = [PathPattern(path) for path in (*own.native, *own.scripts, *own.interpreters)]
    code += (place for runtime in agents for place in programs.places(["${package}/**"], runtime))
    for place in code:
        if denials.is_writable(place.base):
            denials.deny_place(place, _CODE_ORIGIN, hides=False)
    # A request for a whole folder does not open the logins in it.
    logins = DenyRules(policy.rules, trusted, policy.missing_folders, policy.private_tmp)
    if trusted != lifted:
        (protection,) = (found for found in built_in() if found.name == "agent-credentials")
        logins.protect(protection, policy.workspace, policy.home, listing=False, is_supervised=False)
        logins.protect_moved(protection, policy.moved)
    policy.tool_rules = list(dict.fromkeys(denials.rules + logins.rules))


def _agent_programs(policy: Policy, programs: Programs) -> AgentPrograms:
    paths, updated = list(programs.agents), []
    for runtime in runtimes_of(policy):
        for pattern in runtime.own_programs:
            for place in programs.places([pattern], runtime):
                if pattern.startswith("~"):
                    updated.append(place)
                else:
                    choices = expand_braces(place.rest)
                    paths += (path for rest in choices for path in iglob(f"{escape(place.base)}/{rest}"))
    paths = [path for path in dict.fromkeys(paths) if decide(policy, "exec", path).allowed]
    scripts = [path for path in paths if read_head(path, 2) == b"#!"]
    native = [path for path in paths if path not in scripts]
    # These never need a second exec, so the first node that they start is a tool already.
    direct = [path for path in paths if path in native or _is_node(_interpreter_of(path))]
    launched, interpreters = real_path(policy.binary or "/"), []
    if len(direct) < len(paths) and launched not in direct and not _is_node(launched):
        nodes = dict.fromkeys(_node_programs(programs))
        interpreters = [path for path in nodes if decide(policy, "exec", path).allowed]
    if interpreters and not policy.binary:
        for path in programs.agents.keys() & direct:
            message = f"{path} shares this profile with an agent that runs on node"
            message += ", so its own node MCP servers can read the agents' logins"
            policy.warn(
                "unenforced", programs.granted[path], f"{message}. Give each agent a profile of its own"
            )
    helpers = [
        place.files
        for runtime in runtimes_of(policy)
        for place in programs.places(runtime.execute, runtime)
        if any(is_within(place.base, folder.base) for folder in updated)
    ]
    return AgentPrograms(
        native, scripts, interpreters, [(place.base, place.files) for place in updated], helpers
    )


def _interpreter_of(script: str) -> str:
    words = read_head(script, 256)[2:].partition(b"\n")[0].split()
    return os.fsdecode(words[0]) if words else ""


def _is_node(program: str) -> bool:
    runtime = runtime_for(program)
    return runtime is not None and runtime.name == "node"


def _node_programs(programs: Programs) -> Iterator[str]:
    yield from filter(_is_node, programs.granted)
    # A version manager keeps each node beside the commands that were installed with it.
    for command in programs.agents.values():
        if os.path.exists(beside := f"{os.path.dirname(command)}/node"):
            yield real_path(beside)
