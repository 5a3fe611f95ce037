"""Tests how the lab selects, skips and records its parts. No guest is started."""

import ast
import dataclasses
import multiprocessing
import sys
import threading
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parent / "lab"))

from host import checkout, parts, results, runner, vm
from host.checkout import LabError, Revision
from host.parts import Part

LAB = Path(__file__).parent / "lab"
CLEAN = Revision("a" * 40, dirty=False)
PASSED = results.Result("one", "bookworm", CLEAN.commit, False, True, 90, "1 passed")
ONE, TWO = (Part(name, 1, "", (f"test_{name}.py",)) for name in ("one", "two"))


def defined_tests(path):
    """Yield each test's name and whether it has parameters. The lab's modules import only in the guest."""
    definitions = {
        node.name: (node, " ".join(map(ast.unparse, node.decorator_list)))
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
    }
    fixtures_with_parameters = {name for name, (_, marks) in definitions.items() if "params=" in marks}
    for name, (node, marks) in definitions.items():
        if name.lower().startswith("test"):
            arguments = {child.arg for child in ast.walk(node) if isinstance(child, ast.arg)}
            yield name, "parametrize" in marks or bool(arguments & fixtures_with_parameters)


def lab_test_ids():
    """Return every test, with the parameters that the parts name. The guest checks all the others."""
    patterns = [pattern.partition("[") for part in parts.PARTS for pattern in part.tests if "[" in pattern]
    test_ids = []
    for path in sorted(LAB.rglob("*.py")):
        for name, has_parameters in defined_tests(path):
            test_id = f"{path.relative_to(LAB)}::{name}"
            named = [f"{test_id}[{rest}" for start, _, rest in patterns if parts.matches(start, test_id)]
            test_ids += named if has_parameters and named else [test_id]
    return test_ids


def test_every_lab_test_is_in_exactly_one_part():
    assert list(filter(None, map(parts.membership_problem, lab_test_ids()))) == []


def test_every_pattern_covers_a_test():
    test_ids = lab_test_ids()
    patterns = [pattern for part in parts.PARTS for pattern in (*part.patterns, *part.without)]
    unused = [pattern for pattern in patterns if not any(parts.matches(pattern, name) for name in test_ids)]
    assert unused == []


def test_parts_have_their_own_names_and_fit_the_limit():
    assert len({part.name for part in parts.PARTS}) == len(parts.PARTS)
    assert max(part.minutes for part in parts.PARTS) <= parts.MAX_MINUTES


def test_a_test_in_no_part_in_two_or_without_its_agents_is_a_problem():
    twin = dataclasses.replace(ONE, name="twin")
    assert parts.membership_problem("test_one.py::test_a", parts=[ONE, TWO]) is None
    assert "no part" in parts.membership_problem("test_new.py::test_a", parts=[ONE, TWO])
    assert "one, twin" in parts.membership_problem("test_one.py::test_a", parts=[ONE, twin])
    assert "agents" in parts.membership_problem("test_one.py::test_a", needs_agents=True, parts=[ONE])


def test_a_pattern_selects_by_file_name_or_parameter():
    part = Part("p", 1, "", ("a.py", "b.py::*[file]"), without=("a.py::test_long*",), second_boot="c.py")
    inside = ["a.py::test_x", "a.py::test_x[1]", "b.py::test_x[file]", "c.py::test_x"]
    outside = ["a.py::test_long[1]", "b.py::test_x[ebpf]", "b.py::test_f", "data.py::test_x"]
    assert [name for name in inside + outside if part.has(name)] == inside
    assert part.first_boot_files == ["a.py", "b.py"]


def test_parts_are_selected_by_name():
    assert parts.select([]) == list(parts.PARTS)
    assert [part.name for part in parts.select(["upgrade", "package", "upgrade"])] == ["upgrade", "package"]
    with pytest.raises(LabError, match="no part named pakage"):
        parts.select(["upgrade", "pakage"])


@pytest.mark.parametrize(
    "change", [{"part": "two"}, {"suite": "trixie"}, {"commit": "b" * 40}, {"dirty": True}, {"passed": False}]
)
def test_only_a_clean_pass_of_this_part_suite_and_commit_is_reused(change):
    assert results.earlier_pass([PASSED], "one", "bookworm", CLEAN) == PASSED
    assert results.earlier_pass([dataclasses.replace(PASSED, **change)], "one", "bookworm", CLEAN) is None


def test_a_dirty_tree_or_a_later_failure_sets_a_pass_aside():
    failed = dataclasses.replace(PASSED, passed=False)
    assert results.earlier_pass([PASSED], "one", "bookworm", CLEAN._replace(dirty=True)) is None
    assert results.earlier_pass([PASSED, failed], "one", "bookworm", CLEAN) is None
    assert results.earlier_pass([failed, PASSED], "one", "bookworm", CLEAN) == PASSED


def test_an_edited_or_new_file_makes_the_tree_dirty_and_an_ignored_one_does_not(tmp_path):
    (tmp_path / ".gitignore").write_text("ignored\n")
    identity = ["-c", "user.name=Sam", "-c", "user.email=sam@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Start"]):
        checkout.git(*command, folder=tmp_path)
    (tmp_path / "ignored").touch()
    assert not checkout.current_revision(tmp_path).dirty
    (tmp_path / "new").touch()
    assert checkout.current_revision(tmp_path).dirty
    (tmp_path / "new").unlink()
    (tmp_path / ".gitignore").write_text("ignored\nmore\n")
    assert checkout.current_revision(tmp_path).dirty


