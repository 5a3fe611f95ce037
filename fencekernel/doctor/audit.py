"""Checks that the audit system logs the agents, drops nothing, and keeps its log for long enough."""

import os
from collections.abc import Iterator

from fencekernel.doctor.check import Check, needs_root, read_text
from fencekernel.sandbox import host, install
from fencekernel.telemetry import procfs
from fencekernel.telemetry.audit import auditd, netlink
from fencekernel.telemetry.audit.rule_coverage import (
    AuditTarget,
    load_rules_command,
    turns_auditing_off,
    uncovered,
)

# An hour or two of busy agents' work.
MIN_LOG_MEGABYTES = 500
MIN_BACKLOG = 8192
_RELOAD = "sudo systemctl kill --kill-who=main --signal=HUP auditd"


def checks() -> Iterator[Check]:
    status, rules = netlink.status(), netlink.rules()
    yield _auditd(status)
    if status is None or rules is None:
        yield needs_root("rule-coverage", "the audit rules")
        yield needs_root("never-task", "the audit rules")
        yield needs_root("lost-records", "the kernel's count of lost records")
    else:
        yield from _coverage([rule for rule in rules if not turns_auditing_off(rule)])
        yield _never_task(rules)
        yield _losses(status)
    if host.find_tool("auditd"):
        yield retention(read_text(auditd.SETTINGS))


def _auditd(status: netlink.AuditStatus | None) -> Check:
    if not host.find_tool("auditd"):
        return Check("auditd", "problem", "auditd is not installed", "sudo apt install auditd")
    if status:
        pid: int | None = status.pid
    else:
        pid = next((process.actor.pid for process in procfs.running() if process.actor.comm == "auditd"), 0)
    if not (pid and procfs.is_alive(pid)):
        return Check("auditd", "problem", "auditd is not running", "sudo systemctl enable --now auditd")
    if status and not status.enabled:
        return Check("auditd", "problem", "auditing is turned off", "sudo auditctl -e 1")
    return Check("auditd", "ok", f"auditd is running, as pid {pid}")


def _coverage(rules: list[netlink.AuditRule]) -> Iterator[Check]:
    names = install.installed_names()
    for name in names:
        if kinds := uncovered(rules, AuditTarget(label=name)):
            fix = load_rules_command(AuditTarget(label=name))
            if os.path.exists(install.rules_file(name)):
                fix = f"sudo auditctl -R {install.rules_file(name)}"
            message = f"no rule logs {', '.join(kinds)} under the profile {name}"
            yield Check("rule-coverage", "problem", message, fix)
        else:
            yield Check("rule-coverage", "ok", f"exec, open and connect are logged under the profile {name}")
    if not names and (kinds := uncovered(rules, AuditTarget())):
        fix = load_rules_command(AuditTarget())
        yield Check("rule-coverage", "warning", f"no rule logs {', '.join(kinds)}, so no agent is seen", fix)
    elif not names:
        yield Check("rule-coverage", "ok", "some processes' exec, open and connect are logged")


def _never_task(rules: list[netlink.AuditRule]) -> Check:
    if not any(map(turns_auditing_off, rules)):
        return Check("never-task", "ok", "no `never,task` rule is loaded")
    message = "a `never,task` rule hides every process that starts under it; restart the agents afterwards"
    comment_out = f"sed -i -E 's/^-[aA] +(never,task|task,never) *$/#&/' {install.AUDIT_RULES}/*.rules"
    fix = f'sudo sh -c "{comment_out}" && sudo auditctl -d never,task'
    return Check("never-task", "problem", message, fix)


def _losses(status: netlink.AuditStatus) -> Check:
    backlog = max(min(status.backlog_limit * 4, 65_536), status.backlog_limit, MIN_BACKLOG)
    settings = f"-b {backlog}\\n-r 0\\n"
    keep = f"printf -- '{settings}' | sudo tee {install.AUDIT_RULES}/zz-backlog.rules"
    fix = f"{keep} && sudo auditctl -b {backlog} -r 0 && sudo auditctl --reset-lost"
    if status.lost:
        return Check("lost-records", "problem", f"the kernel has dropped {status.lost:,} records", fix)
    if status.rate_limit or 0 < status.backlog_limit < MIN_BACKLOG:
        limit = (
            f"{status.rate_limit} a second" if status.rate_limit else f"a backlog of {status.backlog_limit}"
        )
        return Check("lost-records", "warning", f"no record is lost yet, but those past {limit} will be", fix)
    return Check("lost-records", "ok", "the kernel has dropped no record")


def retention(text: str | None) -> Check:
    if text is None:
        return needs_root("log-retention", auditd.SETTINGS)
    settings = {key: value.lower() for key, value in auditd.parse_settings(text).items()}

    def set_to(**values: object) -> str:
        edits = " ".join(f"-e '/^\\s*{key}\\s*=/d' -e '1i {key} = {value}'" for key, value in values.items())
        return f"sudo sed -i {edits} {auditd.SETTINGS} && {_RELOAD}"

    size, count = (
        int(value) if (value := settings.get(key, "")).isdecimal() else 0
        for key in ("max_log_file", "num_logs")
    )
    action = settings.get("max_log_file_action", "ignore")
    keep_more = set_to(max_log_file=100, num_logs=10, max_log_file_action="ROTATE")
    if settings.get("write_logs") == "no":
        message = "auditd writes no log file, so `correlate` has nothing to read"
        return Check("log-retention", "warning", message, set_to(write_logs="yes"))
    if action == "suspend":
        return Check("log-retention", "problem", f"auditd stops logging at {size} MB", keep_more)
    if action != "rotate" or count < 2 or not size:
        return Check("log-retention", "ok", "auditd deletes no log")
    if size * count < MIN_LOG_MEGABYTES:
        message = f"auditd keeps {size * count} MB of log, and a busy agent writes several MB a minute"
        return Check("log-retention", "warning", message, keep_more)
    return Check("log-retention", "ok", f"auditd keeps {size * count:,} MB of log")
