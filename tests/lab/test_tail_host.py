"""`tail` when the host's auditing changes under it, and when it is itself killed or held back."""

import json
import re
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest

from guest import machine
from guest.machine import fencekernel, sh
from support.tailing import Tail, wait_until

ROOT = Path("/srv/hosted")
MANIFEST = (
    'name: hosted\ncapabilities:\n  filesystem: {read: ["./**"]}\n  process: {execute: [sh, cat, "true"]}\n'
)
OPENS = 1500
BURST = ["sh", "-c", f"n=0; while [ $n -lt {OPENS} ]; do : < manifest.yaml; n=$((n + 1)); done"]
ONLY_AUDIT_READ = [
    "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups",
    "--inh-caps=+audit_read", "--ambient-caps=+audit_read",
]  # fmt: skip


@pytest.fixture(scope="module")
def rules():
    machine.write_files(ROOT, {"manifest.yaml": MANIFEST})
    machine.load_profile(ROOT / "manifest.yaml", "--workspace", ROOT, "--binary", "/usr/bin/dash")
    return fencekernel("audit-rules", "--profile", "hosted").stdout


@pytest.fixture(autouse=True)
def _no_rules_before_or_after():
    sh("auditctl", "-D")
    yield
    sh("auditctl", "-D")


def gaps(tail):
    return " | ".join(gap["message"] for gap in tail.of_type("gap"))


@pytest.mark.slow
def test_it_says_when_rules_are_missing_or_removed_and_when_auditd_dies(rules):
    with Tail("--profile", "hosted", "--format", "json") as bare:
        assert "no audit rule covers the profile hosted: exec, open, connect" in bare.err
    machine.load_rules(rules)
    machine.mark()
    with Tail("--profile", "hosted", "--format", "json") as tail:
        assert "warning" not in tail.err
        sh("auditctl", "-D")
        tail.wait_for(lambda: "rules were removed" in gaps(tail) and "no audit rule covers" in gaps(tail))
        sh("pkill", "-STOP", "-x", "auditd")
        sh("systemctl", "kill", "--signal=KILL", "auditd")
        try:
            tail.wait_for(lambda: any(gap["kind"] == "auditd" for gap in tail.of_type("gap")))
        finally:
            sh("systemctl", "start", "auditd")
            sh("auditctl", "-b", "32768")


def test_netlink_needs_only_cap_audit_read_and_infers_the_rest(rules):
    refused = sh(*ONLY_AUDIT_READ[:4], "fencekernel", "tail", "--source", "netlink", check=False)
    assert (refused.returncode, "CAP_AUDIT_READ" in refused.stderr) == (1, True), refused.stderr
    machine.load_rules(rules)
    with Tail(
        "--source", "netlink", "--profile", "hosted", "--format", "json", prefix=ONLY_AUDIT_READ
    ) as tail:
        machine.run(["cat", "/etc/shadow"], ROOT, "hosted")
        tail.wait_for(
            lambda: any(finding["resource"] == "/etc/shadow" for finding in tail.of_type("finding"))
        )
        sh("auditctl", "-D")
        sh("systemctl", "kill", "auditd")
        try:
            tail.wait_for(lambda: "rules were removed" in gaps(tail) and "auditd stopped" in gaps(tail))
        finally:
            wait_until(lambda: sh("pgrep", "-x", "auditd", check=False).returncode)
            sh("systemctl", "start", "auditd")
            sh("auditctl", "-b", "32768")
    assert tail.err.count("coverage is unknown") == 1


@pytest.mark.slow
def test_our_own_activity_does_not_feed_back(rules, tmp_path):
    options = [
        "--profile",
        "hosted",
        "--session",
        ROOT,
        "--state",
        tmp_path / "state",
        "--record",
        tmp_path / "kept",
    ]
    with Tail(*options, "--format", "events") as tail:
        machine.load_rules(fencekernel("audit-rules", "--host").stdout)
        machine.run(["/bin/true"], ROOT, "hosted")
        tail.wait_for(
            lambda: (
                list((tmp_path / "kept").glob("*/0001.jsonl"))
                and not list((tmp_path / "kept").glob("*/*.open"))
            )
        )
        with machine.recording(tmp_path / "quiet.log") as quiet:
            time.sleep(5)
    own = re.findall(rf" p?pid={tail.process.pid} ", quiet.read_text(errors="replace"))
    assert own == []
    assert {event["label"] for event in tail.lines} == {"hosted"}


