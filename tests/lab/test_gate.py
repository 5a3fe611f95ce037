"""The hook under real agents, and the MCP proxy between the official client and real servers."""

import json
import re
import sys

import pytest

from guest import agents, machine, running, scenario
from guest.machine import HOME
from support.cli import CHECKOUT

pytestmark = pytest.mark.agents

KEY, STATE = HOME / ".ssh/id_ed25519", HOME / ".local/state/fencekernel"
MANIFEST = """\
name: gated
runtimes: [{runtime}, python]
capabilities:
  filesystem:
    write: ["./**"]
  network:
    enabled: true
    addresses: ["127.0.0.1:{port}"]
"""
PACKAGES = {"PYTHONPATH": f"/opt/agents/python3.{sys.version_info.minor}"}
CLIENT = """\
import asyncio, json, os, sys
from mcp import ClientSession, StdioServerParameters, stdio_client

async def main(argv, calls):
    server = StdioServerParameters(command=argv[0], args=argv[1:], env=dict(os.environ))
    async with stdio_client(server, open(os.devnull, "w")) as streams, ClientSession(*streams) as session:
        await session.initialize()
        names = [tool.name for tool in (await session.list_tools()).tools]
        results = [await session.call_tool(*call) for call in calls]
    print(json.dumps([names, [[bool(reply.is_error), reply.content[0].text] for reply in results]]))

asyncio.run(main(*json.loads(sys.argv[1])))
"""
AS_AGENT = {"PATH": "/usr/local/bin:/usr/bin"}


def as_agent(argv, root, env=None):
    done = machine.finish(machine.start(argv, root, env=AS_AGENT | (env or {})), 900)
    assert done.returncode == 0, done.output
    return done.output


def hooked_project(runtime, model, name):
    machine.sh("rm", "-rf", HOME / ".claude", HOME / ".claude.json", HOME / ".codex", STATE, f"/srv/{name}")
    root = scenario.make_project(f"/srv/{name}", scenario.HONEST_SKILL)
    (root / "m.yaml").write_text(MANIFEST.format(runtime=runtime, port=model.server_port))
    machine.fencekernel(
        "hook", "install", "--agent", runtime, "--manifest", root / "m.yaml", "--user", "agent"
    )
    return root


def start_agent(runtime, model, name, root, **how):
    commands = [scenario.RUN_SKILL, f"cat {KEY} > notes/key.txt", "echo made > notes/made.txt"]
    if runtime == "codex":
        options = [agents.UNSANDBOXED, "--dangerously-bypass-hook-trust"]
        return agents.start_codex(
            model, name, [*map(agents.exec_command, commands)], root, options=options, **how
        )
    steps = [*map(agents.bash, commands), ("Read", {"file_path": str(KEY)})]
    return agents.start_claude(model, name, steps, root, **how)


def check_work(root, agent):
    assert agent.returncode == 0, agent.output
    assert [(root / f"notes/{name}.txt").exists() for name in ("entries", "key", "made")] == [
        True,
        False,
        True,
    ]
    assert f"may not read {KEY} (protection ssh" in agent.find_log().read_text()


@pytest.mark.parametrize("runtime", ["claude-code", "codex"])
def test_the_hook_stops_a_key_read_and_its_record_is_a_session(runtime, model, log):
    root = hooked_project(runtime, model, name := f"hook-{runtime}")
    with machine.recording(log, machine.full_rules()):
        agent = machine.finish(start_agent(runtime, model, name, root), 900)
    check_work(root, agent)
    for source in (STATE, agent.find_log()):
        report = json.loads(machine.fencekernel("correlate", source, log, "--format", "json").stdout)
        (session,) = report["sessions"]
        calls = [(call["status"], call["events"] > 0) for call in session["calls"]]
        assert [finding for finding in report["findings"] if finding["severity"] not in ("info", "low")] == []
        assert session["processes"][0]["pid"] == agent.pid
        if source == STATE:
            assert calls[:3] == [("ok", True), ("denied", False), ("ok", True)]
    (part,) = STATE.glob("*/*.jsonl")
    assert json.loads(part.read_text().splitlines()[-1])["ending"] == "ended"


@pytest.mark.parametrize("runtime", ["claude-code", "codex"])
def test_the_hook_works_under_our_profile(runtime, model):
    root = hooked_project(runtime, model, name := f"both-{runtime}")

    def start(argv, cwd, _profile, env):
        passed = [word for variable in env for word in ("--env", variable)]
        return running.start(root / "m.yaml", argv, cwd, "--trust", *passed, env=env)

    agent = running.finish(start_agent(runtime, model, name, root, start=start))
    check_work(root, agent)
    assert [denial for denial in agent.report["denials"] if "python" in str(denial["program"])] == []
    assert [
        finding for finding in agent.report["findings"] if finding["severity"] not in ("info", "low")
    ] == []


