"""Outcomes, usage, cost and errors of model calls, through the providers' own SDKs."""

import enum
from types import SimpleNamespace as Object

import anthropic
import openai
import pytest
from provider import chat, error, message

import papayya
from papayya.durable import DurableRunConfig, Item
from papayya.models.provider_errors import error_code_of, retry_after

ASK = {"model": "any", "messages": [{"role": "user", "content": "Hello?"}], "max_tokens": 10}
AT_ONCE = {"retry-after-ms": "1"}


@pytest.fixture
def ask(provider):
    return openai.OpenAI(base_url=provider.url, api_key="test", max_retries=0).chat.completions.create


@pytest.fixture
def ask_claude(provider):
    return anthropic.Anthropic(base_url=provider.url, api_key="test", max_retries=0).messages.create


def entry_for(fn, *, kind="llm", kwargs=None, **options):
    item = Item(DurableRunConfig("tester"))
    item.step("step", fn, kind=kind, **options)(**kwargs or {})
    return item.complete().tasks[0]


def usage(entry):
    tokens = entry.llm_prompt_tokens, entry.llm_completion_tokens, entry.llm_total_tokens
    return entry.llm_provider_shape, entry.llm_model, *tokens, entry.llm_stop_reason


def test_openai_usage_and_cached_tokens(provider, ask):
    provider.script = [chat(), chat(cached=1000)]
    fresh, cached = entry_for(ask, kwargs=ASK), entry_for(ask, kwargs=ASK)

    assert usage(fresh) == ("openai", "gpt-4o-mini", 1000, 100, 1100, "stop")
    assert (fresh.cost_usd, cached.cost_usd) == (pytest.approx(0.00021), pytest.approx(0.000135))


def test_anthropic_usage_and_cached_tokens(provider, ask_claude):
    provider.script = [message(cache_read_input_tokens=10_000, cache_creation_input_tokens=1000)]
    entry = entry_for(ask_claude, kwargs=ASK)

    assert usage(entry) == ("anthropic", "claude-haiku-4-5", 1000, 100, 1100, "end_turn")
    assert entry.cost_usd == pytest.approx(0.001 + 0.0005 + 0.001 + 0.00125)


def test_the_responses_api(provider):
    reply = {"id": "r", "object": "response", "model": "gpt-4o-mini", "status": "incomplete", "output": []}
    reply["incomplete_details"] = {"reason": "max_output_tokens"}
    provider.script = [{**reply, "usage": {"input_tokens": 1000, "output_tokens": 100, "total_tokens": 1100}}]
    provider.has_responses = True
    create = openai.OpenAI(base_url=provider.url, api_key="test").responses.create
    entry = entry_for(create, kwargs={"model": "any", "input": "Hello?"})

    assert usage(entry) == ("openai-responses", "gpt-4o-mini", 1000, 100, 1100, "max_output_tokens")
    assert entry.outcome_reason == "llm_stop_reason:max_output_tokens"


def gemini(reason):
    finish = enum.Enum("FinishReason", "STOP SAFETY")[reason]
    counts = Object(prompt_token_count=1000, candidates_token_count=100, total_token_count=1300)
    counts.thoughts_token_count = 200
    candidate = Object(finish_reason=finish, content=Object(parts=[Object(text="Hello.")]))
    return Object(
        usage_metadata=counts, candidates=[candidate], model_version="gemini-2.5-flash", model="other"
    )


class Hostile:
    def __getattr__(self, name):
        raise RuntimeError(name)


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (chat(), ("dict-openai", "gpt-4o-mini", 1000, 100, 1100, "stop")),
        (message(), ("dict-anthropic", "claude-haiku-4-5", 1000, 100, 1100, "end_turn")),
        ({"usage": {"prompt_tokens": 1, "completion_tokens": 2}}, ("dict-openai", None, 1, 2, 3, None)),
        (gemini("STOP"), ("gemini", "gemini-2.5-flash", 1000, 100, 1300, "STOP")),
        ("just text", ("unknown", None, None, None, None, None)),
        (Hostile(), ("unknown", None, None, None, None, None)),
    ],
    ids=range(6),
)
def test_other_shapes(response, expected):
    entry = entry_for(lambda: response)
    assert (usage(entry), entry.outcome_status) == (expected, "ok")


def test_reasoning_tokens_are_priced():
    assert entry_for(lambda: gemini("STOP")).cost_usd == pytest.approx(1000 * 0.3e-6 + 300 * 2.5e-6)


