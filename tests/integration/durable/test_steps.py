"""Steps behave alike on every store, and on Temporal with either database."""

import asyncio
import contextvars
import functools
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from call_log import Calls

import papayya

WITHOUT_POSTGRES = pytest.mark.parametrize(
    "any_store", ["memory", "file", "sqlite-store", "custom", "sqlite"], indirect=True
)
"""For tests that use the ledger only in ways that the unmarked tests check on both databases."""


@pytest.fixture
def calls():
    return Calls()


def test_each_call_is_numbered_and_runs_once(reopen, calls):
    for _ in range(2):
        item = reopen()
        fetch = item.step("fetch", calls)
        assert [fetch("a"), fetch("b"), fetch("a")] == ["a", "b", "a"]
        result = item.complete("done")

    assert calls == ["a", "b", "a"]
    assert item.completed_tasks == [task.label for task in result.tasks] == ["fetch", "fetch#2", "fetch#3"]
    assert (result.status, result.total_duration_ms) == (
        "completed",
        sum(t.duration_ms for t in result.tasks),
    )


@WITHOUT_POSTGRES
def test_a_record_is_found_by_its_arguments_in_any_order(reopen):
    first = reopen()
    double = first.step("double", lambda n: n * 2)
    assert [double(1), double(2)] == [2, 4]

    changed = reopen().step("double", lambda number: "ran again")
    assert [changed(number=2), changed(1), changed(3)] == [4, 2, "ran again"]


@WITHOUT_POSTGRES
def test_a_key_replaces_the_arguments(reopen, calls):
    for stamp in ("09:00", "09:01"):
        assert reopen().step("send", calls, key="invoice-7")(stamp) == "09:00"
    assert calls == ["09:00"]


@WITHOUT_POSTGRES
def test_partials_are_told_apart(reopen):
    item = reopen()
    assert [item.step(functools.partial(abs, n))() for n in (-1, -2)] == [1, 2]

    again = reopen()
    assert [again.step(functools.partial(abs, n))() for n in (-2, -1)] == [2, 1]


@WITHOUT_POSTGRES
def test_skipping_an_outer_step_does_not_shift_other_numbers(reopen, calls):
    for _ in range(2):
        item = reopen()
        fetch = item.step("fetch", lambda: calls(len(calls) + 1))
        assert item.step("outer", lambda fetch=fetch: [fetch(), fetch()])() == [1, 2]
        assert fetch() == 3
        item.complete()

    assert item.completed_tasks == ["outer/fetch", "outer/fetch#2", "outer", "fetch"]


@WITHOUT_POSTGRES
def test_a_retried_outer_step_reuses_its_inner_steps(reopen, calls, retry_at_once):
    item = reopen()

    def outer():
        item.step("inner", calls)("inner")
        calls("outer")
        if calls.count("outer") == 1:
            raise retry_at_once()
        return "done"

    assert item.step(outer)() == "done"
    assert calls == ["inner", "outer", "outer"]


@WITHOUT_POSTGRES
def test_async_steps_run_together_and_are_awaited_on_a_hit(reopen, calls):
    async def main():
        barrier = asyncio.Barrier(3)

        async def meet(n):
            await barrier.wait()
            return calls(n)

        async with reopen() as item:
            return await asyncio.gather(*(item.step(meet)(n) for n in (1, 2, 3)))

    assert asyncio.run(main()) == asyncio.run(main()) == [1, 2, 3]
    assert sorted(calls) == [1, 2, 3]


@WITHOUT_POSTGRES
def test_a_lambda_may_return_a_coroutine(reopen, calls):
    async def work(n):
        await asyncio.sleep(0)
        return calls(n)

    async def main():
        with reopen() as item:
            return await asyncio.gather(*(item.step("work", lambda n=n: work(n), key=n)() for n in (1, 2)))

    assert asyncio.run(main()) == asyncio.run(main()) == [1, 2]
    assert sorted(calls) == [1, 2]


def test_steps_run_from_threads(reopen):
    item, barrier = reopen(), threading.Barrier(4)
    meet = item.step("meet", lambda n: (barrier.wait(60), n)[1])
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(meet, range(4))) == [0, 1, 2, 3]
    assert len(item.complete().tasks) == 4


