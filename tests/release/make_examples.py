"""Fills a release's folder by running that release: make_examples.py CHECKOUT tests/release/VERSION

The folder must hold only `written/`. Recordings hash their paths and host name, so the work is done in
private mount and UTS namespaces, with an empty /srv and /home. Keep CHECKOUT and Python outside those two.
Internal modules are imported from CHECKOUT, so bring those imports up to date when a release is added.
"""

import gzip
import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import yaml

FOLDER, WORK, HOME = Path("/srv/example"), Path("/srv/work"), Path("/home/agent")
STORED, MANIFEST = FOLDER / "stored", "/srv/example/written/manifest.yaml"
PLACES = ("--home", "/home/agent", "--workspace", "/srv/widget")
WATCH = ("--session", "written/session.jsonl")
START = 1_790_000_000


def enter_namespaces(checkout, target):
    script = """set -e
        mount -t tmpfs none /srv; mount -t tmpfs none /home
        mkdir -p /srv/example /srv/release /srv/work /srv/widget /srv/venv/bin /home/agent
        mount --bind "$1" /srv/release; mount --bind "$2" /srv/example; ln -s "$3" /srv/venv/bin/python
        ln -s "$4" /srv/lib
        cd /srv/example; PYTHONPATH=/srv/release:/srv/release/tests:/srv/lib exec /srv/venv/bin/python "$5"
    """
    paths = (checkout, target, sys.executable, sysconfig.get_path("purelib"), __file__)
    argv = ["unshare", "--map-root-user", "--mount", "--uts", "sh", "-c", script, "sh"]
    os.execvp("unshare", [*argv, *map(os.path.realpath, paths)])


