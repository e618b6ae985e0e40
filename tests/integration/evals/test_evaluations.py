"""Evaluations."""

import asyncio
import re
import uuid

import pytest
from judged_agent import Helper, evaluate, world
from provider import error

from papayya import (
    Case,
    CreditExhausted,
    Dataset,
    PapayyaAPIError,
    Status,
    WorkloadPaused,
    db,
)

CALL_USD = 0.00021


@pytest.fixture
def agent():
    return Helper(name=f"helper-{uuid.uuid4().hex}")


def statuses(case):
    return {result.metric: result.status for result in case.results}


def test_each_metric_is_graded_stored_and_compared_with_the_last_report(each_here, model, agent):
    model.respond, agent.history = world(), [{"role": "user", "content": "Unseen"}]
    cases = [
        Case("look", expected="It", expected_tool="look"),
        Case("hi \0\ud800", expected_tool="look", context=["A passage."], metadata={"n": 1}),
        Case("pay"),
        Case("broken"),
    ]
    report = evaluate(agent, Dataset(cases))

    looked, greeted, paused, broken = report.cases
    assert (
        list(statuses(looked).values()) == ["PASS"] * 5 + ["SKIPPED"]
        and looked.run.tool_calls[0].output == "found"
    )
    assert (
        greeted.failure_reason.startswith("tool_correctness: look was not")
        and greeted.results[-1].score == 0.5
    )
    assert statuses(paused) == statuses(broken) == {"run_completed": Status.FAIL}
    assert (paused.run.status, paused.run.interruptions[0].name, broken.id) == ("paused", "pay", "case_3")
    assert (report.passed, report.pass_rate, report.score, report.baseline) == ([looked], 0.25, 1, None)
    assert (report.metrics["run_completed"], report.cost_usd) == (0.5, pytest.approx(10 * CALL_USD))
    assert (len(agent.history), agent.usage.requests) == (1, 0)
    assert each_here.client.runs.get(report.run_id)["counts"].keys() <= {"completed", "degraded"}

    stricter = evaluate(agent, cases, threshold=0.95, thresholds={"faithfulness": 0.5})
    assert [case.id for case in stricter.regressions] == ["case_0"] and stricter.cases[1].results[-1].passed
    assert "0 passed, 4 failed, 1 regressed" in str(stricter) and re.search(
        r"faithfulness +50% +\(1 case\)", str(stricter)
    )
    stored = asyncio.run(db.evals().list(agent=agent.name))
    assert [str(each) for each in stored] == [str(stricter), str(report)] and stored[1].cases[
        1
    ].case == cases[1]
    assert asyncio.run(db.traces().get(stored[1].cases[0].run.trace.id)) == looked.run.trace


@pytest.mark.parametrize(
    "verdict",
    [
        error(500, headers={"retry-after": "0"}),
        error(401),
        "PASS",
        {"score": 7},
        {"score": True},
        {"statements": []},
    ],
)
def test_a_judge_that_fails_gives_an_error_and_no_score(here, model, agent, verdict):
    model.respond = world(task_completion=verdict, answer_relevance=verdict, answer_correctness=verdict)
    report = evaluate(agent, [Case("hi", expected="It", context=["A passage."])])
    assert [(each.status, each.score) for each in report.cases[0].results[1:]] == [("ERROR", None)] * 3 + [
        ("FAIL", 0.5)
    ]
    assert (report.score, list(report.metrics)) == (
        0,
        ["run_completed", "faithfulness"],
    ) and "1 error" in str(report)


def test_many_failures_and_an_agents_own_budget_stop_no_other_case(here, model, agent):
    model.respond, agent.budget_usd = world(), CALL_USD / 2
    report = evaluate(agent, [*(Case(f"broken {n}") for n in range(24)), Case("look"), Case("hi")])
    assert [case.id for case in report.passed] == ["case_25"] and "budget" in report.cases[24].failure_reason
    assert here.client.items.get(report.cases[24].run.run_id)["status"] == "cancelled"


def test_it_stops_at_its_budget_and_goes_on_under_a_higher_one(here, model, agent):
    model.respond, cases = world(), [Case(f"hi {n}") for n in range(4)]
    with pytest.raises(WorkloadPaused, match="budget"):
        evaluate(agent, cases, budget_usd=5 * CALL_USD)
    assert len(model.requests) <= 7 and asyncio.run(db.evals().list(agent=agent.name)) == []
    assert evaluate(agent, cases, budget_usd=1).pass_rate == 1 and len(model.requests) == 12


def test_it_goes_on_after_a_top_up_and_reports_no_false_failure(here, model, agent):
    model.respond, cases = lambda request: error(429, code="insufficient_quota"), [Case("a"), Case("b")]
    for _ in range(2):
        with pytest.raises((WorkloadPaused, CreditExhausted)):
            evaluate(agent, cases)
    model.respond = world()
    report = evaluate(agent, cases)
    assert (report.pass_rate, report.baseline) == (1, None)


def test_its_cases_are_not_replayed_as_an_empty_run(client, model, agent):
    model.respond, id, runs = world(), uuid.uuid4().hex, client.runs
    evaluate(agent, [Case("broken")], run_id=id)

    with pytest.raises(PapayyaAPIError, match="Run their code again"):
        runs.replay(id, outcome="any")
    assert not [run for run in runs.list() if run["replayed_from"] == id]
