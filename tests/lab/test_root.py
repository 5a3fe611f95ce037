"""Root is kept small, and cannot be misled; other terminals and other workspaces stay closed."""

import json
import os
import signal
import subprocess
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from guest import machine, running
from guest.machine import AGENT, HOME, sh
from guest.terminal import Screen
from support.tailing import wait_until

pytestmark = pytest.mark.slow

MANIFEST = """\
name: small
runtimes: [shell, coreutils]
capabilities:
  filesystem:
    read: [/proc/*/cgroup]
    write: ["./**"]
  network:
    enabled: true
"""
WAIT = "touch started; until [ -e go ]; do sleep 1; done"


@contextmanager
def typed_into_another_terminal():
    master, slave = os.openpty()
    os.fchown(slave, AGENT.pw_uid, -1)
    os.write(master, b"hunter2\n")
    try:
        yield os.ttyname(slave)
    finally:
        os.close(master)
        os.close(slave)


def test_another_terminal_cannot_be_read_but_its_own_can():
    root = running.fresh("terminals", {"m.yaml": MANIFEST})
    machine.load_profile(root / "m.yaml", "--workspace", root)
    with typed_into_another_terminal() as other:
        script = (
            f"timeout 20 head -1 {other}; echo ready > /dev/stderr; head -1 /dev/tty > one; head -1 > two"
        )
        argv = ["aa-exec", "-p", "small", "--", "sh", "-c", script]
        with closing(Screen(argv, root, machine.ENVIRONMENT, as_agent=True)) as screen:
            screen.wait_for("ready")
            screen.type("first\nsecond\n")
            screen.wait_for(screen.has_ended)
        assert "hunter2" not in screen.text
        assert ((root / "one").read_text(), (root / "two").read_text()) == ("first\n", "second\n")
        assert (
            "hunter2" not in running.run(root / "m.yaml", ["timeout", "20", "head", "-1", other], root).output
        )
        assert machine.run(["head", "-1", other], root).output == "hunter2\n"


def test_a_profile_in_use_is_not_replaced_from_another_workspace():
    first, second = (running.fresh(name, {"m.yaml": MANIFEST, "plan": name}) for name in ("first", "second"))

    def install(root, *options):
        options = ["--user", "agent", "--install", "--name", "shared", *options]
        return machine.fencekernel("compile-apparmor", "m.yaml", *options, cwd=root, check=False)

    assert install(first).returncode == 0
    agent = machine.start(
        ["sh", "-c", f"{WAIT}; cat /srv/second/plan; read line < /dev/null"], first, "shared"
    )
    try:
        wait_until((first / "started").exists, seconds=60)
        refused = install(second)
        assert refused.returncode == 2 and "/srv/first" in refused.stderr and "--replace" in refused.stderr
        assert "Permission denied" in machine.run(["cat", second / "plan"], "/", "shared").output
        assert install(first).returncode == 0
        assert "which was for the workspace /srv/first" in install(second, "--replace").stderr
        assert machine.run(["cat", second / "plan"], "/", "shared").output == "second"
        sh("pkill", "-f", "cat /srv/second/plan")
        machine.finish(agent)
        wait_until(lambda: sh("pgrep", "-u", "agent", "-x", "sleep", check=False).returncode, seconds=30)
        assert "which was for the workspace /srv/second" in install(first).stderr
    finally:
        agent.kill()
        machine.fencekernel("uninstall", "shared", "--force")


