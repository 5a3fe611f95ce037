"""Asks a responder's questions of the packaged service's recordings, and of auditd's log."""

import json
import pwd
import re
import urllib.request
from pathlib import Path

import pytest

from guest import launcher, machine, running, service
from guest.machine import HOME, fencekernel, sh
from support.tailing import wait_until

KEY = HOME / ".ssh/id_ed25519"
OFFLINE = """\
name: others
runtimes: [shell, coreutils]
capabilities:
  filesystem: {read: ["./**"]}
"""


@pytest.fixture(scope="module", autouse=True)
def two_users_runs():
    machine.keep_every_record()
    launcher.install()
    machine.run(["sh", "-c", f"mkdir -p .ssh; echo placeholder > {KEY}"], HOME)
    Path("/srv/notes.txt").write_text("notes\n")
    script = f"cat {KEY} /srv/notes.txt /srv/notes.txt; curl -s http://none.invalid/ http://other.invalid/"
    launcher.command(
        "run", "manifest.yaml", "--trust", "--", "sh", "-c", script, cwd=launcher.project(launcher.ONLINE)
    )
    theirs = running.fresh("others", {"manifest.yaml": OFFLINE, "private-plan.txt": "plan\n"})
    sh("chown", "-R", "other:", theirs)
    assert (
        launcher.command(
            "run", "manifest.yaml", "--", "cat", "private-plan.txt", cwd=theirs, user="other"
        ).returncode
        == 0
    )
    wait_until(lambda: len(list(service.SESSIONS.glob("*/*.jsonl"))) == 2, service.said)
    service.wait_for_recordings()


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_the_service_feeds_the_index_under_its_profile():
    index = service.SESSIONS / ".index.sqlite"
    wait_until(lambda: index.exists() and b"private-plan" in index.read_bytes(), service.said)
    assert service.denials() == []


def test_root_sees_everybody_and_leaves_the_index_to_the_service():
    digest = json.loads(fencekernel("digest", "--format", "json").stdout)
    assert sorted(group["user"] for group in digest["activity"]) == ["agent", "other"]
    (service.SESSIONS / ".index.sqlite").write_text("damaged")
    text = fencekernel("digest").stdout
    print(text)
    assert 'add "/srv/notes.txt" to capabilities.filesystem.read' in text and "none.invalid" in text
    assert (service.SESSIONS / ".index.sqlite").owner() == "fencekernel"


@pytest.mark.parametrize(("user", "count"), [("agent", 0), ("other", 1)])
def test_a_user_sees_only_their_own_sessions_without_sudo(user, count):
    found = launcher.command("search", "--path", "private-plan.txt", "--format", "json", user=user)
    assert len(lines(found.output)) == count and "1 session of other users" in found.errors
    report = json.loads(launcher.command("report", "--since", "1h", "--format", "json", user=user).output)
    assert [session["user"] for session in report["sessions"]] == [user]
    read = launcher.finish(launcher.start("grep", "-rl", "private-plan", service.SESSIONS, user=user))
    assert len(read.output.split()) == count
    assert launcher.finish(launcher.start("ls", "/var/lib/fencekernel", user=user)).returncode != 0


def test_the_audit_log_alone_shows_both_runs_and_the_host_that_was_refused():
    report = json.loads(fencekernel("scan", "/var/log/audit", "--format", "json").stdout)
    assert [session["user"] for session in report["sessions"]] == ["agent", "other"]
    stored = json.loads(fencekernel("report", "--format", "json").stdout)
    grave = [
        {
            (each["rule"], each["resource"])
            for each in result["findings"]
            if each["severity"] in ("high", "critical")
        }
        for result in (report, stored)
    ]
    assert grave[0] == grave[1] and any(resource == str(KEY) for _, resource in grave[0])
    for source in ("/var/log/audit", service.SESSIONS):
        found = fencekernel(
            "search", source, "--host", "other.invalid", "--kind", "connect", "--format", "json"
        )
        assert [(hit["outcome"], hit["session"][:7]) for hit in lines(found.stdout)] == [
            ("denied", "widget.")
        ]


@pytest.mark.parametrize(("user", "runs_as", "count"), [("root", "nobody", 2), ("agent", "agent", 1)])
def test_the_dashboard_is_never_root_and_verifies_with_the_hosts_key(user, runs_as, count):
    server = launcher.start("fencekernel", "dashboard", "--port", "0", user=user)
    try:
        address = server.stdout.readline().strip()
        assert address, server.stderr.read()
        browser = urllib.request.build_opener(urllib.request.HTTPCookieProcessor())
        links = re.findall(r'href="([^"]*/session/\w+)"', browser.open(address).read().decode())
        assert len(links) == count
        assert "Evidence verifies" in browser.open(address.partition("/?")[0] + links[0]).read().decode()
        ids = sh("ps", "-o", "ruid=,euid=,suid=", "--pid", server.pid, "--ppid", server.pid).stdout.split()
        assert "0" not in ids and ids[0] == str(pwd.getpwnam(runs_as).pw_uid)
    finally:
        server.kill()
