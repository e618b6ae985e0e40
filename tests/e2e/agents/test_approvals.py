"""Calls that wait for a person, answered from code, the client, the CLI and Temporal's own tools."""

import asyncio
import json
import sqlite3
import time
from dataclasses import dataclass

import pytest
from provider import calls, echo, play
from servers import until

import papayya
from papayya import Agent, Hooks, PapayyaAPIError, RunState, UserError, approval, guardrail, tool


@dataclass
class Till:
    paid: list


@approval
def is_large(amount, ctx):
    return amount > 10


@tool(needs_approval=is_large)
def refund(ctx, amount: int):
    ctx.context.paid.append(amount)
    return f"refunded {amount}"


class Support(Agent):
    name, instructions, tools = "support", "support", (refund,)


def refunds(*amounts):
    return calls(*(("refund", {"amount": amount}, f"c{amount}") for amount in amounts))


def test_a_paused_run_is_resumed_from_its_state_once(model, client):
    events = []

    class Starts(Hooks):
        async def on_agent_start(self, context, agent):
            events.append("start")

    model.respond = play(refunds(5, 20, 30), echo)
    agent, till = Support(guardrails=[guardrail(events.append).input]), Till([])
    paused = agent.run_sync("Go", till, Starts())

    assert (paused.status, paused.output, till.paid, agent.history) == ("paused", None, [5], [])
    first, second = paused.interruptions
    assert (first.name, first.arguments, first.call_id, first.agent) == (
        "refund",
        '{"amount": 20}',
        "c20",
        agent,
    )
    state = paused.to_state()
    assert len(state.paused_message["tool_calls"]) == 3 and state.ready_results[0]["content"] == "refunded 5"
    assert client.items.get(paused.run_id)["reason"] == "waiting for approval of refund"
    with pytest.raises(UserError, match="its own context"):
        agent.run_sync(state, till)

    state.approve(second)
    again = agent.run_sync(state, hooks=Starts())
    assert [each.call_id for each in again.interruptions] == ["c20"] and till.paid == [5, 30]
    assert "already been resumed" in agent.run_sync(state).error
    (state := again.to_state()).reject(first, rejection_message="Too much.")
    run = agent.run_sync(state, hooks=Starts())

    assert run.output == "refunded 5 | Too much. | refunded 30" and run.trace.id == paused.trace.id
    assert (run.usage.requests, agent.usage.requests, len(agent.history)) == (1, 2, 6)
    assert events == ["start", "Go", "start", "start"] and len(run.input_guardrail_results) == 1
    assert "already been resumed" in agent.run_sync(state).error and till.paid == [5, 30]
    signals = [(d["action"], d["call_id"], d["refusal"]) for d in client.items.decisions(run.run_id)]
    assert signals == [("approve", "c30", None), ("reject", "c20", None)]


def test_a_serialised_state_cannot_change_what_an_approved_call_runs_with(model, here):
    model.respond = play(refunds(5, 20), echo)
    earlier = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
    (agent := Support()).history = earlier
    state = agent.run_sync("Go", Till([])).to_state()
    state.approve(state.pending[0])
    text = state.to_string()

    fresh = Support()
    loaded = RunState.from_string(fresh, text.replace('\\"amount\\": 20', '\\"amount\\": 2000'))
    assert loaded.pending[0].arguments == '{"amount": 2000}' and loaded.run_context.context == {"paid": [5]}
    run = fresh.run_sync(loaded)
    assert (
        run.output == "refunded 5 | refunded 20" and fresh.history[:2] == earlier and len(fresh.history) == 7
    )

    data = json.loads(text)
    for bad in ("{", "[]", json.dumps({**data, "schema_version": 2}), json.dumps({**data, "agent": "gone"})):
        with pytest.raises(UserError):
            RunState.from_string(Support(), bad)


def test_only_one_of_two_resumes_wins(model, here):
    async def main():
        state = (await Support().run("Go", till)).to_state()
        state.approve(state.pending[0])
        return await asyncio.gather(Support().run(state), Support().run(state), return_exceptions=True)

    model.respond, till = play(refunds(20), echo), Till([])
    won, lost = asyncio.run(main())

    assert won.output == "refunded 20" and till.paid == [20] and "already been resumed" in lost.error


