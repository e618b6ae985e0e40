"""What a model call's cost and errors do to an item on Temporal."""

import asyncio
import time

import openai
import pytest
from provider import chat, error

import papayya

ASK = {"model": "any", "messages": [{"role": "user", "content": "Hello?"}], "max_tokens": 10}
AT_ONCE = {"retry-after-ms": "1"}


@pytest.fixture
def ask(provider):
    return openai.OpenAI(base_url=provider.url, api_key="test", max_retries=0).chat.completions.create


def test_an_unpriced_call_is_never_free(client, provider, ask):
    provider.script = [chat(model="homegrown")]
    unpriced, priced = client.item("job"), client.item("job")
    unpriced.llm_step("ask", ask)(**ASK)
    papayya.set_price("homegrown", input=1, output=10)
    priced.llm_step("ask", ask)(**ASK)

    records = [client.items.get(item.complete().run_id) for item in (unpriced, priced)]
    assert [(r["cost_usd"], r["cost_priced"], r["tokens"]) for r in records] == [
        (None, False, 1100),
        (0.002, True, 1100),
    ]


def test_an_async_sdk_method_is_a_step(here, provider):
    async def main():
        sdk = openai.AsyncOpenAI(base_url=provider.url, api_key="test")
        async with sdk, papayya.Papayya().item("job") as item:
            return await item.llm_step("ask", sdk.chat.completions.create)(**ASK)

    assert asyncio.run(main()).choices[0].message.content == "Hello."


@pytest.mark.parametrize(
    ("reply", "requests", "kind", "code"),
    [
        (error(500, headers=AT_ONCE), 3, "transient", "provider_server"),
        (error(400, "maximum context length is 8192 tokens"), 1, "permanent", "provider_context"),
    ],
)
def test_provider_errors(here, provider, ask, reply, requests, kind, code):
    provider.script, client = [reply], papayya.Papayya()
    with pytest.raises(openai.APIStatusError) as raised, client.item("job") as item:
        item.llm_step("ask", ask, retries=2)(**ASK)

    record = client.items.get(item.id)
    assert (len(provider.requests), papayya.classify_provider_error(raised.value)) == (requests, kind)
    assert (record["status"], record["outcome"], record["error_code"]) == ("failed", "failed", code)
    assert record["error"].startswith(type(raised.value).__name__) and "Traceback" in record["traceback"]


def test_retry_after_is_obeyed(here, provider, ask):
    provider.script, times = [error(429, headers={"Retry-After": "2"}), chat()], []
    with papayya.Papayya().item("job") as item:
        item.llm_step("ask", lambda: times.append(time.monotonic()) or ask(**ASK))()
    assert times[1] - times[0] >= 2


def test_exhausted_credit_pauses_the_item_until_resumed(here, provider, ask):
    provider.script, client = [error(429, type="insufficient_quota"), chat()], papayya.Papayya()
    with pytest.raises(papayya.CreditExhausted) as raised, client.item("job") as item:
        item.llm_step("ask", ask)(**ASK)
    assert isinstance(raised.value.__cause__, openai.APIStatusError)
    assert (client.items.wait(item.id)["pause_reason"], len(provider.requests)) == ("credit", 1)

    client.items.resume(item.id)
    with client.item("job", run_id=item.id) as again:
        again.llm_step("ask", ask)(**ASK)
    assert client.items.get(item.id)["status"] == "completed"


def test_a_payment_tools_wording_is_no_credit_error(here):
    def charge():
        raise papayya.NonRetriable("insufficient funds")

    client = papayya.Papayya()
    with pytest.raises(papayya.NonRetriable), client.item("job") as item:
        item.step(charge)()
    assert client.items.get(item.id)["status"] == "failed"
