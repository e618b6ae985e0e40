"""An agent on the Responses API, against a provider that refuses what OpenAI refuses."""

import asyncio
import json
from dataclasses import dataclass

import httpx2
import openai
import pydantic
import pytest
from agent_runs import Helper, add, read_stream
from billing_provider import Refuse, Say
from provider import Events

from papayya import ModelRequest, ModelSettings, OpenAICompatibleModel, UserError
from papayya.testing import offline


@pytest.fixture(autouse=True)
def in_memory():
    with offline():
        yield


@dataclass
class Sum:
    total: int


def adds_twice(turn):
    if len(turn.results) < 2:
        return Say("Adding.", calls=[("add", {"a": len(turn.results)})])
    return '{"total": 3}'


@pytest.mark.parametrize("streamed", [False, True])
def test_tools_reasoning_and_structured_output(billing, streamed):
    billing.brain = adds_twice
    agent = Helper(
        tools=[add], output_type=Sum, model_settings=ModelSettings(max_tokens=500, reasoning_effort="low")
    )
    run = read_stream(agent)[0] if streamed else agent.run_sync("Go")

    assert (run.output, [call.output for call in run.tool_calls], billing.refused) == (Sum(3), ["1", "2"], [])
    body = billing.answered[-1].body
    assert [item.get("type", "user") for item in body["input"]] == [
        "user",
        *["reasoning", "message", "function_call", "function_call_output"] * 2,
    ]
    assert (body["store"], body["instructions"], body["input"][2]["phase"]) == (False, "Help.", "commentary")
    assert (body["max_output_tokens"], body["reasoning"], body["text"]["format"]["strict"]) == (
        500,
        {"effort": "low"},
        True,
    )
    assert (run.usage.output_tokens, run.usage.output_tokens_details.reasoning_tokens) == (300, 150)


def test_the_answer_is_streamed_in_pieces_and_an_image_is_sent(billing):
    billing.brain = lambda turn: "One two three"
    agent = Helper(model="openai-responses:gpt-5.5")
    assert read_stream(agent, ["What is it?", "data:image/png;base64,UE5H"])[2] == "One two three"
    assert [part["type"] for part in billing.answered[0].body["input"][0]["content"]] == [
        "input_text",
        "input_image",
    ]


@pytest.mark.parametrize(
    ("model", "options", "protocol"),
    [
        ("gpt-6-luna", {}, "chat"),
        ("gpt-6-luna", {"tools": [add]}, "responses"),
        ("gpt-5.5", {"tools": [add]}, "chat"),
        ("gpt-5.5", {"tools": [add], "model_settings": ModelSettings(reasoning_effort="low")}, "responses"),
        ("openai-responses:gpt-5.5", {}, "responses"),
    ],
)
def test_a_gateway_gets_responses_only_where_it_is_needed_or_asked_for(billing, model, options, protocol):
    assert Helper(model=model, **options).run_sync("Go").output == "Hello."
    assert [turn.protocol for turn in billing.received] == [protocol]


@pytest.mark.parametrize(
    ("url", "model", "api", "path"),
    [
        ("https://api.openai.com/v1", "gpt-5.5", None, "/v1/responses"),
        ("https://eu.api.openai.com/v1", "gpt-5.5", None, "/v1/responses"),
        ("https://api.openai.com/v1", "gpt-5.5", "chat", "/v1/chat/completions"),
        ("https://api.openai.com/v1", "gpt-audio", None, "/v1/chat/completions"),
        ("https://gateway.test/v1", "openai/gpt-5.5-pro", None, "/v1/responses"),
        ("https://gateway.test/v1", "qwen3", None, "/v1/chat/completions"),
    ],
)
def test_which_api_an_endpoint_gets(url, model, api, path):
    sent = []

    def refuse(request):
        sent.append((request.url.path, request.extensions["timeout"]["read"]))
        return httpx2.Response(401)

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(refuse))
    chosen = OpenAICompatibleModel(
        model, openai.AsyncOpenAI(base_url=url, api_key="k", http_client=http), api=api
    )
    with pytest.raises(openai.AuthenticationError):
        asyncio.run(chosen.get_response(ModelRequest([])))
    assert sent == [(path, 30 * 60)]


def test_a_server_that_asks_for_responses_gets_it_from_then_on(billing):
    billing.brain = lambda turn: (
        Refuse(400, "Use /v1/responses instead.") if turn.protocol == "chat" else "Hi."
    )
    assert [Helper(model="gpt-5.4-mini").run_sync("Go").output for _ in range(2)] == ["Hi.", "Hi."]
    assert [turn.protocol for turn in billing.received] == ["chat", "responses", "responses"]


