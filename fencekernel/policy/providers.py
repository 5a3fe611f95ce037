"""Works out, from an agent's variables, which service it will ask for its model."""

from collections.abc import Mapping, Sequence
from string import Template
from typing import NamedTuple

from fencekernel.policy.runtimes import Runtime


class Provider(NamedTuple):
    """One entry of a runtime's `providers`. The first that applies is used."""

    # Its usual address, which may hold variables, and the variable that overrides it.
    url: str
    url_variable: str
    # It applies if this variable is set, or always if there is none.
    when: str = ""
    # Further variables that `run` then passes on.
    variables: Sequence[str] = ()


def provider_of(runtime: Runtime, variables: Mapping[str, str]) -> Provider | None:
    for provider in (Provider(**entry) for entry in runtime.providers):
        if not provider.when or variables.get(provider.when, "").lower() not in ("", "0", "false"):
            return provider
    return None


def model_url(runtime: Runtime, variables: Mapping[str, str]) -> str | None:
    """Return the address of the agent's model, or None if the variables do not tell."""
    if not (provider := provider_of(runtime, variables)):
        return None
    # Vertex's region "global" has no prefix.
    usual = Template(provider.url).safe_substitute(variables).replace("//global-", "//")
    return variables.get(provider.url_variable) or (None if "$" in usual else usual)
