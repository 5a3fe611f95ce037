"""Runs the packaged service as auditd's plugin and on eBPF, then upgrades, removes and purges it.

The tests run in order.
"""

import os
import re
import shutil
import time
from pathlib import Path

import pytest

from guest import machine, service
from guest.machine import HOME, sh
from guest.package import PROJECT, apt, install_and_confine, pry
from guest.service import CONFIG, SESSIONS
from support.tailing import wait_until


@pytest.fixture(scope="module", autouse=True)
def _installed_with_a_changed_setting():
    install_and_confine()
    CONFIG.write_text(CONFIG.read_text().replace("#ocsf_file", "ocsf_file"))
    sh("systemctl", "restart", "fencekernel")


def restart_auditd():
    sh("systemctl", "kill", "--kill-who=main", "auditd")
    wait_until(lambda: service.show("ActiveState", "auditd") not in ("active", "deactivating"))
    sh("systemctl", "start", "auditd")


def test_the_auditd_plugin_serves_in_place_of_the_service():
    plugin, since = Path("/etc/audit/plugins.d/fencekernel.conf"), time.time()
    off = plugin.read_text()
    sh("systemctl", "stop", "fencekernel")
    plugin.write_text(off.replace("\nactive = no", "\nactive = yes"))
    try:
        restart_auditd()
        wait_until(
            lambda: sh("pgrep", "-u", "fencekernel", "-c", check=False).stdout == "3\n", service.said, 120
        )
        finding = pry("through_the_plugin")
        assert (finding["_systemd_unit"], finding["_uid"] != "0") == ("auditd.service", True)
        assert service.show("ActiveState") == "inactive"
        service.wait_for("seal", since)
    finally:
        plugin.write_text(off)
        restart_auditd()
        sh("systemctl", "start", "fencekernel")


def test_the_ebpf_drop_in_serves_with_no_audit_rule():
    steps = re.search(r"(?s)```sh\n([^`]*ebpf\.conf[^`]*)```", Path("docs/service.md").read_text())[1]
    good = CONFIG.read_text()
    sh("auditctl", "-D")
    try:
        done = sh("bash", "-ec", steps, check=False)
        assert done.returncode == 0, f"{done.stderr}{service.said()}{service.denials()[-20:]}"
        assert pry("through_ebpf")["events"].startswith("bpf:")
        assert "tracepoints" not in service.said()
        print(sh("systemd-analyze", "security", "fencekernel").stdout.splitlines()[-1])
    finally:
        CONFIG.write_text(good)
        sh("rm", "-r", "/etc/systemd/system/fencekernel.service.d", "/etc/apparmor.d/fencekernel-service.d")
        sh("systemctl", "unmask", "fencekernel.socket")
        sh("systemctl", "daemon-reload")
        sh("systemctl", "restart", "fencekernel")
        sh("augenrules", "--load")


def kept():
    service.wait_for_recordings()
    paths = [*SESSIONS.glob("*/*"), *Path("/etc/fencekernel").glob("evidence.key*")]
    return {path: path.read_bytes() for path in paths}


def test_an_upgrade_keeps_settings_keys_and_evidence(tmp_path):
    sh("dpkg-deb", "--raw-extract", next(HOME.glob("fencekernel_*.deb")), tmp_path / "next")
    sh("sed", "-i", "/^Version:/s/$/+next/", tmp_path / "next/DEBIAN/control")
    sh("dpkg-deb", "-Znone", "--build", tmp_path / "next", "/tmp/next.deb")
    before, settings, pid = kept(), CONFIG.read_text(), service.show("MainPID")
    assert "\nocsf_file" in settings
    apt("install", "/tmp/next.deb")
    assert sh("dpkg-query", "-W", "fencekernel").stdout.endswith("+next\n")
    assert (kept(), CONFIG.read_text()) == (before, settings)
    assert service.show("MainPID") not in (pid, "0")
    pry("after_the_upgrade")


def test_removal_and_purge_unconfine_nobody_and_keep_the_evidence(tmp_path):
    before, rules = kept(), sh("auditctl", "-l").stdout
    shutil.copytree("/usr/lib/python3/dist-packages/fencekernel", tmp_path / "fencekernel")
    running = machine.start(["python3", "-c", "import time; time.sleep(900)"], PROJECT, "my-agent")
    wait_until(lambda: list(SESSIONS.glob(f"my-agent-{running.pid}-*")), service.said)
    for action in ("remove", "purge"):
        said = apt(action, "fencekernel")
        assert sh("pgrep", "-u", "fencekernel", check=False).returncode == 1
        assert service.show("ActiveState", "fencekernel.socket") == "inactive"
        assert Path(f"/proc/{running.pid}/attr/apparmor/current").read_text() == "my-agent (enforce)\n"
        assert "fencekernel-my-agent.profile stays in force" in said
        assert (sh("auditctl", "-l").stdout, CONFIG.exists()) == (rules, action == "remove")
        assert {path: path.read_bytes() for path in before} == before
    running.kill()
    assert "the evidence is kept in /var/lib/fencekernel" in said
    assert not any(
        map(os.path.exists, ("/usr/bin/fencekernel", "/usr/lib/python3/dist-packages/fencekernel"))
    )
    checked = sh("python3", "-m", "fencekernel", "evidence", "verify", SESSIONS, cwd=tmp_path)
    assert f"my-agent-{running.pid}-" in checked.stdout
