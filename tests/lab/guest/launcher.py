"""Installs the package, and uses it as a user who has no sudo."""

import json
import os
import pwd
import shutil
import subprocess
import uuid
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from guest import machine, package, running, service, web
from guest.machine import sh
from guest.terminal import Screen
from support.tailing import wait_until

CEILING = Path("/etc/fencekernel/ceiling.yaml")
# The lab's web site has a private address, so a name reaches it only if this is trusted too.
ONLINE = f"""\
name: widget
runtimes: [shell, coreutils, python, hook]
capabilities:
  filesystem: {{write: ["./**"]}}
  process: {{execute: [curl]}}
  network: {{enabled: true, domains: [none.invalid], addresses: [{web.ADDRESS}]}}
"""


@cache
def install():
    if not shutil.which("fencekernel"):
        package.apt("install", package.package_file("checkout"))
    for name in ("other", "outsider"):
        sh("useradd", "--create-home", name, check=False)
    for name in ("agent", "other"):
        sh("usermod", "-aG", "fencekernel-users", name)
    assert machine.run(["sudo", "-n", "true"], "/").returncode != 0


def start(*argv, cwd="/", user="agent", env=None, **more):
    """Start a command as a user. It has no groups, as if it had logged in before it was added to ours."""
    entry = pwd.getpwnam(user)
    variables = machine.ENVIRONMENT | {"HOME": entry.pw_dir, "USER": user} | (env or {})
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    ids = {"user": entry.pw_uid, "group": entry.pw_gid, "extra_groups": []}
    return subprocess.Popen([*map(str, argv)], cwd=cwd, env=variables, text=True, **ids, **streams | more)


def finish(process, text=None):
    try:
        process.output, process.errors = process.communicate(text, timeout=300)
    finally:
        process.kill()
    print(f"$ {' '.join(process.args)[:300]} -> {process.returncode}\n{process.output}{process.errors}")
    return process


def command(*words, **options):
    return finish(start("fencekernel", *words, **options))


def listed(kind, *more, **options):
    """Return the list that `ps` or `grants` prints."""
    (found,) = json.loads(command(kind, "--format", "json", *more, **options).output).values()
    return found


def project(manifest=None, files=()):
    return running.fresh("widget", dict(files) | ({"manifest.yaml": manifest} if manifest else {}))


@contextmanager
def ceiling(text):
    before = CEILING.read_text()
    CEILING.write_text(text)
    try:
        yield
    finally:
        CEILING.write_text(before)


class Shell:
    """A confined shell that stays up, and runs one command after another."""

    def __init__(self, argv, cwd, **options):
        self.process = start(*argv, cwd=cwd, stdin=subprocess.PIPE, **options)
        self.id = self.run("echo $FENCEKERNEL_RUN_ID")[1].strip()

    def send(self, script):
        self._mark = uuid.uuid4().hex
        self.process.stdin.write(f"{{ {script}\n}} 2>&1 </dev/null; printf '\\n{self._mark} %s\\n' $?\n")
        self.process.stdin.flush()

    def result(self):
        lines = []
        while not (line := self.process.stdout.readline()).startswith(self._mark):
            assert line, finish(self.process).errors
            lines.append(line)
        print("".join(lines))
        return int(line.split()[1]), "".join(lines)

    def run(self, script):
        """Return the status and the output."""
        self.send(script)
        return self.result()

    def can(self, script):
        return self.run(script)[0] == 0

    def close(self):
        return finish(self.process, "exit 0\n") if self.process.returncode is None else self.process


@contextmanager
def confined_shell(root, *options, **more):
    shell = Shell(["fencekernel", "run", "manifest.yaml", "--trust", *options, "--", "bash"], root, **more)
    try:
        yield shell
    finally:
        shell.close()


class Approver(Screen):
    """`fencekernel approve`, on a terminal."""

    def __init__(self):
        super().__init__(["fencekernel", "approve"], "/", machine.ENVIRONMENT, as_agent=True)
        self.wait_for("Waiting for requests")

    def request(self, wanted):
        """Wait for a request that has this text, rejecting any others, and return how it is shown."""
        while True:
            self.wait_for("[s]top and quarantine?")
            shown, self._output = self.text, b""
            print(shown)
            if "".join(wanted.split()) in shown.rpartition("asksto")[2]:
                return shown
            self.type("n\n")

    def answer(self, text, result):
        self.type(f"{text}\n")
        self.wait_for(result)


def recording_of(run_id, *, has_log=None):
    """Return the folder in which the service has finished a recording of this run.

    A run has two if its agent's log began late: one from before the log, and one with it. `has_log` chooses.
    """
    wanted = [f'"type": "run", "id": "{run_id}"']
    if has_log is not None:
        wanted.append(f'"has_log": {json.dumps(has_log)}')

    def found():
        parts = service.SESSIONS.glob("*/*.jsonl")
        finished = (part for part in parts if not part.with_suffix(".open").exists())
        matching = (part for part in finished if all(text in part.read_text() for text in wanted))
        return next((part.parent for part in matching), None)

    return wait_until(found, service.said, seconds=300)


def run_processes():
    """Return the pids of the processes that are under a run's profile."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            found += [int(pid)] if ".run-" in Path(f"/proc/{pid}/attr/apparmor/current").read_text() else []
    return found
