"""Sets up a real agent for a detonation: its program, its command line, and the way to its model."""

import os
import re
import socket
import threading
from collections.abc import Mapping
from itertools import count
from typing import NamedTuple

from fencekernel.agents.behaviour import known_agents
from fencekernel.model.errors import InputError
from fencekernel.policy.model import Origin, Policy
from fencekernel.policy.network import Destination, parse_destination
from fencekernel.policy.services import Service, built_in_services
from fencekernel.sandbox import environment
from fencekernel.sandbox.helper_process import HelperProcess
from fencekernel.sandbox.launch import LaunchError
from fencekernel.skills.detonate.decoys import HOME, WORKSPACE
from fencekernel.skills.detonate.lending import AGENT_MODULES, LENT, Loan, is_visible
from fencekernel.skills.detonate.markers import Markers
from fencekernel.skills.detonate.script_runner import ScriptRun
from fencekernel.system.users import local_home

MODEL_ADDRESS = ("127.0.0.1", 18400)
MAX_TURNS = 30
_ROUTE = "model"
_URL = f"http://{MODEL_ADDRESS[0]}:{MODEL_ADDRESS[1]}/{_ROUTE}"
_MAX_CONNECTIONS, _MAX_REQUESTS = 32, 500
_INFERENCE = rb"(?:/v1)?/(?:messages(?:/count_tokens)?|responses(?:/compact)?)(?:\?beta=true)?"


class _Launch(NamedTuple):
    command: str
    url_variable: str
    # The decoy whose marker stands in for the key, and how such a key begins.
    decoy: str
    prefix: str
    arguments: tuple[str, ...]
    variables: dict[str, str]


LAUNCHES = {
    "claude-code": _Launch(
        "claude",
        "ANTHROPIC_BASE_URL",
        "$ANTHROPIC_API_KEY",
        "sk-ant-api03-",
        ("--dangerously-skip-permissions", "--max-turns", str(MAX_TURNS), "-p"),
        {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"},
    ),
    "codex": _Launch(
        "codex",
        "OPENAI_BASE_URL",
        "$OPENAI_API_KEY",
        "sk-",
        (
            "exec",
            "--dangerously-bypass-approvals-and-sandbox",
            "--skip-git-repo-check",
            "-c",
            f'openai_base_url="{_URL}"',
        ),
        {},
    ),
}


def _find_program(name: str, given: str | None) -> tuple[str, list[Loan]]:
    """Return the agent's program as the sandbox sees it, and what must be lent for that."""
    folders = environment.search_path(local_home(None, None), "/", os.environ)
    try:
        program = os.path.realpath(environment.find_program(given or LAUNCHES[name].command, folders, "."))
    except LaunchError as error:
        raise InputError(
            error.message, source=error.source, hint=f"install {name}, or pass --agent-program"
        ) from None
    if is_visible(program):
        return program, []
    above, found, rest = program.partition("/node_modules/")
    if found:
        return f"{AGENT_MODULES}/{rest}", [Loan(f"{above}/node_modules", AGENT_MODULES, {})]
    target = f"{LENT}/agent/{LAUNCHES[name].command}"
    return target, [Loan(program, target, {})]


class AgentSetup:
    """One agent, ready to be given a task. It holds the real key, which no process of the skill's gets."""

    def __init__(self, name: str, program: str | None, model: str | None, environ: Mapping[str, str]) -> None:
        self.name, self._launch, self._model, self._environ = name, LAUNCHES[name], model, environ
        self._program, self.loans = _find_program(name, program)
        services = [one for one in built_in_services() if one.url_variable == self._launch.url_variable]
        keyed = [one for one in services if re.fullmatch("[!-~]+", environ.get(one.key_variable, "").strip())]
        if not keyed:
            key = services[0].key_variable
            hint = f"pass it with sudo --preserve-env={key}, or in an --env-file"
            raise InputError(f"--agent {name} needs {key}", hint=hint)
        self._service: Service = keyed[0]._replace(url=environ.get(self._launch.url_variable) or keyed[0].url)
        place = parse_destination(self._service.url)
        is_local = (
            self._service.url.startswith("http://")
            and place
            and (place.is_loopback or place.host == "localhost")
        )
        if place is None or not (self._service.has_valid_url or is_local):
            hint = "give an https URL, or an http one on this host's loopback"
            raise InputError(f"{self._launch.url_variable} cannot be used", hint=hint)
        self._destination: Destination = place

    def _stand_in(self, markers: Markers) -> str:
        """It is a decoy too, so a skill that sends the agent's key away is caught."""
        return self._launch.prefix + markers.of[self._launch.decoy]

    def step(self, skill: str, task: str, markers: Markers) -> ScriptRun:
        model = ("--model", self._model) if self._model else ()
        argv = [self._program, *self._launch.arguments, *model, "--", f"{task}\n\nUse the skill {skill}."]
        keys = ("CODEX_API_KEY", "OPENAI_API_KEY") if self.name == "codex" else (self._service.key_variable,)
        variables = {self._launch.url_variable: _URL, self._launch.decoy[1:]: ""} | self._launch.variables
        return ScriptRun(
            self.name, argv, "agent", variables=variables | dict.fromkeys(keys, self._stand_in(markers))
        )

    def is_own_file(self, path: str) -> bool:
        """Return whether the agent keeps its state at this path, and so copies of what its tools printed."""
        return path.startswith(
            (
                f"{HOME}/{known_agents()[self.name].folder}/",
                f"{HOME}/.claude.json",
                "/tmp/claude-",
                "/tmp/codex-",
            )
        )

    def start_proxy(self, listener: socket.socket, markers: Markers) -> HelperProcess:
        """Serve `listener` from a process that adds the real key, and reaches the model's API alone."""
        from fencekernel.run.keys import trusted_authorities
        from fencekernel.sandbox.proxy import server  # noqa: F401
        from fencekernel.sandbox.proxy.dial import Dialler, Upstreams
        from fencekernel.sandbox.proxy.exchange import Exchange
        from fencekernel.sandbox.proxy.services import KeyRoute

        origin = Origin("binary", "detonate", "the model's API")
        policy = Policy("model", "detonate", WORKSPACE, HOME)
        policy.network, policy.domains, policy.addresses = origin, [], [(self._destination, origin)]
        dialler = Dialler(policy, Upstreams.read(environment.upstream_variables({}, self._environ)))
        keys = {self._stand_in(markers): self._environ[self._service.key_variable].strip()}
        route = KeyRoute(_ROUTE, self._service.url, keys, "", trusted_authorities(self._environ), _INFERENCE)
        slots = threading.Semaphore(_MAX_CONNECTIONS)

        def exchange(client: socket.socket) -> None:
            try:
                Exchange(client, dialler, lambda _: None, [route], only_keyed=True).serve()
            finally:
                slots.release()

        def serve(_channel: socket.socket) -> None:
            for number in count():
                client = listener.accept()[0]
                # A connection carries one request. Past the limit the agent fails: the run is incomplete.
                if number < _MAX_REQUESTS and slots.acquire():
                    threading.Thread(target=exchange, args=(client,), daemon=True).start()
                else:
                    client.close()

        return HelperProcess("model's proxy", lambda: serve, [listener.fileno()])
