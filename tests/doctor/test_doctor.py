import re
import subprocess

import pytest

from fencekernel.doctor import audit
from fencekernel.telemetry.audit.netlink import AuditRule, Condition
from fencekernel.telemetry.audit.rule_coverage import AuditTarget, uncovered
from support import cli

EQUAL, NOT_EQUAL, AT_LEAST = 0x40000000, 0x30000000, 0x60000000
EXEC, OPEN, CONNECT = 1 << 59, 1 << 257, 1 << 42
ALL = EXEC | OPEN | CONNECT
AGENT = AuditTarget("skill", 1000)


def rule(syscalls=ALL, *conditions, always=True, on="exit"):
    return AuditRule(on, always, syscalls, tuple(Condition(*each) for each in conditions))


@pytest.mark.parametrize(
    ("rules", "missing"),
    [
        ([], "exec open connect"),
        ([rule()], ""),
        ([rule(EXEC), rule(CONNECT)], "open"),
        ([rule(ALL, ("subj_role", EQUAL, "skill"), ("key", EQUAL, "k"))], ""),
        ([rule(ALL, ("subj_role", EQUAL, "other"))], "exec open connect"),
        ([rule(ALL, ("auid", AT_LEAST, 1000), ("auid", NOT_EQUAL, 0xFFFFFFFF))], ""),
        ([rule(ALL, ("uid", EQUAL, 0))], "exec open connect"),
        ([rule(ALL, ("arch", EQUAL, 0x40000003))], "exec open connect"),
        ([rule(ALL, ("105", EQUAL, "/etc/passwd"))], "exec open connect"),
        ([rule(OPEN, always=False), rule()], "open"),
        ([rule(), rule(OPEN, always=False)], ""),
        ([rule(), rule(always=False, on="task")], "exec open connect"),
    ],
)
def test_which_kinds_the_rules_leave_unseen(rules, missing):
    assert uncovered(rules, AGENT, "x86_64") == missing.split()


@pytest.mark.parametrize(
    ("settings", "status"),
    [
        ("max_log_file = 8\nnum_logs = 5\nmax_log_file_action = ROTATE\n", "warning"),
        ("max_log_file = 100\nnum_logs = 5\nmax_log_file_action = ROTATE\n", "ok"),
        ("max_log_file = 8\nmax_log_file_action = keep_logs\n", "ok"),
        ("max_log_file = 8\n#max_log_file_action = ROTATE\nmax_log_file_action=SUSPEND\n", "problem"),
        ("write_logs = no\n", "warning"),
    ],
)
def test_retention_and_the_edit_that_fixes_it(settings, status, tmp_path):
    check, path = audit.retention(settings), tmp_path / "auditd.conf"
    assert (check.status, bool(check.fix)) == (status, status != "ok")
    if check.fix:
        path.write_text(f"# auditd\n{settings}")
        edit = re.match(r"sudo (sed .*) /etc/audit/auditd.conf &&", check.fix)[1]
        subprocess.run(f"{edit} {path}", shell=True, check=True)
        assert audit.retention(path.read_text()).status == "ok"


def test_on_any_host_each_problem_has_a_command_and_sets_the_exit_status():
    result = cli.run("doctor", "--format", "json")
    checks = result.json["checks"]
    assert {"apparmor", "auditd", "rule-coverage", "never-task", "lost-records", "bcc", "service"} <= {
        each["name"] for each in checks
    }
    assert all(bool(each["mend"]) == (each["status"] != "ok") for each in checks)
    assert result.status == (not result.json["ok"]) == any(each["status"] == "problem" for each in checks)
    assert cli.run("doctor").status == result.status
