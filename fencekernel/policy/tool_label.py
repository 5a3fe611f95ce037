"""Separates an agent from its tools: which programs keep the agent's label, and what the others lose.

Each other program that the agent starts gets the child profile `tools` stacked on its label. It can then do
only what both profiles allow, and no exec takes a profile off a stack.
"""

import os
from collections.abc import Iterator
from glob import escape, iglob

from fencekernel.policy.decide import decide
from fencekernel.policy.model import AgentPrograms, Origin, Policy
from fencekernel.policy.path_patterns import expand_braces, real_path
from fencekernel.policy.programs import Programs
from fencekernel.policy.protections import DenyRules
from fencekernel.policy.runtimes import runtime_for, runtimes_of
from fencekernel.system.files import read_head

_ORIGIN = Origin("protection", "agent-state", "the agent's login and state, which its tools may not use")


def separate_tools(policy: Policy, programs: Programs) -> None:
    """Fill in the policy's `tool_rules` and `agent_programs`, if it has an agent."""
    agents = [runtime for runtime in runtimes_of(policy) if runtime.agent]
    # A runtime's exemptions are for the agent alone. A trusted request holds for its tools too.
    trusted = [exemption for exemption in policy.exemptions if exemption.origin.kind != "runtime"]
    denials = DenyRules(policy.rules, trusted, policy.missing_folders, policy.private_tmp)
    for runtime in agents:
        for patterns, hides in ((runtime.own, True), (runtime.own_readable, False)):
            for place in programs.places(patterns, runtime):
                denials.deny(place.files, _ORIGIN, hides=hides)
                denials.guard_above(place, _ORIGIN, hides=hides)
    policy.tool_rules = list(dict.fromkeys(denials.rules))
    if policy.tool_rules:
        policy.agent_programs = _agent_programs(policy, programs)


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
    interpreters = []
    if scripts and real_path(policy.binary or "/") not in native:
        nodes = dict.fromkeys(_node_programs(programs))
        interpreters = [path for path in nodes if decide(policy, "exec", path).allowed]
    if interpreters and not policy.binary:
        for path in programs.agents.keys() & native:
            message = f"another agent here runs on node, so a node that {path} starts keeps their logins"
            policy.warn("unenforced", programs.granted[path], f"{message}. Pass one agent as --binary")
    return AgentPrograms(native, scripts, interpreters, [(place.base, place.files) for place in updated])


def _node_programs(programs: Programs) -> Iterator[str]:
    for path in programs.granted:
        if (runtime := runtime_for(path)) and runtime.name == "node":
            yield path
    # A version manager keeps each node beside the commands that were installed with it.
    for command in programs.agents.values():
        if os.path.exists(beside := f"{os.path.dirname(command)}/node"):
            yield real_path(beside)
