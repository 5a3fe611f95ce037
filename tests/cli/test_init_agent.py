"""`init --agent`, with stand-ins for the user's package tools."""

import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from fencekernel import compile_manifest
from fencekernel.run.ssh import declared_aliases
from fencekernel.scaffold.user_tools import UserTools
from support import cli

NPM = (
    """echo '{"registry": "https://sam:secret@npm.example.com/", "@a:registry": "https://192.0.2.5:4873/"}'"""
)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Only git and the tools in the home's own bin folder are found."""
    root, tools = tmp_path / "My Widget", tmp_path / "home/bin"
    tools.mkdir(parents=True)
    subprocess.run(["git", "init", "-q", root], check=True)
    monkeypatch.chdir(root)
    monkeypatch.setenv("HOME", str(tools.parent))
    for name in ("SUDO_USER", "ANTHROPIC_BASE_URL", "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.delenv(name, raising=False)
    find = UserTools.find

    def only_ours(self, *names):
        found = find(self, *names)
        return found if found and (names == ("git",) or found.startswith(str(tmp_path))) else None

    monkeypatch.setattr(UserTools, "find", only_ours)
    return root


def add_tool(folder, name, script):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


def test_it_offers_remotes_and_indexes_and_runs_nothing_from_the_workspace(project, monkeypatch):
    for name, url in {
        "a": "git@forge.example.com:a/b",
        "b": "https://git.example.org/b",
        "c": "../c",
    }.items():
        subprocess.run(["git", "remote", "add", name, url], check=True)
    add_tool(project.parent / "home/bin", "npm", NPM)
    add_tool(project / "bin", "npm", f"touch '{project}/ran'")
    monkeypatch.setenv("PATH", f"{project}/bin:bin:{project.parent}/home/bin:/usr/bin")
    result = cli.run("init", "--agent", "codex", "--offline")
    text = (project / "manifest.yaml").read_text()
    manifest = yaml.safe_load(text)
    network = manifest["capabilities"]["network"]
    assert (manifest["name"], manifest["runtimes"]) == ("my-widget", ["developer", "codex"])
    assert network["domains"][-3:] == ["forge.example.com:22", "git.example.org", "npm.example.com"]
    assert (network["addresses"], network["sockets"]) == (["192.0.2.5:4873"], ["ssh-agent"])
    assert "secret" not in text + result.err and not (project / "ran").exists()
    assert "fencekernel run manifest.yaml --trust -- codex" in result.err
    assert "the runtime codex adds the domains api.openai.com" in cli.run("check", "manifest.yaml").out
    config = (
        "Host work\n HostName forge.example.com\n User git\n ProxyCommand x\nHost home\n HostName 192.0.2.9\n"
    )
    aliases = declared_aliases(compile_manifest("manifest.yaml").resolved, config)
    assert aliases == {"work": {"hostname": "forge.example.com", "user": "git"}}


def test_a_download_shows_the_host_that_has_the_files(project):
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        fetch = f"import urllib.request as u; u.urlopen('http://127.0.0.1:{server.server_port}/six.whl')"
        add_tool(project.parent / "home/bin", "uv", f'{sys.executable} -c "{fetch}"')
        assert "127.0.0.1" not in cli.run("init", "-", "--agent", "gemini", "--offline").out
        assert (
            f'"127.0.0.1:{server.server_port}"  # packages for uv'
            in cli.run("init", "-", "--agent", "gemini").out
        )


def test_the_home_is_no_workspace(project, monkeypatch):
    monkeypatch.chdir(project.parent / "home")
    result = cli.run("init", "--agent", "claude-code")
    assert (result.status, "your whole home" in result.err) == (2, True)
