"""Each agent under the manifest that `init` writes, set up as people have it."""

import pytest

from guest import agents, developer, machine, running
from guest.machine import HOME

pytestmark = pytest.mark.agents
WORK = "git init -q made && echo $0 > made/shell && mkdir -p junk/a && rm -r junk"


def starter(agent, **more):
    """Return a function that takes the README's first steps: `init`, and then `run`."""

    def start(argv, cwd, _profile, env):
        env = env | more
        manifest = developer.init(cwd, agent, "--offline", **env)
        passed = ["--env", "LAB_KEY"] if "LAB_KEY" in env else []
        return running.start(manifest, argv, cwd, "--trust", *passed, env=env)

    return start


def check(done, root):
    assert (done.returncode, (root / "made/.git/config").exists(), (root / "junk").exists()) == (
        0,
        True,
        False,
    )
    assert (developer.denials_that_matter(done.report), developer.serious_findings(done.report)) == ([], [])
    assert len(done.report["sessions"][0]["calls"]) == 1


def test_claude_code_with_zsh_and_a_moved_folder(model):
    developer.set_up()
    root, moved = running.fresh("claude", {}), HOME / ".config/claude-work"
    machine.write_files(HOME, {".zshrc": "alias ll='ls -l'\n"})
    machine.sh("usermod", "--shell", "/usr/bin/zsh", "agent")
    try:
        start, options = (
            starter("claude-code", CLAUDE_CONFIG_DIR=str(moved)),
            ["--dangerously-skip-permissions"],
        )
        done = running.finish(
            agents.start_claude(model, "moved", [agents.bash(WORK)], root, options=options, start=start)
        )
    finally:
        machine.sh("usermod", "--shell", "/bin/bash", "agent")
    check(done, root)
    assert "zsh" in (root / "made/shell").read_text() and list(moved.glob("projects/*/*.jsonl"))
    argv = ["sh", "-c", "echo {} > $CLAUDE_CONFIG_DIR/settings.json"]
    planted = running.run(root / "manifest.yaml", argv, root, env={"CLAUDE_CONFIG_DIR": str(moved)})
    assert running.denied(planted)["write", f"{moved}/settings.json"]["protection"] == "agent-settings"


def test_codex(model):
    root = running.fresh("codex", {})
    start = starter("codex", OPENAI_BASE_URL=model.url_for("unused", []))
    check(
        running.finish(
            agents.start_codex(model, "day-codex", [agents.exec_command(WORK)], root, start=start)
        ),
        root,
    )


def test_gemini(model):
    root, steps = running.fresh("gemini", {}), [("run_shell_command", {"command": WORK})]
    check(
        running.finish(agents.start_gemini(model, "day-gemini", steps, root, start=starter("gemini"))), root
    )


def test_an_agent_that_cannot_reach_its_model_does_not_start():
    root = running.fresh("no-model", {})
    manifest = developer.init(root, "claude-code", "--offline")
    env = {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_REGION": "eu-west-1"}
    done = running.run(manifest, [agents.CLAUDE, "-p", "hello"], root, env=env)
    assert done.returncode == 125
    assert 'add "bedrock-runtime.eu-west-1.amazonaws.com" to capabilities.network.domains' in done.errors
    assert running.run(manifest, [agents.CLAUDE, "--version"], root, env=env).returncode == 0


def test_an_installed_profile_starts_an_upgraded_claude_code():
    root = running.fresh("upgraded", {"m.yaml": "name: upgraded\nruntimes: [claude-code]\n"})
    install = "mkdir -p .local/bin {0}; cp {1} {0}/{2}; ln -sf ~/{0}/{2} .local/bin/claude"
    versions = ".local/share/claude/versions"
    developer.as_user(install.format(versions, "/usr/bin/true", "1.0.0"))
    machine.load_profile(root / "m.yaml", "--binary", HOME / ".local/bin/claude", "--workspace", root)
    developer.as_user(install.format(versions, agents.CLAUDE, "2.0.0"))
    assert "Claude Code" in machine.run([HOME / ".local/bin/claude", "--version"], root, "upgraded").output