@pytest.mark.parametrize("verb", ["approve", "reject"])
def test_always_covers_the_rest_of_the_run_and_no_other(model, here, verb):
    class Boss(Support):
        name, instructions, subagents = "boss", "boss", (Support.delegate,)

    model.respond = play(
        boss=[refunds(20, 21), calls(("support", {"input": "Go"})), echo], support=[refunds(1, 40), echo]
    )
    agent, till = Boss(), Till([])
    state = agent.run_sync("Go", till).to_state()
    getattr(state, verb)(
        state.pending[0], always=True, **({"rejection_message": "No."} if verb == "reject" else {})
    )
    run = agent.run_sync(state)

    assert sorted(till.paid) == ([1, 20, 21, 40] if verb == "approve" else [])
    assert run.output.count("refunded" if verb == "approve" else "No.") == 4
    assert agent.run_sync("Go", till).status == "paused"


def test_an_approval_three_delegates_deep_is_answered_on_the_root(model, client):
    class Second(Agent):
        name, instructions, subagents = "second", "second", (Support.delegate,)

    class First(Agent):
        name, instructions, subagents = "first", "first", (Second.delegate,)

    class Root(Agent):
        name, instructions, subagents = "root", "root", (First.delegate,)

    def asks(name):
        return [calls((name, {"input": "Go"})), echo]

    model.respond = play(
        root=asks("first"), first=asks("second"), second=asks("support"), support=[refunds(20), echo]
    )
    paused = Root().run_sync("Go", Till([]))

    assert [(each.name, each.agent.name) for each in paused.interruptions] == [("refund", "support")]
    [waiting] = client.items.get(paused.run_id)["interruptions"]
    client.items.approve(paused.run_id, waiting["call_id"])
    run = Root().run_sync(RunState.from_json(Root(), paused.to_payload()["state"]))
    assert run.output == "refunded 20" and len(model.requests) == 8
    assert run.tool_calls[0].children[0].children[0].children[0].name == "refund"


def test_time_parked_does_not_count_and_turns_start_again(model, here):
    model.respond = play(refunds(20), echo)
    agent = Support(timeout=5, max_turns=1)
    state = agent.run_sync("Go", Till([])).to_state()
    until(lambda: time.time() > state.trace.start_time + 5.5, "the timeout's span to pass")
    state.approve(state.pending[0])

    assert agent.run_sync(state).output == "refunded 20"


def test_on_a_plain_store_nobody_can_answer(model, here):
    model.respond = play(refunds(20))
    with papayya.Item(papayya.durable.DurableRunConfig("job")):
        assert "papayya.testing.offline()" in Support().run_sync("Go", Till([])).error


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
    assert '{"amount": 8}' in logged and '{"amount": 6}' not in logged.partition("papayya.decision")[2]


def test_a_signal_sent_with_no_process_up_reaches_the_caller_run_again(project, model):
    model.respond = play(calls(("pay", {"amount": 2})), echo)
    project.write(APP)
    project.python()
    send(project, "approve")

    assert project.python() == "completed paid 2\n"


def test_expiry_rejects(project, model):
    model.respond = play(calls(("pay", {"amount": 2})), echo)
    project.write(APP)
    project.python(EXPIRY="2")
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
        db.executescript("""
            DROP TABLE papayya_approvals;
            ALTER TABLE papayya_items DROP COLUMN approvals;
            ALTER TABLE papayya_decisions DROP COLUMN call_id;
            DROP INDEX papayya_decisions_unsent;
            ALTER TABLE papayya_decisions DROP COLUMN unsent;
            ALTER TABLE papayya_reservations DROP COLUMN ceiling_nanos;
            UPDATE papayya_version SET version_num = '0001';
        """)

    [record] = json.loads(project.cli("items", "list", "--json").stdout)
    assert (record["output"], record["interruptions"]) == (42, [])
    model.respond = play(calls(("pay", {"amount": 2})), echo)
    project.write(APP)
    assert project.python() == "paused None\n"
