"""The rules of the fences, and the window of outcomes that the rate fence keeps."""

import uuid

import pytest
from memory_ledger import lease_of

import papayya
from papayya._fences import Fence, FenceInputs, FenceViolation, RateRule, find_violation
from papayya._ledger.commands import resumes
from papayya._ledger.limits import rate_fence
from papayya._ledger.ownership import claims
from papayya._ledger.rows import run_rows
from papayya._statuses import ItemStatus, Outcome
from papayya.durable import DurableRunConfig, MemoryStore

RULE = RateRule(window=4, minimum=2, percent=50)


@pytest.mark.parametrize(
    ("inputs", "fence"),
    [
        ({"cost_nanos": 10**12}, None),
        ({"cost_nanos": 9, "budget_nanos": 10}, None),
        ({"cost_nanos": 10, "budget_nanos": 10, "unpriced": "why"}, Fence.BUDGET),
        ({"unpriced": "why", "streak": 3, "streak_limit": 3}, Fence.UNPRICED),
        ({"streak": 2, "streak_limit": 3}, None),
        ({"streak": 3, "streak_limit": 3}, Fence.STREAK),
        ({"streak": 9, "streak_limit": 0}, None),
    ],
)
def test_which_fence_stops_an_items_next_step(inputs, fence):
    violation = find_violation(FenceInputs(**inputs))
    assert (violation and violation.fence) == fence


@pytest.mark.parametrize(
    ("outcomes", "reason"),
    [
        ("1", None),
        ("11", "2 of last 2 runs degraded"),
        ("10001", None),
        ("000101", "2 of last 4 runs degraded"),
        ("110000", "2 of last 2 runs degraded"),
    ],
)
def test_the_window_slides_until_it_pauses_the_agent(ledger, outcomes, reason):
    for outcome in outcomes:
        ledger.run(rate_fence.record_outcome, "job", RULE, worked=outcome == "0")
    assert ledger.run(rate_fence.pause_reason, "job") == reason
    assert ledger.run(rate_fence.paused_agents) == ({"job": reason} if reason else {})


@pytest.mark.parametrize("rule", [RateRule(window=0, minimum=1), RateRule(minimum=1, percent=100)])
def test_a_rule_that_is_off_or_not_met_pauses_nothing(ledger, rule):
    for worked in (True, False, False):
        ledger.run(rate_fence.record_outcome, "job", rule, worked=worked)
    assert ledger.run(rate_fence.pause_reason, "job") is None


def end_two_items(ledger, status, outcome=Outcome.OK, violation=None, **fields):
    for _ in range(2):
        ledger.submit(id := str(uuid.uuid4()), **fields)
        ledger.commit(lease := lease_of(ledger.claim(id)), outcome=outcome)
        ledger.release(lease, status, violation=violation, rate_rule=RULE)


@pytest.mark.parametrize(
    ("status", "options", "pauses"),
    [
        (ItemStatus.COMPLETED, {}, False),
        (ItemStatus.FAILED, {}, True),
        (ItemStatus.FAILED, {"direct": True}, False),
        (ItemStatus.COMPLETED, {"outcome": Outcome.DEGRADED}, True),
        (
            ItemStatus.PAUSED,
            {"outcome": Outcome.DEGRADED, "violation": FenceViolation(Fence.STREAK, "")},
            True,
        ),
        (
            ItemStatus.PAUSED,
            {"outcome": Outcome.DEGRADED, "violation": FenceViolation(Fence.BUDGET, "")},
            False,
        ),
    ],
)
def test_which_endings_count_against_the_rate(ledger, status, options, pauses):
    end_two_items(ledger, status, **options)
    assert bool(ledger.run(rate_fence.pause_reason, "job")) == pauses


def test_a_paused_agent_starts_only_direct_items_until_it_is_resumed(ledger):
    ledger.add_run()
    ledger.submit("begun")
    ledger.release(lease_of(ledger.claim("begun")))
    end_two_items(ledger, ItemStatus.FAILED)
    ledger.submit("new", run_id="run")
    ledger.submit("direct", direct=True)

    violation = FenceViolation(Fence.RATE, "2 of last 2 runs degraded", shared=True)
    assert ledger.claim("new") == violation == ledger.get_run().violation
    assert ledger.claim("begun").status == ledger.claim("direct").status == "running"

    assert ledger.run(resumes.resume_agent, "job") == ["run"]
    assert ledger.run(claims.park_if_fenced, "new").status == "queued"
    ledger.run(rate_fence.record_outcome, "job", RULE, worked=False)
    assert ledger.claim("new").status == "running"


def test_any_other_fence_replaces_the_rate_fence_on_a_run(ledger):
    ledger.add_run()
    for fence in (Fence.RATE, Fence.CREDIT, Fence.RATE, Fence.UNPRICED):
        ledger.run(run_rows.pause, "run", fence, "why")
    assert ledger.get_run().fence == Fence.CREDIT


@pytest.mark.parametrize(("variable", "setting", "ran"), [("", 1, 1), ("2", 5, 2), ("0", 1, 9), ("", 0, 9)])
def test_the_length_of_the_streak(monkeypatch, variable, setting, ran):
    monkeypatch.setenv("PAPAYYA_PAUSE_AFTER_DEGRADED", variable)
    item = papayya.Item(DurableRunConfig("job", store=MemoryStore(), pause_after_degraded=setting))
    try:
        for n in range(9):
            item.step("look", lambda n: "")(n)
    except papayya.WorkloadPaused as pause:
        assert pause.reason.startswith(f"{ran} consecutive")
    assert len(item.completed_tasks) == ran


def test_a_bad_fence_setting_is_named(monkeypatch):
    monkeypatch.setenv("PAPAYYA_WORKLOAD_PAUSE_PCT", "half")
    with pytest.raises(
        papayya.PapayyaError, match="PAPAYYA_WORKLOAD_PAUSE_PCT must be a whole number from 0 to 100"
    ):
        papayya.Item(DurableRunConfig("job"))
