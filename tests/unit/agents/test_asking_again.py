"""An agent that falls back to another model, asks again for its output, or compacts to fit its window."""

from dataclasses import dataclass

import pytest
from agent_runs import Helper, add, read_stream
from billing_provider import Refuse, Say
from provider import Events, calls, chat, chunk, echo, play

import papayya
from papayya import ModelResponse, ModelSettings, Usage, UserError, tool
from papayya.testing import offline

MODELS = ["gpt-5.5", "claude-haiku-4-5"]


@pytest.fixture(autouse=True)
def in_memory():
    with offline():
        yield


@dataclass
class Sum:
    total: int


def model_calls(run):
    return [(s.attributes["outcome"], s.attributes["cost_usd"]) for s in run.trace.spans if s.type == "llm"]


@pytest.mark.parametrize("first", [Refuse(503), Refuse(404), Refuse(402), Say("No.", stop="refusal")])
def test_the_next_model_answers_and_the_step_is_ok(billing, first):
    billing.brain = lambda turn: first if turn.protocol == "chat" else "From Claude."
    run, _, text = read_stream(Helper(model=MODELS))

    assert (run.output, text, len(billing.received)) == ("From Claude.", "From Claude.", 2)
    assert model_calls(run) == [("ok", pytest.approx(billing.bill))]


def test_a_stream_that_breaks_is_withdrawn_before_the_next_model_answers(billing):
    billing.brain = lambda turn: Say("One two", breaks=turn.protocol == "chat")
    _, events, text = read_stream(Helper(model=MODELS))
    assert (events[0], text) == ("message_output_reset", "One two")


def test_when_every_model_is_down_each_retry_tries_them_all(billing):
    billing.brain = lambda turn: Refuse(503)
    assert "is unavailable" in Helper(model=MODELS).run_sync("Go").error
    assert [turn.protocol for turn in billing.received] == ["chat", "messages"] * 3


def test_when_the_only_model_that_is_up_has_no_credit_the_item_pauses(billing):
    billing.brain = lambda turn: Refuse(402 if turn.protocol == "chat" else 404)
    with pytest.raises(papayya.CreditExhausted):
        Helper(model=MODELS).run_sync("Go")


@pytest.mark.parametrize(
    "settings", [{"model": []}, {"model": ["gpt-5.5", 7]}, {"model": ["nobody"]}, {"output_retries": -1}]
)
def test_wrong_settings_are_refused(settings):
    with pytest.raises(UserError):
        Helper(**settings)


def test_an_answer_that_does_not_fit_is_asked_for_again(billing):
    billing.brain = lambda turn: '{"total": 3}' if len(turn.prompts) == 3 else '{"total": "three"}'
    agent = Helper(model="gpt-5.5", output_type=Sum, output_retries=2)
    run, _, text = read_stream(agent)

    assert (run.output, text, run.usage.requests) == (Sum(3), '{"total": 3}', 3)
    assert "total: Input should be a valid integer" in billing.answered[1].prompt
    assert model_calls(run) == [("ok", pytest.approx(billing.bill))]
    assert [each["content"] for each in agent.history] == ["Go", '{"total": 3}']


@pytest.mark.parametrize("retries", [0, 1])
def test_it_gives_up_after_its_output_retries(billing, retries):
    run = Helper(output_type=Sum, output_retries=retries).run_sync("Go")
    assert "does not fit output_type Sum" in run.error and len(billing.answered) == retries + 1
    assert model_calls(run) == [("degraded", pytest.approx(billing.bill))]


def test_each_try_of_a_model_of_your_own_is_priced():
    class Own:
        model, answers = "gpt-5.5", ["?", '{"total": 3}']

        async def get_response(self, request):
            return ModelResponse([{"role": "assistant", "content": self.answers.pop(0)}], Usage(1, 1000, 100))

    run = Helper(model=Own(), output_type=Sum, output_retries=1).run_sync("Go")
    assert (run.output, model_calls(run)) == (Sum(3), [("ok", pytest.approx(2 * 0.008))])


@pytest.mark.parametrize(("tokens", "kept"), [(140_000, 4), (160_000, 2)])
def test_compaction_goes_by_the_models_window(billing, tokens, kept):
    billing.brain = lambda turn: Say("Hello.", tokens=tokens)
    agent = Helper(model="claude-haiku-4-5", compact=True, model_settings=ModelSettings(max_tokens=tokens))
    agent.run_sync("One"), agent.run_sync("Two")
    assert len(agent.history) == kept


@pytest.mark.parametrize("compact", [True, lambda items, tokens: items[-1:] if tokens > 200_000 else None])
def test_a_conversation_that_no_longer_fits_is_compacted_and_stays_so(billing, compact):
    billing.brain = lambda turn: "Done." if turn.results else Say(calls=[("add", {"a": 1})])
    billing.window, agent = 1000, Helper(model="gpt-5.5", tools=[add], compact=compact)
    agent.history = [{"role": role, "content": "word " * 500} for role in ("user", "assistant")]

    assert agent.run_sync("Go").output == "Done." and len(billing.refused) == 1
    assert [each["role"] for each in agent.history] == ["user", "assistant", "tool", "assistant"]


@pytest.mark.parametrize("compact", [True, False])
def test_a_message_that_can_never_fit_fails_at_once(billing, compact):
    billing.window = 100
    assert "exceeds the context window" in Helper(compact=compact).run_sync("word " * 500).error
    assert len(billing.received) == 1


@pytest.mark.parametrize(
    ("said", "answer"),
    [
        ("The writer sounds pleased.\n</think>\n\npositive", "positive"),
        ("Pleased.</think>\npositive", "positive"),
        ("<think>Pleased.</think>positive", "positive"),
        ("Close it with `</think>` at the end.", None),
        ("Like this:\n```\n<think>\nHm.\n</think>\n```", None),
    ],
)
def test_reasoning_in_the_text_is_removed_even_without_its_opening_tag(model, said, answer):
    model.script = [chat(said), Events([*(chunk(content=letter) for letter in said), chunk("stop")])]
    whole, (streamed, _, text) = Helper().run_sync("Go"), read_stream(Helper())
    assert whole.output == streamed.output == text == (answer or said)


@dataclass
class Line:
    sku: str
    tags: list[str] | None = None


@tool
def order(lines: list[Line], note: str = "", either: str | list[str] = ""):
    return repr([lines, note, either])


@pytest.mark.parametrize(
    ("arguments", "given"),
    [
        ({"lines": '[{"sku": "A1"}]'}, [[Line("A1")], "", ""]),
        ({"lines": ['{"sku": "[1]", "tags": "[\\"x\\"]"}']}, [[Line("[1]", ["x"])], "", ""]),
        ({"lines": [], "note": "[1]", "either": '["a"]'}, [[], "[1]", '["a"]']),
    ],
)
def test_an_argument_that_was_sent_as_a_string_of_json_is_decoded(model, arguments, given):
    model.respond = play(calls(("order", arguments)), echo)
    assert Helper(tools=[order]).run_sync("Go").output == repr(given)
