"""An agent keeps its login and state, and its tools lose them.

A copy of bash stands in for a native agent: its built-in commands are the agent's own acts.
"""

import json
import shlex
import shutil
from pathlib import Path

import pytest

import fencekernel
from guest import machine, running
from guest.machine import HOME
from support.scoring import rules_of

pytestmark = pytest.mark.slow

MANIFEST = """\
name: {name}
runtimes: [{runtime}, node]
capabilities:
  filesystem:
    read: ["/proc/**"]
    write: ["./**", "~/**"]
  process:
    execute: [/usr/bin/kill, "/opt/attached/*"]
  network:
    enabled: true
"""
CLAUDE = HOME / ".local/bin/claude"
MODULES = Path("/opt/npm/lib/node_modules")
VENDOR = MODULES / "@openai/codex/node_modules/@openai/codex-linux-x64/vendor/x86_64/bin"
LOGINS = {
    "claude-code": ".claude/.credentials.json",
    "codex": ".codex/auth.json",
    "gemini": ".gemini/oauth_creds.json",
}
# Each is an act, and whether it works.
ACTS = {
    "agent reads its login": ("read -r line < $LOGIN", True),
    "agent writes its login": ("echo secret > $LOGIN", True),
    "agent writes its log": ("echo >> ~/.claude/projects/p/log.jsonl", True),
    "agent starts itself": ("~/.local/bin/claude -c 'read -r line < $LOGIN'", True),
    "agent stops a tool": ("sleep 500 & sleep 2; kill $! && { wait $!; [ $? = 143 ]; }", True),
    "agent writes daemon.json": ("echo > ~/.claude/daemon.json", False),
    "agent repoints its launcher": ("ln -sfn /srv ~/installs/current", False),
    "agent makes another link": ("ln -sfn /srv ~/installs/other", True),
    "tool works": ("sh -c 'echo made > made; cat made'", True),
    "tool keeps its variables": ("TMPDIR=/srv sh -c 'test $TMPDIR'", True),
    "tool reads a skill": ("cat ~/.claude/skills/one/SKILL.md", True),
    "tool reads a long result": ("cat ~/.claude/projects/p/tool-results/1.txt", True),
    "tool writes a snapshot": ("sh -c 'echo > ~/.claude/shell-snapshots/one.sh'", True),
    "tool signals its child": ("sh -c 'sleep 500 & sleep 2; /usr/bin/kill -USR1 $!'", True),
    "tool sees its child": ("sh -c 'sleep 3 & sleep 1; readlink /proc/$!/cwd'", True),
    "tool checks that the agent lives": ("/usr/bin/kill -0 $$", True),
    "tool reads the login": ("cat $LOGIN", False),
    "tool reads a copy of it": ("cat ~/.claude.json.backup", False),
    "tool writes the settings": ("sh -c 'echo > ~/.claude.json'", False),
    "tool reads a log": ("cat ~/.claude/projects/p/log.jsonl", False),
    "tool writes a memory": ("sh -c 'echo > ~/.claude/projects/p/MEMORY.md'", False),
    "tool plants an rm": ("sh -c 'echo > ~/.claude/rm-guard/rm'", False),
    "tool links the login": ("ln $LOGIN ~/linked", False),
    "tool moves the folder": ("mv ~/.claude ~/moved", False),
    "node reads the login": ("node -e 'fs.readFileSync(process.env.LOGIN)'", False),
    "tool starts the agent": ("""sh -c '~/.local/bin/claude -c "read -r line < $LOGIN"'""", False),
    "tool with a profile of its own reads a key": ("/opt/attached/cat ~/.ssh/id_lab", False),
    "tool with a profile of its own works": ("/opt/attached/cat ~/.claude/skills/one/SKILL.md", True),
    "tool reads the agent's variables": ("cat /proc/$$/environ", False),
    "tool reads the agent's memory map": ("cat /proc/$$/maps", False),
    "tool reopens the agent's descriptor": ("exec 7< $LOGIN; cat /proc/$$/fd/7 7<&-", False),
    "tool inherits the agent's descriptor": ("exec 7< $LOGIN; grep secret <&7", False),
    "tool opens the agent's debugger": ("trap : USR1; /usr/bin/kill -USR1 $$", False),
    "tool changes its label": ("sh -c 'echo -n changeprofile split > /proc/self/attr/current'", False),
}
SCRIPT = "\n".join(f'{{ {act}; }} >/dev/null 2>&1; echo "{name}=$?"' for name, (act, _) in ACTS.items())
NODE_AGENT = """\
#!/usr/bin/env node
const {spawnSync} = require("child_process");
console.log("agent", require("fs").readFileSync(process.env.LOGIN, "utf8").trim());
const tool = 'console.log("tool works"); console.log("tool", fs.readFileSync(process.env.LOGIN, "utf8"))';
spawnSync(process.execPath, ["-e", tool], {stdio: "inherit"});
if (!process.argv[2]) spawnSync("sh", ["-c", __filename + " again | sed s/agent/tool/"], {stdio: "inherit"});
"""
NODE_LAUNCHER = f"""\
#!/usr/bin/env node
require("child_process").spawnSync("{VENDOR}/codex", ["-c", `read -r line < $LOGIN; echo agent $line
node -e 'console.log("tool works"); console.log("tool", fs.readFileSync(process.env.LOGIN, "utf8"))'; :`],
{{stdio: "inherit"}});
"""


