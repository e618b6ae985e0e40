"""Reservations against a run's spending cap."""

import pytest
from memory_ledger import LEASE_SECONDS, lease_of

import papayya
from papayya._fences import Fence, FenceViolation
from papayya._ledger.commands import resumes
from papayya._ledger.limits import run_budget
from papayya._ledger.limits.run_budget import LOST, UNMADE, Bill, BudgetAnswer, Reservation
from papayya._ledger.rows import run_rows
from papayya.durable import MemoryStore
from papayya.errors import CapReached

GO, WAIT = BudgetAnswer.GO, BudgetAnswer.WAIT
AT_CAP = FenceViolation(Fence.CAP, "budget", shared=True)


class Budget:
    """A run with a cap of 100 nanodollars."""

    def __init__(self, ledger):
        self.ledger, self.calls = ledger, {}
        ledger.add_run(cap_nanos=100)

    def reserve(self, id, label="ask", ceiling=None, stalled=(), host="host"):
        self.calls[id] = Reservation(
            id=id, run_id="run", item="item", host_id=host, label=label, ceiling_nanos=ceiling
        )
        return self.ledger.run(run_budget.reserve, self.calls[id], stalled)

    def close(self, id, bill):
        self.ledger.run(run_budget.close_reservation, self.calls[id], bill)

    def pay(self, id, nanos):
        self.close(id, Bill(answered=True, nanos=nanos))

    def spend(self, nanos, label="ask"):
        id = f"call {len(self.calls)}"
        assert self.reserve(id, label) == GO
        self.pay(id, nanos)

    @property
    def money(self):
        """What is spent, reserved and lost."""
        reserved = self.ledger.run(run_budget.reserved_money, "run")
        return self.ledger.get_run().spent_nanos, reserved.open_nanos, reserved.lost_nanos


@pytest.fixture
def budget(ledger):
    return Budget(ledger)


def test_calls_of_unknown_cost_go_one_at_a_time_and_then_as_many_as_the_cap_covers(budget):
    assert [budget.reserve(id) for id in "ab"] == [GO, WAIT]
    budget.pay("a", 30)
    assert [budget.reserve(id) for id in "bcd"] == [GO, GO, WAIT]
    assert budget.money == (30, 60, 0)


def test_the_run_pauses_only_when_no_call_in_flight_could_free_money(budget, ledger):
    budget.spend(40)
    assert [budget.reserve(id) for id in "ab"] == [GO, WAIT]
    budget.pay("a", 10)
    assert budget.reserve("b") == GO
    budget.pay("b", 40)
    assert budget.reserve("c") == AT_CAP and ledger.get_run().violation == AT_CAP
    assert budget.reserve("cheap", ceiling=1) == AT_CAP


def test_a_call_is_reserved_at_its_ceiling_or_else_its_steps_highest_cost(budget):
    for nanos, label in [(5, "small"), (2, "small"), (20, "large")]:
        budget.spend(nanos, label)
    for id, options, reserved in [
        ("a", {"label": "small"}, 5),
        ("b", {"label": "large", "ceiling": 1}, 6),
        ("c", {"label": "new"}, 26),
    ]:
        assert (budget.reserve(id, **options), budget.money[1]) == (GO, reserved)


def test_reserving_and_paying_are_safe_to_repeat(budget):
    assert [budget.reserve("a", ceiling=60) for _ in range(2)] == [GO, GO]
    assert budget.money == (0, 60, 0)
    budget.pay("a", 50)
    budget.pay("a", 50)
    assert budget.money == (50, 0, 0)


@pytest.mark.parametrize(("bill", "money"), [(UNMADE, (0, 0, 0)), (LOST, (0, 0, 60))])
def test_an_unmade_call_is_free_and_a_lost_one_stays_charged(budget, bill, money):
    budget.reserve("a", ceiling=60)
    budget.close("a", bill)
    assert budget.money == money


def test_the_calls_of_a_dead_host_are_lost_and_not_waited_for(budget, ledger):
    budget.reserve("a", ceiling=60)
    ledger.now += LEASE_SECONDS
    ledger.renew("other")
    assert budget.money == (0, 0, 60)
    assert budget.reserve("b", ceiling=60, host="other") == AT_CAP


def test_the_calls_that_an_attempt_leaves_open_are_lost(budget, ledger):
    lease = lease_of(ledger.call("item", run_id="run"))
    budget.reserve("a", ceiling=60)
    ledger.release(lease)
    assert budget.money == (0, 0, 60)


def test_a_call_does_not_wait_for_the_call_that_it_is_inside(budget):
    budget.reserve("outer")
    assert budget.reserve("inner", "inner") == WAIT
    assert budget.reserve("inner", "inner", stalled=["outer"]) == GO


def test_an_unpriced_call_pauses_the_run_and_a_resume_asks_for_repricing(budget, ledger):
    budget.reserve("a")
    budget.close("a", Bill(answered=True, model="home-made"))
    violation = budget.reserve("b")
    assert violation.fence == Fence.UNPRICED and "'home-made'" in violation.reason
    ledger.run(resumes.resume_run, "run", None)
    assert budget.reserve("b") == BudgetAnswer.REPRICE


def test_three_lost_calls_pause_a_run_that_knows_no_cost(budget, ledger):
    for id in "abc":
        assert budget.reserve(id) == GO
        budget.close(id, LOST)
    assert ledger.get_run().fence == Fence.UNPRICED


def test_the_rate_fence_lets_calls_through_and_a_cancel_does_not(budget, ledger):
    ledger.run(run_rows.pause, "run", Fence.RATE, "too many")
    assert budget.reserve("a") == GO
    ledger.run(run_rows.update, "run", cancelled=True)
    assert budget.reserve("b") == BudgetAnswer.CANCEL


def test_a_run_at_its_cap_resumes_only_with_a_higher_one(budget, ledger):
    budget.spend(60)
    assert budget.reserve("a") == AT_CAP
    for cap in (None, 100):
        with pytest.raises(CapReached) as refused:
            ledger.run(resumes.resume_run, "run", cap)
        assert (refused.value.run_id, refused.value.cap_usd) == ("run", 1e-7)
    ledger.run(resumes.resume_run, "run", 200)
    assert (ledger.get_run().fence, ledger.get_run().cap_nanos) == (None, 200)


def test_a_cap_that_is_set_late_counts_what_was_spent_before(ledger):
    ledger.add_run()
    ledger.commit(lease_of(ledger.call("item", run_id="run")), cost_nanos=70)
    ledger.run(resumes.resume_run, "run", 100)
    assert ledger.get_run().spent_nanos == 70


@pytest.mark.parametrize("budget_usd", [0, -1, float("nan"), float("inf"), "5", True])
def test_a_bad_budget_is_refused(budget_usd):
    with pytest.raises(ValueError, match="positive number"):
        papayya.agent(budget_usd=budget_usd)
    with pytest.raises(ValueError, match="positive number"):
        papayya.map(str, [1], budget_usd=budget_usd)


def test_a_cap_needs_the_ledger():
    with pytest.raises(ValueError, match="cannot be used with store="):
        papayya.map(str, [1], budget_usd=1, store=MemoryStore())
