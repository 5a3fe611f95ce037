import json
import os
import shutil
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fencekernel.evidence.chain import Head, members_of
from fencekernel.evidence.index.feeder import IndexFeeder
from fencekernel.evidence.owners import share_recording
from fencekernel.evidence.recorder import UNLIMITED, Recorder
from support import cli, host
from support.auditlog import HOME, START, Log
from support.story import Story

KEY = f"{HOME}/.ssh/id_rsa"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return host.record(tmp_path_factory.mktemp("host")).parent


@pytest.fixture
def store(folder, tmp_path):
    return shutil.copytree(folder / "store", tmp_path / "store")


def search(*arguments):
    result = cli.run("search", *arguments, "--format", "json")
    assert result.status == 0, result.err
    return result.lines


def in_both(folder, *options):
    """Return the hits in the audit log, and check that the store has those that are an agent's."""
    logged = search(folder / "audit.log", "--session", folder / "logs", *options)
    assert search(folder / "store", *options) == [hit for hit in logged if "session" in hit]
    return logged


def test_a_hit_has_its_session_and_call_and_a_persons_has_neither(folder):
    hits = in_both(folder, "--path", "~/.ssh/id_*")
    assert [(hit.get("session"), hit.get("tool_call")) for hit in hits] == [
        ("11111111-aaaa", "call1"),
        (None, None),
    ]
    assert "no agent" in cli.run("search", folder / "audit.log", "--path", KEY).out


@pytest.mark.parametrize(
    ("options", "key", "expected"),
    [
        (["--path", "id_rsa"], "path", [KEY, KEY]),
        (["--path", f"{HOME}/.ssh/"], "path", [KEY, KEY]),
        (["--path", "/home/*/id_rsa"], "path", []),
        (["--path", "/home/**/id_rsa", "--program", "cat"], "path", [KEY]),
        (["--path", "out/app"], "target", ["/srv/app/out/app"]),
        (["--path", "id_rsa", "--access", "write"], "path", []),
        (["--address", "192.0.2.0/24"], "address", ["192.0.2.80:8080"]),
        (["--address", "192.0.2.80:443"], "address", []),
        (["--address", "192.0.2.8"], "address", []),
        (["--address", "2001:db8::/32"], "outcome", ["failed"]),
        (["--host", "example.com", "--program", "curl"], "kind", ["exec"]),
        (["--host", "ample.com"], "kind", []),
        (["--program", "python", "--kind", "connect", "--outcome", "ok"], "address", ["192.0.2.80:8080"]),
        (["--command", "cat .ssh"], "exe", ["/usr/bin/cat"]),
        (["--user", "1001", "--outcome", "denied"], "session", ["22222222-bbbb"] * 3),
        (["--user", "1000", "--outcome", "denied"], "session", []),
        (["--session", "1111", "--call", "call2", "--kind", "connect"], "address", ["198.51.100.9:443"]),
        (["--since", f"{START + 300:.0f}", "--kind", "rename"], "pid", [1012]),
        (["--until", f"{START + 300:.0f}", "--kind", "rename"], "pid", []),
    ],
)
def test_logs_and_the_store_answer_alike(folder, options, key, expected):
    assert [hit[key] for hit in in_both(folder, *options)] == expected


@settings(max_examples=25, deadline=None)
@given(
    st.lists(
        st.sampled_from(["/", "*", "**", "?", "home", ".ssh", "id_", "srv/app", "usr", "'", "%"]),
        min_size=1,
        max_size=5,
    )
)
def test_the_index_never_hides_a_path_that_a_glob_matches(folder, pieces):
    in_both(folder, "--path", "".join(pieces))


@pytest.mark.parametrize("options", [["--address", "not an address"], ["--path", ""], ["--since", "soon"]])
def test_a_bad_pattern_is_an_error(folder, options):
    assert cli.run("search", folder / "store", *options).status == 2


def test_a_log_that_could_not_have_the_hit_says_so(tmp_path):
    log = Log()
    log.process().run("ls").read("/etc/hosts")
    audit = log.save(tmp_path / "audit.log")
    assert cli.run("search", audit, "--address", "192.0.2.1").status == 3
    assert cli.run("search", audit, "--path", "x", "--since", f"{START + 9999:.0f}").status == 3
    assert cli.run("search", audit, "--path", "x").status == 0


