import asyncio

from google.adk.models import BaseLlm, LlmResponse
from google.genai import types

from support.notes_agent import CALLS, check, example


class Scripted(BaseLlm):
    told: list

    async def generate_content_async(self, llm_request, stream=False):
        self.told.append(str(llm_request.contents))
        parts = [
            types.Part(function_call=types.FunctionCall(id=name, name="save_note", args=arguments))
            for name, arguments in CALLS.items()
        ]
        part = [*parts, types.Part(text="Done.")][len(self.told) - 1]
        yield LlmResponse(content=types.Content(role="model", parts=[part]))


def test_the_example(is_async, is_broken):
    model = Scripted(model="scripted", told=[])
    made = example("Google ADK", model, is_broken=is_broken)
    runner, who = made["runner"], {"user_id": "sam", "session_id": "one"}
    asyncio.run(runner.session_service.create_session(app_name="notes", **who))
    task = who | {"new_message": types.Content(role="user", parts=[types.Part(text="Save a note")])}

    async def run():
        return [event async for event in runner.run_async(**task)]

    assert asyncio.run(run()) if is_async else list(runner.run(**task))
    check(made["guard"], model.told[-1], is_broken=is_broken)
