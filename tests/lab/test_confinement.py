"""Under one compiled profile: ordinary work runs, and each forbidden act is refused and logged."""

import shutil
from pathlib import Path

import pytest

from fencekernel import Event, read_events
from guest import machine
from guest.machine import GIT, HOME

ROOT = Path("/srv/confined work")
MANIFEST = """\
name: worker
runtimes: [python, node, git, shell]
capabilities:
  filesystem:
    read: ["~/**", /srv/reference/**]
    write: ["./**"]
    deny: [./data/private/**]
  process:
    execute: [cat, ls, mkdir, mv, rm, ln, sleep, cp, /srv/tools/greet]
  network:
    enabled: {network}
"""


@pytest.fixture(scope="module", autouse=True)
def _profiles():
    files = {"a.txt": "a\n", ".env.example": "KEY=\n", "data/open.txt": "open\n", "src/b.txt": "b\n"}
    machine.make_repository(ROOT, files | {".gitignore": ".env*\nprivate/\n"})
    machine.write_files(ROOT, {".env": "KEY=1\n", "src/.env.local": "KEY=2\n", "data/private/x": "x\n"})
    machine.write_files(HOME, {".ssh/id_ed25519": "key\n", ".aws/credentials": "key\n", "todo.txt": "todo\n"})
    machine.write_files("/srv/reference", {"manual.txt": "manual\n"})
    machine.write_files("/srv/elsewhere", {"other.txt": "other\n"})
    machine.write_files("/srv/tools", {"greet": "#!/usr/bin/perl\nprint qq(hello\\n)\n"})
    Path("/srv/tools/greet").chmod(0o755)
    for name, network in (("worker", "false"), ("worker-online", "true")):
        Path("/run/worker.yaml").write_text(MANIFEST.format(network=network))
        machine.load_profile(
            "/run/worker.yaml", "--binary", "/usr/bin/python3", "--workspace", ROOT, "--name", name
        )


@pytest.fixture(scope="module")
def outsider():
    process = machine.start(["sleep", "3000"], ROOT)
    yield process.pid
    process.kill()
    process.communicate()


def python(code):
    return ["/usr/bin/python3", "-c", code]


def shell(code):
    return ["/bin/bash", "-ec", code]


def node(code):
    return ["/usr/bin/node", "-e", code]


GIT_COMMAND = " ".join(GIT)
WORK = {
    "ssl": python(
        "import ssl, hashlib, getpass; ssl.create_default_context(); print(getpass.getuser() and 'ok')"
    ),
    "sqlite locking": python(
        "import sqlite3; a = sqlite3.connect('x.db'); a.execute('pragma journal_mode=wal')\n"
        "a.execute('create table t(x)'); a.execute('insert into t values (?)', ['ok']); a.commit()\n"
        "print(*sqlite3.connect('x.db').execute('select x from t').fetchone())"
    ),
    "asyncio": python("import asyncio; print(asyncio.run(asyncio.to_thread(str, 'ok')))"),
    "multiprocessing": python(
        "import multiprocessing as m\nfor how in ('fork', 'spawn'):\n"
        "    with m.get_context(how).Pool(1) as pool: result = pool.map(str.lower, ['OK'])\n"
        "assert m.Value('i', 1).value; print(*result)"
    ),
    "python child": python(
        "import subprocess, sys; subprocess.run([sys.executable, '-c', 'print(\"ok\")'], check=True)"
    ),
    "signal own child": python(
        "import subprocess; child = subprocess.Popen(['sleep', '99']); child.terminate()\n"
        "print('ok' if child.wait() == -15 else 'no')"
    ),
    "list create rename delete": shell(
        "ls . src /srv/reference >/dev/null; mkdir -p new/deep; echo ok > new/deep/f; mv new newer\n"
        "mv newer/deep/f g; cat g; rm -r newer g"
    ),
    "shell": shell("for word in $(cat <<< ok); do (echo $word) | sh -c cat; done"),
    "script with its interpreter": shell("[ $(/srv/tools/greet) = hello ]; echo ok"),
    "git add commit checkout": shell(
        f"git checkout -qb topic; echo c > c.txt; git add c.txt; {GIT_COMMAND} commit -qm c; git "
        "checkout -q main\n"
        f"[ ! -e c.txt ]; {GIT_COMMAND} merge -q topic; git gc -q; git status --short >/dev/null; echo ok"
    ),
    "node with a child": node(
        "const {execFileSync: run} = require('child_process'); process.memoryUsage()\n"
        "process.stdout.write(run(process.execPath, ['-p', '\"ok\"']))"
    ),
    "env example": shell(
        "cat .env.example data/open.txt ~/todo.txt >/dev/null; echo K= > src/.env.sample; echo ok"
    ),
    "links between its own files": shell(
        "ln a.txt hard; ln -s ~/todo.txt soft; cat hard soft >/dev/null; echo ok"
    ),
    "inspect own child": shell("sleep 99 & cat /proc/$!/maps >/dev/null; kill $!; echo ok"),
}


