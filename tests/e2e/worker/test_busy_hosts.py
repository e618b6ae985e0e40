"""A host that is only busy keeps its lease. One that is cut off, or stalled for too long, loses it."""

import psutil
import pytest
from databases import postgres_project
from servers import Distance, until

pytestmark = pytest.mark.usefixtures("short_timeouts")

GIL = """
    import ctypes

    def hold_the_gil(seconds):
        ctypes.PyDLL(None).sleep(seconds)
"""


@pytest.fixture
def distance(postgres):
    proxy = Distance(postgres.port, 0.06)
    yield proxy
    proxy.cut()


def far_url(project, postgres, distance):
    return project.settings["PAPAYYA_DATABASE_URL"].replace(f":{postgres.port}/", f":{distance.port}/")


@postgres_project
def test_a_step_that_holds_the_gil_costs_no_row_a_second_call(each_project, database_url, set_timings):
    project = each_project
    set_timings(lease=5 if database_url else 2)  # With Postgres, the standby needs time to connect.
    project.write(
        GIL
        + """
    @step
    def call(n):
        did(f"call {n}")
        wait_for("all")
        if n == 0:
            hold_the_gil(int(os.environ["PAPAYYA_LEASE_SECONDS"]) + 6)
            open("answer.open", "w").close()
        wait_for("answer")
        return n

    @agent
    def job(n): return call(n)
    """
    )
    busy = project.worker()
    run = project.client.runs.create("job", [{"input": n} for n in range(10)])["id"]
    until(lambda: len(project.effects) == 10, "every row to be in flight")
    project.worker()
    project.open("all")

    assert project.client.runs.wait(run)["counts"] == {"completed": 10}
    assert sorted(project.effects) == [f"call {n}" for n in range(10)]
    assert "held the GIL" in busy.output


def test_a_transaction_that_postgres_ends_during_a_stall_is_run_again(make_project, postgres):
    project = make_project(None, postgres.new_database())
    postgres.sql(project.settings["PAPAYYA_DATABASE_URL"], "CREATE TABLE marks (mark text)")
    project.write(
        GIL
        + """
    from papayya._ledger.ledger import Ledger

    def mark(db, stall):
        db.exec_driver_sql("INSERT INTO marks VALUES ('made')")
        if when := stall and stall.pop():
            db.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '100ms'")
            db.exec_driver_sql("SELECT 1")  # Once it is prepared, it takes a single round trip.
            for move in when.split():
                if move == "stall":
                    hold_the_gil(1)
                    continue
                if move == "stall-in-statement":
                    asyncio.get_running_loop().call_soon(hold_the_gil, 1)
                db.exec_driver_sql("SELECT 1")

    ledger = Ledger.open(os.environ["PAPAYYA_DATABASE_URL"])
    for when in ("stall statement", "stall", "stall-in-statement statement", "stall-in-statement"):
        ledger.write(mark, [when]).result()
    print(ledger.read(lambda db: db.exec_driver_sql("SELECT count(*) FROM marks").scalar()).result())
    """
    )

    assert project.python().strip() == "4"


def test_a_host_that_stalls_for_too_long_loses_its_items(each_project, set_timings):
    project = each_project
    set_timings(lease=2, stall=2)
    project.write(
        GIL
        + """
    @step
    def wedge(): did("began"); hold_the_gil(1000)

    with papayya.Papayya().item("job", run_id=ID):
        wedge()
    """
    )
    caller = project.start("app.py")
    project.wait_for("began")
    helpers = psutil.Process(caller.pid).children()
    assert len(helpers) == ("PAPAYYA_DATABASE_URL" in project.settings)

    project.wait_until(project.id, pause_reason="detached")
    caller.crash()
    until(lambda: all(has_exited(helper) for helper in helpers), "the standby to exit with its host")


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_renewal_does_not_queue_for_a_distant_ledger_and_ends_when_that_is_cut_off(
    make_project, temporal, postgres, distance
):
    project = make_project(temporal, postgres.new_database())
    project.write("""
        import psutil
        from papayya._ledger.open_databases import Database
        from papayya._ledger.backends.postgres import POOL_SIZE

        @step
        def fill_the_pool():
            [standby] = psutil.Process().children()
            standby.suspend()  # The host must manage without it.
            ledger = Database().opening().result()
            sleep = lambda db: db.exec_driver_sql("SELECT pg_sleep(7)")
            did("began")
            for each in [ledger.read(sleep) for _ in range(POOL_SIZE)]:
                each.result()
            standby.resume()
            did("ended")
            wait_for("never")

        with papayya.Papayya().item("job", run_id=ID):
            fill_the_pool()
    """)
    project.client.items.list()  # The tables are made without the latency.
    project.start(
        "app.py", PAPAYYA_DATABASE_URL=far_url(project, postgres, distance), PAPAYYA_LEASE_SECONDS="5"
    )
    project.wait_for("began")

    def has_ended():
        assert project.client.items.get(project.id)["status"] == "running"
        return "ended" in project.effects

    until(has_ended, "the pool to be free again")
    distance.cut()
    project.wait_until(project.id, pause_reason="detached")


@pytest.mark.soak_only
def test_busy_workers_far_from_the_ledger_repeat_no_call(
    make_project, temporal, postgres, distance, set_timings
):
    set_timings(heartbeat=14, pickup=5)
    project = make_project(temporal, postgres.new_database())
    project.write("""
        @step
        async def call(n, part): did(f"call {n} {part}"); return await asyncio.sleep(0.5, "done")

        @agent
        async def job(n): await asyncio.gather(*(call(n, part) for part in range(5)))
    """)
    run = project.client.runs.create("job", [{"input": n} for n in range(400)])["id"]
    far = far_url(project, postgres, distance)
    workers = project.workers(2, "--concurrency", "200", PAPAYYA_DATABASE_URL=far)

    assert project.client.runs.wait(run)["counts"] == {"completed": 400}
    assert len(project.effects) == len(set(project.effects)) == 2000
    assert not any(" lost" in worker.output for worker in workers)
