"""Fills a run's private folder, builds the command's variables, and checks that an agent can work."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fencekernel.detect.config import read_detection_config
from fencekernel.model.errors import Warn
from fencekernel.model.json_values import JsonObject
from fencekernel.policy.decide import decide
from fencekernel.policy.model import Policy
from fencekernel.policy.network import parse_destination
from fencekernel.policy.options import RUN_VARIABLE
from fencekernel.policy.path_patterns import real_path
from fencekernel.policy.providers import model_url
from fencekernel.policy.runtimes import Runtime, all_runtimes, runtime_of
from fencekernel.policy.services import Service
from fencekernel.policy.storage import policy_from_json, render_policy
from fencekernel.policy.suggest import TURN_NETWORK_ON, suggest_grant
from fencekernel.run import keys, ssh
from fencekernel.run.network import RunNetwork
from fencekernel.run.plan import RunPlan, probe
from fencekernel.run.resolution import resolve_at_launch
from fencekernel.sandbox import environment
from fencekernel.sandbox.launch import LaunchError
from fencekernel.text.masking import is_secret_variable

# An agent does these without its model.
_OFFLINE_ARGUMENTS = {
    "--version",
    "-v",
    "-V",
    "--help",
    "-h",
    "help",
    "mcp",
    "config",
    "doctor",
    "completion",
}


class CommandSetup(NamedTuple):
    """What was learnt from the user's files before a launch."""

    policy: Policy
    # The policy as it is stored.
    stored: str
    variables: dict[str, str]
    keys: list[keys.KeptKey]
    authorities: str
    # The runtime that the program selects.
    runtime: Runtime | None
    enters_at_exec: bool


def _temporary_folder(policy: Policy, folder: object) -> str:
    return "/tmp" if "/tmp" in policy.private_tmp.folders else f"{folder}/tmp"


def _variables(plan: RunPlan, policy: Policy, folder: str) -> dict[str, str]:
    given, temporary = {**plan.environ, **plan.variables}, _temporary_folder(policy, folder)
    variables = environment.command_variables(policy, plan.user, plan.path, temporary, given)
    if plan.client:
        own = environment.callers_variables(plan.environ)
        variables = own | variables | {name: own[name] for name in ("SHELL",) if name in own}
        variables |= {"PWD": plan.workspace} if plan.options.workspace else {}
    # A proxy that the operator names is our proxy's upstream, and the command must not use it.
    chosen = (name for name in plan.variables if not environment.PROXY_VARIABLES.fullmatch(name))
    return variables | {name: plan.variables[name] for name in chosen}


def _look(plan: RunPlan, folder: str) -> JsonObject:
    policy = resolve_at_launch(plan, folder)
    variables = _variables(plan, policy, folder)
    warnings = [] if plan.audited else list(map(str, policy.warnings))
    warnings += environment.missing_keys(policy, variables, is_sudo=plan.client is None)
    require_model(policy, plan.program, plan.argv, variables)
    kept = keys.keys_to_keep(plan, policy, variables, warnings.append)
    if plan.client:
        given = variables.keys() | {one.service.key_variable for one in kept}
        if secrets := sorted(
            name
            for name, value in plan.environ.items()
            if name not in given and is_secret_variable(name, value)
        ):
            warnings.append(
                f"these look like secrets, and are passed only with --env NAME: {', '.join(secrets)}"
            )
        # The analysis reads them again, but by then the command has started.
        if plan.rules or plan.suppress:
            read_detection_config(plan.rules, plan.suppress, warnings.append)
    runtime = runtime_of(plan.program)
    return {
        "policy": render_policy(policy),
        "variables": variables,
        "warnings": warnings,
        "keys": kept,
        "authorities": keys.trusted_authorities(variables) if kept else "",
        "runtime": runtime and runtime.name,
        # The kernel checks no rule for that exec, so a program that the policy refuses goes the other way.
        "enters_at_exec": bool(policy.tool_rules) and decide(policy, "exec", real_path(plan.program)).allowed,
    }


def set_up(plan: RunPlan, folder: str, warn: Warn) -> CommandSetup:
    """Resolve the policy, choose the variables and the keys, and check that an agent can reach its model."""
    found = probe(plan.client, lambda: _look(plan, folder))
    for warning in found["warnings"]:
        warn(warning)
    policy = policy_from_json(json.loads(found["policy"].partition("\n")[2]))
    kept = [keys.KeptKey(Service(*service), key) for service, key in found["keys"]]
    runtime = all_runtimes().get(found["runtime"])
    return CommandSetup(
        policy,
        found["policy"],
        found["variables"],
        kept,
        found["authorities"],
        runtime,
        found["enters_at_exec"],
    )


def final_variables(
    plan: RunPlan, setup: CommandSetup, folder: Path, network: RunNetwork | None
) -> dict[str, str]:
    """Return the command's variables, and put the files that they name in the run's `folder`."""
    policy, variables = setup.policy, dict(setup.variables)
    (folder / "tmp").mkdir(0o700)
    os.chown(folder / "tmp", plan.user.uid, plan.user.gid)
    if network and "ssh" in policy.runtimes:
        ssh.write_clients(
            folder / "ssh", policy, plan.user, network.proxy_port, _temporary_folder(policy, folder)
        )
        variables["PATH"] = plan.variables.get("PATH", f"{folder}/ssh:{variables['PATH']}")
    variables[RUN_VARIABLE] = folder.name.removeprefix("fencekernel-")
    if "git" in policy.runtimes:
        template = _write_git_template(folder / "git-template")
        variables["GIT_TEMPLATE_DIR"] = plan.variables.get("GIT_TEMPLATE_DIR", template)
    if network is None:
        return variables
    return keys.with_stand_ins(variables, setup.keys, network.proxy_url) | network.variables(variables)


def _write_git_template(template: Path) -> str:
    """Write a template for new repositories. The usual one has sample hooks, which cannot be copied."""
    for folder in (template, template / "info"):
        folder.mkdir()
        folder.chmod(0o755)
    (template / "info/exclude").touch()
    (template / "info/exclude").chmod(0o644)
    return os.fspath(template)


def require_model(policy: Policy, program: str, argv: Sequence[str], variables: Mapping[str, str]) -> None:
    """Raise LaunchError if the command is an agent that the policy keeps from its model."""
    runtime = runtime_of(program)
    if runtime is None or not runtime.agent or _OFFLINE_ARGUMENTS.intersection(argv[1:2]):
        return
    url = model_url(runtime, variables)
    wanted = parse_destination(url or "")
    if wanted is None:
        if not policy.network:
            raise LaunchError(
                f"{runtime.name} cannot reach its model", source=policy.source, hint=TURN_NETWORK_ON
            )
        return
    # The import is slow, and most commands are not agents.
    from fencekernel.sandbox.proxy.dial import BlockedError, Dialler, Upstreams, authority_of

    dialler = Dialler(policy, Upstreams())
    try:
        # The runtime's own hosts are public, and need no lookup.
        (dialler.check if wanted.host in runtime.domains else dialler.check_addresses)(wanted)
    except BlockedError as refusal:
        refused = refusal.address or authority_of(wanted)
        fix = suggest_grant(policy, decide(policy, "connect", refused), "connect", refused)
        if not policy.network and wanted.host in runtime.domains:
            fix = TURN_NETWORK_ON
        message = f"{runtime.name} cannot reach its model at {authority_of(wanted)}: {refusal}"
        raise LaunchError(message, source=policy.source, hint=fix or "") from None
