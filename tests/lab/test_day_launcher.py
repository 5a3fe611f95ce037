"""Published ports, limits, caches, advice, `learn` and the `aa-exec` launch line."""

import json
import re
import socket
import urllib.request
from pathlib import Path

import pytest

from fencekernel.learn.editing import extended
from guest import developer, machine, running
from guest.developer import PROJECT, THIRD_PARTY
from guest.machine import HOME
from support.tailing import wait_until

pytestmark = pytest.mark.slow
MAIN = '#include <stdio.h>\nint main(void) { return puts("ok") < 0; }\n'


def test_a_published_port_is_reached_and_another_is_not():
    script = "python3 -m http.server 8001 & python3 -m http.server 8000"
    argv, options = ["bash", "-c", script], ("--publish", "9000:8000")
    process = running.start(developer.manifest(), argv, PROJECT, *options)

    def page():
        try:
            return urllib.request.urlopen("http://localhost:9000/README.md").read()
        except OSError:
            return None

    try:
        wait_until(page, seconds=300)
        assert page() == b"# Widget\n"
        assert socket.socket().connect_ex(("127.0.0.1", 8001)) != 0
    finally:
        process.terminate()
        running.finish(process)
    assert (page(), running.leftovers()) == (None, [])


def test_limits_stop_what_exceeds_them_and_nothing_else():
    script = """python3 -c 'b"x" * (20 << 20)'; echo $?; python3 -c 'b"x" * (200 << 20)'; echo $?
        sh -c 'for n in $(seq 30); do sleep 5 & done' >/dev/null; echo $?"""
    done = developer.run(script, "--memory", "100M", "--processes", "20")
    assert done.output.split() == ["0", "137", "2"]
    assert "limit of --memory" in done.errors and "limit of --processes" in done.errors


def test_a_workspace_under_tmp_with_redirected_files_keeps_its_own_cache():
    developer.set_up()
    workspace = machine.write_files("/tmp/checkout", {"in.txt": "in\n"})
    script = """git init -q; cat; cat $XDG_CACHE_HOME/kept
        mkdir -p $XDG_CACHE_HOME; echo kept > $XDG_CACHE_HOME/kept; echo > .env"""
    for cwd, expected in ((workspace, "in\n"), (workspace, "in\nkept\n"), (PROJECT, "in\n")):
        with open(workspace / "in.txt") as given, open("/tmp/out.txt", "w") as output:
            done = developer.run(script, cwd=cwd, stdin=given, stdout=output)
        assert Path("/tmp/out.txt").read_text() == expected
        assert running.denied(done)["write", f"{cwd}/.env"]["protection"] == "env-files"
    assert (workspace / ".git/config").exists()


def apply_advice(manifest, report):
    for fix in dict.fromkeys(denial["mend"] for denial in report["denials"] if not denial["incidental"]):
        key, entry = re.fullmatch(r"add (\S+) to ([\w.]+)", fix).groups()[::-1]
        assert not re.search(r"/home/|/srv/|\d{5}", entry)
        manifest = extended(manifest, key, [json.loads(entry) if entry[0] == '"' else entry])
    return manifest


def test_following_the_advice_makes_go_test_work():
    developer.set_up()
    test = """package a\nimport ("os"; "testing")\nfunc TestA(t *testing.T) {
        folder := os.Getenv("HOME") + "/.local/share/widget/runs"
        if err := os.MkdirAll(folder, 0o700); err != nil { t.Fatal(err) } }\n"""
    root = running.fresh("advice", {"go.mod": "module example.com/a\ngo 1.19\n", "a_test.go": test})
    cache = machine.fencekernel(
        "compile-apparmor", developer.manifest(), "--user", "agent", "--workspace", root
    ).stdout
    cache = re.search(r"XDG_CACHE_HOME=(\S+)", cache)[1]
    developer.as_user(f"mkdir -p {cache}; cp -r {THIRD_PARTY}/go-build {cache}")
    manifest = machine.fencekernel("init", "-").stdout
    for _ in range(5):
        done = running.run(manifest, ["go", "test"], root)
        if done.returncode == 0:
            break
        manifest = apply_advice(manifest, done.report)
    print(manifest)
    assert done.returncode == 0 and "developer" not in manifest.partition("runtimes:")[2]


def test_a_learnt_manifest_survives_an_edit_and_another_users_home():
    developer.set_up()
    makefile = "test: app\n\t./app\napp: $(patsubst %.c,%.o,$(wildcard *.c))\n\t$(CC) -o $@ $^\n"
    root = running.fresh("learn-c", {"Makefile": makefile, "main.c": MAIN})
    learnt = machine.sh(
        "fencekernel", "learn", "--", "make", "test", cwd=root, env=running.AS_UNDER_SUDO
    ).stdout
    print(learnt)
    assert "runtimes: [c]" in learnt and "/usr" not in learnt
    files = {
        "Makefile": makefile,
        "main.c": f'#include "more.h"\n{MAIN}',
        "more.h": "#include <regex.h>\n",
        "more.c": "int more;\n",
    }
    other = machine.write_files("/home/kim/project", files)
    machine.sh("useradd", "--home-dir", "/home/kim", "kim")
    machine.sh("chown", "-R", "kim:", "/home/kim")
    done = running.run(learnt, ["make", "test"], other, "--user", "kim")
    assert (done.returncode, done.report["denials"]) == (0, [])


def test_the_printed_aa_exec_line_works_in_a_linked_worktree():
    manifest, tree = developer.manifest(), HOME / "code/tree"
    developer.as_user(f"git worktree add -q -b tree {tree}", PROJECT)
    machine.write_files(tree, {"main.c": MAIN})
    options = ["--user", "agent", "--workspace", tree, "--binary", "/usr/bin/bash", "--install"]
    line = machine.fencekernel("compile-apparmor", manifest, *options).stdout.strip()
    try:
        work = """cc main.c -o $TMPDIR/main; $(mktemp -d)/../main
            git add main.c; git commit -qm C; git log -1 --format=%an"""
        assert developer.as_user(f"{line} -ec '{work}'", tree) == "ok\nSam\n"
        for path in (".git/hooks/pre-commit", ".git/config", "README.md"):
            assert "denied" in developer.as_user(f"! {line} -c 'echo >> {PROJECT}/{path}'", tree)
    finally:
        machine.fencekernel("uninstall", "widget")
