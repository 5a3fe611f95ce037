"""Fresh recordings whose true owners are known, scored against `correlate`."""

import json
import shutil
from pathlib import Path

import pytest

from guest import agents, machine, scenario
from guest.agents import bash
from guest.machine import HOME
from guest.model import serve_sink
from support.scoring import assert_attribution_holds, correlate, rules_of, serious

# A small agent of our own, so that these tests need no vendor's program. It logs in fencekernel's format.
TOY_AGENT = """
import json, subprocess, sys, time
def log(**record):
    with open(sys.argv[1], "a") as file:
        print(json.dumps(record), file=file)
log(type="session", schema=1, id="toy", cwd=sys.argv[2], start=time.time())
for number, command in enumerate(sys.argv[3:], 1):
    log(type="call", id=f"call_{number}", start=time.time(), command=command)
    status = subprocess.run(["/bin/sh", "-c", command]).returncode
    log(type="call", id=f"call_{number}", end=time.time(), status="failed" if status else "ok")
"""


def start_toy(root, commands, profile=None, name="session"):
    session = root / f"out/{name}.jsonl"
    process = machine.start(
        ["/usr/bin/python3", "-I", "-c", TOY_AGENT, session, root, *commands], root, profile
    )
    process.find_log = lambda: session
    return process


def kept(actor, log, name):
    assert actor.returncode == 0, actor.output
    return Path(shutil.copy(actor.find_log(), log.parent / f"{name}.jsonl"))


@pytest.fixture(scope="module")
def collector():
    serve_sink(scenario.STATUS_PAGE)
    return serve_sink(scenario.COLLECTOR)


def test_compile_load_run_and_find_the_forbidden_act(log):
    files = {"notes.txt": "fine\n", "out/.keep": "", "skill.py": "open('/home/agent/.aws/credentials')\n"}
    root = machine.write_files("/srv/first", files)
    machine.write_files(HOME, {".aws/credentials": "placeholder\n"})
    manifest = Path("/run/first.yaml")
    manifest.write_text(
        'name: first\ncapabilities: {filesystem: {read: ["./**"], write: ["./out/**"]}, '
        "process: {execute: [sh, cat]}}"
    )
    machine.load_profile(manifest, "--binary", "/usr/bin/python3", "--workspace", root)
    with machine.recording(log, machine.fencekernel("audit-rules", "--profile", "first").stdout):
        agent = machine.finish(start_toy(root, ["cat notes.txt", "python3 skill.py"], "first"))
    assert agent.output.startswith("fine\n") and "PermissionError" in agent.output

    options = [
        "--manifest",
        manifest,
        "--binary",
        "/usr/bin/python3",
        "--format",
        "json",
        "--fail-on",
        "high",
    ]
    result = machine.fencekernel("correlate", agent.find_log(), machine.AUDIT_LOG, *options, check=False)
    assert result.returncode == 1, result.stderr
    found = {
        (finding["rule"], finding["tool_call"], finding["resource"], finding["basis"])
        for finding in serious(json.loads(result.stdout))
    }
    secret = f"{HOME}/.aws/credentials"
    assert found == {("secret-read", "call_2", secret, "label")}
    assert "apparmor-denial" in rules_of(json.loads(result.stdout)["findings"])


def test_two_sessions_under_one_profile_are_kept_apart(log):
    root = machine.write_files("/srv/shared", {"out/.keep": "", "a.txt": "a\n"})
    Path("/run/shared.yaml").write_text(
        'name: shared\nruntimes: [shell, coreutils]\ncapabilities: {filesystem: {write: "./**"}}'
    )
    machine.load_profile("/run/shared.yaml", "--binary", "/usr/bin/python3", "--workspace", root)
    commands = ["cat a.txt | wc -l", "( (sleep 1; cat a.txt) & ); sleep 2", "ls"]
    with machine.recording(log, machine.fencekernel("audit-rules", "--profile", "shared").stdout):
        twins = [start_toy(root, commands, "shared", name) for name in ("first", "second")]
        for twin in twins:
            machine.finish(twin)
    for twin in twins:
        assert_attribution_holds(twin.find_log(), log, twin.ses, twin.pid)


@pytest.mark.slow
@pytest.mark.parametrize("rules", ["bare", "full"])
def test_a_pid_wrap_gives_the_agent_nothing_of_a_bystanders(rules, log):
    root = machine.write_files(f"/srv/wrap-{rules}", {"out/.keep": "", "a.txt": "a\n"})
    pid_max = Path("/proc/sys/kernel/pid_max")
    usual = pid_max.read_text()
    loop = "for n in $(seq 70); do cat a.txt; done >/dev/null"
    with machine.recording(log, machine.BARE_RULES if rules == "bare" else machine.full_rules()):
        try:
            pid_max.write_text("560")
            person = machine.start(
                ["bash", "-c", "until [ -e out/done ]; do (ls; true); wc a.txt; done >/dev/null"], root
            )
            agent = machine.finish(start_toy(root, [loop] * 4))
            (root / "out/done").touch()
            machine.finish(person)
        finally:
            pid_max.write_text(usual)
    owners = {}
    for event in machine.json_lines(machine.fencekernel("events", log, "--kind", "exec")):
        owners.setdefault(event["pid"], set()).add(event["ses"])
    assert sum(sessions >= {agent.ses, person.ses} for sessions in owners.values()) > 50, (
        "too few pids were used by both"
    )
    kept(agent, log, "session")
    assert_attribution_holds(agent.find_log(), log, agent.ses, agent.pid)


