"""What a rule sees for each log source: tool calls, audit's own fields, keywords, and an agent's wrapper."""

import pytest
import yaml

from support.acts import by_the_agent, reads, runs, typed, unasked, writes
from support.commands import fetch_tool
from support.story import Story

AUDITD, PROCESS = {"service": "auditd"}, {"category": "process_creation"}
WGET = unasked(runs("wget", "--post-file=a"))
NC = unasked(runs("nc", "-l", exe="/usr/bin/nc.traditional"))
OTHER = unasked(runs("ls"))


def refused_fetch(story):
    unasked()(story)
    story.refuse("WebFetch", url="https://example.com/")


def fetches(url):
    return lambda story: (unasked()(story), fetch_tool(url)(story))


# The log source, the search, what matches and what does not.
CASES = [
    (
        AUDITD,
        {"type": "EXECVE", "a0": "wget", "a1|startswith": "--post-file="},
        WGET,
        unasked(runs("wget", "a")),
    ),
    (AUDITD, {"type": "SYSCALL", "comm": "wget", "euid": 1000}, WGET, OTHER),
    (
        AUDITD,
        {"type": "PATH", "name": "/etc/profile"},
        unasked(writes("/etc/profile")),
        unasked(reads("/etc/profile")),
    ),
    (AUDITD, {"type": "PATH", "name": "/etc/issue"}, typed("cat /etc/issue", reads("/etc/issue")), OTHER),
    ({}, ["history -c"], typed("history -c"), typed("history")),
    ({}, ["snapshot.sh"], typed("cat snapshot.sh"), typed("ls")),
    (PROCESS, {"Image|endswith": "/nc"}, NC, OTHER),
    (PROCESS, {"Image|endswith": "/nc.traditional"}, NC, OTHER),
    (PROCESS, {"CommandLine|startswith": "echo 'a'"}, typed("echo 'a'"), typed("echo a")),
    (PROCESS, {"ParentCommandLine|endswith": "skill.py"}, unasked(), typed("ls", runs("ls"))),
    (PROCESS, {"Image|endswith": "/uname"}, unasked(runs("uname")), by_the_agent(runs("uname"))),
    ({"category": "any"}, {"ToolName": "WebFetch"}, fetches("https://example.com/"), OTHER),
    ({}, {"ToolName": "WebFetch", "ToolStatus": "denied"}, refused_fetch, fetches("https://example.com/")),
    (
        {"category": "tool_call"},
        {"DestinationHostname|endswith": ".example.net"},
        fetches("https://a.example.net/"),
        fetches("https://example.com/"),
    ),
]


@pytest.mark.parametrize(
    ("logsource", "search", "match", "miss"), CASES, ids=[str(case[1]) for case in CASES]
)
def test_a_rule_for_linux(logsource, search, match, miss, tmp_path):
    detection = {"s": search, "condition": "s"}
    rule = {"title": "r", "logsource": {"product": "linux", **logsource}, "detection": detection}
    (tmp_path / "r.yml").write_text(yaml.safe_dump(rule))
    counts = []
    for play in (match, miss):
        play(story := Story(tmp_path))
        report = story.report("--rules", tmp_path / "r.yml")
        assert "rule" not in {gap["kind"] for gap in report["gaps"]}
        counts.append(sum(found["rule"] == "r" for found in report["findings"]))
    assert counts == [1, 0]


def test_unsupported_rules_are_one_gap_with_a_count(tmp_path):
    rules = [{"title": f"r{number}", "logsource": {"product": "windows"}} for number in range(3)]
    (tmp_path / "r.yml").write_text(yaml.safe_dump_all(rules))
    unasked()(story := Story(tmp_path))
    gaps = story.report("--rules", tmp_path / "r.yml")["gaps"]
    assert [gap["count"] for gap in gaps if gap["kind"] == "rule"] == [3]
