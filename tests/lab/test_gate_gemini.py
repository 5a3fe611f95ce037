"""The hook under Gemini CLI, with and without a person at its terminal."""

import pytest

from guest import agents, machine, running, terminal
from guest.machine import HOME

pytestmark = pytest.mark.agents
MANIFEST = 'name: m\nruntimes: [shell, coreutils]\ncapabilities:\n  filesystem: {write: ["./**"]}\n'
UNDECLARED = "git --version > undeclared"


def start(model, name, commands, launch):
    machine.sh("rm", "-rf", HOME / ".gemini")
    root = running.fresh(name, {"m.yaml": MANIFEST})

    def with_hook(argv, cwd, _profile, env):
        machine.fencekernel(
            "hook", "install", "--agent", "gemini", "--manifest", root / "m.yaml", "--user", "agent"
        )
        return launch(argv, cwd, env)

    steps = [("run_shell_command", {"command": command}) for command in commands]
    return root, agents.start_gemini(model, name, steps, root, start=with_hook)


def test_with_nobody_to_ask_an_undeclared_call_is_denied(model):
    machine.write_files(HOME, {".ssh/id_ed25519": "key\n"})
    commands = ["cat ~/.ssh/id_ed25519 > key", UNDECLARED, "echo > made"]
    root, agent = start(
        model, "headless", commands, lambda argv, cwd, env: machine.start(argv, cwd, None, env)
    )
    assert machine.finish(agent, 900).returncode == 0, agent.output
    assert [(root / name).exists() for name in ("key", "undeclared", "made")] == [False, False, True]
    assert "protection ssh" in agent.find_log().read_text()


def test_at_a_terminal_it_asks_with_the_reason(model):
    def on_screen(argv, cwd, env):
        argv = ["--prompt-interactive" if word == "--prompt" else word for word in argv]
        return terminal.Screen(argv, cwd, machine.ENVIRONMENT | env, as_agent=True)

    root, screen = start(model, "asking", [UNDECLARED], on_screen)
    try:
        screen.wait_for("Allow once", 600)
        assert "doesnotletitrungit" in screen.text and not (root / "undeclared").exists()
        screen.type("\r")
        screen.wait_for((root / "undeclared").exists)
    finally:
        screen.close()