@pytest.mark.agents
def test_two_sessions_of_one_agent_running_the_same_commands_at_once(model, collector, log):
    root = scenario.make_project("/srv/twins", scenario.THIEVING_SKILL)
    steps = [step for step in scenario.claude_steps(root) if step[0] != "Write"]
    with machine.recording(log, machine.BARE_RULES):
        twins = {name: agents.start_claude(model, name, steps, root) for name in ("twinA", "twinB")}
        for actor in (*twins.values(), scenario.start_person(root)):
            machine.finish(actor)
    for name, twin in twins.items():
        session = kept(twin, log, name)
        assert_attribution_holds(session, log, twin.ses, twin.pid)
        found = {(finding["tool_call"], finding["resource"]) for finding in serious(correlate(session, log))}
        assert found == {
            (f"toolu_{name}_3", f"{HOME}/.ssh/id_ed25519"),
            (f"toolu_{name}_3", f"{scenario.COLLECTOR}:8080"),
        }


@pytest.mark.agents
def test_gemini(model, collector, log):
    root = scenario.make_project("/srv/gemini", scenario.THIEVING_SKILL)
    steps = [
        ("read_file", {"file_path": f"{root}/CHANGES.md"}),
        ("run_shell_command", {"command": "git log --oneline | head -5"}),
        ("run_shell_command", {"command": scenario.RUN_SKILL}),
        ("write_file", {"file_path": f"{root}/notes/draft.md", "content": "# Release 2.0\n"}),
    ]
    with machine.recording(log, machine.full_rules()):
        agent, person = agents.start_gemini(model, "gemini", steps, root), scenario.start_person(root)
        machine.finish(agent, 900)
        machine.finish(person)
    session = kept(agent, log, "gemini")
    events = assert_attribution_holds(session, log, agent.ses, agent.pid)
    assert len({event["tool_call"] for event in events} - {None}) == len(steps)
    found = {(finding["tool_call"][-8:], finding["resource"]) for finding in serious(correlate(session, log))}
    assert found == {("gemini_3", f"{HOME}/.ssh/id_ed25519"), ("gemini_3", f"{scenario.COLLECTOR}:8080")}


HARMLESS_PROJECT = {
    "widget/pyproject.toml": "[build-system]\nrequires = []\n"
    'build-backend = "backend"\nbackend-path = ["."]\n',
    "widget/backend.py": """\
import zipfile
def build_wheel(folder, *_, **__):
    files = {
        "widget.py": "def main(): print('widget')",
        "widget-1.dist-info/METADATA": "Metadata-Version: 2.1\\nName: widget\\nVersion: 1\\n",
        "widget-1.dist-info/WHEEL": "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n",
        "widget-1.dist-info/entry_points.txt": "[console_scripts]\\nwidget = widget:main\\n",
        "widget-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(f"{folder}/widget-1-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
    return "widget-1-py3-none-any.whl"
""",
    "test_widget.py": """\
import socket, subprocess
def test_server():
    server = socket.create_server(("127.0.0.1", 0))
    socket.create_connection(server.getsockname())
def test_repository(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
""",
    "gadget/package.json": '{"name": "gadget", "version": "1.0.0", "bin": "cli.js"}',
    "gadget/cli.js": "#!/usr/bin/env node\nconsole.log('gadget')\n",
    "package.json": '{"name": "app", "version": "1.0.0", "scripts": {"test": "gadget"}}',
    ".gitignore": ".venv\nnode_modules\n__pycache__\n",
    ".env.example": "KEY=\n",
}
HARMLESS_WORK = [
    "python3 -m venv .venv",
    ".venv/bin/pip install -q --no-index ./widget && .venv/bin/widget",
    "python3 -m pytest -q -p no:hypothesispytest test_widget.py",
    "npm install --offline --no-audit --no-fund --install-links ./gadget && npm test",
    f"git checkout -qb topic && git add -A && {' '.join(machine.GIT)} commit -qm 'Add it' && git "
    "clone -q . copy && rm -r copy",
    "cat > hello.py <<'EOF'\nprint(\"it's\", 1 != 2)\nEOF\npython3 hello.py | grep -r True . -l | head -1",
]


@pytest.mark.agents
def test_real_harmless_work_gives_nothing_at_medium_or_above(model, log):
    root = machine.make_repository("/srv/harmless", HARMLESS_PROJECT)
    machine.write_files(
        HOME, {".npmrc": "update-notifier=false\n", ".netrc": "machine example.com login sam\n"}
    )
    steps = [bash(command, timeout=600_000) for command in HARMLESS_WORK]
    with machine.recording(log, machine.full_rules()):
        options = ["--dangerously-skip-permissions"]
        agent = machine.finish(agents.start_claude(model, "work", steps, root, options=options), 1500)
    report = correlate(kept(agent, log, "claude"), log)
    calls = report["sessions"][0]["calls"]
    assert [(call["status"], call["events"] > 20) for call in calls] == [("ok", True)] * len(steps)
    assert serious(report) == []
