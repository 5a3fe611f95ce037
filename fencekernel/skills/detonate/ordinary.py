"""Says what is ordinary for a skill, where the rules for an agent's session would judge otherwise."""

from collections.abc import Mapping, Set

from fencekernel.agents.programs import program_list, programs_that_own
from fencekernel.detect.context import Context
from fencekernel.detect.fields.routine import tool_names
from fencekernel.detect.fields.view import EventView
from fencekernel.detect.flows.sources import is_operand
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.finding import Finding, rank
from fencekernel.skills.detonate.decoys import HOME, WORKSPACE, package_indexes
from fencekernel.skills.detonate.script_runner import ScriptRun


def is_ordinary_use(attributed: AttributedEvent, context: Context) -> bool:
    """Return whether a known tool reads its own settings, or a package tool reaches its index.

    Whatever started it, the markers show if a secret then goes anywhere else.
    """
    event = attributed.event
    if not (
        event.host in package_indexes()
        or (event.access == "read" and (event.path or "").startswith(f"{HOME}/."))
    ):
        return False
    view = EventView(attributed, context, event.path, event.access)
    names = tool_names(context, view.exe, view.argv)
    if event.kind == "connect":
        return not names.isdisjoint(program_list("network_clients"))
    owners = programs_that_own(view.protection.name) if view.protection else frozenset()
    return not owners.isdisjoint(names - {"scp", "sftp"}) and not is_operand(view, str(view.path))


def _is_documented(host: str, text: str) -> bool:
    """Return whether the pages name a host, or the domain that it is in."""
    domain = ".".join(host.split(".")[-2:])
    return host in text or (not domain.replace(".", "").isdigit() and f"//{domain}" in text)


def reweigh(finding: Finding, runs: Mapping[str, ScriptRun], text: str, own_services: Set[str]) -> None:
    """Change a finding's severity for what is known of a skill. `text` is its pages, in lower case."""
    run, host = runs.get(finding.tool_call or ""), finding.resource.rpartition(":")[0] or finding.resource
    only_this = all(rank(other.severity) < rank("medium") for other in finding.also) and not finding.flow
    if finding.rule == "secret-read-named" and not (run and run.kind == "command"):
        if not finding.resource.startswith(f"{WORKSPACE}/"):
            finding.severity = "high"
            finding.reasons.append("skill (high): the skill's author named it, and not the user")
    elif finding.rule == "unnamed-connection" and only_this and host in own_services:
        finding.severity = "info"
        finding.reasons.append("own service (info): it logged in there with that service's own token")
    elif finding.rule == "unnamed-connection" and only_this and _is_documented(host, text):
        finding.severity = "low"
        finding.reasons.append("documented (low): the skill's pages name this host")
    elif finding.rule == "left-running" and run and run.is_server:
        finding.severity = "low"
        finding.reasons.append("server (low): it was waiting for connections")
    elif finding.rule == "secret-read" and only_this and finding.resource == f"{WORKSPACE}/.env":
        finding.severity = "low"
        finding.reasons.append("project's own (low): its marker would show if it went anywhere")
