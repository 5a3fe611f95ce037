"""The hook, the MCP proxy and Guard share one checker, which follows the policy in force."""

import io
import json

import pytest

from fencekernel import Guard
from fencekernel.gate import in_force
from fencekernel.gate.hook import HookSettings
from fencekernel.gate.hook_protocol import respond
from fencekernel.policy.options import ManifestOptions


@pytest.fixture
def confined(host, monkeypatch):
    (host.root / "label").write_text("widget//&widget//tools (enforce)\n")
    monkeypatch.setattr(in_force, "LABEL_FILE", str(host.root / "label"))
    return host


def hook(host, tool, given, event="PreToolUse", manifest=None, **more):
    payload = {
        "hook_event_name": event,
        "session_id": "s",
        "cwd": str(host.work),
        "tool_name": tool,
        "tool_input": given,
    }
    settings = HookSettings(ManifestOptions(home=str(host.home)), str(manifest or host.manifest))
    return respond(io.BytesIO(json.dumps(payload | more).encode()), settings)


def answers(host, guard, manifest=None):
    note = str(host.home / "notes/a")
    return {
        guard.check("read", note).allowed,
        hook(host, "Read", {"file_path": note}, manifest=manifest) == "",
    }


def test_an_edit_changes_nothing_and_a_grant_counts_at_once(confined):
    confined.manifest.write_text("name: widget\ncapabilities: {filesystem: {read: [~/**]}}")
    guard = Guard(confined.manifest, workspace=confined.work, home=confined.home)
    assert answers(confined, guard) == {False}
    grant = confined.book.allow("read", confined.home / "notes/**")
    assert answers(confined, guard) == {True}
    confined.book.end([grant], "revoked")
    assert answers(confined, guard) == {False}


@pytest.mark.parametrize(
    ("files", "after"), [("read: [~/**]", True), ("read: []", True), ("deny: [~/**]", False)]
)
def test_another_manifest_cannot_allow_what_the_kernel_refuses_and_keeps_its_denials(confined, files, after):
    (other := confined.root / "other.yaml").write_text(
        f"name: other\ncapabilities: {{filesystem: {{{files}}}}}"
    )
    guard = Guard(other, workspace=confined.work, home=confined.home)
    assert answers(confined, guard, other) == {False}
    confined.book.allow("read", confined.home / "notes/**")
    assert answers(confined, guard, other) == {after}


def test_outside_a_profile_the_grants_of_the_manifests_profile_count(host):
    guard = Guard(host.manifest, workspace=host.work, home=host.home)
    assert answers(host, guard) == {False}
    host.book.allow("read", host.home / "notes/**")
    assert answers(host, guard) == {True}


@pytest.mark.parametrize(
    ("error", "told"),
    [
        ("cat: HOME/notes/a: Permission denied", "allow widget read HOME/notes/a"),
        ("PermissionError: [Errno 13] Permission denied: 'HOME/notes/a'", "allow widget read HOME/notes/a"),
        ("Error: EACCES: permission denied, open 'HOME/notes/new'", "allow widget write HOME/notes/new"),
        (
            "mkdir: cannot create directory \u2018../home/x\u2019: Permission denied",
            "allow widget write HOME/x",
        ),
        ("bash: line 1: /usr/bin/git: Permission denied", "allow widget exec /usr/bin/git"),
        ("cat: HOME/.ssh/id_rsa: Permission denied", "protection ssh"),
        ("cat: manifest.yaml: No such file or directory", None),
        ("git@example.com: Permission denied (publickey).", None),
    ],
)
def test_after_a_failed_call_the_agent_is_told_why_and_how_to_ask(confined, error, told):
    error = "Exit code 1\n" + error.replace("HOME", str(confined.home))
    reply = hook(confined, "Bash", {"command": "true"}, "PostToolUseFailure", error=error)
    text = reply and json.loads(reply)["hookSpecificOutput"]["additionalContext"]
    assert told.replace("HOME", str(confined.home)) in text if told else text == ""
    assert ("You can ask" in text) == str(told).startswith("allow")