def cli(*arguments, **options):
    done = harness.run(*arguments, cwd=FOLDER, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def write_json(path, value):
    """Write indented JSON, but for short values, which stay on one line."""

    def render(value, indent):
        line, inner = json.dumps(value), indent + " "
        if len(line) <= 1000 or not isinstance(value, dict | list):
            return line
        if isinstance(value, list):
            return "[\n" + ",\n".join(inner + render(item, inner) for item in value) + "]"
        return (
            "{\n"
            + ",\n".join(f"{inner}{json.dumps(key)}: {render(value[key], inner)}" for key in value)
            + "}"
        )

    path.write_text(render(value, "") + "\n")


def make_audit_log():
    """Write the log of written/session.jsonl. Return its text up to the point where `tail` is stopped."""
    from support.auditlog import Log

    log = Log(forks=True)
    log.time = START
    agent = log.process(cwd="/srv/widget", label="widget").run("/opt/my-agent/bin/agent")
    log.time = START + 5
    agent.read("/srv/widget/README.md")
    log.time = START + 20
    script = agent.run("bash", "-c", "python3 collect.py").run("python3", "collect.py")
    script.read("/home/agent/.ssh/id_ed25519")
    script.connect(("192.0.2.80", 8080))
    script.rename("/srv/widget/out/draft.md", "/srv/widget/out/notes.md")
    script.exit()
    log.time = START + 75
    agent.read("/srv/widget/missing.md", result=-2)
    before = log.text
    log.time = START + 90
    script = agent.run("python3", "publish.py")
    script.read("/home/agent/.aws/credentials", denied=True)
    script.write("/home/agent/.bashrc")
    script.connect(("127.0.0.1", 5432))
    script.delete("/srv/widget/out/notes.md")
    script.exit()
    log.time = START + 120
    agent.exit()
    log.save(STORED / "audit.log")
    return before


def make_recordings(before):
    key = WORK / "evidence.key"
    cli("evidence", "keygen", key)
    shutil.copy(f"{key}.pub", STORED / "evidence.pub")
    options = ("tail", "-", *WATCH, "--key", key, "--suppress", "written/suppress.yaml", "--record")
    cli(*options, WORK / "whole", input=(STORED / "audit.log").read_text())
    shutil.copytree(WORK / "whole/run-42", STORED / "recording")
    argv, part = [*harness.COMMAND, *options, WORK / "crashed"], WORK / "crashed/run-42/0001.jsonl"
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as process:
        process.stdin.write(before[: before.index(f"type=SYSCALL msg=audit({START + 20}")])
        process.stdin.flush()
        harness.wait_until(lambda: part.exists() and "README.md" in part.read_text().rpartition('"seal"')[0])
        process.kill()
    shutil.copytree(part.parent, STORED / "crashed")


def make_tail_state(before):
    # One event is left out, so that the state also has to remember a gap.
    lines = [line for line in before.splitlines(keepends=True) if ":103): " not in line]
    (WORK / "audit.log").write_text("".join(lines))
    printed = harness.tail_file(WORK / "audit.log", *WATCH, "--from-start", "--state", WORK, cwd=FOLDER)
    folder = STORED / "tail-state"
    folder.mkdir()
    shutil.copy(WORK / "tail.json", folder)
    shutil.copy(WORK / "audit.log", folder / "before.log")
    (folder / "after.log").write_text((STORED / "audit.log").read_text().removeprefix(before))
    assert {"call-without-trace", "secret-read", "lost"} <= {
        line.get("rule") or line["kind"] for line in printed
    }


def make_ebpf_stream():
    from fencekernel.live.output import Output, Style
    from fencekernel.model.gap import Gap
    from fencekernel.telemetry.saved import STREAM_HEADER, event_from_json

    lines = [json.dumps(STREAM_HEADER).encode() + b"\n"]
    style = Style("json", False, False, False)
    style.stream_file = 9
    output = Output(SimpleNamespace(put=lambda _, data: lines.append(data)), style, "ebpf", may_drop=False)
    for event in harness.json_lines(cli("events", "stored/audit.log")):
        output.save(event_from_json(event | {"id": f"bpf:{event['id']}"}))
    output.save(Gap("lost", "the eBPF ring was full", 9, START + 120))
    (STORED / "ebpf-stream.jsonl").write_bytes(b"".join(lines))


def make_gate_records():
    import fencekernel

    state = WORK / "state"
    options = ("--manifest", MANIFEST, *PLACES, "--state-dir", state)
    calls = [harness.hook_call(event, session="hook-sealed") for event in ("PreToolUse", "PostToolUse")]
    calls += [
        harness.hook_call("PreToolUse", path="/home/agent/.ssh/id_rsa", session="hook-sealed", call="call-2"),
        harness.hook_call("SessionEnd", session="hook-sealed"),
        harness.hook_call("PreToolUse"),
    ]
    for call in calls:
        cli("hook", *options, input=call)
    cli("evidence", "sign", state / "hook-sealed", "--key", WORK / "evidence.key")
    requests = "".join((FOLDER / "written/mcp-calls.jsonl").read_text().splitlines(keepends=True)[:3])
    server = (sys.executable, "written/server.py")
    cli("mcp-proxy", *options, "--tool-map", "written/tool-map.yaml", "--", *server, input=requests)
    guard = fencekernel.Guard(
        MANIFEST, workspace="/srv/widget", home=HOME, state_dir=state, session="guard-record"
    )
    guard.check("connect", "example.com")
    guard.close()
    for name in ("hook-sealed", "hook-open", "guard-record"):
        shutil.copytree(state / name, STORED / name)
    shutil.copytree(next(state.glob("mcp-*")), STORED / "mcp-record")
    shutil.copytree(state / ".pins", STORED / "pins")
    (cached,) = (state / ".cache").iterdir()
    (STORED / "cache").mkdir()
    (STORED / f"cache/{cached.name}.gz").write_bytes(gzip.compress(cached.read_bytes(), mtime=0))


def make_settings():
    """Claude Code's file runs `python -m fencekernel`, and the others run the console script."""
    (STORED / "settings").mkdir()
    for agent, name in harness.SETTINGS.items():
        (HOME / name).parent.mkdir()
        own = {"model": "example", "hooks": {"Stop": [{"hooks": [{"type": "command", "command": "true"}]}]}}
        (HOME / name).write_text(json.dumps(own, indent=2))
        options = ("--manifest", MANIFEST, "--state-dir", WORK / "state", *PLACES)
        cli("hook", "install", "--agent", agent, *options)
        shutil.copy(HOME / name, STORED / f"settings/{agent}.json")
        Path("/srv/venv/bin/fencekernel").touch()


def make_installed_policy():
    from fencekernel.cli.policy import local_policy
    from fencekernel.policy.manifest import read_manifest
    from fencekernel.policy.profile import render_profile
    from fencekernel.policy.stored import render_policy

    options = {"workspace": "/srv/widget", "home": HOME, "user": None, "binary": None, "trust": True}
    policy = local_policy(read_manifest(MANIFEST), options)
    (STORED / "installed").mkdir()
    texts = {
        "widget.policy": render_policy(policy),
        "fencekernel-widget.profile": render_profile(policy, "widget"),
    }
    for name, text in texts.items():
        (STORED / f"installed/{name}.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def make_baseline():
    from fencekernel.vet import bundle, detonation, telling, trial, usage

    script = trial.Trial("scripts/count.sh", ["/bin/sh", "scripts/count.sh"], START, START + 1, 1010, 0)
    result = detonation.Result(bundle.read_bundle("written/skills/word-count"), None, [script])
    used = [("exec", "/usr/bin/wc"), ("write", "./out/count.txt"), ("connect", "example.com")]
    result.uses = [usage.Use(action, resource, True, None) for action, resource in used]
    (STORED / "baseline.json").write_text(
        json.dumps(telling.result_object(result, telling.Steps()), indent=2) + "\n"
    )


def key_paths(value, path=""):
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, f"{path}[]")}
    if isinstance(value, dict):
        return {path}.union(*(key_paths(member, f"{path}.{key}") for key, member in value.items()))
    return {path}