@WITHOUT_POSTGRES
def test_a_step_runs_in_the_bodys_own_thread_and_context(reopen, tmp_path):
    db, variable = sqlite3.connect(":memory:"), contextvars.ContextVar("variable")
    variable.set("mine")

    async def inside_a_running_loop():
        with reopen() as item:
            (tmp_path / "unstepped.txt").write_text("7")
            number = int((tmp_path / "unstepped.txt").read_text())
            return item.step(
                "query", lambda db, n: (db.execute("select ?", (n,)).fetchone(), variable.get())
            )(db, number)

    assert asyncio.run(inside_a_running_loop()) == ((7,), "mine")


def test_a_failure_that_was_gone_past_is_raised_again(reopen, calls):
    def lookup():
        raise KeyError(calls("missing"))

    for _ in range(2):
        item = reopen()
        with pytest.raises(KeyError, match="missing"):
            item.step(lookup)()
        item.step("fallback", calls)("fallback")

    assert calls == ["missing", "fallback"]
    assert [task.outcome_status for task in item.complete().tasks] == ["failed", "ok"]


def test_the_step_that_ended_an_item_runs_again(reopen, calls, any_store):
    def attempt(broken):
        def flaky():
            if calls(papayya.idempotency_key()) and broken:
                raise ValueError("broken")
            return "mended"

        with reopen() as item:
            try:
                return item.id, item.step(flaky)()
            finally:
                item.step("cleanup", lambda: "clean")()

    with pytest.raises(ValueError, match="broken"):
        attempt(broken=True)
    id, result = attempt(broken=False)

    assert (result, calls) == ("mended", [f"{id}:flaky:1"] * 2)
    if any_store is None:
        assert papayya.Papayya().items.get(id)["outcome"] == "ok"


def test_a_failed_call_that_was_corrected_keeps_its_key_to_itself_and_stops_counting(reopen, any_store):
    item = reopen()
    with pytest.raises(ValueError, match="invalid literal"):
        item.step("parse", lambda text: int(text))("seven")
    item.fail("bad input")

    again = reopen()
    assert again.step("parse", lambda text: papayya.idempotency_key())("7") == f"{item.id}:parse#2:1"
    again.complete()

    if any_store is None:
        assert papayya.Papayya().items.get(item.id)["outcome"] == "ok"
    else:
        assert any_store.load(item.id).worst_outcome_status == "ok"


def test_steps_in_flight_are_recorded_when_a_sibling_fails(reopen, calls):
    async def main(broken):
        failed = asyncio.Event()

        async def slow():
            await failed.wait()
            await asyncio.sleep(0.05)
            return calls("slow")

        async def quick():
            await asyncio.sleep(0.2)
            failed.set()
            if broken:
                raise papayya.NonRetriable("no")
            return "quick"

        async with reopen() as item:
            return await asyncio.gather(item.step(slow)(), item.step(quick)())

    with pytest.raises(papayya.NonRetriable):
        asyncio.run(main(broken=True))
    assert asyncio.run(main(broken=False)) == ["slow", "quick"]
    assert calls == ["slow"]


def test_a_finished_handle_refuses_more_but_the_item_can_be_reopened(reopen, calls):
    item = reopen(metadata={"partition_key": "acme"})
    item.step("first", calls)(1)
    item.complete()
    for late in (item.step("late", calls), item.complete):
        with pytest.raises(RuntimeError, match="already finished"):
            late()
    assert item.fail("too late").status == "completed"

    again = reopen(metadata={"other": 1}, partition_key="other")
    again.step("second", calls)(2)
    result = again.fail("changed my mind")
    assert (result.status, calls) == ("failed", [1, 2])
    assert [(task.partition_key, task.metadata) for task in result.tasks] == [
        ("acme", {"partition_key": "acme"})
    ] * 2


@WITHOUT_POSTGRES
def test_idempotency_keys(reopen):
    item = reopen()
    charge = item.step("charge", lambda key: [key, papayya.idempotency_key()])

    assert item.idempotency_key("charge") == f"{item.id}:charge:1"
    assert charge(item.idempotency_key("charge")) == [f"{item.id}:charge:1"] * 2
    assert charge(item.idempotency_key("charge")) == [f"{item.id}:charge#2:1"] * 2
    assert reopen().idempotency_key("charge") == f"{item.id}:charge:1"
    with pytest.raises(RuntimeError, match="inside a running step"):
        papayya.idempotency_key()


