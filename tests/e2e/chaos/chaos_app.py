"""What the workers run. It tells the outside record of each attempt, and of each result that it sees."""

import asyncio
import contextlib
import datetime
import json
import os
import random
import time
import urllib.request
import uuid
from decimal import Decimal

import openai

import papayya
from papayya import Agent, ModelSettings, agent, llm, step, tool

VERSION = 0
"""Each deploy raises it, and so adds, removes and reorders steps, and changes the prompt."""
model = openai.OpenAI(max_retries=0)


def tell(event, item, name, **more):
    body = json.dumps({"event": event, "item": item, "step": name, "pid": os.getpid(), **more}).encode()
    urllib.request.urlopen(os.environ["RECORD_URL"], body).close()


@contextlib.contextmanager
def attempt(item, name):
    tell("began", item, name, key=papayya.idempotency_key())
    time.sleep(random.uniform(0, 0.2))
    yield
    tell("worked", item, name)


def saw(item, name, value):
    tell("saw", item, name, value=repr(value)[:300])
    return value


@step
def draw(item, name):
    """No two attempts give the same."""
    with attempt(item, name):
        return (item, name, uuid.uuid4(), Decimal("1.10"), {1: b"\0"}, datetime.datetime.now(datetime.UTC))


@step
def refuse(item):
    with attempt(item, "refuse"):
        token = uuid.uuid4()
    raise KeyError(token)


@step(repeatable=False)
def charge(item):
    with attempt(item, "charge"):
        return uuid.uuid4()


@step
def enlarge(item):
    with attempt(item, "enlarge"):
        return uuid.uuid4().hex * 100_000


@llm
def ask(item):
    tell("began", item, "ask", key=papayya.idempotency_key())
    messages = [{"role": "system", "content": f"{os.getpid()}"}, {"role": "user", "content": item}]
    return model.chat.completions.create(model="gpt-4o-mini", messages=messages)


@agent
def pipeline(item: str) -> dict:
    number, results = int(item.partition("-")[2]), {}
    if VERSION % 2:
        step(lambda: VERSION, label=f"new in {VERSION}", inline=True)()
    calls = {"draw": lambda: draw(item, "draw"), "ask": lambda: ask(item).choices[0].message.content}
    for name in sorted(calls, reverse=VERSION % 2):
        results[name] = saw(item, name, calls[name]())
    if number % 8 == 0:
        try:
            refuse(item)
        except KeyError as error:
            caught = error
        step(lambda: "went past it", label="recover")()
        saw(item, "refuse", caught)
    if number % 3 == 0:
        results["charge"] = saw(item, "charge", charge(item))
    if number % 100 == 1:
        results["enlarge"] = saw(item, "enlarge", enlarge(item))
    return results


@llm
def ask_briefly(item):
    tell("began", item, "ask", key=papayya.idempotency_key())
    messages = [{"role": "system", "content": f"{os.getpid()}"}, {"role": "user", "content": item}]
    return model.chat.completions.create(model="gpt-4o-mini", messages=messages, max_completion_tokens=100)


@agent
def row(item: str) -> dict:
    return {"ask": saw(item, "ask", ask_briefly(item).choices[0].message.content)}


@agent
async def fanout(item: str) -> dict:
    async def branch(name):
        await asyncio.sleep(random.uniform(0, 0.05))  # They arrive in another order in each drive.
        return name, saw(item, name, await asyncio.to_thread(draw, item, name))

    results = dict(await asyncio.gather(*map(branch, "abc")))
    if item.endswith("0"):
        await papayya.sleep.aio(6)  # Long enough to park.
    return results


@tool(needs_approval=True)
def refund(item: str) -> str:
    with attempt(item, "refund"):
        return f"refunded {item}"


class Support(Agent):
    name, model, tools = "support", "gpt-4o-mini", [refund]
    instructions = f"{os.getpid()} Version {VERSION}."
    model_settings = ModelSettings(max_tokens=100)


batch_model = openai.OpenAI(base_url=os.environ["BATCHES_URL"])


@llm
def ask_in_batch(text):
    messages = [{"role": "user", "content": text}]
    reply = batch_model.chat.completions.create(model="gpt-5.5", messages=messages, max_completion_tokens=200)
    return reply.choices[0].message.content


@agent
def batched(item: str) -> str:
    return ask_in_batch(ask_in_batch(item))
