"""Every decision records its person, whether it comes from the client, a command or a signal."""

import getpass
import json

import pytest
import sqlalchemy as sa
from alembic import command, config
from commands import cli
from people import decided, shop
from provider import calls, echo, play
from servers import until

import papayya
from papayya._fences import Fence
from papayya._ledger import migrator
from papayya._ledger.open_databases import Database
from papayya._ledger.rows import decision_rows, item_rows, run_rows
from papayya._statuses import ItemStatus


def add_run(id, status, count=1, fence=None):
    """Write a run straight to the ledger, and return the ids of its items."""

    def add(db):
        run_rows.create(db, run_rows.RunRow(id=id, agent=id, exhausted=True, cap_nanos=1))
        for each in ids:
            row = item_rows.ItemRow(id=each, run_id=id, agent=id, call_style="input")
            item_rows.create(db, row, "1")
            item_rows.change_status(db, row, status, "why", fence=fence)
        if fence:
            run_rows.pause(db, id, fence, "budget")

    ids = [f"{id}-{n}" for n in range(count)]
    Database().opening().result().write(add).result()
    return ids


def test_the_clients_actions_record_their_person(client):
    def cluster(run_id):
        return client.triage.clusters(run_id=run_id)[0]["id"]

    [held] = add_run("held", ItemStatus.PAUSED)
    client.items.quarantine(held, "It looks odd.", by="ann")
    client.triage.dismiss(held, by="bob")
    assert decided(held, "message") == [("quarantine", "ann", "It looks odd."), ("discard", "bob", None)]

    failed = add_run("failed", ItemStatus.FAILED, 5)
    client.items.acknowledge(failed[0], by="ann")
    client.items.replay(failed[1], by="bob")
    client.triage.retry(cluster("failed"), limit=1, by="cat")
    client.triage.dismiss(cluster("failed"), by="dan\0")
    expected = [("acknowledge", "ann"), ("replay", "bob"), ("replay", "cat"), *[("dismiss", "dan\0")] * 2]
    assert [decided(id) for id in failed] == [[each] for each in expected]

    add_run("capped", ItemStatus.PAUSED, fence=Fence.CAP)
    with pytest.raises(papayya.PapayyaAPIError, match="by must be text"):
        client.runs.resume("capped", budget_usd=2, by=7)
    client.triage.retry(cluster("capped"), budget_usd=2, by="ann")
    client.runs.cancel("capped", by="bob")
    with pytest.raises(papayya.PapayyaAPIError, match="it was cancelled"):
        client.runs.resume("capped", by="cat")
    made = [
        (d["action"], d["by"], d["budget_usd"], bool(d["refusal"])) for d in client.runs.decisions("capped")
    ]
    assert made == [
        ("resume", "ann", 2, False),
        ("cancel", "bob", None, False),
        ("resume", "cat", None, True),
    ]


def test_the_commands_record_the_login_name_or_by(project, monkeypatch):
    project.set_env(monkeypatch)
    paused, failed = add_run("paused", ItemStatus.PAUSED, 2), add_run("failed", ItemStatus.FAILED, 4)
    for id, arguments, action in (
        (paused[0], "resume", "resume"),
        (paused[0], "triage quarantine", "quarantine"),
        (paused[0], "triage retry", "release"),
        (paused[1], "items cancel", "cancel"),
        (failed[0], "replay", "replay"),
        (failed[1], "triage retry", "replay"),
        (failed[2], "triage dismiss", "dismiss"),
        (failed[3], "triage acknowledge", "acknowledge"),
    ):
        cli(project, *arguments.split(), id, "--by", "ann")
        assert decided(id)[-1] == (action, "ann")
    cli(project, "runs", "cancel", "paused")
    assert [each["by"] for each in papayya.Papayya().runs.decisions("paused")] == [getpass.getuser()]


def test_a_state_carries_its_approvers_name(here, model):
    class Desk(papayya.Agent):
        name, model, subagents = "desk", "gpt-4o-mini", [shop([], require_named_approver=True).handoff]

    model.respond = play(calls("transfer_to_shop"), calls(("refund", {"order": 7})), echo)
    state = Desk().run_sync("Refund").to_state()
    state.approve(state.pending[0])
    with pytest.raises(papayya.UserError, match="requires a named approver"):
        Desk().run_sync(state)
    state.approve(state.pending[0], by="ann")
    run = Desk().run_sync(papayya.RunState.from_string(Desk(), state.to_string()))
    assert run.status == "completed" and decided(run.run_id) == [("approve", "ann")]


def test_a_steps_call_needs_a_name_once_an_agent_in_its_item_requires_one(here):
    pay = papayya.step(lambda dollars: dollars, label="pay", needs_approval=True)
    strict = papayya.agent("strict", require_named_approver=True)(lambda: pay(2))

    def run():
        with client.item("lax", run_id=id):
            return pay(1) + strict()

    client, id = papayya.Papayya(), "two-payments"
    with pytest.raises(papayya.WorkloadPaused):
        run()
    client.items.approve(id, always=True)
    with pytest.raises(papayya.WorkloadPaused):
        run()
    [call] = client.items.get(id)["interruptions"]
    with pytest.raises(papayya.PapayyaAPIError, match="requires a named approver"):
        client.items.approve(id, call["call_id"])
    here.handle(id, lambda handle: handle.signal("approve", {"call_id": call["call_id"], "by": "ann"}))
    until(lambda: decided(id) == [("approve", None), ("approve", "ann")], "the signal")
    assert run() == 3


def test_an_earlier_releases_decisions_gain_their_edits():
    with sa.create_engine("sqlite://").begin() as db:
        settings = config.Config(attributes={"connection": db})
        settings.set_main_option("script_location", migrator.__file__.replace("migrator.py", "migrations"))
        command.upgrade(settings, "0009")
        db.exec_driver_sql("""
            INSERT INTO papayya_decisions (item, request_id, action, created_at, call_id)
            VALUES ('a', 'first', 'approve', '1', 'c'), ('a', 'late', 'reject', '2', 'c')""")
        db.exec_driver_sql("""
            INSERT INTO papayya_approvals (item, call_id, position, agent_run, agent, tool, arguments,
                preview, parameters, always, taken, edit, request_id)
            VALUES ('a', 'c', 1, '', '', '', '', '', '', 0, 1, '{"n": 2}', 'first')""")
        migrator.upgrade(db, "memory")
        assert [json.loads(each["edit"] or "null") for each in decision_rows.of_item(db, "a")] == [
            {"n": 2},
            None,
        ]
