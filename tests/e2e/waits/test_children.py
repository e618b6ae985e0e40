"""`map` inside an item, with two workers."""

import collections

import pytest
from servers import until
from waiting_app import effects_of, until_parked

import papayya

CALL_USD = 0.005


def prompts(provider, tag):
    return [turn.prompt.removeprefix(f"{tag} ") for turn in provider.answered]


def metadata(handle):
    return handle.query("__temporal_workflow_metadata")


def words(count):
    return [f"w{n}" for n in range(count)]


def start(items, tag, words, in_parent=False, budget_cents=None, **options):
    input = {"tag": tag, "words": words, "here": in_parent, "options": options}
    return items.create("parent", input, budget_cents=budget_cents, partition_key=tag)["id"]


def test_children_answer_in_order_and_their_cost_is_in_both_totals(fleet, fleet_model, items, tag, in_parent):
    id = start(items, tag, [*words(11), "w0"], in_parent, concurrency=6)
    record, children = items.wait(id), items.list(parent_id=id)

    assert record["output"] == [f"{tag} {word}".upper() for word in [*words(11), "w0"]]
    assert (record["outcome"], len(fleet_model.answered)) == ("ok", 14)
    assert record["cost_usd"] == pytest.approx(fleet_model.bill, abs=1e-9)
    assert fleet.client.runs.get(id)["cost_usd"] == record["cost_usd"]
    assert {(each["parent_id"], each["partition_key"]) for each in children} == {(id, tag)}
    own = sum(step["cost_usd"] or 0 for step in items.steps(id))
    assert sum(each["cost_usd"] for each in children) + own == pytest.approx(record["cost_usd"])
    assert "Children of" in fleet.cli("status", id).output


def test_parents_hold_no_slot_and_cancelling_one_cancels_its_children(fleet, items, tag, fleet_model):
    ids = [start(items, f"{tag}{n}", ["a waits", "b waits", "c waits"], concurrency=2) for n in range(5)]
    for id in ids:  # There are more parents than slots.
        until_parked(fleet, id, "waiting for 3 child items of child")
    cancelled, kept = items.list(parent_id=ids[0]), items.list(parent_id=ids[1])[::-1]
    until_parked(fleet, cancelled[-1]["id"], "waiting for event")
    child, parent = (str(fleet.handle(id, metadata)) for id in (cancelled[-1]["id"], ids[0]))
    assert f"[Its parent](/namespaces/default/workflows/{ids[0]})" in child
    assert "[Its latest children]" in parent and cancelled[0]["group_id"] in parent
    for id in (ids[0], *ids[2:]):
        items.cancel(id)
    for number, each in enumerate(kept):
        items.send(each["id"], "go", number)

    assert {each["status"] for each in items.list(parent_id=ids[0])} == {"cancelled"}
    assert items.wait(ids[1])["output"] == [0, 1, 2]
    fleet.wait_for_close(cancelled[-1]["id"])


@pytest.mark.any_database
def test_a_childs_exception_is_raised_in_the_parent_and_stops_later_children(
    fleet_model, items, tag, in_parent
):
    record = items.wait(start(items, tag, ["w0", "bad", "w2"], in_parent))

    assert (record["status"], record["error"]) == ("failed", f"Spoilt: {tag} bad")
    assert prompts(fleet_model, tag) == ["before", "w0", "bad first"]
    assert sorted(each["status"] for each in items.list(parent_id=record["id"])) == ["completed", "failed"]


@pytest.mark.parametrize("on_error", ["raise", "continue"])
def test_replaying_one_bad_child_of_twelve_pays_only_for_it_and_what_follows(
    fleet, fleet_model, items, tag, in_parent, on_error
):
    given = [*words(11), "bad"] if on_error == "raise" else ["bad", *words(11)]
    first = items.wait(start(items, tag, given, in_parent, concurrency=4, on_error=on_error))
    [bad] = items.list(parent_id=first["id"], status="failed")
    if on_error == "continue":
        assert first["output"][0] == f"Spoilt('{tag} bad')"
        assert first["outcome"] == "degraded" and "1 of 12 children" in first["reason"]
    fleet.open(tag)
    fleet_model.answered, fleet_model.charges = [], []
    replay = items.replay(bad["id"] if on_error == "continue" else first["id"])
    record = items.wait(replay["run_id"])

    assert replay["replayed_from"] == first["id"]
    assert (record["output"], record["outcome"]) == ([f"{tag} {word}".upper() for word in given], "ok")
    assert prompts(fleet_model, tag) == ["bad", "after"]
    assert record["cost_usd"] == pytest.approx(fleet_model.bill, abs=1e-9)


