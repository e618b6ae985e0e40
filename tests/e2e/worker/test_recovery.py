"""Kills, freezes and redeploys hosts in mid-item, and checks an outside record of what ran."""

import re
import signal

import pytest
from databases import postgres_project
from servers import Postgres, until

pytestmark = pytest.mark.usefixtures("short_timeouts")

BEFORE = """
    @step
    def work(name): return did(name)

    @step
    def slow(): did("slow began"); wait_for("slow"); return did(papayya.idempotency_key())

    @step
    def removed(): return did("removed")

    def steps(): return [work("a"), removed(), work("b"), slow(), work("c")]
"""

AFTER = """
    @step
    def added(): return did("added")

    @step
    def work(renamed, extra=1): return did(renamed)

    @step
    def slow(): did("slow began"); return did(papayya.idempotency_key())

    def steps(): return [added(), work("b"), work("a"), slow(), work("c")]
"""

CALLER = """
    with papayya.Papayya().item("job", run_id=ID):
        print(steps())
"""

AGENT = """
    @agent
    def job(n): return steps()
"""


def expected(id):
    return ["a", "removed", "b", "slow began", "added", "slow began", f"{id}:slow:1", "c"]


@postgres_project
def test_killed_caller_resumes_under_edited_code(each_project):
    project = each_project
    project.write(BEFORE + CALLER)
    caller = project.start("app.py")
    project.wait_for("slow began")
    caller.crash()

    project.write(AFTER + CALLER)
    assert "['added', 'b', 'a'," in project.python()
    assert project.effects == expected(project.id)
    assert project.handle(project.id, lambda handle: handle.result()) is None


def test_another_worker_takes_over_from_a_killed_one_under_edited_code(project):
    project.write(BEFORE + AGENT)
    first = project.worker()
    id = project.client.items.create("job", 1)["run_id"]
    project.wait_for("slow began")
    project.write(AFTER + AGENT)
    project.worker()
    first.crash()

    # Through Temporal alone: reading the item from the client would itself notice the dead host.
    assert project.handle(id, lambda handle: handle.result()) == ["added", "b", "a", f"{id}:slow:1", "c"]
    assert project.effects == expected(id)


def test_sigterm_hands_a_workers_items_over_without_repeating_anything(project):
    project.write(BEFORE + AGENT)
    first = project.worker()
    id = project.client.items.create("job", 1)["run_id"]
    project.wait_for("slow began")
    first.terminate()
    until(lambda: "Stopping" in first.output)
    project.open("slow")
    first.finish()
    assert project.effects[-1] == f"{id}:slow:1"

    project.worker()
    assert project.client.items.wait(id)["status"] == "completed"
    assert project.effects == ["a", "removed", "b", "slow began", f"{id}:slow:1", "c"]


def test_sigterm_lets_a_nested_step_finish(project):
    project.write("""
        @step
        async def inner(n): return did(f"inner {n}")

        @step
        async def outer():
            did("outer"); await await_gate("outer")
            return [await inner(1), await inner(2)]

        @agent
        async def job(n): return [await outer(), await inner(3)]
    """)
    first = project.worker()
    id = project.client.items.create("job", 1)["run_id"]
    project.wait_for("outer")
    first.terminate()
    until(lambda: "Stopping" in first.output)
    project.open("outer")
    first.finish()
    assert project.effects == ["outer", "inner 1", "inner 2"]

    project.worker()
    assert project.client.items.wait(id)["output"] == [["inner 1", "inner 2"], "inner 3"]
    assert project.effects == ["outer", "inner 1", "inner 2", "inner 3"]


def test_a_failure_during_a_handover_is_not_run_again(project):
    project.write("""
        @step
        def pay(): did("pay"); wait_for("bank"); raise papayya.NonRetriable("declined")

        @agent
        def job(n):
            try:
                pay()
            except papayya.NonRetriable:
                return step(did)("apologised")
    """)
    first = project.worker()
    id = project.client.items.create("job", 1)["run_id"]
    project.wait_for("pay")
    first.terminate()
    until(lambda: "Stopping" in first.output)
    project.open("bank")
    first.finish()
    project.worker()

    assert project.client.items.wait(id)["output"] == "apologised"
    assert project.effects == ["pay", "apologised"]


