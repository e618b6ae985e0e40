"""For a worker in the frameworks' environment: agents whose tools ask a question and need approval."""

import agents
import pydantic_ai as pai
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

import papayya


@papayya.step
def ask_user(question: str) -> str:
    """Ask the user something."""
    return papayya.wait_for("answer", question=question)


@papayya.step(needs_approval=True)
async def refund(order: int) -> str:
    """Pay an order back."""
    return f"refunded {order}"


@papayya.step("refund", needs_approval=True)
def refund_sync(order: int) -> str:
    """Pay an order back."""
    return f"refunded {order}"


refund_sync.__name__ = "refund"


@papayya.agent
def pydantic_ai(message: str) -> str:
    return pai.Agent("openai:gpt-6-luna", tools=[ask_user, refund]).run_sync(message).output


@papayya.agent
async def openai_agents(message: str) -> str:
    tools = [agents.function_tool(each) for each in (ask_user, refund)]
    helper = agents.Agent("helper", model="gpt-6-luna", tools=tools)
    return (await agents.Runner.run(helper, message)).final_output


@papayya.agent
def langgraph(message: str) -> str:
    graph = create_agent(ChatOpenAI(model="gpt-5.4-mini"), [ask_user, refund_sync])
    return graph.invoke({"messages": [("user", message)]})["messages"][-1].text
