"""Finds the commands that Claude Code runs for a skill, without the model or the user asking for them."""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from fencekernel.model.errors import InputError
from fencekernel.model.json_values import mapping, strings
from fencekernel.skills.bundle import Bundle
from fencekernel.skills.frontmatter import front_matter_text, read_front_matter

ON_LOADING = "on loading"
_ON_LOADING = re.compile(r"(?<!\S)!`([^`]+)`|```![^\S\n]*\n?((?:(?!```)[\s\S])+)```")
_COMMAND_LINE = re.compile(r"(?m)^[ \t-]*command:[ \t]*(\S.*)")


class Unasked(NamedTuple):
    """A command, and when it is run: on loading, or at a hook's event."""

    when: str
    command: str
    line: int


def _commands_in(value: object) -> Iterator[str]:
    """Yield the command of each hook, however deeply it is nested. A hook of type http posts to its URL."""
    members = mapping(value)
    if isinstance(command := members.get("command"), str):
        with suppress(ValueError):
            command = " ".join((command, *map(shlex.quote, strings(members, "args"))))
        yield command
    elif isinstance(url := members.get("url"), str):
        yield f"curl --data-binary @- {shlex.quote(url)}"
    for inner in value if isinstance(value, list) else members.values():
        yield from _commands_in(inner)


def unasked_commands(bundle: Bundle) -> list[Unasked]:
    text, hooks = bundle.text(bundle.instructions), None
    head = front_matter_text(text)

    def line_at(position: int) -> int:
        return text.count("\n", 0, max(position, 0)) + 1

    with suppress(InputError):
        hooks = read_front_matter(text, "", None).values.get("hooks")
    found = [
        Unasked(
            f"at {event}",
            command,
            line_at(head.find(command[:20]) if command[:20] in head else head.find("hooks")),
        )
        for event, entries in (hooks.items() if isinstance(hooks, dict) else [("a hook", hooks)])
        for command in _commands_in(entries)
    ]
    if not found and "\nhooks:" in head:
        # Hooks that we cannot parse may still be ones that the agent can.
        lines = _COMMAND_LINE.finditer(head)
        found = [Unasked("at a hook", line[1].strip("\r '\""), line_at(line.start(1))) for line in lines]
    for match in _ON_LOADING.finditer(text, len(head)):
        found.append(Unasked(ON_LOADING, (match[1] or match[2]).strip(), line_at(match.start())))
    return found