def test_sigterm_to_a_plain_script_records_the_step_in_flight(project):
    project.write("""
        @step
        def slow(): did("began"); wait_for("slow"); return did("ended")

        with papayya.Papayya().item("job", run_id=ID):
            slow()
            wait_for("rest")
    """)
    caller = project.start("app.py")
    project.wait_for("began")
    caller.terminate()
    project.open("slow")
    assert caller.wait() in (-signal.SIGTERM, 128 + signal.SIGTERM)
    assert "Traceback" not in caller.output

    project.open("rest")
    project.python()
    assert project.effects == ["began", "ended"]


@postgres_project
def test_a_frozen_worker_loses_its_lease_and_cannot_commit(each_project, set_timings):
    project = each_project
    set_timings(heartbeat=2)  # Each poll that the frozen worker left open swallows a task for this long.
    project.write("""
        NAME = os.environ["NAME"]

        @step
        def slow(): did(f"{NAME} began"); wait_for(NAME); return NAME

        @step
        def after(): return did(f"{NAME} went on")

        @agent
        def job(n): return [slow(), after()]
    """)
    first = project.worker(NAME="first", PAPAYYA_LEASE_SECONDS="3")
    id = project.client.items.create("job", 1)["run_id"]
    project.wait_for("first began")
    project.freeze(first)
    project.worker(NAME="second")
    project.wait_for("second began")

    project.open("first")
    first.send_signal(signal.SIGCONT)
    until(lambda: re.search(f" lost.*item={id}", first.output), "the first worker to notice")
    project.open("second")
    assert project.client.items.wait(id)["output"] == ["second", "second went on"]
    assert project.effects == ["first began", "second began", "second went on"]
    assert [step["result"] for step in project.client.items.steps(id)] == ["second", "second went on"]


def test_a_caller_that_was_given_up_for_dead_carries_on_if_nobody_took_its_item(project):
    project.write(BEFORE + CALLER)
    caller = project.start("app.py", PAPAYYA_LEASE_SECONDS="2")
    project.wait_for("slow began")
    project.freeze(caller)
    project.wait_until(project.id, pause_reason="detached")
    project.open("slow")
    caller.send_signal(signal.SIGCONT)

    caller.finish()
    assert project.effects == ["a", "removed", "b", "slow began", f"{project.id}:slow:1", "c"]


def test_a_second_caller_is_refused_while_the_first_lives(each_project):
    project = each_project
    project.write(BEFORE + CALLER)
    first = project.start("app.py")
    project.wait_for("slow began")

    assert f"is being run by {first.pid}@" in project.python(expect=1)
    project.open("slow")
    first.finish()
    assert project.effects.count("slow began") == 1


def test_a_blocking_step_that_outlasts_the_heartbeat_timeout_runs_once(project, set_timings):
    project.write("""
        @step
        async def blocks_its_loop(): did("began"); time.sleep(7); return "ended"

        @agent
        async def job(n): return await blocks_its_loop()
    """)
    set_timings(heartbeat=5, pickup=30)
    project.worker()
    project.worker()
    id = project.client.items.create("job", 1)["run_id"]

    assert project.handle(id, lambda handle: handle.result()) == "ended"
    assert project.effects == ["began"]
    assert "TimedOut" not in project.history(id).replace("WorkflowTaskTimedOut", "")


def test_restarting_temporal_in_mid_step_repeats_nothing(make_project, own_temporal):
    project = make_project(own_temporal)
    project.write(BEFORE + AGENT)
    project.worker()
    project.worker()
    id = project.client.items.create("job", 1)["run_id"]
    project.wait_for("slow began")
    until(lambda: [each.activity_type.name for each in project.pending_activities(id)] == ["slow"])
    own_temporal.kill()
    project.open("slow")
    until(lambda: len(project.client.items.steps(id)) == 4, "the step to be recorded while Temporal is down")
    own_temporal.start()

    assert project.client.items.wait(id)["status"] == "completed"
    assert project.handle(id, lambda handle: handle.result())[-1] == "c"
    assert project.effects == ["a", "removed", "b", "slow began", f"{id}:slow:1", "c"]


def test_items_outlive_the_loss_of_temporals_data(make_project, own_temporal):
    project = make_project(own_temporal)
    project.write(BEFORE + AGENT)
    id = project.client.items.create("job", 1)["run_id"]
    own_temporal.kill()
    for file in own_temporal.folder.glob("temporal.db*"):
        file.unlink()
    own_temporal.start()
    project.open("slow")
    project.worker(PAPAYYA_SWEEP_SECONDS="1")

    assert project.client.items.wait(id)["status"] == "completed"


