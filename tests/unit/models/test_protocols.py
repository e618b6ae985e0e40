"""Both protocols, through the makers' SDKs, and the ways in which servers bend one of them."""

import asyncio
import decimal
import json
from dataclasses import dataclass

import openai
import pytest
from agent_runs import streamed
from provider import BREAK, Events, calls, chat, chunk, error, events_of, message

from papayya import Agent, ModelRequest, ModelSettings, OpenAICompatibleModel, UserError, tool
from papayya.models import ToolSchema
from papayya.models._wire.stream_assembly import as_completion, as_response
from papayya.models.interface import ModelResponse, usage_of
from papayya.testing import offline


@pytest.fixture(autouse=True)
def in_memory():
    with offline():
        yield


SETTINGS = ModelSettings(0.5, 0.9, 50, "add", False, "low", 1)


@tool
def add(a: int):
    return a + 1


class Helper(Agent):
    name, instructions, tools = "helper", "Help.", [add]


@dataclass
class Sum:
    total: int


def test_every_setting_reaches_chat_completions(model):
    Helper(model_settings=SETTINGS).run_sync("Go")

    assert {
        name: value for name, value in model.requests[0].items() if name not in ("messages", "tools")
    } == {
        "model": "gpt-6-luna",
        "stream": False,
        "temperature": 0.5,
        "top_p": 0.9,
        "max_completion_tokens": 50,
        "tool_choice": {"type": "function", "function": {"name": "add"}},
        "parallel_tool_calls": False,
        "reasoning_effort": "low",
    }


@pytest.mark.parametrize(
    ("name", "variables", "sent"),
    [
        ("Gemini-2.5-flash", "GEMINI", "Gemini-2.5-flash"),
        ("llama-4", "LLAMA", "llama-4"),
        ("deepseek-chat", "DEEPSEEK", "deepseek-chat"),
        ("qwen3:8b", "DASHSCOPE", "qwen3:8b"),
        ("openai:qwen3:8b", "OPENAI", "qwen3:8b"),
    ],
)
def test_a_name_picks_its_provider(provider, monkeypatch, name, variables, sent):
    monkeypatch.setenv(f"{variables}_BASE_URL", provider.url)
    monkeypatch.setenv(f"{variables}_API_KEY", "test")

    assert Helper(model=name, model_settings=ModelSettings(max_tokens=9)).run_sync("Go").output == "Hello."
    assert (provider.requests[0]["model"], provider.requests[0]["max_tokens"]) == (sent, 9)


THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "signed"}
USE = {"type": "tool_use", "id": "toolu_1", "name": "add", "input": {"a": 1}}


def test_anthropic_gets_every_setting_its_own_reasoning_and_one_message_of_results(model):
    using = {**message(cache_read_input_tokens=500), "content": [THINKING, USE, {**USE, "id": "toolu_2"}]}
    model.script = [using, message('{"total": 2}'), chat()]
    agent = Helper(model="claude-haiku-4-5", model_settings=SETTINGS, output_type=Sum)
    run = agent.run_sync(["Go", "data:image/png;base64,UE5H"])

    first, second = model.requests
    assert (first["temperature"], first["top_p"], first["max_tokens"], first["system"]) == (
        0.5,
        0.9,
        50,
        "Help.",
    )
    assert first["tool_choice"] == {"type": "tool", "name": "add", "disable_parallel_tool_use": True}
    assert (first["output_config"]["effort"], first["output_config"]["format"]["type"]) == (
        "low",
        "json_schema",
    )
    asked, said, results = (each["content"] for each in second["messages"])
    assert asked[1]["source"]["data"] == "UE5H" and said[:2] == [THINKING, USE] and len(results) == 2
    assert (run.output, run.usage.input_tokens, run.usage.input_tokens_details.cached_tokens) == (
        Sum(2),
        2500,
        500,
    )
    (other := Helper()).history = agent.history
    assert other.run_sync("And now?").output == "Hello." and "signed" not in json.dumps(model.requests[-1])


