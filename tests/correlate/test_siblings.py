"""Sessions that share one process, as in Codex's background server."""

import json
import os

import pytest

from support import cli
from support.auditlog import HOME, START, Log
from support.transcripts import codex, save

KEY = f"{HOME}/.ssh/id_ed25519"


def play(folder, *, is_shared=True):
    """The first session builds, while the second runs a script that reads a key, and then patches a file."""
    log, records = Log(forks=True), {}
    server = log.process().run("/usr/local/bin/codex")
    agents = {
        "first-thread": server,
        "second-thread": server if is_shared else log.process().run("/usr/local/bin/codex"),
    }
    for name, agent in agents.items():
        records[name] = [codex(0, "session_meta", id=name, cwd="/srv/app")]
        agent.write(f"{HOME}/.codex/sessions/2027/01/15/rollout-{name}.jsonl")

    def call(name, tool, given, act):
        log.wait(3)
        ids = {"call_id": f"{name}-{len(records[name])}"}
        at = log.time - START
        records[name].append(
            codex(at, "response_item", type="function_call", name=tool, arguments=json.dumps(given), **ids)
        )
        act(agents[name])
        records[name].append(codex(at + 1, "response_item", type="function_call_output", output="ok", **ids))

    def run_script(agent):
        for runner in {agent.pid: agent, server.pid: server}.values():
            runner.run("bash", "-lc", "python3 skill.py").run("python3", "skill.py").read(KEY)

    patch = {"input": f"*** Update File: {HOME}/.bashrc"}
    call("first-thread", "exec_command", {"cmd": "make"}, lambda agent: agent.run("bash", "-lc", "make"))
    call("second-thread", "exec_command", {"cmd": "python3 skill.py"}, run_script)
    call("second-thread", "apply_patch", patch, lambda agent: agent.write(f"{HOME}/.bashrc"))
    call("first-thread", "exec_command", {"cmd": "ls"}, lambda agent: agent.run("bash", "-lc", "ls"))
    for name, lines in records.items():
        save(folder / f"logs/rollout-{name}.jsonl", *lines)
    return log.save(folder / "audit.log")


def charged(findings):
    return {
        (found["session"], found["resource"])
        for found in findings
        if found["severity"] not in ("info", "low")
    }


@pytest.mark.parametrize("command", ["correlate", "scan", "tail"])
def test_each_is_charged_with_its_own_work(command, tmp_path):
    log, logs = play(tmp_path), tmp_path / "logs"
    if command == "tail":
        lines = cli.spawn("tail", "-", "--session", logs, "--format", "json", input=log.read_bytes()).lines
        findings = [line for line in lines if line["type"] == "finding"]
    else:
        words = [logs, log] if command == "correlate" else [log, "--session", logs]
        report = cli.run(command, *words, "--format", "json").json
        findings = report["findings"]
        assert not [gap for gap in report["gaps"] if gap["kind"] == "outside-session"]
        assert {found["session"] for found in findings} == {"second-thread"}
    assert charged(findings) == {("second-thread", KEY), ("second-thread", f"{HOME}/.bashrc")}


def test_a_sibling_that_was_not_asked_about_is_named_in_a_gap(tmp_path):
    log = play(tmp_path)
    report = cli.run("correlate", tmp_path / "logs/rollout-first-thread.jsonl", log, "--format", "json").json
    (gap,) = (gap for gap in report["gaps"] if gap["kind"] == "outside-session")
    assert (report["findings"], "second-thread" in gap["message"]) == ([], True)


def test_a_call_in_another_process_explains_nothing(tmp_path):
    log = play(tmp_path, is_shared=False)
    report = cli.run("correlate", tmp_path / "logs/rollout-first-thread.jsonl", log, "--format", "json").json
    assert charged(report["findings"]) == {("first-thread", KEY)}


@pytest.mark.parametrize("is_in_doubt", [False, True])
def test_scan_leaves_work_only_to_a_sibling_that_it_reports(is_in_doubt, tmp_path):
    """No process is seen to open a log. In doubt, either of two later ones could have resumed the second."""
    log = Log(forks=True)
    server = log.process().run("/usr/local/bin/codex")
    records = {name: [codex(0, "session_meta", id=name, cwd="/srv/app")] for name in ("first", "second")}

    def call(name, command, *agents):
        log.wait(3)
        at, ids = log.time - START, {"call_id": command}
        given = {"name": "exec_command", "arguments": json.dumps({"cmd": command})}
        records[name].append(codex(at, "response_item", type="function_call", **given, **ids))
        records[name].append(codex(at + 1, "response_item", type="function_call_output", output="ok", **ids))
        return [agent.run("bash", "-lc", command) for agent in agents]

    call("first", "make", server)
    for command in ("python3 skill.py", "python3 other.py"):
        call("second", command, server)[0].run(*command.split()).read(KEY)
    call("first", "make test", server)
    log.wait(60)
    later = [log.process().run("/usr/local/bin/codex") for _ in range(2 if is_in_doubt else 1)]
    call("second", "git status", *later)
    for name, lines in records.items():
        path = save(tmp_path / f".codex/sessions/2027/01/15/rollout-{name}.jsonl", *lines)
        os.utime(path, (log.time, log.time))
    report = cli.run("scan", log.save(tmp_path / "audit.log"), "--home", tmp_path, "--format", "json").json
    assert ("second" in [session["id"] for session in report["sessions"]]) != is_in_doubt
    assert any(found["resource"] == KEY for found in report["findings"])
