"""A client's decisions are written to the ledger first, and their signals hold only ids."""

import datetime
import functools
import sqlite3

import pytest
from commands import cli
from databases import postgres_project
from provider import calls, echo, play
from servers import until
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RetryConfig

from papayya import PapayyaAPIError

APP = """
    papayya.observe(redact=["card"])

    @tool(needs_approval=True)
    def pay(amount: int, card: str = ""):
        return did(f"paid {amount}")

    class Bank(Agent):
        name, instructions, tools = "bank", "Pay.", [pay]
"""


@pytest.fixture(autouse=True)
def paying(model):
    model.respond = play(calls(("pay", {"amount": 401})), "Done.")


def waiting(project, count):
    """The ids of new items, once each of them waits for approval."""
    ids = [project.client.items.create("bank", "Go")["id"] for _ in range(count)]
    return [project.wait_until(id, status="paused")["id"] for id in ids]


def closed(project, id):
    def status():
        found = project.handle(id, lambda handle: handle.describe()).status
        return found != WorkflowExecutionStatus.RUNNING and found

    return until(status, f"the workflow of {id} to close")


@postgres_project
def test_signals_hold_only_ids_and_a_quarantine_blocks_approval(each_project, model):
    project, items = each_project, each_project.client.items
    model.respond = play(calls(("pay", {"amount": 401})), lambda request: echo(request)[-6:])
    project.write(APP)
    project.worker()
    edited, rejected, held = waiting(project, 3)

    items.approve(edited, arguments={"amount": 5, "card": "4111-secret"})
    items.reject(rejected, message="card=4111-secret, refused")
    items.quarantine(held, "suspected fraud, card=4111-secret")
    with pytest.raises(PapayyaAPIError, match=r"in quarantine \(suspected fraud.*Release it first"):
        items.approve(held)
    shown = cli(project, "status", held).stdout
    assert "suspected fraud" in shown and '{"amount": 401}' in shown and "papayya approve" not in shown
    until(lambda: project.query(held)["state"] == "quarantine", "the workflow to learn of the quarantine")
    items.release(held)
    project.wait_until(held, reason="waiting for approval")
    items.approve(held)

    for id in (edited, rejected, held):
        assert closed(project, id) == WorkflowExecutionStatus.COMPLETED
        assert "4111-secret" not in project.history(id)
    signals = [[each["action"] for each in project.query(id)["signals"]] for id in (edited, rejected, held)]
    assert signals == [["approve"], ["reject"], ["quarantine", "release", "approve"]]
    assert sorted(project.effects) == ["paid 401", "paid 5"] and items.get(rejected)["output"] == "efused"


def test_a_decision_is_signalled_if_and_only_if_it_was_written(
    make_project, own_temporal, caplog, monkeypatch
):
    # Each call to the dead server would otherwise be retried for ten seconds.
    impatient = functools.partial(Client.connect, retry_config=RetryConfig(max_elapsed_time_millis=300))
    monkeypatch.setattr(Client, "connect", impatient)
    project = make_project(own_temporal)
    project.settings.update(
        PAPAYYA_HEARTBEAT_SECONDS="3", PAPAYYA_PICKUP_SECONDS="2", PAPAYYA_SWEEP_SECONDS="1"
    )
    items, path = project.client.items, project.folder / ".papayya" / "papayya.db"
    project.write(APP)
    worker = project.worker()
    approved, cancelled, unwritten, forgotten = waiting(project, 4)
    worker.stop()

    def execute(statement, *parameters):
        with sqlite3.connect(path) as db:
            db.execute(statement, parameters)

    execute("CREATE TRIGGER full BEFORE INSERT ON papayya_decisions BEGIN SELECT RAISE(ABORT, 'full'); END")
    with pytest.raises(Exception, match="full"):
        items.approve(unwritten)
    execute("DROP TRIGGER full")

    # The ledger loses a decision whose signal is already in Temporal, as a restore from a backup would.
    items.approve(forgotten, arguments={"amount": 6})
    execute("DELETE FROM papayya_decisions WHERE item = ?", forgotten)
    execute("UPDATE papayya_approvals SET verdict = NULL, edit = NULL WHERE item = ?", forgotten)

    own_temporal.kill()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("papayya._control.workflow_client.RPC_TIMEOUT", datetime.timedelta(seconds=0.3))
        assert items.approve(approved, arguments={"amount": 5})["status"] == "queued"
        assert items.cancel(cancelled)["status"] == "cancelled"
    assert caplog.text.count("is recorded and stands") == 2
    own_temporal.start()
    project.worker()

    assert closed(project, approved) == WorkflowExecutionStatus.COMPLETED
    assert closed(project, cancelled) == WorkflowExecutionStatus.CANCELED
    assert [each["action"] for each in items.decisions(approved)] == ["approve"]
    assert "no record" in until(lambda: items.decisions(forgotten), "the signal's refusal")[0]["refusal"]
    assert project.query(unwritten)["signals"] == [] and project.effects == ["paid 5"]
