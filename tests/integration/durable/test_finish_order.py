"""Concurrent steps and agent runs keep their recorded order on every backend."""

import asyncio
import contextlib
import uuid

import pytest
from provider import calls, chat, echo, play
from servers import until

import papayya
from papayya import Agent, WorkloadPaused, step, tool


async def in_finish_order(work):
    return [await each for each in asyncio.as_completed([asyncio.ensure_future(each) for each in work])]


def test_as_completed_gives_the_recorded_order(reopen):
    async def main():
        may_finish = {name: asyncio.Event() for name in "abc"}
        may_finish["c"].set()

        @step
        async def work(name):
            await may_finish[name].wait()
            if name == "a":
                raise papayya.NonRetriable(name)
            return name

        async def branch(name, following):
            with contextlib.suppress(papayya.NonRetriable):
                await work(name)
            may_finish[following].set()
            return name

        async with reopen():
            return await in_finish_order([branch("a", "b"), branch("b", "b"), branch("c", "a")])

    assert asyncio.run(main()) == asyncio.run(main()) == ["c", "a", "b"]


def test_three_runs_feed_a_fourth_whose_unrepeatable_tool_runs_once(here, model):
    sent, id, finished = [], str(uuid.uuid4()), []

    @tool(repeatable=False)
    def send() -> str:
        sent.append(1)
        return "sent"

    class Writer(Agent):
        name, model = "writer", "gpt-4o-mini"

    class Sender(Agent):
        name, model, tools = "sender", "gpt-4o-mini", [send]

    def respond(request):
        if request.get("tools"):
            return play(calls("send"), echo)(request)
        topic = request["messages"][-1]["content"]
        until(lambda: len(finished) == "cba".index(topic))
        return chat(topic)

    async def write(topic):
        output = (await Writer().run(topic)).output
        finished.append(topic)
        return output

    async def main(arrange=lambda drafts: drafts):
        async with papayya.Papayya().item("outer", run_id=id):
            drafts = arrange(await in_finish_order(map(write, "abc")))
            return drafts, (await Sender().run(" ".join(drafts))).output

    model.respond = respond
    assert asyncio.run(main()) == asyncio.run(main()) == (["c", "b", "a"], "sent")
    assert (len(sent), len(model.requests)) == (1, 5)

    with pytest.raises(WorkloadPaused, match=r"diverged: step 'send'.*not repeatable"):
        asyncio.run(main(sorted))
    assert (len(sent), papayya.Papayya().items.get(id)["pause_reason"]) == (1, "diverged")
    papayya.Papayya().items.resume(id)
    assert asyncio.run(main(sorted)) == (["a", "b", "c"], "sent") and len(sent) == 2
