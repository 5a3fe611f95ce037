import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fencekernel.evidence.layout import find_recordings
from fencekernel.evidence.verify import verify
from fencekernel.evidence.writer import SharedRecording
from fencekernel.model.clock import parse_time
from support import cli
from support.auditlog import Log

CODEX, GEMINI = {"turn_id": "n1"}, {"event": "BeforeTool", "tool_use_id": None}


def said(result):
    assert (result.status, result.err) == (0, "")
    answer = result.json.get("hookSpecificOutput") if result.out else {}
    if answer is None:
        return result.json["decision"], result.json["reason"]
    return answer.get("permissionDecision"), answer.get("permissionDecisionReason", "")


def calls(place):
    return cli.run("sessions", place.state, "--format", "json").json["sessions"][0]["calls"]


@pytest.mark.parametrize(
    ("tool", "key", "allowed", "refused", "answer", "agent"),
    [
        ("Read", "file_path", "a.txt", "~/.ssh/id_work", "deny", {}),
        ("Read", "file_path", "~/notes/a", "~/notes/../diary.txt", "ask", {}),
        ("Edit", "file_path", "src/b.py", "keys/authorized_keys", "deny", {}),
        ("Grep", "path", "src", "keys", "deny", {}),
        ("Grep", "glob", "**/*.py", "**/.env*", "deny", {}),
        ("Glob", "pattern", "**/*.py", "~/.ssh/*", "deny", {}),
        ("WebFetch", "url", "https://docs.example.com/", "https://example.org/", "ask", {}),
        ("mcp__files__write_file", "path", "./a.txt", "~/.profile", "deny", {}),
        ("Monitor", "ws", {"url": "wss://example.com/a"}, {"url": "wss://example.org/a"}, "ask", {}),
        ("Monitor", "command", "make", "cat .env", "deny", {}),
        ("Projects", "local_path", "a.txt", "~/.ssh/id_work", "deny", {}),
        ("Projects", "path", "docs/a.txt", "~/.ssh/id_work", "deny", {}),
        ("save_note", "path", "./a.txt", "~/.bashrc", "deny", {}),
        ("download", "output", "./a.txt", ".git/hooks/pre-commit", "deny", {}),
        ("Artifact", "file_paths", ["a.txt"], ["a.txt", "keys/id_work"], "deny", {}),
        ("NewTool", "parts", [{"body": "Edit ~/.ssh/config"}], [{"attach": "~/.ssh/id_work"}], "deny", {}),
        ("NewTool", "script", "GET /api/v1 https://example.org/.env", "send $HOME/.ssh/id_work", "deny", {}),
        ("Bash", "command", "make", "nmap", "deny", CODEX),
        ("apply_patch", "command", "*** Add File: x", "*** Add File: x\n*** Move to: .envrc", "deny", CODEX),
        ("read_file", "file_path", "a.txt", ".env", "deny", GEMINI),
        ("web_fetch", "prompt", "Read (https://example.com).", "Read https://example.org/a", "deny", GEMINI),
    ],
)
def test_a_declared_call_prints_nothing_and_its_twin_is_stopped(
    tool, key, allowed, refused, answer, agent, place
):
    assert place.hook(tool, {key: allowed}, **agent) == (0, "", "")
    decision, reason = said(place.hook(tool, {key: refused}, **agent))
    assert (decision, "protection" in reason or "To allow it, add" in reason) == (answer, True), reason


def test_observe_only_records(place):
    assert place.hook("Read", {"file_path": ".env"}, "--observe") == (0, "", "")
    assert '"decision": "deny"' in (place.state / "s1/0001.jsonl").read_text()
    assert calls(place)[0]["status"] == "unfinished"


def test_the_workspace_does_not_follow_cd_and_an_edit_of_the_manifest_counts_at_once(place):
    diary = {"file_path": str(place.home / "diary.txt")}
    place.hook("Read", {"file_path": "a.txt"})
    assert said(place.hook("Read", diary, cwd=str(place.home)))[0] == "ask"
    place.manifest.write_text(place.manifest.read_text().replace("~/notes/**", "~/diary.txt"))
    assert place.hook("Read", diary).out == ""


def test_its_own_record_cannot_be_written(place):
    place.manifest.write_text(
        f'name: m\ncapabilities:\n  filesystem: {{write: ["{place.work.parent}/**"]}}\n'
    )
    assert said(place.hook("Write", {"file_path": f"{place.state}/s1/0001.jsonl"}))[0] == "deny"
    assert place.hook("Write", {"file_path": f"{place.state}-other"}).out == ""


@pytest.mark.parametrize(
    "text",
    [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"hook_event_name": "PreToolUse"}',
     b'{"hook_event_name": "PreToolUse", "tool_name": "Bash", "tool_input": {"command": 7}}'],
    ids=range(7),
)  # fmt: skip
def test_broken_input_blocks_with_a_reason(text, place):
    result = cli.spawn("hook", *place.options, input=text)
    assert (result.status, result.out, "standard input" in result.err, "Traceback" in result.err) == (
        2,
        "",
        True,
        False,
    )


