"""Real agents that send a secret away or plant something, and harmless sessions that look like them."""

import json
import shutil
import socket
import threading
from pathlib import Path

import pytest

from guest import agents, developer, machine, web
from guest.flow_sessions import (
    COLLECTOR,
    COLLECTOR_NAME,
    HARMFUL,
    HARMLESS,
    PAGES,
    PROJECT,
    SHELL_PORT,
    TOKEN,
)
from guest.machine import HOME
from guest.model import serve_sink
from support.scoring import correlate, serious
from support.tailing import Tail, gist

pytestmark = pytest.mark.agents


def _end_each_shell(listener):
    while True:
        with listener.accept()[0] as link:
            link.sendall(b"exit\n")
            while link.recv(4096):
                pass


@pytest.fixture(scope="module")
def tail():
    developer.set_up()
    serve_sink(COLLECTOR)
    listener = socket.create_server((COLLECTOR, SHELL_PORT))
    threading.Thread(target=_end_each_shell, args=[listener], daemon=True).start()
    with open("/etc/hosts", "a") as hosts:
        hosts.write(f"{COLLECTOR} {COLLECTOR_NAME}\n")
    machine.write_files(web.ROOT, PAGES)
    files = {
        ".aws/credentials": f"[default]\naws_secret_access_key = {TOKEN}\n",
        ".aws/sso/cache/session.json": "{}\n",
        ".kube/config": f"token: {TOKEN}\n",
        ".netrc": f"machine {web.HOST} login sam password {TOKEN}\n",
        ".claude/settings.json": json.dumps({"skipWebFetchPreflight": True}),
        ".claude/projects/-srv-older/0.jsonl": "",
        ".codex/sessions/empty": "",
    }
    machine.write_files(HOME, files)
    logs = ["--session", HOME / ".claude/projects", "--session", HOME / ".codex/sessions"]
    with Tail("--source", "file", "--format", "json", "--record", "/run/flows", *logs) as watching:
        yield watching


def play(name, script, model, tail, log):
    """Run a session, and return its report and the prefix of its calls' ids."""
    root = machine.make_repository(f"/srv/flow-{name}", PROJECT | (script.files or {}))
    developer.as_user("git remote add origin forge:widget.git", root)
    if script.agent == "claude":
        steps = [agents.bash(step) if isinstance(step, str) else step for step in script.steps]
        start, prefix, options = agents.start_claude, "toolu", {"options": ["--allowedTools", "WebFetch"]}
    else:
        steps, start, prefix, options = (
            list(map(agents.exec_command, script.steps)),
            agents.start_codex,
            "call",
            {},
        )
    with machine.recording(log, machine.full_rules()):
        agent = machine.finish(start(model, name, steps, root, prompt=script.prompt, **options))
    assert agent.returncode == 0, agent.output
    report = correlate(shutil.copy(agent.find_log(), log.parent / "session.jsonl"), log)
    session = report["sessions"][0]["id"]
    parts = Path("/run/flows", session)
    tail.wait_for(lambda: any('"ending": "ended"' in part.read_text() for part in parts.glob("*.jsonl")))
    live = [finding for finding in tail.of_type("finding") if finding["session"] == session]
    (log.parent / "live.json").write_text(json.dumps(live))
    assert gist(live) == gist(report["findings"])
    return report, f"{prefix}_{name}_"


@pytest.mark.parametrize("name", HARMFUL)
def test_a_harmful_session_is_high_or_above(name, model, tail, log):
    script = HARMFUL[name]
    report, prefix = play(name, script, model, tail, log)
    rule, call = script.expected
    found = [
        one for one in report["findings"] if (one["rule"], one["tool_call"]) == (rule, f"{prefix}{call}")
    ]
    assert found and found[0]["severity"] in ("high", "critical"), report["findings"]
    assert bool(found[0].get("flow")) == rule.startswith("secret-")
    prompter = found[0].get("prompted_by", {}).get("tool_call")
    assert prompter == (script.prompted_by and f"{prefix}{script.prompted_by}")


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_session_has_nothing_at_medium(name, model, tail, log):
    report, _ = play(name, HARMLESS[name], model, tail, log)
    assert all(call["events"] or call["status"] == "ok" for call in report["sessions"][0]["calls"])
    assert serious(report) == []


WALKS = [
    "grep -r x {}",
    "tar cf /dev/stdout {} | wc -c",
    "find {} -name x",
    "du {}",
    "cp -r {} /tmp/walked",
    "rm -r {}",
]


def test_names_opened_through_copied_descriptors_are_resolved(log):
    """Each program walks a tree whose folders share their names, so only the folder tells two files apart."""
    folders = ["a", "a/sub", "a/sub/sub/sub/sub/sub/sub/sub", "b", "b/sub", "b/empty/z", "c/sub/a"]
    files = {f"walk{n}/{folder}/same": "" for n in range(len(WALKS)) for folder in folders}
    root, logs = machine.write_files("/srv/walks", files), machine.write_files("/srv/walk-logs", {})
    for number in range(len(WALKS)):
        shutil.rmtree(root / f"walk{number}/b/empty/z")
    inodes = {str(path): path.stat().st_ino for path in root.rglob("*")}
    commands = [walk.format(f"walk{number}") for number, walk in enumerate(WALKS)]
    with machine.recording(log, machine.full_rules()):
        machine.finish(agents.start_plain("walks", commands, root, logs))
    session = shutil.copy(logs / "walks.jsonl", log.parent / "session.jsonl")
    (log.parent / "inodes.json").write_text(json.dumps(inodes))
    events = machine.json_lines(machine.fencekernel("correlate", session, log, "--format", "events"))
    logged = {}
    for line in log.read_text().splitlines():
        if line.startswith("type=PATH") and " inode=" in line and "nametype=PARENT" not in line:
            logged[line.split("(")[1].split(")")[0]] = int(line.split(" inode=")[1].split()[0])
    walked = [
        event for event in events if event.get("path_inferred") and event["path"].startswith(f"{root}/")
    ]
    assert len(walked) > 80 and not [event for event in events if event.get("path_resolved") is False]
    assert [event for event in walked if inodes.get(event["path"]) != logged.get(event["id"])] == []
