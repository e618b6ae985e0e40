"""The tool calls of a reply that was cut off, filtered or withdrawn never run."""

import asyncio

import pytest
from cleaner_agent import DELETE, Cleaner, assert_refused, ran, stopped
from provider import Events, calls, chunk, chunks_of, message

from papayya import ModelResponse
from papayya.models import StreamDelta, Usage
from papayya.testing import offline


@pytest.fixture(autouse=True)
def nothing_has_run():
    ran.clear()


def run(agent, is_streamed):
    async def read():
        stream = agent.run_streamed("Go")
        names = [getattr(event, "name", None) async for event in stream]
        assert "tool_called" not in names
        return stream.run

    with offline():
        return asyncio.run(read()) if is_streamed else agent.run_sync("Go")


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