def test_snapshots(reopen):
    def enrich(name, depth=2, lock=None):
        return {"name": name}

    item = reopen()
    item.step(enrich)("no id")
    item.step(enrich, item_id="co_1")("own id")
    item.step(enrich, snapshot=False)("omitted")
    item.step(enrich, snapshot={"custom": 1})("replaced")
    item.step(enrich)("live", lock=threading.Lock())
    assert item.step(enrich)("x" * 70_000) == {"name": "x" * 70_000}
    item.complete()

    again = reopen()
    again.init()
    plain, own, omitted, replaced, live, large = again.complete().tasks
    assert (plain.item_id, plain.input_snapshot, plain.output_snapshot) == (None, None, None)
    assert (own.input_snapshot, own.output_snapshot) == (
        {"name": "own id", "depth": 2, "lock": None},
        own.result,
    )
    assert (omitted.item_id, omitted.input_snapshot, live.input_snapshot) == ("co_1", None, None)
    assert replaced.input_snapshot == {"custom": 1}
    assert large.output_snapshot["__truncated__"] and len(large.output_snapshot["preview"]) == 256
    assert large.output_snapshot["bytes"] > 70_000 and len(large.result["name"]) == 70_000


@WITHOUT_POSTGRES
def test_marks_are_not_doubled(reopen):
    for _ in range(2):
        with reopen() as item:
            item.step("judged", lambda: papayya.mark_degraded("thin") or "text")()
            papayya.mark_outcome("failed", "wrong language")
            result = item.complete()

    assert [(t.label, t.outcome_status, t.outcome_reason) for t in result.tasks] == [
        ("judged", "degraded", "thin"),
        ("papayya.mark", "failed", "wrong language"),
    ]
    assert result.status == "completed"


@pytest.fixture
def retry_at_once():
    class Busy(Exception):
        def __init__(self):
            super().__init__("busy")
            self.headers = {"Retry-After": "0"}

    return Busy


@pytest.mark.parametrize("inline", [False, True])
@WITHOUT_POSTGRES
def test_retries_end_in_one_entry(reopen, calls, retry_at_once, inline):
    def flaky():
        if len(calls(calls)) < 3:
            raise retry_at_once()
        return "fine"

    item = reopen()
    assert item.step(flaky, inline=inline)() == "fine"
    [entry] = item.complete().tasks
    assert (entry.retry_count, entry.retry_reason, entry.attempt) == (2, "Busy: busy", 1)


@WITHOUT_POSTGRES
def test_a_timeout_interrupts_an_async_step(reopen):
    async def hang():
        await asyncio.Event().wait()

    with pytest.raises(TimeoutError, match=r"'hang' timed out after 0\.05"):
        asyncio.run(reopen().step(hang, timeout=0.05, retries=0)())


def test_a_sync_step_that_succeeds_after_its_timeout_keeps_its_result(here, calls, caplog):
    def slow():
        time.sleep(0.05)
        return calls("paid for")

    with papayya.Papayya().item("tester") as item:
        assert item.step(slow, timeout=0.01)() == "paid for"
    assert calls == ["paid for"] and "took longer than its timeout" in caplog.text
    assert papayya.Papayya().items.get(item.id)["outcome"] == "ok"


@pytest.mark.parametrize(("kind", "retries", "tries"), [(RuntimeError, 1, 2), (StopIteration, None, 1)])
def test_on_temporal_a_step_raises_its_own_error_after_its_retries(here, calls, kind, retries, tries):
    error = kind("no")
    error.headers = {"retry-after": "0"}

    def failing():
        calls()
        raise error

    item = papayya.Papayya().item("tester")
    with pytest.raises(kind) as raised, item:
        item.step(failing, retries=retries)()
    assert raised.value is error and len(calls) == tries


@WITHOUT_POSTGRES
def test_a_model_call_with_a_new_prompt_just_runs(reopen):
    assert [reopen().llm_step("ask", lambda prompt: prompt)(text) for text in ("old", "new")] == [
        "old",
        "new",
    ]
