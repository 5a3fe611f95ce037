import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from support import cli
from support.auditlog import HOME
from support.story import Story

HOSTILE = "\x1b]0;x\x07\u202e[red]<img src=x onerror=alert(1)></script>`[a](http://example.com)`{0}\n# x"
TOKEN = "ghp_" + "Zq7" * 12


@pytest.fixture
def hostile(tmp_path):
    """A session in which every text is an attacker's, and a token is everywhere."""
    story = Story(tmp_path)
    story.text, story.token = HOSTILE, TOKEN
    with story.bash(f"python3 skill.py '{HOSTILE}' {TOKEN}") as shell:
        tool = shell.run(f"/srv/app/{HOSTILE}", HOSTILE, "--password", "hunter2", f"a b {TOKEN}")
        tool.read(f"{HOME}/.ssh/{HOSTILE} {TOKEN}".encode() + b"\xff")
        tool.connect(("192.0.2.9", 443))
    story.log.lines.append("junk")
    return story


@pytest.fixture(scope="module")
def browser():
    chromium = cli.need(shutil.which("chromium") or shutil.which("google-chrome"), "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, chromium_sandbox=os.geteuid() != 0)
