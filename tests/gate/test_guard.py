import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from fencekernel import Guard, RefusedError
from fencekernel.gate.policy_cache import IndexedPolicy, members_for
from fencekernel.model.clock import parse_time
from fencekernel.policy.decide import decide
from fencekernel.policy.manifest import read_manifest
from fencekernel.policy.options import ResolveOptions
from fencekernel.policy.resolve import resolve
from support import cli
from support.auditlog import Log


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


def test_no_framework_is_imported_until_it_is_asked_for():
    code = "import sys, fencekernel; fencekernel.Guard; print([n for n in sys.modules if 'adapters' in n])"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=cli.CHECKOUT) == b"[]\n"


def test_an_event_belongs_to_the_guarded_call_in_flight_and_not_to_an_earlier_check(place):
    guard = Guard(place.manifest, workspace=place.work, home=place.home, state_dir=place.state)
    guard.check("read", place.work / "a.txt")

    @guard.tool()
    def work():
        time.sleep(0.1)

    work()
    call = json.loads(Path(guard.recording, "0001.jsonl").read_text().splitlines()[-1])
    log = Log()
    log.time, log.next_pid = parse_time(call["start"]) - 1, os.getpid() - 2
    agent = log.process().run("/usr/bin/python3", "agent.py")
    for moment in (parse_time(call["start"]) + 0.03, parse_time(call["end"]) + 0.5):
        log.time = moment
        agent.read("/home/sam/.ssh/id_rsa")
    events = cli.run(
        "correlate", guard.recording, log.save(place.work / "audit.log"), "--format", "events"
    ).lines
    assert [each["tool_call"] for each in events if each.get("kind") == "open"] == [call["id"], None]
