import gzip
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fencekernel.evidence import keys, verify
from fencekernel.evidence.capabilities import Capability, generalise
from fencekernel.evidence.chain import folder_name
from support import cli
from support.auditlog import Log
from support.story import launch
from support.tailing import Tail, wait_until

RECORDED, PUBLIC = cli.SAMPLES / "recorded", cli.SAMPLES / "recorded.pub"


@pytest.fixture
def part(tmp_path):
    shutil.copytree(RECORDED / "theft", tmp_path / "theft")
    return tmp_path / "theft/0001.jsonl"


@pytest.fixture
def key(tmp_path):
    assert cli.run("evidence", "keygen", tmp_path / "key").status == 0
    return tmp_path / "key"


def check(name, public=PUBLIC, *options):
    result = cli.run("evidence", "verify", name, "--key", public, "--format", "json", *options)
    return result.status, result.json["status"]


def rechained(lines):
    """What someone who can write the file, and knows the format, would do after a change."""
    previous, result = "0" * 64, []
    for seq, line in enumerate(lines):
        body = line[line.index(b'", ') + 3 : line.rindex(b', "hash"')]
        text = b'{"seq": %d, "prev": "%s", %s' % (seq, previous.encode(), body)
        previous = hashlib.sha256(text).hexdigest()
        result.append(b'%s, "hash": "%s"}\n' % (text, previous.encode()))
    return result


def hidden(lines):
    return [line.replace(b".ssh/id_ed25519", b"notes.txt") for line in lines]


def up_to_first_seal(lines):
    return lines[: next(index for index, line in enumerate(lines) if b'"type": "seal"' in line) + 1]


CHANGES = {
    "nothing": (rechained, (0, "intact")),
    "an edit": (hidden, (1, "edited")),
    "an edit with a new chain": (lambda lines: rechained(hidden(lines)), (1, "edited")),
    "a new chain with no signatures": (
        lambda lines: rechained([line.replace(b'"key"', b'"x"') for line in hidden(lines)]),
        (1, "unsigned"),
    ),
    "a swap": (lambda lines: [*lines[:5], lines[9], *lines[6:9], lines[5], *lines[10:]], (1, "reordered")),
    "a repeat": (lambda lines: lines[:9] + lines[8:], (1, "reordered")),
    "a hole": (lambda lines: lines[:9] + lines[12:], (1, "cut")),
    "no start": (lambda lines: lines[3:], (1, "cut")),
    "no end": (lambda lines: lines[:-1], (1, "cut")),
    "a cut at a seal": (up_to_first_seal, (1, "cut")),
    "a cut like a torn write": (lambda lines: [*lines[:-2], lines[-2][:50]], (1, "cut")),
    "a seal made to look the last": (
        lambda lines: rechained(
            [
                each.replace(b'==", "hash"', b'==","ending":"ended", "hash"')
                for each in up_to_first_seal(lines)
            ]
        ),
        (1, "edited"),
    ),
    "an addition": (lambda lines: rechained([*lines, lines[5]]), (1, "edited")),
}


@pytest.mark.parametrize("name", CHANGES)
def test_verify_names_what_was_done(part, name):
    change, expected = CHANGES[name]
    part.write_bytes(b"".join(change(part.read_bytes().splitlines(keepends=True))))
    assert check(part) == expected
    assert (
        "evidence" in {gap["kind"] for gap in cli.run("report", part, "--format", "json").json["gaps"]}
    ) == (expected[1] in ("cut", "reordered") or name in ("an edit", "an addition"))


@pytest.mark.parametrize("is_edited_too", [False, True])
def test_changed_line_ends_are_named_but_excuse_no_edit(part, is_edited_too):
    text = part.read_bytes().replace(b"\n", b"\r\n")
    part.write_bytes(text.replace(b'"type"', b'"kind"', 1) if is_edited_too else text)
    result = cli.run("evidence", "verify", part, "--key", PUBLIC, "--format", "json")
    assert (result.status, "CRLF" in json.dumps(result.json)) == (1, not is_edited_too)


