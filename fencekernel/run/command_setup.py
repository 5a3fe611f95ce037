"""Fills a run's private folder, builds the command's variables, and checks that an agent can work."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from fencekernel.policy.decide import decide
from fencekernel.policy.model import Policy
from fencekernel.policy.network import parse_destination
from fencekernel.policy.options import RUN_VARIABLE
from fencekernel.policy.path_patterns import real_path
from fencekernel.policy.providers import model_url
from fencekernel.policy.runtimes import runtime_for
from fencekernel.policy.suggest import TURN_NETWORK_ON, suggest_grant
from fencekernel.run import ssh
from fencekernel.run.network import RunNetwork
from fencekernel.run.plan import RunPlan
from fencekernel.sandbox import environment
from fencekernel.sandbox.launch import LaunchError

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


def prepare_variables(
    plan: RunPlan, policy: Policy, path: list[str], folder: Path, network: RunNetwork | None
) -> dict[str, str]:
    """Return the command's variables, and put the files that they name in the run's `folder`."""
    (folder / "tmp").mkdir(0o700)
    os.chown(folder / "tmp", plan.user.uid, plan.user.gid)
    temporary = "/tmp" if "/tmp" in policy.private_tmp.folders else f"{folder}/tmp"
    if network and "ssh" in policy.runtimes:
        ssh.write_clients(folder / "ssh", policy, plan.user, network.proxy_port, temporary)
        path = [f"{folder}/ssh", *path]
    variables = environment.command_variables(
        policy, plan.user, path, temporary, {**os.environ, **plan.variables}
    )
    variables[RUN_VARIABLE] = folder.name.removeprefix("fencekernel-")
    if "git" in policy.runtimes:
        variables["GIT_TEMPLATE_DIR"] = _write_git_template(folder / "git-template")
    for name, value in plan.variables.items():
        # A proxy that the operator names is our proxy's upstream, and the command must not use it.
        if not environment.PROXY_VARIABLES.fullmatch(name):
            variables[name] = value
    return variables | (network.variables(variables) if network else {})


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
    runtime = runtime_for(real_path(program)) or runtime_for(program)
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
