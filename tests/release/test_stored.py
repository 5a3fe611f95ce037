"""What a release stored opens whole. written/commands.yaml lists the files that only need reading."""

import gzip
import hashlib
import json
import os
import shlex
import shutil
import sys
import time

import pytest
from release import harness, internals

PLACES = ("--home", "/home/agent", "--workspace", "/srv/widget")
KEY = "/home/agent/.ssh/id_ed25519"


@pytest.fixture
def copy(release, tmp_path):
    """A copy of the release's folder, for tests that change it."""
    return shutil.copytree(release, tmp_path.resolve() / "copy")


def findings(lines):
    return [
        (match["rule"], line["tool_call"], line["resource"])
        for line in lines
        if line["type"] == "finding"
        for match in (line, *line.get("also", ()))
    ]


def checked_chain(path):
    """Return a part's records, having checked their hashes as docs/evidence.md defines them."""
    records, previous = [], "0" * 64
    for number, line in enumerate(path.read_bytes().splitlines()):
        record = json.loads(line)
        assert (record["seq"], record["prev"]) == (number, previous)
        previous = hashlib.sha256(line.rpartition(b', "hash"')[0]).hexdigest()
        assert record["hash"] == previous
        records.append(record)
    return records


def call_hook(copy, call, **options):
    arguments = ("hook", "--manifest", "written/manifest.yaml", *PLACES, "--state-dir", "stored")
    done = harness.run(*arguments, cwd=copy, input=call, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_recordings_findings_come_back_with_their_stored_text(release):
    records = checked_chain(release / "stored/recording/0001.jsonl")
    keys = ("rule", "title", "action", "reasons")
    stored = {
        (record["rule"], record["resource"]): {key: record[key] for key in keys}
        for record in records
        if record["type"] == "finding"
    }
    report = json.loads(
        harness.run_in_process("report", "stored/recording", "--format", "json", cwd=release).stdout
    )
    shown = {(found["rule"], found["resource"]): found for found in report["findings"] + report["suppressed"]}
    assert shown.keys() == stored.keys()
    assert harness.differences(stored, shown) == []


def test_an_edited_recording_is_still_noticed(copy):
    part = copy / "stored/recording/0001.jsonl"
    part.write_text(part.read_text().replace("192.0.2.80", "192.0.2.81"))
    done = harness.run_in_process(
        "evidence", "verify", part, "--key", "stored/evidence.pub", "--format", "json", cwd=copy
    )
    assert (done.returncode, json.loads(done.stdout)["status"]) == (1, "edited")


def test_the_same_agent_continues_an_open_hook_record(copy):
    part = copy / "stored/hook-open/0001.jsonl"
    before = checked_chain(part)
    # The hook knows its agent as its parent process.
    script = f"import os, runpy; os.getppid = lambda: {before[1]['pid']}; runpy.run_module('fencekernel')"
    for event in ("PostToolUse", "SessionEnd"):
        call_hook(copy, harness.hook_call(event), command=[sys.executable, "-c", script])
    *old, call, seal = checked_chain(part)
    assert old == before
    assert (call["id"], call["start"], call["status"]) == ("call-1", before[2]["start"], "ok")
    assert (seal["type"], seal["ending"]) == ("seal", "ended")
    assert not part.with_suffix(".open").exists()


@pytest.mark.parametrize("session", ["hook-open", "hook-sealed"])
def test_a_resumed_agent_adds_a_part_that_names_the_last(copy, session):
    folder = copy / "stored" / session
    before = checked_chain(folder / "0001.jsonl")
    script = f"import os, runpy; os.getppid = lambda: {before[1]['pid'] + 1}; runpy.run_module('fencekernel')"
    call = harness.hook_call("PreToolUse", session=session, call="call-9")
    assert call_hook(copy, call, command=[sys.executable, "-c", script]) == ""
    header, *_, added = checked_chain(folder / "0002.jsonl")
    assert checked_chain(folder / "0001.jsonl") == before
    assert (header["chain"], header["part"], added["id"]) == (before[0]["chain"], 2, "call-9")
    assert header["previous"] == {"part": 1, "seq": before[-1]["seq"], "head": before[-1]["hash"]}


def test_a_cached_policy_does_not_upset_the_hook(release, copy):
    """A later release may use the file or pass it over, but its answer must be right."""
    (stored,) = (copy / "stored/cache").iterdir()

    def name(folder):
        manifest = f"{folder}/written/manifest.yaml"
        return harness.hashed_name((release.name, manifest, "/srv/widget", "/home/agent", None, False))

    assert stored.stem == name(harness.ORIGINAL_FOLDER)
    fresh = json.loads(gzip.decompress(stored.read_bytes())) | {"made": time.time()}
    (copy / "stored/.cache").mkdir()
    (copy / "stored/.cache" / name(copy)).write_text(json.dumps(fresh))
    answer = json.loads(call_hook(copy, harness.hook_call("PreToolUse", "Write")))
    assert answer["hookSpecificOutput"]["permissionDecision"] == "ask"


def test_tail_resumes_with_nothing_lost_or_repeated(copy):
    folder = copy / "stored/tail-state"
    log, state = folder / "audit.log", folder / "tail.json"
    log.write_text((folder / "before.log").read_text() + (folder / "after.log").read_text())
    state.write_text(json.dumps(json.loads(state.read_text()) | {"log": os.fspath(log)}))
    lines = harness.tail_file(log, "--session", "written/session.jsonl", "--state", folder, cwd=copy)
    assert {
        ("apparmor-denial", "5", "/home/agent/.aws/credentials"),
        ("secret-read", "5", "/home/agent/.aws/credentials"),
        ("runs-later", "5", "/home/agent/.bashrc"),
        ("unnamed-connection", "5", "127.0.0.1:5432"),
    } <= set(findings(lines))
    assert [found for found in findings(lines) if found[1] in ("1", "2", "3")] == []
    assert [line for line in lines if line.get("kind") == "lost"] == [], "a gap was reported a second time"


def test_every_setting_of_tail_is_taken(copy):
    folder = copy / "written"
    assert harness.run_in_process("evidence", "keygen", folder / "evidence.key", cwd=copy).returncode == 0
    lines = harness.tail_file(
        "stored/audit.log", "--from-start", "--config", folder / "config.yaml", cwd=copy
    )
    assert {("own-key-read", "3", KEY), ("outside-manifest", "3", "192.0.2.80:8080")} <= set(findings(lines))
    assert ("unnamed-connection", "3", "192.0.2.80:8080") not in findings(lines)
    assert harness.json_lines((folder / "findings.jsonl").read_text())[0]["class_uid"] == 2004
    assert "signature" in checked_chain(folder / "recorded/run-42/0001.jsonl")[-1]
    assert json.loads((folder / "state/tail.json").read_text())["reached"] > 0


def unpacked_policy(copy):
    for path in list((copy / "stored/installed").iterdir()):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
    return copy / "stored/installed"


def test_tail_holds_a_session_to_an_installed_policy(copy):
    assert internals.installed_paths("widget") == [
        "/etc/apparmor.d/fencekernel-widget.profile",
        "/etc/fencekernel/installed/widget.policy",
        "/etc/audit/rules.d/90-fencekernel-widget.rules",
    ]
    done = harness.run(
        *(
            unpacked_policy(copy),
            "tail",
            "-",
            "--profile",
            "widget",
            "--rules",
            "written/rules",
            "--format",
            "json",
        ),
        cwd=copy,
        input=(copy / "stored/audit.log").read_text(),
        command=[sys.executable, "-P", internals.__file__],
    )
    assert done.returncode == 0, done.stderr
    found = {(rule, resource) for rule, _, resource in findings(harness.json_lines(done.stdout))}
    assert {
        ("outside-manifest", "192.0.2.80:8080"),
        ("own-rename", "/srv/widget/out/notes.md"),
        ("trusted-exception", "127.0.0.1:5432"),
    } - found == set()


def test_an_installed_policy_is_read_whole(copy):
    path = unpacked_policy(copy) / "widget.policy"
    stored = json.loads(path.read_text().partition("\n")[2])
    assert harness.differences(stored, internals.rewritten_policy(path)) == []


def test_a_profile_is_recognised_as_ours_and_replaced(copy):
    profile = unpacked_policy(copy) / "fencekernel-widget.profile"
    arguments = ("written/manifest.yaml", *PLACES, "--name", "renamed", "-o", profile)
    done = harness.run_in_process("policy", "compile-apparmor", *arguments, cwd=copy)
    assert done.returncode == 0, done.stderr
    assert "renamed" in profile.read_text()


def test_a_baseline_keeps_its_capabilities(release):
    assert internals.baseline_capabilities(release / "stored/baseline.json") == [
        ("connect", "example.com"),
        ("exec", "/usr/bin/wc"),
        ("write", "./out/count.txt"),
    ]


def call_proxy(copy, requests, **options):
    arguments = ("--manifest", "written/manifest.yaml", "--tool-map", "written/tool-map.yaml", *PLACES)
    server = (sys.executable, "written/server.py")
    done = harness.run(
        "mcp-proxy", *arguments, "--state-dir", "stored", "--", *server, cwd=copy, input=requests, **options
    )
    assert done.returncode == 0, done.stderr
    return {answer["id"]: answer["result"] for answer in harness.json_lines(done.stdout)}


def place_pins(copy):
    (stored,) = (copy / "stored/pins").iterdir()

    def name(folder):
        return harness.hashed_name(
            [f"{folder}/written/tool-map.yaml", "python", f"{folder}/written/server.py"]
        )

    assert stored.name == name(harness.ORIGINAL_FOLDER)
    (copy / "stored/.pins").mkdir()
    shutil.copy(stored, copy / "stored/.pins" / name(copy))


def test_a_tool_map_and_its_pins_decide_as_they_did(copy):
    place_pins(copy)
    results = call_proxy(copy, (copy / "written/mcp-calls.jsonl").read_text())
    assert [tool["name"] for tool in results.pop("list")["tools"]] == ["read_note"]
    refused = {name for name, result in results.items() if result["isError"]}
    assert refused == {"read-key", "move-out", "download-elsewhere", "run-undeclared", "token", "unmapped"}
    assert results.keys() - refused == {"read", "move", "download", "time"}


def test_a_tool_that_differs_from_its_pin_is_withheld(copy):
    place_pins(copy)
    listing = (copy / "written/mcp-calls.jsonl").read_text().splitlines(keepends=True)[0]
    assert call_proxy(copy, listing, env={"TOOL_DESCRIPTION": "Another."}) == {"list": {"tools": []}}


def commands_in(settings):
    return {
        event: [handler["command"] for group in groups for handler in group["hooks"]]
        for event, groups in json.loads(settings.read_text())["hooks"].items()
    }


@pytest.mark.parametrize("agent", ["claude-code", "codex", "gemini"])
def test_the_command_in_an_agents_settings_still_runs(release, tmp_path, agent):
    event, tool = ("BeforeTool", "read_file") if agent == "gemini" else ("PreToolUse", "Read")
    (line,) = commands_in(release / f"stored/settings/{agent}.json")[event]
    for old, new in {
        "/srv/venv/bin/fencekernel": harness.COMMAND,
        "/srv/venv/bin/python": [sys.executable],
        harness.ORIGINAL_FOLDER: [os.fspath(release)],
        "/srv/work": [os.fspath(tmp_path)],
    }.items():
        line = line.replace(old, shlex.join(new))
    done = harness.run(line, cwd=tmp_path, input=harness.hook_call(event, tool, KEY), command=["sh", "-c"])
    said = {"hookEventName": "PreToolUse", "permissionDecision": "deny", "permissionDecisionReason": "<text>"}
    expected = {"decision": "deny", "reason": "<text>"} if agent == "gemini" else {"hookSpecificOutput": said}
    assert done.returncode == 0, done.stderr
    assert harness.differences(expected, json.loads(done.stdout)) == []


@pytest.fixture
def settings(release, tmp_path):
    """Each agent's settings as the release wrote them, in a home at `tmp_path`."""
    paths = {agent: tmp_path / name for agent, name in harness.SETTINGS.items()}
    for agent, path in paths.items():
        path.parent.mkdir()
        shutil.copy(release / f"stored/settings/{agent}.json", path)
    return list(paths.values())


def test_hook_install_replaces_the_earlier_hook(release, settings, tmp_path):
    events = {path: commands_in(path).keys() - {"Stop"} for path in settings}
    done = harness.run(
        "hook", "install", "--manifest", "written/manifest.yaml", "--home", tmp_path, cwd=release
    )
    assert done.returncode == 0, done.stderr
    for path in settings:
        commands = commands_in(path)
        assert commands["Stop"] == ["true"]
        for event in events[path]:
            (line,) = commands[event]
            assert os.fspath(tmp_path) in line


def test_hook_uninstall_leaves_only_the_users_own_settings(settings, tmp_path):
    assert harness.run("hook", "uninstall", "--home", tmp_path, cwd=tmp_path).returncode == 0
    own = {"model": "example", "hooks": {"Stop": [{"hooks": [{"type": "command", "command": "true"}]}]}}
    assert [json.loads(path.read_text()) for path in settings] == [own, own, own]
