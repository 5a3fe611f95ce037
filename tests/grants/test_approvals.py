import pwd
from types import SimpleNamespace

import pytest

from fencekernel.grants.approver import request_lines
from fencekernel.grants.manifests import RunsManifest
from fencekernel.model.run import RunRecord
from fencekernel.policy.choice import choose_manifest, default_file
from fencekernel.policy.decisions import Decisions
from fencekernel.run.approvals import MAX_PENDING, MUTE_SECONDS, SETTLE_SECONDS, Approvals, Waiter


@pytest.fixture
def queue(host):
    clock = SimpleNamespace(now=0.0)
    approvals, answers = Approvals(host.book.base, lambda: clock.now), []

    def ask(target, *, is_held=True):
        waiter = Waiter(target, clock.now + 60, answers.append) if is_held else None
        return approvals.add("connect", target, {}, waiter)

    def shown():
        clock.now += SETTLE_SECONDS
        return approvals.next()

    return SimpleNamespace(approvals=approvals, answers=answers, clock=clock, ask=ask, shown=shown)


def test_held_requests_are_folded_and_released_by_a_grant(host, queue):
    assert [queue.ask(target) for target in ("example.org:443", "example.org:80", "example.net:443")] == [
        None
    ] * 3
    first = queue.shown()
    assert (first["wide"], first["count"], first["others"]) == ("example.org", 2, 1)
    host.book.allow("connect", first["wide"])
    queue.approvals.use(host.book.policy)
    assert queue.answers == [True, True] and queue.shown()["wide"] == "example.net"
    queue.approvals.refuse_waiters()
    assert queue.answers == [True, True, False] and queue.shown()["held"] == 0


def test_with_nobody_there_the_answer_is_no_and_the_request_stays(queue):
    assert queue.ask("example.org:443", is_held=False) is False
    assert queue.ask("example.com:443", is_held=False) is True
    assert queue.shown()["target"] == "example.org:443"


def test_what_no_grant_could_allow_is_never_shown(host, queue):
    asked = [
        ("read", f"{host.home}/.ssh/id_rsa"),
        ("read", f"{host.home}/diary/a"),
        ("connect", "192.0.2.7:80"),
    ]
    asked += [("connect", "/run/x"), ("read", "relative"), ("read", "/a\x1b"), ("mount", "/")]
    assert [queue.approvals.add(*pair, {}) for pair in asked] == [False] * len(asked) and queue.shown() == {}


def test_a_rejection_mutes_the_retries_for_a_while(queue):
    queue.ask("example.org:443")
    queue.approvals.reject(queue.shown()["id"])
    assert queue.answers == [False] and queue.ask("example.org:443") is False and queue.shown() == {}
    queue.clock.now += MUTE_SECONDS
    assert queue.ask("example.org:443") is None


def test_a_flood_is_bounded_and_does_not_push_out_a_held_request(queue):
    queue.ask("example.org:443")
    for number in range(500):
        queue.approvals.add("read", f"/srv/many/{number}.txt", {})
        queue.approvals.add("read", f"/srv/folder-{number}/a", {})
    shown = queue.shown()
    assert (shown["wide"], shown["others"], queue.answers) == ("example.org", MAX_PENDING - 1, [])
    assert "did not fit" in request_lines(record("m", "/w"), shown)[-1]


def record(manifest, workspace):
    return RunRecord("0a0b0c0d", "l", "sam", 0, "work", str(manifest), "digest", str(workspace), "sh", 0)


@pytest.fixture
def _own_home(host, monkeypatch):
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: SimpleNamespace(pw_dir=str(host.home), pw_uid=uid))


def chosen(host):
    return choose_manifest(str(host.work), str(host.home), Decisions(str(host.home)), print)


@pytest.mark.usefixtures("_own_home")
def test_always_under_the_default_makes_the_projects_manifest_and_keeps_it_accepted(host):
    host.manifest.unlink()
    manifest = RunsManifest(record(default_file(), host.work))
    for action, target in (("connect", "example.org"), ("read", "~/notes/**")):
        manifest.apply(manifest.addition(action, target))
    result = chosen(host)
    assert (result.source, result["read"][0].text, result["domains"][0].text) == (
        str(host.manifest),
        "~/notes/**",
        "example.org",
    )


@pytest.mark.usefixtures("_own_home")
def test_always_keeps_line_endings_and_accepts_nothing_that_was_not_accepted(host):
    host.manifest.write_bytes(host.manifest.read_bytes().replace(b"\n", b"\r\n"))
    manifest = RunsManifest(record(host.manifest, host.work))
    addition = manifest.addition("connect", "example.org")
    assert [line[0] for line in addition.diff()[3:] if line[0] != " "] == ["-", "+"]
    manifest.apply(addition)
    assert b"[example.org, example.com]}\r\n" in host.manifest.read_bytes()
    assert chosen(host).source == default_file()