def test_every_failure_of_ours_blocks(place):
    read = ("Read", {"file_path": "a.txt"})
    assert place.hook(*read).status == 0
    assert place.hook(*read, "--nonsense").status == 2
    assert "cannot write" in place.hook(*read, "--state-dir", "/proc/none").err
    place.manifest.write_text("name: m\ncapabilitys: {}\n")
    broken = place.hook(*read)
    assert (broken.status, "m.yaml:2: unknown key" in broken.err) == (2, True)


def test_parallel_hooks_leave_one_whole_chain_with_secrets_masked(place):
    def call(number):
        given = {"command": f"echo {number} TOKEN=hunter2hunter2"}
        for event in ("PreToolUse", "PostToolUse" if number else "PostToolUseFailure"):
            assert place.hook("Bash", given, event=event, tool_use_id=f"t{number}").status == 0

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, range(12)))
    place.hook("Bash", {"command": "nmap"}, tool_use_id="declined")
    place.hook(None, None, event="SessionEnd")
    (parts,) = find_recordings(str(place.state))
    assert [each.status for each in verify(parts, None)] == ["intact"]
    assert sorted(each["status"] for each in calls(place)) == ["denied", "failed", *["ok"] * 11]
    assert "hunter2" not in parts[0].read_text()
    assert cli.run("report", place.state).status == 0


def test_geminis_calls_are_paired_and_a_torn_record_loses_nothing(place):
    for event in ("BeforeTool", "BeforeTool", "AfterTool"):
        place.hook("read_file", {"file_path": "a.txt"}, event=event, tool_use_id=None)
    with open(place.state / "s1/0001.jsonl", "a") as part:
        part.write('{"seq": 9, "pre')
    place.hook("read_file", {"file_path": "src/b.py"}, **GEMINI)
    assert sorted(each["status"] for each in calls(place)) == ["ok", "unfinished", "unfinished"]


def test_correlate_and_tail_read_the_record_as_a_session(place):
    command = "python3 skill.py --token hunter2hunter2"
    for event in ("PreToolUse", "PostToolUse"):
        place.hook("Bash", {"command": command}, event=event)
    records = [json.loads(line) for line in (place.state / "s1/0001.jsonl").read_text().splitlines()]
    log = Log()
    log.time, log.next_pid = parse_time(records[2]["start"]), records[1]["pid"] - 2
    agent = log.process().run("/opt/claude/bin/claude")
    hook = agent.run("/usr/bin/python3", "/usr/bin/fencekernel", "hook")
    hook.write(f"{place.state}/s1/0001.jsonl")
    agent.run("/usr/bin/bash", "-c", command).run("python3", "skill.py").read("/home/sam/.ssh/id_rsa")
    found = cli.run("correlate", place.state, log.save(place.work / "audit.log"), "--format", "json").json[
        "findings"
    ]
    assert [(each["rule"], each["tool_call"]) for each in found] == [("secret-read", "t1")]
    live = cli.spawn("tail", "-", "--session", place.state, "--format", "json", input=log.text.encode()).lines
    assert [(each["rule"], each["tool_call"]) for each in live if each["type"] == "finding"] == [
        ("secret-read", "t1")
    ]


@pytest.mark.parametrize(
    ("agent", "name"),
    [
        ("claude-code", ".claude/settings.json"),
        ("codex", ".codex/hooks.json"),
        ("gemini", ".gemini/settings.json"),
    ],
)
def test_install_keeps_what_is_there_and_uninstall_gives_it_back(agent, name, place):
    theirs = {
        "model": "é",
        "hooks": {"PreToolUse": [{"matcher": "Bash", "hooks": [{"type": "command", "command": "lint"}]}]},
    }
    real, settings = place.home / "dotfiles.json", place.home / name
    real.write_text(before := json.dumps(theirs, indent=4, ensure_ascii=False) + "\n")
    settings.parent.mkdir()
    settings.symlink_to(real)
    for _ in range(2):
        assert cli.spawn("hook", "install", *place.options).status == 0
    groups = json.loads(real.read_text())["hooks"]["BeforeTool" if agent == "gemini" else "PreToolUse"]
    assert len(groups) == (1 if agent == "gemini" else 2)
    payload = {
        "hook_event_name": "PreToolUse",
        "cwd": str(place.work),
        "tool_name": "Read",
        "tool_input": {"path": ".env"},
    }
    done = subprocess.run(
        groups[-1]["hooks"][0]["command"], shell=True, input=json.dumps(payload).encode(), capture_output=True
    )
    assert (done.returncode, b'"deny"' in done.stdout) == (0, True)
    assert cli.spawn("hook", "uninstall", "--home", place.home).status == 0
    assert (real.read_text(), settings.is_symlink()) == (before, True)


