"""Compaction of stored sessions and of paused runs."""

import asyncio
import uuid

from finder_agent import THREE, Finder, look
from provider import calls, chat, play

from papayya import db, tool
from papayya.context import DEFAULT_COMPACTION_TOKENS


def test_the_default_goes_by_the_newest_call_and_replaces_the_session(each_here, model):
    big, id = chat("Big."), str(uuid.uuid4())
    big["usage"].update(prompt_tokens=DEFAULT_COMPACTION_TOKENS, total_tokens=DEFAULT_COMPACTION_TOKENS + 100)
    model.script = [chat("One."), chat("Two."), big]
    sizes = []
    for message in "abc":
        Finder(compact=True).run_sync(message, session=id)
        sizes.append(len(items := asyncio.run(db.session(id).get_items())))
    assert (sizes, items[0]["content"]) == ([2, 4, 2], "c")


def test_a_summary_is_made_once_and_a_bad_compactor_is_named(here, model):
    asked = []

    def summarise(items, tokens):
        asked.append(tokens)
        return [{"role": "user", "content": f"Summary {len(asked)}"}] if len(items) > 3 else None

    @tool(needs_approval=True)
    def pay():
        return "paid"

    model.script = [THREE, calls("pay"), chat("Done.")]
    agent = Finder(tools=[look, pay], compact=summarise)
    state = agent.run_sync("Go").to_state()
    state.approve(state.pending[0])
    agent.run_sync(state)
    assert [request["messages"][0]["content"] for request in model.requests] == [
        "Go",
        "Summary 1",
        "Summary 1",
    ]
    assert asked == [1100] * 3 and agent.history == [{"role": "user", "content": "Summary 3"}]

    model.respond = play("Hi.")
    assert "ZeroDivisionError" in Finder(compact=lambda items, tokens: 1 / 0).run_sync("Go").error
    assert "list of messages" in Finder(compact=lambda items, tokens: "short").run_sync("Go").error
