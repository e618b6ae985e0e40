"""The tool calls of a reply that was cut off, filtered or withdrawn never run."""

import asyncio
import uuid

import pytest
from provider import Events, calls, chat, chunk, chunks_of, message, results

from papayya import Agent, ModelResponse, tool
from papayya.agents._loop import reply_validation
from papayya.models import StreamDelta, Usage
from papayya.testing import offline

DELETE = ("delete_rows", {"table": "orders"})
ran = []


@tool
def delete_rows(table: str, where: str = "true") -> str:
    ran.append((table, where))
    return "deleted"


@tool(needs_approval=True)
def drop_table(table: str) -> str:
    ran.append(("drop", table))
    return "dropped"


class Other(Agent):
    name = "other"


class Cleaner(Agent):
    name, tools, subagents = "cleaner", [delete_rows, drop_table], [Other.handoff, Other.delegate]


@pytest.fixture(autouse=True)
def nothing_has_run():
    ran.clear()


def stopped(reason, *wanted):
    reply = calls(*wanted)
    reply["choices"][0]["finish_reason"] = reason
    return reply


def run(agent, is_streamed):
    async def read():
        stream = agent.run_streamed("Go")
        names = [getattr(event, "name", None) async for event in stream]
        assert "tool_called" not in names
        return stream.run

    with offline():
        return asyncio.run(read()) if is_streamed else agent.run_sync("Go")


def assert_refused(run, reason):
    assert (run.status, run.tool_calls, ran) == ("error", (), [])
    assert "none of its tool calls ran" in run.error and reason in run.error


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("reason", "call"),
    [
        ("length", DELETE),
        ("content_filter", DELETE),
        ("function_call_filter: MALFORMED_FUNCTION_CALL", DELETE),
        ("length", "transfer_to_other"),
        ("length", ("other", {"input": "Delete the"})),
        ("length", ("drop_table", {"table": "orders"})),
    ],
)
def test_chat_completions(model, reason, call, is_streamed):
    model.script = [stopped(reason, call)]
    ended = run(Cleaner(), is_streamed)
    assert_refused(ended, reason)
    assert (len(model.requests), ended.usage.total_tokens) == (1, 1100)


def test_a_later_finish_reason_does_not_undo_the_first(model):
    *chunks, done = chunks_of(stopped("length", DELETE))
    model.script = [Events([*chunks, chunk("tool_calls"), done])]
    assert_refused(run(Cleaner(), True), "length")


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    "reason", ["max_tokens", "schema_enforcement_failed", "model_context_window_exceeded"]
)
def test_anthropic(model, reason, is_streamed):
    use = {"type": "tool_use", "id": "toolu_1", "name": DELETE[0], "input": DELETE[1]}
    events = [
        {"type": "message_start", "message": message(None, None)},
        {"type": "content_block_start", "index": 0, "content_block": use},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 100}},
    ]
    model.script = [Events(events) if is_streamed else {**message(None, reason), "content": [use]}]
    assert_refused(run(Cleaner(model="claude-haiku-4-5"), is_streamed), reason)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_model_of_the_users_own(is_streamed):
    class Own:
        async def get_response(self, request):
            return ModelResponse([calls(DELETE)["choices"][0]["message"]], Usage(), stop_reason="MAX_TOKENS")

        async def stream_response(self, request):
            yield StreamDelta(None, 0, "a", "delete_rows", '{"table": "orders"}', stop_reason="MAX_TOKENS")
            yield StreamDelta(stop_reason="stop")

    assert_refused(run(Cleaner(model=Own()), is_streamed), "MAX_TOKENS")


def test_running_the_item_again_asks_the_model_again(model, here):
    whole = calls(("delete_rows", {"table": "orders", "where": "id = 7"}))
    model.script, id = [stopped("length", DELETE), whole, chat("Done.")], str(uuid.uuid4())
    assert_refused(Cleaner().run_sync("Go", run_id=id), "length")
    assert here.client.items.get(id)["status"] == "failed"
    assert (Cleaner().run_sync("Go", run_id=id).output, ran) == ("Done.", [("orders", "id = 7")])


def test_a_reply_that_the_first_release_recorded_runs_no_more_calls(model, here, monkeypatch):
    wanted = [DELETE, ("drop_table", {"table": "orders"}), "transfer_to_other"]
    model.script = [stopped("length", *wanted), chat("Done.")]
    with monkeypatch.context() as patch:
        patch.setattr(reply_validation, "is_unfinished", lambda reason: False)
        paused = Cleaner().run_sync("Go")
    assert Cleaner().run_sync(paused.to_state()).status == "paused"
    here.client.items.approve(paused.run_id)

    assert (Cleaner().run_sync(paused.to_state()).output, ran) == ("Done.", [("orders", "true")])
    kept, *dropped = results(model.requests[-1])
    assert kept == "deleted" and ["was dropped" in each for each in dropped] == [True, True]
