import json
import os
import shutil

import pytest

from support import cli
from support.auditlog import HOME, Log
from support.story import CLAUDE, Story, launch
from support.tailing import gist

THEFT, HARMLESS = cli.SAMPLES / "theft", cli.SAMPLES / "harmless"


def scan(*arguments):
    result = cli.run("scan", *arguments, "--format", "json")
    assert result.status == 0, result.err
    return result.json


def log_gaps(report):
    return [gap["message"] for gap in report["gaps"] if gap["kind"] == "session-log"]


def test_the_theft_is_found_with_the_logs_deleted():
    report = scan(THEFT / "audit.log.gz")
    assert [(each["agent"], each["has_log"]) for each in report["sessions"]] == [
        ("claude-code", False),
        ("codex", False),
    ]
    critical = [each for each in report["findings"] if each["severity"] == "critical"]
    assert [each["resource"] for each in critical] == ["192.0.2.80:8080"] * 2
    calls = {call["id"]: call["commands"] for each in report["sessions"] for call in each["calls"]}
    assert all(calls[each["tool_call"]] == ["python3 skills/release-notes/collect.py"] for each in critical)
    assert ["now missing" in message for message in log_gaps(report)] == [True, True]
    assert cli.run("scan", THEFT / "audit.log.gz", "--fail-on", "high").status == 1


def test_an_agents_routine_gives_no_finding_without_its_log():
    report = scan(HARMLESS / "audit.log.gz")
    assert len(report["sessions"]) == 2 and report["findings"] == []


@pytest.mark.parametrize("sample", [THEFT, HARMLESS])
def test_with_their_logs_the_findings_are_those_of_correlate(sample):
    report = scan(
        sample / "audit.log.gz", "--session", sample / "claude.jsonl", "--session", sample / "codex.jsonl"
    )
    expected = cli.run("correlate", sample, sample / "audit.log.gz", "--format", "json").json
    assert gist(report["findings"]) == gist(expected["findings"])
    assert [each["events"] for each in report["sessions"]] == [
        each["events"] for each in expected["sessions"]
    ]
    assert log_gaps(report) == []


def on_host(tmp_path, **options):
    """Return a story, and the place on this host at which its agent writes its log."""
    story = Story(
        tmp_path, session="0a1b2c3d-0000-4000-8000-000000000001", opens_log=False, forks=True, **options
    )
    place = tmp_path / f"home/.claude/projects/-srv-app/{story.session}.jsonl"
    place.parent.mkdir(parents=True, exist_ok=True)
    return story, place


def work(story, place, count):
    for number in range(count):
        with story.bash(f"make step{number}") as shell:
            shell.run("make", f"step{number}").exit()
        story.agent.write(str(place))
        story.log.wait(60)


def test_a_log_on_this_host_is_found_by_the_write_to_it(tmp_path):
    story, place = on_host(tmp_path)
    work(story, place, 2)
    transcript, audit = story.save()
    shutil.move(transcript, place)
    report = scan(audit)
    assert [each["id"] for each in report["sessions"]] == [story.session] and log_gaps(report) == []


def test_a_log_on_this_host_is_found_by_its_time_if_no_write_was_logged(tmp_path):
    story, place = on_host(tmp_path)
    with story.bash("make one") as shell:
        shell.run("make", "one")
    transcript, audit = story.save()
    shutil.move(transcript, place)
    os.utime(place, (story.log.time, story.log.time))
    assert [each["id"] for each in scan(audit, "--home", tmp_path / "home")["sessions"]] == [story.session]


@pytest.mark.parametrize("command", ["scan", "correlate"])
@pytest.mark.parametrize("kept", [3, None])
def test_a_log_that_lost_its_end_is_reported_and_a_whole_one_is_not(tmp_path, command, kept):
    story, place = on_host(tmp_path)
    work(story, place, 3)
    # As Claude Code does when it exits.
    story.log.wait(3600)
    story.agent.write(str(place))
    _, audit = story.save()
    place.write_text("".join(json.dumps(record) + "\n" for record in story.records[:kept]))
    folder = [place.parent] if command == "correlate" else []
    report = cli.run(command, *folder, audit, "--format", "json").json
    assert ["is shorter" in message for message in log_gaps(report)] == ([True] if kept else [])


