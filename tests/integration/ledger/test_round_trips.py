"""Rivals for a cap on Postgres, and how often a row has to wait for that database."""

import uuid

import openai
import pytest
from servers import Distance

import papayya
from papayya._ledger.limits import quick_budget, run_budget
from papayya._ledger.limits.run_budget import Bill, BudgetAnswer, Reservation
from papayya._ledger.ownership import hosts
from papayya._ledger.rows import run_rows


def test_rivals_never_reserve_more_than_the_cap_between_them(postgres, open_ledger):
    url = postgres.new_database().replace(f":{postgres.port}/", f":{Distance(postgres.port, 0.002).port}/")
    ledgers = [open_ledger(url), open_ledger(url)]
    for run_id in map(str, range(15)):
        ledgers[0].write(run_rows.create, run_rows.RunRow(id=run_id, agent="job", cap_nanos=55)).result()
        ledgers[0].write(hosts.renew, "host", {}).result()
        asking = []
        for number in range(16):
            ledger, id = ledgers[number % 2], uuid.uuid4().hex
            wanted = Reservation(id=id, run_id=run_id, item=id, host_id="host", label="ask", ceiling_nanos=10)
            if number % 8 == 3:
                asking.append(ledger.write(run_budget.reserve, wanted, ()))
            else:
                asking.append(ledger.write_statements_with_retry(quick_budget.reserve, wanted))
        answers = [each.result() for each in asking]
        granted = sum(isinstance(each, Reservation) or each is BudgetAnswer.GO for each in answers)

        assert granted <= 5
        assert ledgers[0].read(run_budget.reserved_money, run_id).result().open_calls == granted


def test_one_statement_charges_a_call_once(postgres, open_ledger):
    ledger = open_ledger(postgres.new_database())
    ledger.write(run_rows.create, run_rows.RunRow(id="run", agent="job", cap_nanos=100)).result()
    ledger.write(run_budget.charge, "run", "ask", 30).result()
    wanted = Reservation(id="one", run_id="run", item="item", host_id="host", label="ask", ceiling_nanos=40)
    made = ledger.write_statements_with_retry(quick_budget.reserve, wanted).result()
    for _ in range(2):
        ledger.write(quick_budget.close, made, Bill(answered=True, nanos=20)).result()

    assert (made.usual_nanos, ledger.read(run_rows.get, "run").result().spent_nanos) == (30, 50)
    assert ledger.read(run_budget.reserved_money, "run").result() == run_budget.ReservedMoney()


@pytest.mark.parametrize("client", ["postgres"], indirect=True)
def test_only_a_capped_runs_first_call_takes_the_long_way(client, billing, monkeypatch):
    model, locked, reserve = openai.OpenAI(), [], run_budget.reserve
    monkeypatch.setattr(run_budget, "reserve", lambda *given: locked.append(1) or reserve(*given))

    @papayya.llm
    def ask(text):
        return model.chat.completions.create(model="gpt-5.5", messages=[{"role": "user", "content": text}])

    run_id = str(uuid.uuid4())
    papayya.map(lambda text: ask(text).id, "abcdefgh", agent=run_id, run_id=run_id, budget_usd=10)

    assert len(locked) == 2  # One is for the step's estimate, and one for its request.
    run = client.runs.get(run_id)
    assert (run["cost_usd"], run["reserved_calls"]) == (pytest.approx(billing.bill), 0)
