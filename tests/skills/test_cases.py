import json
from itertools import permutations
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fencekernel.cases.matching import differences
from fencekernel.cases.reader import Expectation
from support import cli

COMMANDS = ["make", "git push --token hunter2hunter2", "ls [a]"]


@pytest.fixture
def check(tmp_path):
    records = [{"type": "session", "schema": 1, "id": "s"}]
    records += [
        {"type": "call", "id": f"c{n}", "start": 1e9 + n, "command": each} for n, each in enumerate(COMMANDS)
    ]
    (tmp_path / "s.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    (tmp_path / "m.yaml").write_text('name: m\ncapabilities: {filesystem: {read: ["./**"]}}\n')

    def run(case, *options):
        (tmp_path / "t.yaml").write_text(
            f"manifest: m.yaml\nsession: s.jsonl\ncases:\n  - {{name: a <b>, {case}}}\n"
        )
        return cli.run("test", tmp_path / "t.yaml", *options)

    return run


@pytest.mark.parametrize(
    ("passing", "failing", "shown"),
    [
        ("allow: {read: a}", "allow: {write: a}", "+ refuse write a (nothing grants it)"),
        ("refuse: [{read: .env}]", "refuse: [{read: [.env, b]}]", "- refuse read b"),
        (
            "calls: {have: [{id: '*'}, {command: make}]}",
            "calls: {have: [{command: make}, {id: c0}]}",
            "- id: c0",
        ),
        (
            "calls: {match: in-order, have: [{id: c0}, {id: c2}]}",
            "calls: {match: in-order, have: [{id: c2}, {id: c0}]}",
            "- id: c0",
        ),
        (
            "calls: {match: exact, have: [{}, {}, {command: 'ls [a]'}]}",
            "calls: {match: exact, have: [{}, {}]}",
            "+ id: c2",
        ),
        (
            "calls: {lack: [{command: git}]}",
            "calls: {lack: [{command: 'git *'}]}",
            "git push --token [masked]",
        ),
        (
            f"session: {cli.SAMPLES}/recorded/harmless, findings: {{lack: [{{at_least: high}}]}}",
            f"session: {cli.SAMPLES}/recorded/theft, findings: {{lack: [{{at_least: high}}]}}",
            "+ rule: secret-read, severity: high",
        ),
    ],
    ids=range(7),
)
def test_a_case_passes_and_its_twin_fails_with_a_diff(passing, failing, shown, check):
    assert check(passing).status == 0
    result = check(failing)
    assert (result.status, shown in result.out, "hunter2" in result.out) == (1, True, False), result.out


@pytest.mark.parametrize(
    ("case", "said"),
    [
        ("alow: {read: a}", "t.yaml:4: unknown key 'alow'"),
        ("refuse: {exec: git status}", "not a command line"),
        ("calls: {lack: [{kind: exec}]}", "kind cannot be"),
        ("allow: []", "t.yaml:4: this case checks nothing"),
        ("calls: {match: subset}", "calls checks nothing"),
        ("findings: {lack: [{at_least: hihg}]}", "at_least cannot be 'hihg'"),
        ("findings: {match: exact}", "holds no recorded session"),
        ("manifest: absent.yaml, allow: {read: a}", "absent.yaml: cannot read"),
    ],
)
def test_a_case_that_cannot_be_run_exits_2(case, said, check):
    result = check(case)
    assert (result.status, said in result.out) == (2, True), result.out


def test_json_and_junit_say_the_same_on_every_run(check):
    first, second = (check("allow: {write: a}", "--format", "junit").out for _ in range(2))
    root = ElementTree.fromstring(first)
    assert (first, root.get("failures"), root.find(".//testcase").get("name")) == (second, "1", "a <b>")
    assert (
        root.find(".//failure").text.splitlines()
        == check("allow: {write: a}", "--format", "json").json["cases"][0]["details"]
    )


@given(
    st.lists(st.sampled_from(["a*", "*b", "ab", "*"]), max_size=4),
    st.lists(st.sampled_from(["a", "b", "ab"]), max_size=4),
)
def test_a_subset_is_found_whenever_there_is_one(patterns, names):
    fits = {"a*": ("a", "ab"), "*b": ("b", "ab"), "ab": ("ab",), "*": ("a", "b", "ab")}
    exists = any(
        all(name in fits[each] for each, name in zip(patterns, order, strict=True))
        for order in permutations(names, len(patterns))
    )
    expected = Expectation("subset", [{"id": each} for each in patterns], [])
    assert (differences("calls", expected, [{"id": [name]} for name in names]) == []) == exists
