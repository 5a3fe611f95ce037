"""Which processes are the agent's."""

import json
import random

import pytest

from support import cli
from support.auditlog import HOME, Log, iso
from support.story import Story


def tie(event):
    return event and (event["confidence"], event["basis"], event["tool_call"], event.get("tool_call_basis"))


def orphan_of(process, *, logged=None):
    middle = process.fork(logged=logged)
    orphan = middle.fork(logged=logged)
    orphan.ppid = 1
    return orphan


def noise(log, events, **fields):
    other = log.process("/usr/sbin/daemon", **{"ses": 50, "ppid": 1} | fields)
    for _ in range(events):
        other.read("/var/lib/daemon/state")


@pytest.mark.parametrize("opens_log", [True, False])
def test_the_agent_is_found_without_a_pid_and_a_bystander_left_out(tmp_path, opens_log):
    story = Story(tmp_path, opens_log=opens_log)
    with story.bash("git status") as shell:
        theirs = story.login.run("git", "status").read("/theirs")
        ours = shell.run("git", "status").read("/ours")
    own = story.agent.read("/etc/hosts")
    events = story.events()
    assert [tie(events.get(each)) for each in (shell.exec_id, ours, own, theirs)] == [
        ("high", "lineage", "call1", "command"),
        ("high", "lineage", "call1", "lineage"),
        ("high", "lineage", None, None),
        None,
    ]
    assert story.agent.exec_id in events


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("own login", ("high", "audit-session", "call1", "pid-order")),
        ("shared login", ("low", "heuristic", "call1", "pid-order")),
        ("own label", ("medium", "label", "call1", "pid-order")),
        ("shared label", ("low", "heuristic", "call1", "pid-order")),
        ("fork records", ("high", "lineage", "call1", "lineage")),
    ],
)
def test_an_orphan_is_tied_by_the_strongest_basis_at_hand(tmp_path, setting, expected):
    log = Log(forks=setting == "fork records")
    login = log.process(label="p" if "label" in setting else "unconfined")
    if setting == "own login":
        launcher = login.fork().login(8)
        login = type("Launcher", (), {"run": staticmethod(launcher.exec)})
    else:
        log.process(label="p" if setting == "shared label" else "unconfined").exec("sleep", "1").read("/x")
    story = Story(tmp_path, log, parent=login)
    with story.script() as script:
        orphan = orphan_of(script)
    with story.bash("sleep 8") as shell:
        shell.run("sleep", "8")
        late = orphan.exec("curl").read("/late")
    assert tie(story.events()[late]) == expected


def test_an_orphan_gets_no_call_when_two_fit(tmp_path):
    story = Story(tmp_path)
    with story.bash("make a"), story.script() as script:
        orphan = orphan_of(script)
    late = orphan.exec("curl").exec_id
    assert story.events()[late]["tool_call"] is None


def test_a_background_call_that_has_gone_quiet_does_not_blur_later_orphans(tmp_path):
    story = Story(tmp_path)
    with story.bash("sleep 1", run_in_background=True):
        pass
    with story.script() as script:
        orphan = orphan_of(script)
    late = orphan.exec("curl").exec_id
    assert story.events()[late]["tool_call"] == "call2"


def test_another_logins_orphan_is_never_a_lead(tmp_path):
    story = Story(tmp_path)
    with story.script():
        theirs = orphan_of(story.log.process(ses=9)).exec("curl").exec_id
    assert theirs not in story.events()


def test_a_subshell_that_shows_itself_later_links_its_children(tmp_path):
    story = Story(tmp_path)
    story.login.run("ls")
    with story.bash("(cat a; echo > b)") as shell:
        subshell = shell.fork()
        child = subshell.run("cat", "a").exec_id
        subshell.write("b")
    assert tie(story.events()[child]) == ("high", "lineage", "call1", "lineage")


@pytest.mark.parametrize(("twin", "confidence"), [(False, "medium"), (True, "low")])
def test_an_unseen_subshell_is_known_by_the_command_line_of_its_forks(tmp_path, twin, confidence):
    story = Story(tmp_path)
    story.login.run("ls")
    with story.bash("echo $(cat a | wc)") as shell:
        if twin:
            story.log.process("/usr/bin/python3").run(*shell.argv).read("/x")
        fork = shell.fork().fork()
        fork.write("/dev/null")
        fork.exec("cat", "a")
    assert story.events()[fork.exec_id]["confidence"] == confidence


