"""`map` and `iter`."""

import asyncio
import threading
import uuid

import pytest
from databases import sqlite_client

import papayya
from papayya import agent, step


@pytest.fixture
def key():
    return str(uuid.uuid4())


def test_cancelling_map_detaches_its_items_and_starts_no_more(here, key):
    began = []

    @step
    async def hang(n):
        began.append(n)
        await asyncio.Event().wait()

    @agent
    async def waiter(n):
        await hang(n)

    async def main():
        run = asyncio.create_task(papayya.map.aio(waiter, range(100), concurrency=3, run_id=key))
        while len(began) < 3:
            await asyncio.sleep(0.01)
        run.cancel()
        await asyncio.wait([run])

    asyncio.run(main())
    assert [record["pause_reason"] for record in papayya.Papayya().items.list(run_id=key)] == ["detached"] * 3


def test_map_continues_a_run_in_any_order(any_store, key):
    calls = []

    def shout(row):
        return step(lambda text: calls.append(text) or text.upper(), label="shout")(row["text"])

    def run(*rows):
        rows = [{"id": id, "text": text} for id, text in rows]
        return papayya.map(shout, iter(rows), item_id=lambda row: row["id"], run_id=key, store=any_store)

    assert run((1, "a"), (2, "b")) == ["A", "B"]
    assert run((3, "c"), (2, "edited"), (1, "a")) == ["C", "EDITED", "A"]
    assert calls == ["a", "b", "c", "edited"]


def test_map_matches_by_content_and_keeps_duplicates_apart(any_store, key):
    calls = []
    count = step(lambda n: calls.append(n) or len(calls), label="count")

    assert papayya.map(count, [7, 7, 8], run_id=key, store=any_store) == [1, 2, 3]
    assert papayya.map(count, [8, 7, 7, 7], run_id=key, store=any_store) == [3, 1, 2, 4]


def test_an_edited_element_stays_replaced_through_later_passes(client, key):
    def run(*rows):
        papayya.map(lambda row: 1 / row[1], rows, item_id=lambda row: row[0], run_id=key, on_error="continue")
        return client.runs.get(key)["counts"]

    assert run(("a", 0)) == {"failed": 1}
    assert run(("a", 1)) == {"completed": 1}
    assert run(("b", 1)) == {"completed": 2}


@sqlite_client
def test_map_records_each_element(client, key):
    papayya.map(len, ["ab", "c"], item_id=len, partition_key=lambda text: text[0], run_id=key)

    newest, oldest = client.items.list(run_id=key)
    fields = ("agent", "item_id", "partition_key", "input", "output", "group_id")
    assert [oldest[name] for name in fields] == ["len", "2", "a", "ab", 2, key]
    assert newest["input"] == "c" and papayya.map(len, []) == []


@pytest.mark.parametrize("concurrency", [1, 2])
def test_map_errors(here, key, concurrency):
    with pytest.raises(ZeroDivisionError):
        papayya.map(lambda n: 1 / n, [0, *range(1, 50)], run_id=key, concurrency=concurrency)
    assert len(papayya.Papayya().items.list(run_id=key)) < 50

    one, failure, half = papayya.map(lambda n: 1 / n, [1, 0, 2], on_error="continue", concurrency=concurrency)
    assert (one, type(failure), half) == (1, ZeroDivisionError, 0.5)


def test_map_runs_sync_and_async_functions_together(here):
    threads, tasks = threading.Barrier(3), {}

    def in_threads(n):
        threads.wait(60)
        return n

    async def in_tasks(n):
        await tasks.setdefault(asyncio.get_running_loop(), asyncio.Barrier(3)).wait()
        return n

    async def inside_a_loop():
        return [
            await papayya.map.aio(in_threads, range(3), concurrency=3),
            await papayya.map.aio(in_tasks, range(3), concurrency=3),
            await papayya.map.aio(lambda n: in_tasks(n), range(3), concurrency=3),
            papayya.map(in_tasks, range(3), concurrency=3),
        ]

    assert papayya.map(in_threads, range(3), concurrency=3) == [0, 1, 2]
    assert asyncio.run(inside_a_loop()) == [[0, 1, 2]] * 4


@sqlite_client
def test_iter_is_lazy_and_the_innermost_loop_wins(client, key):
    pulled, seen = [], []
    source = (pulled.append(n) or n for n in (1, 2))
    for n in papayya.iter(source, agent="outer", run_id=key):
        assert pulled[-1] == n
        for _ in papayya.iter("x", agent="inner"):
            seen.append(papayya.active_item().agent)
        seen.append(papayya.active_item().agent)

    assert seen == ["inner", "outer"] * 2 and papayya.active_item() is None
    assert [(r["status"], r["input"]) for r in client.items.list(run_id=key)] == [
        ("completed", 2),
        ("completed", 1),
    ]


@sqlite_client
def test_leaving_iter_early_fails_the_item_and_a_second_pass_picks_it_up(client, key):
    with pytest.raises(ZeroDivisionError):
        for n in papayya.iter([1, 0, 2], agent="divide", run_id=key):
            step(lambda n: 1 / n, label="divide")(n)
    failed, _ = client.items.list(run_id=key)
    assert (failed["status"], failed["error"]) == ("failed", "ZeroDivisionError: division by zero")

    for n in papayya.iter([1, 0, 2], agent="divide", run_id=key):
        assert n == 0
        break
    assert client.items.get(failed["id"])["status"] == "failed"
    assert list(papayya.iter([1, 0, 2], agent="divide", run_id=key)) == [0, 2]
