"""A process that exits while its ledger is in use."""

APP = """
import threading

client, busy = papayya.Papayya(), threading.Barrier(5)

def read():
    client.runs.list()
    busy.wait()
    while True:
        client.runs.list()

for _ in range(4):
    threading.Thread(target=read, daemon=True).start()
busy.wait()
print("done")
"""


def test_a_query_that_is_under_way_on_postgres_does_not_crash_it(make_project, temporal, postgres):
    project = make_project(temporal, postgres.new_database())
    project.write(APP)

    assert [project.python() for _ in range(3)] == ["done\n"] * 3