def test_a_child_logged_before_its_parents_fork(tmp_path):
    story = Story(tmp_path, forks=True)
    story.login.run("ls")
    with story.script() as script:
        child = script.fork()
        fork_records = [story.log.lines.pop() for _ in range(2)][::-1]
        child.ppid = 1
        early = child.exec("id").exec_id
        story.log.lines += fork_records
    assert tie(story.events()[early]) == ("high", "lineage", "call1", "lineage")


@pytest.mark.parametrize("forks", [False, True])
@pytest.mark.parametrize("ses", [7, 9])
def test_a_reused_pid_inherits_nothing(tmp_path, forks, ses):
    story = Story(tmp_path, forks=forks)
    with story.script() as script:
        script.read("/ours")
    story.login.ses = ses
    reused = story.login.run("vim", pid=script.pid)
    assert {reused.exec_id, reused.run("cat").read("/theirs")}.isdisjoint(story.events())


def test_a_fork_result_from_a_pid_namespace_claims_nobody(tmp_path):
    story = Story(tmp_path, forks=True)
    with story.script() as script:
        script.syscall(56, result=2, a=(17, 0, 0))
        script.syscall(56, result=story.login.pid, a=(17, 0, 0))
    assert story.login.run("cat").read("/theirs") not in story.events()


def test_a_reboot_ends_every_process(tmp_path):
    story = Story(tmp_path)
    with story.script() as script:
        before = script.read("/ours")
    story.log.reboot()
    after = script.read("/theirs")
    assert [each in story.events() for each in (before, after)] == [True, False]


def test_the_same_pid_on_another_host_is_another_process(tmp_path):
    story, other = Story(tmp_path, node="a"), Log(node="b")
    with story.script() as script:
        script.read("/ours")
    other.time = story.log.time - 1
    other.process().run("id").read("/theirs")
    story.log.lines += other.lines
    assert {event["node"] for event in story.events().values()} == {"a"}


def test_twins_are_told_apart_by_their_logs_or_else_both_named(tmp_path):
    for opens_log in (True, False):
        first = Story(tmp_path, opens_log=opens_log)
        second = Story(tmp_path, first.log, session="22222222-bbbb", parent=first.login, opens_log=opens_log)
        calls = [story.ask("Bash", command="make") for story in (first, second)]
        shells = [story.shell("make") for story in (second, first)]
        for story, call in zip((first, second), calls, strict=True):
            story.answer(call)
        if opens_log:
            assert [shell.exec_id in first.events() for shell in shells] == [False, True]
            continue
        (gap,) = [gap for gap in first.report()["gaps"] if gap["kind"] == "ambiguous"]
        assert all(f"pid {story.agent.pid}" in gap["message"] for story in (first, second))
        assert {event["confidence"] for event in first.events().values()} == {"low"}
        chosen = first.events("--pid", first.agent.pid)
        assert (chosen[shells[1].exec_id]["confidence"], shells[0].exec_id in chosen) == ("high", False)


def test_a_resumed_session_has_two_processes(tmp_path):
    story = Story(tmp_path)
    with story.bash("make") as first:
        pass
    story.log.wait(7200)
    story.start()
    with story.bash("make") as second:
        pass
    events = story.events()
    assert [events[shell.exec_id]["tool_call"] for shell in (first, second)] == ["call1", "call2"]


def test_an_agent_that_started_long_before_its_session(tmp_path):
    story = Story(tmp_path)
    server = story.agent.run("mcp-server")
    earlier = story.shell("an earlier session's command").exec_id
    noise(story.log, 4000)
    story.log.wait(86400)
    story.records.clear()
    with story.bash("make"):
        tool = server.run("git").read("/x")
    events = story.events()
    assert (events[tool]["confidence"], events[earlier]["confidence"]) == ("high", "low")
    assert "outside-session" in {gap["kind"] for gap in story.report()["gaps"]}


def test_a_descendant_is_followed_long_after_the_session(tmp_path):
    story = Story(tmp_path)
    with story.script() as script:
        sleeper = script.run("python3", "wait.py")
    story.log.wait(9000)
    noise(story.log, 4000)
    child = sleeper.run("sh")
    noise(story.log, 4000)
    late = child.run("curl").exec_id
    noise(story.log, 2000)
    assert story.events()[late]["tool_call"] == "call1"


def test_an_unreadable_line_deep_in_a_long_log_has_its_number(tmp_path):
    log = Log()
    noise(log, 6000)
    log.wait(9000)
    story = Story(tmp_path, log)
    log.lines.append("junk")
    line = len(log.lines)
    with story.bash("make"):
        pass
    assert [gap["line"] for gap in story.report()["gaps"] if gap["kind"] == "unreadable"] == [line]


