"""What a reply costs by its tier, endpoint and units, and the most that a request can cost."""

import json

import httpx2
import pytest

import papayya
from papayya import _runtime
from papayya.durable import DurableRunConfig, Item
from papayya.models._protocols.readings import Unbounded
from papayya.models._protocols.recognition import protocol_of
from papayya.models.prices import cost_ceiling

OPENAI, ANTHROPIC = "https://api.openai.com/v1/chat/completions", "https://api.anthropic.com/v1/messages"
RESPONSES, GATEWAY = "https://api.openai.com/v1/responses", "http://gateway.test/v1/chat/completions"
GEMINI = "https://generativelanguage.googleapis.com/v1beta/models/gemini-2.5-flash"
AZURE = "https://mine.openai.azure.com/openai/deployments/mine/chat/completions"


@pytest.fixture(autouse=True)
def own_prices():
    with _runtime.use(_runtime.Runtime()):
        yield


def cost(url, reply, **request):
    """The cost in millionths of a dollar, or `None`. No request leaves the process."""
    content = {"content": reply} if isinstance(reply, bytes) else {"json": reply}
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, **content))
    with Item(DurableRunConfig("job")) as item, httpx2.Client(transport=transport) as client:
        client.post(url, json={"model": "asked", "messages": [], "input": "Hi", **request})
        [entry] = item.complete().tasks
    return None if entry.cost_usd is None else pytest.approx(entry.cost_usd * 1e6)


def chat(model, tier=None, **usage):
    return {
        "model": model,
        "service_tier": tier,
        "choices": [],
        "usage": {"prompt_tokens": 1000, "completion_tokens": 100, **usage},
    }


def claude(model="claude-haiku-4-5", **usage):
    return {"model": model, "content": [], "usage": {"input_tokens": 1000, "output_tokens": 100, **usage}}


def response(*kinds):
    usage = {"input_tokens": 1000, "output_tokens": 100}
    return {"model": "gpt-5.5", "output": [{"type": kind} for kind in kinds], "usage": usage}