def test_the_summary_has_the_latest_result_and_marks_a_dirty_tree_and_a_long_part(tmp_path):
    results.record(tmp_path, PASSED)
    results.record(tmp_path, dataclasses.replace(PASSED, dirty=True, passed=False, seconds=1260))
    _, row = (tmp_path / "summary.txt").read_text().splitlines()
    assert row.split()[:5] == ["one", "bookworm", "FAILED", "aaaaaaa-dirty", "21.0"]
    assert "over 20 minutes" in row


def test_a_line_cut_short_loses_no_other_result(tmp_path):
    (tmp_path / "results.jsonl").write_text('{"part": "on')
    results.record(tmp_path, PASSED)
    assert results.read(tmp_path) == [PASSED]


def test_processes_that_record_at_once_lose_no_line(tmp_path):
    def record_many(writer):
        for number in range(20):
            results.record(tmp_path, dataclasses.replace(PASSED, part=f"{writer}-{number}"))

    context = multiprocessing.get_context("fork")
    writers = [context.Process(target=record_many, args=[name]) for name in "abc"]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert len(results.read(tmp_path)) == 60
    assert len((tmp_path / "summary.txt").read_text().splitlines()) == 61


def write_report(path, *outcomes):
    cases = "".join(f"<testcase><{outcome}/></testcase>" for outcome in outcomes)
    path.write_text(f"<testsuites><testsuite>{cases}</testsuite></testsuites>")


@pytest.mark.parametrize(
    ("outcomes", "status", "boots", "passes"),
    [
        (["system-out", "skipped"], 0, 1, True),
        ([], 0, 1, False),
        (["skipped"], 0, 1, False),
        (["system-out", "failure"], 0, 1, False),
        (["system-out", "error"], 0, 1, False),
        (["system-out"], 2, 1, False),
        (["system-out"], 0, 2, False),
    ],
)
def test_a_part_passes_only_if_every_boot_passed_a_test(outcomes, status, boots, passes, tmp_path):
    write_report(tmp_path / "first.xml", *outcomes)
    assert runner.judge(tmp_path, status, boots=boots)[0] is passes


@pytest.fixture
def guests(monkeypatch):
    """Stand in for QEMU. `started` lists the guests, and `actions` has what a part's guest does first."""

    class Guests:
        def __init__(self):
            self.started, self.actions = [], {}

        def run(self, suite, share, _commands, **_options):
            self.started.append((share.name, suite))
            self.actions.pop(share.name, lambda: None)()
            write_report(share / "first.xml", "system-out")
            return 0

    fake = Guests()
    monkeypatch.setattr(vm, "run", fake.run)
    monkeypatch.setattr(vm, "stopping", threading.Event())
    monkeypatch.setattr(vm, "copy_checkout", lambda _share: None)
    monkeypatch.setattr(vm, "build_images", lambda _suite, **_options: None)
    monkeypatch.setattr(runner, "current_revision", lambda: CLEAN)
    return fake


def raises(error):
    def action():
        raise error

    return action


def test_a_second_run_repeats_only_what_failed_and_rerun_repeats_all(guests, tmp_path):
    guests.actions["one"] = raises(LabError("the guest did not finish its job"))
    assert runner.run_parts([ONE, TWO], ["bookworm"], output=tmp_path) == 1
    assert runner.run_parts([ONE, TWO], ["bookworm"], output=tmp_path) == 0
    assert runner.run_parts([ONE, TWO], ["bookworm"], output=tmp_path, rerun=True) == 0
    assert [name for name, _ in guests.started] == ["one", "two", "one", "one", "two"]


def test_a_part_is_left_out_only_on_a_suite_that_cannot_run_it(guests, tmp_path, capsys):
    selected = parts.select(["gate-gemini", "gate-hook"])
    assert runner.run_parts(selected, ["bookworm", "trixie"], output=tmp_path) == 0
    assert guests.started == [("gate-hook", "bookworm"), ("gate-gemini", "trixie"), ("gate-hook", "trixie")]
    assert "gate-gemini on bookworm: left out" in capsys.readouterr().out


def test_a_run_with_every_part_left_out_does_not_pass(guests, tmp_path):
    selected = parts.select(["gate-gemini"])
    with pytest.raises(LabError, match="choose another SUITE"):
        runner.run_parts(selected, ["bookworm"], output=tmp_path)
    assert runner.run_parts(selected, ["trixie"], output=tmp_path) == 0


def test_an_interrupted_run_goes_on_from_the_part_that_it_was_in(guests, tmp_path):
    guests.actions["two"] = raises(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        runner.run_parts([ONE, TWO], ["bookworm"], output=tmp_path)
    assert [result.part for result in results.read(tmp_path)] == ["one"]
    vm.stopping.clear()
    assert runner.run_parts([ONE, TWO], ["bookworm"], output=tmp_path) == 0
    assert [name for name, _ in guests.started] == ["one", "two", "two"]


def test_two_jobs_run_at_once_in_folders_of_their_own(guests, tmp_path):
    both_started = threading.Barrier(2, timeout=10)
    guests.actions = {"one": both_started.wait, "two": both_started.wait}
    assert runner.run_parts([ONE, TWO], ["bookworm", "trixie"], jobs=2, output=tmp_path) == 0
    assert len(list(tmp_path.glob("*/*/first.xml"))) == len(results.read(tmp_path)) == 4


def test_two_runs_of_one_part_take_turns_and_the_second_reuses_the_pass(guests, tmp_path):
    assert runner.run_parts([ONE, ONE], ["bookworm"], jobs=2, output=tmp_path) == 0
    assert guests.started == [("one", "bookworm")]


def test_a_commit_made_while_the_checkout_is_copied_marks_the_result_dirty(guests, monkeypatch, tmp_path):
    revisions = iter([CLEAN, Revision("b" * 40, dirty=False)])
    monkeypatch.setattr(runner, "current_revision", lambda: next(revisions))
    assert runner.run_part(ONE, "bookworm", output=tmp_path).dirty