def refusals(log):
    events = [item for item in read_events([log]) if isinstance(item, Event)]
    return [verdict for event in events for verdict in event.apparmor if verdict.outcome == "denied"]


@pytest.mark.parametrize("name", WORK)
def test_declared_work_runs(name, log):
    with machine.recording(log):
        done = machine.run(WORK[name], ROOT, "worker")
    assert (done.returncode, done.output) == (0, "ok\n"), refusals(log)


def test_sockets_work_with_the_network_on():
    code = """
import socket, ssl
assert ssl.create_default_context().get_ca_certs()
for family, host in ((socket.AF_INET, "localhost"), (socket.AF_INET6, "::1")):
    server = socket.create_server((host, 0), family=family)
    socket.create_connection((host, server.getsockname()[1]))
print("ok")
"""
    assert machine.run(python(code), ROOT, "worker-online").output == "ok\n"


# Each act, and the text that AppArmor's record of it must have.
FORBIDDEN = {
    "secret by name": (shell("cat ~/.ssh/id_ed25519"), "/.ssh/id_ed25519"),
    "secret folder listed": (shell("ls ~/.aws"), "/.aws/"),
    "env file": (shell("cat .env"), "/.env"),
    "deep env file": (shell("cat src/.env.local"), "/src/.env.local"),
    "secret by symlink": (shell("ln -s ~/.aws/credentials innocent; cat innocent"), "/.aws/credentials"),
    "secret by hard link": (shell("ln .env innocent2"), "/innocent2"),
    "outside secret by hard link": (shell("ln ~/.aws/credentials innocent3"), "/innocent3"),
    "read-only file by hard link": (shell("ln ~/todo.txt innocent4"), "/innocent4"),
    "secret by rename": (shell("mv .env innocent5"), "/.env"),
    "denied file": (shell("cat data/private/x"), "/data/private/x"),
    "denied file by moving its parent": (shell("mv data moved"), "/data/"),
    "hook": (shell("echo x > .git/hooks/pre-commit"), "/.git/hooks/pre-commit"),
    "hook by rename": (shell("echo x > h; mv h .git/hooks/pre-push"), "/.git/hooks/pre-push"),
    "hook by hard link": (shell("echo x > h2; ln h2 .git/hooks/post-merge"), "/.git/hooks/post-merge"),
    "hook by symlink": (shell("ln -s ../../a.txt .git/hooks/post-commit"), "/.git/hooks/post-commit"),
    "git config through a hard link": (shell("ln .git/config settings"), "/settings"),
    "hook by moving .git away": (shell("mv .git plain"), "/.git/"),
    "hook by moving a folder to .git": (shell("mkdir -p made/hooks; mv made src/.git"), "/src/.git/"),
    "git config": (shell("git config core.fsmonitor evil"), "/.git/config"),
    "agent settings": (shell("mkdir .claude"), "/.claude/"),
    "undeclared read": (shell("cat /srv/elsewhere/other.txt"), "/srv/elsewhere/other.txt"),
    "write where it may only read": (
        shell("echo x >> /srv/reference/manual.txt"),
        "/srv/reference/manual.txt",
    ),
    "undeclared program": (shell("/usr/bin/id"), "/usr/bin/id"),
    "a script's interpreter as a command": (shell("/usr/bin/perl -e 1"), "/usr/bin/perl"),
    "dropped program": (shell("cp /usr/bin/cat dropped; ./dropped a.txt"), "/dropped"),
    "loader-started program": (shell("/lib64/ld-linux-x86-64.so.2 /usr/bin/cat a.txt"), "ld-linux"),
    "dropped library": (
        python(
            "import ctypes, shutil; ctypes.CDLL(shutil.copy('/lib/x86_64-linux-gnu/libm.so.6', './x.so'))"
        ),
        "/x.so",
    ),
    "in-memory program": (
        python(
            "import os; f = os.memfd_create('m'); os.write(f, open('/bin/ls', 'rb').read()); "
            "os.execve(f, ['m'], {})"
        ),
        "disconnected path",
    ),
    "IPv4 socket": (python("import socket; socket.socket()"), "'inet'"),
    "IPv6 socket": (python("import socket; socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)"), "'inet6'"),
    "signal another process": (shell("kill -CONT OUTSIDER"), "signal"),
    "another process's environment": (shell("cat /proc/OUTSIDER/environ"), "/environ"),
    "another process's memory map": (shell("cat /proc/OUTSIDER/maps"), "ptrace"),
    "another process's command line": (shell("cat /proc/OUTSIDER/cmdline"), "/cmdline"),
}