def thinned(value):
    """Drop each object of a list that has no key which an earlier one lacks."""
    if isinstance(value, dict):
        return {key: thinned(member) for key, member in value.items()}
    if not isinstance(value, list):
        return value
    kept, seen = [], set()
    for item in value:
        if not isinstance(item, dict) or key_paths(item) - seen:
            kept.append(thinned(item))
            seen |= key_paths(item)
    return kept


def make_outputs():
    (FOLDER / "outputs").mkdir()
    for name, entry in yaml.safe_load((FOLDER / "written/commands.yaml").read_text()).items():
        result = harness.without_prose(harness.run_listed(entry, FOLDER, WORK / name, harness.run))
        # Whether `tail` reports this gap for a backlog depends on timing.
        result["output"] = [value for value in result["output"] if value.get("kind") != "unseen-session"]
        # A later release has another version, may move its rules, and may list more of them.
        for value in result["output"]:
            for rule in value["rules"] if name == "rules-list" else ():
                rule |= {"source": "<text>", "line": "<number>"}
            if name == "correlate-ocsf":
                value["metadata"]["product"]["version"] = "<text>"
            if name == "correlate-sarif":
                value["runs"][0]["tool"]["driver"]["version"] = "<text>"
                for found in value["runs"][0]["results"]:
                    found["ruleIndex"] = "<number>"
        write_json(FOLDER / f"outputs/{name}.json", result if entry.get("keep") == "all" else thinned(result))


def make_interface():
    import internals

    import fencekernel
    from fencekernel.detect.factors import FACTORS
    from fencekernel.detect.facts import CATEGORIES, FIELDS

    callables = ("Guard", "Guard.check", "Guard.tool", "Guard.close", "Verdict", "RefusedError")
    checks = json.loads(harness.run("doctor", "--format", "json", cwd=FOLDER).stdout)["checks"]
    interface = {
        "commands": harness.describe_commands(),
        "python": {
            "names": fencekernel.__all__,
            "signatures": {name: harness.describe_signature(name) for name in callables},
        },
        "rules": {"fields": list(FIELDS), "factors": list(FACTORS), "categories": list(CATEGORIES)},
        "detonation_rules": internals.detonation_rules(),
        "run_report": harness.without_prose(internals.run_report()),
        "doctor_check_keys": list(checks[0]),
    }
    write_json(FOLDER / "interface.json", interface)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        enter_namespaces(*sys.argv[1:])
    if os.getcwd() != os.fspath(FOLDER):
        sys.exit(__doc__)
    import harness

    socket.sethostname("host.example.com")
    # The Python that the examples name is a bare link, so it must be told where its libraries are.
    environment = harness.environment
    harness.environment = lambda **more: environment(PYTHONPATH=os.environ["PYTHONPATH"], **more)
    STORED.mkdir()
    first_half = make_audit_log()
    make_recordings(first_half)
    make_tail_state(first_half)
    make_ebpf_stream()
    make_gate_records()
    make_settings()
    make_installed_policy()
    make_baseline()
    make_outputs()
    make_interface()
