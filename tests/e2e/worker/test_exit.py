"""A process that exits while its ledger is in use."""

import re

from servers import Distance

APP = """
import sqlalchemy as sa, threading, time
from papayya.worker.connections import Connections

connections, busy = Connections.current(), threading.Event()
ledger = connections.run(connections.workflows()).ledger

def query(db):
    busy.set()
    while True:
        db.execute(sa.select(1))
        time.sleep(0.01)

ledger.read(query)
busy.wait()
print("done")
"""

BUSY = """
import threading, weakref

client, busy = papayya.Papayya(), threading.Barrier(5)

def read():
    client.runs.list()
    busy.wait()
    while True:
        client.runs.list()

# With this many, other threads run while the interpreter looks for the finalizers that are due at exit.
for _ in range(300_000):
    weakref.finalize(read, print).atexit = False
for _ in range(4):
    threading.Thread(target=read, daemon=True).start()
busy.wait()
print("done")
"""


def test_a_query_that_is_under_way_on_postgres_does_not_crash_it(make_project, temporal, postgres):
    project = make_project(temporal, postgres.new_database())
    project.write(APP)

    assert project.python() == "done\n"


def test_queries_on_other_threads_do_not_break_weakrefs_exit_function(make_project, temporal, postgres):
    project = make_project(temporal, postgres.new_database())
    project.write(BUSY)

    assert [project.python() for _ in range(3)] == ["done\n"] * 3


def test_the_programs_own_exit_function_can_use_the_ledger(make_project, temporal, postgres):
    project = make_project(temporal, postgres.new_database())
    project.cold = True  # So that the function is registered before papayya's, and runs after them.
    (project.folder / "app.py").write_text(
        "import atexit\n"
        "atexit.register(lambda: print(client.runs.list()))\n"
        "import papayya\n"
        "client = papayya.Papayya()\n"
        "client.runs.list()\n"
    )

    assert project.python() == "[]\n"


def test_it_leaves_no_lock_for_other_machines_to_wait_out(make_project, temporal, postgres, model):
    url, far = postgres.new_database(), Distance(postgres.port, 0)
    project = make_project(temporal, url.replace(f":{postgres.port}/", f":{far.port}/"))
    project.write("""
        memory = papayya.Memory(model="local", dimensions=64)
        asyncio.run(memory.search("tea"))
        did("open"), wait_for("far")
        asyncio.run(memory.remember("Likes tea."))
    """)
    process = project.start("app.py")
    project.wait_for("open")
    far.round_trip = 0.05  # The release of the lock then takes longer than the rest of the program.
    project.open("far")
    process.finish()
    far.cut()

    dump = postgres.dump(url)
    assert "Likes tea." in dump
    assert re.search(r"COPY public.papayya_locks .*\n(.*)", dump)[1] == "\\."


def test_a_program_that_exits_at_once_leaves_no_workflow_open(project):
    project.write("""
        @agent
        async def job(n): return await step(asyncio.sleep)(0, n)

        print(asyncio.run(papayya.map.aio(job, range(30), concurrency=30))[-1])
    """)

    assert project.python() == "29\n"
    described = (
        project.handle(each["id"], lambda handle: handle.describe()) for each in project.client.items.list()
    )
    assert [each.status.name for each in described] == ["COMPLETED"] * 30
