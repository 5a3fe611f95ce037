"""The events that are also news about the telemetry itself."""

import re

from fencekernel.model.event import Event
from fencekernel.model.gap import Gap
from fencekernel.telemetry.audit.decode import COMPANIONS

_CONFIG_CHANGE = re.compile(
    rb"type=CONFIG_CHANGE msg=[^ ]+ .{0,400}?"
    rb'(?:op="?(add|remove)[ _]rule|(audit_enabled=0) |(lost=)\d|(audit_pid=0) )'
)
_RUN_KEY = re.compile(rb'key="fencekernel-[^"]*\.run-\d+-\d+-[0-9a-f]{4}"')
AUDITD_STOPPED = "auditd stopped"
RULES_ADDED = "audit rules were added; earlier activity of their kind is not in the log"
_CHANGES = {
    b"add": ("rules", RULES_ADDED),
    b"remove": ("rules", "audit rules were removed"),
    b"audit_enabled=0": ("rules", "auditing was turned off"),
    b"lost=": ("rules", "the kernel's count of lost records was reset"),
    b"audit_pid=0": ("auditd", AUDITD_STOPPED),
}
_DAEMON = {
    "DAEMON_START": "auditd started; it logged nothing while it was down",
    "DAEMON_END": AUDITD_STOPPED,
    "DAEMON_ABORT": "auditd aborted",
    "DAEMON_RESUME": "auditd resumed after it had suspended logging",
}


def gap_in(event: Event) -> Gap | None:
    record = event.record
    if record == "URINGOP" or (event.syscall == "io_uring_setup" and event.outcome == "ok"):
        kind, message = "io_uring", "a process used io_uring, whose opens and connects bypass syscall rules"
    elif not event.argv_complete and event.syscall:
        kind, message = "incomplete", "programs started whose arguments are not all in the log"
    elif record is None:
        return None
    elif record in _DAEMON:
        kind, message = "auditd", _DAEMON[record]
    elif record in COMPANIONS:
        kind, message = "incomplete", "events lack their SYSCALL record, so their process is unknown"
    elif record == "CONFIG_CHANGE" and (change := _CONFIG_CHANGE.search(event.raw)):
        # A run's rules come and go with its processes, so nobody's activity is missed for them.
        if change[1] and _RUN_KEY.search(event.raw):
            return None
        kind, message = _CHANGES[change[change.lastindex or 0]]
    else:
        return None
    return Gap(kind, message, time=event.time, node=event.node)
