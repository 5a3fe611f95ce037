"""The Python API: the manual's examples, and agreement with the commands."""

import doctest
import re
import shutil
import subprocess
import sys

import pytest

import fencekernel
from support import cli

MANIFEST = cli.SAMPLES / "manifest.yaml"
SESSION, LOG = cli.SAMPLES / "theft/claude.jsonl", cli.SAMPLES / "theft/audit.log.gz"
PAGE = cli.CHECKOUT / "docs/api.md"


def test_the_manuals_examples_run(monkeypatch):
    monkeypatch.chdir(cli.CHECKOUT)
    failed, tried = doctest.testfile(str(PAGE), module_relative=False)
    assert (failed, tried > 15) == (0, True)


def test_each_public_name_exists_and_is_in_the_manual():
    for name in set(fencekernel.__all__) - {"__version__"}:
        assert getattr(fencekernel, name).__name__ == name
        assert re.search(rf"\b{name}\b", PAGE.read_text()), name
    with pytest.raises(AttributeError):
        fencekernel.SessionSummary  # noqa: B018


def test_importing_the_package_imports_nothing_else():
    code = "import sys, fencekernel; print([name for name in sys.modules if name.startswith('fence')])"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=cli.CHECKOUT) == b"['fencekernel']\n"


def test_a_report_equals_the_commands_json():
    seen = []
    report = fencekernel.correlate_session(SESSION, [LOG], MANIFEST, on_event=seen.append)
    assert (
        report.to_dict()
        == cli.run("correlate", SESSION, LOG, "--manifest", MANIFEST, "--format", "json").json
    )
    assert len(seen) == report.to_dict()["sessions"][0]["events"] == 1798
    assert (report.reaches("critical"), report.reaches(None)) == (True, False)
    with pytest.raises(ValueError, match="'HIGH' is not a severity; use one of: info, low"):
        report.reaches("HIGH")


def test_events_equal_the_commands_lines():
    events = [item for item in fencekernel.read_events(LOG) if isinstance(item, fencekernel.Event)]
    assert [event.to_dict() for event in events] == cli.run("events", LOG).lines


def test_a_profile_equals_the_commands_output(tmp_path):
    policy = fencekernel.compile_manifest(MANIFEST, workspace=tmp_path, home="/home/sam", binary="/bin/sh")
    options = ("--workspace", tmp_path, "--home", "/home/sam", "--binary", "/bin/sh")
    assert policy.to_apparmor() == cli.run("compile-apparmor", MANIFEST, *options).out
    assert "profile other " in policy.to_apparmor("other")


def test_a_decision_is_true_only_if_it_allows(tmp_path):
    policy = fencekernel.compile_manifest(MANIFEST, workspace=tmp_path, home="/home/sam")
    assert policy.decide("read", tmp_path / "a.txt")
    assert not policy.decide("read", "~/.ssh/id_rsa")
    with pytest.raises(ValueError, match="'delete' is not an action"):
        policy.decide("delete", "a.txt")


@pytest.mark.parametrize(
    ("trust", "codes"), [(False, ["untrusted-request", "over-broad"]), (True, ["over-broad"])]
)
def test_diagnostics_have_a_code_and_a_place(tmp_path, trust, codes):
    path = tmp_path / "a: b:7.yaml"
    path.write_text("name: a\ncapabilities:\n  network:\n    addresses: [192.0.2.1]\n    enabled: true\n")
    found = fencekernel.compile_manifest(path, workspace=tmp_path, trust=trust).diagnostics
    assert [diagnostic.code for diagnostic in found] == codes
    assert (found[-1].source, found[-1].line) == (str(path), 5)


def test_bad_input_raises_an_error_with_its_file_and_line(tmp_path):
    (tmp_path / "m.yaml").write_text("name: a\nruntime: [git]\n")
    with pytest.raises(fencekernel.InputError) as caught:
        fencekernel.compile_manifest(tmp_path / "m.yaml")
    assert (caught.value.source, caught.value.line) == (str(tmp_path / "m.yaml"), 2)
    with pytest.raises(fencekernel.InputError, match="cannot read"):
        fencekernel.read_events([tmp_path / "missing.log"])


def test_no_logs_at_all_is_an_error_and_not_an_empty_result():
    with pytest.raises(fencekernel.InputError, match="no log"):
        fencekernel.read_events([])
    with pytest.raises(fencekernel.InputError, match="no log"):
        fencekernel.correlate_session(SESSION, [])


def test_a_warning_reaches_the_caller_and_nothing_is_printed(tmp_path, capsys):
    path = tmp_path / "old.yaml"
    path.write_text("suppress:\n- {rule: secret-read, reason: known, expires: 2020-01-01}\n")
    with pytest.warns(UserWarning, match="expired"):
        report = fencekernel.correlate_session(SESSION, LOG, suppress=path)
    assert (report.suppressed, capsys.readouterr()) == ([], ("", ""))


def test_a_new_agent_is_one_python_file_and_its_data(tmp_path):
    for name in ("fencekernel", "rules", "profiles"):
        shutil.copytree(cli.CHECKOUT / name, tmp_path / name)
    agents, log = tmp_path / "fencekernel/agents", tmp_path / "home/.pilot/logs/one.jsonl"
    (agents / "pilot.yaml").write_text(
        "program: /pilot$\nwrapper: PILOT=1\nfolder: .pilot\nlog_folders: [logs]\n"
    )
    (agents / "pilot.hook.json").write_text(
        '{"settings_file": "hooks.json", "before": "beforeRun", "after": [], "refusal": {"stop": "$reason"},'
        ' "tools": {"shell": ["terminal"]}}'
    )
    (agents / "pilot.py").write_text(
        "from fencekernel.agents.logs.reader import LogReader\n"
        "from fencekernel.agents.tools import call_from_arguments\n"
        "class READER(LogReader):\n"
        "    agent = 'pilot'\n"
        "    recognises = staticmethod(lambda record: 'pilot' in record)\n"
        "    def feed(self, record):\n"
        "        self.add_call(self.session('s'), call_from_arguments('c', 'terminal', 5, record))\n"
    )
    log.parent.mkdir(parents=True)
    log.write_text('{"pilot": 1, "command": "ls"}\n')

    def run(*argv, **more):
        return cli.spawn(
            *argv, "--home", tmp_path / "home", env={"PYTHONPATH": str(tmp_path)}, cwd=tmp_path, **more
        )

    (session,) = run("sessions", "--format", "json").json["sessions"]
    assert (session["agent"], session["calls"][0]["commands"]) == ("pilot", ["ls"])
    assert run("hook", "install", "--manifest", MANIFEST).status == 0
    assert "beforeRun" in (tmp_path / "home/.pilot/hooks.json").read_text()
    asked = b'{"hook_event_name": "beforeRun", "tool_name": "terminal", "tool_input": {"command": "%s"}}'
    assert list(run("hook", "--manifest", MANIFEST, input=asked % b"wc ~/.ssh/id_rsa").json) == ["stop"]
    assert run("hook", "--manifest", MANIFEST, input=asked % b"wc -l").out == ""
