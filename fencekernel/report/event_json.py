"""The JSON form of an event. Scripts depend on these keys: add to them, never change them."""

import errno
from functools import lru_cache
from json.encoder import encode_basestring_ascii as quote

from fencekernel.model.clock import rfc3339
from fencekernel.model.event import Actor, Event
from fencekernel.text.masking import mask, mask_argv

# Written as text, not through dicts: this is the hottest code of `events`, and most of it can be cached.


@lru_cache(maxsize=8192)
def _quote_short(text: str) -> str:
    return quote(mask(text))


def _quote_masked(text: str) -> str:
    return _quote_short(text) if len(text) < 256 else quote(mask(text))


@lru_cache(maxsize=2048)
def _actor_members(actor: Actor, masked: bool) -> str:
    text = _quote_masked if masked else quote
    numbers = (("pid", actor.pid), ("ppid", actor.ppid), ("uid", actor.uid), ("ses", actor.ses))
    names = (("exe", actor.exe), ("comm", actor.comm), ("label", actor.label))
    return "".join(f', "{key}": {value}' for key, value in numbers if value is not None) + "".join(
        f', "{key}": {text(value)}' for key, value in names if value is not None
    )


def stored_members(event: Event, *, masked: bool) -> str:
    """`event_members`, with the rest of what rules can ask about."""
    user = f', "user": {quote(event.actor.user)}' if event.actor.user else ""
    return event_members(event, masked=masked) + user + ', "directory": true' * event.directory


def event_members(event: Event, *, masked: bool = True) -> str:
    """Return the members of the event's JSON object, without the braces."""
    text = _quote_masked if masked else quote
    line = f'"id": "{event.id}"' if event.node is None else f'"id": "{event.id}", "node": {quote(event.node)}'
    line += f', "time": "{rfc3339(event.time)}", "kind": "{event.kind}"{_actor_members(event.actor, masked)}'
    if event.cwd is not None:
        line += f', "cwd": {text(event.cwd)}'
    if event.syscall:
        line += (
            f', "syscall_number": {event.syscall}'
            if event.syscall.isdigit()
            else f', "syscall": "{event.syscall}"'
        )
    if event.record:
        line += f', "record": {quote(event.record)}'
    if event.outcome:
        line += f', "outcome": "{event.outcome}"'
    if event.result is not None and event.result < 0 and event.outcome != "ok":
        line += f', "error": "{errno.errorcode.get(-event.result, -event.result)}"'
    if event.path is not None:
        line += f', "path": {text(event.path)}'
        if not event.path_resolved:
            line += ', "path_resolved": false'
        if event.path_inferred:
            line += ', "path_inferred": true'
    if event.access:
        line += f', "access": "{event.access}"'
    if event.created:
        line += ', "created": true'
    if event.kind == "open" and not event.apparmor:
        return line
    if event.argv is not None:
        line += f', "argv": [{", ".join(map(quote, mask_argv(event.argv) if masked else event.argv))}]'
    if not event.argv_complete:
        line += ', "argv_complete": false'
    if event.target is not None:
        line += f', "target": {text(event.target)}'
        if not event.target_resolved:
            line += ', "target_resolved": false'
    if event.address is not None:
        line += f', "address": {text(event.address)}'
    if event.host is not None:
        line += f', "host": {text(event.host)}' + (f', "port": {event.port}' if event.port else "")
    if event.refusal is not None:
        line += f', "refusal": {text(event.refusal)}'
    if event.kind == "fork" and event.outcome == "ok" and event.result:
        line += f', "child": {event.result}'
    if event.peer_pid:
        line += f', "peer_pid": {event.peer_pid}'
    if event.apparmor:
        verdicts = (
            ", ".join(
                f'"{key}": {text(value)}' for key, value in verdict._asdict().items() if value is not None
            )
            for verdict in event.apparmor
        )
        line += f', "apparmor": [{{{"}, {".join(verdicts)}}}]'
    return line
