"""The command that `papayya triage` suggests for each kind of problem."""

import types

import pytest

from papayya._fences import Fence
from papayya._statuses import ItemStatus
from papayya.cli.output.advice import remedy, resume_advice
from papayya.client._queries.displays import Problem
from papayya.client.ledger_values import Cluster, ItemRow, RunRow, Tally

RETRY, DISMISS = (f"papayya triage {verb} p1 --shown 2-abc" for verb in ("retry", "dismiss"))


def problem(status, *, run=None, has_worker=True, **fields):
    usual = {"id": "one", "run_id": "one", "agent": "job", "cluster": "p1", "call_style": "input"}
    row = ItemRow(status=ItemStatus(status), **usual | fields)
    cluster = Cluster(example=row, tally=Tally(items=2), runs=2, shown="2-abc")
    return Problem(cluster=cluster, run=run, has_worker=has_worker)


@pytest.mark.parametrize(
    ("given", "says"),
    [
        (problem("failed"), f"Fix the cause, then: {RETRY}"),
        (problem("failed", error_code="provider_auth"), f"Correct the API key, then: {RETRY}"),
        (problem("failed", has_worker=False), f"{RETRY} --app APP"),
        (
            problem("failed", has_worker=False, run=RunRow(id="r", agent="job", app="a b.py")),
            "--app 'a b.py'",
        ),
        (problem("failed", call_style=None), f"Correct it and run it again, then: {DISMISS}"),
        (problem("failed", reason="InputError: no text"), f"Correct it and run it again, then: {DISMISS}"),
        (problem("quarantine"), f"To release: {RETRY}   To discard: {DISMISS}"),
        (problem("paused", fence=Fence.BUDGET), f"To allow each item more: {RETRY} --budget DOLLARS"),
        (problem("paused", fence=Fence.CAP), f"To allow each run more: {RETRY} --budget DOLLARS"),
        (problem("paused", fence=Fence.CREDIT), f"Top up the provider's account, then: {RETRY}"),
        (problem("paused", fence=Fence.APPROVAL), "papayya status one   The others: papayya triage list p1"),
        (problem("paused", pause_reason="detached"), "or a call with its run_id, will continue it."),
    ],
)
def test_the_remedy_fits_the_problem(given, says):
    assert remedy(given, None, None).endswith(says)


def test_the_command_repeats_the_filters_that_the_items_were_counted_under():
    assert "p1 --run march --tenant 'Acme Ltd' --shown" in remedy(problem("failed"), "march", "Acme Ltd")


@pytest.mark.parametrize(
    ("fields", "says"), [({"app": "app.py"}, "repeat its"), ({"source": "frame"}, "resume r")]
)
def test_only_a_run_of_a_command_is_resumed_by_repeating_that(fields, says):
    run = RunRow(id="r", agent="job", fence=Fence.CAP, cap_nanos=10**9, **fields)
    assert says in resume_advice(types.SimpleNamespace(run=run, groups={}, size=1))