def test_a_name_relative_to_an_open_folder_is_found_for_a_person_too(tmp_path):
    log = Log()
    grep = log.process().run("grep", "-r", "key")
    grep.read(f"{HOME}/.aws", flags=0x10000, result=3)
    grep.read("credentials", dirfd=3, result=4)
    (hit,) = search(log.save(tmp_path / "audit.log"), "--path", "~/.aws/credentials")
    assert hit["path_inferred"]


def test_events_selects_by_path_and_address(folder):
    assert len(cli.run("events", folder / "audit.log", "--path", "~/.ssh").lines) == 2
    assert len(cli.run("events", folder / "audit.log", "--address", "198.51.100.0/24").lines) == 1


def test_hostile_text_stays_text(tmp_path):
    story = Story(tmp_path)
    with story.script() as script:
        script.read("/srv/app/\x1b[31m\u202e ghp_" + "Zq7" * 12)
    text = cli.run("search", story.save()[1], "--kind", "open").out
    assert "\\x1b[31m" in text and not {"\x1b", "\u202e"} & set(text) and "Zq7Zq7" not in text


def _zero_the_middle(index):
    data = index.read_bytes()
    index.write_bytes(data[:4096] + bytes(len(data) - 4096))


def _set_version(index):
    with closing(sqlite3.connect(index)) as database:
        database.execute("PRAGMA user_version = 99")


@pytest.mark.parametrize(
    "damage",
    [
        os.unlink,
        lambda index: os.truncate(index, 9000),
        lambda index: index.write_text("junk" * 999),
        _zero_the_middle,
        _set_version,
    ],
)
def test_a_damaged_or_missing_index_is_rebuilt(store, damage):
    before = search(store)
    damage(store / ".index.sqlite")
    assert search(store) == before and len(before) > 20
    with closing(sqlite3.connect(store / ".index.sqlite")) as database:
        assert database.execute("SELECT count(*) FROM events").fetchone() == (len(before),)


def test_the_recorder_feeds_the_index_and_a_removed_session_leaves_no_trace(tmp_path):
    store = host.record(tmp_path)
    assert b"id_rsa" in (store / ".index.sqlite").read_bytes()
    shutil.rmtree(store / "11111111-aaaa")
    feeder = IndexFeeder(str(store))
    feeder.note(str(store / "11111111-aaaa"))
    feeder.finish()
    assert b"id_rsa" not in (store / ".index.sqlite").read_bytes()
    assert {hit["session"] for hit in search(store)} == {"22222222-bbbb"}


