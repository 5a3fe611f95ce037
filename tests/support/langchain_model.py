"""A LangChain model that makes a fixed list of tool calls."""

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult


class Scripted(BaseChatModel):
    # Each is an id, a tool's name and its arguments.
    calls: list

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, *_, **__):
        turn = sum(message.type == "tool" for message in messages)
        asked = [dict(zip(("id", "name", "args"), call, strict=True)) for call in self.calls[turn : turn + 1]]
        return ChatResult(generations=[ChatGeneration(message=AIMessage("Done.", tool_calls=asked))])