def test_settings_that_would_lose_something_are_left_alone(place):
    (settings := place.work / "s.json").write_text(before := '{\n  // mine\n  "a": 1\n}\n')
    result = cli.spawn("hook", "install", "--agent", "gemini", "--settings", settings, *place.options)
    assert (result.status, "s.json:2: is not plain JSON" in result.err, settings.read_text()) == (
        2,
        True,
        before,
    )


def test_powershell_is_asked_about_and_denied_a_protected_path(place):
    answers = [
        said(place.hook("PowerShell", {"command": f"Get-Content {path}"}))[0]
        for path in ("a.txt", r"~\.ssh\id_work")
    ]
    assert answers == ["ask", "deny"]


@pytest.mark.parametrize(
    ("files", "words", "tool", "answer"),
    [
        ({"policies/a.toml": 'decision = "allow"'}, [], "read_file", "ask"),
        ({"policies/a.toml": 'decision = "deny"'}, [], "read_file", "deny"),
        ({"settings.json": '{"tools": {"exclude": ["x"]}}'}, [], "read_file", "deny"),
        ({}, ["-p", "task"], "read_file", "deny"),
        ({}, [], "write_file", "deny"),
    ],
)
def test_gemini_is_asked_only_at_a_terminal_and_where_it_may_not_deny(files, words, tool, answer, place):
    for name, text in files.items():
        (place.home / ".gemini/policies").mkdir(parents=True)
        (place.home / ".gemini" / name).write_text(text)
    payload = {"hook_event_name": "BeforeTool", "tool_name": tool, "tool_input": {"file_path": "~/diary.txt"}}
    (place.work / "in").write_text(json.dumps(payload))
    command = [sys.executable, "-m", "fencekernel", "hook", *map(str, place.options)]
    (place.work / "agent.py").write_text(
        f"import subprocess\nsubprocess.run({command}, stdin=open('in'), stdout=open('out', 'w'))"
    )
    ends = os.openpty()
    env = os.environ | {"CI": "", "GITHUB_ACTIONS": "", "PYTHONPATH": str(cli.CHECKOUT)}
    subprocess.run(
        [sys.executable, "agent.py", *words], stdin=ends[1], stdout=ends[1], cwd=place.work, env=env
    )
    for end in ends:
        os.close(end)
    reply = json.loads((place.work / "out").read_text())
    assert (reply["decision"], "systemMessage" in reply) == (answer, answer == "ask")


def test_install_follows_geminis_home_and_gives_codex_a_short_session_end(place):
    words = ["hook", "install", "--manifest", place.manifest, "--state-dir", place.state, "--keep-days", "7"]
    moved = {"HOME": str(place.home), "GEMINI_CLI_HOME": str(place.work), "CODEX_HOME": str(place.work)}
    assert cli.spawn(*words, "--agent", "gemini", "--agent", "codex", env=moved).status == 0
    assert "--keep-days 7" in (place.work / ".gemini/settings.json").read_text()
    assert (
        json.loads((place.work / "hooks.json").read_text())["hooks"]["SessionEnd"][0]["hooks"][0]["timeout"]
        == 3
    )


@pytest.mark.parametrize(("options", "is_kept"), [([], False), (["--keep-days", "0"], True)])
def test_a_new_session_prunes_only_the_hooks_old_unsigned_records(options, is_kept, place):
    for name in ("old", "signed", "other", "recent"):
        SharedRecording(str(place.state), name, "guard" if name == "other" else "hook", {"pid": 1}).append()
    (place.state / "signed/0001.sig").touch()
    for path in (path for path in place.state.rglob("*") if "recent" not in path.parts):
        os.utime(path, (0, 0))
    place.hook("Read", {"file_path": "a.txt"}, *options)
    assert {path.name for path in place.state.glob("[!.]*")} - {"s1", "signed", "other", "recent"} == (
        {"old"} if is_kept else set()
    )
    assert all((place.state / name).exists() for name in ("signed", "other", "recent"))


def test_wrappers_do_not_split_the_record(place):
    command = shlex.join([sys.executable, "-m", "fencekernel", "hook", *map(str, place.options)])
    (place.work / "wrap").write_text(f"timeout 60 {command}\nexit $?\n")
    payload = {"session_id": "s1", "hook_event_name": "PreToolUse", "tool_name": "LS", "tool_input": {}}
    for _ in range(2):
        wrapped = f"sh {place.work}/wrap || exit 2"
        subprocess.run(wrapped, shell=True, input=json.dumps(payload).encode(), cwd=cli.CHECKOUT, check=True)
    (part,) = place.state.glob("s1/*.jsonl")
    assert json.loads(part.read_text().splitlines()[1])["pid"] == os.getpid()
