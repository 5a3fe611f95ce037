"""OpenCode's database: read, followed, and left unchanged."""

import os
import shutil
import time
from multiprocessing.managers import BaseManager

import pytest

from fencekernel import InputError, correlate_session
from fencekernel.agents.logs.database import read_database
from fencekernel.agents.logs.find import find_sessions
from fencekernel.agents.logs.follow import DORMANT, SessionFollower
from support import cli
from support.auditlog import START, WORKSPACE, Log
from support.opencode import Database
from support.transcripts import calls, only_session


class Writer(BaseManager):
    """Keeps the database open in another process, as OpenCode does. SQLite's locks are for each process."""


Writer.register("Database", Database)


@pytest.fixture
def database(tmp_path):
    path = tmp_path / ".local/share/opencode/opencode.db"
    with Writer() as writer:
        made = writer.Database(path)
        made.path = path
        made.session("ses_main", START)
        made.call("ses_main", "a", "bash", {"command": "make", "workdir": "src"}, START + 1, START + 2)
        yield made


def test_calls_statuses_subagents_and_prompts(database):
    refusal = {"status": "error", "error": "The user rejected permission to use this specific tool call."}
    database.part("ses_main", "p", START, {"type": "text", "text": "Build it"}, role="user")
    database.call("ses_main", "b", "bash", {"command": "false"}, START + 3, START + 4, metadata={"exit": 1})
    database.call("ses_main", "c", "read", {"filePath": "/w/.env"}, START + 5, START + 6, **refusal)
    database.call("ses_main", "d", "apply_patch", {"patchText": "*** Add File: x.py"}, START + 7)
    database.call("ses_main", "e", "bash", {}, START + 8, status="pending")
    database.session("ses_child", START + 9, parent="ses_main")
    database.part("ses_child", "q", START + 9, {"type": "text", "text": "The model's words"}, role="user")
    database.call("ses_child", "a", "grep", {"pattern": "x"}, START + 10, START + 11)
    assert sorted(calls(database.path), key=lambda call: call[1:]) == [
        ("c", "read", "denied", "/w/.env"),
        ("a", "search", "ok", "."),
        ("b", "shell", "failed", "false"),
        ("a-ses_main-a", "shell", "ok", "make"),
        ("d", "write", "unfinished", "x.py"),
    ]
    session = only_session(database.path)
    assert [passage.text for passage in session.passages.values()] == ["Build it"]
    assert (session.id, next(iter(session.calls.values())).cwd, session.gaps) == ("ses_main", "/w/src", [])


@pytest.mark.parametrize("endings", [("", "-wal", "-shm"), ("", "-wal"), ("",)])
def test_a_copy_is_read_with_its_write_ahead_log_and_is_not_changed(endings, database, tmp_path):
    if endings == ("",):
        database.close()
    (copy := tmp_path / "case 1?").mkdir()
    for ending in endings:
        shutil.copy(f"{database.path}{ending}", copy / f"taken.sqlite{ending}")
    before = {path: path.read_bytes() for path in copy.iterdir()}
    assert calls(copy / "taken.sqlite") == [("a", "shell", "ok", "make")]
    assert {path: path.read_bytes() for path in copy.iterdir()} == before


def test_it_is_found_in_a_home_and_by_id_and_the_login_beside_it_is_not_read(database, tmp_path):
    database.session("ses_other", START + 50)
    database.path.with_name("auth.json").write_text("{}")
    listed = cli.run("sessions", "--home", tmp_path, "--format", "json")
    assert ([session["id"] for session in listed.json["sessions"]], listed.err) == (
        ["ses_main", "ses_other"],
        "",
    )
    assert [session.id for session in find_sessions("ses_oth", [str(tmp_path)]).sessions] == ["ses_other"]


def test_a_call_is_followed_from_running_to_finished(database):
    follower, now = SessionFollower(since=time.time() - 60), time.time()
    follower.add(str(database.path.parent), named=False)
    database.session("ses_live", now)
    statuses = []
    for tick, end in ((10, None), (20, now + 1)):
        time.sleep(0.02)
        database.call("ses_live", "x", "bash", {"command": "ls"}, now, end)
        changed = {followed.session.id: followed.session for followed in follower.poll(tick)}
        statuses.append(changed["ses_live"].calls["x"].status)
    assert (statuses, follower.poll(30), follower.gaps) == (["unfinished", "ok"], [], [])