@pytest.mark.parametrize("ending", [[], [BREAK], [{"type": "error", "error": {"type": "overloaded_error"}}]])
def test_anthropics_streams_and_one_that_ends_early(model, ending):
    pieces = ({"type": "input_json_delta", "partial_json": piece} for piece in ('{"a"', ": 4}"))
    text = list(events_of({"type": "text", "text": ""}, {"type": "text_delta", "text": "Five."}))
    model.script = [Events(events_of({**USE, "input": {}}, *pieces)), Events(text[:3] + ending), Events(text)]
    run = streamed(Helper(model="claude-haiku-4-5"))

    assert (run.output, run.tool_calls[0].output, model.requests[0]["max_tokens"]) == ("Five.", "5", 4096)
    assert run.usage.total_tokens == 1100 + 1000 + 1100


def ask(provider, request=None, *, stream=False):
    async def main():
        async with openai.AsyncOpenAI(base_url=provider.url, api_key="none") as client:
            model, asked = OpenAICompatibleModel("local", client), request or ModelRequest([])
            return (
                [d async for d in model.stream_response(asked)] if stream else await model.get_response(asked)
            )

    return asyncio.run(main())


def piece(arguments, name=None, id=None, index=0):
    return chunk(tool_calls=[{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}])


ONE, TWO = '{"a": 1}', '{"a": 2}'
STOP = chunk("stop")
BENT_CALLS = {
    "no index": ([piece('{"a"', "add", "x", None), piece(": 1}", index=None)], [ONE]),
    "every call at index 0": ([piece(ONE, "add", "x"), piece(TWO, "add", "y")], [ONE, TWO]),
    "id and name on every piece": ([piece('{"a"', "add", "x"), piece(": 1}", "add", "x")], [ONE]),
    "interleaved": ([piece("", "add", "x"), piece(TWO, "add", "y", 1), piece(ONE)], [ONE, TWO]),
    "no id, run together": ([piece(ONE, "add"), piece(TWO, "add")], [ONE, TWO]),
    "cumulative arguments": ([piece('{"a"', "add", "x"), piece(ONE)], [ONE]),
    "the whole again at the end": ([piece('{"a"', "add", "x"), piece(": 1}"), piece(ONE)], [ONE]),
    "an empty object first": ([piece("{}", "add", "x"), piece(ONE)], [ONE]),
    "an object, not text": ([piece({"a": 1}, "add", 7)], [ONE]),
    "encoded twice": ([piece(json.dumps(ONE), "add", "x")], [ONE]),
    "null for none": ([piece("null", "add", "x")], ["{}"]),
    "the old function_call": ([chunk(function_call={"name": "add", "arguments": ONE})], [ONE]),
}


@pytest.mark.parametrize("case", BENT_CALLS)
def test_tool_calls_however_they_are_streamed(provider, case):
    pieces, expected = BENT_CALLS[case]
    provider.script = [Events([*pieces, STOP])]

    made = [(d.tool_call_name, d.tool_call_arguments) for d in ask(provider, stream=True) if d.tool_call_name]
    assert made == [("add", arguments) for arguments in expected]


BENT_TEXT = {
    "a first chunk with no choices": Events([{"choices": []}, chunk(content="Hi 🙂"), STOP]),
    "a null delta": Events([chunk(content="Hi 🙂"), {"choices": [{"delta": None, "finish_reason": "eos"}]}]),
    "reasoning in tags": Events([*(chunk(content=c) for c in ("<th", "ink>hm</thi", "nk>\nHi 🙂")), STOP]),
    "a character in two chunks": Events([chunk(content="Hi \ud83d"), chunk(content="\ude42"), STOP]),
    "a list of parts": Events(
        [chunk(content=[{"type": "thinking"}, {"type": "text", "text": "Hi 🙂"}]), STOP]
    ),
    "no stream at all": (200, chat("Hi 🙂"), {}),
}


@pytest.mark.parametrize("case", BENT_TEXT)
def test_text_however_it_is_streamed(provider, case):
    provider.script = [BENT_TEXT[case]]

    assert "".join(delta.text or "" for delta in ask(provider, stream=True)) == "Hi 🙂"


