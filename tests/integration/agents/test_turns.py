"""What a run in the caller's process leaves in the ledger and in Temporal's history."""

import asyncio
import json

import pytest
from agent_runs import (
    Helper,
    Spot,
    add,
    tree,
)
from provider import HANG, calls, chat, echo, error, play, results

import papayya
from papayya import ModelSettings, UserError, guardrail, tool

pytestmark = pytest.mark.usefixtures("here")

AT_ONCE = {"retry-after-ms": "1"}


def test_a_run_is_a_priced_item_with_a_trace(model, here):
    model.respond = play(calls(("add", {"a": 2, "b": 3})), "It is 5.")
    run = Helper(tools=[add]).run_sync("2 + 3?", item_id="sum", partition_key="acme")

    assert (run.status, run.output, run.error) == ("completed", "It is 5.", None)
    assert (run.usage.requests, run.usage.input_tokens, run.usage.total_tokens) == (2, 2000, 2200)
    assert [(c.name, c.arguments, c.output) for c in run.tool_calls] == [("add", '{"a": 2, "b": 3}', "5")]
    llm = ("LLM", "gpt-6-luna")
    assert tree(run.trace.walk()) == [("Agent", "helper", llm, ("Tool", "add"), llm)]
    assert (run.trace.name, run.trace.status) == ("Helper", "ok") and "1100 tokens" in str(run.trace)
    assert json.loads(json.dumps(run.to_payload())) == {
        "run_id": run.run_id,
        "status": "completed",
        "output": "It is 5.",
        "error": None,
        "trace_id": run.trace.id,
        "usage": {"input_tokens": 2000, "output_tokens": 200, "total_tokens": 2200, "requests": 2},
        "interruptions": [],
        "state": None,
        "last_agent": "helper",
    }
    with pytest.raises(UserError, match="Only a paused run"):
        run.to_state()
    record = here.client.items.get(run.run_id)
    assert (record["agent"], record["item_id"], record["partition_key"]) == ("helper", "sum", "acme")
    assert (record["outcome"], record["output"], record["tokens"]) == ("ok", "It is 5.", 2200)
    assert record["cost_usd"] == pytest.approx(2 * 0.00021)
    scheduled = here.activities(run.run_id)
    assert [name for name in scheduled if name in ("model", "add")] == ["model", "add", "model"]


def test_a_run_id_gives_the_same_result_and_counts_it_once(model, here):
    model.respond = play(calls(("add", {"a": 1})), echo)
    agent, id = Helper(tools=[add]), f"again-{model.server_port}"
    first, second = agent.run_sync("Go", run_id=id), agent.run_sync("Go", run_id=id)

    assert first.output == second.output == "2" and len(model.requests) == 2
    assert (first.trace.id, first.tool_calls, first.usage) == (
        second.trace.id,
        second.tool_calls,
        second.usage,
    )
    assert (len(agent.history), agent.usage.requests) == (4, 2)
    with pytest.raises(papayya.OperatorError, match="different input"):
        agent.run_sync("Something else", run_id=id)
    assert agent.run_sync("It is free again").status == "completed"


def test_an_answer_that_does_not_fit_fails_and_is_asked_for_again(model, here):
    model.script = [chat('{"x": "many"}'), chat('{"x": 2}')]
    failed = Helper(output_type=Spot).run_sync("Go")

    assert failed.status == "error" and "does not fit output_type Spot: x:" in failed.error
    assert here.client.items.get(failed.run_id)["status"] == "failed"
    again = Helper(output_type=Spot).run_sync("Go", run_id=failed.run_id)
    assert (again.output, again.usage.requests) == (Spot(2), 2)
    assert here.client.items.get(failed.run_id)["outcome"] == "ok"


def test_a_tools_failure_is_its_result_and_marks_the_item(model, here):
    attempts = []

    @tool(retries=1)
    def flaky():
        attempts.append(papayya.idempotency_key())
        if len(attempts) == 1:
            raise ConnectionError("reset")
        return "fine"

    @tool
    def broken():
        raise KeyError("no such order")

    @tool(timeout=0.1)
    async def stuck():
        await asyncio.Event().wait()

    model.respond = play(calls("flaky", "broken", "stuck"), echo)
    run = Helper(tools=[flaky, broken, stuck]).run_sync("Go")

    assert run.output == "fine | error: 'no such order' | error: Step 'stuck' timed out after 0.1 seconds."
    assert attempts[0] == attempts[1] and sorted(span.name for span in run.trace.errors) == [
        "broken",
        "stuck",
    ]
    record = here.client.items.get(run.run_id)
    assert record["status"] == "completed" and record["outcome"] != "ok"


def test_an_empty_result_is_degraded_unless_the_tool_has_none_to_give(model, here):
    @tool
    def send(): ...

    @tool
    def search() -> list:
        return []

    model.respond = play(calls("send", "search"), "Done.")
    run = Helper(tools=[send, search]).run_sync("Go")

    outcomes = {step["label"]: step["outcome_reason"] for step in here.client.items.steps(run.run_id)}
    assert (outcomes["send"], outcomes["search"]) == (None, "empty_sequence")


