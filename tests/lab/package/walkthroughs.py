"""Follows the walk-throughs and tries `doctor`, in a guest that has never had fencekernel.

The tests run in order.
"""

import json
import re
from pathlib import Path

from guest import machine, service
from guest.machine import HOME, fencekernel, sh
from guest.package import AGAIN, CONFINE, CORRELATE, INSTALL, KEY, LOOK_BACK, TAIL, prepare_to_install, typed
from support.tailing import wait_until


def confinement():
    profiles = set(Path("/sys/kernel/security/apparmor/profiles").read_text().splitlines())
    rules = {path: path.read_text() for path in Path("/etc/audit/rules.d").iterdir()}
    return profiles - {"fencekernel-service (enforce)"}, rules, sh("auditctl", "-l").stdout


def test_installing_starts_the_service_and_changes_no_rule_or_profile():
    prepare_to_install()
    before = confinement()
    assert "0 problems" in typed(INSTALL)
    assert confinement() == before
    assert (service.show("ActiveState"), service.show("UnitFileState")) == ("active", "enabled")
    assert "active = no" in Path("/etc/audit/plugins.d/fencekernel.conf").read_text()


def test_the_service_is_not_root_and_has_two_capabilities_under_its_own_profile():
    process = Path("/proc") / service.show("MainPID")
    status = dict(
        line.split(":\t", 1) for line in (process / "status").read_text().splitlines() if ":\t" in line
    )
    assert "0" not in status["Uid"].split()
    assert {int(status[key], 16) for key in ("CapEff", "CapBnd")} == {1 << 2 | 1 << 37}
    assert (process / "attr/apparmor/current").read_text() == "fencekernel-service (enforce)\n"
    score = re.search(
        r"exposure level .*: (\d\.\d)", sh("systemd-analyze", "security", "fencekernel").stdout
    )[1]
    print(f"systemd-analyze security: {score}")
    assert float(score) <= 2


def test_the_walk_through_confines_tails_and_correlates(tmp_path):
    output = typed(CONFINE)
    assert "skill.sh\n" in output and "id_ed25519: Permission denied" in output
    shown = machine.write_files(HOME, {"shown": ""}) / "shown"
    tail = machine.start(["bash", "-c", f"exec {TAIL.strip()} > {shown} 2>&1"], HOME)
    wait_until(lambda: "watching " in shown.read_text(), shown.read_text)
    typed(AGAIN)
    wait_until(
        lambda: re.search(rf"{KEY} \[session second, call1 shell: sh skill.sh", shown.read_text()),
        shown.read_text,
    )
    sh("pkill", "-INT", "-f", "^/usr/bin/python3 /usr/bin/fencekernel tail --session")
    assert machine.finish(tail).returncode == 0
    assert re.search(rf"(?s)call2 shell: sh skill.sh.*{KEY}", typed(CORRELATE))
    service.wait_for_recordings()
    output = typed(LOOK_BACK)
    assert output.count(KEY) >= 4 and output.count(": intact: ") == 2


def test_manuals_and_completions_work():
    assert (
        "--record-max-size"
        in sh("man", "fencekernel-tail", env={"MANWIDTH": "200", "PATH": "/usr/bin"}).stdout
    )
    for words, expected in (("fencekernel doc", "plain,doctor"), ("fencekernel correlate x", "file,x")):
        asked = {
            "_FENCEKERNEL_COMPLETE": "bash_complete",
            "COMP_WORDS": words,
            "COMP_CWORD": str(words.count(" ")),
        }
        assert fencekernel(env=asked | {"PATH": "/usr/bin"}).stdout.strip() == expected
    assert (
        "fencekernel"
        in sh("bash", "-c", ". /usr/share/bash-completion/completions/fencekernel; complete -p").stdout
    )


BREAKAGES = {
    "rule-coverage": "auditctl -D",
    "never-task": "echo '-a task,never' > /etc/audit/rules.d/10-off.rules && auditctl -a task,never",
    "lost-records": "auditctl -r 1; aa-exec -p my-agent ls /; auditctl -r 0",
    "profiles": "apparmor_parser -r --complain -K /etc/apparmor.d/fencekernel-my-agent.profile",
    "auditd": "auditctl -e 0",
    "service": "systemctl stop fencekernel",
    "log-retention": "sed -i '/^max_log_file_action/s/=.*/= SUSPEND/' /etc/audit/auditd.conf",
}


def test_doctor_finds_each_problem_and_its_command_mends_it():
    healthy = service.doctor()
    assert {name for name, check in healthy.items() if check["status"] != "ok"} == set()
    for name in sorted(BREAKAGES, key=lambda name: name != "lost-records"):
        sh("sh", "-c", BREAKAGES[name])
    broken = service.doctor()
    assert {name for name, check in broken.items() if check["status"] == "problem"} == set(BREAKAGES)
    for name in reversed(BREAKAGES):
        typed(broken[name]["mend"])
    machine.keep_every_record()
    assert {
        name: check["message"] for name, check in service.doctor().items() if check["status"] != "ok"
    } == {}
    assert Path("/etc/audit/rules.d/10-off.rules").read_text().startswith("#")


def test_doctor_without_root_says_what_it_cannot_know():
    checks = json.loads(machine.run(["fencekernel", "doctor", "--format", "json"], HOME).output)["checks"]
    statuses = {check["name"]: check["status"] for check in checks}
    assert [statuses[name] for name in ("apparmor", "auditd", "bcc", "service")] == ["ok"] * 4
    assert [statuses[name] for name in ("rule-coverage", "lost-records")] == ["unknown"] * 2