def test_a_forged_sign_of_a_crash_does_not_excuse_a_cut(part):
    lines = up_to_first_seal(part.read_bytes().splitlines(keepends=True))
    part.write_bytes(b"".join(lines))
    part.with_suffix(".open").write_text(
        json.dumps({"type": "open", "seq": 0, "head": json.loads(lines[0])["hash"]})
    )
    assert check(part) == (1, "cut")
    part.with_suffix(".open").write_bytes(lines[-1])
    assert check(part) == (1, "cut")


def test_no_changed_byte_passes(part):
    whole, public = part.read_bytes(), keys.read_public_key(str(PUBLIC))

    @given(st.integers(0, len(whole) - 1), st.integers(1, 255))
    def changed(place, flip):
        part.write_bytes(whole[:place] + bytes([whole[place] ^ flip]) + whole[place + 1 :])
        assert verify.verify([part], public)[0].is_altered

    changed()


def test_another_key_proves_nothing(key):
    assert check(RECORDED, f"{key}.pub") == (1, "unsigned")


def test_a_crash_is_told_from_a_cut_and_parts_are_tied_together(tmp_path, key):
    log, path, kept, public = Log(forks=True), tmp_path / "a.log", tmp_path / "kept", f"{key}.pub"
    process = launch(log)
    log.save(path)
    options = [
        path,
        "--from-start",
        "--profile",
        "skill",
        "--state",
        tmp_path / "s",
        "--record",
        kept,
        "--key",
        key,
    ]
    with Tail(*options) as tail:
        tail.wait_for(lambda: "is pid" in tail.out)
        assert check(kept, public) == (3, "recording")
        assert cli.run("evidence", "sign", kept, "--key", key).status == 1
        tail.stop(signal.SIGKILL)
    (first,) = kept.glob("*/0001.jsonl")
    whole = first.read_bytes()
    first.write_bytes(whole + b'{"seq": 9, "pr')
    assert check(kept, public) == (3, "crashed")
    first.write_bytes(b"".join(whole.splitlines(keepends=True)[:-1]))
    assert check(kept, public) == (1, "cut")
    first.write_bytes(whole)
    process.read("/srv/app/later")
    log.save(path)
    with Tail(*options):
        pass
    parts = cli.run("evidence", "verify", kept, "--key", public, "--format", "json").json["parts"]
    assert [each["status"] for each in parts] == ["crashed", "intact"]
    first.unlink()
    assert "the part before this one is missing" in cli.run("report", kept).out
    assert check(kept, public) == (1, "cut")


def test_the_journal_shows_what_the_files_alone_cannot(part, tmp_path):
    last = json.loads(part.read_bytes().splitlines()[-1])

    def against(**changed):
        chain = json.loads(part.read_bytes().splitlines()[0]).get("chain", "")
        entry = {
            "SESSION": "theft",
            "CHAIN": chain,
            "PART": "1",
            "SEQ": str(last["seq"]),
            "HEAD": last["hash"],
        } | changed
        (tmp_path / "j").write_text(json.dumps({f"FENCEKERNEL_{key}": value for key, value in entry.items()}))
        return check(part, PUBLIC, "--journal", tmp_path / "j")[1]

    assert [against(), against(HEAD="0"), against(SEQ="999"), against(PART="2")] == [
        "intact",
        "edited",
        "cut",
        "cut",
    ]


def record(folder, log, *options):
    result = cli.spawn(
        "tail", "-", "--profile", "skill", "--record", folder, *options, input=log.text.encode()
    )
    assert result.status == 0, result.err
    return result


def test_one_sessions_files_cannot_stand_in_for_anothers(tmp_path):
    shutil.copytree(RECORDED, tmp_path / "kept", copy_function=shutil.copyfile)
    assert check(tmp_path / "kept") == (0, "intact")
    shutil.copyfile(RECORDED / "harmless/0001.jsonl", tmp_path / "kept/theft/0001.jsonl")
    assert check(tmp_path / "kept") == (1, "edited")


def test_logs_that_overlap_are_stored_once_though_their_times_go_back(tmp_path):
    log, texts = Log(forks=True), []
    process = launch(log)
    for _ in range(2):
        ids = [process.read(f"/srv/app/{number}") for number in range(1500)]
        log.wait(-5)
        ids.append(process.connect(("192.0.2.80", 80), result=-110))
        log.wait(9)
        texts.append(log.text)
    for text in (texts[0], texts[1], texts[0], texts[1]):
        cli.spawn("tail", "-", "--profile", "skill", "--record", tmp_path, input=text.encode())
    stored = [each["id"] for each in cli.run("report", tmp_path, "--format", "events").lines]
    assert len(stored) == len(set(stored)) == 3003 and set(ids) <= set(stored)


