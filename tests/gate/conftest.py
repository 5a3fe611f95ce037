import json
from types import SimpleNamespace

import pytest

from support import cli

MANIFEST = """\
name: m
runtimes: [shell, coreutils, git, python]
capabilities:
  filesystem:
    read: ["./**", ~/notes/**]
    write: ["./**"]
    deny: [./private/**]
  process:
    execute: [curl, make, jq]
  network:
    enabled: true
    domains: [example.com]
"""


@pytest.fixture
def place(tmp_path):
    """A home with a key, and a workspace with a manifest and a link to the key's folder."""
    home, work, state = tmp_path / "home", tmp_path / "work", tmp_path / "state"
    for name in (
        "home/.ssh/id_work",
        "home/diary.txt",
        "home/notes/a",
        "work/a.txt",
        "work/.env",
        "work/src/b.py",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{name}\n")
    (work / "keys").symlink_to(home / ".ssh")
    (work / "m.yaml").write_text(MANIFEST)
    options = ["--manifest", work / "m.yaml", "--home", home, "--state-dir", state]

    def hook(tool, given, *more, event="PreToolUse", **payload):
        usual = {"session_id": "s1", "cwd": str(work), "hook_event_name": event, "tool_use_id": "t1"}
        text = json.dumps(usual | {"tool_name": tool, "tool_input": given} | payload)
        return cli.spawn("hook", *options, *more, input=text.encode())

    return SimpleNamespace(
        home=home, work=work, state=state, manifest=work / "m.yaml", options=options, hook=hook
    )