def test_a_recording_that_grows_is_read_on_from_a_torn_line(store):
    part = store / "11111111-aaaa/0001.jsonl"
    whole, expected = part.read_bytes(), search(store)
    part.with_suffix(".open").touch()
    part.write_bytes(whole[: len(whole) // 3])
    assert len(search(store)) < len(expected)
    with part.open("ab") as file:
        file.write(whole[len(whole) // 3 :])
    assert search(store) == expected


@pytest.mark.parametrize("command", [["search", "--path", KEY], ["digest", "--since", host.SINCE]])
def test_an_edit_after_indexing_is_noticed(store, command):
    assert cli.run(*command, store).status == 0
    part = store / "11111111-aaaa/0001.jsonl"
    times = part.stat()
    part.write_bytes(part.read_bytes().replace(b"id_rsa", b"id_rsb"))
    os.utime(part, ns=(times.st_atime_ns, times.st_mtime_ns))
    result = cli.run(*command, store)
    assert result.status == 1 and "evidence verify" in result.out + result.err


def test_two_users_sessions_with_one_id_stay_apart(tmp_path):
    for uid in (1000, 1001):
        log = Log()
        story = Story(tmp_path, log, parent=log.process(uid=uid))
        with story.script() as script:
            script.read(f"/srv/app/{uid}")
        assert story.correlate("--record", tmp_path / "store").status == 0
    assert len([path for path in (tmp_path / "store").iterdir() if path.is_dir()]) == 2
    digest = cli.run("digest", tmp_path / "store", "--since", host.SINCE, "--format", "json").json
    assert sorted(group["user"] for group in digest["activity"]) == ["uid 1000", "uid 1001"]


def test_a_folder_that_others_can_write_gets_no_index_and_no_link_is_followed(store, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (store / ".index.sqlite").unlink()
    (store / ".index.sqlite").symlink_to(tmp_path / "victim")
    assert search(store, "--path", KEY)
    store.chmod(0o777)
    assert search(store, "--path", KEY) and not (tmp_path / "victim").exists()
    assert list((tmp_path / "cache").rglob(".index.sqlite"))


def test_a_session_of_another_host_is_shared_with_nobody_here(store):
    share_recording(str(store / "11111111-aaaa"))
    assert (store / "11111111-aaaa").stat().st_mode & 0o077 == 0


def test_the_digest_fits_a_screen_and_has_each_part(folder):
    text = cli.run("digest", folder / "store", "--since", host.SINCE).out
    assert len(text.splitlines()) <= 24
    for expected in (
        "uid 1000 ran claude-code in /srv/app: 1 session, 2 calls",
        "critical A secret can have left by a connection: 192.0.2.80:8080",
        '3x write: add "/opt/data/cache.bin" to capabilities.filesystem.write',
        "192.0.2.80",
        "no rename record",
    ):
        assert expected in text
    assert cli.run("digest", folder / "store", "--since", host.SINCE, "--fail-on", "high").status == 1


def test_the_digest_and_the_report_leave_out_what_was_before(folder):
    later = "--since", f"{START + 300:.0f}", "--format", "json"
    digest = cli.run("digest", folder / "store", *later).json
    assert [group["user"] for group in digest["activity"]] == ["uid 1001"] and digest["new_hosts"] == []
    assert "critical" not in [each["severity"] for each in digest["findings"]]
    for part in (folder / "store").glob("*/*.jsonl"):
        os.utime(part, (START + 700, START + 700))
    assert [each["uid"] for each in cli.run("report", folder / "store", *later).json["sessions"]] == [1001]


@pytest.mark.parametrize("command", ["digest", "search"])
def test_an_empty_store_says_what_to_do(tmp_path, command):
    result = cli.run(command, tmp_path)
    assert result.status == 3 and "--record" in result.err and list(tmp_path.iterdir()) == []


def test_an_empty_answer_says_what_the_store_could_not_have_shown(folder):
    result = cli.run("search", folder / "store", "--session", "nope")
    assert "no stored session has an id" in result.err and "no rename record" in result.err


def _lose_the_first_part(part):
    header = json.loads(part.read_text().partition("\n")[0])
    later = {key: header[key] for key in ("type", "schema", "session")} | {"previous": {"part": 1, "seq": 5}}
    first, head = Head().finish(Head().begin(members_of(later)))
    seal, _ = head.finish(head.begin(members_of({"type": "seal", "ending": "ended"})))
    part.with_name("0002.jsonl").write_bytes(first + seal)
    part.unlink()


@pytest.mark.parametrize(
    "harm",
    [lambda part: part.write_bytes(b""), lambda part: (part.unlink(), os.mkfifo(part)), _lose_the_first_part],
)
def test_a_part_that_is_empty_unreadable_or_gone_is_no_all_clear(store, harm):
    harm(store / "11111111-aaaa/0001.jsonl")
    result = cli.run("search", store, "--path", KEY)
    assert result.status == 1 and "11111111-aaaa" in result.err


def test_an_edit_to_a_live_recording_shows_when_it_ends(store):
    part = store / "11111111-aaaa/0001.jsonl"
    whole = part.read_bytes()
    part.with_suffix(".open").touch()
    part.write_bytes(whole[:-50])
    assert cli.run("digest", store, "--since", host.SINCE).status == 0
    part.write_bytes(whole.replace(b"id_rsa", b"id_rsb"))
    assert cli.run("digest", store, "--since", host.SINCE).status == 1


def test_sharing_a_folder_opens_nothing_that_its_mode_had_kept_private(store):
    (store / "notes.txt").write_text("private")
    for path in store.iterdir():
        path.chmod(0o755)
    Recorder(str(store), None, UNLIMITED, print, source="file", shares=True)
    assert {path.stat().st_mode & 0o077 for path in store.iterdir()} == {0}