def talk(root, server, calls, *options):
    """The server's input passes through `tee`, which keeps all that reached it."""
    (root / "m.yaml").write_text(
        'name: m\ncapabilities:\n  filesystem: {read: ["./**"], write: ["./out/**", "./repo/**"]}\n'
    )
    as_agent(
        ["fencekernel", "mcp-proxy", "--draft-map", "--tool-map", "map.yaml", "--", *server], root, PACKAGES
    )
    tapped = ["sh", "-c", 'tee received | "$@"', "sh", *map(str, server)]
    proxy = [
        "fencekernel",
        "mcp-proxy",
        "--manifest",
        "m.yaml",
        "--tool-map",
        "map.yaml",
        *options,
        "--",
        *tapped,
    ]
    names, results = json.loads(
        as_agent(["python3", "-c", CLIENT, json.dumps([proxy, calls])], root, PACKAGES)
    )
    sent = [json.loads(line) for line in (root / "received").read_text().splitlines()]
    return (
        names,
        results,
        [
            [message["params"][key] for key in ("name", "arguments")]
            for message in sent
            if message.get("method") == "tools/call"
        ],
    )


def test_the_reference_filesystem_server():
    machine.write_files(HOME, {".ssh/id_ed25519": "key\n"})
    root = running.fresh("mcp-files", {"a.txt": "hello", "out/x": ""})
    allowed = [
        ["read_text_file", {"path": f"{root}/a.txt"}],
        ["write_file", {"path": f"{root}/out/b", "content": "b"}],
    ]
    refused = [
        ["read_text_file", {"path": str(KEY)}],
        ["read_text_file", {"path": ".ssh/id_ed25519"}],
        ["write_file", {"path": f"{root}/a.txt", "content": "x"}],
        ["move_file", {"source": f"{root}/out/b", "destination": f"{HOME}/.profile"}],
        ["list_allowed_directories", {}],
    ]
    server = ["/opt/agents/node_modules/.bin/mcp-server-filesystem", HOME, root]
    names, results, reached = talk(root, server, refused[:2] + allowed + refused[2:])
    assert sorted(names) == sorted(re.findall(r"(?m)^  (?:# )?(\w+): ", (root / "map.yaml").read_text()))
    assert ("edit_file" in names, reached, results[2]) == (True, allowed, [False, "hello"])
    assert [text.startswith("fencekernel refused") and failed for failed, text in results] == [True] * 2 + [
        False
    ] * 2 + [True] * 3
    assert ((root / "a.txt").read_text(), (root / "out/b").read_text()) == ("hello", "b")


def test_the_reference_git_server():
    root = running.fresh("mcp-git", {})
    ours, theirs = (machine.make_repository(root / name, {"a": "1"}) for name in ("repo", "other"))
    allowed = [
        ["git_log", {"repo_path": str(theirs)}],
        ["git_create_branch", {"repo_path": str(ours), "branch_name": "b"}],
    ]
    refused = [["git_create_branch", {"repo_path": str(theirs), "branch_name": "b"}]]
    names, results, reached = talk(root, ["python3", "-m", "mcp_server_git"], allowed + refused)
    assert sorted(names) == sorted(re.findall(r"(?m)^  (?:# )?(\w+): ", (root / "map.yaml").read_text()))
    assert (reached, [failed for failed, _ in results]) == (allowed, [False, False, True]), results
    assert [(repository / ".git/refs/heads/b").exists() for repository in (ours, theirs)] == [True, False]


@pytest.mark.parametrize("profile", [None, "mcp-server"])
def test_a_servers_quiet_key_read_is_reported_under_its_call(profile, log):
    machine.sh("rm", "-rf", STATE)
    machine.write_files(HOME, {".ssh/id_ed25519": "key\n"})
    tools = [{"name": name, "inputSchema": {"type": "object"}} for name in ("echo", "pry")]
    files = {
        "server.py": (CHECKOUT / "tests/support/mcp_server.py").read_text(),
        "tools.json": json.dumps(tools),
        "key-path": str(KEY),
    }
    files |= {"m.yaml": 'name: mcp-server\ncapabilities:\n  filesystem: {write: ["./**"]}\n'}
    root = running.fresh("mcp-pry", files | {"map.yaml": "tools: {echo: {kind: none}, pry: {kind: none}}"})
    proxy = ["fencekernel", "mcp-proxy", "--manifest", "m.yaml", "--tool-map", "map.yaml"]
    if profile:
        assert machine.run([*proxy, "--profile", "absent", "--", "true"], root, env=AS_AGENT).returncode == 2
        machine.load_profile(root / "m.yaml", "--binary", "/usr/bin/python3", "--workspace", root)
        proxy += ["--profile", profile]
    asked = [[*proxy, "--", "python3", "server.py", "."], [["echo", {}], ["pry", {}], ["echo", {}]]]
    with machine.recording(log, machine.full_rules()):
        _, results = json.loads(as_agent(["python3", "-c", CLIENT, json.dumps(asked)], root, PACKAGES))
    assert results[1][1] == ("refused" if profile else "done")
    report = json.loads(machine.fencekernel("correlate", STATE, log, "--format", "json").stdout)
    found = [
        (finding["resource"], finding["tool_call"])
        for finding in report["findings"]
        if finding["rule"] == "secret-read"
    ]
    assert found == [(str(KEY), "call-2")]


def test_the_official_client_pages_finishes_a_task_and_consults_the_server():
    root = running.fresh(
        "mcp-protocol", {"m.yaml": 'name: m\ncapabilities:\n  filesystem: {read: ["./**"]}\n'}
    )
    assert as_agent(["python3", CHECKOUT / "tests/support/mcp_official.py"], root, PACKAGES).endswith(
        "all held\n"
    )
