"""A process that exits while its ledger is in use."""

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


def test_a_query_that_is_under_way_on_postgres_does_not_crash_it(make_project, temporal, postgres):
    project = make_project(temporal, postgres.new_database())
    project.write(APP)

    assert project.python() == "done\n"