def test_a_tool_may_have_steps_and_agents_of_its_own(model, here):
    @tool
    def research(topic: str):
        found = papayya.step(lambda: f"notes on {topic}", label="fetch")()
        return Helper(name="writer", instructions="Write.").run_sync(found).output

    model.respond = play(calls(("research", {"topic": "owls"})), echo, **{"Write.": ["An essay."]})
    run = Helper(tools=[research]).run_sync("Go")

    labels = [step["label"] for step in here.client.items.steps(run.run_id)]
    assert run.output == "An essay." and labels == [
        "model",
        "research/fetch",
        "research/model",
        "research/papayya.answer",
        "research",
        "model#2",
        "papayya.answer",
    ]


def test_a_3_mb_result_just_works(model, here):
    @tool
    def dump():
        return "x" * 3_000_000

    model.respond = play(calls("dump"), lambda request: str(len(results(request)[0])))
    run = Helper(tools=[dump]).run_sync("Go")

    assert run.output == "3000000" and len(run.tool_calls[0].output) == 3_000_000
    assert sum(event.ByteSize() for event in here.events(run.run_id)) < 30_000


@pytest.mark.parametrize("crashes", [False, True])
def test_nothing_runs_beside_a_slow_input_guardrail(model, here, crashes):
    @guardrail
    async def slow(text):
        await asyncio.sleep(0.3)
        return 1 / 0 if crashes else True

    model.respond = play(calls(("add", {"a": 1})), "Done.")
    run = Helper(tools=[add], guardrails=[slow.input]).run_sync("Go")

    assert ("ZeroDivisionError: division by zero" if crashes else "tripwire") in run.error
    assert model.requests == [] and [step["label"] for step in here.client.items.steps(run.run_id)] == [
        "slow"
    ]
    assert here.client.items.get(run.run_id)["status"] == "failed"


def test_a_key_that_the_provider_quotes_is_stored_nowhere(model, here):
    model.script = [error(401, "Wrong key: a-key-for-the-tests")]
    run = Helper().run_sync("Go")

    stored = [
        run.error,
        str(run.trace),
        here.client.items.get(run.run_id),
        here.client.items.steps(run.run_id),
    ]
    assert "a-key-for" not in str(stored) + here.history(run.run_id) and "Wrong key" in run.error


def test_retries_a_missing_key_and_no_credit(model, here, monkeypatch):
    model.script = [error(503, headers=AT_ONCE)]
    assert "is unavailable" in Helper().run_sync("Go").error and len(model.requests) == 3
    run = Helper(model_settings=ModelSettings(max_retries=0)).run_sync("Go")
    assert (
        len(model.requests) == 4 and here.client.items.get(run.run_id)["error_code"] == "provider_overloaded"
    )

    model.script = [error(429, code="insufficient_quota")]
    with pytest.raises(papayya.CreditExhausted):
        Helper().run_sync("Go")
    monkeypatch.delenv("OPENAI_API_KEY")
    assert "Set OPENAI_API_KEY" in Helper().run_sync("Go").error and len(model.requests) == 5
    for name in ("LLAMA_API_KEY", "LLAMA_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    assert "use 'openai:llama3' with OPENAI_BASE_URL" in Helper(model="llama3").run_sync("Go").error


def test_a_budget_pauses_the_run_and_can_be_raised(model, here):
    model.respond = play(*[calls(("add", {"a": 1}))] * 3, "Done.")
    with pytest.raises(papayya.WorkloadPaused, match="budget") as paused:
        Helper(tools=[add], budget_usd=0.0004).run_sync("Go")

    assert len(model.requests) == 2
    here.client.items.resume(paused.value.run_id, budget_usd=1)
    run = Helper(tools=[add], budget_usd=0.0004).run_sync("Go", run_id=paused.value.run_id)
    assert run.output == "Done." and len(model.requests) == run.usage.requests == 4


def test_a_model_of_ones_own(here):
    class Parrot:
        async def get_response(self, request):
            said = {"role": "assistant", "content": request.messages[-1]["content"]}
            return papayya.ModelResponse([said], papayya.Usage(1, 3, 4, 7))

    run = Helper(model=Parrot()).run_sync("NUL \0 and half \ud83d")

    assert (run.output, run.usage.total_tokens) == ("NUL \0 and half \ud83d", 7)
    assert tree(run.trace.walk()) == [("Agent", "helper", ("LLM", "Parrot"))]
    assert here.client.items.get(run.run_id)["output"] == run.output


@pytest.mark.parametrize("reply", [calls("subtract"), error(404)], ids=["unusable", "refused"])
def test_a_reply_that_ends_the_run_fails_its_item_with_what_it_used(model, here, reply):
    model.script = [reply]
    run = Helper(tools=[add]).run_sync("Go")

    record = here.client.items.get(run.run_id)
    assert (run.status, record["status"], record["tokens"]) == ("error", "failed", run.usage.total_tokens)


def test_a_run_that_timed_out_gets_its_time_again(model):
    model.respond = play(HANG)
    late = Helper(timeout=0.5).run_sync("Go")
    assert "timed out" in late.error
    model.respond = play("In time.")
    assert Helper(timeout=60).run_sync("Go", run_id=late.run_id).output == "In time."
