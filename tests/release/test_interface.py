"""What was written against a release keeps working. Additions are allowed."""

import asyncio
import json
import math

import pytest
import yaml
from release import corrections, harness, internals

import fencekernel

LISTED = [
    pytest.param(folder, name, entry, id=f"{folder.name}-{name}")
    for folder in harness.RELEASES
    for name, entry in yaml.safe_load((folder / "written/commands.yaml").read_text()).items()
]


@pytest.fixture
def interface(release):
    return json.loads((release / "interface.json").read_text())


@pytest.fixture
def make_guard(release, tmp_path):
    places = {"workspace": "/srv/widget", "home": "/home/agent", "state_dir": tmp_path}
    return lambda **options: fencekernel.Guard(release / "written/manifest.yaml", **places, **options)


@pytest.mark.parametrize(("folder", "name", "entry"), LISTED)
def test_a_command_keeps_its_exit_status_and_its_json(folder, name, entry, tmp_path):
    expected = json.loads((folder / f"outputs/{name}.json").read_text())
    actual = harness.run_listed(entry, folder, tmp_path)
    if folder.name == "0.1.0":
        expected = corrections.corrected(name, expected, actual)
    assert harness.differences(expected, actual) == []
    assert bool(actual["output"]) == bool(expected["output"])


def accepts_as_much(old, new):
    def limits(parameter):
        low, high = parameter.get("range", (None, None))
        return -math.inf if low is None else low, math.inf if high is None else high

    return (
        (new["values"], new.get("default")) == (old["values"], old.get("default"))
        and ("required" in old or "required" not in new)
        and ("multiple" in new or "multiple" not in old)
        and ("choices" not in new or ("choices" in old and set(old["choices"]) <= set(new["choices"])))
        and limits(new)[0] <= limits(old)[0]
        and limits(new)[1] >= limits(old)[1]
    )


def test_commands_keep_their_arguments_and_flags(interface):
    commands, problems = harness.describe_commands(), []
    assert interface["commands"].keys() - commands.keys() == set()
    for name, before in interface["commands"].items():
        old, new = (
            dict(enumerate(command["arguments"])) | command["flags"] for command in (before, commands[name])
        )
        for key in old:
            if key not in new or not accepts_as_much(old[key], new[key]):
                problems.append(f"{name} {key}: was {old[key]}, and is {new.get(key)}")
        problems += [f"{name} now requires {key}" for key in new.keys() - old if "required" in new[key]]
    assert problems == []


def test_rules_can_use_every_field_factor_and_category(interface, tmp_path):
    names = interface["rules"]
    rules = [
        {
            "title": category,
            "logsource": {"product": "fencekernel", "category": category},
            "detection": {"all": dict.fromkeys(names["fields"], "x*"), "condition": "all"},
            "level": "low",
            "factors": names["factors"],
        }
        for category in names["categories"]
    ]
    (tmp_path / "all.yml").write_text(yaml.safe_dump_all(rules))
    done = harness.run_in_process("rules", "check", "all.yml", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


def test_doctor_keeps_its_keys(interface, tmp_path):
    done = harness.run("doctor", "--format", "json", cwd=tmp_path)
    report = json.loads(done.stdout)
    assert (report["schema"], done.returncode) == (1, 0 if report["ok"] else 1)
    assert {"apparmor", "auditd", "bcc", "kernel-headers", "service"} <= {
        check["name"] for check in report["checks"]
    }
    for check in report["checks"]:
        assert set(interface["doctor_check_keys"]) <= check.keys()
        assert check["status"] in ("ok", "unknown", "warning", "problem")


def test_a_runs_report_keeps_its_keys(interface):
    assert harness.differences(interface["run_report"], internals.run_report()) == []


def test_a_detonations_rules_keep_their_names(interface):
    assert harness.differences(interface["detonation_rules"], internals.detonation_rules()) == []


def test_the_python_api_keeps_its_names_and_signatures(interface):
    assert set(interface["python"]["names"]) <= set(fencekernel.__all__)
    assert isinstance(fencekernel.__version__, str)
    for name, old in interface["python"]["signatures"].items():
        new = harness.describe_signature(name)
        positional = [parameter for parameter in old if parameter["kind"] == "POSITIONAL_OR_KEYWORD"]
        assert new[: len(positional)] == positional, name
        assert [parameter for parameter in old if parameter not in new] == [], name
        added = [parameter for parameter in new if parameter not in old]
        assert all("default" in parameter or "VAR_" in parameter["kind"] for parameter in added), name


def test_a_verdict_is_a_pair_that_is_true_only_when_allowed():
    answer, reason = verdict = fencekernel.Verdict("ask", "why")
    assert (answer, reason, verdict.answer, verdict.reason) == ("ask", "why", "ask", "why")
    assert (verdict.allowed, bool(verdict)) == (False, False)
    assert fencekernel.Verdict("allow").allowed is bool(fencekernel.Verdict("allow")) is True


def test_guard_checks_and_records(make_guard, tmp_path):
    guard = make_guard(session="mine")
    verdicts = [
        guard.check("read", "/srv/widget/README.md"),
        guard.check("write", "/srv/widget/README.md"),
        guard.check("read", "/home/agent/.aws/credentials"),
        guard.check("exec", ["cat", "/srv/widget/README.md"]),
        guard.check(action="connect", target="https://example.net/"),
    ]
    assert [verdict.answer for verdict in verdicts] == ["allow", "ask", "deny", "allow", "ask"]
    with pytest.raises(ValueError):
        guard.check("delete", "/srv/widget/README.md")
    guard.close()
    assert guard.recording == str(tmp_path / "mine")
    records = harness.json_lines((tmp_path / "mine/0001.jsonl").read_text())
    assert [record["type"] for record in records] == ["recording", "session", *["call"] * 5, "seal"]


def test_guard_takes_ask_observe_and_trust(make_guard):
    secret = "/home/agent/.aws/credentials"
    asking = make_guard(ask=lambda reason: isinstance(reason, str))
    assert asking.check("write", "/srv/widget/README.md").allowed
    assert not asking.check("read", secret).allowed
    assert make_guard(observe=True).check("read", secret).allowed
    assert make_guard(trust=True).check("read", secret).allowed


def test_a_guarded_tool_runs_only_if_it_is_allowed(make_guard):
    guard = make_guard()

    @guard.tool(read="source", write=["target"])
    def copy(source, target):
        return target

    @guard.tool(connect="url")
    async def fetch(url):
        return url

    assert copy("/srv/widget/a", target="/srv/widget/out/a") == "/srv/widget/out/a"
    assert asyncio.run(fetch("https://example.com/")) == "https://example.com/"
    with pytest.raises(fencekernel.RefusedError) as caught:
        copy("/home/agent/.ssh/id_ed25519", "/srv/widget/out/a")
    assert isinstance(caught.value, PermissionError)
    assert (caught.value.verdict.answer, str(caught.value)) == ("deny", caught.value.verdict.reason)
