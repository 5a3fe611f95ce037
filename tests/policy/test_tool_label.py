"""Which programs keep an agent's label, and what its tools lose. The lab holds this against the kernel."""

import shutil
import subprocess

import pytest

import fencekernel
from fencekernel.model.labels import base_label, is_enforced, is_tool

PARSER = shutil.which("apparmor_parser", path="/usr/sbin:/sbin")
GEMINI = "ws/node_modules/@google/gemini-cli/index.js"
CODEX = "home/.codex/packages/standalone/releases/1/bin/codex"


@pytest.fixture
def compiled(tmp_path):
    def compile_for(program, text="\x7fELF", runtime=None, more=""):
        for name, content in ((program, text), ("home/.local/bin/node", "\x7fELF"), ("ws/a", "")):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
            (tmp_path / name).chmod(0o755)
        (tmp_path / "m.yaml").write_text(
            f"name: web\nruntimes: [{runtime or 'node'}]\ncapabilities:\n"
            f'  filesystem: {{write: ["./**"]{more}}}\n'
            '  process: {execute: ["~/**", "/usr/bin/*", "./**"]}\n'
        )
        where = {"workspace": tmp_path / "ws", "home": tmp_path / "home", "binary": tmp_path / program}
        return fencekernel.compile_manifest(tmp_path / "m.yaml", **where, trust=True)

    return compile_for


@pytest.mark.parametrize(
    ("path", "action", "agent", "tool"),
    [
        ("~/.claude/.credentials.json", "read", True, False),
        ("~/.claude.json.backup", "read", True, False),
        ("~/.config/anthropic/profile", "write", True, False),
        ("~/.claude/projects/p/1.jsonl", "read", True, False),
        ("~/.claude/projects/p/tool-results/1.txt", "read", True, True),
        ("~/.claude/projects/p/memory/MEMORY.md", "write", True, False),
        ("~/.claude/shell-snapshots/1.sh", "write", True, True),
        ("~/.claude/daemon.json", "write", False, False),
        ("~/.claude/not-known-yet.json", "write", False, False),
        ("~/.codex/.credentials.json", "read", False, False),
        ("./.agents/skills/one/SKILL.md", "write", False, False),
        ("./sub/.claude/settings.json", "write", False, False),
        ("./sub/main.c", "write", True, True),
    ],
)
def test_claude_code_and_its_tools(compiled, path, action, agent, tool):
    policy = compiled("opt/claude")
    assert [policy.decide(action, path, as_tool=choice).allowed for choice in (False, True)] == [agent, tool]


def test_a_trusted_request_opens_the_logs_to_tools(compiled):
    policy = compiled("opt/claude", more=', unprotect: ["~/.claude/**"]')
    assert policy.decide("read", "~/.claude/projects/p/1.jsonl", as_tool=True)
    assert not policy.decide("read", "~/.claude/.credentials.json", as_tool=True)


def test_settings_that_a_dotfile_manager_links_are_the_agents_alone(compiled, tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/.claude.json").symlink_to("dotfiles/claude.json")
    policy = compiled("opt/claude")
    assert policy.decide("read", "~/.claude.json") and not policy.decide(
        "read", "~/.claude.json", as_tool=True
    )


def test_tools_cannot_change_an_agent_in_the_workspace(compiled):
    policy = compiled(GEMINI, "#!/usr/bin/env node\n")
    assert not policy.decide("write", "node_modules/@google/gemini-cli/lib/other.js", as_tool=True)
    assert policy.decide("write", "node_modules/other/index.js", as_tool=True)


@pytest.mark.parametrize(
    ("line", "needs_marker"), [("#!/usr/bin/env node", True), ("#!/usr/bin/node", False)]
)
def test_node_keeps_the_label_only_for_a_script_that_reaches_it_by_an_exec(compiled, line, needs_marker):
    assert ("web//agent" in compiled(GEMINI, f"{line}\n").to_apparmor()) == needs_marker


@pytest.mark.skipif(not PARSER, reason="apparmor_parser is not installed")
@pytest.mark.parametrize(("program", "text"), [(CODEX, "\x7fELF"), (GEMINI, "#!/usr/bin/env node\n")])
def test_grants_that_overlap_the_agents_programs_compile(compiled, program, text):
    profile = compiled(program, text).to_apparmor()
    subprocess.run([PARSER, "-QKq", "-j0"], input=profile, text=True, check=True, timeout=100)
    assert ('*/codex-path/rg" rmpx -> "web//&web//tools"' in profile) == (program == CODEX)


@pytest.mark.parametrize(
    ("label", "base", "tool"),
    [
        ("web", "web", False),
        ("web//&web//agent", "web", False),
        ("unconfined//&web//&web//agent//&web//tools", "web", True),
        ("web//tools", "web", True),
        ("web//null-/usr/bin/cat", "web", False),
        ("other//&web", "other//&web", False),
        ("unconfined", "unconfined", False),
    ],
)
def test_a_stacked_label_is_read(label, base, tool):
    assert (base_label(label), is_tool(label)) == (base, tool)


def test_a_profile_stacked_on_unconfined_is_enforced():
    assert is_enforced("web (enforce)\n", "web") and is_enforced("unconfined//&web (mixed)\n", "web")
    assert not is_enforced("web (complain)\n", "web") and not is_enforced("unconfined\n", "web")
