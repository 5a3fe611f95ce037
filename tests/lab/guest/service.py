"""Reads the installed service's state, journal entries and recordings."""

import json
import time
from pathlib import Path

from guest.machine import fencekernel, sh
from support.tailing import wait_until

CONFIG = Path("/etc/fencekernel/config.yaml")
SESSIONS = Path("/var/lib/fencekernel/sessions")


def show(name, unit="fencekernel"):
    return sh("systemctl", "show", "--value", f"--property={name}", unit).stdout.strip()


def said():
    return sh("journalctl", "--no-pager", "--boot", "-n", "40", "-u", "fencekernel", "-u", "auditd").stdout


def entries(kind, since=0):
    listed = sh(
        "journalctl", "-o", "json", "--all", f"--since=@{int(since)}", f"FENCEKERNEL_TYPE={kind}"
    ).stdout
    return [
        {key.removeprefix("FENCEKERNEL_").lower(): value for key, value in json.loads(line).items()}
        for line in listed.splitlines()
    ]


def wait_for(kind, since=0, **fields):
    def found():
        time.sleep(2)
        return next((entry for entry in entries(kind, since) if fields.items() <= entry.items()), None)

    return wait_until(found, said, seconds=300)


def wait_for_recordings():
    wait_until(
        lambda: list(SESSIONS.glob("*/*.jsonl")) and not list(SESSIONS.glob("*/*.open")), said, seconds=300
    )


def denials():
    """What the service's own profile has refused it."""
    log = Path("/var/log/audit/audit.log").read_text(errors="replace").splitlines()
    return [line for line in log if 'apparmor="DENIED"' in line and 'profile="fencekernel-service"' in line]


def doctor():
    """Return the worst check of each name."""
    result = fencekernel("doctor", "--format", "json", check=False)
    order = ("ok", "unknown", "warning", "problem")
    checks = sorted(json.loads(result.stdout)["checks"], key=lambda check: order.index(check["status"]))
    assert result.returncode == (checks[-1]["status"] == "problem")
    return {check["name"]: check for check in checks}
