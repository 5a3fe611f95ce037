import os

import pytest

from support import cli
from support.transcripts import HEADER, save, use


def test_sessions_are_listed_and_found_by_id(tmp_path):
    save(tmp_path / ".claude/projects/-w/sess-0001.jsonl", use("a", 1))
    save(tmp_path / ".codex/sessions/2027/01/15/rollout-x-thread-1.jsonl", HEADER)
    os.mkfifo(tmp_path / ".claude/projects/-w/stalls.jsonl")
    (tmp_path / ".claude/projects/-w/planted.jsonl").symlink_to(
        save(tmp_path / "private", use("a", 1, session="private"))
    )
    listing = cli.run("sessions", "--home", tmp_path, "--format", "json")
    assert [(each["id"], each["agent"]) for each in listing.json["sessions"]] == [
        ("thread-1", "codex"),
        ("sess-0001", "claude-code"),
    ]
    assert listing.err.count("is not a regular file") == 2
    assert "sess-0001" in cli.run("sessions", "sess-0", "--home", tmp_path).out
    assert cli.run("sessions", "sess-9", "--home", tmp_path).status == 2


@pytest.mark.skipif(os.geteuid() != 0, reason="only root has rights to give up")
def test_root_reads_a_users_folder_with_that_users_rights(tmp_path):
    theirs = save(tmp_path / "home/.claude/projects/p/theirs.jsonl", use("a", 1, session="theirs"))
    roots = save(tmp_path / "home/.claude/projects/p/roots.jsonl", use("a", 2, session="roots"))
    roots.chmod(0o600)
    for path in (tmp_path / "home", theirs):
        os.chown(path, 65534, 65534)
    assert [
        each["id"]
        for each in cli.run("sessions", "--home", tmp_path / "home", "--format", "json").json["sessions"]
    ] == ["theirs"]
    assert cli.run("sessions", roots).status == 0
