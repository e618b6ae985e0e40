"""A judge's model calls are priced, and count towards a run's cap."""

import asyncio
import threading
import uuid

import pytest
from batch_app import CALL_USD
from provider import chat, message

import papayya
from papayya import llm_judge


@pytest.mark.parametrize("model", ["gpt-4o-mini", "claude-haiku-4-5"])
def test_a_named_judge_is_priced_and_counts_toward_budgets(here, provider, monkeypatch, model):
    for maker in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{maker}_BASE_URL", provider.url)
        monkeypatch.setenv(f"{maker}_API_KEY", "a-key-for-the-tests")
    provider.script, cost = ([chat("FAIL")], CALL_USD) if "gpt" in model else ([message("FAIL")], 0.0015)
    judge, id = llm_judge(name="tone", model=model, rubric="Is polite", sample_rate=1), str(uuid.uuid4())

    @papayya.agent(id, checks=[judge])
    async def job(text):
        return await papayya.step(asyncio.sleep, label="echo")(0, text)

    # Claude's request has a reply limit, so the cap must cover the most that the second call can cost.
    cap = 2 * cost if "gpt" in model else cost + 0.024
    with pytest.raises(papayya.WorkloadPaused, match="budget"):
        papayya.map(job, "abcdefgh", run_id=id, budget_usd=cap, concurrency=4)

    run = papayya.Papayya().runs.get(id)
    assert (len(provider.requests), run["degraded_count"], run["cost_usd"]) == (2, 2, pytest.approx(2 * cost))
    assert provider.requests[0]["model"] == model


def test_a_judge_neither_lets_inner_calls_past_a_cap_nor_is_free_when_it_times_out(here):
    id, asked, never = str(uuid.uuid4()), [], threading.Event()
    judge = llm_judge(
        name="slow", model=lambda prompt: never.wait(), rubric="Is fine", sample_rate=1, timeout=0.01
    )

    @papayya.llm
    async def ask(n):
        return chat(asked.append(n) or "Hello.")

    @papayya.step
    async def fan():
        await ask(-1)  # Its judge is asked before the others can take all the money.
        return await asyncio.gather(*map(ask, range(12)))

    @papayya.agent(id, checks=[judge])
    async def job(text):
        return await fan()

    with pytest.raises(papayya.WorkloadPaused, match="budget"):
        papayya.map(job, "a", run_id=id, budget_usd=6 * CALL_USD)
    never.set()

    run = papayya.Papayya().runs.get(id)
    assert run["uncertain_calls"] >= 1 and len(asked) + run["uncertain_calls"] == 6
