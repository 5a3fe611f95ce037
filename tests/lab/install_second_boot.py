"""Checks that an installed profile and its rules outlast the reboot that `test_install.py` asks for."""

from guest import machine
from guest.machine import fencekernel, json_lines, sh


def test_profile_and_rules_outlast_a_reboot(log):
    with machine.recording(log):
        assert machine.run(["/usr/bin/cat", "a.txt"], "/srv/installed", "lasting").output == "a\n"
        assert machine.run(["/usr/bin/cat", "/etc/hostname"], "/srv/installed", "lasting").returncode == 1
    events = json_lines(fencekernel("events", log, "--label", "lasting", "--outcome", "ok"))
    assert "/srv/installed/a.txt" in {event.get("path") for event in events}


def test_the_rules_load_after_the_profiles():
    units = [
        unit
        for unit in ("auditd", "audit-rules")
        if sh("systemctl", "cat", unit, check=False).returncode == 0
    ]
    assert units
    for unit in units:
        assert "apparmor.service" in sh("systemctl", "show", "--property=After", unit).stdout
    assert "ordering cycle" not in sh("journalctl", "--boot", "--priority=warning").stdout
    fencekernel("uninstall", "lasting")
    assert sh("auditctl", "-l").stdout.strip() == "No rules"
