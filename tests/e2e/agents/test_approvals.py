"""Calls that wait for a person, answered from the client, the CLI and Temporal's own tools."""

import json
import sqlite3

import pytest
from databases import postgres_project
from provider import calls, echo, play
from servers import until

from papayya import PapayyaAPIError


@pytest.fixture(autouse=True)
def short_timeouts(monkeypatch):
    """Hosts exit and are killed here, so the workflow should not wait long before it checks a lease."""
    monkeypatch.setenv("PAPAYYA_HEARTBEAT_SECONDS", "3")
    monkeypatch.setenv("PAPAYYA_PICKUP_SECONDS", "1")


APP = """
    import pydantic
    from typing import Annotated

    def even(n):
        assert n % 2 == 0, "it must be even"
        return n

    @tool(needs_approval=True, approval_timeout=float(os.environ.get("EXPIRY", 0)) or None)
    def pay(amount: Annotated[int, pydantic.AfterValidator(even)]):
        return did(f"paid {amount}")

    @tool
    def look():
        return did("looked")

    class Bank(Agent):
        name, instructions, tools = "bank", "Old prompt.", [pay, look]

    if __name__ == "__main__":
        run = Bank().run_sync("Go", run_id=ID)
        print(run.status, run.output or run.error)
"""


def send(project, name, **fields):
    input = ["--input", json.dumps(fields)] if fields else []
    project.temporal.cli("workflow", "signal", "--workflow-id", project.id, "--name", name, *input)


def test_it_finishes_after_a_full_stop_and_a_change_of_prompt_and_tools(make_project, own_temporal, model):
    project = make_project(own_temporal)
    model.respond = play(calls(("pay", {"amount": 2}), "look"), echo)
    project.write(APP)
    assert project.python() == "paused None\n"
    own_temporal.kill()

    project.write(APP.replace("Old prompt", "New prompt").replace("[pay, look]", "[tool(did), pay]"))
    own_temporal.start()
    project.worker()
    [shown] = project.query(project.id)["pending_approvals"]
    assert (shown["name"], shown["arguments"]) == ("pay", {"amount": 2})
    send(project, "approve")

    assert project.wait_until(project.id, status="completed")["output"] == "paid 2 | looked"
    assert project.effects == ["looked", "paid 2"] and len(model.requests) == 2
    assert model.requests[1]["messages"][0]["content"] == "New prompt."


def test_a_tool_that_was_removed_is_a_clear_error_and_can_be_put_back(project, model):
    model.respond = play(calls(("pay", {"amount": 2})), echo)
    project.write(APP)
    project.python()
    project.write(APP.replace("[pay, look]", "[look]"))
    worker = project.worker()
    send(project, "approve")

    assert "no longer has the tool pay" in project.wait_until(project.id, status="failed")["error"]
    worker.stop()
    project.write(APP)
    assert project.python() == "completed paid 2\n" and len(model.requests) == 2


@postgres_project
def test_each_decision_reaches_its_own_call(each_project, model):
    project, items = each_project, each_project.client.items
    gated = [("pay", {"amount": amount}, id) for id, amount in (("a", 2), ("b", 4), ("c", 6))]
    model.respond = play(calls(*gated, "look"), echo)
    project.write(APP)
    project.python()

    def waiting():
        return [(each["call_id"], each["arguments"]) for each in items.get(project.id)["interruptions"]]

    def refused(status, text, *arguments, **options):
        with pytest.raises(PapayyaAPIError, match=text) as error:
            items.approve(project.id, *arguments, **options)
        assert error.value.status == status

    assert waiting() == [(id, json.dumps(arguments)) for _, arguments, id in gated]
    refused(400, "give a call_id. It waits on: a, b, c")
    refused(404, "not asked about a call 'z'", "z")
    refused(400, "still open: amount: 'lots' is not of type 'integer'", "c", arguments={"amount": "lots"})
    items.approve(
        project.id, "c", arguments={"amount": 7}
    )  # No worker is up, and only the code can judge it.
    worker = project.worker()
    until(
        lambda: "it must be even" in (items.decisions(project.id)[-1]["refusal"] or ""), "the edit's refusal"
    )
    assert len(waiting()) == 3
    send(project, "approve", call_id="c", arguments={"amount": 8}, by="ann")
    project.wait_for("paid 8")
    until(lambda: len(waiting()) == 2 and items.get(project.id)["status"] == "paused", "it to park again")
    worker.crash()

    assert "It still waits on" in project.cli("reject", project.id, "b", "--message", "Not this one.").stdout
    refused(409, "already rejected by", "b")
    for fields in (
        {"call_id": "c", "request_id": "twice"},
        {"call_id": "z", "request_id": "wrong"},
        {"call_id": "a"},
    ):
        send(project, "approve", **fields)
    project.worker()

    assert (
        project.wait_until(project.id, status="completed")["output"]
        == "paid 2 | Not this one. | paid 8 | looked"
    )
    assert project.effects == ["looked", "paid 8", "paid 2"]
    learned = {each["request_id"]: each["refusal"] for each in project.query(project.id)["signals"]}
    assert "already approved by ann" in learned["twice"] and "not asked about a call 'z'" in learned["wrong"]
    refused(409, "already approved", "a")
    sent = [json.loads(c["function"]["arguments"]) for c in model.requests[-1]["messages"][2]["tool_calls"]]
    assert sent == [{"amount": 2}, {"amount": 4}, {"amount": 8}, {}]
    logged = project.cli("logs", project.id).stdout
    table = logged.partition("\n\n")[0]
    assert '{"amount": 8}' in table and '{"amount": 6}' not in table.partition("papayya.decision")[2]


