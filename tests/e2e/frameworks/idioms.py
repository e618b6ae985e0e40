"""Runs each framework's usual kinds of tool twice under one item: up to a crash, and then to its end."""

import contextlib
import json
import uuid
import warnings

import agents
import pydantic_ai as pai
from langchain.agents import create_agent
from langchain.tools import ToolRuntime
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph

import papayya
from papayya.durable import DurableRunConfig, FileStore, Item

ran = []


class Crash(BaseException):
    pass


def receipt(order):
    ran.append(order)
    return uuid.uuid4().hex


def pydantic_ai():
    helper = pai.Agent("openai:gpt-6-luna")

    @helper.tool
    @papayya.step
    def find_order(context: pai.RunContext, order: int) -> str:
        found = receipt(order)
        if order == 0:
            raise pai.ModelRetry("Orders are numbered from 1.")
        return found

    helper.run_sync("Hi")


def openai_agents():
    @agents.function_tool
    @papayya.step
    def find_order(context: agents.RunContextWrapper[list], order: int) -> str:
        context.context.append(order)
        return receipt(order)

    agents.Runner.run_sync(agents.Agent("helper", model="gpt-6-luna", tools=[find_order]), "Hi", context=[])


def langchain():
    @papayya.step
    def find_order(order: int, runtime: ToolRuntime) -> str:
        """Find an order."""
        return receipt(order)

    create_agent(ChatOpenAI(model="gpt-5.4-mini"), [find_order]).invoke({"messages": [("user", "Hi")]})


def graph_node():
    @papayya.step
    def look_up(state: MessagesState):
        return {"messages": [("user", receipt(len(state["messages"])))]}

    def ask(state: MessagesState):
        return {"messages": [ChatOpenAI(model="gpt-5.4-mini").invoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_sequence([ask, look_up]).add_edge(START, "ask").compile()
    graph.invoke({"messages": [("user", "Hi")]})


found, store = {}, FileStore("checkpoints")
for work in (pydantic_ai, openai_agents, langchain, graph_node):
    ran.clear()
    config = DurableRunConfig("job", work.__name__, store=store)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with contextlib.suppress(Crash), Item(config):
            work()
            raise Crash
        with Item(config):
            work()
    found[work.__name__] = {
        "ran": list(ran),
        "outcome": store.load(work.__name__).worst_outcome_status,
        "warned": any("context changed" in str(each.message) for each in caught),
    }
print(json.dumps(found))
