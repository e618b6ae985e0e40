"""Wrapping, retrying and matching steps, without Temporal."""

import asyncio
import uuid

import pytest
from call_log import Calls

import papayya
from papayya.durable import DurableRunConfig, Item, MemoryStore


@pytest.fixture
def calls():
    return Calls()


@pytest.fixture
def retry_at_once():
    class Busy(Exception):
        def __init__(self):
            super().__init__("busy")
            self.headers = {"Retry-After": "0"}

    return Busy


def test_an_outer_step_does_not_multiply_inner_retries(calls, retry_at_once):
    item = Item(DurableRunConfig("tester"))

    def inner():
        raise calls(retry_at_once())

    with pytest.raises(retry_at_once):
        item.step("outer", lambda: item.step(inner)())()
    assert len(calls) == 5


def test_offline_a_diverged_item_is_resumed_by_opening_it_again(store, calls):
    def attempt(stamp):
        return Item(DurableRunConfig("tester", "id", store=store)).step("send", calls)(stamp)

    attempt("09:00")
    with pytest.raises(papayya.WorkloadPaused, match="diverged") as paused:
        attempt("09:01")
    assert (paused.value.run_id, store.load("id").status) == ("id", "running")
    assert attempt("09:02") == "09:02"


def test_concurrent_closures_get_a_warning():
    item = Item(DurableRunConfig("tester"))

    async def closure():
        return await asyncio.sleep(0.01, "same")

    async def main():
        await asyncio.gather(item.step(closure)(), item.step(closure)())

    with pytest.warns(UserWarning, match="set key="):
        asyncio.run(main())


def test_ways_to_wrap_a_step():
    item = Item(DurableRunConfig("tester"))

    @item.step("decorated")
    def one():
        return 1

    def named():
        return 2

    assert (one(), item.task(named)(), item.completed_tasks) == (1, 2, ["decorated", "named"])
    assert uuid.UUID(item.run_id).version == 4 and item.id == item.run_id


@pytest.mark.parametrize(
    ("misuse", "kind", "says"),
    [
        (lambda item: item.step(lambda: 1), ValueError, "needs a label"),
        (lambda item: item.step(7), TypeError, "label or a function"),
        (lambda item: item.step("label", "result"), TypeError, "Pass the function itself"),
        (lambda item: item.step("papayya.mine", abs), ValueError, "reserved"),
        (lambda item: item.step("label", abs, retry=1), TypeError, "no option 'retry'"),
        (lambda item: item.step("label", abs, timeout=0), ValueError, "positive"),
        (lambda item: item.llm_step("label", abs, inline=True), ValueError, "cannot be inline"),
        (lambda item: papayya.mark_outcome("bad"), ValueError, "'degraded'"),
        (lambda item: Item(DurableRunConfig("a", partition_key="")), ValueError, "partition_key"),
        (lambda item: Item(DurableRunConfig("a", partition_key=7)), ValueError, "partition_key"),
    ],
)
def test_misuse_names_the_remedy(misuse, kind, says):
    with pytest.raises(kind, match=says):
        misuse(Item(DurableRunConfig("tester", store=MemoryStore())))


@pytest.mark.parametrize(
    ("kind", "retries", "tries"),
    [
        (RuntimeError, None, 5),
        (RuntimeError, 0, 1),
        (RuntimeError, -1, 1),
        (ValueError, None, 1),
        (KeyError, None, 1),
        (StopIteration, None, 1),
        (ValueError, 2, 3),
        (papayya.NonRetriable, 3, 1),
    ],
)
def test_what_is_retried(calls, kind, retries, tries):
    error = kind("no")
    error.headers = {"retry-after": "0"}

    def failing():
        calls()
        raise error

    item = Item(DurableRunConfig("tester"))
    with pytest.raises(kind) as raised, item:
        item.step(failing, retries=retries)()
    assert raised.value is error and len(calls) == tries