GEMINI_REPLY = {
    "modelVersion": "gemini-2.5-flash",
    "candidates": [{"content": {"parts": [{"text": "Hi"}]}, "finishReason": "STOP"}],
    "usageMetadata": {
        "promptTokenCount": 1000,
        "candidatesTokenCount": 100,
        "thoughtsTokenCount": 200,
    },
}
HOUR = {"cache_creation_input_tokens": 1000, "cache_creation": {"ephemeral_1h_input_tokens": 1000}}
CASES = {
    "standard": (OPENAI, chat("gpt-5.5", "default"), 8000),
    "priority": (OPENAI, chat("gpt-5.5", "priority"), 20_000),
    "flex, through a gateway": (GATEWAY, chat("gpt-5.5", "flex"), 4000),
    "a tier that has no price": (OPENAI, chat("gpt-5.5", "scale"), None),
    "a tier of a model that is resold": (AZURE, chat("gpt-6-luna", "flex"), None),
    "a long context": (OPENAI, chat("gpt-5.5", prompt_tokens=300_000), 300_000 * 10 + 100 * 45),
    "a reseller's own price": (
        "https://api.groq.com/openai/v1/chat/completions",
        chat("llama-3.1-8b-instant"),
        58,
    ),
    "a reseller that lacks the model": (
        "https://api.groq.com/openai/v1/chat/completions",
        chat("gpt-5.5"),
        None,
    ),
    "reasoning in the total alone": (GATEWAY, chat("grok-4.3", total_tokens=2100), 1250 + 1100 * 2.5),
    "reasoning counted once": (
        "https://api.x.ai/v1/chat/completions",
        chat("grok-4.3", total_tokens=2100, completion_tokens_details={"reasoning_tokens": 1000}),
        1250 + 1100 * 2.5,
    ),
    "a cost that is reported": (
        "https://openrouter.ai/api/v1/chat/completions",
        chat("new/model", cost=0.25),
        250_000,
    ),
    "a cache for an hour": (ANTHROPIC, claude(**HOUR), 1500 + 2000),
    "fast mode": (ANTHROPIC, claude("claude-opus-5-5", speed="fast"), 2 * 6000),
    "Claude's searches": (ANTHROPIC, claude(server_tool_use={"web_search_requests": 2}), 1500 + 20_000),
    "hosted tools": (RESPONSES, response("web_search_call", "file_search_call"), 8000 + 10_000 + 2500),
    "a hosted tool that has no price": (RESPONSES, response("code_interpreter_call"), None),
    "an image that has no price": (RESPONSES, response("image_generation_call"), None),
    "audio": (
        OPENAI,
        chat("gpt-audio", prompt_tokens_details={"audio_tokens": 600}),
        600 * 32 + 400 * 2.5 + 100 * 10,
    ),
    **{
        f"a count of {garbled}": (OPENAI, chat("gpt-5.5", completion_tokens=garbled), None)
        for garbled in (-5, 1.5, "100", 2**63)
    },
    "thoughts": (f"{GEMINI}:generateContent", GEMINI_REPLY, 1000 * 0.3 + 300 * 2.5),
    "Gemini's stream": (
        f"{GEMINI}:streamGenerateContent?alt=sse",
        f"data: {json.dumps(GEMINI_REPLY)}\r\n\r\n".encode(),
        1000 * 0.3 + 300 * 2.5,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_cost_of_a_reply(case):
    url, reply, expected = CASES[case]
    assert cost(url, reply) == expected


def test_your_own_price_goes_by_either_name_and_by_tier():
    papayya.set_price("asked", input=1, output=10)
    papayya.set_price("asked", input=3, output=30, tier="scale")
    assert [cost(OPENAI, chat("gpt-5.5", tier)) for tier in (None, "priority", "scale")] == [2000, 2000, 6000]


def ceiling(url, **body):
    body, path = {"model": "gpt-5.5", "messages": [], **body}, httpx2.URL(url).path
    return cost_ceiling(protocol_of(path, body).read_request(path, body))


def test_a_ceiling_covers_every_reply_and_the_most_expensive_tier_that_may_apply():
    standard = (1000 * 5 + 100 * 30) / 1e6
    assert ceiling(OPENAI, max_tokens=100, service_tier="default").dollars == pytest.approx(standard)
    assert ceiling(OPENAI, max_tokens=50, n=2, service_tier="flex").dollars == pytest.approx(standard)
    assert ceiling(OPENAI, max_completion_tokens=100).dollars == pytest.approx(2.5 * standard)
    assert ceiling(ANTHROPIC, model="claude-haiku-4-5", max_tokens=100).dollars == pytest.approx(0.0025)


@pytest.mark.parametrize(
    ("url", "body", "why"),
    [
        (OPENAI, {"max_tokens": None}, Unbounded.NO_LIMIT),
        (OPENAI, {"model": "grok-4.3"}, Unbounded.REASONING),
        (OPENAI, {"model": "unheard-of"}, Unbounded.UNPRICED),
        (OPENAI, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, Unbounded.MEDIA),
        (OPENAI, {"web_search_options": {}}, Unbounded.HOSTED_TOOL),
        (ANTHROPIC, {"tools": [{"type": "web_search_20250305"}]}, Unbounded.HOSTED_TOOL),
        (RESPONSES, {"previous_response_id": "resp_1", "max_output_tokens": 5}, Unbounded.STORED_INPUT),
        (f"{GEMINI}:generateContent", {"cachedContent": "a"}, Unbounded.STORED_INPUT),
    ],
)
def test_a_request_that_has_no_ceiling_says_why(url, body, why):
    assert ceiling(url, **{"max_tokens": 5, **body}) == (None, why)


def test_a_ceiling_covers_the_price_of_a_dated_version_of_the_model():
    papayya.set_price("gpt-4o-2024-08-06", input=1000, output=1000)
    assert ceiling(OPENAI, model="gpt-4o", max_tokens=100).dollars == pytest.approx(1.1)
    assert ceiling(OPENAI, model="gpt-4o-mini", max_tokens=100).dollars < 0.01


def test_a_price_may_name_the_models_provider():
    papayya.set_price("openai:gpt-4o", input=1, output=10)
    assert cost(OPENAI, chat("gpt-4o")) == 2000
