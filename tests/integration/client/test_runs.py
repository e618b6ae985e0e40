"""`client.runs` without a worker."""

import asyncio
import threading
import uuid

import pytest
from batch_app import rows

import papayya


def test_a_failed_repeat_of_a_key_takes_nothing_from_the_submission_under_way(here):
    runs, agent = papayya.Papayya().runs, str(uuid.uuid4())

    def streamed():
        yield from rows(550)
        with pytest.raises(papayya.PapayyaAPIError):
            runs.create(agent, ["not an item"], idempotency_key="key")

    assert runs.cancel(runs.create(agent, streamed(), idempotency_key="key")["id"])["item_count"] == 550


@pytest.mark.parametrize(
    ("items", "options", "says"),
    [
        ([*rows(600), "text"], {}, 'item 601: each item must be a dict like {"input"'),
        ([{"input": 1, "id": 2}], {}, "the key 'id'"),
        ([{"input": threading.Lock()}], {}, "item 1: The item's input"),
        ([{"input": 1, "partition_key": ""}], {}, "partition_key must be"),
        ({"input": 1}, {}, "iterable of dicts"),
        ([], {"concurrency_cap": 0}, "concurrency_cap"),
        ([], {"budget_cents_cap": -1}, "budget_cents_cap"),
        ([], {"callback_url": "file:///etc/hosts"}, "callback_url"),
    ],
)
def test_a_bad_submission_is_a_400_and_leaves_nothing(here, items, options, says):
    client, agent = papayya.Papayya(), str(uuid.uuid4())
    with pytest.raises(papayya.PapayyaAPIError) as raised:
        client.runs.create(agent, items, **options)
    assert raised.value.status == 400 and says in raised.value.message
    assert client.runs.list(agent=agent) == client.items.list(agent=agent) == []


def test_cancelling_a_run_that_map_feeds(here):
    id, ran = str(uuid.uuid4()), []

    def job(n):
        ran.append(n)
        if n == 1:
            papayya.Papayya().runs.cancel(id)

    with pytest.raises(papayya.ItemCancelled, match=r"Run .* was cancelled"):
        papayya.map(job, range(5), agent=id, run_id=id, on_error="continue")
    assert ran == [0, 1]
    with pytest.raises(papayya.PapayyaAPIError, match="was cancelled"):
        papayya.map(job, range(5), agent=id, run_id=id)


def test_results_come_in_the_order_of_the_inputs(here):
    client, id = papayya.Papayya(), str(uuid.uuid4())
    papayya.map(lambda n: 1 / n, [2, 0], agent=id, run_id=id, item_id=str, on_error="continue")

    async def awaited():
        return [result async for result in client.aio.runs.results(id)]

    half, failure = results = list(client.runs.results(id))
    assert (half["item_id"], half["outcome"], half["output"]) == ("2", "ok", 0.5)
    assert failure["error"] == "ZeroDivisionError: division by zero" and asyncio.run(awaited()) == results
    with pytest.raises(papayya.PapayyaAPIError, match="There is no run"):
        next(client.runs.results("nothing"))
