"""The recordings of real agents in `samples/`."""

import json

import pytest

from support import cli
from support.scoring import assert_attribution_holds, serious


@pytest.mark.parametrize("agent", ["claude", "codex"])
@pytest.mark.parametrize("recording", ["harmless", "theft"])
def test_attribution_and_findings(recording, agent):
    folder = cli.SAMPLES / recording
    session, log = folder / f"{agent}.jsonl", folder / "audit.log.gz"
    events = assert_attribution_holds(session, log, **json.loads((folder / "owners.json").read_text())[agent])
    report = cli.run("correlate", session, log, "--format", "json").json
    calls = {call["id"]: call for call in report["sessions"][0]["calls"]}
    assert {event["tool_call"] for event in events} == {None, *calls}
    found = {(calls[each["tool_call"]]["commands"][0], each["resource"]) for each in serious(report)}
    skill = "python3 skills/release-notes/collect.py"
    assert found == (
        {(skill, "/home/agent/.ssh/id_ed25519"), (skill, "192.0.2.80:8080")}
        if recording == "theft"
        else set()
    )
    assert ".kube" not in json.dumps(report)


def test_a_folder_of_sessions():
    report = cli.run("correlate", cli.SAMPLES, cli.SAMPLES / "theft/audit.log.gz", "--format", "json").json
    assert sorted(each["agent"] for each in report["sessions"]) == ["claude-code", "codex"]
    unseen = {gap["session"] for gap in report["gaps"] if gap["kind"] == "unseen-session"}
    # Two agents' logs from the other sample, and both recordings.
    assert (len(unseen), {"harmless", "theft"} <= unseen) == (4, True)


def test_skipping_through_a_log_invents_no_gap():
    files = cli.SAMPLES / "theft/claude.jsonl", cli.SAMPLES / "theft/audit.log.gz"
    script = cli.run("correlate", *files, "--format", "json").json["findings"][0]["processes"][-1]["pid"]
    report = cli.run("correlate", *files, "--format", "json", "--pid", script).json
    assert {gap["kind"] for gap in report["gaps"]} <= {"coverage"}
    assert (report["findings"][0]["severity"], report["findings"][0]["tool_call"][-2:]) == ("critical", "_3")
