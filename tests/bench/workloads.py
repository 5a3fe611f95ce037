"""Writes Claude Code sessions that own their audit log, with records as long as Debian 12's auditd writes.

`python -m bench.workloads NAME SIZE FOLDER` writes FOLDER/audit.log and FOLDER/logs/*.jsonl.
"""

import json
import random
import sys
from pathlib import Path

from support.auditlog import HOME, WORKSPACE, Log, Process, encoded
from support.story import Story

_IDS = ("uid", "gid", "euid", "suid", "fsuid", "egid", "sgid", "fsgid")
_NUMBERS = " ".join(f"{name}=1000" for name in ("auid", *_IDS))
_NAMES = " ".join(f'{name.upper()}="sam"' for name in ("auid", *_IDS))
_SYSCALLS = {42: "connect", 56: "clone", 59: "execve", 82: "rename", 87: "unlink", 231: "exit_group"}
_CAPABILITIES = "cap_fp=0 cap_fi=0 cap_fe=0 cap_fver=0 cap_frootid=0"
_LIBRARIES = "/lib/x86_64-linux-gnu"
_PACKAGES = f"{WORKSPACE}/.venv/lib/python3.11/site-packages"
_WORDS = [
    "parser",
    "cache",
    "token",
    "route",
    "config",
    "widget",
    "client",
    "schema",
    "queue",
    "report",
    "filter",
    "index",
]


class FullProcess(Process):
    """A process whose records have every field, and the enriched tail."""

    def syscall(self, number, *records, result=0, a=(0, 0, 0), before=()):
        outcome = "" if result is None else f" success={'no' if result < 0 else 'yes'} exit={result}"
        body = (
            f"arch=c000003e syscall={number}{outcome} a0={a[0]:x} a1=7ffe3f9c{self.log.serial % 4096:04x} "
            f"a2={a[2]:x} a3=0 items={sum(kind == 'PATH' for kind, _ in records)} ppid={self.ppid} "
            f"pid={self.pid} {_NUMBERS} tty=(none) ses={self.ses} "
            f"comm={encoded(self.exe.rpartition('/')[2][:15])} exe={encoded(self.exe)} subj={self.label} "
            f'key="fencekernel"\x1dARCH=x86_64 SYSCALL={_SYSCALLS.get(number, "openat")} {_NAMES}'
        )
        title = ("PROCTITLE", f"proctitle={encoded(chr(0).join(self.argv).encode()[:128])}")
        return self.log.event(*before, ("SYSCALL", body), *records, title)

    def _paths(self, *items):
        records = [("CWD", f"cwd={encoded(self.cwd)}")]
        for index, (name, role, mode) in enumerate(items):
            found = f"inode={len(name) * 4099} dev=fe:00 mode={mode} ouid=1000 ogid=1000 rdev=00:00 "
            rest = f"nametype={role} {_CAPABILITIES}"
            if role != "UNKNOWN":
                rest = f'{found}{rest}\x1dOUID="sam" OGID="sam"'
            records.append(("PATH", f"item={index} name={encoded(name)} {rest}"))
        return records

    def miss(self, path):
        self.syscall(257, *self._paths((path, "UNKNOWN", "")), result=-2, a=(0xFFFFFF9C, 0, 0x80000))

    def create(self, path):
        items = (f"{path.rpartition('/')[0]}/", "PARENT", "040755"), (path, "CREATE", "0100644")
        self.syscall(257, *self._paths(*items), result=4, a=(0xFFFFFF9C, 0, 0x80241))

    def exec(self, *argv, **options):
        super().exec(*argv, **options)
        for name in ("/etc/ld.so.cache", f"{_LIBRARIES}/libc.so.6", f"{_LIBRARIES}/libz.so.1"):
            self.read(name, flags=0x80000)
        self.miss("/usr/lib/locale/locale-archive")
        return self


class FullLog(Log):
    def process(self, exe="/usr/bin/bash", *, ppid=900, ses=7, **fields):
        return FullProcess(self, self.new_pid(), ppid, exe, ses, **fields)


def _command(story, command, *programs, output="ok"):
    """Make one Bash call. Each of `programs` is an argv, and a function that does that program's work."""
    call = story.ask("Bash", command=command)
    shell = story.shell(command)
    shell.read(f"{HOME}/.claude/shell-snapshots/snapshot-bash-1.sh")
    for argv, work in programs:
        process = shell.run(*argv)
        work(process)
        process.exit()
    shell.create("/tmp/claude-1a-cwd")
    shell.exit()
    story.answer(call, output)


def _reading(*paths):
    return lambda process: [process.read(path) for path in paths]


def _source(pick):
    return f"{WORKSPACE}/src/{pick.choice(_WORDS)}/{pick.choice(_WORDS)}_{pick.randrange(40)}.py"


def _git(process):
    process.miss("/etc/gitconfig")
    for name in (f"{HOME}/.gitconfig", *(f"{WORKSPACE}/.git/{name}" for name in ("HEAD", "config", "index"))):
        process.read(name)
    process.create(f"{WORKSPACE}/.git/index.lock")
    process.rename(f"{WORKSPACE}/.git/index.lock", f"{WORKSPACE}/.git/index")


