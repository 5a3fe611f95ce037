"""Which tool call an event belongs to."""

import shlex

import pytest

from support.story import Story

COMMAND = """grep "it's" *.py | head -1; echo \\! $HOME"""
QUOTED = shlex.quote(COMMAND)


@pytest.mark.parametrize(
    "argv",
    [
        ["/bin/bash", "-lc", COMMAND],
        ["/bin/zsh", "-c", "-l", f"source s && eval {QUOTED} \\< /dev/null && pwd -P >| /tmp/claude-1-cwd"],
        ["/bin/bash", "-c", f"eval {shlex.quote(COMMAND.replace(' |', ' < /dev/null |'))} && pwd"],
        ["/bin/bash", "-c", "eval '" + COMMAND.replace("'", "'\\''") + "'"],
        ["/bin/bash", "-c", f"if . snapshot; then :; fi\n\nexec '/bin/bash' -c {QUOTED}"],
        ["/usr/bin/bwrap", "--unshare-pid", "--", "/bin/bash", "-c", COMMAND],
        [
            "/bin/bash",
            "-c",
            f"_bgpids_file=/tmp/x\n(\n  trap 'jobs -p' EXIT\n{COMMAND}\n)\n__code=$?\nexit $__code",
        ],
        ["/bin/sh", "-c", f"some new wrapper {QUOTED} of next year"],
    ],
)
def test_a_command_is_recognised_however_it_is_wrapped(tmp_path, argv):
    story = Story(tmp_path)
    call = story.ask("Bash", command=COMMAND)
    probe = story.agent.run("/bin/bash", "-c", "grep other")
    shell = story.agent.fork()
    before_exec = shell.read("/dev/null")
    shell.exec(*argv)
    story.answer(call)
    events = story.events()
    assert [events[each]["tool_call"] for each in (shell.exec_id, before_exec, probe.exec_id)] == [
        call,
        call,
        None,
    ]


def test_the_agents_own_probe_is_not_the_call_that_says_the_same(tmp_path):
    story = Story(tmp_path)
    call = story.ask("Bash", command="git status")
    probe, shell = story.agent.run("git", "status"), story.shell("git status")
    story.answer(call)
    assert [story.events()[each.exec_id]["tool_call"] for each in (probe, shell)] == [None, call]


def test_equal_commands_at_once_get_a_shell_each(tmp_path):
    story = Story(tmp_path)
    calls = [story.ask("Bash", command="ls") for _ in range(2)]
    shells = [story.shell("ls") for _ in calls]
    for call in calls:
        story.answer(call)
    assert [story.events()[shell.exec_id]["tool_call"] for shell in shells] == calls


def test_descendants_keep_their_call_after_it_has_returned(tmp_path):
    story = Story(tmp_path)
    with story.bash("serve &") as shell:
        server = shell.run("serve")
    server.ppid = 1
    with story.bash("ls"):
        late = server.run("ls").exec_id
    assert story.events()[late]["tool_call"] == "call1"


def test_file_tools_bind_by_path_and_time_through_temp_and_rename(tmp_path):
    story = Story(tmp_path)
    early = story.agent.read("/srv/app/a.md")
    call = story.ask("Write", file_path="/srv/app/a.md")
    story.agent.read("/srv/app", result=9, flags=0x10000)
    bound = [
        story.agent.write("/proc/self/fd/9/a.md.tmp.12.ab"),
        story.agent.rename("a.md.tmp.12.ab", "a.md"),
    ]
    other = story.agent.write("/srv/app/a.md.bak")
    story.answer(call)
    reading = story.ask("Read", file_path="~/b")
    bound_read, write_in_a_read = story.agent.read("/home/sam/b"), story.agent.write("/home/sam/b")
    story.answer(reading)
    events = story.events()
    assert [
        (events[each]["tool_call"], events[each]["tool_call_basis"]) for each in (*bound, bound_read)
    ] == [(call, "path"), (call, "path"), (reading, "path")]
    assert [events[each]["tool_call"] for each in (early, other, write_in_a_read)] == [None] * 3
    assert (events[bound[0]]["path"], events[bound[0]]["path_inferred"]) == ("/srv/app/a.md.tmp.12.ab", True)


def test_a_search_tool_gets_its_ripgrep(tmp_path):
    story = Story(tmp_path)
    call = story.ask("Grep", pattern="x")
    search = story.agent.run("rg", "x", exe=story.agent.exe).read("src/a.py")
    story.answer(call)
    assert story.events()[search]["tool_call"] == call


def test_a_denied_call_explains_nothing(tmp_path):
    story = Story(tmp_path)
    story.refuse("Read", file_path="/srv/app/a")
    read = story.agent.read("/srv/app/a")
    story.refuse("Bash", command="make")
    shell = story.shell("make")
    assert [story.events()[each]["tool_call"] for each in (read, shell.exec_id)] == [None, None]


@pytest.mark.parametrize(("skew", "bound"), [(9, True), (-9, True), (100, False)])
def test_a_command_is_bound_across_a_small_difference_of_clocks_and_says_so(tmp_path, skew, bound):
    story = Story(tmp_path)
    call = story.ask("Bash", command="make")
    story.log.wait(skew)
    shell = story.shell("make")
    story.log.wait(-skew)
    story.answer(call)
    story.agent.run("git")
    assert story.events()[shell.exec_id]["tool_call"] == (call if bound else None)
    assert ("clock" in {gap["kind"] for gap in story.report()["gaps"]}) == bound