TOOL_CALL = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (chat(None, refusal="I cannot."), "refusal"),
        (chat("Hel", "length"), "llm_stop_reason:length"),
        (chat("", "content_filter"), "llm_stop_reason:content_filter"),
        (chat(" \n"), "llm_empty_content"),
        ({**chat(), "choices": []}, "llm_empty_content"),
        (chat(None, "tool_calls", tool_calls=TOOL_CALL), None),
        (message("No.", "refusal"), "refusal"),
        (message("Hel", "max_tokens"), "llm_stop_reason:max_tokens"),
        (message(""), "llm_empty_content"),
        ({**message(""), "content": [{"type": "redacted_thinking", "data": "x"}]}, "llm_empty_content"),
    ],
)
def test_replies_that_ran_but_did_not_work(provider, ask, ask_claude, reply, reason):
    provider.script = [reply]
    entry = entry_for(ask if "choices" in reply else ask_claude, kwargs=ASK)
    assert (entry.outcome_status, entry.outcome_reason) == ("degraded" if reason else "ok", reason)


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        (None, "empty_none"),
        (" \n", "empty_string"),
        (b"", "empty_string"),
        ((), "empty_sequence"),
        ({}, "empty_dict"),
        ([0.0, 0.0], "degenerate_embedding"),
        ([[0.1, 0.0], [0.0, 0.0]], "degenerate_embedding"),
        ({"data": [{"embedding": [0.0, 0.0]}]}, "degenerate_embedding"),
        (gemini("SAFETY"), "llm_stop_reason:SAFETY"),
        (chat("Hel", "length"), "llm_stop_reason:length"),
        ({"choices": []}, None),
        ({"choices": ["red", "green"], "stop_reason": "error"}, None),
        (0, None),
        (False, None),
        ([0, 0], None),
    ],
)
def test_results_of_plain_steps(result, reason):
    assert entry_for(lambda: result, kind=None).outcome_reason == reason


def test_emptiness_can_be_expected():
    def notify() -> None:
        pass

    def quoted() -> "None":
        pass

    entries = [entry_for(fn, kind=None) for fn in (notify, quoted)] + [
        entry_for(list, kind=None, allow_empty=True)
    ]
    assert [entry.outcome_status for entry in entries] == ["ok"] * 3


@pytest.mark.parametrize(
    ("exception", "kind"),
    [
        (RuntimeError("Out Of Credits"), "credit"),
        (ConnectionResetError(), "transient"),
        (RuntimeError("unexpected EOF"), "transient"),
        (RuntimeError("the geofence is wrong"), "permanent"),
    ],
)
def test_errors_without_a_status(exception, kind):
    assert papayya.classify_provider_error(exception) == kind


@pytest.mark.parametrize(
    ("reply", "requests", "kind", "code"),
    [
        (error(500, headers=AT_ONCE), 3, "transient", "provider_server"),
        (error(429, headers=AT_ONCE), 3, "transient", "provider_rate_limit"),
        (error(529, headers=AT_ONCE), 3, "transient", "provider_overloaded"),
        (error(400, "rate limit is not a parameter"), 1, "permanent", "provider_bad_request"),
        (error(400, "maximum context length is 8192 tokens"), 1, "permanent", "provider_context"),
        (error(401), 1, "permanent", "provider_auth"),
    ],
)
def test_provider_errors(provider, ask, reply, requests, kind, code):
    provider.script = [reply]
    with pytest.raises(openai.APIStatusError) as raised:
        entry_for(ask, kwargs=ASK, retries=2)

    assert (len(provider.requests), papayya.classify_provider_error(raised.value)) == (requests, kind)
    assert error_code_of(raised.value) == code


@pytest.mark.parametrize(
    "reply",
    [
        error(402),
        error(429, type="insufficient_quota"),
        error(429, code="project_spend_limit_exceeded"),
        error(400, "Your credit balance is too low to access the API."),
    ],
)
def test_exhausted_credit_is_recognised_and_not_retried(provider, ask, reply):
    provider.script = [reply, chat()]
    with pytest.raises(papayya.CreditExhausted) as raised:
        entry_for(ask, kwargs=ASK)

    assert isinstance(raised.value.__cause__, openai.APIStatusError) and len(provider.requests) == 1


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "2"}, 2),
        ({"Retry-After": "2", "retry-after-ms": "50"}, 0.05),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ({"Retry-After": "soon"}, None),
        ({"Retry-After": "inf"}, None),
    ],
)
def test_how_long_a_response_asks_to_wait(headers, seconds):
    assert retry_after(Object(response=Object(headers=headers))) == seconds
