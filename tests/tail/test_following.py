"""`tail` on files that grow while it runs."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
from collections import Counter
from contextlib import suppress

import pytest

from fencekernel.tail.checkpoint import Checkpoint
from fencekernel.tail.publisher import Publisher
from support import cli
from support.auditlog import HOME, Log
from support.story import Story, launch
from support.tailing import Tail, wait_until

KEY = f"{HOME}/.ssh/id_ed25519"


class Growing:
    """A log on disk that is given what the story has gained."""

    def __init__(self, folder, log):
        self.path, self.log = folder / "live.log", log
        self.path.touch()

    def take(self):
        text, self.log.lines = self.log.text, []
        return text

    def write(self):
        with self.path.open("a") as file:
            file.write(self.take())

    def rotate(self):
        for number in range(20, 0, -1):
            with suppress(FileNotFoundError):
                os.rename(f"{self.path}.{number - 1}" if number > 1 else self.path, f"{self.path}.{number}")
        self.path.touch()


def counted(*tails):
    return Counter(
        each["argv"][1] for tail in tails for each in tail.lines if each.get("argv", [""])[0] == "true"
    )


def count_on(process, numbers):
    for number in numbers:
        process.run("true", str(number)).exit()


def once_each(count):
    return dict.fromkeys(map(str, range(count)), 1)


@pytest.fixture
def file(tmp_path):
    return Growing(tmp_path, Log(forks=True))


WATCH = ("--profile", "skill", "--format", "events")


def test_it_begins_at_the_end_unless_told_otherwise(file):
    count_on(launch(file.log), [0])
    file.write()
    with Tail(file.path, *WATCH) as late, Tail(file.path, *WATCH, "--from-start") as early:
        count_on(launch(file.log), [1])
        file.write()
    assert (counted(late), counted(early)) == ({"1": 1}, once_each(2))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_quick_rotations_and_copytruncate_lose_nothing_and_a_signal_flushes(file, number):
    with Tail(file.path, *WATCH) as tail:
        process = launch(file.log)
        for start in range(0, 500, 100):
            count_on(process, range(start, start + 100))
            file.write()
            file.rotate()
        count_on(process, range(500, 600))
        file.write()
        tail.wait_for(lambda: "599" in counted(tail))
        tail.process.send_signal(signal.SIGSTOP)
        count_on(process, range(600, 700))
        file.write()
        file.path.with_suffix(".log.1").unlink()
        file.path.with_suffix(".log.1").write_bytes(file.path.read_bytes())
        os.truncate(file.path, 0)
        count_on(process, range(700, 800))
        file.write()
        tail.process.send_signal(number)
        assert tail.stop(signal.SIGCONT) == 0
    assert (counted(tail), "gap" in tail.err) == (once_each(800), False)


def test_truncation_with_no_copy_is_a_gap_and_reading_goes_on(file):
    with Tail(file.path, *WATCH) as tail:
        process = launch(file.log)
        count_on(process, range(5))
        file.write()
        tail.wait_for(lambda: "4" in counted(tail))
        os.truncate(file.path, 0)
        count_on(process, range(5, 30))
        file.write()
    assert (counted(tail), "truncated" in tail.err) == (once_each(30), True)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_restart_loses_and_doubles_nothing_in_output_or_evidence(file, tmp_path, number):
    options = [file.path, *WATCH, "--state", tmp_path / "state", "--record", tmp_path / "kept"]
    tails, process = [], launch(file.log)
    for start in range(0, 4500, 1500):
        tails.append(tail := Tail(*options))
        count_on(process, range(start, start + 1200))
        file.write()
        tail.wait_for(lambda tail=tail, start=start: str(start + 1) in counted(tail))
        tail.stop(number)
        file.rotate()
        file.log.serial += 7
        count_on(process, range(start + 1200, start + 1500))
        file.write()
    with Tail(*options) as last:
        pass
    tails.append(last)
    assert counted(*tails) == once_each(4500)
    assert len({each["session"] for tail in tails for each in tail.lines}) == 1
    assert sum(int(count) for tail in tails for count in re.findall(r"missing.*\((\d+),", tail.err)) == 21
    assert counted(cli.run("report", tmp_path / "kept", "--format", "events")) == once_each(4500)


def test_a_restart_that_is_killed_while_it_reads_the_log_again_doubles_nothing(file, tmp_path):
    options = [file.path, *WATCH, "--state", tmp_path / "state"]
    with Tail(*options) as first:
        count_on(launch(file.log), range(2000))
        file.write()
    second = Tail(*options)
    second.stop(signal.SIGKILL)
    with Tail(*options) as third:
        pass
    assert counted(first, second, third) == once_each(2000)


def test_a_tree_keeps_its_name_when_a_restart_first_sees_it_at_another_time(file, tmp_path):
    options = [file.path, *WATCH, "--state", tmp_path / "state", "--record", tmp_path / "kept"]
    with Tail(*options) as first:
        process = launch(file.log)
        file.write()
        first.wait_for(lambda: first.lines)
        file.rotate()
        file.log.wait(5)
        count_on(process, range(5))
        file.write()
    os.unlink(f"{file.path}.1")
    with Tail(*options) as second:
        count_on(process, range(5, 10))
        file.write()
    assert len({each["session"] for each in first.lines + second.lines}) == 1
    assert counted(cli.run("report", tmp_path / "kept", "--format", "events")) == once_each(10)


def test_two_trees_with_one_pid_keep_their_own_names():
    checkpoint = Checkpoint("log", marks={"session skill-7-100": 900, "session skill-7-103": 800})
    publisher = Publisher(None, checkpoint)
    asked = [("skill-7-103", 500), ("skill-7-99", 950), ("skill-7-99", 10), ("skill-7-98", 20)]
    names = [publisher.name_for(*question) for question in asked]
    assert names == ["skill-7-103", "skill-7-99", "skill-7-100", "skill-7-98"]


@pytest.mark.parametrize("is_cut", [True, False])
def test_a_log_that_became_shorter_is_a_gap_and_loses_no_new_event(file, tmp_path, is_cut):
    options = [file.path, *WATCH, "--state", tmp_path / "state"]
    with Tail(*options):
        process = launch(file.log)
        file.write()
        size = file.path.stat().st_size
        count_on(process, range(100, 200))
        file.write()
    if is_cut:
        os.truncate(file.path, size)
    tails = []
    for start in (0, 10):
        count_on(process, range(start, start + 10))
        file.write()
        with Tail(*options) as tail:
            tails.append(tail)
    assert (counted(*tails), ["is shorter" in tail.err for tail in tails]) == (once_each(20), [is_cut, False])


def test_a_finding_is_not_repeated_after_a_restart_and_its_session_is_remembered(tmp_path):
    story = Story(tmp_path, forks=True)
    file = Growing(tmp_path, story.log)
    options = [
        file.path,
        "--session",
        tmp_path / f"{story.session}.jsonl",
        "--format",
        "json",
        "--state",
        tmp_path / "s",
    ]
    with Tail(*options) as first:
        with story.script() as script:
            script.read(KEY)
        story.save()
        file.write()
    with Tail(*options) as second:
        script.connect(("192.0.2.80", 8080))
        file.write()
    assert [each["rule"] for each in first.of_type("finding")] == ["secret-read"]
    later = {each["rule"]: each["tool_call"] for each in second.of_type("finding")}
    assert (later["secret-then-connection"], "secret-read" in later) == ("call1", False)


def test_state_that_is_broken_or_anothers_is_refused(file, tmp_path):
    with Tail(file.path, *WATCH, "--state", tmp_path / "s"):
        pass
    other = cli.spawn("tail", cli.CHECKOUT / "README.md", "--state", tmp_path / "s")
    assert (other.status, "its own --state" in other.err) == (2, True)
    (tmp_path / "s/tail.json").write_text("{")
    broken = cli.spawn("tail", file.path, "--state", tmp_path / "s")
    assert (broken.status, "tail.json:1: " in broken.err) == (2, True)


@pytest.mark.parametrize("is_logged", [True, False])
def test_an_event_waits_for_its_call_but_only_for_the_hold(tmp_path, is_logged):
    (tmp_path / "logs").mkdir()
    story = Story(tmp_path / "logs", forks=True)
    file = Growing(tmp_path, story.log)
    hold = 30 if is_logged else 2
    with Tail(file.path, "--session", tmp_path / "logs", "--format", "events", "--hold", hold) as tail:
        with story.bash("ls"):
            pass
        story.save()
        with story.script() as script:
            theft = script.read(KEY)
        file.write()
        tail.wait_for(lambda: "call1" in tail.out)
        if is_logged:
            story.save()
        tail.wait_for(lambda: theft in tail.out)
    assert {each["id"]: each["tool_call"] for each in tail.lines}[theft] == ("call2" if is_logged else None)


def test_a_link_or_fifo_in_a_followed_folder_gives_nothing_and_stalls_nothing(tmp_path):
    logs = tmp_path / "logs"
    logs.mkdir()
    hidden = Story(tmp_path, session="hidden")
    story = Story(logs, hidden.log)
    file = Growing(tmp_path, story.log)
    with Tail(file.path, "--session", logs, "--format", "json") as tail:
        for each in (hidden, story):
            with each.script() as script:
                script.read(KEY)
        os.mkfifo(logs / "a.jsonl")
        (logs / "b.jsonl").symlink_to(hidden.save()[0])
        story.save()
        file.write()
    assert {each["session"] for each in tail.of_type("finding")} == {story.session}
    assert {os.path.basename(each["source"]) for each in tail.of_type("gap")} == {"a.jsonl", "b.jsonl"}


def test_sighup_takes_up_a_changed_manifest_and_survives_a_broken_one(file, tmp_path):
    manifest = tmp_path / "m.yaml"
    manifest.write_text("name: other\n")
    with Tail(file.path, "--manifest", manifest, "--format", "events") as tail:
        for text, said in (
            ("name: [", "nothing was reloaded"),
            ("name: skill\n", "watching the profile skill"),
        ):
            manifest.write_text(text)
            tail.process.send_signal(signal.SIGHUP)
            tail.wait_for(lambda said=said: said in tail.err)
        count_on(launch(file.log), [0])
        file.write()
    assert counted(tail) == once_each(1)


def test_a_reloaded_rule_reaches_a_running_session(file, tmp_path):
    rule = "title: Ran {0}\nname: ran\nlogsource: {{category: process_creation}}\nlevel: high\n"
    rule += "detection: {{selection: {{Image|endswith: /{0}}}, condition: selection}}\n"
    (tmp_path / "r.yml").write_text(rule.format("nothing"))
    with Tail(file.path, "--profile", "skill", "--rules", tmp_path / "r.yml") as tail:
        process = launch(file.log)
        file.write()
        tail.wait_for(lambda: "is pid" in tail.out)
        (tmp_path / "r.yml").write_text(rule.format("tar"))
        tail.process.send_signal(signal.SIGHUP)
        tail.wait_for(lambda: "reloaded" in tail.err)
        process.run("tar")
        file.write()
    assert "HIGH Ran tar" in tail.out


def test_a_process_that_was_long_silent_is_still_watched(file):
    process, other = launch(file.log, "unconfined"), launch(file.log, "unconfined", ses=8)
    file.write()
    with Tail(file.path, "--from-start", "--pid", process.pid) as tail:
        for _ in range(3):
            file.log.wait(5000)
            file.log.serial += 2
            other.read("/etc/hosts")
            file.write()
            before = tail.out.count("gap")
            tail.wait_for(lambda before=before: tail.out.count("gap") > before)
        process.read(KEY)
        file.write()
    assert KEY in tail.out


def test_a_recording_cut_short_by_a_closed_pipe_says_so(file, tmp_path):
    count_on(launch(file.log), range(8000))
    file.write()
    with Tail(
        file.path, *WATCH, "--from-start", "--record", tmp_path / "kept", stdout=subprocess.PIPE
    ) as tail:
        tail.process.stdout.close()
        assert tail.process.wait(40) == 0
    assert "watching stopped before" in cli.run("report", tmp_path / "kept").out


@pytest.mark.integration
def test_as_auditds_plugin_it_never_makes_the_writer_wait_and_counts_what_it_drops(file):
    ours, theirs = socket.socketpair()
    with ours, theirs, Tail("-", *WATCH, stdin=theirs, stdout=subprocess.PIPE) as tail:
        tail.process.send_signal(signal.SIGSTOP)
        process = launch(file.log)
        reads = [process.read("/srv/app/" + "x" * 4000) for _ in range(12_000)]
        ours.settimeout(30)
        ours.sendall(file.take().encode())
        tail.process.send_signal(signal.SIGCONT)
        tail.process.terminate()
        seen = {json.loads(line)["id"] for line in tail.process.stdout}
    dropped = re.search(r"faster than they could be judged.*\(([\d,]+),", tail.err)
    assert 0 < len(seen) < len(reads) and int(dropped[1].replace(",", "")) > 1000


def test_a_reader_that_reads_nothing_does_not_keep_it_alive(file):
    count_on(launch(file.log), range(2000))
    file.write()
    with Tail(file.path, *WATCH, "--from-start", stdout=subprocess.PIPE) as tail:
        assert tail.stop() == 0


def test_a_terminal_shows_sessions_their_call_findings_and_gaps(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    story = Story(tmp_path, forks=True)
    file, (screen, terminal) = Growing(tmp_path, story.log), pty.openpty()
    os.set_blocking(screen, False)
    story.ask("Bash", command="python3 skill.py '[bold]x'")
    story.shell("python3 skill.py '[bold]x'").run("python3", "skill.py").read(KEY)
    story.log.serial += 3
    story.agent.read("/etc/hosts")
    session, _ = story.save()
    file.write()
    shown = bytearray()

    def foot():
        with suppress(BlockingIOError):
            shown.extend(os.read(screen, 1 << 16))
        return re.sub(r"\x1b\[[\d;]*m", "", shown.decode(errors="ignore")).rpartition("\x1b[J")[2]

    with Tail(file.path, "--from-start", "--session", session, stdout=terminal):
        wait_until(
            lambda: re.search(
                r"(?s)1 session. Findings: 1 high. Gaps: 1.*claude-code.*skill.py '\[bold\]x'", foot()
            ),
            foot,
        )
    assert KEY.encode() in shown
