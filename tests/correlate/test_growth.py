"""Indexes that are extended, and shortcuts for large logs, give the answers that plain ones give."""

import gzip
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench import workloads
from fencekernel.correlate.calls import CallIndex
from fencekernel.model.event import Actor, Event
from fencekernel.model.session import Session, ToolCall
from fencekernel.policy.audit_rules import routine_folders
from fencekernel.telemetry.audit import index
from fencekernel.telemetry.audit.decode import decode
from support import cli

_CALLS = st.builds(
    ToolCall,
    id=st.sampled_from("abcd"),
    tool=st.just("Bash"),
    kind=st.just("shell"),
    start=st.sampled_from([0.0, 7.5, 20.0]),
    end=st.sampled_from([None, 20.5, 40.0, 900.0]),
    status=st.sampled_from(["ok", "denied", "unfinished"]),
    commands=st.lists(st.sampled_from(["ls", "make"]), max_size=2),
)


@given(st.lists(_CALLS, max_size=8), st.sampled_from([0.0, 8.0, 21.0, 39.0, 500.0]))
def test_an_index_that_grew_answers_as_a_new_one_does(calls, time):
    session = Session("s", "claude-code", "log", 0, 40)
    grown = CallIndex(session)
    for call in calls:
        session.put(replace(call))
        grown.refresh()
    event = Event("1", time, "exec", Actor(), argv=["sh", "-c", "make"])
    answers = [
        (each.around(time), each.match_command(event), each.match_skewed(event), set(each.unfinished))
        for each in (grown, CallIndex(session))
    ]
    assert answers[0] == answers[1]
    running = [call.id for call in session.calls.values() if call.ran and grown.distance(call, time) <= 2]
    assert sorted(call.id for call in grown.around(time)) == sorted(running)


def test_outlines_of_blocks_lead_to_the_same_sessions(tmp_path, monkeypatch):
    workloads.write("sessions", 6, tmp_path)
    reports = []
    for searches in (0, 1000):
        monkeypatch.setattr(index, "_SEARCHES_BEFORE_OUTLINE", searches)
        reports.append(
            cli.run("correlate", tmp_path / "logs", tmp_path / "audit.log", "--format", "json").json
        )
    assert reports[0] == reports[1]
    assert [session["events"] > 100 for session in reports[0]["sessions"]] == [True] * 6


def test_a_report_that_only_counts_events_has_the_numbers_of_one_that_replays_them():
    recordings = cli.SAMPLES / "recorded"
    sessions = cli.run("report", recordings, "--format", "json").json["sessions"]
    events = cli.run("report", recordings, "--format", "events").lines
    for session in sessions:
        calls = [event["tool_call"] for event in events if event["session"] == session["id"]]
        assert session["events"] == len(calls) > 0
        assert [call["events"] for call in session["calls"]] == [
            calls.count(call["id"]) for call in session["calls"]
        ]


def _is_routine(records):
    event = decode(b"\n" + b"\n".join(records))
    path = re.sub("^/lib", "/usr/lib", event.path or "")
    is_read = (event.syscall, event.access, event.outcome) == ("openat", "read", "ok") and event.actor.uid
    is_roots_file = re.search(rb"mode=0100\d+ ouid=0 ", event.raw)
    return is_read and is_roots_file and path.startswith(tuple(f"{name}/" for name in routine_folders()))


@pytest.mark.parametrize("sample", ["theft", "harmless"])
def test_the_samples_have_the_same_findings_without_their_routine_reads(sample, tmp_path):
    folder, events = cli.SAMPLES / sample, {}
    for line in gzip.decompress((folder / "audit.log.gz").read_bytes()).removesuffix(b"\n").split(b"\n"):
        events.setdefault(re.search(rb"audit\(.*?\)", line)[0], []).append(line)
    kept = [records for records in events.values() if not _is_routine(records)]
    assert len(kept) < len(events) * 0.9
    (tmp_path / "narrow.log").write_bytes(b"".join(line + b"\n" for records in kept for line in records))
    for session in ("claude.jsonl", "codex.jsonl"):
        full, narrow = (
            [
                [finding[key] for key in ("rule", "severity", "confidence", "resource", "tool_call")]
                for finding in cli.run("correlate", folder / session, log, "--format", "json").json[
                    "findings"
                ]
            ]
            for log in (folder / "audit.log.gz", tmp_path / "narrow.log")
        )
        assert full == narrow
