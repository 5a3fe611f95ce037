"""A log and the hook read a tool's arguments alike."""

import pytest

from fencekernel.agents.tools import call_from_arguments, request_from_arguments


@pytest.mark.parametrize(
    ("tool", "arguments", "kind"),
    [
        ("mcp__files__rename_file", {"source": "/a", "destination": "/b"}, "write"),
        ("mcp__files__remove", {"path": "/a"}, "write"),
        ("mcp__files__read_text", {"path": "/a"}, "read"),
        ("mcp__web__get", {"url": "https://example.com"}, "fetch"),
        ("shell", {"command": ["bash", "-lc", "ls -l"]}, "shell"),
        ("shell", {"command": ["ls", "a b"]}, "shell"),
    ],
)
def test_both_find_the_same_kind_and_subjects(tool, arguments, kind):
    logged, asked = (
        call_from_arguments("1", tool, 0, arguments),
        request_from_arguments(tool, arguments, "/srv"),
    )
    assert logged.kind == asked.kind == kind
    assert (logged.commands, logged.paths, logged.urls) == (
        asked.commands,
        [path for _, path in asked.paths],
        asked.urls,
    )