def processes_below(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [int(child) for child in children]


def status_of(pid):
    return dict(line.split(":\t", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())


def is_analyser(pid):
    return " 2147483648 " in Path(f"/proc/{pid}/limits").read_text()


def holds(pid, secret):
    with open(f"/proc/{pid}/mem", "rb", 0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            start, end = (int(number, 16) for number in line.split()[0].split("-"))
            if " rw-p " in line and secret in os.pread(memory.fileno(), end - start, start):
                return True
    return False


@pytest.fixture(scope="module")
def key():
    from cryptography.hazmat.primitives import serialization as form

    sh("rm", "-f", "/run/lab.key", "/run/lab.key.pub")
    machine.fencekernel("evidence", "keygen", "/run/lab.key")
    private = form.load_pem_private_key(Path("/run/lab.key").read_bytes(), None)
    return private.private_bytes(form.Encoding.Raw, form.PrivateFormat.Raw, form.NoEncryption())


ACTS = {
    "cat notes": True,
    "mkdir other; mv other moved": True,
    "cat settings/env": False,
    "echo HTTPS_PROXY=x >> settings/env": False,
    "mv settings old": False,
    "ln -sfn notes env-link": False,
    "cat known.yaml": False,
    "echo > known.yaml": False,
    "echo > rules/new.yml": False,
    "mv rules old": False,
    "mv kept old": False,
    "mkfifo kept/0001.jsonl": False,
}
RULE = """\
title: T
id: lab
logsource: {product: fencekernel, category: file_event}
detection: {it: {TargetFilename: /x}, condition: it}
"""


@pytest.fixture(scope="module")
def recorded(key):
    """One run with every option that names a file, and what its processes were while it ran."""
    files = {"notes": "", "settings/env": "A=1\n", "known.yaml": "suppress: []\n", "rules/one.yml": RULE}
    root = running.fresh("recorded", files)
    machine.run(["ln", "-s", "settings/env", "env-link"], root)
    options = ["--env-file", "env-link", "--rules", "rules", "--suppress", "known.yaml"]
    options += ["--record", "kept", "--key", "/run/lab.key"]
    script = "".join(f"({act}) >/dev/null 2>&1; echo $?\n" for act in ACTS) + WAIT
    run = running.start(MANIFEST, ["sh", "-c", script], root, *options)
    wait_until(lambda: (root / "started").exists() or run.poll() is not None, seconds=300)
    helpers = [run.pid, *processes_below(run.pid)]
    run.key_holders = [status_of(pid)["Uid"].split()[0] for pid in helpers if holds(pid, key)]
    run.analysers = [status_of(pid) for pid in helpers if is_analyser(pid)]
    (root / "go").touch()
    return running.finish(run)


def test_the_files_that_options_name_are_closed(recorded):
    assert dict(zip(ACTS, (status == "0" for status in recorded.output.split()), strict=True)) == ACTS


def test_only_the_signing_process_holds_the_key(recorded):
    assert recorded.key_holders == ["0"]


def test_a_run_is_analysed_as_its_user_with_limited_memory(recorded):
    (analyser,) = recorded.analysers
    assert (set(analyser["Uid"].split()), int(analyser["CapPrm"], 16)) == ({str(AGENT.pw_uid)}, 0)


def test_a_runs_seals_reach_the_journal(recorded):
    sh("journalctl", "--sync")
    seals = sh("journalctl", "-o", "json", "FENCEKERNEL_TYPE=seal", "_UID=0").stdout
    options = ["/srv/recorded/kept", "--key", "/run/lab.key.pub", "--journal", "-"]
    assert machine.fencekernel("evidence", "verify", *options, input=seals, check=False).returncode == 0
    (part,) = Path("/srv/recorded/kept").glob("*/0001.jsonl")
    assert json.loads(part.read_text().splitlines()[-1])["hash"] in seals


def test_a_skill_is_analysed_without_root():
    root = running.fresh("skill", {"SKILL.md": "---\nname: skill\n---\n", "run.sh": "sleep 8\n"})
    with subprocess.Popen(["fencekernel", "detonate", root], stderr=subprocess.PIPE, text=True) as detonation:
        assert "running run.sh" in detonation.stderr.readline()
        analysers = [status_of(pid) for pid in processes_below(detonation.pid) if is_analyser(pid)]
    assert [(found["Uid"].split()[0], int(found["CapPrm"], 16)) for found in analysers] == [("65534", 0)]
    assert detonation.returncode == 0


@contextmanager
def paused_run(ending=":", *options):
    root = running.fresh("paused", {})
    run = running.start(MANIFEST, ["sh", "-c", f"{WAIT}; {ending}"], root, *options)
    wait_until(lambda: (root / "started").exists() or run.poll() is not None, seconds=300)
    try:
        yield run
    finally:
        (root / "go").touch()
        running.finish(run)


def test_a_failure_after_the_command_ran_keeps_its_status():
    with paused_run("exit 7", "--report", "/dev/full") as run:
        pass
    assert run.returncode == 7 and "cannot write" in run.errors
    with paused_run("exit 7") as run:
        os.kill(next(filter(is_analyser, processes_below(run.pid))), signal.SIGKILL)
    assert run.returncode == 7 and "there is no report" in run.errors and not running.leftovers()


def test_records_that_the_kernel_dropped_are_a_gap(recorded):
    with paused_run() as run:
        sh("auditctl", "-r", "1")
        time.sleep(4)
        sh("auditctl", "-r", "0")
    assert "the kernel dropped audit records" in json.dumps(run.report["gaps"])
    assert recorded.report["gaps"] == []


@pytest.mark.parametrize("options", [[], ["--memory", "1G"]], ids=["plain", "with limits of its own"])
def test_a_run_keeps_its_callers_limits(options):
    root = running.fresh("limited", {"m.yaml": MANIFEST})
    script = "for n in $(seq 60); do sleep 300 & echo $n > count; done"
    scope = ["systemd-run", "--quiet", "--scope", "-p", "TasksMax=40"]
    argv = [*scope, "fencekernel", "run", "m.yaml", "-q", *options, "--", "sh", "-c", script]
    sh(*argv, cwd=root, env=running.AS_UNDER_SUDO, check=False)
    assert 15 < int((root / "count").read_text()) < 40
    assert not running.leftovers()


def test_trust_follows_the_file_that_was_opened():
    manifest = MANIFEST.replace("    write:", "    unprotect: [~/.bashrc]\n    write:").replace(
        "./**", "~/**"
    )
    root = running.fresh("trust", {"etc/fencekernel/lab.yaml": manifest, "a/b/c/keep": ""})
    machine.run(["ln", "-s", "a/b/c", "link"], root)
    trusted = Path("/etc/fencekernel/lab.yaml")
    trusted.parent.mkdir(exist_ok=True)
    trusted.write_text(manifest)
    try:
        for path, status in ((trusted, 0), (f"{root}/link/../../..{trusted}", 1)):
            answer = machine.fencekernel(
                "explain", path, "write", HOME / ".bashrc", "--user=agent", check=False
            )
            assert answer.returncode == status, answer.stderr
    finally:
        trusted.unlink()
