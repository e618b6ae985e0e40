"""Events and questions, with two workers."""

import pytest
from billing_provider import Say
from servers import until
from waiting_app import effects_of, until_parked

import papayya


def signal(project, id, **body):
    project.handle(id, lambda handle: handle.signal("event", body))


def refusal(status, action, *arguments, **options):
    with pytest.raises(papayya.PapayyaAPIError) as caught:
        action(*arguments, **options)
    assert caught.value.status == status
    return caught.value.message


def test_events_before_during_and_twice_arrive_in_order_once_each(fleet, items, tag):
    id = items.create("collect", {"tag": tag, "count": 4, "gated": True})["id"]
    early = [items.send(id, "go", n, idempotency_key=key) for n, key in ((1, "a"), (1, "a"), (2, "b"))]
    items.send(id, "another", "not for this wait")
    fleet.open(tag)
    parked = until_parked(fleet, id, "waiting for event 'go'")

    assert [each["delivered"] for each in early] == [False] * 3
    assert (parked["status"], [each["name"] for each in parked["waits"]]) == ("running", ["go"])
    assert until(lambda: fleet.query(id)["pending_waits"])[0]["name"] == "go"
    # The activity that records the wait is still ending when the ledger shows it.
    until(lambda: not fleet.pending_activities(id), "the workflow to have no activity")
    for _ in range(2):
        signal(fleet, id, name="go", data={"n": 3}, request_id="only-once")
    until(lambda: effects_of(fleet, tag).count("attempt") == 2)
    until_parked(fleet, id, "waiting for event 'go'")
    assert "Delivered 'go'" in fleet.cli("send", id, "go", "private words", "--text").output

    assert items.wait(id)["output"] == [1, 2, {"n": 3}, "private words"]
    assert "takes no more events" in refusal(409, items.send, id, "go", 5)
    assert items.send(id, "go", 1, idempotency_key="a")["delivered"]


def test_a_timeout_is_raised_once_and_a_late_event_goes_to_the_next_wait(fleet, items, tag):
    ids = [items.create("collect", {"tag": f"{tag}{n}", "count": 2, "timeout": n})["id"] for n in (0, 6)]
    until_parked(fleet, ids[1], "until 2")
    for id in ids:
        until(lambda id=id: len(items.steps(id)) == 1)
        items.send(id, "go", "late")

    assert [(each["output"], each["outcome"]) for each in map(items.wait, ids)] == [
        (["timed out", "late"], "ok")
    ] * 2


def test_data_that_does_not_fit_is_refused_and_the_wait_stays_open(fleet, items, tag):
    id = items.create("pay", {"tag": tag, "gated": True})["id"]
    early = items.send(id, "paid", {"amount": "lots"})
    # If the wait refused the event before the workflow had seen it, it would be listed as ignored too.
    until(lambda: fleet.query(id)["signals"])
    fleet.open(tag)
    until_parked(fleet, id, "waiting for event 'paid'")

    assert "'amount' is a required property" in refusal(400, items.send, id, "paid", {})
    signal(fleet, id, name="paid", data=[])
    signal(fleet, id, data=1)
    ignored = until(lambda: len(found := fleet.query(id)["ignored_signals"]) == 2 and found)
    assert "[] is not of type 'object'" in ignored[0] and "name must be" in ignored[1]
    negative = items.send(id, "paid", {"amount": -1})  # Only the type's own validator can refuse this.
    until(lambda: "positive" in str(items.get(id)["waits"]))
    refusals = {each["request_id"]: each["refusal"] for each in items.decisions(id)}
    assert "'lots' is not of type 'integer'" in refusals[early["request_id"]]
    assert "a payment is positive" in refusals[negative["request_id"]]
    items.send(id, "paid", {"amount": 20})

    assert items.wait(id)["output"] == ["Payment", 20]


@pytest.mark.any_database
def test_a_step_that_waits_starts_again_unless_it_may_not_be_repeated(fleet, items, tag):
    repeatable, once = items.create("in_step", tag)["id"], items.create("unrepeatable", f"{tag}u")["id"]
    until_parked(fleet, repeatable, "waiting for event")
    until(lambda: items.get(once)["waits"])
    for id in (repeatable, once):
        items.send(id, "go", 7)

    assert [items.wait(id)["output"] for id in (repeatable, once)] == [7, 7]
    assert effects_of(fleet, tag) == ["top", "inner", "top"] and effects_of(fleet, f"{tag}u") == ["top"]


@pytest.mark.any_database
def test_branches_that_all_wait_park_together(fleet, items, tag):
    id = items.create("both", tag)["id"]
    until_parked(fleet, id, "(and 1 more)")
    items.send(id, "b", 2)
    until_parked(fleet, id, "waiting for event 'a'")
    items.send(id, "a", 1)

    assert items.wait(id)["output"] == [1, 2]


def test_a_question_that_the_body_has_left_is_no_longer_asked(fleet, items, tag):
    id = items.create("first_of", tag)["id"]
    first, second = until_parked(fleet, id, "(and 1 more)")["waits"]
    assert "several open questions" in refusal(400, items.answer, id, "?")
    items.answer(id, "this", question_id=second["id"])

    assert [each["name"] for each in until_parked(fleet, id, "event 'last'")["waits"]] == ["last"]
    assert "withdrawn" in refusal(409, items.answer, id, "that", question_id=first["id"])
    assert "first answer stands" in refusal(409, items.answer, id, "again", question_id=second["id"])
    items.send(id, "last")
    assert items.wait(id)["output"] == ["this", None]


