"""Hands secrets from process to process, and on to the files and connections that those have."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fencekernel.agents.programs import base_name, is_one_of, kinds_of, program_names, script_of
from fencekernel.detect.context import Context
from fencekernel.detect.fields.table import EventFields
from fencekernel.detect.fields.view import EventView
from fencekernel.detect.flows.files import MarkedFiles
from fencekernel.detect.flows.flow import Flow
from fencekernel.detect.flows.routes import OutputRoute, is_file, parse_script, runs, writes_to
from fencekernel.model.attribution import AttributedEvent, Member
from fencekernel.model.session import ToolCall

MAX_PROCESSES = 2048
_MAX_SECRETS = 4
_MAX_DEPTH = 32
# How many times one event may hand a secret on. This also bounds the recursion.
_MAX_HANDOVERS = 128
# A file is no longer marked after this many programs have only used the secret.
_MAX_USES = 2
# How long a process hands a secret to new children, and how far apart a pipeline's processes start.
_KEPT_SECONDS, _PIPE_SECONDS = 3600.0, 2.0
# Parents that pass on what their children print.
_TRANSPARENT = frozenset(("launchers", "searchers", "copiers", "fetchers"))


class _Offer(NamedTuple):
    """The output of one of a shell's commands, for those that it reaches. With no route, that may be any."""

    flow: Flow
    source: Member
    time: float
    route: OutputRoute | None


@dataclass(slots=True)
class _Process:
    # The text of a shell's commands; "" if they are in a file, and None if it is no shell.
    script: str | None
    # By the secret, each with the time at which it came.
    held: dict[str, tuple[Flow, float]] = field(default_factory=dict)
    offers: list[_Offer] = field(default_factory=list)
    # The latest of each. A secret that comes later can still go there.
    outputs: list[tuple[str, AttributedEvent]] = field(default_factory=list)
    # The files that it had just opened when it became this program, and so may have as its standard output.
    redirects: list[tuple[str, AttributedEvent]] = field(default_factory=list)
    connections: list[EventFields] = field(default_factory=list)
    children: list[Member] = field(default_factory=list)
    # For a program like cp, what is in the file that it has just read.
    next_copy: Flow | None = None
    # For a shell, that a secret can come through its standard input, which its commands share.
    is_fed: bool = False


