"""Reading what providers say about their rate limits."""

import datetime
import json
import time

import pytest
from limits import gemini_refusal

from papayya.models._limits.demand import DemandEstimator
from papayya.models._limits.limit_headers import Quota, Reading, read_limits
from papayya.models._limits.throttling import read_throttling
from papayya.models._protocols.readings import Message, Reply, Request


def openai_headers(quota, limit, remaining, reset):
    parts = {"limit": limit, "remaining": remaining, "reset": reset}
    return {f"x-ratelimit-{part}-{quota}": str(value) for part, value in parts.items()}


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        (openai_headers("tokens", 30000, 100, "6m0s"), {Quota.TOKENS: Reading(30000, 100, 0, 360)}),
        (openai_headers("requests", 500, 499, "20ms"), {Quota.REQUESTS: Reading(500, 499, 0, 0.02)}),
        (openai_headers("project-tokens", 9, 1, "1.5s"), {Quota.PROJECT_TOKENS: Reading(9, 1, 0, 1.5)}),
        (openai_headers("tokens", 1000, 900, 6), {Quota.TOKENS: Reading(1000, 900, 0, 6)}),  # Azure
        (openai_headers("tokens", -1, -1, 0), {}),
        (openai_headers("tokens", 0, 0, 0), {}),
        (openai_headers("requests", 14400, 14370, "2m59.56s"), {}),  # Groq's is per day.
        (openai_headers("tokens", 100, "nan", "soon"), {Quota.TOKENS: Reading(100)}),
    ],
)
def test_limits_in_openais_headers(headers, expected):
    assert read_limits(headers) == expected


def test_anthropics_limits_are_not_swapped_and_its_clock_may_differ():
    headers = {"date": "Mon, 01 Jan 2001 00:00:00 GMT"}
    for name, limit in {"input-tokens": 50000, "output-tokens": 8000, "tokens": 8000}.items():
        parts = {"limit": str(limit), "remaining": "3000", "reset": "2001-01-01T00:00:40Z"}
        headers |= {f"anthropic-ratelimit-{name}-{part}": value for part, value in parts.items()}

    assert read_limits(headers) == {
        Quota.INPUT_TOKENS: Reading(50000, 3000, 500, 40),
        Quota.OUTPUT_TOKENS: Reading(8000, 3000, 500, 40),
    }
    assert Quota.TOTAL_TOKENS in read_limits(headers | {"anthropic-ratelimit-tokens-limit": "20000"})


@pytest.mark.parametrize(
    ("headers", "body", "seconds"),
    [
        ({"retry-after": "3", "retry-after-ms": "250"}, "", 0.25),
        ({"retry-after": "3"}, "Please try again in 9s.", 3),
        ({}, json.dumps(gemini_refusal(25)), 25),
        ({}, json.dumps({"error": {"metadata": {"raw": json.dumps(gemini_refusal(25))}}}), 25),
        ({}, "Limit 30000, Used 29000, Requested 2000. Please try again in 1m2.5s.", 62.5),
        ({}, "Please retry after 20 seconds.", 20),
        ({}, "Too many requests.", None),
        ({"retry-after": "inf"}, "", None),
    ],
)
def test_a_wait_in_the_headers_or_the_body(headers, body, seconds):
    assert read_throttling(headers, body) == (seconds, False, False)


def test_daily_limits():
    assert read_throttling({}, "on requests per day (RPD): Limit 200. Try again in 7m12s") == (
        432,
        True,
        False,
    )

    metadata = {"headers": {"X-RateLimit-Reset": str(int((time.time() + 5000) * 1000))}}
    said = read_throttling(
        {}, json.dumps({"error": {"message": "free-models-per-day", "metadata": metadata}})
    )
    assert said.is_daily and said.seconds == pytest.approx(5000, abs=60)

    said = read_throttling({}, json.dumps(gemini_refusal(25, "GenerateRequestsPerDayPerProjectPerModel")))
    reset = datetime.datetime.fromtimestamp(round(time.time() + said.seconds, -2), datetime.UTC)
    assert said.is_daily and (reset.hour, reset.minute) in ((7, 0), (8, 0))


@pytest.mark.parametrize(
    "body",
    [
        "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 45000.",
        "on tokens per minute (TPM): Limit 6000, Used 0, Requested ~7000. Please try again in 10s.",
        json.dumps(gemini_refusal(25, value=0)),
    ],
)
def test_a_request_that_can_never_fit(body):
    assert read_throttling({}, body).never_fits


def test_each_provider_counts_a_request_in_its_own_way():
    estimator, request = DemandEstimator(), Request(size=3000, reply_limit=4000)
    estimator.learn(
        request, Reply(prompt_tokens=1000, cache_read_tokens=800, completion_tokens=50, total_tokens=1050)
    )

    demand = estimator.estimate(request, counts_reply_limit=False)

    counted = [
        demand[each] for each in (Quota.TOKENS, Quota.INPUT_TOKENS, Quota.OUTPUT_TOKENS, Quota.OWN_TOKENS)
    ]
    assert counted == [4000, 200, 50, 1050]
    assert estimator.estimate(request, counts_reply_limit=True)[Quota.OWN_TOKENS] == 4000


def test_an_image_does_not_count_as_its_encoding():
    request = Request(size=5_000_000, messages=[Message("user", "[image]", has_media=True)])
    assert DemandEstimator().least_tokens(request, counts_reply_limit=True) < 2000
