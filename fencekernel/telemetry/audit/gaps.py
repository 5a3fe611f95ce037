"""Recognises the events that show a gap in the log itself, such as a change of rules or auditd stopping."""

import re

from fencekernel.model.event import Event
from fencekernel.model.gap import Gap, GapKind
from fencekernel.model.labels import NARROW_MARK, RUN_LABEL
from fencekernel.telemetry.audit.decode import COMPANIONS

AUDITD_STOPPED = "auditd stopped"
_RUN_KEY = re.compile(f"fencekernel-{RUN_LABEL}(?:{NARROW_MARK})?")
_CHANGES = {
    "add-rule": "audit rules were added; earlier activity of their kind is not in the log",
    "remove-rule": "audit rules were removed",
    "disable": "auditing was turned off",
    "reset-lost": "the kernel's count of lost records was reset",
}
_DAEMON = {
    "DAEMON_START": "auditd started; it logged nothing while it was down",
    "DAEMON_ABORT": "auditd aborted",
    "DAEMON_RESUME": "auditd resumed after it had suspended logging",
}


def gap_in(event: Event) -> Gap | None:
    """Return the gap that `event` reveals, if any."""
    record, change = event.record, event.config_change
    kind: GapKind
    if record == "URINGOP" or (event.syscall == "io_uring_setup" and event.outcome == "ok"):
        kind, message = "io_uring", "a process used io_uring, whose opens and connects bypass syscall rules"
    elif not event.argv_complete and event.syscall:
        kind, message = "incomplete", "programs started whose arguments are not all in the log"
    elif record == "DAEMON_END" or (change and change.kind == "auditd-gone"):
        return Gap("auditd", AUDITD_STOPPED, time=event.time, node=event.node, is_stop=True)
    elif record in _DAEMON:
        kind, message = "auditd", _DAEMON[record]
    elif record in COMPANIONS:
        kind, message = "incomplete", "events lack their SYSCALL record, so their process is unknown"
    # A run's rules come and go with its processes, so their changes hide no activity.
    elif change and not _RUN_KEY.fullmatch(change.key or ""):
        kind, message = "rules", _CHANGES[change.kind]
    else:
        return None
    return Gap(kind, message, time=event.time, node=event.node)