def test_children_stop_at_their_parents_budget_and_go_on_when_it_is_raised(
    fleet, fleet_model, items, tag, in_parent
):
    id = start(items, tag, words(10), in_parent, budget_cents=3.5 * CALL_USD * 100)
    paused = items.wait(id)

    assert (paused["status"], paused["reason"], len(fleet_model.answered)) == ("paused", "budget", 4)
    [held] = items.list(parent_id=id, status="paused") or [None]
    assert held is None or "held with its parent" in held["reason"]
    items.resume(id, budget_usd=1)
    record = items.wait(id)
    assert prompts(fleet_model, tag) == ["before", *words(10), "after"]
    assert (record["outcome"], record["cost_usd"]) == ("ok", pytest.approx(fleet_model.bill, abs=1e-9))


def test_the_runs_cap_holds_over_the_children_of_all_its_items(fleet, fleet_model, tag, in_parent):
    runs, cap = fleet.client.runs, 10.5 * CALL_USD
    inputs = [
        {"tag": f"{tag}{n}", "words": words(6), "here": in_parent, "options": {"concurrency": 3}}
        for n in range(3)
    ]
    id = runs.create("parent", [{"input": each} for each in inputs], budget_cents_cap=cap * 100)["id"]

    assert runs.wait(id)["status"] == "budget_exceeded" and 4 * CALL_USD < fleet_model.bill <= cap
    runs.resume(id, budget_usd=1)
    record = runs.wait(id)
    assert (record["status"], record["cost_usd"]) == ("completed", pytest.approx(fleet_model.bill, abs=1e-9))
    assert set(collections.Counter(turn.prompt for turn in fleet_model.answered).values()) == {1}
    assert len(fleet_model.answered) == 24


def test_a_maps_own_cap_pauses_the_parent_until_that_run_is_resumed(fleet, fleet_model, items, tag):
    id = start(items, tag, words(6), budget_usd=3.5 * CALL_USD)
    assert items.wait(id)["status"] == "paused" and len(fleet_model.answered) <= 4
    fleet.client.runs.resume(items.list(parent_id=id)[0]["group_id"], budget_usd=1)

    assert items.wait(id)["outcome"] == "ok" and len(fleet_model.answered) == 8


@pytest.mark.any_database
def test_a_parent_waits_while_a_person_decides_on_a_child(fleet, fleet_model, items, tag, in_parent):
    id = start(items, tag, ["w0", "risky"], in_parent)
    [asking] = until(lambda: items.list(parent_id=id, status="paused"))
    until_parked(fleet, id, "child item")
    items.approve(asking["id"])

    assert items.wait(id)["output"] == [f"{tag} W0".upper(), f"{tag} risky sent 500"]
    assert prompts(fleet_model, tag) == ["before", "w0", "after"]


@pytest.mark.any_database
def test_nesting_past_ten_is_refused(fleet_model, items, tag):
    deep, too_deep = (items.create("nests", {"tag": tag, "depth": n})["id"] for n in (10, 11))
    record = items.wait(deep)

    assert (record["output"], record["cost_usd"]) == (tag.upper(), pytest.approx(fleet_model.bill, abs=1e-9))
    assert "can be nested 10 deep" in items.wait(too_deep)["error"]


@pytest.mark.any_database
def test_a_child_cannot_be_replayed_while_its_parent_is_open(fleet, fleet_model, items, tag):
    id = start(items, tag, ["bad", "waits"], on_error="continue")
    [bad] = until(lambda: items.list(parent_id=id, status="failed"))

    with pytest.raises(papayya.PapayyaAPIError, match="is replayed with its parent"):
        items.replay(bad["id"])
    items.cancel(id)


@pytest.mark.any_database
def test_a_caller_waits_for_its_children_on_workers_and_tries_the_failed_one_again(fleet, fleet_model, tag):
    fleet.write(
        f"""
        import app
        with papayya.Papayya().item("script", run_id={tag!r}):
            print(papayya.map(app.child, [f"{tag} w{{n}}" for n in range(12)] + ["{tag} bad"], concurrency=8))
        """,
        "script.py",
    )
    assert "app.Spoilt" in fleet.python("script.py", expect=1)
    fleet.open(tag)

    assert f"'{tag.upper()} BAD']" in fleet.python("script.py")
    assert sorted(prompts(fleet_model, tag)) == sorted([*words(12), "bad first", "bad"])
    workers = {f"pid {worker.pid}" for worker in fleet.processes[:2]}
    assert set(effects_of(fleet, tag)) == workers


@pytest.mark.any_database
def test_a_run_of_children_is_not_replayed_by_itself(fleet, fleet_model, items, tag):
    parent = items.wait(start(items, tag, ["bad"], on_error="continue"))
    [child] = items.list(parent_id=parent["id"])

    assert "Replay that item" in fleet.refusal("replay", child["group_id"], "--app", "app.py")
