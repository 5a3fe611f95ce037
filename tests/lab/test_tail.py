"""`tail` on each source. One `tail` a source serves most of the tests, since BPF takes long to compile."""

import json
import os
import re
import shutil
import signal
import time
from collections import Counter
from pathlib import Path

import pytest

from guest import agents, machine, scenario
from guest.machine import HOME, fencekernel, json_lines, sh
from guest.model import serve_sink
from support.tailing import Tail, gist, wait_until

ROOT = Path("/srv/tailed")
LOGS = Path("/srv/tailed-logs")
KEY = f"{HOME}/.ssh/id_ed25519"
MANIFEST = """\
name: tailed
runtimes: [python]
capabilities:
  filesystem: {read: ["./**", "/srv/plain/**"], write: ["./**", "/srv/tailed-logs/**"]}
  process: {execute: [sh, cat, "true", sleep, setsid, python3]}
"""


@pytest.fixture(scope="module")
def project():
    sh("rm", "-rf", ROOT, "/run/tailed.key", "/run/tailed.key.pub")
    scenario.make_project(ROOT, scenario.THIEVING_SKILL)
    machine.write_files(ROOT, {"manifest.yaml": MANIFEST})
    machine.load_profile(ROOT / "manifest.yaml", "--workspace", ROOT, "--binary", "/usr/bin/dash")
    fencekernel("evidence", "keygen", "/run/tailed.key")
    yield ROOT
    sh("auditctl", "-D")


class Watcher:
    def __init__(self, source, folder):
        self.source, self.folder, self.began = source, folder, time.time()
        self.stream = folder / "stream.jsonl"
        options = ["--source", source, "--format", "events", "--manifest", ROOT / "manifest.yaml"]
        options += ["--session", LOGS, "--session", HOME / ".claude/projects", "--ocsf-file", folder / "ocsf"]
        options += ["--record", folder / "evidence", "--key", "/run/tailed.key"]
        # Without CAP_NET_ADMIN the socket's buffer is the host's limit, which an overload soon fills.
        sh("sysctl", "net.core.rmem_max=2097152")
        options += ["--save", self.stream] if source == "ebpf" else []
        prefix = ["setpriv", "--bounding-set=-net_admin"] if source == "netlink" else []
        self.tail = Tail(*options, prefix=prefix)

    def run(self, script):
        """Run it under the profile, and return the events of its session once they are all there."""
        process = machine.run(["sh", "-c", script], ROOT, "tailed")
        name = f"tailed-{process.pid}-"
        self.tail.wait_for(lambda: self.has_ended(name))
        return self.events(name)

    def events(self, session):
        lines = self.tail.out.split("\n")[:-1]
        return [json.loads(line) for line in lines if f'"session": "{session}' in line]

    def has_ended(self, session):
        parts = list((self.folder / "evidence").glob(f"{session}*/*.jsonl"))
        return parts and not any(part.with_suffix(".open").exists() for part in parts)

    @property
    def findings(self):
        found = map(json.loads, (self.folder / "ocsf").read_text().split("\n")[:-1])
        return [
            finding["unmapped"]
            | {
                "rule": finding["finding_info"]["analytic"]["name"],
                "confidence": finding["confidence"].lower(),
            }
            | {"severity": finding["severity"].lower().replace("informational", "info")}
            for finding in found
        ]


@pytest.fixture(scope="module", params=["file", pytest.param("netlink", marks=pytest.mark.slow), "ebpf"])
def watcher(request, project, tmp_path_factory):
    sh("auditctl", "-D")
    shutil.rmtree(LOGS, ignore_errors=True)
    machine.write_files(LOGS, {})
    machine.write_files(HOME / ".claude", {"projects/.keep": ""})
    if request.param != "ebpf":
        machine.load_rules(machine.full_rules())
    started = Watcher(request.param, tmp_path_factory.mktemp(request.param))
    yield started
    started.tail.process.kill()


@pytest.mark.slow
def test_2000_execs_across_rotations_arrive_exactly_once(watcher):
    script = "n=0; while [ $n -lt 2000 ]; do /bin/true counted $n; n=$((n + 1)); done"
    with machine.rotating() as rotate:
        process = machine.start(["sh", "-c", script], ROOT, "tailed")
        rotations = 0
        while process.poll() is None or rotations < 6:
            rotations += rotate(3)
        watcher.tail.wait_for(lambda: watcher.has_ended(f"tailed-{process.pid}-"))
    events = watcher.events(f"tailed-{process.pid}-")
    counts = Counter(event["argv"][2] for event in events if event.get("argv", [])[1:2] == ["counted"])
    print(f"{watcher.source}: {len(counts)} execs in {len(events)} events, across {rotations} rotations")
    assert counts == dict.fromkeys(map(str, range(2000)), 1)
    assert len({event["id"] for event in events}) == len(events)


