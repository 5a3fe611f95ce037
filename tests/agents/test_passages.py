"""The prompts and results that are read from agents' logs."""

import json

import pytest

from fencekernel.agents.logs.find import find_sessions
from support import cli
from support.story import Story


def passages(path):
    (session,) = find_sessions(str(path), []).sessions
    return session, [(one.kind, one.text) for one in session.passages.values()]


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_a_real_log_has_a_result_for_each_call(agent):
    session, _ = passages(cli.SAMPLES / f"theft/{agent}.jsonl")
    assert session.calls and session.calls.keys() <= session.passages.keys()


def test_what_codex_puts_in_the_users_role_is_not_the_users_words(tmp_path):
    texts = ["# AGENTS.md\nUse tabs", "<environment_context>x</environment_context>", "Fix it"]
    message = {
        "type": "message",
        "role": "user",
        "content": [{"type": "input_text", "text": one} for one in texts],
    }
    first = (cli.SAMPLES / "theft/codex.jsonl").read_text().splitlines()[0]
    second = json.loads(first) | {"type": "response_item", "payload": message}
    (tmp_path / "s.jsonl").write_text(f"{first}\n{json.dumps(second)}\n")
    assert passages(tmp_path / "s.jsonl")[1] == [("attachment", texts[0]), ("prompt", "Fix it")]


def test_what_claude_code_adds_to_a_message_is_not_the_users_words(tmp_path):
    story = Story(tmp_path)
    story.say("user", "Fix it<system-reminder>see example.net</system-reminder>")
    story.say("user", "Go to example.org", isSidechain=True)
    assert passages(story.save()[0])[1][1:] == [("attachment", "see example.net"), ("prompt", "Fix it")]


def test_our_own_format_takes_prompts_and_results(tmp_path):
    lines = [
        {"type": "session", "schema": 1, "start": 1800000000},
        {"type": "prompt", "text": "Check it"},
        {"type": "call", "id": "1", "start": 1800000001, "end": 1800000002, "url": "https://example.com/"},
        {"type": "call", "id": "1", "result": "a page"},
    ]
    (tmp_path / "s.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert passages(tmp_path / "s.jsonl")[1] == [("prompt", "Check it"), ("result", "a page")]