def test_the_clock_may_run_backwards(tmp_path):
    log = Log()
    log.wait(5000)
    noise(log, 2000)
    log.wait(-5000)
    story = Story(tmp_path, log)
    with story.script() as script:
        ours = script.read("/ours")
    log.wait(-4000)
    noise(log, 2000)
    assert ours in story.events()


def test_an_npm_launcher_is_part_of_the_agent_and_the_users_shell_is_not(tmp_path):
    log = Log()
    shell = log.process().exec("bash")
    launcher = shell.run("node", "/usr/lib/node_modules/@anthropic-ai/claude-code/cli-wrapper.cjs")
    story = Story(tmp_path, log, parent=launcher)
    with story.bash("make"):
        pass
    assert [each.exec_id in story.events() for each in (launcher, shell)] == [True, False]


def test_skillfence_is_found_by_its_paths(tmp_path):
    log = Log()
    shell = log.process()
    skill = shell.run("python3", "agent.py")
    log.wait(1)
    event = {
        "event_id": "e1",
        "timestamp": iso(log.time),
        "session_id": "s",
        "event_type": "filesystem.read",
        "decision": "allowed",
    }
    (tmp_path / "s").write_text(json.dumps(event | {"resource": "./logs/app.log"}))
    skill.read("logs/app.log")
    skill.read(f"{HOME}/.aws/credentials")
    skill.connect(("192.0.2.9", 443))
    shell.run("cat").read(f"{HOME}/.ssh/id_rsa")
    report = cli.run("correlate", tmp_path / "s", log.save(tmp_path / "log"), "--format", "json").json
    assert {each["resource"] for each in report["findings"]} == {f"{HOME}/.aws/credentials", "192.0.2.9:443"}


def another_time(story):
    story.log = Log()
    story.log.wait(-90000)
    noise(story.log, 3)


def another_process(story):
    story.log = Log()
    story.log.wait(4)
    story.log.process().run("make")


def no_exec_rule(story):
    execs = {line.split()[1] for line in story.log.lines if "type=EXECVE" in line}
    story.log.lines = [line for line in story.log.lines if line.split()[1] not in execs]


@pytest.mark.parametrize(
    ("loss", "says"),
    [(another_time, "the log covers"), (another_process, "no process"), (no_exec_rule, "no exec record")],
)
@pytest.mark.parametrize("form", ["text", "json", "events"])
def test_what_cannot_be_seen_is_exit_3_and_never_a_clean_report(tmp_path, loss, says, form):
    story = Story(tmp_path)
    with story.bash("make"):
        pass
    assert story.correlate().status == 0
    assert story.correlate("--pid", 77777).status == 3
    loss(story)
    result = story.correlate("--format", form)
    assert (result.status, result.out) == (3, "")
    assert says in result.err and "audit-rules" in result.err


def test_gaps_in_the_sessions_time_are_reported_and_others_not(tmp_path):
    log = Log()
    noise(log, 1)
    log.serial += 500
    noise(log, 1)
    story = Story(tmp_path, log)
    with story.script() as script:
        log.serial += 7
        script.syscall(425, result=3)
    gaps = {gap["kind"]: gap["count"] for gap in story.report()["gaps"]}
    assert (gaps["lost"], gaps["io_uring"]) == (7, 1)


@pytest.mark.parametrize("forks", [False, True])
def test_random_trees_over_wrapping_pids_never_take_a_strangers_events(tmp_path, forks):
    rng, log = random.Random(5), Log(forks=forks)
    story = Story(tmp_path, log)
    living, ours, theirs = {story.login.pid, story.agent.pid}, [], []

    def new_pid():
        while True:
            log.next_pid = 1000 + (log.next_pid + 1) % 200
            if log.next_pid not in living:
                return log.next_pid

    def work(parent, mine):
        between = parent.fork() if rng.random() < 0.2 else parent
        child = between.run(rng.choice(["cat", "ls"]))
        (ours if mine else theirs).append((child.read("/x"), between is parent))
        for process in {child.pid: child, between.pid: between}.values() if forks else ():
            if process is not parent:
                process.exit()

    log.new_pid = new_pid
    for _ in range(12):
        with story.bash("make") as shell:
            living.add(shell.pid)
            for _ in range(80):
                mine = rng.random() < 0.5
                work(shell if mine else story.login, mine)
            living.remove(shell.pid)
    firm = {key for key, event in story.events().items() if event["confidence"] != "low"}
    assert [each for each, _ in theirs if each in firm] == []
    # Without forks, a pid that is met again a lap later can be ambiguous, and is then only a lead.
    assert sum(each not in firm for each, has_parent in ours if has_parent or forks) <= (
        0 if forks else len(ours) / 200
    )