def test_a_history_goes_on_across_protocols_and_models(billing):
    billing.brain = lambda turn: (
        Say(calls=[("add", {"a": 1})]) if len(turn.results) < len(turn.prompts) else "Done."
    )
    history = []
    for model in (
        "openai-chat:gpt-5.5",
        "gpt-6-luna",
        "claude-haiku-5-5",
        "openai-responses:gpt-5.5",
        "gpt-5.5",
    ):
        (agent := Helper(model=model, tools=[add])).history = history
        assert agent.run_sync("Go").output == "Done."
        history = json.loads(json.dumps(agent.history))

    assert billing.refused == [] and "sealed" not in json.dumps(billing.answered[-1].body)


def test_reasoning_that_another_account_sealed_is_dropped(billing):
    agent = Helper(tools=[add])
    agent.run_sync("Go")
    agent.history = json.loads(json.dumps(agent.history).replace("sealed", "foreign"))

    assert agent.run_sync("Again").output == "Hello."
    assert [refusal.code for refusal in billing.refused] == ["invalid_encrypted_content"]


def test_a_hosted_tool_is_added_to_the_agents_own_and_priced(billing):
    billing.brain = lambda turn: Say("News.", searches=2)
    extra = {"tools": [{"type": "web_search"}], "reasoning": {"summary": "auto"}, "service_tier": "flex"}
    settings = ModelSettings(reasoning_effort="low", extra_body=extra, extra_headers={"X-Team": "support"})
    agent = Helper(tools=[add], model_settings=settings)
    runs = [agent.run_sync("Go") for _ in range(2)]

    turn = billing.answered[-1]
    assert (turn.tools, turn.headers["x-team"]) == (["add", "web_search"], "support")
    assert turn.body["reasoning"] == {"effort": "low", "summary": "auto"}
    assert "web_search_call" in [item.get("type") for item in turn.body["input"]]
    costs = [span.attributes["cost_usd"] for run in runs for span in run.trace.spans if span.type == "llm"]
    assert costs == pytest.approx(billing.charges)


@pytest.mark.parametrize(
    ("say", "expected"),
    [
        (Say(calls=[("add", {"a": 1})], stop="length"), "none of its tool calls ran"),
        (Say("No.", stop="refusal"), "refused to answer. No."),
    ],
)
def test_a_response_that_is_unusable(billing, say, expected):
    billing.brain = lambda turn: say
    assert expected in read_stream(Helper(tools=[add]))[0].error


@pytest.mark.parametrize(
    "ending",
    [
        [],
        [{"type": "error", "code": "server_error", "message": "Oops."}],
        [{"type": "response.failed", "response": {"status": "failed", "error": {"code": "server_error"}}}],
    ],
)
def test_a_stream_that_fails_without_raising_is_not_taken_for_an_answer(model, ending):
    model.has_responses = True
    model.script = [Events([{"type": "response.output_text.delta", "delta": "Half"}, *ending])]
    agent = Helper(model="openai-responses:any", model_settings=ModelSettings(max_retries=0))
    run, events, text = read_stream(agent)

    assert ("is unavailable" in run.error, events, text) == (True, ["message_output_reset"], "")


class Link(pydantic.BaseModel):
    url: pydantic.AnyUrl


class Odd(pydantic.BaseModel):
    refuse_me: int


@pytest.mark.parametrize("model", ["openai-chat:gpt-5.5", "openai-responses:gpt-5.5"])
def test_one_refused_schema_does_not_cost_other_agents_their_structured_output(billing, model):
    billing.brain = lambda turn: '{"total": 3, "refuse_me": 1, "url": "https://a.test/"}'
    for output_type in (Link, Odd, Odd, Sum):
        assert isinstance(Helper(model=model, output_type=output_type).run_sync("Go").output, output_type)

    assert ['"strict": true' in json.dumps(turn.body) for turn in billing.answered] == [
        False,
        False,
        False,
        True,
    ]
    assert len(billing.refused) == 1 and all("json_schema" in str(turn.body) for turn in billing.answered)


@pytest.mark.parametrize(
    "settings",
    [
        {"extra_body": []},
        {"extra_body": {"x": object()}},
        {"extra_body": {"stream": True}},
        {"extra_headers": {"A": "secret\n"}},
    ],
)
def test_wrong_extras_are_refused(settings):
    with pytest.raises(UserError, match=r"ModelSettings\.extra_") as raised:
        ModelSettings(**settings)
    assert "secret" not in str(raised.value)
