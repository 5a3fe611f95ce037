"""The developer runtime, an agent's moved folder, git's layout, and advice."""

import itertools
import os
import shutil

import pytest

from fencekernel import InputError
from fencekernel.learn.editing import extended
from fencekernel.policy.providers import model_url
from fencekernel.policy.runtimes import all_runtimes
from fencekernel.policy.workspace_cache import launch_line, tool_variables
from fencekernel.sandbox import host
from support import cli

WRITABLE = {"write": ["./**"]}


def test_toolchains_and_what_is_built_run_and_the_rest_of_the_home_stays_closed(project):
    policy = project.compile("developer", filesystem=WRITABLE)
    runs = ["/usr/libexec/x", "/opt/x/bin/x", "~/.nvm/versions/node/v1/bin/node", "~/.rustup/x", "./build/a"]
    assert [path for path in runs if not policy.decide("exec", path)] == []
    closed = ["~/notes.txt", "~", "~/.cargo/credentials.toml", "~/.npmrc", "./.env", "/etc/shadow", "/srv/x"]
    assert [path for path in closed if policy.decide("read", path)] == []
    assert [
        path for path in ("~/.nvm/x", "~/.cache/go-build/x", "~/.cargo/bin/x") if policy.decide("write", path)
    ] == []
    assert not project.compile("python", filesystem=WRITABLE).decide("exec", "./build/a")


def test_each_workspace_has_a_cache_of_its_own_and_the_launch_line_leads_there(project):
    policy = project.compile("developer")
    variables = tool_variables(policy.resolved, "/tmp")
    assert policy.decide("write", f"{variables['GOPATH']}/pkg") and policy.decide(
        "write", f"{variables['CARGO_HOME']}/x"
    )
    settings = dict(word.split("=", 1) for word in launch_line(policy.resolved, "t") if "=" in word)
    assert policy.decide("write", f"{settings['TMPDIR']}/a") and settings["GOPATH"] == variables["GOPATH"]
    project.work = project.work / "work"
    project.write({"work/work/m.yaml": "name: t\nruntimes: [developer]"})
    assert not project.compile("developer").decide("write", f"{variables['GOPATH']}/pkg")


@pytest.mark.parametrize(
    ("url", "is_open"), [("https://example.com/", True), ("https://token@example.com/", False)]
)
def test_a_tools_settings_are_readable_unless_they_hold_a_secret(project, url, is_open):
    project.write({"home/.config/pip/pip.conf": f"[global]\nindex-url = {url}\n"})
    policy = project.compile("developer")
    assert policy.decide("read", "~/.config/pip/pip.conf").allowed == is_open
    assert any("pip.conf" in warning.message for warning in policy.diagnostics) != is_open


@pytest.mark.integration
def test_any_two_runtimes_compile(project, monkeypatch):
    """apparmor_parser can loop for ever on choices that overlap."""
    cli.need(host.find_tool("apparmor_parser"), "apparmor_parser")
    monkeypatch.setattr(host, "_TIMEOUT_SECONDS", 30)
    for names in itertools.product(("developer", "java"), ("claude-code", "codex", "gemini")):
        profile = project.compile(*names, filesystem=WRITABLE).to_apparmor()
        host.check_profile(profile)
        assert profile.count("statm") <= 1


@pytest.mark.parametrize(
    ("runtime", "variable", "state", "settings", "login"),
    [
        ("claude-code", "CLAUDE_CONFIG_DIR", ".claude.json", "settings.json", ".credentials.json"),
        ("codex", "CODEX_HOME", "sessions/a", "config.toml", "auth.json"),
        ("gemini", "GEMINI_CLI_HOME", ".gemini/tmp/a", ".gemini/settings.json", ".gemini/oauth_creds.json"),
    ],
)
def test_grants_and_protections_follow_a_moved_folder(
    project, monkeypatch, runtime, variable, state, settings, login
):
    monkeypatch.setenv(variable, str(project.home / "moved"))
    policy, other = project.compile(runtime), project.compile(filesystem={"read": ["~/**"]})
    assert policy.decide("write", f"~/moved/{state}") and not policy.decide("write", f"~/moved/{settings}")
    assert policy.decide("read", f"~/moved/{login}") and not other.decide("read", f"~/moved/{login}")
    usual = policy.resolved.unmoved(f"{project.home}/moved/{login}")
    assert not policy.decide("read", usual)
    assert usual == f"{project.home}/.{runtime.removesuffix('-code')}/{os.path.basename(login)}"


def test_an_agents_folder_cannot_be_the_home(project, monkeypatch):
    monkeypatch.setenv("CODEX_HOME", str(project.home))
    with pytest.raises(InputError, match="CODEX_HOME names"):
        project.compile("codex")


@pytest.mark.parametrize(
    ("variables", "url"),
    [
        ({}, "https://api.anthropic.com"),
        ({"CLAUDE_CODE_USE_BEDROCK": "0", "ANTHROPIC_BASE_URL": "http://192.0.2.1"}, "http://192.0.2.1"),
        ({"CLAUDE_CODE_USE_BEDROCK": "1"}, None),
        ({"CLAUDE_CODE_USE_VERTEX": "1", "CLOUD_ML_REGION": "global"}, "https://aiplatform.googleapis.com"),
    ],
)
def test_the_models_address_follows_the_variables(variables, url):
    assert model_url(all_runtimes()["claude-code"], variables) == url


