"""Tells a run's control process what the analysis learns: refusals, calls in progress, and uses of grants."""

from collections.abc import Iterable
from itertools import islice

from fencekernel.detect.context import Context
from fencekernel.detect.fields import intent
from fencekernel.detect.fields.view import EventView
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.report import Denial
from fencekernel.model.session import Session, ToolCall
from fencekernel.report.wording import describe_call
from fencekernel.sandbox.control_link import ControlLink
from fencekernel.text.display import shorten
from fencekernel.text.masking import mask_argv

_MAX_CALLS = 3


def _call_text(call: ToolCall) -> str:
    return shorten(f"{call.id} {describe_call(call, masked=True)}", 300)


class RequestFeed:
    """Runs in the analysing process, a second or two behind the command."""

    def __init__(self, control: ControlLink) -> None:
        self._control, self._calls = control, ""

    def denial(self, denial: Denial, attributed: AttributedEvent) -> None:
        is_for_proxy = attributed.event.source == "proxy"
        if is_for_proxy or (denial.action in ("read", "write", "exec") and not denial.protection):
            member, call = attributed.member, attributed.call
            process = f"pid {member.pid} {' '.join(mask_argv(member.argv)) or denial.program}"
            about = {"process": shorten(process, 300), "call": call and _call_text(call)}
            target = denial.resource[:2000]
            self._control.tell({"type": "denial", "action": denial.action, "target": target, "about": about})

    def event(self, context: Context, attributed: AttributedEvent) -> None:
        event = attributed.event
        if not (context.policy and context.policy.once and event.outcome == "ok" and event.path):
            return
        access = {"open": event.access, "exec": "execute"}.get(event.kind, "move")
        view = EventView(attributed, context, event.path, access)
        if (decision := intent.decision(view)) and decision.origin and decision.origin.kind == "grant":
            self._control.tell({"type": "used", "grant": decision.origin.name})

    def calls(self, sessions: Iterable[Session]) -> None:
        latest = (
            call for session in sessions for call in islice(reversed(session.calls.values()), 2 * _MAX_CALLS)
        )
        text = "; or ".join([_call_text(call) for call in latest if call.status == "unfinished"][:_MAX_CALLS])
        if text != self._calls:
            self._calls = text
            self._control.tell({"type": "calls", "text": text})