class ProcessFlows:
    """The secrets that one session's processes can hold."""

    def __init__(self, context: Context, on_output: Callable[[ToolCall, Flow], None]) -> None:
        """`on_output` is called when a secret can have reached a tool call's result."""
        self._context, self._on_output = context, on_output
        self.files = MarkedFiles()
        self._processes: dict[Member, _Process] = {}
        # What has been taken under each of the latest calls, with the program that took it.
        self._taken: dict[str | None, deque[tuple[Flow, str | None]]] = {}
        # Connections that a secret has reached, until the caller takes them.
        self.reached: list[tuple[EventFields, Flow]] = []
        self.forgotten = 0
        self._now, self._handovers = 0.0, 0

    def begin_event(self, time: float) -> None:
        self._now, self._handovers = time, 0

    def set_next_copy(self, member: Member, flow: Flow | None) -> None:
        if flow or member in self._processes:
            self._state(member).next_copy = flow

    def end(self, member: Member) -> None:
        """Note that a process has exited. Its children may still need what it held."""
        if process := self._processes.get(member):
            process.outputs, process.redirects, process.connections = [], [], []
            if not (process.held or process.offers or process.children):
                del self._processes[member]

    def _state(self, member: Member, depth: int = 0) -> _Process:
        process = self._processes.pop(member, None)
        if process is None:
            if len(self._processes) >= MAX_PROCESSES:
                self._make_room()
            process = _Process(self._script_of(member))
            if depth < _MAX_DEPTH and (parent := self._parent(member)):
                siblings = self._state(parent, depth + 1).children
                siblings[:] = [*siblings[-31:], member]
        self._processes[member] = process
        return process

    def _make_room(self) -> None:
        """Forget the processes that were least recently active, those with no secret first."""
        by_need = sorted(self._processes.items(), key=lambda item: bool(item[1].held or item[1].offers))
        for member, process in by_need[: MAX_PROCESSES // 2]:
            self.forgotten += bool(process.held)
            del self._processes[member]

    def _script_of(self, member: Member) -> str | None:
        if not is_one_of(member.exe, "shells"):
            return None
        if command := self._context.wrapped_command(member):
            return command
        for option, word in zip(member.argv[:6], member.argv[1:], strict=False):
            if re.fullmatch("-[a-z]{0,6}c", option):
                return word
        return ""

    def _parent(self, member: Member) -> Member | None:
        """Return the parent, unless it is the agent or of another call. Only the model joins those."""
        parent, context = member.parent, self._context
        if parent is None or parent.call is not member.call:
            return None
        return None if parent.is_agent and (context.session.has_log or context.behaviour) else parent

    def _subshells(self, shell: Member) -> list[Member]:
        """Return a shell, and those that it is only a fork of. The last has the script's offers."""
        found = [shell]
        while len(found) < _MAX_DEPTH and (above := self._parent(found[-1])) and above.argv is shell.argv:
            found.append(above)
        return found

    def redirect_input(self, view: EventView, flow: Flow) -> bool:
        """If a shell opened the file as a command's input, send the flow there. Return whether it did."""
        text, path = self._state(view.member).script, str(view.path)
        script = parse_script(text) if text else None
        if not (script and (readers := script.readers_of(path))):
            return False
        flow = flow.then(view.attributed, "read", path)._replace(is_printed=True)
        self._note_taken(view.member, flow)
        shells = self._subshells(view.member)
        self._send(shells[-1], shells, flow, script.input_route(readers))
        return True

    def _note_taken(self, member: Member, flow: Flow) -> None:
        call = member.call.id if member.call else None
        taken = self._taken[call] = self._taken.pop(call, deque(maxlen=_MAX_SECRETS))
        taken.append((flow, member.exe))
        if len(self._taken) > MAX_PROCESSES:
            del self._taken[next(iter(self._taken))]

    def take(self, member: Member, flow: Flow) -> None:
        """Note that a process has a secret, and may have written it to its own output."""
        self._note_taken(member, flow)
        if self.hold(member, flow):
            self._emit(member, flow)

    def _may_hand_on(self) -> bool:
        self._handovers += 1
        self.forgotten += self._handovers == _MAX_HANDOVERS
        return self._handovers < _MAX_HANDOVERS

    def hold(self, member: Member, flow: Flow) -> bool:
        """Give a process a secret. Return whether that is news."""
        process = self._state(member)
        known = process.held.get(flow.secret)
        if known is None and len(process.held) >= _MAX_SECRETS:
            known = min(process.held.values(), key=lambda held: held[0].weight)
        if (known and known[0].weight >= flow.weight) or not self._may_hand_on():
            return False
        if known:
            del process.held[known[0].secret]
        process.held[flow.secret] = flow, self._now
        self.reached += [(connection, flow) for connection in process.connections]
        for path, by in process.redirects:
            self._mark(path, by, flow)
        # A shell's earlier files and commands are finished with.
        if process.script is None:
            for path, by in process.outputs:
                self._mark(path, by, flow)
            for child in process.children:
                self._receive_below(child)
        return True

    def _emit(self, member: Member, flow: Flow) -> None:
        """Follow what a process writes to its standard output."""
        if not self._may_hand_on():
            return
        parent = self._parent(member)
        for path, by in self._state(member).redirects:
            self._mark(path, by, flow)
        if parent is None:
            if member.call:
                self._emit_from_call(member, member.call, flow)
        elif (text := self._state(parent).script) is not None:
            script = parse_script(text) if text else None
            commands = script.commands_of(member) if script else []
            route = script.output_route(commands) if script and commands else None
            self._send(member, self._subshells(parent), flow, route)
        elif kinds_of(program_names(parent.exe, parent.argv)) & _TRANSPARENT:
            self._take_from_child(parent, flow)
        elif not flow.is_faint:
            self._take_from_child(parent, flow.used())
        elif member.call:
            self._on_output(member.call, flow)

    def _take_from_child(self, parent: Member, flow: Flow) -> None:
        flow = flow.passed_to(parent)
        if self.hold(parent, flow):
            self._emit(parent, flow)

    def _emit_from_call(self, member: Member, call: ToolCall, flow: Flow) -> None:
        """Follow the output of a call's first process. A shell becomes its last command, so look that up."""
        script = parse_script("\n".join(call.commands))
        commands = script.commands_of(member) if script and self._state(member).script is None else []
        if not (script and commands) or script.output_route(commands).is_printed:
            self._on_output(call, flow)

    def _send(self, source: Member, shells: list[Member], flow: Flow, route: OutputRoute | None) -> None:
        """Follow a command's output through its shell."""
        top = shells[-1]
        outputs = [output for shell in reversed(shells) for output in self._state(shell).outputs]
        if route or not flow.is_faint:
            possible = [(path, by) for path, by in outputs if not route or is_file(route.files, path)]
            for path, by in possible[-1:]:
                self._mark(path, by, flow)
            self.reached += [
                (connection, flow) for shell in shells for connection in self._state(shell).connections
            ]
        process = self._state(top)
        process.offers[:] = [*process.offers[-15:], _Offer(flow, source, self._now, route)]
        for child in list(process.children):
            self._receive_below(child)
        if route and route.is_captured:
            self.hold(top, flow.used())
            self._emit(top, flow.used())
        if route is None or route.is_printed:
            is_in_a_file = route is None and script_of(top.exe, top.argv) is not None
            self._emit(top, flow._replace(is_printed=False) if is_in_a_file else flow)

    def _receive_below(self, member: Member, depth: int = 0) -> None:
        if (process := self._processes.get(member)) and depth < _MAX_DEPTH:
            self._receive(member)
            for child in list(process.children) if process.script is not None else ():
                self._receive_below(child, depth + 1)

    def _receive_from_above(self, member: Member) -> None:
        if (member.call.id if member.call else None) not in self._taken:
            return
        lineage = [member]
        while len(lineage) < _MAX_DEPTH and (parent := self._parent(lineage[-1])):
            lineage.append(parent)
        for process in reversed(lineage):
            self._receive(process)

    def _receive(self, member: Member) -> None:
        """Give a process what its parent, or its parent's other commands, can have handed it."""
        parent = self._parent(member)
        if parent is None:
            # Its parent left before it was seen, so it may be any process of its call.
            taken = self._taken.get(member.call.id, ()) if member.adopted_by and member.call else ()
            flows = [flow for flow, program in taken if not flow.is_minor or program == member.exe]
        elif (above := self._processes.get(parent)) is None:
            return
        elif above.script is None or member.argv is parent.argv:
            flows = list(self._still_held(above, member.started))
        else:
            offers = self._state(self._subshells(parent)[-1]).offers
            flows = list(self._from_shell(member, member.started, above, offers))
        is_fork = parent is not None and member.argv is parent.argv
        for flow in flows:
            self._state(member).is_fed |= not is_fork and not flow.is_faint
            self.hold(member, flow if is_fork else flow.passed_to(member))

    def _still_held(self, process: _Process, time: float) -> Iterator[Flow]:
        return (flow for flow, since in process.held.values() if time - since < _KEPT_SECONDS)

    def _from_shell(
        self, member: Member, started: float, shell: _Process, offers: list[_Offer]
    ) -> Iterator[Flow]:
        """Yield what one of a shell's commands gets from its variables and its pipes."""
        lists = kinds_of(program_names(member.exe, member.argv))
        script = parse_script(shell.script) if shell.script and shell.held else None
        commands = script.commands_of(member) if script else []
        # Such programs do not send their environment unless they are told to.
        is_plain = not lists.isdisjoint(("fetchers", "printers", "copiers", "searchers", "summarisers"))
        if not (script and commands and is_plain) or script.takes_variables(commands) or shell.is_fed:
            yield from (flow for flow, since in shell.held.values() if -1 < started - since < _KEPT_SECONDS)
        for flow, source, time, route in offers:
            is_later = member.pid > source.pid or started > time + 1
            if route:
                may_receive = is_later or source.descends_from(member)
                if may_receive and any(runs(command, member) for command in route.commands):
                    yield flow
            elif is_later and member is not source:
                is_piped = abs(started - time) < _PIPE_SECONDS and _sends_its_input(member, lists)
                # In a script, a variable can keep it. A person at a shell does one thing after another.
                is_script = shell.script or (
                    member.parent and script_of(member.parent.exe, member.parent.argv)
                )
                if is_piped or (is_script and not flow.is_faint and started - time < _KEPT_SECONDS):
                    yield flow if is_piped else flow.used()

    def replace_program(self, member: Member) -> None:
        """Note an exec. The new program keeps the connections and the redirections of the old one."""
        before = self._processes.get(member)
        if before and before.script is not None:
            self._replace_shell(member, before)
        elif before:
            before.script = self._script_of(member)
            before.redirects = (before.redirects + before.outputs)[-2:]

    def _replace_shell(self, member: Member, shell: _Process) -> None:
        """Treat the program that a shell became as one of that shell's commands."""
        script = parse_script(shell.script) if shell.script else None
        commands = script.commands_of(member) if script else []
        outputs = shell.outputs[-2:]
        if script and commands:
            outputs = [(path, by) for path, by in outputs if writes_to(commands, path)]
        routed = [offer for offer in shell.offers if offer.route]
        flows = list(self._from_shell(member, self._now, shell, routed))
        self._processes[member] = _Process(
            self._script_of(member), redirects=(shell.redirects + outputs)[-2:], connections=shell.connections
        )
        for flow in flows:
            self.hold(member, flow.passed_to(member))
        self._receive_from_above(member)

    def add_output(self, path: str, by: AttributedEvent) -> None:
        """Note that a process has opened a file for writing."""
        self._receive_from_above(by.member)
        process = self._state(by.member)
        process.outputs[:] = [*process.outputs[-7:], (path, by)]
        if process.next_copy:
            self._mark(path, by, process.next_copy)
        script = parse_script(process.script) if process.script and process.held else None
        if script is None or script.takes_variables(script.writers_of(path)):
            for flow in self._still_held(process, self._now):
                self._mark(path, by, flow)

    def _mark(self, path: str, by: AttributedEvent, flow: Flow) -> None:
        if flow.uses <= _MAX_USES and not (flow.is_faint and _is_build_or_test(by.member)):
            self.files.mark(path, flow.then(by, "wrote", path))

    def add_connection(self, fields: EventFields) -> None:
        """Note that a process has connected, or has tried to."""
        member = fields.view.member
        self._receive_from_above(member)
        process = self._state(member)
        # An agent's earlier connections were to its model.
        if not member.is_agent or not self._context.session.has_log:
            process.connections[:] = [*process.connections[-3:], fields]
        self.reached += [(fields, flow) for flow in self._still_held(process, self._now)]


def _sends_its_input(member: Member, lists: frozenset[str]) -> bool:
    takes_input = any(
        word in ("-", ".", "/dev/stdin") or word.endswith(("@-", "<-", "=-")) for word in member.argv
    )
    return "relays" in lists or ("fetchers" in lists and (takes_input or base_name(member.exe) == "ssh"))


def _is_build_or_test(member: Member) -> bool:
    process: Member | None = member
    while process and process.call is member.call:
        names = program_names(process.exe, process.argv) - {"git"}
        if not kinds_of(names).isdisjoint(("builders", "test_runners")):
            return True
        process = process.parent
    return False
