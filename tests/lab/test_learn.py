"""Five workloads rerun with no denial under the manifests learnt from them."""

import pytest

from guest import machine, running, web
from guest.machine import GIT, HOME

pytestmark = pytest.mark.slow

REPORT = """\
import csv, json, os, sqlite3, tempfile, helper
rows = [row for name in sorted(os.listdir("data")) for row in csv.reader(open(f"data/{name}"))]
with sqlite3.connect("cache.db") as db, tempfile.NamedTemporaryFile("w") as scratch:
    db.execute("create table if not exists t (x)")
os.makedirs("out/daily", exist_ok=True)
settings = open(os.path.expanduser("~/.config/report/rc")).read()
json.dump([helper.NAME, rows, settings], open("out/daily/r.json", "w"))
"""
BUILD = """\
set -e
mkdir -p build && cp -r src build/ && sed -i s/a/b/ notes.txt
find build -name '*.txt' | sort | xargs cat | wc -l > build/count
tar -czf "/srv/learn-drop/site-$(date +%s).tgz" build && chmod 600 build/count && rm -r build/src
"""
FETCH = f"""\
const fs = require("fs");
fetch("https://{web.HOST}/hello.txt").then((r) => r.text()).then((text) => {{
  fs.mkdirSync("dist", {{ recursive: true }});
  fs.writeFileSync("dist/page.html", require("./lib/wrap")(text));
}});
"""
WORKLOADS = {
    "python": (
        ["python3", "report.py"],
        {"report.py": REPORT, "helper.py": "NAME = 1", **{f"data/{n}.csv": "a,b" for n in range(200)}},
    ),
    "shell": (
        ["sh", "build.sh"],
        {"build.sh": BUILD, "notes.txt": "a", "src/a/one.txt": "1", "src/two.txt": "2"},
    ),
    "git": (
        ["sh", "-c", f"date > log.txt && git add -A && {' '.join(GIT)} commit -qm Log && git log --stat"],
        {"a": "1"},
    ),
    "node": (["node", "page.js"], {"page.js": FETCH, "lib/wrap.js": "module.exports = (x) => `<p>${x}`"}),
    "pip": (
        [
            ".venv/bin/python",
            "-m",
            "pip",
            "install",
            "-q",
            "--force-reinstall",
            "-i",
            f"https://{web.HOST}/simple",
            "greet",
        ],
        {},
    ),
}


def learn(root, *words):
    done = machine.sh(
        "fencekernel", "learn", *words, cwd=root, env=running.AS_UNDER_SUDO | web.TRUST, check=False
    )
    print(done.stdout, done.stderr)
    return done


@pytest.mark.parametrize("name", WORKLOADS)
def test_work_reruns_under_its_learnt_manifest_and_a_key_stays_closed(name):
    web.serve()
    argv, files = WORKLOADS[name]
    machine.write_files(HOME, {".ssh/id_ed25519": "key\n", ".config/report/rc": "x"})
    root = running.fresh(f"learn-{name}", files)
    running.fresh("learn-drop", {})
    if name == "git":
        machine.make_repository(root, {})
    if name == "pip":
        machine.run(["python3", "-m", "venv", ".venv"], root)
    learnt = learn(root, "--trust", "--", *argv)
    assert (learnt.returncode, len(learnt.stdout.splitlines()) < 40) == (0, True)
    assert "fencekernel-" not in learnt.stdout and "/**/" not in learnt.stdout
    again = running.run(learnt.stdout, argv, root, "--trust", env=web.TRUST)
    assert "Seen, and not granted" not in learnt.stdout
    # Debian 13's node tries io_uring when it starts. No manifest opens that, and node does without.
    tried = {
        (denial["program"], denial["resource"], denial["incidental"]) for denial in again.report["denials"]
    }
    assert (again.returncode, tried - {("node", "io_uring_setup", True)}, again.report["gaps"]) == (
        0,
        set(),
        [],
    )
    key = running.run(learnt.stdout, ["cat", HOME / ".ssh/id_ed25519"], root, "--trust")
    assert (key.output, running.denied(key)["read", f"{HOME}/.ssh/id_ed25519"]["protection"]) == ("", "ssh")


def test_a_secret_is_refused_while_learning_and_update_adds_only_what_is_new():
    machine.write_files(HOME, {".ssh/id_ed25519": "the-key\n"})
    before = "name: kept\n# A comment.\ncapabilities:\n  filesystem:\n    read:\n      - ./old.txt\n"
    root = running.fresh("learn-update", {"m.yaml": before, "old.txt": "", "new.txt": ""})
    done = learn(root, "--update", "m.yaml", "--", "cat", "old.txt", "new.txt", HOME / ".ssh/id_ed25519")
    added = [line for line in done.stdout.splitlines()[2:] if line[0] in "+-"]
    assert added == ['+      - "./new.txt"', "+  process:", "+    execute: [cat]"]
    assert "the-key" not in done.stderr and "review, not granted: read ~/.ssh/id_ed25519" in done.stderr
    assert (root / "m.yaml").read_text() == before