def test_a_signal_sent_with_no_process_up_reaches_the_caller_run_again(project, model):
    model.respond = play(calls(("pay", {"amount": 2})), echo)
    project.write(APP)
    project.python()
    send(project, "approve")

    assert project.python() == "completed paid 2\n"


def test_expiry_rejects(project, model):
    model.respond = play(calls(("pay", {"amount": 2})), echo)
    project.write(APP)
    project.python(EXPIRY="1")
    project.worker()

    assert project.wait_until(project.id, status="completed")["output"].startswith("Nobody approved")
    assert "has expired" in project.refusal("approve", project.id) and project.effects == []


def test_cancelling_closes_the_request(project, model):
    model.respond = play(calls(("pay", {"amount": 2})), echo)
    project.write(APP)
    project.python()
    record = project.client.items.cancel(project.id)

    assert (record["status"], record["interruptions"]) == ("cancelled", [])
    assert "closed, because its item is cancelled" in project.refusal("approve", project.id)
    assert project.python().startswith("error Item") and project.effects == []


def test_a_files_rows_wait_without_holding_up_the_others(project, model):
    model.respond = play(
        lambda r: calls(("pay", {"amount": 2})) if "Pay" in str(r["messages"]) else "Fine.", echo
    )
    project.write(APP)
    (project.folder / "rows.csv").write_text("id,message\none,Pay\ntwo,Chat\nthree,Chat\n")
    run = ("run", "app.py", "--file", "rows.csv", "--out", "out.jsonl", "--concurrency", "1")

    assert "To see the call and answer it: papayya status" in project.cli(*run, expect=3).stdout
    assert [row["status"] for row in project.jsonl("out.jsonl")] == ["paused", "completed", "completed"]
    assert (
        'bank wants to call pay:\n  {"amount": 2}\n  papayya approve' in project.cli("status", "one").stdout
    )
    assert "one" in project.cli("triage", "list", "--kind", "approval").stdout
    assert "Approve or reject that instead" in project.refusal("resume", "one")
    assert "JSON object" in project.cli("approve", "one", "--arguments", "4", expect=2).stderr
    project.cli("approve", "one", "--arguments", '{"amount": 4}')
    project.cli(*run)
    assert project.jsonl("out.jsonl")[0]["output"] == "paid 4"


def test_a_run_inside_an_item_parks_that_item(project, model):
    model.respond = play(calls(("pay", {"amount": 2})), echo)
    project.write(f"""{APP}
    @agent
    def job(text: str):
        step(lambda: did("before"), label="before")()
        return Bank().run_sync(text).output.upper()
    """)
    project.worker()
    id = project.client.items.create("job", "Go")["id"]
    assert project.client.items.wait(id)["interruptions"][0]["name"] == "pay"
    project.client.items.approve(id)

    assert project.client.items.wait(id)["output"] == "PAID 2" and project.effects == ["before", "paid 2"]


def test_a_ledger_from_before_approvals_is_upgraded(project, model):
    project.write("@agent\ndef double(n: int): return step(lambda: n * 2, label='double')()")
    project.cli("run", "app.py", "21")
    with sqlite3.connect(project.folder / ".papayya" / "papayya.db") as db:
        for table in [
            *("batch_bodies", "batch_requests", "batches", "batch_destinations", "delays", "endpoints"),
            *("replies", "source_rows", "item_links", "erasures"),
            *("run_decisions", "session_owners", "members", "codec_samples", "readers"),
            *("waits", "events", "maps", "stream_events", "notifications", "unsaved_turns"),
            "vectors",
            "documents",
            "spaces",
            "saved_turns",
            "messages",
            "sessions",
            "locks",
            "traces",
            "reports",
        ]:
            db.execute(f"DROP TABLE papayya_{table}")
        for column in [
            "waits",
            "parent_id",
            "root_id",
            "element_key",
            "child_run",
            "child_nanos",
            "child_tokens",
            "streams",
            "kept_from",
        ]:
            db.execute(f"ALTER TABLE papayya_items DROP COLUMN {column}")
        for column in ["trial", "reuses", "samples", "code_digest", "rows_digest"]:
            db.execute(f"ALTER TABLE papayya_runs DROP COLUMN {column}")
        for column in ["edit", "message", "always", "budget_usd"]:
            db.execute(f"ALTER TABLE papayya_decisions DROP COLUMN {column}")
        db.executescript("""
            DROP TABLE papayya_approvals;
            DROP INDEX papayya_runs_by_parent;
            ALTER TABLE papayya_runs DROP COLUMN parent_id;
            ALTER TABLE papayya_item_values DROP COLUMN exception;
            ALTER TABLE papayya_items DROP COLUMN approvals;
            ALTER TABLE papayya_decisions DROP COLUMN call_id;
            DROP INDEX papayya_decisions_unsent;
            ALTER TABLE papayya_decisions DROP COLUMN unsent;
            ALTER TABLE papayya_reservations DROP COLUMN ceiling_nanos;
            ALTER TABLE papayya_runs DROP COLUMN refused_nanos;
            ALTER TABLE papayya_runs DROP COLUMN inexact_reason;
            ALTER TABLE papayya_runs DROP COLUMN exceeds_ceilings;
            ALTER TABLE papayya_runs DROP COLUMN batch;
            ALTER TABLE papayya_runs DROP COLUMN batch_since;
            ALTER TABLE papayya_runs DROP COLUMN batch_seconds;
            UPDATE papayya_version SET version_num = '0001';
        """)

    [record] = json.loads(project.cli("items", "list", "--json").stdout)
    assert (record["output"], record["interruptions"]) == (42, [])
    model.respond = play(calls(("pay", {"amount": 2})), echo)
    project.write(APP)
    assert project.python() == "paused None\n"