@pytest.mark.parametrize("points_back", [True, False])
def test_a_worktrees_repository_is_granted_only_if_it_points_back(project, points_back):
    folder = "main/.git/worktrees/work"
    project.write({
        "work/.git": f"gitdir: {project.root}/{folder}\n",
        "main/.git/objects/info/packs": "",
        f"{folder}/commondir": "../..\n",
        f"{folder}/gitdir": f"{project.work if points_back else project.home}/.git\n",
    })  # fmt: skip
    policy, git = project.compile("git", filesystem=WRITABLE), project.root / "main/.git"
    assert policy.decide("write", git / "objects/ab/c").allowed == points_back
    assert not any(policy.decide("write", git / name) for name in ("config", "hooks/a", "../file"))
    assert not project.compile("git", filesystem={"read": ["./**"]}).decide("write", git / "objects/ab/c")


def test_included_git_settings_are_readable_and_a_repository_opens_no_other_file(project):
    project.write({
        "home/.gitconfig": '[includeIf "gitdir:~/"]\n\tpath = ~/a.inc\n[core]\n\texcludesFile = ~/.ignore\n',
        "home/a.inc": "[include]\n\tpath = b.inc\n",
        "work/.git/config": "[include]\n\tpath = ~/work.inc\n\tpath = ~/logins.ini\n"
        "[core]\n\texcludesFile = ~/diary\n",
        "home/work.inc": "[user]\n\tname = Sam\n",
        "home/logins.ini": "[default]\nkey = 1\n",
    })  # fmt: skip
    policy = project.compile("git")
    names = ("a.inc", "b.inc", ".ignore", "work.inc", "logins.ini", "diary")
    assert [policy.decide("read", f"~/{name}").allowed for name in names] == [True] * 4 + [False] * 2


@pytest.mark.parametrize(
    ("action", "target", "entry"),
    [
        ("read", "/usr/include/stdio.h", "c"),
        ("exec", "cat", "coreutils"),
        ("exec", "~/.pyenv/versions/3.12.1/bin/python3", "developer"),
        ("exec", "./scripts/build.sh", '"./scripts/build.sh"'),
        ("read", "~/Documents/specs/a.pdf", '"~/Documents/specs/**"'),
        ("read", "~/notes.txt", '"~/notes.txt"'),
        ("write", "~/.cache/tool/3f9a1c2e77/x", '"~/.cache/tool/**"'),
        ("write", "./dist/assets/a.js", '"./dist/**"'),
        ("write", "./tmpab12_xyz/a", '"./tmp*/**"'),
        ("write", "/srv/drop/job-Xk29Lq/out", '"/srv/drop/**"'),
        ("read", "/proc/1234/status", '"/proc/*/status"'),
    ],
)
def test_advice_is_general_and_works_when_applied(project, action, target, entry):
    cli.need(shutil.which("cat", path="/usr/bin"), "cat")
    _, given, _, key = project.compile().decide(action, target).fix.split(" ")
    assert given == entry
    project.write({"work/m.yaml": extended("name: t\n", key, [entry.strip('"')])})
    answer = cli.run(
        "explain",
        project.work / "m.yaml",
        action,
        target,
        "--workspace",
        project.work,
        "--home",
        project.home,
    )
    assert answer.status == 0


def test_only_the_missing_folders_that_the_command_cannot_create_are_needed(project):
    policy = project.compile(filesystem={"write": ["./a/b/c/**", "./out/**", "./out/d/e/**", "~/.ssh/x/y"]})
    needed = [
        folder for folder in policy.resolved.needed_folders if "/home/." not in folder or ".ssh" in folder
    ]
    assert needed == [f"{project.work}/a/b"]


@pytest.mark.parametrize("trust", [True, False])
def test_a_socket_is_a_request(project, monkeypatch, trust):
    monkeypatch.setenv("SSH_AUTH_SOCK", "/run/user/1/agent")
    policy = project.compile(network={"sockets": ["ssh-agent", "/run/postgresql/*"]}, trust=trust)
    paths = ("unix:/run/user/1/agent", "/run/postgresql/.s.PGSQL.5432", "/run/docker.sock")
    assert [policy.decide("connect", path).allowed for path in paths] == [trust, trust, False]


def test_a_workspace_cannot_pass_for_a_worktree_of_the_folders_above_it(project):
    project.work = project.root / "worktrees/a"
    files = {
        ".git": "gitdir: .\n",
        "commondir": "../..\n",
        "gitdir": f"{project.work}/.git\n",
        "../../objects/a": "",
    }
    project.write({f"worktrees/a/{name}": text for name, text in files.items()})
    assert not project.compile("git", filesystem=WRITABLE).decide("write", project.root / "other")


def test_a_link_in_the_workspace_cannot_move_an_agents_folder(project, monkeypatch):
    (project.work / "state").symlink_to(project.root / "elsewhere")
    monkeypatch.setenv("CODEX_HOME", "state")
    with pytest.raises(InputError, match="is a link"):
        project.compile("codex")
