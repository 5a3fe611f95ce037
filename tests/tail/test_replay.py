"""Finished logs through `tail -`: it must find what `correlate` finds."""

import gzip
import json

import pytest

from support import cli
from support.auditlog import HOME, Log
from support.story import Story, launch
from support.tailing import gist

KEY = f"{HOME}/.ssh/id_ed25519"


def replay(log, *options):
    data = log if isinstance(log, bytes) else log.text.encode()
    return cli.spawn("tail", "-", *options, input=data)


def findings(result):
    assert result.status == 0, result.err
    return [line for line in result.lines if line["type"] == "finding"]


def thieving(folder, **options):
    story = Story(folder, **options)
    with story.script() as script:
        script.read(KEY)
        script.connect(("192.0.2.80", 8080))
    return story


@pytest.mark.parametrize("name", ["theft", "harmless"])
@pytest.mark.parametrize(
    "options", [[], ["--manifest", cli.SAMPLES / "manifest.yaml"]], ids=["bare", "manifest"]
)
def test_the_samples_give_what_correlate_gives(name, options):
    folder = cli.SAMPLES / name
    records = gzip.decompress((folder / "audit.log.gz").read_bytes())
    after = cli.run("correlate", folder, folder / "audit.log.gz", *options, "--format", "json").json
    assert gist(findings(replay(records, "--session", folder, *options, "--format", "json"))) == gist(
        after["findings"]
    )
    assert name == "harmless" or after["findings"]


@pytest.mark.parametrize("name", ["theft", "harmless"])
def test_the_samples_events_go_to_the_same_calls(name):
    folder = cli.SAMPLES / name
    live = replay(
        gzip.decompress((folder / "audit.log.gz").read_bytes()), "--session", folder, "--format", "events"
    )
    after = cli.run("correlate", folder, folder / "audit.log.gz", "--format", "events")
    assert len(after.lines) > 2000
    assert sorted(live.out.splitlines()) == sorted(after.out.splitlines())


def test_each_tree_under_a_profile_is_a_session_and_an_orphan_stays_in_its_own():
    log = Log(forks=True)
    first, second, outsider = launch(log), launch(log), launch(log, "other")
    middle = first.fork()
    orphan = middle.fork()
    middle.exit()
    first.exit()
    orphan.ppid = 1
    log.wait(120)
    own, others, unseen = orphan.read(KEY), second.read("/srv/app/x"), outsider.read(KEY)
    sessions = {
        each["id"]: each["session"] for each in replay(log, "--profile", "skill", "--format", "events").lines
    }
    assert sessions[own] == sessions[first.exec_id] != sessions[others] == sessions[second.exec_id]
    assert unseen not in sessions


def test_a_tree_is_held_to_its_manifest(tmp_path):
    (tmp_path / "m.yaml").write_text('name: skill\ncapabilities: {filesystem: {read: ["./docs/**"]}}\n')
    log = Log(forks=True)
    process = launch(log)
    process.read("/srv/app/docs/a.md")
    process.read("/srv/data/b.md")
    found = findings(
        replay(log, "--manifest", tmp_path / "m.yaml", "--binary", "/usr/bin/python3", "--format", "json")
    )
    assert {each["resource"] for each in found} == {"/srv/data/b.md"}


def test_pid_watches_one_tree():
    log = Log(forks=True)
    watched, other = launch(log, "unconfined"), launch(log, "unconfined", ses=8)
    seen, unseen = watched.run("cat").read(KEY), other.read(KEY)
    ids = {each["id"] for each in replay(log, "--pid", watched.pid, "--format", "events").lines}
    assert (seen in ids, unseen in ids) == (True, False)


def test_an_input_that_never_shows_the_target_is_not_a_clean_result(tmp_path):
    story, other = thieving(tmp_path), Log()
    other.process().read("/etc/hosts")
    other.wait(60)
    other.process().read("/etc/hosts")
    result = replay(other, "--session", story.save()[0], "--format", "json")
    assert result.status == 3
    assert [line["kind"] for line in result.lines] == ["unseen-session"]


def test_input_that_is_no_log_is_not_a_clean_result():
    packed = (cli.SAMPLES / "theft/audit.log.gz").read_bytes()
    for data, said in ((packed, "is compressed"), (b"hello\n", "has no audit records"), (b"", "is empty")):
        result = replay(data, "--fail-on", "high")
        assert (result.status, said in result.err) == (2, True), result.err


def test_fail_on_suppressions_and_ocsf(tmp_path):
    story = thieving(tmp_path)
    session = ["--session", story.save()[0]]
    assert replay(story.log, *session, "--fail-on", "critical").status == 1
    (tmp_path / "s.yaml").write_text(
        "schema: 1\nsuppress: [{rule: secret-then-connection, reason: a drill, expires: 2099-01-01}]\n"
    )
    quiet = replay(
        story.log,
        *session,
        "--suppress",
        tmp_path / "s.yaml",
        "--fail-on",
        "critical",
        "--ocsf-file",
        tmp_path / "o",
    )
    assert (quiet.status, "CRITICAL" in quiet.out, "HIGH" in quiet.out) == (0, False, True), quiet.err
    stored = [json.loads(line) for line in (tmp_path / "o").read_text().splitlines()]
    assert {each["severity"]: each["status_id"] for each in stored}["Critical"] == 3
    # The suppressed match is apart from the act's others.
    assert len(replay(story.log, *session, "--format", "ocsf").lines) == len(stored) - 1


@pytest.mark.parametrize("form", ["text", "json", "events", "ocsf"])
def test_secrets_are_masked_and_escapes_stay_text(tmp_path, form):
    token = "ghp_" + "a1B2" * 9
    story = Story(tmp_path)
    with story.bash(f"TOKEN={token} ./go") as shell:
        shell.run("curl", "-H", f"Authorization: Bearer {token}").read(f"{HOME}/.ssh/\x1b[2J\nid")
    options = ["--session", story.save()[0], "--format", form]
    shown = replay(story.log, *options, "--record", tmp_path / "kept").out
    assert ".ssh/" in shown and token not in shown and "\x1b" not in shown
    assert token not in next((tmp_path / "kept").glob("*/0001.jsonl")).read_text()
    assert token in replay(story.log, *options, "--no-mask").out


def test_missing_serials_and_junk_are_gaps_with_counts(tmp_path):
    story = thieving(tmp_path)
    story.log.serial += 40
    story.log.lines.append("this is no record")
    story.agent.read("/etc/hosts")
    result = replay(story.log, "--session", story.save()[0], "--format", "json")
    assert {(each["kind"], each["count"]) for each in result.lines if each["type"] == "gap"} == {
        ("lost", 40),
        ("unreadable", 1),
    }


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["x.log", "--source", "netlink"], "reads no LOG"),
        (["-", "--state", "s"], "cannot be read again"),
        (["--save", "f"], "is for --source ebpf"),
        (["--key", "k"], "add --record"),
        (["-", "--record", "r", "--record-max-size", "lots"], "like 500M"),
        (["-", "--record", "r", "--record-max-age", "9"], "like 12h"),
        (["-", "--record", "/dev/null/r"], "cannot record here"),
        (["missing.log"], "missing.log: cannot read"),
        (["-", "--manifest", "missing.yaml"], "missing.yaml: cannot read"),
        ([cli.SAMPLES / "theft/audit.log.gz"], "is compressed"),
    ],
)
def test_bad_usage_says_how_to_mend_it(options, said, tmp_path):
    result = cli.spawn("tail", *options, cwd=tmp_path, input=b"")
    assert (result.status, said in result.err, "Traceback" in result.err) == (2, True, False), result.err
