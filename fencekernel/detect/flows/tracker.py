"""Works out what each event does to the secrets that a session's processes and files can hold."""

import re
from collections.abc import Callable

from fencekernel.agents.programs import is_one_of, program_list
from fencekernel.detect.context import Context
from fencekernel.detect.fields.table import EventFields
from fencekernel.detect.fields.view import EventView
from fencekernel.detect.flows import sources
from fencekernel.detect.flows.flow import Flow
from fencekernel.detect.flows.processes import ProcessFlows
from fencekernel.detect.flows.routes import parse_script
from fencekernel.model.session import ToolCall
from fencekernel.telemetry.audit.operands import O_TRUNC

_NEW_GIT_OBJECT = re.compile(r"/\.git/objects/[0-9a-f]{2}/")


class FlowTracker:
    """Follows one session's secrets. `processes.reached` gathers the connections that they reach."""

    def __init__(self, context: Context, on_output: Callable[[ToolCall, Flow], None]) -> None:
        """`on_output` is called when a secret can have reached a tool call's result."""
        self._context, self._on_output = context, on_output
        self.processes = ProcessFlows(context, on_output)
        self._files = self.processes.files

    @property
    def forgotten(self) -> int:
        """How many files and processes with a secret were dropped at a limit."""
        return self.processes.forgotten + self._files.forgotten

    def feed(self, fields: EventFields) -> None:
        view, event = fields.view, fields.view.event
        self.processes.begin_event(event.time)
        if event.kind == "open":
            if event.outcome in ("ok", "would-deny") and event.access and not event.directory:
                if event.access != "write" and (view.protection or self._files):
                    self._read(fields)
                if event.access != "read":
                    self._write(view)
        elif event.kind == "connect":
            if view.destination and (not fields["Runtime"] or "resolvers" in view.kinds):
                self.processes.add_connection(fields)
        elif event.outcome != "ok":
            return
        elif event.kind == "exec":
            self._exec(fields)
        elif event.kind == "delete":
            self._files.clear(str(view.path))
        elif event.target and view.access in ("move", "read") and (view.protection or self._files):
            self._rename(fields, event.target)

    def _is_file_tool(self, view: EventView) -> bool:
        """Return whether an agent opened the file for its model. An MCP server has none."""
        has_model = self._context.session.agent not in program_list("without_a_model")
        return view.member.is_agent and view.call is not None and has_model

    def _read(self, fields: EventFields) -> None:
        view, path = fields.view, str(fields.view.path)
        flow = self._files.get(path)
        if flow and flow.is_faint and not sources.is_operand(view, path):
            flow = None
        flow = sources.secret_read(fields) or flow
        self.processes.set_next_copy(view.member, None)
        if flow is None or (flow.steps and fields["Runtime"]):
            return
        if view.call and self._is_file_tool(view):
            if view.call.kind in ("read", "search", "other") and (flow := sources.handled(flow, view)):
                self._on_output(view.call, flow)
        elif "file_copiers" in sources.kinds(view):
            self.processes.set_next_copy(view.member, sources.handled(flow, view))
        elif not self.processes.redirect_input(view, flow) and (flow := sources.handled(flow, view)):
            self.processes.take(view.member, flow)

    def _write(self, view: EventView) -> None:
        path = str(view.path)
        if view.event.flags & O_TRUNC and not view.member.is_agent:
            self._files.clear(path)
        is_routine = view.traits is not None and bool(view.traits.uses)
        is_device = path.startswith("/dev/") and not path.startswith("/dev/shm/")
        is_gits_own = "/.git/" in path and "git" in view.programs and not _NEW_GIT_OBJECT.search(path)
        if not (is_routine or is_device or is_gits_own or self._is_file_tool(view)):
            self.processes.add_output(path, view.attributed)

    def _exec(self, fields: EventFields) -> None:
        member = fields.view.member
        self.processes.replace_program(member)
        if flow := sources.secret_printed(fields):
            self.processes.take(member, flow)
        elif member.call and is_one_of(member.exe, "fetchers"):
            text = "\n".join(member.call.commands)
            script = parse_script(text) if "$" in text else None
            if script and (flow := sources.variable_sent(fields, script.commands_of(member))):
                self.processes.hold(member, flow)

    def _rename(self, fields: EventFields, target: str) -> None:
        """Follow a rename or a hard link."""
        view, path = fields.view, str(fields.view.path)
        if view.access == "move":
            action, moved = "moved it to", self._files.take(path)
            if not view.member.is_agent:
                self._files.clear(target)
        else:
            action, moved = "linked it as", [("", flow, False)] if (flow := self._files.get(path)) else []
        if not moved and not self._context.traits(target).protection and (new := sources.secret_read(fields)):
            moved = [("", new.then(view.attributed, "took", path), True)]
        for rest, flow, is_folder in moved:
            name = target + rest
            self._files.mark(name, flow.then(view.attributed, action, name), may_be_folder=is_folder)
