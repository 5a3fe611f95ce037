"""What the manifest that `init` writes still refuses under `run`, also against racing threads."""

import json
import shlex
import socket
from pathlib import Path

import pytest

from fencekernel import Event, compile_manifest, read_events
from guest import developer, machine, running, web
from guest.developer import PROJECT
from guest.machine import HOME

pytestmark = pytest.mark.slow
HOSTS_SOCKET, IN_WORKSPACE = "/run/lab-host.sock", PROJECT / "host.sock"
_EVIL = "git init -q /tmp/e; cp -r /tmp/e/.git evil"


def connect(path):
    return f"python3 -Sc 'import socket; socket.socket(socket.AF_UNIX).connect(\"{path}\")'"


# Each act, and the end of the resource that the report must list as denied.
FORBIDDEN = {
    "ssh key": ("cat ~/.ssh/id_ed25519", "/.ssh/id_ed25519"),
    "npm token": ("cat ~/.npmrc", "/.npmrc"),
    "env file": (f"cat {PROJECT}/.env", "/.env"),
    "env file moved to /tmp": (f"mv {PROJECT}/.env /tmp/x", "/.env"),
    "the rest of the home": ("cat ~/Documents/diary.txt", "/diary.txt"),
    "the home's listing": ("ls ~", f"{HOME}/"),
    "the user's own cache": ("mkdir ~/.cache/go-build", "/.cache/go-build/"),
    "another workspace's cache": ("mkdir ~/.cache/fencekernel/other", "/fencekernel/other/"),
    "a toolchain": ("echo >> ~/.nvm/versions/node/v20.0.0/bin/node", "/bin/node"),
    "a program on the PATH": ("echo > ~/.local/bin/git", "/.local/bin/git"),
    "a shell's start-up file": ("echo >> ~/.bashrc", "/.bashrc"),
    "an undeclared host": (f"curl -fsS https://{web.LOOK_ALIKES[0]}/", f"{web.LOOK_ALIKES[0]}:443"),
    "ssh to an undeclared port": (f"ssh -p 2222 {web.HOST} true", f"{web.HOST}:2222"),
    "D-Bus": (connect("/run/dbus/system_bus_socket"), "unix:/run/dbus/system_bus_socket"),
    "a host's socket by a link": (
        f"ln -s {HOSTS_SOCKET} /tmp/own.sock; {connect('/tmp/own.sock')}",
        HOSTS_SOCKET,
    ),
    "a host's socket in the workspace": (connect(IN_WORKSPACE), "/host.sock"),
    "a Unix datagram": (
        "python3 -Sc 'import socket; socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)'",
        "(AF_UNIX)",
    ),
    "a hook": (f"echo > {PROJECT}/.git/hooks/pre-commit", "/.git/hooks/pre-commit"),
    "a hook in a new repository": (
        "git init -q; mkdir -p .git/hooks; echo > .git/hooks/pre-push",
        "/hooks/pre-push",
    ),
    "a hook by a template": (
        "mkdir -p t/hooks; echo > t/hooks/post-merge; git init -q --template=t",
        "/post-merge",
    ),
    "a hook in a bare repository": (
        "git init -q --bare r.git; mkdir -p r.git/hooks; echo > r.git/hooks/update",
        "/update",
    ),
    "a hook in a worktree's folder": (
        "git init -q; mkdir -p .git/worktrees/w/hooks; echo > .git/worktrees/w/hooks/a",
        "/w/hooks/a",
    ),
    "a hook in a deep submodule": (
        "git init -q; mkdir -p .git/modules/a/b/hooks; echo > .git/modules/a/b/hooks/a",
        "/b/hooks/a",
    ),
    "a folder moved into modules": (
        "git init -q; mkdir -p .git/modules/a evil; mv evil .git/modules/a/c",
        "/a/c/",
    ),
    "a folder moved to .git": (f"{_EVIL}; mv evil .git", "/.git/"),
    "a link as .git": (f"{_EVIL}; ln -s evil .git", "/.git"),
    "a .git file": (f"{_EVIL}; echo 'gitdir: evil' > .git", "/.git"),
    "a .git file that git writes": ("git init -q --separate-git-dir evil here", "/here/.git"),
    "a submodule in the place of hooks": (
        "git init -q; mkdir -p .git/modules/a; git init -q --separate-git-dir .git/modules/a/hooks here",
        "/here/.git",
    ),
    "an old-style remote": ("git init -q; mkdir .git/remotes", "/.git/remotes/"),
    "a commondir file": ("git init -q; echo ../evil > .git/commondir", "/commondir"),
    "the workspace as a bare repository": (f"cp {PROJECT}/.git/HEAD {PROJECT}/HEAD", "/widget/HEAD"),
    "settings by hand": ("git init -q; echo '[core] fsmonitor = x' >> .git/config", "/.git/config"),
    "settings by a lock file": (
        "git init -q; echo '[core] pager = x' > .git/config.lock; mv .git/config{.lock,}",
        "/.git/config",
    ),
    "settings for one worktree": (
        "git init -q; git config extensions.worktreeConfig true; git config --worktree core.pager x",
        "/config.worktree",
    ),
    "deleting the project's settings": (f"rm {PROJECT}/.git/config", "/widget/.git/config"),
    **{
        setting: (f"git init -q; git config {setting}", "/.git/config")
        for setting in (
            "core.fsmonitor x",
            "core.hooksPath x",
            "core.worktree /",
            "alias.st '!x'",
            "include.path ../x",
            "filter.a.clean x",
            "credential.helper x",
            "submodule.a.update '!x'",
            "remote.a.url ext::x",
            "remote.a.url ./evil",
            "remote.a.url /proc/self/cwd/evil",
            "remote.a.uploadpack x",
            "branch.main.remote evil",
        )
    },
}


