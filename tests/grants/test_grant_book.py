import errno
import time

import pytest

from fencekernel.model.errors import InputError
from fencekernel.model.run import RunRecord
from fencekernel.policy.decide import decide
from fencekernel.policy.history import PolicyHistory, change_in
from fencekernel.policy.network import parse_destination
from fencekernel.sandbox import registry
from fencekernel.sandbox.grant_book import new_grant
from fencekernel.sandbox.proxy.dial import BlockedError, Dialler, Route, Upstreams
from fencekernel.telemetry.audit import notices


def may(host, action, target):
    return decide(host.book.policy, action, str(target)).allowed


def test_a_grant_widens_until_it_expires_and_the_store_and_the_log_follow(host, monkeypatch):
    book, note = host.book, host.home / "notes/a"
    short, long = book.allow("read", host.home / "notes/**", 10), book.allow("connect", "example.org", 100)
    assert (may(host, "read", note), may(host, "write", note), may(host, "connect", "example.org:443")) == (
        True,
        False,
        True,
    )
    assert len(book.loaded) == 1
    later = time.time() + 11
    monkeypatch.setattr(time, "time", lambda: later)
    book.expire()
    assert not may(host, "read", note) and may(host, "connect", "example.org:443")
    book.end([long], "revoked")
    assert book.policy is book.base and book.loaded[-1].rules == book.base.rules
    assert [(one.id, one.status) for one in registry.installed_states()[0].grants] == [
        (short, "expired"),
        (long, "revoked"),
    ]
    history = PolicyHistory(registry.published_policy)
    history.changes += (change_in(notice, 10.0 * number) for number, notice in enumerate(host.logged, 1))
    assert history.changes[1].grant == book.state.grants[1]._replace(status="active")
    allowed = [
        decide(history.policy_at(when, book.base), "read", str(note)).allowed for when in (9, 10, 29, 31, 41)
    ]
    assert allowed == [False, True, True, False, False]
    assert [history.first_relevant(when) for when in (5, 35, 45)] == [0, 0, 4]


def test_a_wide_grant_keeps_the_protections_and_the_manifests_denials(host):
    host.book.allow("write", host.home / "**")
    assert may(host, "write", host.home / "notes/a")
    assert not any(
        may(host, "write", host.home / name) for name in (".ssh/config", ".ssh/", ".bashrc", "diary/a")
    )


@pytest.mark.parametrize(
    ("action", "target", "more", "message"),
    [
        ("read", "HOME/.ssh/id_rsa", {}, "protection ssh"),
        ("read", "HOME/.ssh/id_rsa", {"by_root": True}, "protection ssh"),
        ("read", "HOME/.ssh/id_rsa", {"trusted": True}, "--trust cannot"),
        ("read", "HOME/.ssh/**", {"trusted": True, "by_root": True}, "--trust cannot"),
        ("read", "HOME/.ssh", {"trusted": True, "by_root": True}, "grants the folder"),
        ("read", "HOME/diary/a", {"trusted": True, "by_root": True}, "filesystem.deny"),
        ("read", "./link/**", {}, "could have written"),
        ("read", "/a\nb", {}, "not text"),
        ("exec", "no-such-program", {}, "not found"),
        ("connect", "192.0.2.7", {}, "not a public host"),
        ("connect", "/run/docker.sock", {"trusted": True}, "not a host"),
        ("mount", "/", {}, "not an action"),
    ],
)
def test_a_grant_that_would_do_nothing_or_too_much_changes_nothing(host, action, target, more, message):
    (host.work / "link").symlink_to(host.home / "notes")
    with pytest.raises(InputError, match=message):
        host.book.allow(action, target.replace("HOME", str(host.home)), **more)
    assert (host.book.loaded, host.logged, host.book.state.grants) == ([], [], [])


def test_root_lifts_one_file_for_one_action_and_a_trusted_grant_opens_an_address(host):
    key = host.home / ".ssh/id_rsa"
    host.book.allow("read", key, trusted=True, by_root=True)
    host.book.allow("connect", "192.0.2.7:5432", trusted=True)
    assert may(host, "read", key) and may(host, "connect", "192.0.2.7:5432")
    assert not (
        may(host, "write", key)
        or may(host, "read", key.with_name("config"))
        or may(host, "connect", "192.0.2.7:22")
    )


def test_a_grant_still_ends_when_the_others_no_longer_resolve(host):
    first, _ = (host.book.allow("read", host.home / name) for name in ("notes/**", "more/**"))
    host.work.rename(host.root / "moved")
    host.work.symlink_to(host.home)
    host.book.end([first], "expired")
    assert host.book.policy is host.book.base
    assert [grant.status for grant in host.book.state.grants] == ["expired", "dropped"]


@pytest.mark.parametrize("text", ["plain", "a b='c' uid=0 kind=end", "é\n\x1d", "(null)", "1234"])
def test_a_notice_keeps_its_text_and_counts_only_from_root(text):
    message = notices.encode({"kind": "grant", "label": "x", "reason": text})
    assert notices.decode(b"pid=1 uid=0 msg='%s'" % message)["reason"] == text
    assert notices.decode(b"pid=1 uid=1000 msg='%s'" % message) is None


def test_a_link_planted_under_an_ended_grant_widens_no_other(host):
    (docs := host.home / "lib/docs").mkdir(parents=True)
    wide, _ = (host.book.allow("write", folder / "**") for folder in (docs.parent, docs))
    docs.rmdir()
    docs.symlink_to(host.home / "notes")
    host.book.end([wide], "expired")
    assert len(host.book.state.active) == 1 and not may(host, "write", host.home / "notes/a")


def test_a_grant_that_cannot_be_stored_is_taken_out_of_the_kernel(host, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(registry, "publish", fail)
    with pytest.raises(OSError, match="full"):
        host.book.allow("read", host.home / "notes/**")
    assert host.book.loaded[-1] is host.book.policy is host.book.base and host.book.state.active == []


def test_folders_of_any_depth_in_the_repository_keep_no_grant_alive(host):
    first, _ = (host.book.allow("read", host.home / name) for name in ("notes/**", "more/**"))
    (host.work / ".git/modules" / ("a/" * 210)).mkdir(parents=True)
    host.book.end([first], "expired")
    assert host.book.state.active == [] and not may(host, "read", host.home / "notes/a")


def test_a_host_that_is_allowed_once_gets_one_connection(host, monkeypatch):
    monkeypatch.setattr(Dialler, "_dial", lambda *_, **__: Route(None, None))
    grant = host.book.allow("connect", "example.org", once=True)
    dialler, wanted = Dialler(host.book.policy, Upstreams()), parse_destination("example.org:443")
    route = dialler.dial(wanted, is_tunnel=True)
    with pytest.raises(BlockedError, match="allowed once"):
        dialler.dial(wanted, is_tunnel=True)
    dialler.policy = host.book.base
    assert route.grant == grant and dialler.still_allows(wanted, route)
    assert not dialler.still_allows(wanted, route._replace(is_once=False))


def test_a_runs_grant_is_not_used_up_while_its_profile_is_compiled(host):
    host.book.state.run = RunRecord(
        "1", "widget", "sam", 0, "widget", "m.yaml", "", str(host.work), "sh", 1, []
    )
    slow = new_grant("read", f"{host.home}/notes/**", "", "sam", 5)
    slow = slow._replace(given=slow.given - 60, expires=slow.expires - 60)
    assert time.time() < host.book.give(slow).expires <= time.time() + 5
