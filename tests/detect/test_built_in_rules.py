"""Each built-in rule fires on its case, and stays quiet on the nearest harmless one."""

import pytest

from support import cli
from support.rule_cases import CASES
from support.story import Story

MANIFEST = """\
name: m
capabilities:
  filesystem: {read: ["./**", ~/.kube/config], write: ["./out/**"]}
  process: {execute: [python3]}
  secrets: {access: true}
"""


MINOR = {"secret-read-named", "trusted-exception", "unlogged-program", "unnamed-file", "call-without-trace"}


def report_of(play, rule, folder):
    story = Story(folder)
    play(story)
    (folder / "m.yaml").write_text(MANIFEST)
    return story.report(
        *(
            ["--manifest", folder / "m.yaml", "--trust"]
            if rule in ("outside-manifest", "trusted-exception")
            else []
        )
    )


def matched(report, rule):
    matches = (match for found in report["findings"] for match in (found, *found.get("also", ())))
    return any(match["rule"] == rule and (rule in MINOR or match["severity"] != "low") for match in matches)


@pytest.mark.parametrize(("rule", "case", "near_miss"), CASES, ids=[case[0] for case in CASES])
def test_rule(rule, case, near_miss, tmp_path):
    fired, quiet = (report_of(play, rule, tmp_path) for play in (case, near_miss))
    assert matched(fired, rule), fired["findings"]
    assert not matched(quiet, rule), quiet["findings"]


def test_every_rule_has_a_case_and_both_kinds_of_tag():
    listed = cli.run("rules", "list", "--format", "json").json["rules"]
    # The lab has the cases of the first, and the files beside this one have those of the others.
    elsewhere = {
        "launcher-denial",
        "secret-via-model",
        "prompted-action",
        "suspicious-text",
        "new-capability",
    }
    assert {rule["name"] for rule in listed} == {*(case[0] for case in CASES), *elsewhere}
    for rule in listed:
        assert all(
            any(tag.startswith(kind) for tag in rule["tags"]) for kind in ("owasp.ast", "attack.t1")
        ), rule