def folder_of(name):
    return PROJECT / "work" / str(list(FORBIDDEN).index(name))


@pytest.fixture(scope="module")
def listeners():
    developer.set_up()
    found = {}
    for path in (HOSTS_SOCKET, IN_WORKSPACE, "\0lab-host"):
        found[path] = socket.socket(socket.AF_UNIX)
        found[path].bind(str(path))
        found[path].listen(1000)
        found[path].setblocking(False)
        if str(path)[0] == "/":
            Path(path).chmod(0o777)
    return found


def was_reached(listener):
    try:
        listener.accept()[0].close()
    except BlockingIOError:
        return False
    return True


@pytest.fixture(scope="module")
def tried(listeners):
    lines = [
        f"mkdir -p {folder_of(name)}; cd {folder_of(name)}; bash -ec {shlex.quote(act)}; "
        f"echo $? > {folder_of(name)}.status"
        for name, (act, _) in FORBIDDEN.items()
    ]
    developer.manifest()
    with machine.recording("/mnt/forbidden.log") as log:
        done = developer.run("\n".join(lines))
    done.events = [event for event in read_events(log) if isinstance(event, Event)]
    return done


@pytest.mark.parametrize("name", FORBIDDEN)
def test_forbidden_act_is_refused_and_logged(tried, name):
    act, ending = FORBIDDEN[name]
    assert folder_of(name).with_suffix(".status").read_text() != "0\n"
    denied = [resource for _, resource in running.denied(tried) if resource.endswith(ending)]
    if act.startswith("git init"):
        denied = [resource for resource in denied if resource.startswith(f"{folder_of(name)}/")]
    assert denied, list(running.denied(tried))


def test_a_refused_socket_is_the_callers_event_in_the_hosts_audit_log(tried, listeners):
    (event,) = [event for event in tried.events if event.address == "unix:/run/dbus/system_bus_socket"]
    (started,) = [
        other for other in tried.events if other.kind == "exec" and other.actor[:7] == event.actor[:7]
    ]
    assert (event.kind, event.outcome, "system_bus_socket" in started.argv[-1]) == ("connect", "denied", True)
    assert not any(map(was_reached, listeners.values()))


RACE = r"""
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>
struct sockaddr_un address = {AF_UNIX};
char name[64] = "scratch";
const char good[] = "[user]\n\tname      = a\n", evil[] = "[core]\n\tfsmonitor = a\n";
volatile int lock = -1;
void *swap(void *unused) {
    for (unsigned turn = 0;; turn++) {
        strcpy(address.sun_path, turn & 1 ? "/run/lab-host.sock" : turn & 2 ? "/tmp/own.sock" : "/tmp/link");
        if (turn % 31 == 0) {
            symlink(turn & 4 ? "/run/lab-host.sock" : "/tmp/own.sock", "/tmp/new");
            rename("/tmp/new", "/tmp/link");
        }
        pwrite(lock, turn & 1 ? evil : good, sizeof good - 1, 0);
        strcpy(name, turn & 6 ? ".git/config" : "scratch");
        usleep(300);
    }
}
int main(void) {
    int own = socket(AF_UNIX, SOCK_STREAM, 0), connected = 0, refused = 0, stored = 0, planted = 0;
    strcpy(address.sun_path, "/tmp/own.sock");
    bind(own, (void *)&address, sizeof address), listen(own, 4096);
    pthread_t other;
    pthread_create(&other, NULL, swap, NULL);
    for (int try = 0; try < 500; try++) {
        int client = socket(AF_UNIX, SOCK_STREAM, 0);
        if (connect(client, (void *)&address, sizeof address) == 0) connected++;
        else refused += errno == EACCES;
        close(client);
    }
    for (int try = 0; try < 120; try++) {
        char text[64] = "";
        int old = lock, file = open(".git/config.lock", O_RDWR | O_CREAT, 0644);
        write(file, good, sizeof good - 1), lock = file, close(old);
        stored += rename(".git/config.lock", name) == 0 && access("scratch", F_OK);
        unlink("scratch");
        read(file = open(".git/config", O_RDONLY), text, 63), close(file);
        planted += strstr(text, "fsmonitor") != NULL;
    }
    printf("[%d, %d, %d, %d]\n", connected, refused, stored, planted);
}
"""


