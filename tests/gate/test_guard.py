import asyncio
from pathlib import Path

import pytest

from fencekernel import Guard, RefusedError
from fencekernel.gate.policy_cache import IndexedPolicy, members_for
from fencekernel.policy.decide import decide
from fencekernel.policy.manifest import read_manifest
from fencekernel.policy.options import ResolveOptions
from fencekernel.policy.resolve import resolve
from support import cli


def guard_at(place, **options):
    return Guard(place.manifest, workspace=place.work, home=place.home, state_dir=place.state, **options)


def test_a_guarded_tool_runs_only_if_allowed_and_each_call_is_recorded(place):
    guard = guard_at(place)

    @guard.tool(read="source", write="target")
    def copy(source, target=place.work / "copy"):
        return Path(target).write_text(Path(source).read_text())

    @guard.tool(exec="argv")
    async def shell(argv):
        return argv[0]

    with pytest.raises(RefusedError, match="protection ssh"):
        copy(place.work / "keys/id_work")
    assert not (place.work / "copy").exists()
    assert copy(source=place.work / "a.txt") and asyncio.run(shell(["make", "a; nmap"])) == "make"
    with pytest.raises(FileNotFoundError):
        copy(place.work / "absent")
    guard.close()
    calls = cli.run("sessions", guard.recording, "--format", "json").json["sessions"][0]["calls"]
    assert [(each["tool"], each["status"]) for each in calls] == [
        ("copy", "denied"),
        ("copy", "ok"),
        ("shell", "ok"),
        ("copy", "failed"),
    ]


def test_a_person_can_allow_what_is_undeclared_and_never_what_is_protected(place):
    asking = guard_at(place, ask=lambda reason: "diary" in reason or "id_work" in reason)
    assert [
        asking.check("read", place.home / name).answer for name in ("diary.txt", "other", ".ssh/id_work")
    ] == ["allow", "ask", "deny"]
    assert guard_at(place, observe=True).check("read", place.home / ".ssh/id_work").allowed


def test_a_mistake_in_a_decorator_shows_at_once(place):
    with pytest.raises(TypeError, match="no parameter 'file'"):
        guard_at(place).tool(read="file")(lambda path: path)
    with pytest.raises(ValueError, match="not an action"):
        guard_at(place).check("open", "x")


def test_the_quick_rulebook_answers_as_decide_does(place):
    policy = resolve(read_manifest(str(place.manifest)), ResolveOptions("/srv/é", "/home/sam"))
    rulebook = IndexedPolicy(members_for(policy))
    folders = ("/srv/é", "/srv/è", "/home/sam", "/root", "/usr/lib", "/usr/bin", "/etc", "/srv/é/.git")
    names = ("", "a", ".env", ".env.sample", ".ssh/x", "notes/a", "git", "passwd", "hooks/x", "private/x")
    for question in (
        (action, f"{folder}/{name}")
        for action in ("read", "write", "exec")
        for folder in folders
        for name in names
    ):
        assert rulebook.decide(*question) == decide(policy, *question)
