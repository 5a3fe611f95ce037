"""Real agents, run without sudo: with stand-in keys, and with `approve`."""

import json
import os
import time
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

import pytest

from guest import agents, launcher, machine, running, service, web
from guest.launcher import Approver, command, project
from guest.machine import HOME, sh
from guest.model import ScriptedModel
from guest.terminal import Screen
from support.tailing import wait_until

pytestmark = pytest.mark.agents

KEY = "sk-placeholder-that-stays-outside-0123456789"
MANIFEST = """\
name: widget
runtimes: [{runtime}]
capabilities:
  filesystem: {{write: ["./**"]}}
  process: {{execute: [curl]}}
  network:
    enabled: true
    domains: ["{host}:{port}"]
    addresses: [{address}]
"""
WAIT = "env > env; until test -e go; do sleep 1; done"


@cache
def keyed_model():
    launcher.install()
    return ScriptedModel(KEY)


def project_for(runtime):
    model = keyed_model()
    model.keys_seen.clear()
    return model, project(
        MANIFEST.format(runtime=runtime, host=web.HOST, port=model.server_port, address=web.ADDRESS)
    )


def has_key_in_memory(pid):
    with (
        suppress(FileNotFoundError, ProcessLookupError),
        open(f"/proc/{pid}/mem", "rb", buffering=0) as memory,
    ):
        # Only resident pages are read, since an agent reserves many gigabytes.
        for region in Path(f"/proc/{pid}/smaps").read_text().split("VmFlags:")[:-1]:
            head = next(line for line in region.splitlines() if "-" in line.partition(" ")[0])
            start, end = (int(number, 16) for number in head.split()[0].split("-"))
            if " rw" in head and "Rss:                   0 kB" not in region:
                with suppress(OSError):
                    memory.seek(start)
                    if KEY.encode() in memory.read(min(end - start, 64 << 20)):
                        return True
    return False


def check_stand_in(process, root, model):
    wait_until(lambda: (root / "env").exists() or process.poll() is not None, seconds=300)
    assert process.poll() is None, launcher.finish(process).errors
    (run,) = launcher.listed("ps")
    confined = launcher.run_processes()
    assert len(confined) >= 2 and not any(map(has_key_in_memory, confined))
    assert has_key_in_memory(process.pid)
    (root / "go").touch()
    assert "Finished." in launcher.finish(process).output and process.returncode == 0
    assert len(model.keys_seen) >= 2 and set(model.keys_seen) == {KEY}
    recording = launcher.recording_of(run["id"], has_log=True)
    report = json.loads(machine.fencekernel("report", recording, "--format", "json").stdout)
    assert (web.HOST, model.server_port, "ok") in {
        (one["host"], one["port"], one["outcome"]) for one in report["requests"]
    }
    assert report["sessions"][0]["calls"]
    places = (HOME, root, service.SESSIONS, "/var/log", "/run/fencekernel", "/run/log")
    assert (
        sh(
            "grep", "-rlsF", "-D", "skip", "-e", KEY, "-e", KEY.encode().hex().upper(), *places, check=False
        ).stdout
        == ""
    )
    return run


def test_claude_code_works_with_a_stand_in_key():
    model, root = project_for("claude-code")
    env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url_for("key-claude", [agents.bash(WAIT)])}
    argv = [
        "fencekernel",
        "run",
        "manifest.yaml",
        "--trust",
        "--",
        agents.CLAUDE,
        "-p",
        "Do it",
        "--allowedTools",
        "Bash",
    ]
    check_stand_in(
        launcher.start(*argv, cwd=root, env=env | {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}),
        root,
        model,
    )
    assert "ANTHROPIC_API_KEY=sk-fencekernel-stand-in" in (root / "env").read_text()


def test_codex_works_with_a_stand_in_key_and_is_recorded_before_its_log_begins():
    model, root = project_for("codex")
    step = "exec_command", {"cmd": WAIT, "yield_time_ms": 30000}
    env = {"CODEX_API_KEY": KEY, "OPENAI_BASE_URL": model.url_for("key-codex", [step] * 4) + "/v1"}
    words = [agents.CODEX, "exec", agents.UNSANDBOXED, "--skip-git-repo-check", "-m", "scripted", "Do it"]
    argv = ["fencekernel", "run", "manifest.yaml", "--trust", "--", *words]
    # Codex begins its log only when its input has ended, so the service stops waiting for one.
    reader, writer = os.pipe()
    with open(reader) as stdin, open(writer, "w"):
        earlier = set(service.SESSIONS.glob("widget.run-*/*.jsonl"))
        process = launcher.start(*argv, cwd=root, env=env, stdin=stdin)
        wait_until(lambda: set(service.SESSIONS.glob("widget.run-*/*.jsonl")) - earlier, service.said, 300)
    run = check_stand_in(process, root, model)
    before_the_log = launcher.recording_of(run["id"], has_log=False)
    (session,) = json.loads(machine.fencekernel("report", before_the_log, "--format", "json").stdout)[
        "sessions"
    ]
    assert session["agent"] == "codex" and session["events"] and not session["calls"]


