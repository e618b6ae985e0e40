"""Providers' errors and stop reasons, in the shapes that real servers give them."""

import datetime
import os

import anthropic
import openai
import pytest
from agent_runs import Helper
from model_clients import user
from provider import calls, chat

import papayya
from papayya.context._vectors import embedder
from papayya.durable import DurableRunConfig, Item
from papayya.models import providers
from papayya.models.provider_errors import error_code_of
from papayya.models.shutdowns import shutdown_date
from papayya.testing import offline

QUOTA = "You exceeded your current quota, please check your plan and billing details."


def nested(message, **fields):
    return {"error": {"message": message, **fields}}


ERRORS = {
    "a spending limit": (
        400,
        nested("You have reached your specified API usage limits."),
        "credit",
        "provider_credit",
    ),
    "a workspace's": (
        400,
        nested("You have reached your specified workspace API usage limits."),
        "credit",
        "provider_credit",
    ),
    "OpenAI's quota": (429, nested(QUOTA, code="insufficient_quota"), "credit", "provider_credit"),
    "xAI's": (
        403,
        {"error": "Your team has either used all available credits or reached its limit."},
        "credit",
        "provider_credit",
    ),
    "DashScope's arrears": (400, nested("Access denied.", code="Arrearage"), "credit", "provider_credit"),
    "DashScope's throttle": (
        429,
        nested(
            f"{QUOTA} See https://help.aliyun.com/zh/model-studio/error-code#token-limit",
            code="insufficient_quota",
        ),
        "transient",
        "provider_rate_limit",
    ),
    "Gemini's throttle": (
        429,
        [nested(QUOTA, code=429, status="RESOURCE_EXHAUSTED")],
        "transient",
        "provider_rate_limit",
    ),
    "Gemini's key": (
        400,
        [nested("API key not valid. Please pass a valid API key.")],
        "permanent",
        "provider_auth",
    ),
    "Gemini's window": (
        400,
        [nested("The input token count (9) exceeds the maximum.")],
        "permanent",
        "provider_context",
    ),
    "FastAPI's text": (
        400,
        {"detail": "This model's maximum context length is 8192."},
        "permanent",
        "provider_context",
    ),
    "FastAPI's echo of the input": (
        422,
        {"detail": [{"msg": "Field required", "input": "My card says insufficient funds"}]},
        "permanent",
        "provider_bad_request",
    ),
    "a gateway's upstream": (
        400,
        nested("Provider returned error", metadata={"raw": '{"error": {"message": "prompt is too long"}}'}),
        "permanent",
        "provider_context",
    ),
    "a proxy's page": (502, b"<html>Bad gateway</html>", "transient", "provider_server"),
}


@pytest.mark.parametrize("case", ERRORS)
@pytest.mark.parametrize("sdk", [openai, anthropic])
def test_an_error_is_classified_by_what_it_means(model, case, sdk):
    status, body, kind, code = ERRORS[case]
    model.script = [(status, body, {})]
    create = (
        openai.OpenAI(max_retries=0).chat.completions.create
        if sdk is openai
        else anthropic.Anthropic(max_retries=0).messages.create
    )
    with pytest.raises(sdk.APIStatusError) as raised:
        create(model="any", messages=user("Hi"), max_tokens=5)

    assert (papayya.classify_provider_error(raised.value), error_code_of(raised.value)) == (kind, code)


@pytest.mark.parametrize("body", [[nested("No such field: seed.")], {"detail": "No such field: seed."}])
def test_an_agent_shows_the_explanation_that_the_sdk_leaves_out(model, body):
    model.script = [(400, body, {})]
    with offline():
        assert "No such field: seed." in Helper().run_sync("Go").error


def reason_for(reply):
    item = Item(DurableRunConfig("job"))
    item.llm_step("ask", lambda: reply)()
    return item.complete().tasks[0].outcome_reason


@pytest.mark.parametrize("reason", ["stop", "eos", "COMPLETE", "STOP", "end_turn", "eos_token", "", None])
def test_a_healthy_stop_reason_raises_no_alarm(reason):
    assert reason_for(chat("Hi", reason)) is None


@pytest.mark.parametrize("reason", ["length", "preempted", "MAX_TOKENS", "stop: MALFORMED_FUNCTION_CALL"])
def test_any_other_stop_reason_is_degraded_in_any_of_the_choices(reason):
    several = {**chat(), "choices": [*chat()["choices"], *chat("Hi", reason)["choices"]]}
    assert reason_for(chat("Hi", reason)) == reason_for(several) == f"llm_stop_reason:{reason}"


def test_the_tool_calls_of_a_reply_with_an_unknown_stop_reason_do_not_run(model):
    model.script = [chat(None, "preempted", tool_calls=calls("add")["choices"][0]["message"]["tool_calls"])]
    with offline():
        assert "none of its tool calls ran" in Helper().run_sync("Go").error


def test_what_is_meant_for_openai_goes_to_no_other_provider(billing, monkeypatch):
    own = {"OPENAI_ORG_ID": "org-1", "OPENAI_PROJECT_ID": "proj-1", "OPENAI_CUSTOM_HEADERS": "X-Secret: 1"}
    other = {"GEMINI_API_KEY": "google-key", "GEMINI_BASE_URL": os.environ["OPENAI_BASE_URL"]}
    for name, value in {**own, **other, "PAPAYYA_EMBEDDINGS_BASE_URL": "http://embeddings.test"}.items():
        monkeypatch.setenv(name, value)
    providers.client_for.cache_clear()
    with offline():
        Helper(model="gpt-5.5").run_sync("Go"), Helper(model="google:gpt-5.5").run_sync("Go")

    to_openai, to_google = (turn.headers for turn in billing.answered)
    assert to_openai.keys() - to_google.keys() == {"openai-organization", "openai-project", "x-secret"}
    assert to_google["authorization"] == "Bearer google-key"
    client = embedder.client_for("any")
    assert (client.api_key, client.organization) == ("none", None)


@pytest.mark.parametrize(
    ("model", "day"),
    [("gpt-4o-mini", "2027-01-14"), ("openai/gpt-5.4-nano-2026-03-17", "2027-04-01"), ("gpt-6-luna", None)],
)
def test_announced_shutdowns(model, day):
    assert shutdown_date(model) == (day and datetime.date.fromisoformat(day))