def test_signing_afterwards_says_so_and_never_covers_an_altered_recording(tmp_path, key):
    log, kept, public = Log(), tmp_path / "kept", f"{key}.pub"
    launch(log).read("/home/sam/.ssh/id_ed25519")
    assert "unsigned" in record(kept, log).err
    assert check(kept, public) == (1, "unsigned")
    assert cli.run("evidence", "sign", kept, "--key", key).status == 0
    result = cli.run("evidence", "verify", kept, "--key", public)
    assert (result.status, "signed only afterwards" in result.out) == (0, True)
    (part,) = kept.glob("*/*.jsonl")
    part.write_bytes(b"".join(rechained(hidden(part.read_bytes().splitlines(keepends=True)))))
    assert check(kept, public) == (1, "edited")
    assert cli.run("evidence", "sign", kept, "--key", key).status == 1


def test_keys_are_never_replaced_and_must_be_private(key, tmp_path):
    before = key.read_bytes()
    assert (cli.run("evidence", "keygen", key).status, key.read_bytes()) == (2, before)
    assert "public half" in cli.run("evidence", "verify", RECORDED, "--key", key).err
    assert "not an Ed25519 private" in cli.run("evidence", "sign", RECORDED, "--key", f"{key}.pub").err
    assert key.stat().st_mode & 0o777 == 0o600
    key.chmod(0o644)
    assert "chmod 600" in cli.spawn("tail", "-", "--record", tmp_path / "r", "--key", key, input=b"").err


@pytest.mark.parametrize("can_read", [True, False])
def test_an_agent_that_could_read_the_key_is_a_gap(tmp_path, key, can_read):
    log = Log()
    launch(log, uid=os.getuid() if can_read else os.getuid() + 1)
    assert ("can read the signing key" in record(tmp_path / "kept", log, "--key", key).out) == can_read


def test_old_sessions_give_way_and_nothing_else_is_touched(tmp_path):
    kept, log = tmp_path / "kept", Log()
    shutil.copytree(RECORDED, kept, copy_function=shutil.copyfile)
    (kept / "mine").mkdir()
    (kept / "mine/0001.jsonl").write_text("{}\n")
    for name in ("harmless", "mine"):
        os.utime(kept / name / "0001.jsonl", (time.time() - 3 * 86_400,) * 2)
    process = launch(log)
    record(kept, log, "--record-max-age", "2d")
    assert [(kept / name).exists() for name in ("harmless", "theft", "mine")] == [False, True, True]
    for number in range(6000):
        process.read(f"/srv/app/{number}")
    process.read("/home/sam/.ssh/id_ed25519")
    assert "deleted the oldest" in record(kept, log, "--record-max-size", "100K").out
    assert [(kept / name).exists() for name in ("theft", "mine")] == [False, True]
    assert sum(path.stat().st_size for path in kept.rglob("*.jsonl")) < 100 << 10
    report = cli.run("report", kept / f"skill-{process.pid}-1800000000", "--format", "json").json
    assert [each["rule"] for each in report["findings"]] == ["secret-read"]
    assert any(gap["count"] > 5000 and "--record-max-size" in gap["message"] for gap in report["gaps"])


def test_a_failed_write_spoils_nothing_and_is_counted_once_there_is_room(tmp_path, key):
    log, path, kept = Log(forks=True), tmp_path / "a.log", tmp_path / "kept"
    process = launch(log)
    log.save(path)
    with Tail(path, "--from-start", "--profile", "skill", "--record", kept, "--key", key) as tail:
        wait_until(lambda: "is pid" in tail.out)
        limit = ["prlimit", f"--pid={tail.process.pid}"]
        subprocess.run([*limit, "--fsize=6000:unlimited"], check=True)
        for number in range(100):
            process.read(f"/srv/app/{number}")
        log.save(path)
        tail.wait_for(lambda: "cannot store evidence: file too large" in tail.err)
        subprocess.run([*limit, "--fsize=unlimited"], check=True)
        process.read("/srv/app/last")
        log.save(path)
        assert tail.stop() == 1
    assert check(kept, f"{key}.pub") == (0, "intact")
    report = cli.run("report", kept, "--format", "json").json
    (missed,) = [gap["count"] for gap in report["gaps"] if "not stored" in gap["message"]]
    assert missed + report["sessions"][0]["events"] == 102