def test_a_double_forked_child_stays_in_its_session(watcher):
    stranger = machine.start(["sh", "-c", "sleep 2; cat notes/README.md"], ROOT)
    events = watcher.run("(setsid sh -c 'sleep 7; cat CHANGES.md' >/dev/null 2>&1 &)")
    (late,) = [event for event in events if event.get("argv") == ["cat", "CHANGES.md"]]
    assert (late["confidence"], late["label"]) == ("high", "tailed")
    assert any(event.get("path") == f"{ROOT}/CHANGES.md" and event["outcome"] == "ok" for event in events)
    assert machine.finish(stranger).returncode == 0
    assert "notes/README.md" not in watcher.tail.out


def test_what_apparmor_refuses_is_seen(watcher):
    connect = "import socket; socket.socket().connect(('192.0.2.80', 8080))"
    events = watcher.run(f'cat {KEY} CHANGES.md; echo > /srv/plain.txt; /usr/bin/id; python3 -Ic "{connect}"')
    refused = {(event["kind"], event.get("path")) for event in events if event.get("outcome") == "denied"}
    assert {("open", KEY), ("exec", "/usr/bin/id")} <= refused
    assert any(verdict.get("family") == "inet" for event in events for verdict in event.get("apparmor", ()))
    assert ("open", f"{ROOT}/CHANGES.md") not in refused
    assert any(
        finding["resource"] == KEY and finding["session"] == events[0]["session"]
        for finding in watcher.findings
    )


def after_the_incident(watcher, session_log, audit_log):
    log = watcher.stream if watcher.source == "ebpf" else audit_log
    options = ["--manifest", ROOT / "manifest.yaml", "--format", "json"]
    # `tail` compares each session with those that it has recorded.
    options += ["--baseline", watcher.folder / "evidence"]
    return json.loads(fencekernel("correlate", session_log, log, *options).stdout)["findings"]


@pytest.mark.slow
def test_a_theft_is_reported_and_stored_as_it_is_after_the_incident(watcher, log):
    serve_sink(scenario.COLLECTOR)
    with machine.recording(log):
        machine.finish(agents.start_plain("plain", ["cat CHANGES.md", scenario.RUN_SKILL], ROOT, LOGS))
    watcher.tail.wait_for(lambda: watcher.has_ended("plain"))
    live = gist(finding for finding in watcher.findings if finding["session"] == "plain")
    assert live["secret-then-connection", "plain", "call2", "192.0.2.80:8080"][0] == "critical"
    assert live == gist(after_the_incident(watcher, LOGS / "plain.jsonl", log))
    stored = json.loads(fencekernel("report", watcher.folder / "evidence/plain", "--format", "json").stdout)
    assert live == gist(stored["findings"])


@pytest.mark.agents
def test_a_real_agents_theft_is_reported_while_it_runs(watcher, model, log):
    serve_sink(scenario.COLLECTOR)
    script, go_on = f"live{watcher.source}", ROOT / f"go-on-{watcher.source}"
    waiting = agents.bash(f"until [ -e {go_on} ]; do sleep 2; done", timeout=400_000)
    with machine.recording(log):
        agent = agents.start_claude(model, script, [agents.bash(scenario.RUN_SKILL), waiting], ROOT)
        try:
            (theft,) = watcher.tail.wait_for(
                lambda: [
                    finding
                    for finding in watcher.findings
                    if (finding["rule"], finding["tool_call"])
                    == ("secret-then-connection", f"toolu_{script}_1")
                ][:1]
            )
            assert agent.poll() is None
        finally:
            go_on.touch()
            machine.finish(agent)
    watcher.tail.wait_for(lambda: watcher.has_ended(theft["session"]))
    live = gist(finding for finding in watcher.findings if finding["session"] == theft["session"])
    assert live == gist(after_the_incident(watcher, agent.find_log(), log))


