"""The quick way to reserve and charge gives what the way that locks the run would give."""

import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st
from memory_ledger import MemoryLedger

from papayya._fences import Fence
from papayya._ledger import tables
from papayya._ledger.limits import quick_budget, run_budget
from papayya._ledger.limits.run_budget import LOST, UNMADE, Bill, BudgetAnswer, Reservation
from papayya._ledger.rows import run_rows


def wanted(id, label="ask", ceiling=None):
    unbounded = None if ceiling else "sets no limit"
    return Reservation(
        id=id,
        run_id="run",
        item="item",
        host_id="host",
        label=label,
        ceiling_nanos=ceiling,
        unbounded=unbounded,
    )


ASKS = st.tuples(st.sampled_from("ab"), st.none() | st.integers(1, 40))
BILLS = st.sampled_from([LOST, UNMADE, Bill(answered=True)]) | st.integers(0, 45).map(
    lambda n: Bill(answered=True, nanos=n)
)


def play(moves, *, is_quick):
    with MemoryLedger() as ledger:
        ledger.renew("host")
        ledger.add_run(cap_nanos=150)
        answers, held = [], []
        for number, move in enumerate(moves):
            if isinstance(move, Bill):
                if held:
                    ledger.run(
                        quick_budget.close if is_quick else run_budget.close_reservation, held.pop(0), move
                    )
                continue
            asked = wanted(str(number), *move)
            made = is_quick and ledger.run(quick_budget.reserve, asked)
            answers.append(BudgetAnswer.GO if made else ledger.run(run_budget.reserve, asked, ()))
            held += [made or asked] * (answers[-1] is BudgetAnswer.GO)
        stored = [
            ledger.db.execute(sa.select(each)).all() for each in (tables.reservations, tables.estimates)
        ]
        return answers, stored, vars(ledger.get_run()) | {"created_at": None}


@given(st.lists(ASKS | ASKS | BILLS | BILLS, min_size=10, max_size=30))
def test_either_way_leaves_the_same_ledger(moves):
    assert play(moves, is_quick=True) == play(moves, is_quick=False)


def test_the_usual_call_needs_no_other_way_and_is_charged_once(ledger):
    ledger.add_run(cap_nanos=100)
    ledger.run(run_budget.charge, "run", "ask", 30)
    made = ledger.run(quick_budget.reserve, wanted("one", ceiling=40))
    assert made.usual_nanos == 30
    for _ in range(2):
        ledger.run(quick_budget.close, made, Bill(answered=True, nanos=20))
    assert ledger.get_run().spent_nanos == 50

    assert ledger.run(quick_budget.reserve, wanted("too much", ceiling=51)) is None
    ledger.run(run_rows.pause, "run", Fence.CREDIT, "credit")
    assert ledger.run(quick_budget.reserve, wanted("paused", ceiling=1)) is None
    assert ledger.run(run_budget.reserved_money, "run").open_calls == 0


def test_a_try_that_broke_off_before_its_check_leaves_nothing_unchecked(ledger):
    ledger.add_run(cap_nanos=100)
    assert ledger.run(quick_budget.reserve, wanted("one", ceiling=40))
    assert ledger.run(quick_budget.reserve, wanted("one", ceiling=40)) is None
    assert ledger.run(run_budget.reserved_money, "run").open_calls == 0
