"""Decides which API keys stay with the proxy, and gives the command stand-ins for them."""

import os
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from itertools import pairwise
from string import Template
from typing import NamedTuple

from fencekernel.model.errors import Warn
from fencekernel.policy.decide import decide
from fencekernel.policy.model import Policy
from fencekernel.policy.path_patterns import real_path
from fencekernel.policy.runtimes import Runtime, runtimes_of
from fencekernel.policy.services import Service, built_in_services, service_in
from fencekernel.run.plan import RunPlan
from fencekernel.sandbox.environment import in_home
from fencekernel.system.files import read_head

# Clients check how a key begins.
_PREFIX = re.compile(r"sk-ant-[a-z]+\d\d-|sk-(?:proj-)?|AIza|gh[pousr]_|glpat-|")
_AUTHORITY_VARIABLES = ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CODEX_CA_CERTIFICATE")
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")
_SETTINGS_OPTION = r"(?:-c|--config)=[\w.\"-]+ ?=|--settings=\s*\{"
_MAX_FILE_BYTES = 1 << 20


class KeptKey(NamedTuple):
    """A service, and the real key for it."""

    service: Service
    key: str

    @property
    def route(self) -> str:
        """The first name in the path of its local URL."""
        return self.service.url_variable.lower()

    @property
    def stand_in(self) -> str:
        """It is the same in every run, since Claude Code asks its user to approve each new key."""
        prefix = _PREFIX.match(self.key)
        return f"{prefix[0] if prefix else ''}fencekernel-stand-in-for-{self.service.key_variable}"


def _names_its_own_url(plan: RunPlan, policy: Policy, agent: Runtime) -> str | None:
    """Return where an agent is told its model's address, if that would override the proxy's."""
    for pattern, setting in agent.url_settings.items():
        path = in_home(policy, pattern.removeprefix("~/"))
        if re.search(rf"(?m)^[^#\n]*{setting}".encode(), read_head(real_path(path), _MAX_FILE_BYTES)):
            return path
        # Only an option counts, since a prompt may quote anyone's text.
        options = (
            f"{option}={value}" if "=" not in option else option
            for option, value in pairwise([*plan.argv, ""])
        )
        if any(re.match(_SETTINGS_OPTION, option) and setting in option for option in options):
            return "its arguments"
    return None


def _built_in(plan: RunPlan, policy: Policy, passed: Mapping[str, str], warn: Warn) -> Iterator[Service]:
    environ, agents = {**plan.environ, **plan.variables}, [one for one in runtimes_of(policy) if one.agent]
    for service in built_in_services():
        name = service.key_variable
        users = [agent for agent in agents if any(fnmatchcase(name, pattern) for pattern in agent.variables)]
        # Under sudo, a program that is no agent has always been given the real key, and may ignore the URL.
        if not (environ.get(name) and (users or plan.client)):
            continue
        service = service._replace(url=environ.get(service.url_variable) or service.url)
        decision = decide(policy, "connect", service.url) if service.has_valid_url else None
        if name not in passed:
            # A key that it was not to get is for it to use only where the manifest names the host.
            if decision and decision.allowed and decision.origin != policy.network:
                yield service
        elif not decision:
            warn(f"the command gets the real {name}, because {service.url_variable} is not an https URL")
        elif where := next(filter(None, (_names_its_own_url(plan, policy, agent) for agent in users)), None):
            warn(
                f"the command gets the real {name}, because of the base URL in {where}. "
                f"Set {service.url_variable} in its place"
            )
        else:
            yield service


def keys_to_keep(plan: RunPlan, policy: Policy, passed: Mapping[str, str], warn: Warn) -> list[KeptKey]:
    """`passed` has the variables that the command would get otherwise. Call this through `probe`."""
    if plan.real_keys or not policy.network:
        return []
    environ = {**plan.environ, **plan.variables}
    trusted = (entry for entry in plan.manifest["services"] if plan.options.trust or entry.operators_own)
    services = list({(one := service_in(entry.text)).url_variable: one for entry in trusted}.values())
    described = {name for service in services for name in (service.url_variable, service.key_variable)}
    services += (
        service
        for service in _built_in(plan, policy, passed, warn)
        if described.isdisjoint((service.url_variable, service.key_variable))
    )
    kept = []
    for service in services:
        key = environ.get(service.key_variable, "").strip()
        if re.fullmatch("[!-~]+", key):
            kept.append(KeptKey(service, key))
        else:
            warn(f"{service.key_variable} is not set, or is not a key, so {service.url} gets none")
    return kept


def trusted_authorities(environ: Mapping[str, str]) -> str:
    """Return the certificates that the user's variables tell their programs to trust."""
    paths = dict.fromkeys(
        real_path(os.path.abspath(environ[name])) for name in _AUTHORITY_VARIABLES if name in environ
    )
    found = (one for path in paths for one in _CERTIFICATE.findall(read_head(path, _MAX_FILE_BYTES)))
    return b"\n".join(dict.fromkeys(found)).decode()


def with_stand_ins(variables: Mapping[str, str], kept: list[KeptKey], proxy_url: str) -> dict[str, str]:
    changed = dict(variables)
    for one in kept:
        # The same key may be under another name too.
        changed |= {name: one.stand_in for name, value in changed.items() if value.strip() == one.key}
    for one in kept:
        changed |= {
            one.service.key_variable: one.stand_in,
            one.service.url_variable: f"{proxy_url}/{one.route}",
        }
    return changed


def url_arguments(agent: Runtime | None, kept: list[KeptKey], proxy_url: str) -> list[str]:
    """Return the arguments that lead an agent to the proxy, for one that reads no variable for that."""
    return [
        Template(word).substitute(url=f"{proxy_url}/{one.route}")
        for one in kept
        for word in (agent.url_arguments.get(one.service.key_variable, ()) if agent else ())
    ]
