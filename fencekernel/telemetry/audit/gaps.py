"""Recognises the events that show a gap in the log itself, such as a change of rules or auditd stopping."""

import errno
import re

from fencekernel.model.event import Event
from fencekernel.model.gap import Gap, GapKind
from fencekernel.model.labels import NARROW_MARK, RUN_LABEL
from fencekernel.telemetry.audit.decode import COMPANIONS

AUDITD_STOPPED = "auditd stopped"
_RUN_KEY = re.compile(f"fencekernel-{RUN_LABEL}(?:{NARROW_MARK})?")
_PATH_RECORD = re.compile(rb"\n(?:node=[^=\n]{1,255} )?type=PATH ")
_SEVERAL_PATHS = re.compile(rb" items=([2-9]) ppid=")
_FILE_KINDS = ("open", "rename", "link", "delete")
_BEFORE_THE_ADDRESS = (-errno.EBADF, -errno.EFAULT, -errno.EINVAL, -errno.ENOTSOCK)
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


def missing_operand(event: Event) -> str | None:
    """Describe the record that a syscall must have had to name its file or address, if the log lacks it."""
    raw, has_worked = event.raw, event.outcome in ("ok", "pending")
    promised = _SEVERAL_PATHS.search(raw) if event.kind in _FILE_KINDS else None
    if promised and 0 < len(_PATH_RECORD.findall(raw)) < int(promised[1]):
        return "events lack one of their PATH records, so the file may be unknown or wrong"
    if event.path is not None or event.address is not None or b"type=SYSCALL " not in raw:
        return None
    # A call can fail before the kernel has looked at its argument, and then has no such record.
    if event.kind in _FILE_KINDS and not _PATH_RECORD.search(raw) and (has_worked or b" items=0 " not in raw):
        return "events lack their PATH record, so the file is unknown"
    if event.kind == "connect" and not event.apparmor and event.result not in _BEFORE_THE_ADDRESS:
        return "connections lack their SOCKADDR record, so the address is unknown"
    return None


def gap_in(event: Event) -> Gap | None:
    """Return the gap that `event` reveals, if any."""
    record, change = event.record, event.config_change
    kind: GapKind
    if record == "URINGOP" or (event.syscall == "io_uring_setup" and event.outcome == "ok"):
        kind, message = "io_uring", "a process used io_uring, whose opens and connects bypass syscall rules"
    elif not event.argv_complete and event.syscall:
        kind, message = "incomplete", "programs started whose arguments are not all in the log"
    elif missing := missing_operand(event):
        kind, message = "incomplete", missing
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