def test_usage_in_other_words_and_a_stream_that_was_not_asked_for(provider):
    usage = {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 30, "prompt_cache_hit_tokens": 4}
    provider.script = [
        {**chat(), "usage": usage},
        {**chat(), "usage": None},
        Events([chunk(content="Hi"), STOP]),
    ]

    counted = ask(provider).usage
    assert (counted.output_tokens, counted.input_tokens_details.cached_tokens) == (20, 4)
    assert ask(provider).usage.total_tokens == 0 and ask(provider).output[0]["content"] == "Hi"


REFUSALS = {
    "Unknown parameter: stream_options": lambda body: "stream_options" in body,
    "Unsupported parameter: 'max_tokens'": lambda body: "max_tokens" in body,
    "parallel_tool_calls is not supported": lambda body: "parallel_tool_calls" in body,
    "Tool call id must be a-z, A-Z, 0-9, with a length of 9.": lambda body: "add_1" in str(body),
    "invalid message content type: <nil>": lambda body: None in [m["content"] for m in body["messages"]],
    "Invalid tool_choice type: 'object'": lambda body: isinstance(body["tool_choice"], dict),
    "Missing `reasoning_content` field": lambda body: "reasoning_content" not in str(body),
    'Unknown name "additionalProperties"': lambda body: "additionalProperties" in str(body),
}


@pytest.mark.parametrize("refusal", REFUSALS)
def test_a_server_that_refuses_something_is_asked_its_way_from_then_on(provider, refusal):
    provider.respond = lambda body: error(400, refusal) if REFUSALS[refusal](body) else chat()
    items = [calls("add")["choices"][0]["message"], {"role": "tool", "tool_call_id": "add_1", "content": "2"}]
    tools = [ToolSchema("add", "", {"type": "object", "additionalProperties": False})]
    for _ in range(2):
        assert ask(provider, ModelRequest(items, "Help.", SETTINGS, tools), stream=True)[0].text == "Hello."

    assert len(provider.requests) == 3


def test_a_server_without_json_schemas_is_told_the_schema(model):
    model.respond = lambda body: (
        error(400, "response_format") if "response_format" in body else chat('{"total": 2}')
    )
    run = Helper(model="openai:plain", tools=None, output_type=Sum).run_sync("Go")

    assert run.output == Sum(2) and '"total"' in model.requests[-1]["messages"][0]["content"]


def test_another_server_with_anthropics_protocol_is_told_the_schema_too(model):
    model.script = [message('{"total": 2}')]

    assert Helper(model="anthropic:local", output_type=Sum).run_sync("Go").output == Sum(2)
    assert '"total"' in model.requests[0]["system"]


def test_a_thought_signature_goes_back_with_its_call(model):
    signed = calls(("add", {"a": 1}))
    signed["choices"][0]["message"]["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": "s"}}
    model.script = [signed, chat()]
    Helper().run_sync("Go")

    assert model.requests[1]["messages"][2]["tool_calls"][0]["extra_content"]["google"] == {
        "thought_signature": "s"
    }


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"error": {"message": "Upstream is down", "code": 502}}, "is unavailable: Upstream is down"),
        ({"error": {"message": "Too long", "code": 400}}, "refused the request (400): Too long"),
        (b"<html>Sign in</html>", "check the base URL"),
    ],
)
def test_an_error_inside_a_200(model, body, expected):
    model.script = [(200, body, {})]

    assert expected in Helper(model_settings=ModelSettings(max_retries=0)).run_sync("Go").error


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", "0.5"),
        ("temperature", True),
        ("temperature", decimal.Decimal(1)),
        ("top_p", float("nan")),
        ("max_tokens", 0),
        ("max_tokens", 10.0),
        ("max_retries", -1),
        ("tool_choice", add),
        ("parallel_tool_calls", 1),
        ("reasoning_effort", "lower"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(name, value):
    with pytest.raises(UserError, match=f"ModelSettings.{name} must be "):
        ModelSettings(**{name: value})


def test_a_stored_response_keeps_its_reasoning_tokens():
    response = ModelResponse(
        [{"role": "assistant", "content": "Hi"}], usage_of([1, 10, 8, 18, 2, 0, 5]), "id"
    )
    assert as_response(as_completion(response, "gpt-5.5")).usage == response.usage
