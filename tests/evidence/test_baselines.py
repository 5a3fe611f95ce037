"""What is new against earlier sessions, and what `diff` shows first."""

import pytest

from fencekernel.analysis.offline import CorrelateSettings, correlate_logs
from fencekernel.evidence.recorder import Recorder, Retention
from fencekernel.policy.options import ManifestOptions
from support import cli
from support.auditlog import HOME, Log
from support.commands import AWS, plain, play_all, request
from support.story import Story

USUAL = [plain("make test"), request(host="example.com")]
MORE = [*USUAL, plain("perl -v"), request(host="example.net"), plain(f"cat {AWS}", reads=[AWS])]


@pytest.fixture
def session(tmp_path):
    log = Log()

    def play(name, steps, **options):
        log.wait(600)
        story = play_all(Story(tmp_path, log, session=name), steps)
        story.agent.write(f"{HOME}/.claude/todos/{name}.json")
        recorder = Recorder(str(tmp_path / "kept"), None, Retention(1 << 30, 1e9), print, source="file")
        transcript, audit = story.save()
        settings = CorrelateSettings(str(transcript), [str(audit)], None, ManifestOptions(**options))
        story.result = correlate_logs(settings, [recorder], print).to_dict()
        return story

    return play


def new_in(report):
    return {
        (finding["resource"], match["severity"])
        for finding in report["findings"]
        for match in (finding, *finding.get("also", ()))
        if match["rule"] == "new-capability"
    }


def test_a_new_host_program_or_secret_is_a_finding_once(session, tmp_path):
    first, second, third, fourth = (
        session(name, steps) for name, steps in zip("abcd", (USUAL, USUAL, MORE, MORE), strict=True)
    )
    expected = {("/usr/bin/perl", "low"), ("/usr/bin/cat", "low"), ("192.0.2.9:443", "low"), (AWS, "medium")}
    assert [new_in(one.result) for one in (first, second, third, fourth)] == [set(), set(), expected, set()]
    assert new_in(third.report("--baseline", tmp_path / "kept")) == expected
    stored = cli.run("report", tmp_path / "kept", "--format", "json").json["sessions"]
    prints = [one["capabilities"]["fingerprint"] for one in stored]
    assert prints[0] == prints[1] != prints[2] == prints[3]


def test_another_workspace_has_a_baseline_of_its_own(session, tmp_path):
    session("a", USUAL, workspace="/srv/other")
    later = session("b", MORE)
    assert new_in(later.result) == set()
    assert "nothing counts as new" in later.correlate("--baseline", tmp_path / "kept").err


def test_diff_puts_grave_changes_first_and_leaves_out_the_agents_own_files(session, tmp_path):
    session("a", USUAL)
    session("b", MORE)
    folders = (tmp_path / "kept/a", tmp_path / "kept/b")
    shown = cli.run("diff", *folders).out
    assert shown.startswith("+ read    ~/.aws/credentials  (medium, call5)") and ".claude" not in shown
    assert "~/.claude/todos/b.json" in cli.run("diff", *folders, "--all").out
