"""Folding, weighing and suppressing findings."""

import json

import pytest

from support import cli
from support.acts import KEY, reads, unasked
from support.auditlog import HOME, WORKSPACE, Log
from support.story import Story


def test_repeats_fold_for_each_resource_and_call(tmp_path):
    story = Story(tmp_path)
    for _ in range(2):
        unasked(*[reads(KEY)] * 30, reads(f"{HOME}/.aws/config"))(story)
    found = sorted((each["tool_call"], each["count"]) for each in story.report()["findings"])
    assert found == [("call1", 1), ("call1", 30), ("call2", 1), ("call2", 30)]


def test_a_flood_of_resources_is_summed_up_and_hides_nothing_graver(tmp_path):
    story = Story(tmp_path)
    unasked(*(reads(f"{HOME}/.aws/{n}", result=-2) for n in range(80)), reads(KEY))(story)
    findings = story.report()["findings"]
    assert (findings[0]["resource"], len(findings), sum(each["count"] for each in findings)) == (KEY, 52, 81)


def test_severity_names_its_factors_and_confidence_follows_the_attribution(tmp_path):
    story = Story(tmp_path)
    story.login.run("ls")
    with story.script() as script:
        script.fork().run("cat").read(f"{WORKSPACE}/.env")
    (finding,) = story.report()["findings"]
    assert (finding["severity"], finding["confidence"]) == ("medium", "low")
    assert [reason.partition(":")[0] for reason in finding["reasons"]] == [
        "rule (high)",
        "in-workspace (-1)",
        "protection env-files",
    ]


@pytest.mark.parametrize(
    ("expires", "resource", "hidden"),
    [("2999-01-01", "*/.ssh/*", 1), ("2001-01-01", "*", 0), ("2999-01-01", "/x", 0)],
)
def test_a_suppression_is_counted_and_ends(expires, resource, hidden, tmp_path):
    story, path = Story(tmp_path), tmp_path / "suppress.yaml"
    unasked(reads(KEY))(story)
    path.write_text(
        f'suppress:\n- {{rule: secret-read, resource: "{resource}", reason: ours, expires: {expires}}}\n'
    )
    result = story.correlate("--suppress", path, "--fail-on", "high")
    assert (result.status, "1 suppressed" in result.out, "expired" in result.err) == (
        1 - hidden,
        bool(hidden),
        expires < "2020",
    )


@pytest.mark.parametrize(
    "entry",
    [
        "{rule: a, expires: 2999-01-01}",
        "{rule: a, reason: b}",
        "{rule: a, reason: b, expires: soon}",
        "{rul: a}",
        "7",
    ],
)
def test_a_suppression_needs_a_reason_and_an_expiry(entry, tmp_path):
    (tmp_path / "s.yaml").write_text(f"suppress:\n- {entry}\n")
    result = Story(tmp_path).correlate("--suppress", tmp_path / "s.yaml")
    assert (result.status, "s.yaml:2:" in result.err) == (2, True)


def test_an_unknown_agents_connections_are_its_own_until_it_takes_a_secret(tmp_path):
    log = Log()
    agent = log.process().run("python3", "agent.py")
    header = {"type": "session", "schema": 1, "pid": agent.pid, "cwd": WORKSPACE, "start": log.time}
    (tmp_path / "s").write_text(json.dumps(header))
    agent.read(".env")
    agent.connect(("192.0.2.1", 443))
    agent.read(KEY)
    agent.connect(("192.0.2.2", 443))
    findings = cli.run("correlate", tmp_path / "s", log.save(tmp_path / "log"), "--format", "json").json[
        "findings"
    ]
    assert {each["severity"] for each in findings if each["resource"] == "192.0.2.1:443"} == {"low"}
    assert (findings[0]["severity"], findings[0]["resource"]) == ("critical", "192.0.2.2:443")
