"""Folding, weighing and suppressing findings."""

import json

import pytest

from support import cli
from support.acts import KEY, reads, typed, unasked
from support.auditlog import HOME, WORKSPACE, Log
from support.scoring import rules_of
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
    assert (finding["severity"], finding["confidence"]) == ("low", "low")
    assert [reason.partition(":")[0] for reason in finding["reasons"]] == [
        "rule (high)",
        "in-workspace (-1)",
        "project-secret (at most low)",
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


@pytest.fixture
def refused_key(tmp_path):
    """A story in which three rules match one open."""
    story = Story(tmp_path)
    story.refuse("Read", file_path=KEY)
    unasked(reads(KEY, denied=True))(story)
    return story


def test_one_act_gives_one_finding_with_a_stable_id(refused_key):
    (found,) = refused_key.report()["findings"]
    assert rules_of([found]) == {"secret-read", "apparmor-denial", "refused-action"}
    unasked(reads(KEY))(refused_key)
    assert [other["id"] == found["id"] for other in refused_key.report()["findings"]] == [True, False]


def test_a_suppression_hides_its_own_rules_match_and_no_other(refused_key, tmp_path):
    (tmp_path / "s.yaml").write_text("suppress: [{rule: apparmor-denial, reason: ours, expires: 2999-01-01}]")
    report = refused_key.report("--suppress", tmp_path / "s.yaml")
    assert rules_of(report["findings"]) == {"secret-read", "refused-action"}
    assert rules_of(report["suppressed"]) == {"apparmor-denial"}


@pytest.mark.parametrize(
    ("expected", "status"),
    [
        ("have: [{rule: apparmor-denial}]", 0),
        ("match: exact, have: [{at_least: high}]", 0),
        ("match: exact, have: [{rule: apparmor-denial}, {rule: secret-read}, {rule: refused-action}]", 0),
        ("lack: [{rule: apparmor-denial}]", 1),
        ("have: [{rule: miner}]", 1),
    ],
)
def test_a_case_may_name_any_rule_that_matched(expected, status, refused_key, tmp_path):
    session, log = refused_key.save()
    case = f"cases: [{{name: a, session: {session}, log: {log}, findings: {{{expected}}}}}]"
    (tmp_path / "cases.yaml").write_text(case)
    assert cli.run("test", tmp_path / "cases.yaml").status == status


def test_a_refused_key_ranks_above_a_refused_program(tmp_path):
    story = Story(tmp_path)
    typed(f"make; cat {KEY}", reads("/usr/bin/make", denied=True), reads(KEY, denied=True))(story)
    found = [(each["resource"], each["severity"]) for each in story.report()["findings"]]
    assert found == [(KEY, "high"), ("/usr/bin/make", "medium")]