@pytest.mark.parametrize("damage", ["a FIFO", "cut short", "a view"])
def test_a_database_that_cannot_be_read_is_an_error_and_never_blocks(damage, database):
    if damage == "a view":
        endless = "WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id FROM n) SELECT * FROM n"
        database.execute(f"DROP TABLE part; CREATE VIEW part AS {endless}")
    database.close()
    if damage == "a FIFO":
        os.mkfifo(f"{database.path}-wal")
    elif damage == "cut short":
        os.truncate(database.path, 5000)
    result = cli.run("sessions", database.path)
    assert (result.status, f"error: {database.path}: " in result.err) == (2, True)
    assert ("no OpenCode session" if damage == "a view" else "cannot read this database") in result.err


def test_a_read_ends_at_its_deadline(database):
    owner = database.path.stat().st_uid
    assert len(list(read_database(str(database.path), owner))) == 2
    with pytest.raises(InputError, match="takes too long"):
        list(read_database(str(database.path), owner, seconds=0))
    with pytest.raises(InputError, match="different owners"):
        list(read_database(str(database.path), owner + 1))


def test_a_huge_computed_value_is_a_gap(database):
    database.execute("ALTER TABLE part DROP data; ALTER TABLE part ADD data AS (hex(zeroblob(150000000)))")
    assert "broken rows" in cli.run("sessions", database.path, "--format", "json").err


def test_a_row_that_is_too_big_hides_no_later_call(database):
    database.part("ses_main", "huge", START + 3, {"type": "file"})
    database.execute("UPDATE part SET data = hex(zeroblob(34000000)) WHERE id LIKE '%huge'")
    database.call("ses_main", "b", "bash", {"command": "ls"}, START + 4, START + 5)
    session = only_session(database.path)
    assert (list(session.calls), [gap.kind for gap in session.gaps]) == (["a", "b"], ["session-log"])


@pytest.mark.parametrize("name", ["opencode-{}.db", "log{}.jsonl"])
def test_a_users_databases_take_turns_whatever_their_names(name, database, tmp_path):
    follower, now = SessionFollower(since=time.time() - 60), time.time()
    (folder := tmp_path / "copies").mkdir()
    for number in range(3):
        database.execute("DELETE FROM session")
        database.session(f"ses_{number}", now)
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        shutil.copy(database.path, folder / name.format(number))
    follower.add(str(folder), named=False)
    for turn in range(3):
        # Each looks busy, so the first would take every turn if it could.
        for path in folder.iterdir():
            os.utime(path, (now, now + turn))
        follower.poll(100 * (turn + 1))
        assert len(follower.sessions) == turn + 1


def test_an_id_that_is_used_again_after_a_pause_is_another_call(database):
    follower, now = SessionFollower(since=time.time() - 7200), time.time()
    database.execute("DELETE FROM session")
    follower.add(str(database.path.parent), named=False)
    database.session("ses_one", now - 600)
    database.call("ses_one", "call_0", "bash", {"command": "make"}, now - 600, now - 599)
    follower.poll(10)
    follower.poll(20 + DORMANT)
    time.sleep(0.02)
    database.execute("UPDATE part SET id = id || '-first'")
    database.call("ses_one", "call_0", "bash", {"command": "ls"}, now)
    (followed,) = follower.poll(30 + DORMANT)
    assert [call.commands for call in followed.session.calls.values()] == [["make"], ["ls"]]


def test_a_database_that_wakes_is_not_read_from_its_start_again(database):
    follower, now = SessionFollower(since=time.time() - 7200), time.time()
    database.execute("DELETE FROM session")
    follower.add(str(database.path.parent), named=False)
    database.session("ses_old", now - 600)
    database.call("ses_old", "x", "bash", {"command": "ls"}, now - 600, now - 599)
    (old,) = follower.poll(10)
    follower.forget(old)
    assert follower.poll(20 + DORMANT) == []
    time.sleep(0.02)
    database.session("ses_new", now)
    database.call("ses_new", "y", "bash", {"command": "ls"}, now)
    assert [name for followed in follower.poll(30 + DORMANT) for name in followed.session.calls] == ["y"]


@pytest.mark.parametrize(("folder", "confidence"), [(WORKSPACE, "high"), ("/elsewhere", "medium")])
def test_its_process_is_known_by_its_folder_from_the_first_call(folder, confidence, database, tmp_path):
    log = Log()
    agent = log.process().run("/usr/local/bin/opencode")
    log.wait(100)
    agent.read(f"{WORKSPACE}/a.md")
    database.execute("DELETE FROM session")
    database.session("ses_one", START + 90, folder)
    database.call("ses_one", "r", "read", {"filePath": f"{WORKSPACE}/a.md"}, START + 99.5, START + 101)
    (summary,) = correlate_session(database.path, log.save(tmp_path / "audit.log")).sessions
    assert [(found.pid, found.confidence) for found in summary.processes] == [(agent.pid, confidence)]
