"""An agent to evaluate, and a provider's script that plays both the agent and its judge."""

import asyncio
import json
import re

from provider import calls, chat, error

from papayya import Agent, tool

GOOD = {
    "task_completion": {"reason": "done", "score": 1},
    "answer_correctness": {"reason": "agrees", "score": 0.9},
    "answer_relevance": {"statements": [{"statement": "a", "verdict": "relevant"}]},
    "faithfulness": {
        "claims": [{"claim": c, "verdict": v} for c, v in (("x", "contradicted"), ("y", "unmentioned"))]
    },
}


@tool
def look():
    return "found"


@tool(needs_approval=True)
def pay():
    raise AssertionError


class Helper(Agent):
    name, model, tools = "helper", "gpt-4o-mini", [look, pay]


def world(**verdicts):
    """The agent calls the tool that its message names, and the judge gives these verdicts."""

    def respond(request):
        first, last = request["messages"][0]["content"], request["messages"][-1]
        if metric := re.search(r"on the metric (\w+)", first):
            verdict = {**GOOD, **verdicts}[metric[1]]
            return verdict if isinstance(verdict, tuple) else chat(json.dumps(verdict))
        if first.startswith("broken"):
            return error(400)
        return calls(first) if last["role"] == "user" and first in ("look", "pay") else chat("An answer.")

    return respond


def evaluate(agent, cases, **options):
    return asyncio.run(agent.evaluate(cases, **options))
