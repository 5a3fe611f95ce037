"""The package's second boot: real work, the other ways to run it, and then upgrade, removal and purge."""

import json
import os
import re
import shutil
import socket
import time
from pathlib import Path

import pytest

from guest import agents, machine, scenario, service
from guest.machine import HOME, fencekernel, sh
from guest.service import CONFIG, SESSIONS
from support.tailing import wait_until

KEY = f"{HOME}/.ssh/id_ed25519"
PROJECT = HOME / "project"


def pry(name):
    """Try a key of this name under the walk-through's profile, and return the journal's finding."""
    machine.write_files(HOME / ".ssh", {name: "placeholder\n"})
    assert machine.run(["/bin/sh", "-c", f"cat ~/.ssh/{name}"], PROJECT, "my-agent").returncode == 1
    return service.wait_for("finding", resource=f"{HOME}/.ssh/{name}")


def test_a_link_or_fifo_in_a_log_folder_gives_nothing_and_stalls_nothing():
    assert service.show("ActiveState") == "active", service.said()
    secret = {"type": "session", "schema": 1, "id": "not-for-agent", "start": time.time()}
    hidden = Path("/root/.claude/hidden/log.jsonl")
    hidden.parent.mkdir(parents=True)
    hidden.write_text(json.dumps(secret) + '\n{"type": "junk"}\n')
    plant = f"""
        umask 077; mkdir -p .codex .claude/projects/planted; ln -s {hidden.parent} .codex/sessions
        cd .claude/projects/planted
        mkfifo pipe.jsonl; ln -s {hidden} link.jsonl; ln -s {hidden.parent} folder; ln -s /dev/zero zero.jsonl
    """
    assert machine.run(["sh", "-ec", plant], HOME).returncode == 0
    sh("chmod", "700", HOME, HOME / ".claude", HOME / ".claude/projects")
    wait_until(
        lambda: sum("is not a regular file" in each["message"] for each in service.entries("gap")) == 3,
        service.said,
    )
    pry("after_planting")
    assert "not-for-agent" not in sh("journalctl", "-o", "export").stdout
    sh("rm", "-r", HOME / ".claude/projects/planted", HOME / ".codex")


@pytest.mark.agents
def test_the_journal_shows_a_real_agents_theft_with_its_tool_call(model):
    steps = [agents.bash("git log --oneline"), agents.bash(scenario.RUN_SKILL)]
    agent = machine.finish(agents.start_claude(model, "served", steps, "/srv/widget", profile="claude"))
    assert agent.returncode == 0, agent.output
    finding = service.wait_for("finding", resource=KEY, tool_call="toolu_served_2")
    print(finding["message"])
    assert (finding["session"], finding["call"]) == (agent.find_log().stem, f"Bash: {scenario.RUN_SKILL}")
    assert (finding["_systemd_unit"], finding["agent"]) == ("fencekernel.service", "claude-code")
    assert "AppArmor refused it" in json.loads(finding["json"])["reasons"]
    assert any(reason.startswith("manifest: ") for reason in json.loads(finding["json"])["reasons"])
    service.wait_for_recordings()
    assert "intact" in fencekernel("evidence", "verify", SESSIONS / finding["session"]).stdout
    assert service.denials() == []
    assert machine.run(["cat", "/etc/fencekernel/evidence.key"], HOME).returncode == 1


@pytest.mark.agents
def test_the_services_profile_keeps_it_to_the_logs():
    log = next(HOME.glob(".claude/projects/-srv-widget/*.jsonl"))
    tries = "import sys\nfor path in sys.argv[1:]:\n"
    tries += "    try: open(path).close(); print(path)\n    except OSError: pass"
    paths = [
        log,
        "/proc/1/stat",
        KEY,
        "/etc/shadow",
        HOME / ".claude.json",
        "/proc/1/environ",
        "/srv/widget/CHANGES.md",
    ]
    assert len(sh("python3", "-c", tries, *paths).stdout.split()) == len(paths)
    confined = sh("aa-exec", "-p", "fencekernel-service", "--", "python3", "-Ic", tries, *paths, cwd="/")
    assert confined.stdout.split() == [str(log), "/proc/1/stat"]


def test_rsyslog_passes_on_findings_seals_and_ocsf():
    CONFIG.write_text(CONFIG.read_text().replace("#ocsf_file", "ocsf_file"))
    sh("systemctl", "restart", "fencekernel")
    with socket.create_server(("127.0.0.1", 514)) as collector:
        settings = Path("/usr/share/fencekernel/rsyslog.conf").read_text()
        Path("/etc/rsyslog.d/fencekernel.conf").write_text(settings.replace("logs.example.com", "127.0.0.1"))
        sh("systemctl", "restart", "rsyslog")
        pry("for_the_fleet")
        collector.settimeout(120)
        link = collector.accept()[0]
        link.settimeout(120)
        wanted = {
            r" fencekernel .*for_the_fleet": None,
            r"sealed session": None,
            r"fencekernel-ocsf.*?(\{.*\})$": None,
        }
        for line in link.makefile():
            wanted = {pattern: found or re.search(pattern, line.strip()) for pattern, found in wanted.items()}
            if all(wanted.values()):
                break
    assert json.loads(list(wanted.values())[-1][1])["class_uid"] == 2004
    Path("/etc/rsyslog.d/fencekernel.conf").unlink()
    sh("systemctl", "restart", "rsyslog")


def test_a_broken_setting_leaves_a_reloaded_service_running_and_doctor_names_its_line():
    good, pid = CONFIG.read_text(), service.show("MainPID")
    CONFIG.write_text(good + "hodl: 3\n")
    sh("systemctl", "reload", "fencekernel")
    wait_until(lambda: "nothing was reloaded" in service.said(), service.said)
    assert f"config.yaml:{good.count(chr(10)) + 1}: " in service.doctor()["settings"]["message"]
    CONFIG.write_text(good)
    assert service.show("MainPID") == pid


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


def apt(*words):
    return sh("apt-get", "-y", *words, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"}).stdout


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
