"""Checks for Codex's shared background server, which runs commands for every Codex of its user."""

from collections.abc import Iterable, Iterator

from fencekernel.agents.behaviour import known_agents
from fencekernel.doctor.check import Check
from fencekernel.model.event import Event


def _is_shared_server(process: Event) -> bool:
    argv = process.argv or []
    # An editor's own server talks on its standard streams, and nothing else can attach to it.
    listens = any(word == "--managed-daemon" or "unix://" in word for word in argv)
    is_codex = known_agents()["codex"].is_program(process.actor.exe, argv)
    return is_codex and "app-server" in argv and listens


def checks(processes: Iterable[Event]) -> Iterator[Check]:
    for server in filter(_is_shared_server, processes):
        message = (
            f"Codex's background server runs for uid {server.actor.uid}, as pid {server.actor.pid}. "
            "Under aa-exec, what it runs for a client is outside the client's profile"
        )
        yield Check("codex-server", "warning", message, "codex app-server daemon stop")