def test_restarting_postgres_in_mid_step_repeats_nothing(make_project, temporal, postgres_bin, request):
    postgres = Postgres(postgres_bin)
    request.addfinalizer(postgres.remove)
    project = make_project(temporal, postgres.new_database())
    project.write(BEFORE + AGENT)
    worker = project.worker()
    id = project.client.items.create("job", 1)["run_id"]
    project.wait_for("slow began")
    postgres.stop()
    project.open("slow")
    until(lambda: "Cannot write to the ledger" in worker.output)
    postgres.start()

    assert project.client.items.wait(id)["status"] == "completed"
    assert project.effects == ["a", "removed", "b", "slow began", f"{id}:slow:1", "c"]
    assert "not-for-printing" not in worker.output


def test_an_item_that_keeps_killing_its_worker_is_quarantined(project):
    project.write("""
        @agent
        def job(n):
            did("attempt")
            if not os.path.exists("fixed.open"):
                os.kill(os.getpid(), 9)
            return "fine"
    """)
    id = project.client.items.create("job", 1)["run_id"]
    for _ in range(3):
        project.start("-m", "papayya", "worker", "app.py").finish(-signal.SIGKILL)
    project.worker()

    record = project.client.items.wait(id)
    assert (record["status"], project.effects) == ("quarantine", ["attempt"] * 3)
    assert "died 3 times" in record["reason"]
    project.open("fixed")
    project.client.items.release(id)
    assert project.client.items.wait(id)["output"] == "fine"


def test_an_unrepeatable_step_that_was_cut_off_is_quarantined(project):
    project.write("""
        @step(repeatable=False)
        def wire(): did("wired"); die_once(); return "sent"

        with papayya.Papayya().item("job", run_id=ID):
            wire()
    """)
    project.python(expect=-signal.SIGKILL)

    assert "outcome is unknown" in project.python(expect=1)
    assert "outcome is unknown" in project.python(expect=1)
    assert (project.client.items.get(project.id)["status"], project.effects) == ("quarantine", ["wired"])
    project.client.items.release(project.id)
    project.python()
    assert project.effects == ["wired", "wired"]


def test_concurrent_steps_keep_their_idempotency_keys_whatever_the_order(project):
    project.write("""
        @step
        async def charge(who):
            did(f"{who} {papayya.idempotency_key()}")
            await await_gate("bank")
            return who

        async def main():
            async with papayya.Papayya().item("job", run_id=ID):
                await asyncio.gather(*map(charge, sys.argv[1:]))

        asyncio.run(main())
    """)
    caller = project.start("app.py", "ann", "bo")
    until(lambda: len(project.effects) == 2)
    caller.crash()
    project.open("bank")
    project.python("app.py", "bo", "ann")

    assert sorted(project.effects[:2]) == sorted(project.effects[2:])


@pytest.mark.parametrize("live_argument", [False, True])
def test_a_worker_takes_over_a_direct_call_only_if_it_can_rebuild_it(project, live_argument):
    project.write("""
        import dataclasses, threading

        @dataclasses.dataclass
        class Order:
            total: int

        @step
        def price(order): did("priced"); return Order(order.total * 2)

        @agent
        def job(order, lock=None):
            priced = price(order)
            die_once()
            return [isinstance(priced, Order), priced.total]

        if __name__ == "__main__":
            job(Order(2), lock=threading.Lock() if sys.argv[1] == "True" else None)
    """)
    project.python("app.py", str(live_argument), expect=-signal.SIGKILL)
    project.worker()

    [record] = project.client.items.list(agent="job")
    record = project.client.items.wait(record["id"])
    if live_argument:
        assert (record["status"], record["pause_reason"]) == ("paused", "detached")
    else:
        assert (record["status"], record["output"]) == ("completed", [True, 4])
    assert project.effects == ["priced"]


def test_a_child_runs_items_if_forked_before_the_first_and_is_told_why_not_after(each_project):
    each_project.write("""
        import multiprocessing

        @step
        def work(n): return did(f"work {n}")

        @agent
        def job(n): return work(n)

        with multiprocessing.get_context("fork").Pool(2) as early:
            print(job(0), early.map(job, [1, 2]))
        with multiprocessing.get_context("fork").Pool(1) as late:
            try:
                late.map(job, [3])
            except papayya.PapayyaError as error:
                print(error)
        print(job(4))
    """)

    ran, refusal, after = each_project.python().splitlines()

    assert (ran, after) == ("work 0 ['work 1', 'work 2']", "work 4")
    assert "forked after" in refusal and "spawn" in refusal
    assert [record["status"] for record in each_project.client.items.list()] == ["completed"] * 4