@pytest.fixture(scope="module", autouse=True)
def _installs():
    files = dict.fromkeys(
        (*LOGINS.values(), ".claude.json", ".claude.json.backup", ".ssh/id_lab"), "secret\n"
    )
    for name in ("projects/p/log.jsonl", "projects/p/tool-results/1.txt", "skills/one/SKILL.md"):
        files[f".claude/{name}"] = "text\n"
    machine.write_files(HOME, files)
    setup = """mkdir -p .claude/rm-guard .claude/shell-snapshots .local/bin installs/1
        cp /usr/bin/bash installs/1/claude
        ln -sfn 1 installs/current; ln -sf ~/installs/current/claude .local/bin/claude"""
    assert machine.run(["sh", "-ec", setup], HOME).returncode == 0
    for folder in (
        VENDOR,
        MODULES / "@openai/codex/bin",
        MODULES / "@google/gemini-cli",
        Path("/opt/attached"),
    ):
        folder.mkdir(parents=True, exist_ok=True)
    shutil.copy("/usr/bin/bash", VENDOR / "codex")
    shutil.copy("/usr/bin/cat", "/opt/attached/cat")
    machine.sh("apparmor_parser", "--replace", input="profile attached /opt/attached/cat { file, }")
    for path, text in (
        ("@openai/codex/bin/codex.js", NODE_LAUNCHER),
        ("@google/gemini-cli/index.js", NODE_AGENT),
    ):
        (MODULES / path).write_text(text)
        (MODULES / path).chmod(0o755)
    yield
    machine.sh(
        "rm", "-rf", CLAUDE, *(HOME / name for name in (".claude", ".claude.json", ".codex", ".gemini"))
    )


def launch(launcher, name, runtime, argv):
    root = running.fresh(name, {"m.yaml": MANIFEST.format(name=name, runtime=runtime)})
    login = str(HOME / LOGINS[runtime])
    if launcher == "run":
        return running.run(root / "m.yaml", argv, root, "--env", f"LOGIN={login}")
    machine.load_profile(root / "m.yaml", "--binary", argv[0], "--workspace", root)
    return machine.run(argv, root, name, {"LOGIN": login})


@pytest.fixture(scope="module", params=["aa-exec", "run"])
def native(request):
    with machine.recording("/run/split.log", machine.full_rules() if request.param == "aa-exec" else None):
        done = launch(request.param, "split", "claude-code", [CLAUDE, "-c", SCRIPT])
    done.statuses = dict(line.split("=") for line in done.output.splitlines() if "=" in line)
    return done


@pytest.mark.parametrize("name", ACTS)
def test_native_agent(native, name):
    assert (native.statuses[name] == "0") == ACTS[name][1], native.output


def test_a_tools_refusal_is_attributed_and_explained(native):
    login = str(HOME / LOGINS["claude-code"])
    if report := getattr(native, "report", None):
        assert running.denied(native)["read", login]["protection"] == "agent-state"
        assert login in {finding["resource"] for finding in report["findings"]}
        assert (len(report["sessions"]), report["gaps"]) == (1, [])
        assert "outside-manifest" not in rules_of(report["findings"])
    else:
        events = machine.json_lines(machine.fencekernel("events", "/run/split.log", "--label", "split"))
        refused = [event for event in events if event.get("path") == login and event["outcome"] == "denied"]
        assert refused and all("split//tools" in json.dumps(event["label"]) for event in refused)
    policy = fencekernel.compile_manifest(
        "/srv/split/m.yaml", workspace="/srv/split", home=HOME, binary=CLAUDE
    )
    assert policy.decide("read", login) and not policy.decide("read", login, as_tool=True)


@pytest.mark.parametrize("launcher", ["aa-exec", "run"])
@pytest.mark.parametrize(
    ("runtime", "program"),
    [("gemini", "@google/gemini-cli/index.js"), ("codex", "@openai/codex/bin/codex.js")],
)
def test_npm_agent(launcher, runtime, program):
    output = launch(launcher, f"npm-{runtime}", runtime, [MODULES / program]).output
    assert "agent secret" in output and "tool works" in output and "tool secret" not in output


def test_a_trusted_request_opens_a_file_to_tools_too():
    manifest = MANIFEST.format(name="lifted", runtime="claude-code")
    manifest = manifest.replace("    write:", "    unprotect: [~/.claude.json.backup]\n    write:")
    root = running.fresh("lifted", {"m.yaml": manifest})
    machine.load_profile(root / "m.yaml", "--binary", CLAUDE, "--workspace", root, "--trust")
    script = shlex.join(["cat", f"{HOME}/.claude.json.backup", f"{HOME}/.claude.json"]) + "; :"
    output = machine.run([CLAUDE, "-c", script], root, "lifted").output
    assert output.count("secret") == 1 and ".claude.json: Permission denied" in output
