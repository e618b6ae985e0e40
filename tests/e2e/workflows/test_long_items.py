"""Items that outgrow one workflow history."""

import pytest
from servers import FULL_SIZE, Temporal

from papayya.worker._dev_server.supervisor import TUNING


@pytest.fixture(scope="module")
def small_histories(tmp_path_factory):
    """A server that asks for a continue-as-new after 300 events, long before the workflow's own limit."""
    limit = "--dynamic-config-value=limit.historyCount.suggestContinueAsNew=300"
    server = Temporal(tmp_path_factory.mktemp("temporal"), *TUNING, limit)
    yield server
    server.kill()


@pytest.fixture
def project(make_project, request):
    return make_project(request.getfixturevalue("temporal" if FULL_SIZE else "small_histories"))


def runs_of(project, id):
    async def count(handle):
        client = await project.client.temporal()
        return (await client.count_workflows(f"WorkflowId='{id}'")).count

    return project.handle(id, count)


@pytest.mark.soak_only
@pytest.mark.timeout(800)
def test_an_item_of_many_histories_finishes_in_one_attempt(project):
    steps, least_runs = (5000, 4) if FULL_SIZE else (200, 2)
    project.write("""
        @step
        async def count(n): return n

        async def lane(start, end): return sum([await count(n) for n in range(start, end, 20)])

        @agent
        async def long(n):
            did("attempt")
            return sum(await asyncio.gather(*(lane(start, n) for start in range(20))))
    """)
    project.worker()
    id = project.client.items.create("long", steps)["run_id"]

    assert project.handle(id, lambda handle: handle.result()) == sum(range(steps))
    assert (project.client.items.get(id)["step_count"], project.effects) == (steps, ["attempt"])
    assert runs_of(project, id) >= least_runs


@pytest.mark.soak
def test_a_step_in_flight_carries_on_through_continue_as_new(project):
    steps = 750 if FULL_SIZE else 70
    project.write("""
        @step
        def inner(n): return did(n)

        @step
        def outer():
            did("outer")
            return sum(inner(n) for n in range(int(sys.argv[1])))

        with papayya.Papayya().item("long", run_id=ID):
            print(outer())
    """)

    assert project.python("app.py", str(steps)) == f"{sum(range(steps))}\n"
    assert project.effects == ["outer", *map(str, range(steps))]
    assert runs_of(project, project.id) == 2
