"""Finds runs and installed profiles, and gives, lists and revokes their grants."""

import os
import pwd
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from fencekernel.model.errors import FencekernelError, InputError
from fencekernel.model.grant import Grant
from fencekernel.model.json_values import JsonObject, present
from fencekernel.policy.network import parse_destination
from fencekernel.policy.storage import read_policy
from fencekernel.policy.suggest import network_entry
from fencekernel.sandbox import install, installed_grants, registry
from fencekernel.sandbox.caller import refuse_confined
from fencekernel.sandbox.grant_book import new_grant
from fencekernel.sandbox.registry import ProfileState
from fencekernel.system.channel import Channel
from fencekernel.system.root_client import call, connect_to_root
from fencekernel.system.users import sudo_caller


class GrantRequest(NamedTuple):
    """What `allow` or `approve` asks for. With no `ttl`, it lasts as long as the run."""

    action: str
    target: str
    ttl: int | None
    reason: str
    trust: bool = False
    once: bool = False

    def to_message(self) -> JsonObject:
        return {"type": "allow", **self._asdict()}


def _is_alive(state: ProfileState) -> bool:
    """The state of a run whose launcher was killed stays until the next run clears it."""
    try:
        Channel.connect(state.socket).close()
    except OSError:
        return False
    return True


def live_runs() -> list[ProfileState]:
    return list(filter(_is_alive, registry.run_states()))


def all_grants(*, with_ended: bool) -> Iterator[tuple[ProfileState, Grant]]:
    for state in (*live_runs(), *registry.installed_states()):
        yield from ((state, grant) for grant in state.grants if with_ended or grant.is_active)


def grant_object(state: ProfileState, grant: Grant) -> JsonObject:
    run = state.run
    return grant.to_dict() | present({"run": run and run.id, "name": run.name if run else state.label})


def _installed_as(name: str) -> list[str]:
    """Return the installed profiles that have this name, or else whose manifest has it."""
    names = install.installed_names()
    if name in names:
        return [name]
    found = []
    for other in names:
        with suppress(InputError):
            found += [other] if read_policy(os.fspath(install.policy_file(other))).name == name else []
    return found


def find_subject(text: str) -> ProfileState:
    """Return the run with this id, or the one run or installed profile with this name."""
    runs = [(state, state.run) for state in live_runs() if state.run]
    if exact := [state for state, run in runs if text in (run.id, run.label)]:
        return exact[0]
    named = {run.id: state for state, run in runs if run.name == text}
    installed = {name: ProfileState(name) for name in _installed_as(text)}
    # A run has an id too, and an installed profile has only its name.
    found = (installed or named) if os.geteuid() == 0 else (named or installed)
    if len(found) > 1:
        raise InputError(f"more than one is named {text}", hint=f"name one of: {', '.join(found)}")
    if not found:
        known = [f"{run.id} ({run.name})" for _, run in runs] + install.installed_names()
        hint = f"name one of: {', '.join(known)}" if known else "start one with `fencekernel run`"
        raise InputError(f"no run of yours and no installed profile is called {text}", hint=hint)
    return next(iter(found.values()))


def target_from(action: str, text: str) -> str:
    """Return a target from the command line as a grant names it. A folder stands for all that is in it."""
    if action == "connect":
        destination = parse_destination(text) if "://" in text else None
        return network_entry(destination) if destination else text
    if not text or (action == "exec" and "/" not in text):
        return text
    path = os.path.abspath(os.path.expanduser(text))
    return f"{path.rstrip('/')}/**" if text.endswith("/") or os.path.isdir(path) else path


@contextmanager
def connected(state: ProfileState) -> Iterator[Channel]:
    try:
        with closing(connect_to_root(state.socket)) as channel:
            yield channel
    except (EOFError, ConnectionError, FileNotFoundError):
        raise FencekernelError(f"the run {state.run and state.run.id} has ended") from None


def _require_root(name: str) -> None:
    if os.geteuid() != 0:
        raise InputError(f"only root can change the installed profile {name}", hint="run it with sudo")
    refuse_confined(os.getpid())


def give(state: ProfileState, request: GrantRequest) -> Grant:
    if state.run:
        with connected(state) as channel:
            return Grant(**call(channel, request.to_message())["grant"])
    _require_root(state.label)
    by = sudo_caller() or pwd.getpwuid(0).pw_name
    grant = new_grant(request.action, request.target, request.reason, by, request.ttl)
    grant = grant._replace(trusted=request.trust, by_root=True)
    with installed_grants.open_grants(state.label) as book:
        return book.give(grant)


def revoke(identifier: str) -> tuple[ProfileState, Grant]:
    """End a grant, if it is still active, and return it as it was."""
    found = next((pair for pair in all_grants(with_ended=True) if pair[1].id == identifier), None)
    if found is None:
        raise InputError(
            f"there is no grant {identifier} that you can see", hint="`fencekernel grants` lists them"
        )
    state, grant = found
    if grant.is_active and state.run:
        with connected(state) as channel:
            call(channel, {"type": "revoke", "id": identifier})
    elif grant.is_active:
        _require_root(state.label)
        with installed_grants.open_grants(state.label) as book:
            book.end([identifier], "revoked")
    return found