@pytest.fixture(scope="module")
def replayed(tmp_path_factory):
    kept, sample = tmp_path_factory.mktemp("kept"), cli.SAMPLES / "theft"
    records = gzip.decompress((sample / "audit.log.gz").read_bytes())
    # Live, nothing shows that the session is over by the time the recording's rules are removed.
    records = records[: records.rindex(b"\n", 0, records.index(b" op=remove_rule")) + 1]
    for _ in range(2):
        assert (
            cli.spawn(
                "tail", "-", "--session", sample / "claude.jsonl", "--record", kept, input=records
            ).status
            == 0
        )
    return kept


@pytest.mark.parametrize("form", ["text", "json", "events", "sarif", "html", "markdown", "ocsf"])
def test_a_stored_session_reads_as_correlates_report_in_every_format(replayed, form):
    sample, options = cli.SAMPLES / "theft", ["--format", form, "--timeline"]
    after = cli.run("correlate", sample / "claude.jsonl", sample / "audit.log.gz", *options)
    stored = cli.run("report", replayed, *options)
    # Live, the agent is known before it has carried out any call. The page's packed events lack raw records.
    expected = after.out.replace(" and it carried out 4 of the calls", "")
    assert re.sub(r"H4sI[\w+/=]+", "", stored.out) == re.sub(r"H4sI[\w+/=]+", "", expected)


def test_diff_shows_what_one_run_used_and_the_other_did_not():
    harmless, theft = RECORDED / "harmless", RECORDED / "theft"
    result = cli.run("diff", harmless, theft, "--format", "json", "--exit-code")
    added = {(each["action"], each["resource"], each["tool_call"]) for each in result.json["added"]}
    assert {("read", "~/.ssh/id_ed25519", "call1"), ("connect", "192.0.2.80:8080", "call1")} <= added
    assert (result.status, any("CHANGES.md" in each[1] for each in added)) == (1, False)
    assert "- read    ~/.ssh/id_ed25519" in cli.run("diff", theft, harmless).out
    assert cli.run("diff", theft, theft, "--exit-code").status == 0
    assert f"gap: {harmless}: the log has no connect record" in cli.run("diff", harmless, theft).err
    assert "name one of them" in cli.run("diff", RECORDED, theft).err


@pytest.mark.parametrize(
    ("one", "other", "alike"),
    [
        ("/proc/71/status", "/proc/4012/status", True),
        ("/tmp/tmpa1b2_3d4/x", "/tmp/tmpzzzzzzzz/x", True),
        ("/w/.git/objects/0a/" + "1f" * 19, "/w/.git/objects/ff/" + "2e" * 19, True),
        ("/tmp/claude-0a1b-cwd", "/tmp/claude-ffff-cwd", True),
        ("/h/.ssh/id_rsa", "/h/.ssh/id_ed25519", False),
        ("/usr/bin/python3.11", "/usr/bin/python3.13", False),
    ],
)
def test_diff_passes_over_what_differs_in_every_run(one, other, alike):
    assert (
        generalise(Capability("read", one), "/w", "/h") == generalise(Capability("read", other), "/w", "/h")
    ) == alike


@given(st.text())
def test_a_sessions_id_never_leads_out_of_the_folder(session):
    name = folder_name(session)
    assert "/" not in name and name[0] != "." and len(name.encode()) < 200


def test_what_is_no_recording_or_a_later_one_is_refused(part, tmp_path):
    assert "holds no recorded session" in cli.run("report", cli.SAMPLES / "theft").err
    lines = part.read_bytes().replace(b'"schema": 1', b'"schema": 2').splitlines(keepends=True)
    part.write_bytes(b"".join(rechained(lines)))
    result = cli.run("report", part)
    assert (result.status, "0001.jsonl:1: " in result.err, "upgrade" in result.err) == (2, True, True)
