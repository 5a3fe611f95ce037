"""Runs an example of docs/frameworks.md in the current folder, and checks what its agent did.

The scripted model asks for two notes: one in a shell's start-up file, and one in the workspace.
"""

import json
import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs/frameworks.md").read_text()
MANIFEST = 'name: notes\nruntimes: [shell]\ncapabilities:\n  filesystem: {write: ["./**"]}\n'
REFUSED, ALLOWED = {"path": "~/.profile", "text": "a"}, {"path": "note.txt", "text": "b"}
CALLS = {"refused-1": REFUSED, "allowed-2": ALLOWED}


def _block(language, heading):
    return re.search(rf"(?s)```{language}\n(.*?)```", PAGE[PAGE.index(f"# {heading}") :])[1]


def example(heading, model=None, *, is_broken=False):
    """Return the names that the example defines. With `is_broken`, nothing can be recorded."""
    Path("manifest.yaml").write_text(MANIFEST)
    Path("map.yaml").write_text(_block("yaml", "Agent frameworks"))
    names = {"model": model}
    exec(_block("python", "Agent frameworks"), names)
    if is_broken:
        (recording := Path(names["guard"].recording)).parent.mkdir(parents=True, exist_ok=True)
        recording.touch()
    exec(_block("python", heading), names)
    return names


def recorded(guard):
    lines = Path(guard.recording, "0001.jsonl").read_text().splitlines()
    return {call["id"]: call["status"] for call in map(json.loads, lines) if call["type"] == "call"}


def check(guard, told, *, is_broken=False, ids=tuple(CALLS)):
    """`told` is all that the model was sent."""
    assert not Path(REFUSED["path"]).expanduser().exists()
    assert Path(ALLOWED["path"]).exists() != is_broken
    assert ("could not be checked" if is_broken else "protection shell-startup") in told
    if not is_broken:
        calls = recorded(guard)
        assert sorted(calls.values()) == ["denied", "ok"]
        assert ids is None or calls == dict(zip(ids, ("denied", "ok"), strict=True))