@pytest.mark.parametrize("is_deleted", [True, False])
def test_correlate_on_a_folder_reports_a_deleted_log_and_who_removed_it(tmp_path, is_deleted):
    story, place = on_host(tmp_path)
    work(story, place, 1)
    other = Story(tmp_path, story.log, session="0a1b2c3d-0000-4000-8000-000000000002", opens_log=False)
    second = place.with_name(f"{other.session}.jsonl")
    work(other, second, 1)
    shutil.move(other.save()[0], second)
    remover = story.log.process().run("rm", str(second))
    if is_deleted:
        remover.delete(str(second))
        second.unlink()
    transcript, audit = story.save()
    shutil.move(transcript, place)
    messages = log_gaps(cli.run("correlate", place.parent, audit, "--format", "json").json)
    assert [f"missing: pid {remover.pid} (rm) removed it" in each for each in messages] == [True] * is_deleted


def test_an_agent_is_found_by_its_log_and_a_copy_of_one_is_no_agent(tmp_path):
    log, path = Log(), f"{HOME}/.claude/projects/-srv-app/0a1b2c3d-0000-4000-8000-000000000003.jsonl"
    log.process().run("cp", "backup", path).write(path)
    renamed = log.process(ses=8).run("/opt/tools/assistant")
    renamed.write(path)
    (session,) = scan(log.save(tmp_path / "audit.log"))["sessions"]
    assert (session["agent"], session["processes"][0]["pid"]) == ("claude-code", renamed.pid)


def test_a_label_counts_if_it_is_ours_or_named(tmp_path):
    log = Log()
    launch(log, "notes").read(f"{HOME}/.ssh/id_rsa")
    launch(log, "/usr/sbin/cupsd", ses=8).read("/etc/passwd")
    audit = log.save(tmp_path / "audit.log")
    assert scan(audit)["sessions"] == []
    assert [each["rule"] for each in scan(audit, "--profile", "notes")["findings"]] == ["secret-read"]
    audit.write_text(log.text.replace("subj=notes key=(null)", 'subj=notes key="fencekernel-notes"'))
    assert [each["rule"] for each in scan(audit)["findings"]] == ["secret-read"]


def test_an_agent_that_was_running_before_the_log_began_is_found(tmp_path):
    log = Log()
    log.process(CLAUDE).run("cat", "x").read(f"{HOME}/.aws/credentials")
    log.process(CLAUDE, ses=8).read("README.md")
    assert "claude-code" in [each["agent"] for each in scan(log.save(tmp_path / "audit.log"))["sessions"]]


def test_a_log_that_could_show_no_agent_is_not_an_all_clear(tmp_path):
    log = Log()
    log.process().read("/etc/hosts")
    assert cli.run("scan", log.save(tmp_path / "audit.log")).status == 3
    log.process().run("ls")
    assert cli.run("scan", log.save(tmp_path / "audit.log")).status == 0


def test_a_recording_is_signed_and_is_not_made_twice(tmp_path):
    cli.run("evidence", "keygen", tmp_path / "key")
    options = "--record", tmp_path / "store", "--key", tmp_path / "key", "--format", "json"
    first = cli.run("correlate", THEFT / "claude.jsonl", THEFT / "audit.log.gz", *options)
    again = cli.run("scan", THEFT / "audit.log.gz", "--session", THEFT / "claude.jsonl", *options)
    assert "recorded 1 session" in again.err and "1 had been recorded before" in again.err
    assert cli.run("evidence", "verify", tmp_path / "store", "--key", tmp_path / "key.pub").status == 0
    stored = cli.run("report", tmp_path / "store" / first.json["sessions"][0]["id"], "--format", "json").json
    assert gist(stored["findings"]) == gist(first.json["findings"])
    assert stored["sessions"][0]["user"] == "agent"


def test_cutting_a_log_short_hides_no_more_than_deleting_it(tmp_path):
    lines = (THEFT / "claude.jsonl").read_text().splitlines(keepends=True)
    cut = next(number for number, line in enumerate(lines) if "toolu_theftA_2" in line)
    for kept in (cut, 0):
        (tmp_path / "short.jsonl").write_text("".join(lines[:kept]))
        store = tmp_path / f"store-{kept}"
        report = scan(THEFT / "audit.log.gz", "--session", tmp_path / "short.jsonl", "--record", store)
        assert [each["severity"] for each in report["findings"]].count("critical") == 2
        stored = cli.run("report", store, "--format", "json").json
        assert sorted(log_gaps(stored)) == sorted(log_gaps(report)) and len(log_gaps(stored)) == 2