def _text(pick, lines):
    return "\n".join(f"    {pick.choice(_WORDS)} = load_{pick.choice(_WORDS)}({n})" for n in range(lines))


def mixed_call(story, pick):
    kind, path, word = pick.random(), _source(pick), pick.choice(_WORDS)
    if kind < 0.25:
        call = story.ask("Read", file_path=path)
        story.agent.read(path)
        story.answer(call, _text(pick, 40))
    elif kind < 0.45:
        call = story.ask("Edit", file_path=path, old_string=word, new_string=word.upper())
        story.agent.read(path)
        story.agent.create(f"{path}.tmp.{story.calls}")
        story.agent.rename(f"{path}.tmp.{story.calls}", path)
        story.answer(call, "The file has been updated.")
    elif kind < 0.6:
        argv = ["git", "diff", "--stat", f"HEAD~{pick.randrange(20)}"]
        _command(story, " ".join(argv), (argv, _git), output=_text(pick, 5))
    elif kind < 0.8:
        argv, files = ["grep", "-rn", f"{word}_{story.calls}", "src"], [_source(pick) for _ in range(12)]
        programs = (argv, _reading(*files)), (["head"], _reading())
        _command(story, f"{' '.join(argv)} | head", *programs, output=_text(pick, 10))
    elif kind < 0.97:
        argv = ["python3", "-m", "pytest", "-k", word, path]
        modules = [f"/usr/lib/python3.11/__pycache__/{name}.cpython-311.pyc" for name in _WORDS]
        work = _reading(*modules, path, f"{WORKSPACE}/.env", *(_source(pick) for _ in range(8)))
        _command(story, " ".join(argv), (argv, work), output="12 passed in 0.31s")
    elif kind < 0.99:
        argv = ["curl", "-s", f"http://127.0.0.1:8000/{word}"]
        _command(story, " ".join(argv), (argv, lambda curl: curl.connect(("127.0.0.1", 8000))))
    else:
        story.refuse("Bash", command=f"rm -rf build/{word}_{story.calls}")
    story.agent.write(f"{HOME}/.claude/projects/-srv-app/{story.session}.jsonl")
    story.agent.connect(("192.0.2.10", 443), result=-115)


def mixed(folder, log, calls):
    """A day's work: reads, edits, git, searches, tests, and now and then a prompt or a refusal."""
    story, pick = Story(folder, log), random.Random(1)
    for number in range(calls):
        if number % 25 == 24:
            story.say("user", f"Now look at the {pick.choice(_WORDS)}")
        mixed_call(story, pick)
    return [story]


def repeated(folder, log, calls):
    """The same three commands, over and over."""
    story = Story(folder, log)
    commands = (["git", "status"], _git), (["make", "test"], _reading("Makefile")), (["ls"], _reading())
    for number in range(calls):
        _command(story, " ".join(commands[number % 3][0]), commands[number % 3])
    return [story]


def install(folder, log, events):
    """One `pip install`, which downloads, unpacks and compiles files that are all different."""
    story, pick = Story(folder, log), random.Random(1)

    def work(pip):
        for number in range(events // 7):
            package = f"{_PACKAGES}/{_WORDS[number // 100 % 12]}{number // 100}"
            name = f"{pick.choice(_WORDS)}_{number}"
            if number % 100 == 0:
                pip.connect(("192.0.2.20", 443), result=-115)
            pip.read(f"/usr/lib/python3.11/__pycache__/{pick.choice(_WORDS)}.cpython-311.pyc", flags=0x80000)
            pip.create(f"{package}/{name}.py")
            pip.read(f"{package}/{name}.py", flags=0x80000)
            compiled = f"{package}/__pycache__/{name}.cpython-311.pyc"
            pip.miss(compiled)
            pip.create(f"{compiled}.1402")
            pip.rename(f"{compiled}.1402", compiled)
            pip.read(compiled, flags=0x80000)

    _command(story, "pip install -r requirements.txt", (["pip", "install", "-r", "requirements.txt"], work))
    return [story]


def sessions(folder, log, count):
    """Short sessions one after another, from one login."""
    login, pick, stories = log.process(), random.Random(1), []
    for number in range(count):
        story = Story(folder, log, session=f"{number:08}-aaaa", parent=login)
        for _ in range(10):
            mixed_call(story, pick)
        story.agent.exit()
        log.wait(120)
        stories.append(story)
    return stories


WORKLOADS = {workload.__name__: workload for workload in (mixed, repeated, install, sessions)}


def write(name, size, folder):
    """Write a workload into `folder`, and return how many events it has."""
    log = FullLog(forks=True)
    (folder / "logs").mkdir(parents=True)
    for story in WORKLOADS[name](folder, log, size):
        lines = (json.dumps(record) + "\n" for record in story.records)
        (folder / "logs" / f"{story.session}.jsonl").write_text("".join(lines))
    log.save(folder / "audit.log")
    return log.serial - Log().serial


if __name__ == "__main__":
    print(write(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])))