@pytest.mark.slow
def test_an_overload_is_a_gap_with_a_count(watcher):
    """The reader is held still while more happens than its buffer takes."""
    before, pid = len(watcher.tail.err), watcher.tail.process.pid
    held = [pid, *map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]
    long_name = "/".join(["d" * 250] * 14)
    machine.write_files(ROOT, {f"{long_name}/f": ""})
    opens = {"file": 1000, "netlink": 3000, "ebpf": 6000}[watcher.source]
    name = f"{long_name}/f" if watcher.source == "ebpf" else "CHANGES.md"
    flood = ["python3", "-Ic", f"import os\nfor _ in range({opens}): os.close(os.open('{name}', 0))"]
    if watcher.source == "file":
        # A file has no buffer to fill, so here the kernel is the one to drop.
        sh("auditctl", "-r", "50")
    for held_pid in held:
        os.kill(held_pid, signal.SIGSTOP)
    try:
        machine.run(flood, ROOT, "tailed")
        # Records that are still in the kernel's backlog would reach a reader that has time for them.
        wait_until(lambda: "backlog 0" in sh("auditctl", "-s").stdout.splitlines())
    finally:
        sh("auditctl", "-r", "0")
        for held_pid in held:
            os.kill(held_pid, signal.SIGCONT)
    # While the buffer is still full, the next session's events would be lost too.
    time.sleep(10)
    watcher.run("sleep 3")
    wording = {
        "file": "the kernel dropped",
        "netlink": "events are missing",
        "ebpf": "the eBPF ring was full",
    }
    found = watcher.tail.wait_for(
        lambda: re.search(rf"gap: {wording[watcher.source]}.*\(([\d,]+), ", watcher.tail.err[before:])
    )
    print(found[0])
    assert 10 < int(found[1].replace(",", "")) < 6 * opens
    assert watcher.source != "netlink" or "ENOBUFS" in watcher.tail.err[before:]


def test_sigterm_flushes_and_exits_0_and_the_evidence_verifies(watcher):
    lingering = machine.start(
        ["sh", "-c", "cat CHANGES.md last-words; echo said; exec sleep 600"], ROOT, "tailed"
    )
    while "said" not in lingering.stdout.readline():
        pass
    machine.mark()
    assert watcher.tail.stop() == 0, watcher.tail.err
    lingering.kill()
    assert ["cat", "CHANGES.md", "last-words"] in [event.get("argv") for event in watcher.events("tailed-")]
    assert "Traceback" not in watcher.tail.err
    seals = watcher.folder / "seals.json"
    seals.write_text(
        sh(
            "journalctl", "-o", "json", "--all", "FENCEKERNEL_TYPE=seal", f"--since=@{int(watcher.began)}"
        ).stdout
    )
    check = [
        "evidence",
        "verify",
        watcher.folder / "evidence",
        "--key",
        "/run/tailed.key.pub",
        "--journal",
        seals,
    ]
    assert "intact" in fencekernel(*check).stdout
    if watcher.source == "ebpf":
        assert any(
            event.get("argv", [""])[-1] == "last-words"
            for event in json_lines(fencekernel("events", watcher.stream))
        )


@pytest.mark.slow
def test_without_the_hook_tracepoints_serve_and_say_what_is_lost(project):
    hidden = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none /sys/kernel/btf && exec "$@"', "-"]
    sh("auditctl", "-D")
    early = machine.start(
        ["sh", "-c", f"until [ -e now ]; do sleep 1; done; cat {KEY} CHANGES.md"], ROOT, "tailed"
    )
    with Tail("--source", "ebpf", "--profile", "tailed", "--format", "events", prefix=hidden) as tail:
        (ROOT / "now").touch()
        machine.finish(early)
    outcomes = {event.get("path"): event.get("outcome") for event in tail.lines}
    assert (outcomes[KEY], outcomes[f"{ROOT}/CHANGES.md"]) == ("failed", "ok")
    assert "tracepoints are used" in tail.err


@pytest.mark.slow
def test_missing_headers_are_named_and_a_venv_finds_bcc():
    sh("python3", "-m", "venv", "--without-pip", "/run/venv")
    code = "from fencekernel.telemetry.ebpf import probe; print(probe._import_bcc().BPF.__name__)"
    assert sh("/run/venv/bin/python", "-c", code, env={"PYTHONPATH": "/opt/fencekernel"}).stdout == "BPF\n"
    for folder, package in (
        ("/lib/modules", "linux-headers-"),
        ("/usr/lib/python3/dist-packages/bcc", "python3-bpfcc"),
    ):
        hidden = ["unshare", "-m", "sh", "-c", f'mount -t tmpfs none {folder} && exec "$@"', "-"]
        result = sh(*hidden, "fencekernel", "tail", "--source", "ebpf", check=False)
        assert (result.returncode, f"sudo apt install {package}" in result.stderr) == (1, True), result.stderr