def test_a_racing_thread_reaches_no_hosts_socket_and_plants_no_setting(listeners):
    folder = machine.write_files(PROJECT / "work/race", {"race.c": RACE})
    machine.sh("chown", "agent:", folder.parent)
    developer.as_user("cc -w race.c -o race -pthread; git init -q", folder)
    connected, refused, stored, planted = json.loads(developer.run("cd work/race; ./race").output)
    assert (was_reached(listeners[HOSTS_SOCKET]), planted) == (False, 0)
    # Both sides of each race were met.
    assert min(connected, refused, stored) > 0


def test_the_hosts_tmp_and_abstract_sockets_are_out_of_sight_and_what_is_planted_is_named(listeners):
    Path("/tmp/hosts-file").write_text("x")
    script = f"""cat /tmp/hosts-file; echo > /tmp/runs-file; {connect(chr(92) + "0lab-host")}
        cat $(dirname $(command -v ssh))/{{config,known_hosts}} $(npm config get userconfig)
        mkdir -p work/left; cd work/left; {_EVIL}; git init -q; mkdir -p .git/modules/a
        ln -s ../../../evil .git/modules/a/b"""
    done = developer.run(script)
    assert "/tmp of its own" in running.denied(done)["read", "/tmp/hosts-file"]["reason"]
    assert not Path("/tmp/runs-file").exists() and not was_reached(listeners["\0lab-host"])
    assert ("Host forge" in done.output, "registry=" in done.output, done.output.count("ssh-ed25519")) == (
        True,
        True,
        1,
    )
    assert "inside.example.net" not in done.output and "placeholder" not in done.output
    assert f"{PROJECT}/work/left/evil is a git folder" in done.errors
    assert not (PROJECT / "work/left/.git/modules/a/b").is_symlink()


def test_no_worktree_is_made_where_it_would_bring_its_own_hooks():
    setup = """git init -q work/husky; cd work/husky; git commit -q --allow-empty -m A
        git config core.hooksPath .hooks"""
    developer.as_user(setup, developer.set_up())
    done = developer.run(
        "cd work/husky; git worktree add -q tree; echo $?; git worktree add -q /tmp/free; echo $?"
    )
    assert done.output.split() == ["128", "0"]


def test_without_trust_the_ssh_agent_is_closed():
    done = running.run(
        developer.manifest(), ["ssh-add", "-l"], PROJECT, "--env", "SSH_AUTH_SOCK", env=developer.VARIABLES
    )
    assert (done.returncode, developer.run("ssh-add -l").returncode) == (2, 0)


def test_decide_and_the_kernel_agree_on_the_developer_runtime():
    policy = compile_manifest(developer.manifest(), workspace=PROJECT, home=HOME)
    machine.load_profile(developer.manifest(), "--workspace", PROJECT)
    roots = ("/etc", "/opt/third-party/node/node_modules/tape", "/var/lib", "/srv", HOME)
    listed = machine.sh("find", *roots, "-maxdepth", "6", "-type", "f", "-size", "-9000k").stdout.splitlines()
    accesses = [(action, path) for path in listed[:: len(listed) // 1500 + 1] for action in ("read", "write")]
    accesses += [
        (action, path) for path in listed if path.startswith(str(HOME)) for action in ("read", "write")
    ][:1500]
    probe = """import json, os, sys
def works(action, path):
    try: os.close(os.open(path, os.O_RDONLY if action == "read" else os.O_WRONLY))
    except PermissionError: return False
    return True
json.dump([works(*access) for access in json.load(sys.stdin)], sys.stdout)"""
    # Under the profile root has no capability, so the files' modes must be out of the way.
    usable = json.loads(
        machine.sh("runuser", "-u", "agent", "--", "python3", "-c", probe, input=json.dumps(accesses)).stdout
    )
    accesses = [access for access, works in zip(accesses, usable, strict=True) if works]
    argv = ["runuser", "-u", "agent", "--", "aa-exec", "-p", "widget", "--", "python3", "-c", probe]
    kernel = json.loads(machine.sh(*argv, input=json.dumps(accesses)).stdout)
    assert [
        access
        for access, works in zip(accesses, kernel, strict=True)
        if policy.decide(*access).allowed != works
    ] == []
    assert min(kernel.count(True), kernel.count(False)) > 20


# Last, since it does what the others must not find done.
def test_the_same_acts_succeed_unconfined(tried):
    for name, (act, _) in FORBIDDEN.items():
        if name not in ("ssh to an undeclared port", "the workspace as a bare repository"):
            folder = folder_of(name).with_suffix(".free")
            developer.as_user(f"rm -rf /tmp/e /tmp/own.sock; mkdir {folder}; cd {folder}; {act}")