@pytest.mark.parametrize("how", ["timer", "thread"])
@pytest.mark.any_database
def test_an_item_does_not_park_while_the_work_that_leads_to_its_event_is_going_on(fleet, items, tag, how):
    id = items.create("asks_late", {"tag": tag, "how": how})["id"]
    until_parked(fleet, id, "waiting for event")

    assert effects_of(fleet, tag) == ["asked"]
    items.cancel(id)


@pytest.mark.any_database
def test_questions_show_in_status_and_take_typed_answers(fleet, items, tag):
    id = items.create("sizes", tag)["id"]
    assert items.wait(id)["status"] == "paused"
    shown = fleet.cli("status", id).output

    assert f"Which <b>size</b>, {tag}?" in shown and "one of S, M" in shown
    assert id in [each["run_id"] for each in fleet.client.triage.list(kind="question")["items"]]
    assert "Answer that instead" in refusal(409, items.resume, id)
    assert "'XL' is not one of" in fleet.refusal("answer", id, "XL")
    for answer, then in (("M", "Your code?"), ("007", "How many?")):
        fleet.cli("answer", id, answer)
        until_parked(fleet, id, then)
    fleet.cli("answer", id, "3")
    assert items.wait(id)["output"] == ["M", "007", 3]


@pytest.mark.parametrize("agent", ["helper", "through_run_sync"])
@pytest.mark.any_database
def test_tools_ask_the_user_in_mid_run_and_no_model_call_is_repeated(fleet, fleet_model, items, agent):
    asks = [("ask_user", {"question": "Colour?"}), ("ask_user", {"question": "Size?"})]
    fleet_model.brain = lambda turn: Say(" ".join(turn.results)) if turn.results else Say(calls=asks)
    id = items.create(agent, "A shirt, please")["id"]
    waits = {each["question"]: each["id"] for each in until_parked(fleet, id, "(and 1 more)")["waits"]}
    items.answer(id, "large", question_id=waits["Size?"])
    until_parked(fleet, id, "Colour?")
    items.answer(id, "red")

    assert items.wait(id)["output"] == "red large" and len(fleet_model.answered) == 2


@pytest.mark.any_database
def test_a_long_sleep_in_a_tool_parks_its_item(fleet, fleet_model, items):
    fleet_model.brain = lambda turn: (
        Say(turn.results[0]) if turn.results else Say(calls=[("nap", {"seconds": 6.5})])
    )
    id = items.create("helper", "Rest")["id"]
    until_parked(fleet, id, "sleeping until")

    assert items.wait(id)["output"] == "rested" and len(fleet_model.answered) == 2


def test_plain_steps_are_approved_edited_and_rejected(fleet, items, tag):
    id = items.create("banker", {"tag": tag, "amounts": [5, 200, 300, 400]})["id"]
    asked = until(lambda: len(found := items.wait(id)["interruptions"]) == 3 and found)
    calls = {each["arguments"].split()[-1].rstrip("}"): each["call_id"] for each in asked}

    assert effects_of(fleet, tag) == ["sent 5"] and {each["name"] for each in asked} == {"transfer"}
    assert "not of type 'integer'" in refusal(
        400, items.approve, id, calls["300"], arguments={"tag": tag, "amount": "x"}
    )
    items.approve(id, calls["200"])
    fleet.wait_for(f"{tag} sent 200")
    items.approve(id, calls["300"], arguments={"tag": tag, "amount": 30})
    fleet.handle(
        id, lambda handle: handle.signal("reject", {"call_id": calls["400"], "message": "Too much."})
    )

    record = fleet.wait_until(id, status="completed")
    assert record["output"] == [f"{tag} sent 5", f"{tag} sent 200", f"{tag} sent 30", "rejected: Too much."]
    assert effects_of(fleet, tag) == ["sent 5", "sent 200", "sent 30"] and record["outcome"] == "ok"


@pytest.mark.any_database
def test_a_step_that_nobody_approves_in_time_does_not_run(fleet, items, tag):
    record = fleet.wait_until(items.create("hasty", tag)["id"], status="failed")

    assert "Nobody approved this call in time" in record["error"] and not effects_of(fleet, tag)


def test_a_call_that_is_decided_runs_although_another_has_parked_its_item(fleet, fleet_model, items):
    calls = [("refund", {"order": 71}), ("refund_and_ask", {})]
    fleet_model.brain = lambda turn: Say(" | ".join(turn.results)) if turn.results else Say(calls=calls)
    id = items.create("helper", "Both")["id"]
    refund, asking = (each["call_id"] for each in until_parked(fleet, id, "approval")["interruptions"])
    items.approve(id, asking)
    until_parked(fleet, id, "Sure?")
    items.approve(id, refund)
    until(lambda: any(each["label"] == "refund" for each in items.steps(id)))
    items.answer(id, "yes")

    assert items.wait(id)["output"] == "refunded 71 | yes"


@pytest.mark.any_database
def test_only_what_the_person_saw_is_run_and_a_call_that_changed_is_asked_about_again(fleet, items, tag):
    id = items.create("drifting", tag)["id"]
    [keyed] = until_parked(fleet, id, "approval of keyed")["interruptions"]
    items.approve(id)
    [first] = until_parked(fleet, id, "approval of unkeyed")["interruptions"]
    items.quarantine(id, "to start another attempt")
    items.release(id)
    [second] = until(lambda: first not in (found := items.get(id)["interruptions"]) and found)

    assert '"attempt": 1' in keyed["arguments"] and effects_of(fleet, tag).count("keyed 1") == 1
    assert '"attempt": 3' in second["arguments"]
    items.cancel(id)
