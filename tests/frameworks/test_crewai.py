import asyncio
import json
from pathlib import Path

import pytest
from crewai import BaseLLM, Crew

from support.notes_agent import ALLOWED, CALLS, check, example


class Scripted(BaseLLM):
    is_native: bool = False
    told: list = []  # noqa: RUF012

    def supports_function_calling(self):
        return self.is_native

    def call(self, messages, *_, **__):
        self.told.append(str(messages))
        for name, arguments in list(CALLS.items())[len(self.told) - 1 :]:
            if self.is_native:
                function = {"name": "save_note", "arguments": json.dumps(arguments)}
                return [{"id": name, "type": "function", "function": function}]
            return f"Thought: Save it.\nAction: save_note\nAction Input: {json.dumps(arguments)}"
        return "Thought: Done.\nFinal Answer: Done."

    async def acall(self, messages, *_, **__):
        return self.call(messages)


@pytest.mark.parametrize("is_native", [False, True], ids=["text", "native"])
def test_the_example(is_native, is_async, is_broken, monkeypatch):
    if is_async:
        monkeypatch.setattr(Crew, "kickoff", lambda crew: asyncio.run(crew.akickoff()))
    model = Scripted(model="scripted")
    model.is_native, model.told = is_native, []
    made = example("CrewAI", model, is_broken=is_broken)
    check(made["guard"], model.told[-1], is_broken=is_broken, ids=None)


def test_nothing_is_checked_after_the_context():
    model = Scripted(model="scripted")
    model.told = []
    crew = example("CrewAI", model, is_broken=True)["crew"]
    model.told = ["the refused call is skipped"]
    crew.kickoff()
    assert Path(ALLOWED["path"]).exists()
