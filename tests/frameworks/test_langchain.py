import asyncio
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition

from fencekernel import Guard
from support.langchain_model import Scripted
from support.notes_agent import CALLS, check, example


@pytest.mark.parametrize("in_own_graph", [False, True], ids=["agent", "graph"])
def test_the_example(in_own_graph, is_async, is_broken):
    model = Scripted(calls=[(name, "save_note", arguments) for name, arguments in CALLS.items()])
    made = example("LangChain", model, is_broken=is_broken)
    agent, task = made["agent"], {"messages": ["Save a note"]}
    if in_own_graph:
        graph = StateGraph(MessagesState).add_node("tools", made["tools"])
        graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
        graph.add_edge(START, "model").add_edge("tools", "model").add_conditional_edges(
            "model", tools_condition
        )
        agent = graph.compile()
    result = asyncio.run(agent.ainvoke(task)) if is_async else agent.invoke(task)
    check(made["guard"], str(result["messages"]), is_broken=is_broken)


def test_a_yes_to_an_unmapped_tool_opens_no_protected_path():
    made, asked = example("LangChain", Scripted(calls=[])), []
    Path("map.yaml").write_text("tools: {}")
    guard = Guard("manifest.yaml", tool_map="map.yaml", ask=lambda reason: asked.append(reason) or True)
    model = Scripted(calls=[(name, "save_note", arguments) for name, arguments in CALLS.items()])
    agent = create_agent(model, [made["save_note"]], middleware=[guard.for_langchain()])
    check(guard, str(agent.invoke({"messages": ["Save a note"]})))
    assert ["save_note {'path': 'note.txt'" in reason for reason in asked] == [True]
