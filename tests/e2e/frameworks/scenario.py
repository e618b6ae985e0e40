"""Runs one library's example from the manual, plain and streamed, in the frameworks' own environment.

The test kills the first process. The second continues both items, which their budgets then park.
With a third argument, both items go through the provider's batches instead.
"""

import importlib
import inspect
import json
import sys

import papayya

sys.path.insert(0, ".")
LIBRARY, RUN_ID, *IS_BATCHED = sys.argv[1:]
example = importlib.import_module(f"with_{LIBRARY}")
ROUNDS = 5
"""How many calls an item makes through a library that has no loop of its own."""


async def pydantic_ai(question):
    async with example.helper.run_stream(question) as stream:
        return "".join([piece async for piece in stream.stream_text(delta=True)])


async def openai_agents(question):
    from agents import Runner

    events = Runner.run_streamed(example.helper, question).stream_events()
    data = [event.data async for event in events if event.type == "raw_response_event"]
    return "".join(each.delta for each in data if each.type == "response.output_text.delta")


def langgraph(question):
    pieces = example.graph.stream({"messages": [("user", question)]}, stream_mode="messages")
    return "".join(piece.text for piece, about in pieces if about["langgraph_node"] == "model")


def instructor(question):
    for number in range(ROUNDS):
        messages = [{"role": "user", "content": f"{question} {number}"}]
        *_, ticket = example.client.create_partial(example.Ticket, messages, model="gpt-6-luna")
    return f"Order {ticket.order}."


async def litellm(question):
    for number in range(ROUNDS):
        messages = [{"role": "user", "content": f"{question} {number}"}]
        stream = await example.litellm.acompletion("anthropic/claude-haiku-4-5", messages, stream=True)
        answer = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
    return answer


def plain_instructor(question):
    return [f"Order {example.read_ticket(f'{question} {n}').order}." for n in range(ROUNDS)][-1]


async def plain_litellm(question):
    return [await example.summarise(f"{question} {number}") for number in range(ROUNDS)][-1]


WAYS = {"plain": globals().get(f"plain_{LIBRARY}") or example.support, "streamed": globals()[LIBRARY]}


async def call_async(way):
    return await WAYS[way](way)


def call(way):
    return WAYS[way](way)


def run():
    return papayya.map(agent, list(WAYS), run_id=RUN_ID, concurrency=2, batch=bool(IS_BATCHED))


agent = papayya.agent(LIBRARY, budget_usd=0.30)(
    call_async if inspect.iscoroutinefunction(WAYS["streamed"]) else call
)
try:
    print(json.dumps(run()))
except papayya.WorkloadPaused:
    client = papayya.Papayya()
    parked = client.items.list(run_id=RUN_ID)
    for item in parked:
        client.items.resume(item["id"], budget_usd=5)
    print(
        json.dumps(
            [[item["reason"], item["cost_usd"], answer] for item, answer in zip(parked, run(), strict=True)]
        )
    )
