"""A run that met a cut-off reply, when it is started again."""

import uuid

import pytest
from cleaner_agent import DELETE, Cleaner, assert_refused, ran, stopped
from provider import calls, chat, results

from papayya.agents._loop import reply_validation


@pytest.fixture(autouse=True)
def nothing_has_run():
    ran.clear()


def test_running_the_item_again_asks_the_model_again(model, here):
    whole = calls(("delete_rows", {"table": "orders", "where": "id = 7"}))
    model.script, id = [stopped("length", DELETE), whole, chat("Done.")], str(uuid.uuid4())
    assert_refused(Cleaner().run_sync("Go", run_id=id), "length")
    assert here.client.items.get(id)["status"] == "failed"
    assert (Cleaner().run_sync("Go", run_id=id).output, ran) == ("Done.", [("orders", "id = 7")])


def test_a_reply_that_the_first_release_recorded_runs_no_more_calls(model, here, monkeypatch):
    wanted = [DELETE, ("drop_table", {"table": "orders"}), "transfer_to_other"]
    model.script = [stopped("length", *wanted), chat("Done.")]
    with monkeypatch.context() as patch:
        patch.setattr(reply_validation, "is_unfinished", lambda reason: False)
        paused = Cleaner().run_sync("Go")
    assert Cleaner().run_sync(paused.to_state()).status == "paused"
    here.client.items.approve(paused.run_id)

    assert (Cleaner().run_sync(paused.to_state()).output, ran) == ("Done.", [("orders", "true")])
    kept, *dropped = results(model.requests[-1])
    assert kept == "deleted" and ["was dropped" in each for each in dropped] == [True, True]