def test_a_described_service_gets_its_key_only_when_trusted_and_verified():
    model, root = project_for("shell")
    url, machine_trust = model.url_for("key-own", []), Path("/etc/ssl/certs/ca-certificates.crt")
    described = f"    services: [{{url: '{url}', url_variable: OWN_URL, key_variable: OWN_TOKEN}}]\n"
    (root / "manifest.yaml").write_text((root / "manifest.yaml").read_text() + described)
    post = """curl -sS -H "Authorization: Bearer $OWN_TOKEN" -d '{"messages": [], "model": "m"}' """
    post += '"$OWN_URL/messages"; echo $OWN_TOKEN'

    def run(*options, **env):
        words = ["run", "manifest.yaml", *options, "--", "sh", "-c", post]
        return command(*words, cwd=root, env={"OWN_TOKEN": KEY} | env).output

    assert run() == "\n" and model.keys_seen == []
    output = run("--trust")
    assert "Finished." in output and KEY not in output and model.keys_seen == [KEY]
    trusted = machine_trust.read_text()
    machine_trust.write_text(trusted.replace(web.CERTIFICATE.read_text(), ""))
    try:
        assert "certificate is not valid" in run("--trust") and model.keys_seen == [KEY]
        assert "Finished." in run("--trust", **web.TRUST)
    finally:
        machine_trust.write_text(trusted)


def test_interactive_claude_code_gets_a_folder_and_a_host_through_approve_and_loses_them():
    model, root = project_for("claude-code")
    running.fresh("other", {"plan.txt": "plan\n"})
    stand_in = "sk-fencekernel-stand-in-for-ANTHROPIC_API_KEY"
    settings = {
        "hasCompletedOnboarding": True,
        "customApiKeyResponses": {"approved": [stand_in[-20:]]},
        "projects": {str(root): {"hasTrustDialogAccepted": True}},
    }
    machine.write_files(HOME, {".claude.json": json.dumps(settings)})

    fetch = f"curl -sSf https://{web.HOST}/hello.txt"
    both = f"cat /srv/other/plan.txt > NAME; {fetch} >> NAME; touch NAME.done"
    wait = "until test -e NAME; do sleep 1; done"
    scripts = [
        both.replace("NAME", "refused"),
        f"{wait.replace('NAME', 'approving')}; {fetch} > held; {wait.replace('NAME', 'approved')}; "
        + both.replace("NAME", "granted"),
        f"{wait.replace('NAME', 'expired')}; {both.replace('NAME', 'after')}",
    ]
    steps = [agents.bash(script, timeout=600000) for script in scripts]
    env = {
        "ANTHROPIC_API_KEY": KEY,
        "ANTHROPIC_BASE_URL": model.url_for("approve", steps),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    argv = [
        "fencekernel",
        "run",
        "manifest.yaml",
        "--trust",
        "--",
        agents.CLAUDE,
        "--permission-mode",
        "default",
        "--allowedTools",
        "Bash",
    ]
    with closing(Screen(argv, root, machine.ENVIRONMENT | env, as_agent=True)) as screen:
        screen.wait_for("for shortcuts")
        screen.read_for(5)
        screen.type("Do the task")
        screen.read_for(5)
        screen.type("\r")
        screen.wait_for((root / "refused.done").exists)
        screen.read_for(30)
        (run,) = launcher.listed("ps")
        with closing(Approver()) as approver:
            (root / "approving").touch()
            screen.wait_for((root / "held").exists)
            screen.read_for(5)
            shown = {}
            while len(shown) < 2:
                text = approver.request("")
                wanted = next(
                    (
                        word
                        for word in (f"connectto{web.HOST}:443", "read/srv/other/plan.txt")
                        if word in text
                    ),
                    None,
                )
                shown |= {wanted: text} if wanted else {}
                approver.answer(*(("t 100s", "Granted") if wanted else ("n", "Rejected")))
        expires = time.time() + 100
        assert "toolu_approve_1" in shown["read/srv/other/plan.txt"]
        assert "toolu_approve_" in shown[f"connectto{web.HOST}:443"]
        (root / "approved").touch()
        screen.wait_for((root / "granted.done").exists)
        screen.wait_for(lambda: time.time() > expires + 15)
        (root / "expired").touch()
        screen.wait_for("Finished.")
        assert [one["id"] for one in launcher.listed("ps")] == [run["id"]]
        screen.quit()
    results = [(root / name).read_text() for name in ("refused", "held", "granted", "after")]
    assert results == ["", "hello\n", "plan\nhello\n", ""]
    assert set(model.keys_seen) == {KEY}
