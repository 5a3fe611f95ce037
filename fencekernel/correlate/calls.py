"""Finds the tool call that a command or a path belongs to."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from fencekernel.agents.logs.formats import agent_readers
from fencekernel.agents.programs import base_name, program_list
from fencekernel.model.event import Event
from fencekernel.model.paths import absolute, is_within
from fencekernel.model.session import Session, ToolCall
from fencekernel.text.masking import MASK, mask

# The agent and the kernel share a clock, but the agent stamps its log late and the kernel's clock is coarse.
SLACK = 2.0
_JITTER = 0.05
# Debian's kernels tick 250 times a second, and our own records keep milliseconds.
_TICK, _ROUNDING = 0.004, 0.002
MAX_SKEW_SECONDS = 30.0
# A call with no logged end may run on for this long after the session's last record.
OPEN_END = 60.0
_MAX_BRIEF_CALL_SECONDS = 600.0
_MIN_LOOSE_MATCH_LENGTH = 12

# Agents quote a command in many ways, so commands are compared without what quoting adds.
_QUOTING = str.maketrans("", "", "'\"\\ \t\r\n;{}")
_WORD = r"""((?:'[^']*'|"[^"\\]*(?:\\.[^"\\]*)*"|\\.|[^\s'"\\;&|<>])+)"""
_INNER_COMMAND = re.compile(rf"(?:(?<![\w'])eval|sh'? -l?c) {_WORD}", re.DOTALL)
_COMMAND_FLAG = re.compile(r"-[a-z]{0,3}c")


class Fit(IntEnum):
    """How a command line holds a call's command."""

    LOOSE = 1
    DIRECT = 2
    SHELL = 3


class Match(NamedTuple):
    call: ToolCall
    fit: Fit
    # Seconds by which the event falls outside the call's own start and end.
    distance: float


def fingerprint(command: str) -> str:
    return command.translate(_QUOTING).replace("</dev/null", "")


def shell_script(argv: Sequence[str]) -> str | None:
    """Return the script of a `sh -c` that is anywhere in `argv`: sandboxes put their own words first."""
    for index, word in enumerate(argv[1:64], 1):
        if _COMMAND_FLAG.fullmatch(word) and any(
            each.endswith("sh") for each in argv[max(index - 3, 0) : index]
        ):
            return next((each for each in argv[index + 1 : index + 4] if each not in ("-l", "--")), None)
    return None


def _readings(argv: Sequence[str]) -> Iterator[tuple[str, Fit]]:
    if script := shell_script(argv):
        yield script, Fit.SHELL
        # Wrappers put their own work first and the command last.
        yield from ((inner, Fit.SHELL) for inner in _INNER_COMMAND.findall(script)[::-1][:4])
        for reader in agent_readers().values():
            if (inner := reader.unwrap(script)) is not None:
                yield inner, Fit.SHELL
    # The kernel puts a script's interpreter first, and may have looked the program up.
    for words in (argv, argv[1:]):
        if words:
            yield " ".join(words), Fit.DIRECT
            yield " ".join((words[0].rpartition("/")[2], *words[1:])), Fit.DIRECT


class CallIndex:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.refresh()

    def refresh(self) -> None:
        """Call this again when the session has grown."""
        calls = sorted(self.session.calls.values(), key=lambda call: call.start)
        self.refused = [call for call in calls if call.status == "denied"]
        ran = [call for call in calls if call.ran]
        self._brief = [call for call in ran if self.end_of(call) - call.start <= _MAX_BRIEF_CALL_SECONDS]
        self._starts = [call.start for call in self._brief]
        self._long = [call for call in ran if self.end_of(call) - call.start > _MAX_BRIEF_CALL_SECONDS]
        self._active_at: tuple[int, list[ToolCall]] | None = None
        self._by_command: dict[str, list[ToolCall]] = {}
        self._has_masks = any(MASK in command for call in calls for command in call.commands)
        self._prints: dict[str, list[str]] = {}
        for call in calls:
            self._prints[call.id] = [each for command in call.commands for each in _spellings(command)]
            for each in self._prints[call.id]:
                self._by_command.setdefault(each, []).append(call)

    def end_of(self, call: ToolCall) -> float:
        return call.end if call.end is not None else max(self.session.end or 0, call.start) + OPEN_END

    def distance(self, call: ToolCall, time: float) -> float:
        return max(call.start - _JITTER - time, time - self.end_of(call) - _JITTER, 0)

    def around(self, time: float) -> list[ToolCall]:
        """Return the calls that were running at about `time`."""
        second = int(time)
        if self._active_at is None or self._active_at[0] != second:
            first, last = (
                bisect_right(self._starts, second + shift)
                for shift in (-_MAX_BRIEF_CALL_SECONDS - SLACK, SLACK + 1)
            )
            nearby = [
                call
                for call in self._brief[first:last] + self._long
                if self.distance(call, second) <= SLACK + 1
            ]
            self._active_at = second, nearby
        return [call for call in self._active_at[1] if self.distance(call, time) <= SLACK]

    def in_flight(self, time: float) -> ToolCall | None:
        """Return the one call that a server was answering at the kernel's `time`, which may lag a tick."""
        overlaps = [
            (min(time + _TICK, call.end or time + _TICK) - max(time, call.start), call)
            for call in self.around(time)
        ]
        near = [each for each in overlaps if each[0] > -_ROUNDING]
        if not near:
            return None
        _, best = max(near, key=lambda each: each[0])
        forever = float("inf")
        has_rival = any(
            call is not best
            and min(call.end or forever, best.end or forever) - max(call.start, best.start) > _ROUNDING
            for _, call in near
        )
        return None if has_rival else best

    def match_command(self, event: Event) -> list[Match]:
        """Return the calls whose command `event` starts, the likeliest first. Refused ones are among them."""
        argv = event.argv or []
        matches: dict[str, Match] = {}
        for reading, fit in _readings(argv):
            # Our own records have their secrets masked.
            texts = (reading, mask(reading)) if self._has_masks else (reading,)
            for call in (call for text in texts for call in self._by_command.get(fingerprint(text), ())):
                matches.setdefault(call.id, Match(call, fit, self.distance(call, event.time)))
        timely = [
            match
            for match in matches.values()
            if match.call.ran and match.distance <= self._slack_for(match.call)
        ]
        if not timely and (script := shell_script(argv)):
            whole = fingerprint(script)
            for call in self.around(event.time):
                if any(
                    len(each) >= _MIN_LOOSE_MATCH_LENGTH and each in whole for each in self._prints[call.id]
                ):
                    timely.append(Match(call, Fit.LOOSE, self.distance(call, event.time)))
        refused = [
            match
            for match in matches.values()
            if match.call.status == "denied" and event.time >= match.call.start
        ]
        return sorted(timely, key=lambda match: (match.distance, match.call.start)) + refused

    def match_despite_the_clock(self, event: Event) -> list[Match]:
        """Return the calls that have this very command at a somewhat different time, the nearest first."""
        readings = (fingerprint(reading) for reading, fit in _readings(event.argv or []) if fit == Fit.SHELL)
        calls = (call for reading in readings for call in self._by_command.get(reading, ()) if call.ran)
        matches = (Match(call, Fit.SHELL, self.distance(call, event.time)) for call in calls)
        return sorted(
            (each for each in matches if each.distance <= MAX_SKEW_SECONDS), key=lambda each: each.distance
        )

    @staticmethod
    def _slack_for(call: ToolCall) -> float:
        # A background call returns before its shell has started.
        return SLACK * 5 if call.background else SLACK

    def match_file(self, event: Event, home: str | None) -> ToolCall | None:
        """Return the file tool's call that names what `event` touches, or a temporary twin of it."""
        changes = event.kind != "open" or event.writes
        best: tuple[float, ToolCall] | None = None
        for call in self.around(event.time):
            if (
                call.paths
                and (call.kind in ("write", "shell") or not changes)
                and self._names(call, event, home)
            ):
                order = self.distance(call, event.time)
                best = (order, call) if best is None or order < best[0] else best
        return best[1] if best else None

    def _names(self, call: ToolCall, event: Event, home: str | None) -> bool:
        searching = call.kind == "search" and not self.distance(call, event.time)
        for given in call.paths:
            named = absolute(given, call.cwd or self.session.cwd or event.cwd, home)
            for path, resolved in ((event.path, event.path_resolved), (event.target, event.target_resolved)):
                if path is None:
                    continue
                if named and resolved and not path.startswith("/proc/self/fd/"):
                    if _is_same_file(path, named) or (searching and is_within(path, named)):
                        return True
                elif named is None and given.startswith("~/"):
                    if path.endswith(given[1:]):
                        return True
                elif _is_same_file(path.rpartition("/")[2], given.rpartition("/")[2]):
                    return True
        return False

    def match_search(self, event: Event) -> ToolCall | None:
        """A search tool runs ripgrep or the like, sometimes as the agent's own binary under that name."""
        argv = event.argv or [""]
        if base_name(argv[0]) not in program_list("searchers"):
            return None
        searches = [
            call
            for call in self.around(event.time)
            if call.kind == "search" and not self.distance(call, event.time)
        ]
        naming = [call for call in searches if any(path in argv for path in call.paths)]
        return next(iter(naming if len(naming) == 1 else searches if len(searches) == 1 else ()), None)


def _spellings(command: str) -> set[str]:
    """Gemini takes off a `bash -c` that the model put round its command."""
    unwrapped = re.sub(r"^\s*(?:\S*/)?(?:ba|z)?sh -l?c ", "", command)
    return {fingerprint(command), fingerprint(unwrapped)} - {""}


def _is_same_file(path: str, named: str) -> bool:
    folder, _, name = named.rpartition("/")
    other_folder, _, other = path.rpartition("/")
    is_twin = other.lstrip(".").startswith(name.lstrip(".") + ".") and "tmp" in other[len(name) :]
    return path == named or (folder == other_folder and is_twin)