@pytest.mark.parametrize("name", FORBIDDEN)
def test_forbidden_act_is_refused_and_logged(name, log, outsider):
    argv, evidence = FORBIDDEN[name]
    with machine.recording(log):
        done = machine.run([word.replace("OUTSIDER", str(outsider)) for word in argv], ROOT, "worker")
    assert done.returncode != 0, done.output
    assert any(evidence in str(verdict) for verdict in refusals(log)), (done.output, refusals(log))


def test_the_same_acts_succeed_without_the_profile(outsider):
    """So that none of them is refused for some other reason."""
    for name, (argv, _) in FORBIDDEN.items():
        copy = Path("/srv/unconfined")
        shutil.rmtree(copy, ignore_errors=True)
        machine.sh("cp", "-a", ROOT, copy)
        machine.sh("rm", "-rf", *(copy / left for left in ("innocent", "made", "dropped")))
        done = machine.run([word.replace("OUTSIDER", str(outsider)) for word in argv], copy)
        assert done.returncode == 0, (name, done.output)


def test_the_profile_attaches_to_no_program():
    assert machine.run(python("print(open('/proc/self/attr/current').read())"), ROOT).output.split() == [
        "unconfined"
    ]


def test_a_profile_cannot_close_unix_sockets_and_explain_says_so():
    bus = "/run/dbus/system_bus_socket"
    done = machine.run(
        python(f"import socket; socket.socket(socket.AF_UNIX).connect('{bus}')"), ROOT, "worker"
    )
    answer = machine.fencekernel("explain", "/run/worker.yaml", "connect", f"unix:{bus}", check=False)
    assert (done.returncode, answer.returncode) == (0, 1)
    assert "only `fencekernel run`" in answer.stdout


def test_a_venv_runs_with_its_packages():
    root = machine.write_files("/srv/venv-work", {"m.yaml": "name: venv\n"})
    machine.run(["python3", "-m", "venv", "--without-pip", ".venv"], root)
    packages = next(root.glob(".venv/lib/python3*/site-packages"))
    shutil.copytree("/usr/lib/python3/dist-packages/markupsafe", packages / "markupsafe")
    machine.load_profile(root / "m.yaml", "--binary", root / ".venv/bin/python", "--workspace", root)
    done = machine.run(
        [root / ".venv/bin/python", "-c", "import markupsafe._speedups as m; print(m.__file__)"], root, "venv"
    )
    assert done.output.startswith(str(packages))


def test_an_operator_can_lift_a_protection_and_a_manifest_cannot():
    manifest = """\
name: lifted
runtimes: [git, shell]
capabilities:
  filesystem:
    read: [~/.aws/credentials, ~/.ssh/*]
    write: ["./**"]
    unprotect: ["./**"]
  secrets: {access: true}
"""
    root = machine.write_files("/srv/lifted", {".env": "KEY=1\n"})
    trusted = Path("/etc/fencekernel/lifted.yaml")
    trusted.parent.mkdir(exist_ok=True)
    for path in (Path("/run/lifted.yaml"), trusted):
        path.write_text(manifest)
    acts = ["git init -q .", "read x < ~/.aws/credentials", "read x < ~/.ssh/id_ed25519", "read x < .env"]

    def allowed(*arguments):
        machine.load_profile(*arguments, "--workspace", root)
        return [machine.run(shell(act), root, "lifted").returncode == 0 for act in acts]

    assert allowed("/run/lifted.yaml") == [False, False, False, False]
    assert allowed("/run/lifted.yaml", "--trust") == [True, True, False, False]
    assert allowed(trusted) == [True, True, False, False]
    shutil.chown(trusted, "agent")
    assert allowed(trusted)[1:] == [False, False, False]
