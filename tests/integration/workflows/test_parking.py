"""Items that this process parks."""

import gc
import uuid

import pytest
from servers import until

import papayya


def test_a_dropped_handle_detaches_its_item(client):
    item = client.item("job")
    id = item.run_id
    item.step("work", lambda: 1)()
    del item
    gc.collect()

    until(lambda: client.items.get(id)["pause_reason"] == "detached")


def test_closing_the_client_detaches_its_items(client):
    item = client.item("job")
    item.init()
    client.close()

    assert client.items.get(item.id)["pause_reason"] == "detached"
    with pytest.raises(RuntimeError, match="was closed"):
        item.step("late", lambda: 1)()


def test_changed_arguments_park_the_item_until_it_is_resumed(client):
    id, sent = str(uuid.uuid4()), []

    def attempt(stamp):
        with client.item("job", run_id=id) as item:
            item.step("send", lambda at: sent.append(at) or "sent")(stamp)

    attempt("09:00")
    for stamp in ("09:01", "09:02"):
        with pytest.raises(papayya.WorkloadPaused, match=r"diverged.*09:00.*09:01"):
            attempt(stamp)
    record = client.items.get(id)
    assert (record["status"], record["pause_reason"], sent) == ("paused", "diverged", ["09:00"])

    assert client.items.resume(id)["redriven"] is False
    attempt("09:03")
    assert sent == ["09:00", "09:03"]


def test_a_pause_cannot_be_swallowed(client):
    ran = []

    @papayya.step
    def broke():
        raise papayya.CreditExhausted("no credit")

    @papayya.agent
    def stubborn(key):
        with pytest.raises(papayya.CreditExhausted):
            broke()
        with pytest.raises(papayya.WorkloadPaused):
            papayya.step(lambda: ran.append(1), label="next")()
        return "done anyway"

    key = str(uuid.uuid4())
    with pytest.raises(papayya.WorkloadPaused):
        stubborn(key)

    record = client.items.get(key)
    assert (record["status"], record["pause_reason"], ran) == ("paused", "credit", [])
    assert client.items.steps(key) == []
