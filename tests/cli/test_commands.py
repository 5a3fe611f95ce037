import re
import shlex
import shutil
import subprocess
import sys

import click
import pytest

from fencekernel.cli.group import fencekernel
from support import cli

# The lab runs these, with the launcher or a client. Here their examples are only parsed.
NEED_A_RUN = {
    (name,)
    for name in ("accept", "run", "ps", "approve", "allow", "grants", "revoke", "dashboard", "mcp-server")
}


def commands(group, *path):
    yield path
    for name in group.list_commands(None) if isinstance(group, click.Group) else ():
        yield from commands(group.get_command(None, name), *path, name)


@pytest.mark.parametrize("path", list(commands(fencekernel)), ids=" ".join)
def test_each_commands_help_has_an_example_that_runs(path, monkeypatch):
    monkeypatch.chdir(cli.CHECKOUT)
    examples = re.findall(
        r"(?m)^ +((?:sudo )?fencekernel .*)$", cli.run(*path, "--help").out.partition("Example:")[2]
    )
    assert examples
    # Those that change the host are the lab's to run.
    for example in (each for each in examples if not each.startswith("sudo")):
        if path[:1] in NEED_A_RUN:
            fencekernel.get_command(None, path[0]).make_context(path[0], shlex.split(example)[2:])
            continue
        result = cli.run(*shlex.split(example)[1:])
        assert (result.status, bool(result.out)) == (0, True), result.err


def test_skillfences_spellings():
    compiling = ["compile-apparmor", cli.SAMPLES / "manifest.yaml", "--binary", "/usr/bin/python3"]
    correlating = ["correlate", cli.SAMPLES / "theft/codex.jsonl", cli.SAMPLES / "theft/audit.log.gz"]
    assert cli.run("policy", *compiling) == cli.run(*compiling)
    assert cli.run("telemetry", *correlating) == cli.run(*correlating)


def test_a_full_disk_is_one_message():
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [*cli.COMMAND, "audit-rules"], stdout=full, stderr=subprocess.PIPE, cwd=cli.CHECKOUT
        )
    assert (done.returncode, done.stderr) == (1, b"error: no space left on device\n")


def test_the_readme_shows_the_demos_real_output():
    shown = re.search(
        r"(?s)\$ fencekernel (correlate [^\n]*)\n(.*?)\n```", (cli.CHECKOUT / "README.md").read_text()
    )
    assert cli.spawn(*shown[1].split(), cwd=cli.CHECKOUT).out.startswith(shown[2].removesuffix("…").rstrip())


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.integration
def test_installed_outside_the_checkout_it_does_the_same(source, tmp_path):
    def sh(*argv):
        done = subprocess.run([*map(str, argv)], capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    copy = tmp_path / "copy"
    shutil.copytree(
        cli.CHECKOUT, copy, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    )
    if source == "wheel":
        sh(sys.executable, "-m", "build", copy)
        (package,) = copy.glob("dist/*.whl")
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=Sam", "-c", "user.email=sam@example.com", "commit", "-m", "Copy"],
        ):
            sh("git", "-C", copy, *words)
        package = f"git+{copy.as_uri()}"
    sh(sys.executable, "-m", "venv", "env")
    sh("env/bin/pip", "install", package)
    shutil.rmtree(copy)
    theft = [cli.SAMPLES / "theft/claude.jsonl", cli.SAMPLES / "theft/audit.log.gz"]
    for argv in (
        ["compile-apparmor", cli.SAMPLES / "manifest.yaml", "--binary", "/usr/bin/python3"],
        ["correlate", *theft, "--format", "html"],
    ):
        assert sh("env/bin/fencekernel", *argv) == cli.spawn(*argv, cwd=tmp_path).out