@pytest.mark.slow
def test_after_kill_9_nothing_is_lost_or_doubled(rules, tmp_path):
    machine.load_rules(rules)
    options = [
        "--profile",
        "hosted",
        "--format",
        "events",
        "--state",
        tmp_path / "state",
        "--record",
        tmp_path / "kept",
    ]
    script = "n=0; while [ $n -lt 600 ]; do /bin/true counted $n; n=$((n + 1)); done"
    tails = [Tail(*options)]
    with machine.rotating() as rotate:
        # A restart finds the process in /proc, whose start time is then a second before its first record.
        process = machine.start(["sh", "-c", 'sleep 1; exec aa-exec -p hosted -- sh -c "$0"', script], ROOT)
        for _ in range(2):
            tails[-1].wait_for(lambda: "counted" in tails[-1].out or process.poll() is not None)
            tails[-1].stop(signal.SIGKILL)
            rotate(2)
            tails.append(Tail(*options))
        machine.finish(process)
        tails[-1].wait_for(lambda: any('"counted", "599"' in tail.out for tail in tails))
        assert tails[-1].stop() == 0
    stored = machine.json_lines(fencekernel("report", tmp_path / "kept", "--format", "events"))
    for events in ([event for tail in tails for event in tail.lines], stored):
        counts = Counter(event["argv"][2] for event in events if event.get("argv", [])[1:2] == ["counted"])
        assert len({event["session"] for event in events}) == 1
        assert counts == dict.fromkeys(map(str, range(600)), 1)
        assert len({event["id"] for event in events}) == len(events)


@pytest.mark.slow
def test_a_reader_that_reads_nothing_stalls_nothing(rules):
    machine.load_rules(rules)
    with Tail(
        "--source", "netlink", "--profile", "hosted", "--format", "events", stdout=subprocess.PIPE
    ) as tail:
        lost = sh("auditctl", "-s").stdout.partition("lost ")[2].split()[0]
        done = machine.run(BURST, ROOT, "hosted")
        assert (done.returncode, f"lost {lost}\n" in sh("auditctl", "-s").stdout) == (0, True)
        tail.process.terminate()
        events = [json.loads(line) for line in tail.process.stdout]
    assert sum(event.get("path") == f"{ROOT}/manifest.yaml" for event in events) == OPENS


@pytest.mark.slow
@pytest.mark.parametrize("source", ["file", "netlink"])
def test_a_signal_just_after_a_burst_loses_nothing(rules, source):
    machine.load_rules(rules)
    machine.mark()
    # The burst is faster than auditd, so its last records are still in the kernel when the signal comes.
    with Tail("--source", source, "--profile", "hosted", "--format", "events") as tail:
        machine.run(BURST, ROOT, "hosted")
    assert sum(event.get("path") == f"{ROOT}/manifest.yaml" for event in tail.lines) == OPENS


@pytest.mark.slow
def test_a_full_disk_is_a_clear_error_that_spoils_nothing(rules, tmp_path):
    machine.load_rules(rules)
    disk, key = tmp_path / "disk", tmp_path / "key"
    disk.mkdir()
    sh("mount", "-t", "tmpfs", "-o", "size=200k", "none", disk)
    fencekernel("evidence", "keygen", key)
    with Tail("--profile", "hosted", "--format", "json", "--record", disk, "--key", key) as tail:
        first = machine.run(["cat", "manifest.yaml"], ROOT, "hosted")
        tail.wait_for(lambda: list(disk.glob("*/0001.jsonl")) and not list(disk.glob("*/*.open")))
        machine.run(
            ["sh", "-c", "n=0; while [ $n -lt 900 ]; do : < manifest.yaml; n=$((n + 1)); done"],
            ROOT,
            "hosted",
        )
        tail.wait_for(lambda: "cannot store evidence: no space left on device" in tail.err)
        machine.run(["cat", "/etc/shadow"], ROOT, "hosted")
        tail.wait_for(
            lambda: any(finding["resource"] == "/etc/shadow" for finding in tail.of_type("finding"))
        )
        assert tail.stop() == 1
    checked = fencekernel("evidence", "verify", disk, "--key", f"{key}.pub", "--format", "json", check=False)
    statuses = {part["session"]: part["status"] for part in json.loads(checked.stdout)["parts"]}
    assert [status for name, status in statuses.items() if name.startswith(f"hosted-{first.pid}-")] == [
        "intact"
    ]
    assert set(statuses.values()) <= {"intact", "crashed"}
    sh("umount", disk)
