"""Ids that name workflows have Temporal's limit of 255 bytes."""

import uuid

import pytest

import papayya
from papayya.client import item_factory
from papayya.workflows import messages


def unique(size):
    """An id of this many bytes, in far fewer characters."""
    return uuid.uuid4().hex + "語" * 70 + "x" * (size - 242)


def test_an_id_or_a_name_over_255_bytes_is_refused_at_once(here):
    class Support(papayya.Agent):
        name, model = "support", "gpt-4o-mini"

    client, long = papayya.Papayya(), unique(256)
    for call in (
        lambda: client.item("job", run_id=long),
        lambda: client.item("job", run_id=long * 2),
        lambda: client.item(long),
        lambda: client.items.create(long, 1),
        lambda: client.runs.create(long, [{"input": 1}]),
        lambda: client.schedules.create(long, "@daily"),
        lambda: papayya.agent(name=long)(lambda: 1),
        lambda: Support().run_sync("Hi", run_id=long),
    ):
        with pytest.raises(Exception, match=r"longer than 255 bytes.*Use a shorter one"):
            call()
    with client.item(unique(255), run_id=(id := unique(255))) as item:
        item.step("one", lambda: 1)()
    assert client.items.get(id)["status"] == "completed"


def test_an_item_that_was_stored_under_256_bytes_resumes(here, monkeypatch):
    client, id, ran = papayya.Papayya(), unique(256), []

    def attempt(error=None):
        with client.item("job", run_id=id, item_id=id, partition_key=id) as item:
            item.step("one", lambda: ran.append(1) or "done")()
            if error:
                raise error

    with monkeypatch.context() as as_before, pytest.raises(KeyError):
        as_before.setattr(item_factory, "MAX_NAME_BYTES", 256)
        attempt(KeyError())
    attempt()
    assert (client.items.get(id)["status"], ran) == ("completed", [1])


def test_longer_keys_are_shortened_wherever_temporal_sees_them(here):
    key, agent = unique(256), unique(255)
    papayya.map(len, ["a"], agent=agent, run_id=key, item_id=lambda _: key, partition_key=lambda _: key)
    [item] = here.client.items.list(agent=agent)
    here.wait_for_close(item["id"])
    described = here.handle(item["id"], lambda handle: handle.describe())
    shown = [pair.value for pair in described.typed_search_attributes if str(pair.value)[:32] == key[:32]]
    names = [messages.agent_queue(here.queue, agent), messages.batch_workflow_id(key)]

    assert (item["item_id"], item["partition_key"], len(shown)) == (key, key, 3)
    assert all(len(each.encode()) <= 255 and "~" in each for each in shown + names)
