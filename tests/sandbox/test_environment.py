import os

import pytest

from fencekernel.model.errors import InputError
from fencekernel.policy.decide import decide
from fencekernel.policy.manifest import parse_manifest
from fencekernel.policy.options import ResolveOptions
from fencekernel.policy.prune import without_idle_denials
from fencekernel.policy.resolve import resolve
from fencekernel.sandbox import environment
from fencekernel.sandbox.launch import NotFoundError, User
from fencekernel.system.variables import chosen_variables, read_variables
from support import cli

SAM = User("sam", 1000, 1000, [], "/home/sam", "/bin/bash")


def policy_of(text):
    return resolve(
        parse_manifest(f"name: m\n{text}", "m"), ResolveOptions("/srv/app", "/home/sam", local=False)
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_variables_as_people_save_it(encoding, tmp_path):
    (tmp_path / "e").write_bytes(
        "# keys\r\n\r\nexport A='x y' # note\r\nB = \"$c#\"\r\nC=a=b#c\r\nD= # none".encode(encoding)
    )
    assert read_variables(str(tmp_path / "e")) == {"A": "x y", "B": "$c#", "C": "a=b#c", "D": ""}


def test_an_error_names_the_line_or_the_variable_and_no_value(tmp_path, monkeypatch):
    (tmp_path / "e").write_text("A=1\nB='hunter2\n")
    with pytest.raises(InputError, match=r"e:2: is not an assignment$"):
        chosen_variables([], [str(tmp_path / "e")], print)
    with pytest.raises(InputError, match="MY_KEY, which is not set"):
        chosen_variables(["MY_KEY"], [], print)
    monkeypatch.setenv("MY_KEY", "k")
    assert chosen_variables(["MY_KEY", "A=1"], [], print) == {"MY_KEY": "k", "A": "1"}


def test_an_agents_key_goes_only_to_its_runtime_and_a_missing_one_is_named():
    ours = {"ANTHROPIC_API_KEY": "k", "GITHUB_TOKEN": "t", "LC_TIME": "C", "HOME": "/root"}
    agent, plain = policy_of("runtimes: [claude-code]"), policy_of("runtimes: [python]")
    given, bare = (environment.command_variables(each, SAM, ["/bin"], "/t", ours) for each in (agent, plain))
    assert (given.keys() & ours.keys(), bare.keys() & ours.keys()) == (
        {"ANTHROPIC_API_KEY", "LC_TIME", "HOME"},
        {"LC_TIME", "HOME"},
    )
    assert (list(environment.missing_keys(agent, given)), bare["HOME"]) == ([], "/home/sam")
    assert "ANTHROPIC_API_KEY is not set" in next(environment.missing_keys(agent, bare))


def test_a_command_is_found_in_a_venv_then_the_home_then_the_system(tmp_path):
    for name in (
        "w/.venv/pyvenv.cfg",
        "w/.venv/bin/a",
        "h/.local/bin/a",
        "h/.local/bin/sh",
        "h/.nvm/versions/node/v9.0.0/bin/n",
        "h/.nvm/versions/node/v20.1.0/bin/n",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch(0o755)
    path = environment.search_path(f"{tmp_path}/h", f"{tmp_path}/w", {"PATH": ".:/usr/bin"})
    found = [
        environment.find_program(name, path, "/").removeprefix(f"{tmp_path}/") for name in ("a", "sh", "n")
    ]
    assert found == ["w/.venv/bin/a", "h/.local/bin/sh", "h/.nvm/versions/node/v20.1.0/bin/n"]
    for name in ("w/.venv/bin/claude", "h/.local/bin/claude"):
        (tmp_path / name).touch(0o755)
    said = []
    chosen = [environment.find_command(name, path, f"{tmp_path}/w", said.append) for name in ("claude", "a")]
    assert (chosen, len(said)) == ([f"{tmp_path}/h/.local/bin/claude", f"{tmp_path}/w/.venv/bin/a"], 1)
    with pytest.raises(NotFoundError):
        environment.find_program("absent", path, "/")


@pytest.mark.parametrize("grant", ["./**", "~/**", "/**", "/home/*/.c*/**", "/etc/**"])
def test_leaving_out_idle_denials_changes_no_answer(grant):
    policy = policy_of(f'runtimes: [claude-code]\ncapabilities: {{filesystem: {{write: ["{grant}"]}}}}')
    pruned = without_idle_denials(policy)
    names = (
        ".ssh/x",
        ".config/gh/hosts.yml",
        ".claude/settings.json",
        ".claude/",
        ".env",
        "shadow",
        ".git/config",
        "a",
        "bin/sh",
        "1/environ",
    )
    for path in (
        f"{folder}/{name}"
        for folder in ("/home/sam", "/home/kim", "/etc", "/usr", "/proc", "/srv/app")
        for name in names
    ):
        for action in ("read", "write", "exec"):
            assert decide(pruned, action, path).allowed == decide(policy, action, path).allowed, (
                action,
                path,
            )
    assert len(pruned.rules) < len(policy.rules) or grant == "/**"


def test_a_run_that_cannot_begin_exits_125_and_runs_nothing(tmp_path):
    result = cli.spawn(
        "run", tmp_path / "absent.yaml", "--user", os.getuid(), "--", "touch", tmp_path / "ran"
    )
    expected = "no launcher is running" if os.getuid() else "absent.yaml: cannot read"
    assert (result.status, expected in result.err, (tmp_path / "ran").exists()) == (
        125,
        True,
        False,
    )
