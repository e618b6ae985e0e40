"""A body runs again after each park. It must take the same path, pay once, and come to an end."""

import pytest
from servers import until
from waiting_app import effects_of, until_parked

pytestmark = pytest.mark.any_database


@pytest.mark.parametrize("shrinks", [False, True])
def test_a_map_whose_elements_change_pauses_and_a_resume_finishes_it(fleet_model, items, tag, shrinks):
    id = items.create("changes_elements", {"tag": tag, "shrinks": shrinks})["id"]
    paused = items.wait(id)

    assert (paused["pause_reason"], len(fleet_model.answered)) == ("diverged", 3)
    items.resume(id)
    assert items.wait(id)["output"] == ([] if shrinks else [f"{tag} 3".upper()] * 3)


def test_concurrent_maps_of_two_lambdas_keep_their_own_results(fleet, items, tag):
    id = items.create("swaps", tag)["id"]
    until_parked(fleet, id, "waiting for event")
    items.send(id, "go")

    assert items.wait(id)["output"] == [[[11, 21], [1000, 2000]], None]


@pytest.mark.parametrize("on", ["event", "map"])
def test_what_the_body_gave_up_on_is_given_up_again(fleet, items, tag, on):
    id = items.create("gives_up", {"tag": tag, "on": on})["id"]
    until_parked(fleet, id, "waiting for event")
    fleet.open(tag)
    until(lambda: all(each["status"] == "completed" for each in items.list(parent_id=id)))
    items.send(id, "go", 1)

    assert items.wait(id)["output"] == ["gave up", 1]


def test_the_retries_of_a_step_that_parks_run_out(fleet, fleet_model, items, tag):
    record = items.wait(items.create("retries", tag)["id"])

    assert record["error"] == f"Spoilt: {tag} bad" and len(effects_of(fleet, tag)) == 2


def test_a_nested_agents_budget_counts_a_map_in_a_recorded_step(fleet, fleet_model, items, tag):
    id = items.create("calls_frugal", tag)["id"]
    until_parked(fleet, id, "waiting for event")
    items.send(id, "go")

    assert (items.wait(id)["reason"], len(fleet_model.answered)) == ("budget", 4)
    items.resume(id, budget_usd=1)
    assert (items.wait(id)["outcome"], len(fleet_model.answered)) == ("ok", 6)


def test_parents_that_cannot_park_lend_their_slots(items):
    assert items.wait(items.create("impatient", 5)["id"])["output"] == [[[[["leaf"]]]]]


def test_a_replay_meets_the_same_timeout_and_gets_the_events_that_were_left(fleet, items, tag):
    id = items.create("fails_once", tag)["id"]
    until_parked(fleet, id, "waiting for event 'go'")
    fleet.handle(id, lambda handle: handle.signal("quarantine"))
    fleet.wait_until(id, status="quarantine")
    for number in (1, 2):
        items.send(id, "go", number)
    items.release(id)
    assert items.wait(id)["status"] == "failed"
    fleet.open(tag)

    assert items.wait(items.replay(id)["run_id"])["output"] == ["timed out", 1, 2]


def test_a_replay_cancels_the_children_that_still_wait_so_that_nothing_is_approved_twice(
    fleet, fleet_model, items, tag
):
    first = items.wait(items.create("parent", {"tag": tag, "words": ["risky", "bad"]})["id"])
    [asking] = items.list(parent_id=first["id"], status="paused")
    fleet.open(tag)
    replay = items.replay(first["id"])["run_id"]

    assert items.get(asking["id"])["status"] == "cancelled"
    [again] = until(lambda: items.list(parent_id=replay, status="paused"))
    items.approve(again["id"])
    assert items.wait(replay)["outcome"] == "ok" and effects_of(fleet, tag).count("risky sent 500") == 1


def test_asking_for_approval_does_not_use_up_a_generator(fleet, items, tag):
    id = items.create("uploads", tag)["id"]
    [call] = items.wait(id)["interruptions"]
    items.approve(id)

    assert (call["arguments"], items.wait(id)["output"]) == (f'{{"name": "{tag}"}}', [0, 1, 2])


def test_an_item_that_failed_for_want_of_an_approval_asks_again(fleet, items, tag):
    fleet.write(
        f"""
        with papayya.Papayya().item("script", run_id={tag!r}):
            step(did, needs_approval=True, approval_timeout=float(sys.argv[1]))("{tag} ran")
        """,
        "asks.py",
    )
    assert "WorkloadPaused" in fleet.python("asks.py", "1", expect=1)
    until(lambda: not items.get(tag)["interruptions"])
    assert "Nobody approved" in fleet.python("asks.py", "600", expect=1)
    assert "WorkloadPaused" in fleet.python("asks.py", "600", expect=1)
    items.approve(tag)
    fleet.python("asks.py", "600")

    assert effects_of(fleet, tag) == ["ran"]
