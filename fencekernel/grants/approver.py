"""Shows the requests of the user's runs as they come, and carries out the answers."""

import sys
import termios
import time
from contextlib import suppress
from typing import NamedTuple

from fencekernel.grants.manifests import RunsManifest
from fencekernel.grants.store import GrantRequest
from fencekernel.model.clock import parse_duration
from fencekernel.model.errors import FencekernelError
from fencekernel.model.grant import DEFAULT_TTL_SECONDS
from fencekernel.model.json_values import JsonObject
from fencekernel.model.run import RunRecord
from fencekernel.sandbox import registry
from fencekernel.system.channel import Channel
from fencekernel.system.root_client import call, connect_to_root
from fencekernel.text.amounts import describe_seconds
from fencekernel.text.display import plural, printable
from fencekernel.text.masking import mask

_POLL_SECONDS = 0.3
_VERBS = {"read": "read", "write": "write", "exec": "run", "connect": "connect to"}
_CHOICES = "[o]nce, for this [r]un, for a [t]ime, [a]lways, [n]o, ne[v]er ask again, [s]top and quarantine"
_ANSWERS = {
    "o": "once", "r": "run", "t": "time", "a": "always", "n": "no", "reject": "no", "v": "never", "s": "stop",
}  # fmt: skip


class InputEndedError(Exception):
    """Standard input has ended, so nobody is there to answer."""


class _Watched(NamedTuple):
    run: RunRecord
    channel: Channel
    manifest: RunsManifest


def _say(text: str = "") -> None:
    print(printable(mask(text)), flush=True)


def _prompt(text: str) -> str:
    # What was typed before a question appeared is no answer to it.
    with suppress(termios.error):
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
    print(text, end=" ", flush=True)
    if not (line := sys.stdin.readline()):
        raise InputEndedError
    if not sys.stdin.isatty():
        _say(line.strip())
    return line.strip().lower()


def request_lines(run: RunRecord, request: JsonObject) -> list[str]:
    verb = _VERBS[request["action"]]
    times = f" ({request['count']:,} times)" if request["count"] > 1 else ""
    lines = [f"Run {run.id} ({run.name}, {run.user}) asks to {verb} {request['target']}{times}"]
    process = (
        "the hook, the MCP proxy or Guard, by its own word"
        if request.get("is_claimed")
        else request.get("process")
    )
    if request["held"]:
        state = f"it waits up to {describe_seconds(request['held'])} for your answer"
    else:
        state = (
            f"it was refused {describe_seconds(request['age'])} ago, and must be tried again after a grant"
        )
    facts = {"tool call": request.get("call") or "none seen", "process": process or "gone"}
    facts |= {"refused, as": request["reason"], "now": state}
    if request["wide"] != request["exact"]:
        facts["a grant covers"] = f"{request['wide']}; but once, only {request['exact']}"
    lines += (f"  {name + ':':16}{value}" for name, value in facts.items())
    if request["others"] or request["dropped"]:
        dropped = f", and {request['dropped']:,} that did not fit were refused" if request["dropped"] else ""
        lines.append(f"  It has {plural(request['others'], 'more request')}{dropped}.")
    return lines


class Approver:
    """Stays connected to each run that its user may change, which makes those runs hold their requests."""

    def __init__(self) -> None:
        self._watched: dict[str, _Watched] = {}

    def run(self) -> None:
        """Answer until standard input ends."""
        self._connect_to_new()
        _say(f"Waiting for requests from {plural(len(self._watched), 'run')} and any new ones. Ctrl-C quits.")
        with suppress(InputEndedError):
            while True:
                self._connect_to_new()
                # Each run gets a turn, so that one that floods cannot hide another's request.
                if not [watched for watched in list(self._watched.values()) if self._take_next(watched)]:
                    time.sleep(_POLL_SECONDS)

    def _connect_to_new(self) -> None:
        for state in registry.run_states():
            if state.run and state.run.id not in self._watched:
                with suppress(OSError, EOFError):
                    channel = connect_to_root(state.socket)
                    call(channel, {"type": "watch"})
                    self._watched[state.run.id] = _Watched(state.run, channel, RunsManifest(state.run))

    def _take_next(self, watched: _Watched) -> bool:
        try:
            if request := call(watched.channel, {"type": "next"}):
                self._handle(watched, request)
        except (EOFError, ConnectionError):
            _say(f"Run {watched.run.id} has ended.")
            self._watched.pop(watched.run.id).channel.close()
            return False
        return bool(request)

    def _handle(self, watched: _Watched, request: JsonObject) -> None:
        if not watched.manifest.is_never_asked(request["action"], request["wide"]):
            for line in ("", *request_lines(watched.run, request)):
                _say(line)
            while not self._ask(watched, request):
                continue
        # This does nothing to a request that a grant has closed.
        call(watched.channel, {"type": "reject", "id": request["id"]})

    def _ask(self, watched: _Watched, request: JsonObject) -> bool:
        """Carry out one answer, and return whether that settles the request."""
        word, _, rest = _prompt(f"{_CHOICES}?").partition(" ")
        action, wide = request["action"], request["wide"]
        grant = GrantRequest(
            action,
            wide,
            None,
            f"approved for {request.get('call') or request.get('process') or request['target']}",
        )
        try:
            match _ANSWERS.get(word, word):
                case "once":
                    self._give(watched, grant._replace(target=request["exact"], once=True), "for one use")
                case "run":
                    self._give(watched, grant, "for this run")
                case "time":
                    text = rest.strip() or _prompt("For how long? [2h]")
                    ttl = parse_duration(text) if text else DEFAULT_TTL_SECONDS
                    self._give(watched, grant._replace(ttl=ttl), f"for {describe_seconds(ttl)}")
                case "always":
                    return self._allow_always(watched, grant)
                case "no":
                    _say("Rejected.")
                case "never":
                    _say(f"Rejected for good. To undo that, edit {watched.manifest.never_ask(action, wide)}")
                case "stop":
                    call(watched.channel, {"type": "stop"})
                    watched.manifest.quarantine()
                    _say(
                        f"Stopped the run. {watched.manifest.path} is quarantined until `fencekernel accept`."
                    )
                case _:
                    _say("Type one of the letters in brackets, and Enter.")
                    return False
        except (FencekernelError, ValueError) as error:
            _say(". ".join(filter(None, (f"error: {error}", getattr(error, "hint", "")))))
            return False
        return True

    def _give(self, watched: _Watched, grant: GrantRequest, lasts: str) -> None:
        given = call(watched.channel, grant.to_message())["grant"]
        _say(f"Granted {grant.action} {grant.target} {lasts}. To end it: fencekernel revoke {given['id']}")

    def _allow_always(self, watched: _Watched, grant: GrantRequest) -> bool:
        addition = watched.manifest.addition(grant.action, grant.target)
        for line in addition.diff():
            _say(line)
        if _prompt("Write this? [y/N]") not in ("y", "yes"):
            return False
        # First, since a manifest that goes beyond the ceiling would stop the next launch.
        self._give(watched, grant, "for this run")
        watched.manifest.apply(addition)
        _say(f"Wrote {addition.path}.")
        return True
